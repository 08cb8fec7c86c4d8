"""What a variant is wanted for: a program's sizes and layouts."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from normc.ir import sizes
from normc.ir.layout import dense_strides, output_strides
from normc.ir.program import Node, Program
from normc.schedules.layouts import Layout, abstract


class Problem(NamedTuple):
    layouts: tuple[Layout, ...]  # one for each of `Program.buffers`
    values: Mapping[str, int]  # of the size and stride symbols
    strides: Sequence[tuple[int, ...]]  # the layouts' strides as numbers
    ordinal: int | None  # the arrays' device, or None to build without running


def shape_of(node: Node, values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes.evaluate(dim, values) for dim in node.shape)


def from_hints(program: Program, values: Mapping[str, int]) -> Problem:
    hints = (
        dense_strides(shape_of(node, values), node.attr or range(len(node.shape)))
        for node in program.arrays
    )
    return from_strides(program, values, dict(enumerate(hints)), (), {}, None)


def from_strides(
    program: Program,
    values: Mapping[str, int],
    given: Mapping[int, tuple[int, ...]],
    unaligned: Container[int],
    aliases: Mapping[int, int],
    ordinal: int | None,
) -> Problem:
    """`given` holds the strides of every input, and of the outputs that are not free to choose."""
    strides = [given[slot] for slot in range(len(program.arrays))]
    chosen = enumerate(output_strides(program, strides, values), len(strides))
    strides += [given.get(slot, free) for slot, free in chosen]
    symbols = dict(values)
    layouts = tuple(
        Layout(abstract(node.shape, steps, symbols, slot), slot not in unaligned, aliases.get(slot))
        for slot, (node, steps) in enumerate(zip(program.buffers, strides, strict=True))
    )
    return Problem(layouts, symbols, strides, ordinal)
