"""Cutting traced values into pieces and joining them, with no checks of the arguments.

Padding, a write to a slice and a slice's gradient are all concatenations. A slice of one is taken
from its pieces, so a piece that nobody has changed stays a plain view of its array.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from normc.ir.ops import Traced
from normc.ir.program import Node
from normc.ir.sizes import Dim, Shape, always_at_most, minus, plus

# What a negative index does in a gather or a scatter: it counts from the end, leaves its row out,
# or is out of range.
Negative = Literal["wraps", "skips", "fails"]
KEEP_ZERO = ("cast", "retype", "broadcast", "reshape", "permute", "layout", "slice")


class Cut(NamedTuple):
    axis: int
    start: Dim
    step: int
    length: Dim


def value(like: Traced, node: Node) -> Traced:
    """`node` as a traced value that shares memory with no other."""
    return type(like)(like._graph, node)


def cuts(node: Node) -> list[Cut]:
    """What a slice takes along each axis that it does not take whole."""
    every = (Cut(i, start, step, node.shape[i]) for i, (start, step) in enumerate(node.attr))
    return [cut for cut in every if cut[1:] != (0, 1, node.args[0].shape[cut.axis])]


def places(node: Node) -> list[Cut]:
    """Where each operand of a concatenation lies."""
    found, start = [], plus()
    for arg in node.args:
        found.append(Cut(node.attr, start, 1, arg.shape[node.attr]))
        start = plus(start, found[-1].length)
    return found


def is_zero(node: Node) -> bool:
    while node.op in KEEP_ZERO:
        node = node.args[0]
    return node.op == "constant" and node.attr == 0


def _resized(shape: Shape, axis: int, *dims: Dim) -> Shape:
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def joined(parts: Sequence[Traced], axis: int) -> Traced:
    """The concatenation of values that have one dtype."""
    nodes = [part._node for part in parts]
    nodes = [n for p in nodes for n in (p.args if _is_joined(p, axis) else [p])]
    nodes = [node for node in nodes if node.shape[axis] != 0] or nodes[:1]
    if len(nodes) == 1:
        return value(parts[0], nodes[0])
    shape = _resized(nodes[0].shape, axis, plus(*(node.shape[axis] for node in nodes)))
    return parts[0]._graph._add(Node("concatenate", tuple(nodes), shape, nodes[0].dtype, axis))


def _is_joined(node: Node, axis: int) -> bool:
    return node.op == "concatenate" and node.attr == axis


def sliced(x: Traced, *taken: Cut) -> Traced:
    """As basic indexing, but the result is no view."""
    node = x._node
    taken = tuple(cut for cut in taken if cut[1:] != (0, 1, node.shape[cut.axis]))
    for cut in taken:
        if _is_joined(node, cut.axis) and (found := _from_pieces(x, cut)):
            return sliced(joined(found, cut.axis), *(other for other in taken if other != cut))
    return x._graph._add(slice_node(node, taken)) if taken else value(x, node)


def slice_node(node: Node, taken: Sequence[Cut]) -> Node:
    shape, steps = list(node.shape), [(plus(), 1)] * len(node.shape)
    for axis, start, step, length in taken:
        shape[axis], steps[axis] = length, (start, step)
    return Node("slice", (node,), tuple(shape), node.dtype, tuple(steps))


def _from_pieces(x: Traced, cut: Cut) -> list[Traced] | None:
    """The parts of a concatenation's operands that `cut` takes, if the sizes tell."""
    if cut.step != 1:
        return None
    found, stop = [], plus(cut.start, cut.length)
    for arg, (axis, start, _, length) in zip(x._node.args, places(x._node), strict=True):
        end = plus(start, length)
        if always_at_most(end, cut.start) or always_at_most(stop, start):
            continue
        firsts, lasts = _ordered(start, cut.start), _ordered(end, stop)
        if not firsts or not lasts or not always_at_most(firsts[1], lasts[0]):
            return None
        part = Cut(axis, minus(firsts[1], start), 1, minus(lasts[0], firsts[1]))
        found.append(sliced(value(x, arg), part))
    return found


def _ordered(a: Dim, b: Dim) -> tuple[Dim, Dim] | None:
    return (a, b) if always_at_most(a, b) else (b, a) if always_at_most(b, a) else None


def placed(base: Traced, taken: Sequence[Cut], new: Traced, replaced: list[Node]) -> Traced:
    """`base` with `new` in the place of a slice. What stood there is added to `replaced`."""
    if not taken:
        replaced.append(base._node)
        return new
    (axis, start, step, length), *rest = taken
    shape, size = base._node.shape, base._node.shape[axis]
    if length == 0:
        return base
    if step < 0 and length != 1:
        last = plus(length, -1)
        forwards = Cut(axis, plus(start, last * step), -step, length)
        return placed(base, [forwards, *rest], sliced(new, Cut(axis, last, -1, length)), replaced)
    if step == 1 or length == 1:
        stop = plus(start, length)
        middle = placed(sliced(base, Cut(axis, start, 1, length)), rest, new, replaced)
        before = sliced(base, Cut(axis, 0, 1, start))
        return joined([before, middle, sliced(base, Cut(axis, stop, 1, minus(size, stop)))], axis)

    # Every so-manyth element is one column of a table that is `step` wide.
    assert isinstance(start, int)
    for column in (start % step, min(start, step - 1)):
        if always_at_most(plus(start - column, length * step), size):
            block = Cut(axis, start - column, 1, length * step)
            table = sliced(base, block)._reshape(_resized(shape, axis, length, step))
            moved = [cut._replace(axis=cut.axis + (cut.axis > axis)) for cut in rest]
            new = new._reshape(_resized(new._node.shape, axis, length, 1))
            table = placed(table, [Cut(axis + 1, column, 1, 1), *moved], new, replaced)
            return placed(base, [block], table._reshape(_resized(shape, axis, block.length)), [])
    assert isinstance(length, int)  # the table's last row would be short
    for first, count in ((0, length - 1), (length - 1, 1)):
        part, cut = Cut(axis, first, 1, count), Cut(axis, start + first * step, step, count)
        base = placed(base, [cut, *rest], sliced(new, part), replaced)
    return base


def scattered(table: Traced, values: Traced, index: Traced, negative: Negative) -> Traced:
    args = (table._node, values._node, index._node)
    return table._graph._add(Node("scatter", args, args[0].shape, args[0].dtype, negative))


def gathered(table: Traced, index: Traced, negative: Negative) -> Traced:
    args = (table._node, index._node)
    shape = (*args[1].shape, *args[0].shape[1:])
    return table._graph._add(Node("gather", args, shape, args[0].dtype, negative))


def fits(x: Traced, shape: Shape) -> Traced:
    """`x` broadcast to `shape`, which it is known to allow."""
    own = x._node.shape
    return x._reshape(((1,) * len(shape) + own)[len(own) :])._broadcast(shape)
