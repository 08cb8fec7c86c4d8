"""Which modules are worth a trace, and the inputs to try them with before they have had a call."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_NORMS = {"layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm", "normalize"}
_STATISTICS = {"mean", "var", "sum", "norm", "vector_norm"}
_ROOTS = {"sqrt", "rsqrt", "sqrt_", "rsqrt_", 0.5, -0.5, "clamp", "clamp_min"}
_DEPTH = 3  # of the calls that are followed


@functools.lru_cache(maxsize=1024)
def mentions_norm(cls: type) -> bool:
    """Whether its `forward`, or code that this calls, names a norm, or a statistic and a root."""
    words: set[Any] = set()
    functions = [inspect.getattr_static(cls, "forward")]
    for _ in range(_DEPTH + 1):
        found = []
        for function in {inspect.unwrap(f) for f in functions if type(f) is types.FunctionType}:
            if not (code := getattr(function, "__code__", None)):
                continue
            words |= {*code.co_names, *(x for x in code.co_consts if type(x) is float)}
            homes = [function.__globals__, *(vars(c) for c in cls.__mro__ if c is not nn.Module)]
            found += [home[name] for name in code.co_names for home in homes if name in home]
        functions = found
    return bool(words & _NORMS or (words & _STATISTICS and words & _ROOTS))


def trial_calls(module: nn.Module) -> Iterator[list[Tensor]]:
    """Arguments that it may take. Only their sizes and dtypes are read."""
    shapes = [tuple(p.shape) for p in module.parameters()]
    for name, value in vars(module).items():
        sizes = tuple(value) if isinstance(value, tuple) else (value,)
        if not name.startswith("_") and sizes and all(type(n) is int and n > 1 for n in sizes):
            shapes.append(sizes)
    positional = [
        p
        for p in inspect.signature(module.forward).parameters.values()
        if p.kind <= p.POSITIONAL_OR_KEYWORD
    ]
    # A gate may be needed although its default is None.
    needed = sum(p.default is p.empty for p in positional) or 1
    for count in sorted({needed, needed + sum(p.default is None for p in positional)}):
        for shape in dict.fromkeys([*shapes, (8,)]):
            channels = max(shape, default=1)
            first = [(2, channels, *[4] * rank) for rank in (2, 1, 3)]
            for sizes in ((2, 3, *shape), *first, (2, 3, 4, channels)):
                yield [torch.empty(sizes, device="meta") for _ in range(count)]
