"""The programs that autograd would run for a call, worked out without torch, for `explain`."""

from __future__ import annotations

from collections.abc import Sequence

from normc.compiler.problem import Problem, from_strides, shape_of
from normc.errors import BadType, BadValue
from normc.ir.layout import unusual_order
from normc.ir.program import Program
from normc.passes.autodiff import varying
from normc.passes.partition import partition

Posed = tuple[Program, Problem]
_Array = tuple[tuple[int, ...], bool]  # its strides, and whether it is aligned


def trained(program: Program, backward: object) -> tuple[int, ...]:
    """The places of the inputs that `explain`'s `backward` wants gradients for."""
    floats = (x for x in program.arrays if x.dtype.is_float and x not in program.running_statistics)
    places = {node.name: program.inputs.index(node) for node in floats}
    if isinstance(backward, bool):
        return tuple(places.values()) if backward else ()
    expected = f"expected True, False or a list of some of the inputs {list(places)}"
    if not isinstance(backward, list | tuple) or not all(type(name) is str for name in backward):
        raise BadType(f"backward: got {backward!r}, {expected}")
    if not places.keys() >= {*backward}:
        raise BadValue(f"backward: got {backward!r}, {expected}")
    return tuple(place for name, place in places.items() if name in backward)


def steps(program: Program, problem: Problem, needed: Sequence[int]) -> tuple[Posed, Posed | None]:
    """Forward with what it saves, and backward if it has any work.

    Every output is taken to get a gradient that is laid out as that output is.
    """
    wanted = varying(program, (program.inputs[i] for i in needed))
    pure = program.returning([pair for pair in program.writes if not wanted.isdisjoint(pair)])
    parts = partition(pure, needed)

    forward = _problem(parts.forward, problem, _arrays(problem)[: len(program.arrays)])
    slots = iter(_arrays(forward))
    arrays = {i: next(slots) for i, node in enumerate(program.inputs) if node.op == "input"}
    arrays |= dict(enumerate(slots, len(program.inputs)))
    used = [i for i in parts.differentiable if i < len(pure.outputs)]
    orders = [
        unusual_order(shape_of(program.inputs[i], problem.values), arrays[i][0]) for i in needed
    ]
    backward = parts.backward(used, orders).program
    if not backward.outputs:
        return (parts.forward, forward), None
    given = [arrays[i] for i in (*parts.saved, *(len(program.inputs) + i for i in used))]
    return (parts.forward, forward), (backward, _problem(backward, problem, given))


def _arrays(problem: Problem) -> list[_Array]:
    return [(s, x.aligned) for s, x in zip(problem.strides, problem.layouts, strict=True)]


def _problem(program: Program, like: Problem, arrays: Sequence[_Array]) -> Problem:
    values = {name: like.values[name] for name in program.symbols}
    strides = {slot: own for slot, (own, _) in enumerate(arrays)}
    unaligned = [slot for slot, (_, aligned) in enumerate(arrays) if not aligned]
    return from_strides(program, values, strides, unaligned, {}, like.ordinal)
