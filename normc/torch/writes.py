"""Writes to arguments that autograd must follow.

The kernels then give the new contents as outputs, and torch's `copy_` stores them. So torch keeps
the history of the array and of its views, and refuses what it would refuse of its own ops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from normc.errors import BadType, BadValue
from normc.ir.program import Output, Program
from normc.passes.autodiff import varying
from normc.passes.partition import partition


class Functional(NamedTuple):
    program: Program  # its last outputs are the new contents of the inputs `written`
    written: tuple[int, ...]
    saved: tuple[int, ...]  # those of them whose old contents backward reads

    def call(self, run: Callable[[list[Any]], Sequence[Any]], arguments: Sequence[Any]) -> Any:
        """The original's outputs. `run` runs `program`."""
        for i in self.written:
            name, array = self.program.inputs[i].name, arguments[i]
            if not isinstance(array, torch.Tensor):
                got = f"got a {type(array).__name__} to write a value that requires grad into"
                raise BadType(f"{name}: {got}, expected a tensor")
            if sum(other is array for other in arguments) > 1:
                raise BadValue(f"{name}: got an array that is given twice, and is written")
        results = run([x.clone() if i in self.saved else x for i, x in enumerate(arguments)])
        count = len(results) - len(self.written)
        for i, new in zip(self.written, results[count:], strict=True):
            arguments[i].copy_(new)
        return tuple(results[:count])


def functional(program: Program, needed: Sequence[int]) -> Functional | None:
    """None if no write passes on a gradient for the inputs `needed`, or ends one's history."""
    wanted = varying(program, (program.inputs[i] for i in needed))
    followed = [pair for pair in program.writes if not wanted.isdisjoint(pair)]
    if not followed:
        return None
    outputs = (*program.outputs, *(Output(new, state.name) for state, new in followed))
    updates = tuple(pair for pair in program.updates if pair not in followed)
    pure = replace(program, outputs=outputs, updates=updates)
    written = tuple(program.inputs.index(state) for state, _ in followed)
    return Functional(pure, written, tuple({*written} & {*partition(pure, needed).saved}))
