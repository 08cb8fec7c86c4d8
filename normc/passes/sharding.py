"""One rank's part of a program whose inputs are cut along an axis.

Ranks exchange the results of reductions over that axis, and never the elements themselves.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from normc.ir import pieces, sizes, statistics
from normc.ir.functions import where
from normc.ir.graph import Value, reopen
from normc.ir.program import CUSTOM_GRADIENT, Node, Program, live, rewritten
from normc.ir.ranks import Ranks, summed
from normc.ir.sizes import Dim, Shape, Size
from normc.ir.structural import NORMALIZING, STRUCTURAL
from normc.ir.structural.statistics import normalized_axes
from normc.ir.verify import verify
from normc.passes.autodiff import varying
from normc.passes.rules import is_linear

_MERGED = ("sum", "mean", "var", "masked_count", "masked_mean", "masked_var")


class Share(NamedTuple):
    """Of each `whole` elements along a sharded axis, this rank holds `length` from `start`."""

    start: int
    length: int
    whole: int


class Local(NamedTuple):
    program: Program
    axes: tuple[int | None, ...]  # along which each output is sharded; None if all ranks have it


class _Sharded(NamedTuple):
    axis: int
    outer: Dim = 1  # after a reshape, the axis may be so many sharded ones end to end


class _Crossing(Exception):
    """A rank would need another's elements."""


def localized(
    program: Program, axes: Mapping[int, int], share: Share, values: Mapping[str, Any], ranks: Ranks
) -> Local | None:
    """`axes` has the sharded axis of some inputs, by their places. `values` binds the symbols.

    Each of the `ranks` has the other inputs whole, and their gradients are partial sums. `program`
    must have no updates. None if a rank would need another's elements.
    """
    try:
        return _Localizer(program, share, values, ranks).run(axes)
    except _Crossing:
        return None


def specialized(program: Program, values: Mapping[str, int]) -> Program:
    """`program` with numbers in place of its symbols."""

    def fixed(value: Any) -> Any:
        return sizes.mapped(value, lambda size: sizes.evaluate(size, values))

    program = rewritten(program, lambda n: replace(n, shape=fixed(n.shape), attr=fixed(n.attr)))
    outputs = tuple(replace(output, rows=fixed(output.rows)) for output in program.outputs)
    return replace(program, outputs=outputs, checks=())


class _Localizer:
    def __init__(
        self, program: Program, share: Share, values: Mapping[str, Any], ranks: Ranks
    ) -> None:
        self.program, self.share, self.values, self.ranks = program, share, values, ranks
        self.graph = reopen(replace(program, nodes=()), program.name)
        self.sharded: dict[Node, _Sharded] = {}  # any other node is the same on every rank
        self.local: dict[Node, Node] = {}  # any other node stays as it is
        self.moments: dict[object, statistics.Moments] = {}  # by a reduction's operands and axes

    def run(self, axes: Mapping[int, int]) -> Local:
        program, graph = self.program, self.graph
        for i, axis in axes.items():
            self.add(program.inputs[i], (), _Sharded(axis))
        for node in program.nodes:
            graph._origin = node
            if node.op == CUSTOM_GRADIENT and node.args[0] not in self.sharded:
                self.check_replicated(node)
            if not self.sharded.keys().isdisjoint(node.args):
                self.follow(node)
            elif not self.local.keys().isdisjoint(node.args):
                self.local[node] = replace(node, args=tuple(map(self.own, node.args)))
            graph._nodes.append(self.own(node))

        found = [self.sharded.get(output.node) for output in program.outputs]
        for output, place in zip(program.outputs, found, strict=True):
            if place and (place.outer != 1 or output.rows is not None):
                raise _Crossing
        outputs = tuple(replace(out, node=self.result(out.node)) for out in program.outputs)
        result = replace(
            program,
            inputs=tuple(map(self.own, program.inputs)),
            nodes=live([*dict.fromkeys(graph._nodes)], [output.node for output in outputs]),
            outputs=outputs,
        )
        verify(result)
        return Local(result, tuple(place and place.axis for place in found))

    def own(self, node: Node) -> Node:
        return self.local.get(node, node)

    def result(self, node: Node) -> Node:
        """Each rank is given the whole gradient of an output that all have, so only one uses it."""
        if node in self.sharded or node not in varying(self.program, self.program.inputs):
            return self.own(node)
        value = Value(self.graph, self.own(node))._retype(node.dtype.held)
        first = self.graph._apply("eq", self.share.start, 0)
        return where(first, value, value.detach()).astype(node.dtype)._node

    def check_replicated(self, node: Node) -> None:
        """Each rank applies this custom gradient's rule to a partial sum of the gradient."""
        if not self.sharded.keys().isdisjoint(node.args) or not is_linear(self.program, node):
            raise _Crossing

    def add(self, node: Node, args: tuple[Node, ...], place: _Sharded) -> None:
        shape = list(node.shape)
        extent = sizes.divide(shape[place.axis], place.outer, whole=False)
        if extent is None:
            raise _Crossing
        shape[place.axis] = place.outer * self.part(extent, self.share.length)
        self.sharded[node], self.local[node] = place, replace(node, args=args, shape=tuple(shape))

    def part(self, extent: Dim, count: int) -> Dim:
        """`count` in each `share.whole` of the elements."""
        if sizes.evaluate(extent, self.values, exact=False) % self.share.whole:
            raise _Crossing
        if isinstance(extent, int):
            return extent // self.share.whole * count
        return count and Size(extent.factor * Fraction(count, self.share.whole), extent.symbols)

    def follow(self, node: Node) -> None:
        if node.op == "reshape":
            (arg,) = node.args
            place = _reshaped(self.sharded[arg], arg.shape, node.shape)
            self.add(node, (self.local[arg],), place)
            return
        places = {
            self.sharded[arg]._replace(axis=self.axis_after(node, i))
            for i, arg in enumerate(node.args)
            if arg in self.sharded
        }
        if len(places) > 1:
            raise _Crossing
        place = places.pop()
        data = STRUCTURAL[node.op].data(node) if node.op in STRUCTURAL else node.args
        cuts = node.op != "gather"  # its table has none of the index's axes
        user = node.args[0] if node.op in _MERGED else node
        args = tuple(
            self.cut(self.own(arg), user, place)
            if cuts and arg in data and arg not in self.sharded
            else self.own(arg)
            for arg in node.args
        )
        if place.axis not in _spanned(node):
            self.add(node, args, place)
        elif node not in self.program.computed:  # a user's rule expects the whole gradient
            raise _Crossing
        elif node.op in _MERGED:
            self.local[node] = self.merged(node, args)
        else:
            self.add(node, args, place)
            self.local[node] = replace(self.counting(node, args), shape=self.local[node].shape)

    def merged(self, node: Node, args: tuple[Node, ...]) -> Node:
        """The reduction over every rank's elements."""
        if self.ranks.size == 1:
            return replace(node, args=args)
        x, *mask = (Value(self.graph, arg) for arg in args)
        x, key = x._retype(node.dtype.held), (node.args, node.attr, node.builtin)
        with self.graph._builtin(node.builtin):
            if node.op == "sum":
                total = summed(x._reduce("sum", node.attr), [self.ranks])
                return total._retype(node.dtype)._node
            if key not in self.moments:
                own = statistics.of_part(x, node.attr, mask[0] if mask else None)
                self.moments[key] = statistics.across(own, self.ranks)
            found: Value = getattr(self.moments[key], node.op.removeprefix("masked_"))
            return found._retype(node.dtype)._node

    def counting(self, node: Node, args: tuple[Node, ...]) -> Node:
        """The norm, with a gradient whose sums take in the other ranks."""
        if self.ranks.size == 1:
            return replace(node, args=args)
        if node.op == "normalize_counted":
            return replace(node, args=args, attr=(*node.attr, self.ranks))
        count = self.graph._operand(sizes.product(node.shape[i] for i in node.attr), "count")
        args = (*args, count._retype(node.dtype)._node)
        return replace(node, op="normalize_counted", args=args, attr=(node.attr, self.ranks))

    def axis_after(self, node: Node, operand: int) -> int:
        arg = node.args[operand]
        axis = self.sharded[arg].axis
        if node.op not in STRUCTURAL:
            return axis + len(node.shape) - len(arg.shape)
        if axis in _spanned(node):
            return axis
        found = STRUCTURAL[node.op].carried_axis(node, operand, axis)
        if found is None:
            raise _Crossing
        return found

    def cut(self, arg: Node, user: Node, place: _Sharded) -> Node:
        """This rank's part of an operand that it has whole, such as RoPE's table."""
        axis = place.axis + len(arg.shape) - len(user.shape)
        if axis < 0 or arg.shape[axis] != user.shape[place.axis]:  # it broadcasts
            return arg
        if place.outer != 1:
            raise _Crossing
        start, count = (self.part(arg.shape[axis], n) for n in self.share[:2])
        return self.graph._add(pieces.slice_node(arg, [pieces.Cut(axis, start, 1, count)]))._node


def _spanned(node: Node) -> tuple[int, ...]:
    """The axes that it reduces or normalizes, if ranks can do that by exchanging statistics."""
    if node.op in NORMALIZING:
        return normalized_axes(node)
    return node.attr if node.op in _MERGED else ()


def _reshaped(place: _Sharded, old: Shape, new: Shape) -> _Sharded:
    """The new axis that begins no later than the sharded elements do, and ends after."""
    before = sizes.product(old[: place.axis]) * place.outer
    # An axis of one element begins where the next does, so it is matched with another such.
    units = (
        [i for i, n in enumerate(shape) if n == 1 and sizes.product(shape[:i]) == before][::-1]
        for shape in (old, new)
    )
    for was, axis in zip(*units, strict=False):
        if was == place.axis:
            return _Sharded(axis)
    for axis in reversed(range(len(new))):
        outer = sizes.divide(before, sizes.product(new[:axis]))
        if outer is not None:
            return _Sharded(axis, outer)
    raise _Crossing
