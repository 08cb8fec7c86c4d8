"""The ops for statistics of only some elements, or of more than one rank's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from normc.errors import BadValue
from normc.ir import shapes
from normc.ir.ops import Traced
from normc.ir.program import Node
from normc.ir.ranks import ALL_TO_ALL, Ranks, summed
from normc.ir.structural.basic import Ints, Normalize, OverAxes, Structural
from normc.ir.task_builder import Lowered, Reduced, TaskBuilder, Term

FILLED = "filled"  # the name of a masked norm's operand, with the mean in place of its padding
_NEEDS_TORCH = (
    "process_group: got one in a graph that is compiled, explained or exported whole; its "
    "statistics cross ranks between kernels, so it can only be called, and on torch tensors"
)


class Masked(OverAxes):
    """Of (x, mask), which have one shape: reduces x's true elements over the axes `attr`.

    Where there are none it gives 0.
    """

    reduces = joins = True
    of_empty = 0

    def is_well_shaped(self, node: Node) -> bool:
        x, mask = node.args
        return mask.shape == x.shape and node.shape == shapes.reduced(x.shape, node.attr)

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        x, mask = arrays[0].astype(np.float64, order="C"), np.ascontiguousarray(arrays[1] != 0)
        count = mask.sum(node.attr, keepdims=True)

        def average(values: Any) -> Any:
            return np.where(mask, values, 0).sum(node.attr, keepdims=True) / np.maximum(count, 1)

        if self.name == MaskedCount.name:
            return count
        return average(x) if self.name == MaskedMean.name else average((x - average(x)) ** 2)

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        def rule(r: Reduced) -> Term:
            def field(name: str) -> Term:
                if r.axes:
                    moments = b.apply("moments", r.mask, r.x, attr=r.axes, name="moments")
                    return b.apply("field", moments, attr=name, name=name)
                alone = {"count": r.count, "mean": r.x, "m2": b.apply("sub", r.x, r.x)}
                return b.apply("where", r.mask, alone[name], b.number(0, r.x))

            return self.term(b, r, field)

        return b.reduction(node, rule)

    def term(self, b: TaskBuilder, r: Reduced, field: Callable[[str], Term]) -> Term:
        """The result in a Task, from the "count", the "mean" and the "m2"."""
        raise NotImplementedError


def _sibling(y: Traced, op: str) -> Traced:
    """Another reduction of the same elements."""
    node = y._node
    return y._graph._add(Node(op, node.args, node.shape, node.dtype, node.attr))


class MaskedCount(Masked, name="masked_count"):
    is_differentiable = False

    def term(self, b: TaskBuilder, r: Reduced, field: Callable[[str], Term]) -> Term:
        count = field("count")
        return count if r.repeats == 1 else b.apply("mul", count, b.number(r.repeats, count))


class MaskedMean(Masked, name="masked_mean"):
    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        return (operands[1] != 0)._apply("where", g / _sibling(y, MaskedCount.name).clip(1), 0)

    def term(self, b: TaskBuilder, r: Reduced, field: Callable[[str], Term]) -> Term:
        return field("mean")


class MaskedVariance(Masked, name="masked_var"):
    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        x, mask = operands
        centered = (mask != 0)._apply("where", x - _sibling(y, MaskedMean.name), 0)
        return g / _sibling(y, MaskedCount.name).clip(1) * 2 * centered

    def term(self, b: TaskBuilder, r: Reduced, field: Callable[[str], Term]) -> Term:
        count = b.apply("at_least", field("count"), b.number(1, r.x))
        return b.apply("div", field("m2"), count, name="var")


class NormalizeCounted(Normalize, name="normalize_counted"):
    """Of (x, rstd, count) or (x, rstd, mean, count): `normalize`, by statistics of `count` values.

    `attr` is the axes that those lie along, and then each `Ranks` that they are spread over. Any
    other element along the axes must equal the mean, and its result must have no gradient.
    """

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        return super().numpy(np, node, shape, *arrays[:-1])

    def gradient(self, g: Traced, xhat: Traced, /, *operands: Traced) -> Traced:
        (_, rstd, *mean, count), (axes, *groups) = operands, xhat._node.attr

        def average(values: Traced) -> Traced:
            return summed(values._reduce("sum", axes), map(Ranks._make, groups)) / count

        return rstd * ((g - average(g) if mean else g) - xhat * average(g * xhat))

    def carried_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return None if axis in node.attr[0] else axis

    def batched(self, attr: Any) -> Any:
        return super().batched(attr[0]), *attr[1:]

    def term(self, b: TaskBuilder, node: Node, *operands: Term) -> Term:
        return super().term(b, node, *operands[:-1])


def normalized_axes(node: Node) -> tuple[int, ...]:
    """The axes that a norm's own node works over. Any other node has none."""
    if node.op == NormalizeCounted.name:
        return tuple(node.attr[0])
    is_l2 = node.op == "sum" and node.name == "squares"
    return tuple(node.attr) if node.op == Normalize.name or is_l2 else ()


class AllToAll(Structural, name=ALL_TO_ALL):
    """Along the last axis, element j on rank i becomes element i on rank j.

    `attr` holds the name of the process group. No kernel runs it: see `passes.stages`.
    """

    maps = True
    reduces = True  # so that, like a reduction, it is saved for backward and not done again

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        raise BadValue(_NEEDS_TORCH)

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        return g._derive(ALL_TO_ALL, attr=y._node.attr)

    def carried_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return axis if axis < len(node.shape) - 1 else None

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        raise BadValue(_NEEDS_TORCH)
