"""Builds an operator's kernels in Inductor's worker processes, while it compiles the rest.

Planning is Python code, so threads would only take turns with Inductor.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from normc.api import binding
from normc.compiler.problem import Problem, from_strides
from normc.compiler.targets import TARGETS
from normc.ir.program import Program
from normc.schedules.layouts import VECTOR_BYTES
from normc.torch import private
from normc.torch.stored import function_of


def workers() -> Any:
    """Inductor's pool, or None if its settings allow none. It takes seconds to start."""
    compiler = private.AsyncCompile
    compiler.use_process_pool()  # this starts it, and only says whether it is ready
    allowed = compiler._ready_future and private.inductor_config.compile_threads > 1
    return compiler.process_pool() if allowed else None


def start(text: str, tensors: Sequence[Any]) -> None:
    """`tensors` are the operator's inputs and then those that it writes, in Inductor's IR."""
    device = tensors[0].get_device()
    # It only saves time. The call does without it, and reports what is wrong with the program.
    with suppress(Exception):
        function = function_of(text, device.type == "cuda")
        # Inductor starts its workers only for a GPU, and the tuner must time kernels on that.
        suits = TARGETS[function.target].on_gpu and not function.options.tune
        if suits and function._builder and (pool := workers()):
            problem = _problem(function.program, tensors, device.index)
            given = function.target, problem, function.options.schedule, pool.submit
            # From a thread, since a pool that is still starting keeps its senders waiting.
            private.AsyncCompile.submit(partial(function._builder.start, *given))


def _problem(program: Program, tensors: Sequence[Any], ordinal: int | None) -> Problem:
    """What the first call will pose."""
    hint, states = private.virtualized.graph.sizevars.optimization_hint, dict(program.updates)
    given = sorted(program.arrays, key=states.__contains__)
    layouts = [tensors[given.index(node)].get_layout() for node in program.arrays]
    values = binding.bind_sizes(program, [tuple(map(hint, x.size)) for x in layouts])
    strides = {slot: tuple(map(hint, x.stride)) for slot, x in enumerate(layouts)}
    starts = (hint(x.offset) * x.dtype.itemsize for x in layouts)
    unaligned = {slot for slot, start in enumerate(starts) if start % VECTOR_BYTES}
    return from_strides(program, values, strides, unaligned, {}, ordinal)
