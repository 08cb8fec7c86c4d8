"""The memory order of outputs: that of the largest input each depends on, through any views."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from normc.ir import sizes
from normc.ir.program import Node, Program
from normc.ir.structural import STRUCTURAL


class _Lead(NamedTuple):
    rank: tuple[int, int]  # the input's element count, and its place counted from the end
    strides: tuple[int, ...]  # its stride along each of the node's dimensions; 0 where it has none


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Dimensions from outermost to innermost. Broadcast ones stay where they are."""
    moving = [d for d in range(len(shape)) if strides[d]]
    ordered = iter(sorted(moving, key=lambda d: (-abs(strides[d]), shape[d] <= 1)))
    return tuple(next(ordered) if strides[d] else d for d in range(len(shape)))


def output_strides(
    program: Program, strides: Sequence[Sequence[int]], values: Mapping[str, int]
) -> list[tuple[int, ...]]:
    """Each output's strides, given those of `program.arrays`. Strides count elements."""

    def shape_of(node: Node) -> list[int]:
        return [max(sizes.evaluate(d, values), 1) for d in node.shape]

    leads = {
        node: _Lead((math.prod(shape_of(node)), -i), tuple(abs(s) for s in given))
        for i, (node, given) in enumerate(zip(program.arrays, strides, strict=True))
    }
    named = {node.name: lead for node, lead in leads.items()}
    for node in program.computed:
        if not node.args:
            leads.setdefault(node, _Lead((0, 0), ()))
            continue
        # Of two paths from one input, the one that was not reduced knows more.
        arg = max(node.operands, key=lambda a: (leads[a].rank, math.prod(shape_of(a))))
        steps = leads[arg].strides
        if op := STRUCTURAL.get(node.op):
            steps = tuple(op.strides(node, steps, shape_of(arg), shape_of(node)))
        leads[node] = _Lead(leads[arg].rank, (0,) * (len(node.shape) - len(steps)) + steps)

    result = []
    for output in program.outputs:
        shape, order = shape_of(output.node), output.order
        if not isinstance(order, tuple):
            order = memory_order(shape, (named[order] if order else leads[output.node]).strides)
        result.append(dense_strides(shape, order))
    return result


def unusual_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The memory order, or None for contiguous, which an axis of size 1 has no say in."""
    steps = zip(shape, strides, dense_strides(shape, range(len(shape))), strict=True)
    contiguous = 0 in shape or all(size == 1 or own == dense for size, own, dense in steps)
    return None if contiguous else memory_order(shape, strides)
