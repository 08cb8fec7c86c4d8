"""The record of a structural op, and the ops that convert or rearrange one operand."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from normc.errors import BadValue
from normc.ir import pieces, shapes, sizes
from normc.ir.ops import Traced
from normc.ir.program import Node
from normc.ir.task_builder import BUILTIN, Lowered, Memory, TaskBuilder, Term, dense

Ints = Sequence[int]

STRUCTURAL: dict[str, Structural] = {}


class Structural:
    """The defaults are those of an op that passes its one operand on unchanged."""

    name: ClassVar[str]
    copies = False  # each element of the result is one of an operand's
    is_view = False  # in torch, the result shares the operand's memory
    is_invertible = False  # it only rearranges, and its gradient rule undoes that
    is_differentiable = True
    converts = False  # it changes the dtype, and so can take a Python number as it is
    reduces = False
    maps = False  # `carried_axis` and `batched` are right for it, so that it shards and batches
    joins = False  # its operands have the result's rank, and do not broadcast
    companion = ""  # a reduction of the same operand, which `gradient` takes as its last argument
    of_empty = math.nan  # each element of the result, where the operands have none

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            cls.name = name
            STRUCTURAL[name] = cls()

    def is_well_shaped(self, node: Node) -> bool:
        return shapes.broadcast_to([arg.shape for arg in node.args], node.shape)

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        """The result, whose shape is `shape`."""
        return arrays[0]

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        """The first operand's gradient. `g` is that of the result `y`."""
        return g

    def gradients(self, node: Node) -> Sequence[Callable[..., Traced] | None]:
        """A rule for each leading operand, as in `Op.gradients`."""
        return (self.gradient,)

    def added_to(self, total: Traced, g: Traced, node: Node) -> Traced | None:
        """`total` plus the operand's gradient, if there is a better way than to add them."""
        return None

    def data(self, node: Node) -> Sequence[Node]:
        """The operands that the result's elements come from, as opposed to indices."""
        return node.args

    def strides(self, node: Node, strides: Ints, old: Ints, new: Ints) -> Ints:
        """Strides that order the result's dimensions as `strides` order the operand's."""
        return strides

    def carried_axis(self, node: Node, operand: int, axis: int) -> int | None:
        """The result's axis whose element i needs only element i of an operand's `axis`, if any."""
        return axis if self.maps else None

    def takes_batch(self, operands: Sequence[bool]) -> bool:
        """Whether it can carry a new first axis that these of its operands have."""
        return self.maps

    def batched(self, attr: Any) -> Any:
        """Its `attr` once there is such an axis."""
        return attr

    def written(self, node: Node, x: Traced, new: Traced) -> Traced:
        """The operand `x` of a view, once the view holds `new`."""
        return self.gradient(new, pieces.value(x, node), x)

    def destinations(self, b: TaskBuilder, node: Node, memory: Memory) -> list[Memory] | None:
        """Where the leading operands go so that the result lies in `memory`, if anywhere."""
        return None

    def overlay(self, b: TaskBuilder, node: Node, memory: Memory) -> None:
        """Store what is left, once the operands are at their `destinations`."""

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        return b.operand(node)


class OverAxes(Structural):
    """Each element of the result depends on all those along the axes `attr`."""

    maps = True

    def carried_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return None if axis in node.attr else axis

    def batched(self, attr: Any) -> Any:
        return tuple(axis + 1 for axis in attr)


def after_batch(order: object) -> tuple[int, ...] | None:
    """An order of axes, behind a new first one. An order that is given by a name is lost."""
    return (0, *(axis + 1 for axis in order)) if isinstance(order, tuple) else None


class Cast(Structural, name="cast"):
    """Rounds to the node's dtype. With an `attr`, even an infinity is first held within ±attr."""

    converts = maps = True

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        (x,), limit = arrays, node.attr
        return node.dtype.round(np.clip(x, -limit, limit) if limit else x)

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        def rule(x: Term) -> Term:
            if limit := node.attr:
                x = b.converted(x, node.dtype.held)
                x = b.apply("at_least", x, b.number(-limit, x))
                x = b.apply("at_most", x, b.number(limit, x))
            return b.converted(x, node.dtype)

        return b.elementwise(node, rule)


class Retype(Structural, name="retype"):
    """Takes the node's dtype without rounding."""

    converts = maps = True

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        if node.args[0].dtype.held is node.dtype.held:
            return b.operand(node)
        return b.elementwise(node, lambda x: b.converted(x, node.dtype.held))


class Bitcast(Structural, name="bitcast"):
    """Rounds to the operand's own dtype, and takes the bits for the node's."""

    is_view = maps = True
    is_differentiable = False

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        old = node.args[0].dtype
        return np.asarray(old.round(arrays[0]), old.numpy).view(node.dtype.numpy)

    def written(self, node: Node, x: Traced, new: Traced) -> Traced:
        raise BadValue(
            f"got a write to a {x.dtype} array through its view as {new.dtype}: "
            f'write `value.view("{x.dtype}")` to the array itself'
        )

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        old, new = node.args[0].dtype.stored, node.dtype.stored
        if old is new:
            return b.operand(node)
        return b.elementwise(
            node, lambda x: b.apply("bitcast", b.converted(x, old), attr=(old, new))
        )


class Normalize(OverAxes, name="normalize"):
    """Of (x, rstd) or (x, rstd, mean): `(x - mean) * rstd`.

    Both statistics are x's own, over the axes `attr`. So the gradient goes to x alone, and
    accounts for them.
    """

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        x, rstd, *mean = arrays
        return (x - mean[0] if mean else x) * rstd

    def gradient(self, g: Traced, xhat: Traced, /, *operands: Traced) -> Traced:
        _, rstd, *mean = operands
        axes = xhat._node.attr
        centered = g - g._reduce("mean", axes) if mean else g
        return rstd * (centered - xhat * (g * xhat)._reduce("mean", axes))

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        return b.elementwise(node, lambda *operands: self.term(b, node, *operands))

    def term(self, b: TaskBuilder, node: Node, *operands: Term) -> Term:
        x, rstd, *mean = (b.converted(term, node.dtype.held) for term in operands)
        centered = b.apply("sub", x, *mean, name="centered") if mean else x
        return b.apply("mul", centered, rstd, attr=BUILTIN, name=node.name)


class ViewOp(Structural):
    copies = is_view = True


class Same(ViewOp):
    maps = True

    def destinations(self, b: TaskBuilder, node: Node, memory: Memory) -> list[Memory] | None:
        return [memory]


class WithLayout(Same, name="layout"):
    """Its operand. As an output, it is laid out as `attr` says: see `Output.order`."""

    is_invertible = True

    def batched(self, attr: Any) -> Any:
        return after_batch(attr)


class Detach(Same, name="detach"):
    """Its operand, to which no gradient flows."""

    is_differentiable = False


class Broadcast(ViewOp, name="broadcast"):
    """Repeats dimensions of size 1 to the node's shape, which has the same rank."""

    maps = True

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        return np.broadcast_to(arrays[0], shape)

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        return b.rearranged(b.operand(node), range(len(node.shape)), node.shape)


class Reshape(ViewOp, name="reshape"):
    """The same elements in the same order, in the node's shape."""

    is_invertible = maps = True  # `passes.sharding` follows an axis through it

    def is_well_shaped(self, node: Node) -> bool:
        return sizes.product(node.args[0].shape) == sizes.product(node.shape)

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        return arrays[0].reshape(shape)

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        return g._reshape(operands[0]._node.shape)

    def strides(self, node: Node, strides: Ints, old: Ints, new: Ints) -> Ints:
        return shapes.reshaped_strides(strides, old, new)

    def destinations(self, b: TaskBuilder, node: Node, memory: Memory) -> list[Memory] | None:
        reshaped = b.regrouped(b.load(memory), node.args[0].shape)
        found = reshaped and b.memory(reshaped)
        if found and found.is_strided:
            return [found._replace(tiling=memory.tiling)]
        if memory.tiling or any(memory.offset):
            return None
        tiling = tuple(run for runs in memory.runs for run in runs if run[0] != 1)
        return [dense(memory.buffer, node.args[0].shape)._replace(tiling=tiling)]

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        reason = "is reshaped across its axes"
        return b.attempt(node.args[0], lambda x: b.regrouped(x, node.shape), reason)


class Permute(ViewOp, name="permute"):
    """The operand's dimensions in the order `attr`."""

    is_invertible = maps = True

    def is_well_shaped(self, node: Node) -> bool:
        return node.shape == tuple(node.args[0].shape[i] for i in node.attr)

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        return arrays[0].transpose(node.attr)

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        return g.permute([y._node.attr.index(i) for i in range(y.ndim)])

    def strides(self, node: Node, strides: Ints, old: Ints, new: Ints) -> Ints:
        return [strides[i] for i in node.attr]

    def carried_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return int(node.attr.index(axis))

    def batched(self, attr: Any) -> Any:
        return after_batch(attr)

    def destinations(self, b: TaskBuilder, node: Node, memory: Memory) -> list[Memory] | None:
        runs = [memory.runs[node.attr.index(i)] for i in range(len(node.attr))]
        return [memory._replace(runs=runs)]

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        return b.rearranged(b.operand(node), node.attr, node.shape)
