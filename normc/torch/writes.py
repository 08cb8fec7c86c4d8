"""Writes to arguments that torch must follow.

The kernels then give the new contents as outputs, and torch's `copy_` stores them. So torch keeps
the history of the array and of its views, and refuses what it would refuse of its own ops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from normc.api.function import Function
from normc.errors import BadType, BadValue
from normc.ir.program import Node
from normc.passes.autodiff import varying
from normc.passes.partition import partition

Run = Callable[[Function, list[Any]], Sequence[Any]]


class Functional(NamedTuple):
    function: Function  # its last outputs are the new contents of the inputs `written`
    written: tuple[int, ...]
    saved: tuple[int, ...] = ()  # those of them whose old contents backward reads

    def call(self, run: Run, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The original's outputs."""
        for i in self.written:
            name, array = self.function.program.inputs[i].name, arguments[i]
            if not isinstance(array, torch.Tensor):
                got = f"got a {type(array).__name__} to write a value that requires grad into"
                raise BadType(f"{name}: {got}, expected a tensor")
            if sum(other is array for other in arguments) > 1:
                raise BadValue(f"{name}: got an array that is given twice, and is written")
        given = [x.clone() if i in self.saved else x for i, x in enumerate(arguments)]
        results = run(self.function, given)
        count = len(results) - len(self.written)
        for i, new in zip(self.written, results[count:], strict=True):
            arguments[i].copy_(new)
        return tuple(results[:count])


def _returning(function: Function, followed: Sequence[tuple[Node, Node]]) -> Functional:
    program = function.program
    pure = function.derive(program.returning(followed))
    return Functional(pure, tuple(program.inputs.index(state) for state, _ in followed))


def for_autograd(function: Function, needed: tuple[int, ...]) -> Functional | None:
    """None if no write passes on a gradient for the inputs `needed`, or ends one's history."""
    program, key = function.program, ("writes", needed)
    if key not in function.derived:
        wanted = varying(program, (program.inputs[i] for i in needed))
        found = None
        if followed := [pair for pair in program.writes if not wanted.isdisjoint(pair)]:
            found = _returning(function, followed)
            saved = {*found.written} & {*partition(found.function.program, needed).saved}
            found = found._replace(saved=tuple(saved))
        function.derived[key] = found
    known: Functional | None = function.derived[key]
    return known


def copying(
    run: Run, function: Function, arguments: Sequence[Any], *, keep_old: bool = True
) -> tuple[Any, ...]:
    """`run` gets a function with no updates at all. With `keep_old` it may save any argument."""
    if not function.program.updates:
        return tuple(run(function, list(arguments)))
    if "pure" not in function.derived:
        function.derived["pure"] = _returning(function, function.program.updates)
    pure: Functional = function.derived["pure"]
    return pure._replace(saved=pure.written if keep_old else ()).call(run, arguments)
