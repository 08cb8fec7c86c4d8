"""The ops whose elements follow from their index: slices, concatenation, gathers and scatters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from normc.errors import BadIndex
from normc.ir import philox, pieces, sizes
from normc.ir.dtypes import INT64
from normc.ir.ops import Traced
from normc.ir.program import Node
from normc.ir.structural.basic import Ints, Structural, ViewOp
from normc.ir.task_builder import Lowered, Memory, TaskBuilder

_Rules = Sequence[Callable[..., Traced] | None]


class Slice(ViewOp, name="slice"):
    """`attr` holds a (start, step) for each axis, and the node's shape holds the counts."""

    maps = True

    def is_well_shaped(self, node: Node) -> bool:
        return len(node.args[0].shape) == len(node.shape) == len(node.attr)

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        index = []
        for (start, step), count in zip(node.attr, shape, strict=True):
            stop = start + step * count
            index.append(slice(start, stop if stop >= 0 else None, step))
        return arrays[0][tuple(index)]

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        zeros = g._graph._zeros(operands[0]._node.shape, g._node.dtype)
        return self.written(y._node, zeros, g)

    def added_to(self, total: Traced, g: Traced, node: Node) -> Traced | None:
        """The gradients of slices that do not overlap make one concatenation."""
        replaced: list[Node] = []
        result = pieces.placed(total, pieces.cuts(node), g, replaced)
        alike = total._node.dtype is g._node.dtype
        return result if alike and all(map(pieces.is_zero, replaced)) else None

    def carried_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return None if any(cut.axis == axis for cut in pieces.cuts(node)) else axis

    def batched(self, attr: Any) -> Any:
        return ((0, 1), *attr)

    def written(self, node: Node, x: Traced, new: Traced) -> Traced:
        return pieces.placed(x, pieces.cuts(node), new, [])

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        cuts = pieces.cuts(node)

        def sliced(value: Lowered) -> Lowered | None:
            memory = b.memory(value)
            if memory is None:
                for cut in cuts:
                    value = value and b.window(value, *cut)
                return value
            if any(len(memory.runs[cut.axis]) > 1 for cut in cuts):
                return None
            for cut in cuts:
                memory = memory.sliced(*cut)
            result = b.load(memory)
            for axis in sorted({*range(len(node.shape))} - {cut.axis for cut in cuts}):
                b.share_axes(result, value, axis)
            return result

        return b.attempt(node.args[0], sliced, "is sliced")


class Crop(Slice, name="crop"):
    """Its operand's first rows. As an output, all are stored: see `Output.rows`."""


class Concatenate(Structural, name="concatenate"):
    """The operands end to end along the axis `attr`."""

    copies = joins = maps = True

    def is_well_shaped(self, node: Node) -> bool:
        axis = node.attr
        others = {(*n.shape[:axis], *n.shape[axis + 1 :]) for n in (node, *node.args)}
        total = sizes.plus(*(arg.shape[axis] for arg in node.args))
        return len(others) == 1 and sizes.minus(total, node.shape[axis]) == 0

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        return np.concatenate(arrays, node.attr)

    def gradients(self, node: Node) -> _Rules:
        def rule(cut: pieces.Cut) -> Callable[..., Traced]:
            return lambda g, *_: pieces.sliced(g, cut)

        return list(map(rule, pieces.places(node)))

    def carried_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return None if axis == node.attr else axis

    def batched(self, attr: Any) -> Any:
        return attr + 1

    def destinations(self, b: TaskBuilder, node: Node, memory: Memory) -> list[Memory] | None:
        return [memory.sliced(*cut) for cut in pieces.places(node)]

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        return b.concatenated(node, node.attr)


class Gather(Structural, name="gather"):
    """Of (table, index): the table's rows at `index`. `attr` is "wraps" or "fails"."""

    copies = True

    def is_well_shaped(self, node: Node) -> bool:
        return node.shape == (*node.args[1].shape, *node.args[0].shape[1:])

    def data(self, node: Node) -> Sequence[Node]:
        return node.args[:1]

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        table, index = arrays
        _check(index, len(table), node.attr)
        return table[index]

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        """Each row looks through all the indices for its own, which fixes the order of its sum."""
        table, index = operands
        (rows, *rest), count = table._node.shape, sizes.product(index._node.shape)
        numbers, ones = g._graph._positions((rows,)), [1] * len(rest)
        index = pieces.gathered(numbers, index, y._node.attr)  # checked, as the forward pass's is
        chosen = index._reshape((count, 1, *ones)) == numbers._reshape((rows, *ones))
        shares = chosen._apply("where", g._reshape((count, 1, *rest)), 0)
        return shares._reduce("sum", [0])._reshape((rows, *rest))

    def strides(self, node: Node, strides: Ints, old: Ints, new: Ints) -> Ints:
        return [0] * len(new)

    def carried_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return axis if operand == 1 else None

    def takes_batch(self, operands: Sequence[bool]) -> bool:
        return not operands[0]

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        return b.gathered(node.args[0], node.args[1], node.attr)


class Scatter(Structural, name="scatter"):
    """Of (table, values, index): the table with these rows replaced. `attr` is a `Negative`."""

    copies = True

    def is_well_shaped(self, node: Node) -> bool:
        table, values, index = node.args
        return node.shape == table.shape and values.shape == (*index.shape, *table.shape[1:])

    def data(self, node: Node) -> Sequence[Node]:
        return node.args[:2]

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        table, values, index = arrays
        table, kept = table.copy(), (index >= 0) | (node.attr != "skips")
        _check(index[kept], len(table), node.attr)
        table[index[kept]] = values[kept]
        return table

    def gradients(self, node: Node) -> _Rules:
        def of_table(g: Traced, y: Traced, table: Traced, values: Traced, index: Traced) -> Traced:
            zeros = g._graph._zeros(values._node.shape, g._node.dtype)
            return pieces.scattered(g, zeros, index, node.attr)

        def of_values(g: Traced, y: Traced, table: Traced, values: Traced, index: Traced) -> Traced:
            if node.attr != "skips":
                return g[index]
            kept = (index >= 0)._reshape((*index._node.shape, *[1] * (g.ndim - 1)))
            return kept._apply("where", g[index._apply("at_least", 0)], 0)

        return of_table, of_values

    def strides(self, node: Node, strides: Ints, old: Ints, new: Ints) -> Ints:
        return strides if len(old) == len(new) else [0] * len(new)

    def destinations(self, b: TaskBuilder, node: Node, memory: Memory) -> list[Memory] | None:
        return [memory]

    def overlay(self, b: TaskBuilder, node: Node, memory: Memory) -> None:
        if values := b.lowered(node.args[1]):
            b.store(values, memory, node.args[2], node.attr)

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        memory = b.temporary(node, "an array is read after a scatter into it")
        b.store(b.operand(node), memory)
        self.overlay(b, node, memory)
        return b.load(memory)


def _check(index: Any, size: int, negative: pieces.Negative) -> None:
    outside = index[(index < -size * (negative == "wraps")) | (index >= size)]
    if outside.size:
        raise BadIndex(f"index: got {outside.flat[0]}, expected one within the size {size}")


class Generated(Structural):
    """An array of the node's shape that is made from each element's row-major position."""

    is_differentiable = False

    def strides(self, node: Node, strides: Ints, old: Ints, new: Ints) -> Ints:
        return [0] * len(new)

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        return np.arange(np.prod(shape, dtype=np.int64)).reshape(shape)


class Positions(Generated, name="positions"):
    """The positions themselves. Its operand is a constant, and plays no part."""

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        return b.positions(node.shape)


class Random(Generated, name="random"):
    """Of a seed: uniform numbers from 0 to below 1, as `philox.uniform` of the stream `attr`."""

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        return philox.uniform(np, int(arrays[0]), node.attr, super().numpy(np, node, shape))

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        def rule(position: Any, seed: Any) -> Any:
            return b.apply("random", b.converted(seed, INT64), position, attr=node.attr)

        return b.combined(b.positions(node.shape), b.operand(node), rule)
