"""What the core asks of the packages above it. The top `__init__` fills these in.

Each is a function that imports its package and gives what is wanted of it, so a process pays for
torch, JAX or the tools only if it uses them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from normc.schedules.schedule import Schedules

tensors: Callable[[], Any]
"""A module with `TORCH`, the `Kind` of torch's tensors; `is_observed`; `are_symbolic`; and `scan`,
`guard` and `warm`, the steps of a warm call."""

autograd: Callable[[], Callable[..., tuple[Any, ...]]]
"""Takes a `Function` and its arguments, and runs it where autograd and tracers see it."""

collectives: Callable[[], Callable[..., tuple[Any, ...]]]
"""Takes a `Function` whose statistics cross ranks and its arguments, and runs it."""

dynamo: Callable[[], Callable[..., Any]]
"""Takes a jit function's handle and its arguments, while torch.compile traces the call."""

symbolic: Callable[[], Callable[..., tuple[Any, Any]]]
"""Takes a jit function, its arguments and `out`, in which a tracer has made sizes symbolic.
Gives the result first."""

jax: Callable[[], Callable[..., tuple[Any, ...]]]
"""Takes a `Function` and its arguments, and runs it where JAX's transformations see it."""

tuner: Callable[[], Callable[..., Schedules]]
"""A `Tuner`. Its keyword `among` lists the schedules to try."""

timer: Callable[[], Callable[..., list[float]]]
"""Takes a program, a `Built`, a `Problem` and a number of bytes. Gives the microseconds of a call
and of a copy that moves those bytes."""
