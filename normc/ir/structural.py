"""One record for each structural op: every op that has operands and is not in `ops.OPS`.

A record holds all that the compiler knows of its op: the shape rule, the NumPy meaning, the
gradient, how it carries memory order, and the lowering. To add an op, subclass `Structural` here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from normc.ir import shapes, sizes
from normc.ir.ops import Traced
from normc.ir.program import Node
from normc.ir.sizes import Dim, Shape
from normc.ir.task_builder import BUILTIN, Lowered, Memory, Reduced, TaskBuilder, Term

Ints = Sequence[int]

STRUCTURAL: dict[str, Structural] = {}


class Structural:
    """The defaults are those of an op that passes its one operand on unchanged."""

    name: ClassVar[str]
    copies = False  # each element of the result is one of the operand's, or zero
    is_view = False  # in torch, the result shares the operand's memory
    is_invertible = False  # it only rearranges, and its gradient rule undoes that
    is_differentiable = True
    converts = False  # it changes the dtype, and so can take a Python number as it is
    reduces = False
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

    def strides(self, node: Node, strides: Ints, old: Ints, new: Ints) -> Ints:
        """Strides that order the result's dimensions as `strides` order the operand's."""
        return strides

    def aliases(self, node: Node) -> bool:
        """Whether in torch a write to the result would change the operand."""
        return self.is_view

    def positions(self, node: Node) -> Mapping[int, range]:
        """What a view of a part of its operand takes along each axis, where that is known."""
        return {}

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        return b.operand(node)


class Cast(Structural, name="cast"):
    """Rounds to the node's dtype."""

    converts = True

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        return node.dtype.round(arrays[0])

    def aliases(self, node: Node) -> bool:
        return node.dtype is node.args[0].dtype

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        return b.elementwise(node, lambda x: b.converted(x, node.dtype))


class Retype(Structural, name="retype"):
    """Takes the node's dtype without rounding."""

    converts = True

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        if node.args[0].dtype.held is node.dtype.held:
            return b.operand(node)
        return b.elementwise(node, lambda x: b.converted(x, node.dtype.held))


class Normalize(Structural, name="normalize"):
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
        def rule(*operands: Term) -> Term:
            x, rstd, *mean = (b.converted(term, node.dtype.held) for term in operands)
            centered = b.apply("sub", x, *mean, name="centered") if mean else x
            return b.apply("mul", centered, rstd, attr=BUILTIN, name=node.name)

        return b.elementwise(node, rule)


class ViewOp(Structural):
    copies = is_view = True


class WithLayout(ViewOp, name="layout"):
    """Its operand. As an output, it is laid out as `attr` says: see `Output.order`."""

    is_invertible = True


class Detach(ViewOp, name="detach"):
    """Its operand, to which no gradient flows."""

    is_differentiable = False


class Broadcast(ViewOp, name="broadcast"):
    """Repeats dimensions of size 1 to the node's shape, which has the same rank."""

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        return np.broadcast_to(arrays[0], shape)

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        return b.rearranged(b.operand(node), range(len(node.shape)), node.shape)


class Reshape(ViewOp, name="reshape"):
    """The same elements in the same order, in the node's shape."""

    is_invertible = True

    def is_well_shaped(self, node: Node) -> bool:
        return sizes.product(node.args[0].shape) == sizes.product(node.shape)

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        return arrays[0].reshape(shape)

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        return g._reshape(operands[0]._node.shape)

    def strides(self, node: Node, strides: Ints, old: Ints, new: Ints) -> Ints:
        return shapes.reshaped_strides(strides, old, new)

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        reason = "is reshaped across its axes"
        return b.attempt(node.args[0], lambda x: b.regrouped(x, node.shape), reason)


class Permute(ViewOp, name="permute"):
    """The operand's dimensions in the order `attr`."""

    is_invertible = True

    def is_well_shaped(self, node: Node) -> bool:
        return node.shape == tuple(node.args[0].shape[i] for i in node.attr)

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        return arrays[0].transpose(node.attr)

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        return g.permute([y._node.attr.index(i) for i in range(y.ndim)])

    def strides(self, node: Node, strides: Ints, old: Ints, new: Ints) -> Ints:
        return [strides[i] for i in node.attr]

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        return b.rearranged(b.operand(node), node.attr, node.shape)


class Slice(ViewOp, name="slice"):
    """`attr` holds a (start, step) for each axis, and the node's shape holds the counts."""

    def is_well_shaped(self, node: Node) -> bool:
        return len(node.args[0].shape) == len(node.shape) == len(node.attr)

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        return arrays[0][_index(node.attr, shape)]

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        return g._derive("pad", operands[0]._node.shape, y._node.attr)

    def positions(self, node: Node) -> Mapping[int, range]:
        return {
            axis: range(start, start + step * count, step)
            for axis, ((start, step), count) in enumerate(zip(node.attr, node.shape, strict=True))
            if isinstance(count, int)
        }

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        (x,) = node.args
        cuts = _cuts(node.attr, node.shape, x.shape)

        def sliced(value: Lowered) -> Lowered | None:
            memory = b.memory(value)
            if memory is None or any(len(memory.runs[i]) > 1 for i in cuts):
                return None
            result = b.load(_window(memory, cuts))
            for i in range(len(node.shape)):
                if i not in cuts:
                    b.share_axes(result, value, i)
            return result

        return b.attempt(x, sliced, "is sliced")


class Pad(Structural, name="pad"):
    """The transpose of `slice`: zeros of the node's shape, with the operand placed at `attr`."""

    copies = True
    of_empty = 0

    def is_well_shaped(self, node: Node) -> bool:
        return len(node.args[0].shape) == len(node.shape) == len(node.attr)

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        (x,) = arrays
        padded = np.zeros(shape, x.dtype)
        padded[_index(node.attr, x.shape)] = x
        return padded

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        return g._derive("slice", operands[0]._node.shape, y._node.attr)

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        memory = b.temporary(node, "a slice's gradient is padded with zeros")
        result = b.load(memory)
        b.store(b.constant(0, node), memory)
        b.store(b.operand(node), _window(memory, _cuts(node.attr, node.args[0].shape, node.shape)))
        return result


_Ranges = Sequence[tuple[int, int]]
_Cuts = Mapping[int, tuple[int, int, Dim]]


def _index(ranges: _Ranges, counts: Ints) -> tuple[slice, ...]:
    index = []
    for (start, step), count in zip(ranges, counts, strict=True):
        stop = start + step * count
        index.append(slice(start, stop if stop >= 0 else None, step))
    return tuple(index)


def _cuts(ranges: _Ranges, counts: Shape, whole: Shape) -> _Cuts:
    """The (start, step, count) of each dimension that a slice does not take whole."""
    taken = [(*steps, count) for steps, count in zip(ranges, counts, strict=True)]
    return {i: cut for i, cut in enumerate(taken) if cut != (0, 1, whole[i])}


def _window(memory: Memory, cuts: _Cuts) -> Memory:
    """A slice of `memory`. A dimension that is cut has one run, or none if its size is 1."""
    runs, offset = list(memory.runs), list(memory.offset)
    for i, (start, step, count) in cuts.items():
        if runs[i]:
            ((_, stride),) = runs[i]
            offset.append(stride * start)
            runs[i] = [(count, stride * step)]
    return Memory(memory.buffer, runs, tuple(offset))


class Reduction(Structural):
    """Reduces the axes `attr`, and keeps them with size 1."""

    reduces = True

    def is_well_shaped(self, node: Node) -> bool:
        return node.shape == shapes.reduced(node.args[0].shape, node.attr)

    def numpy(self, np: Any, node: Node, shape: Ints, /, *arrays: Any) -> Any:
        # The order of the elements in memory decides the result's bits.
        return self.reduce(arrays[0].astype(np.float64, order="C"), node.attr)

    def lower(self, b: TaskBuilder, node: Node) -> Lowered:
        return b.reduction(node, lambda reduced: self.term(b, node, reduced))

    def reduce(self, x: Any, axes: Ints) -> Any:
        """The result for a NumPy array."""
        raise NotImplementedError

    def term(self, b: TaskBuilder, node: Node, r: Reduced) -> Term:
        """The result in a Task."""
        raise NotImplementedError


class Sum(Reduction, name="sum"):
    of_empty = 0

    def reduce(self, x: Any, axes: Ints) -> Any:
        return x.sum(axes, keepdims=True)

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        return g._broadcast(operands[0]._node.shape)

    def term(self, b: TaskBuilder, node: Node, r: Reduced) -> Term:
        total = _total(b, r) if r.axes else r.x
        return total if r.repeats == 1 else b.apply("mul", total, b.number(r.repeats, total))


class Max(Reduction, name="max"):
    def reduce(self, x: Any, axes: Ints) -> Any:
        return x.max(axes, keepdims=True, initial=-math.inf)

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        (x,), axes = operands, y._node.attr
        # Not `x == y`: autograd would save y and recompute x, and a last bit's difference between
        # two kernels would leave no winner.
        winners = (x == x._reduce("max", axes))._retype(g._node.dtype)
        return g / winners._reduce("sum", axes) * winners

    def term(self, b: TaskBuilder, node: Node, r: Reduced) -> Term:
        return b.apply("max", r.x, attr=r.axes, name="largest") if r.axes else r.x


class Mean(Reduction, name="mean"):
    def reduce(self, x: Any, axes: Ints) -> Any:
        return _mean(x, axes)

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        return (g / _count(y._node))._broadcast(operands[0]._node.shape)

    def term(self, b: TaskBuilder, node: Node, r: Reduced) -> Term:
        if not r.axes:
            return r.x
        if "var" not in r.ops:
            return b.apply("div", _total(b, r), r.count, name=node.name or "mean")
        mean = _moment(b, r, "mean")  # the variance's own, which costs nothing more
        if node.builtin:
            return mean
        up, small = _scaled_down(b, r)
        rescaled = b.apply("mul", b.apply("div", _total(b, small), r.count), up)
        return _finite_or(b, mean, rescaled, "mean")


class Variance(Reduction, name="var"):
    companion = "mean"

    def reduce(self, x: Any, axes: Ints) -> Any:
        return _mean((x - _mean(x, axes)) ** 2, axes)

    def gradient(self, g: Traced, y: Traced, /, *operands: Traced) -> Traced:
        x, mean = operands
        return g / _count(y._node) * 2 * (x - mean)

    def term(self, b: TaskBuilder, node: Node, r: Reduced) -> Term:
        def variance(of: Reduced) -> Term:
            return b.apply("div", _moment(b, of, "m2"), r.count, name="var")

        if not r.axes:
            return b.apply("sub", r.x, r.x)
        var = variance(r)
        if node.builtin:
            return var
        up, small = _scaled_down(b, r)
        rescaled = b.apply("mul", b.apply("mul", variance(small), up), up)
        return _finite_or(b, var, rescaled, "var")


_HEADROOM = 2.0**32  # scaled down by this, a sum overflows only if its mean does


def _mean(x: Any, axes: Ints) -> Any:
    return x.sum(axes, keepdims=True) / math.prod(x.shape[i] for i in axes)


def _count(node: Node) -> Dim:
    return sizes.product(node.args[0].shape[i] for i in node.attr)


def _total(b: TaskBuilder, r: Reduced) -> Term:
    return b.apply("sum", r.x, attr=r.axes, name="total")


def _moment(b: TaskBuilder, r: Reduced, field: str) -> Term:
    """The "mean" or the "m2", from sums of differences between the values."""
    moments = b.apply("moments", r.x, attr=r.axes, name="moments")
    return b.apply("field", moments, attr=field, name=field)


def _scaled_down(b: TaskBuilder, r: Reduced) -> tuple[Term, Reduced]:
    """A factor, and the values over it: for those whose differences or sums are not finite."""
    up, down = b.number(_HEADROOM, r.x), b.number(1 / _HEADROOM, r.x)
    return up, r._replace(x=b.apply("mul", r.x, down))


def _finite_or(b: TaskBuilder, term: Term, other: Term, name: str) -> Term:
    finite = b.apply("lt", b.apply("abs", term), b.number(math.inf, term))
    return b.apply("where", finite, term, other, name=name)


REDUCTIONS = tuple(name for name, op in STRUCTURAL.items() if op.reduces)
VIEWS = tuple(name for name, op in STRUCTURAL.items() if op.is_view)
INVERTIBLE = tuple(name for name, op in STRUCTURAL.items() if op.is_invertible)
