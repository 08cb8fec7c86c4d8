"""What a plan assumes about a buffer in memory, abstracted from one call's strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from normc.ir import sizes
from normc.ir.layout import memory_order
from normc.ir.shapes import named_order
from normc.ir.sizes import Dim, Shape

VECTOR_BYTES = 16
_STRIDE = "stride "


@dataclass(frozen=True)
class Layout:
    strides: tuple[Dim, ...]  # in elements
    aligned: bool = True  # to VECTOR_BYTES; otherwise only to the element
    alias: int | None = None  # for an output, the slot of the input that is the very same memory


def dense(shape: Shape, order: Sequence[int] | None = None) -> Layout:
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        if shape[dim] != 1:
            strides[dim], step = step, step * shape[dim]
    return Layout(tuple(strides))


def abstract(
    shape: Shape, strides: Sequence[int], values: dict[str, int], slot: int
) -> tuple[Dim, ...]:
    """Write a buffer's strides in terms of its sizes.

    A stride that is no product of the sizes inside it becomes a symbol of its own, which is added
    to `values`, so that slices of arrays of any width share a kernel.
    """
    counts = [sizes.evaluate(d, values) for d in shape]
    for name in ("contiguous", "channels_last"):
        guess = dense(shape, named_order(name, len(shape), name)).strides
        pairs = zip(counts, guess, strides, strict=True)
        if 0 in counts or all(n == 1 or sizes.evaluate(g, values) == s for n, g, s in pairs):
            return guess
    result: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for dim in reversed(memory_order(counts, strides)):
        if counts[dim] == 1 and shape[dim] != 1:
            result[dim] = step  # any stride would do, but a store must keep its symbolic axis
        if counts[dim] == 1 or strides[dim] == 0:
            continue
        if sizes.evaluate(step, values) != strides[dim]:
            name = f"{_STRIDE}{slot}.{dim}"
            while name in values:
                name += "'"
            values[name] = strides[dim]
            step = sizes.symbol(name)
        result[dim], step = step, step * shape[dim]
    return tuple(result)


def gaps(strides: Sequence[Dim]) -> int:
    """How many stride symbols they have. Nothing but their values orders two of those."""
    return len({name for name in sizes.names(*strides) if name.startswith(_STRIDE)})


def nominal(stride: Dim) -> float:
    """A number to sort strides by. A stride symbol spans a gap, so it counts as the largest."""
    weights = (1e30 if str(name).startswith(_STRIDE) else 1e3 for name in sizes.symbols(stride))
    return abs(sizes.factor(stride)) * math.prod(weights)
