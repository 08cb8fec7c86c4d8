"""The reductions."""

from __future__ import annotations

import math
from typing import Any

from normc.ir import shapes, sizes
from normc.ir.ops import Traced
from normc.ir.program import Node
from normc.ir.sizes import Dim
from normc.ir.structural.basic import Ints, OverAxes
from normc.ir.task_builder import Lowered, Reduced, TaskBuilder, Term


class Reduction(OverAxes):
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
