"""One rank's part of a program whose inputs are cut along an axis, if no rank needs another's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from normc.ir import pieces, sizes
from normc.ir.program import CUSTOM_GRADIENT, Node, Program, live
from normc.ir.sizes import Dim, Shape, Size
from normc.ir.structural import STRUCTURAL
from normc.ir.verify import verify
from normc.passes.rules import is_linear


class Share(NamedTuple):
    """Of each `whole` elements along a sharded axis, this rank holds `length` from `start`."""

    start: int
    length: int
    whole: int


class Local(NamedTuple):
    program: Program
    axes: tuple[int, ...]  # along which each output is sharded


class _Sharded(NamedTuple):
    axis: int
    outer: Dim = 1  # after a reshape, the axis may be so many sharded ones end to end


class _Crossing(Exception):
    """A rank would need another's elements."""


def localized(
    program: Program, axes: Mapping[int, int], share: Share, values: Mapping[str, Any]
) -> Local | None:
    """`axes` has the sharded axis of some inputs, by their places. `values` binds the symbols.

    Each rank has the other inputs whole, and gives a part of every output, so that the gradients of
    those inputs are partial sums. `program` must have no updates.
    """
    try:
        return _Localizer(program, share, values).run(axes)
    except _Crossing:
        return None


def specialized(program: Program, values: Mapping[str, int]) -> Program:
    """`program` with numbers in place of its symbols."""

    def fixed(value: Any) -> Any:
        return sizes.mapped(value, lambda size: sizes.evaluate(size, values))

    new: dict[Node, Node] = {}
    for node in dict.fromkeys((*program.inputs, *program.nodes)):
        args = tuple(new[arg] for arg in node.args)
        new[node] = replace(node, args=args, shape=fixed(node.shape), attr=fixed(node.attr))
    return replace(
        program,
        inputs=tuple(new[node] for node in program.inputs),
        nodes=tuple(new[node] for node in program.nodes),
        outputs=tuple(replace(o, node=new[o.node], rows=fixed(o.rows)) for o in program.outputs),
        checks=(),
    )


class _Localizer:
    def __init__(self, program: Program, share: Share, values: Mapping[str, Any]) -> None:
        self.program, self.share, self.values = program, share, values
        self.nodes: list[Node] = []
        # A node that is in neither is the same on every rank, and stays as it is.
        self.sharded: dict[Node, _Sharded] = {}
        self.local: dict[Node, Node] = {}

    def run(self, axes: Mapping[int, int]) -> Local:
        program = self.program
        for place, axis in axes.items():
            self.add(program.inputs[place], (), _Sharded(axis))
        for node in program.nodes:
            if node.op == CUSTOM_GRADIENT and node.args[0] not in self.sharded:
                self.check_replicated(node)
            if not self.sharded.keys().isdisjoint(node.args):
                self.follow(node)
            self.nodes.append(self.local.get(node, node))

        found = [self.sharded.get(output.node) for output in program.outputs]
        for output, where in zip(program.outputs, found, strict=True):
            if where is None or where.outer != 1 or output.rows is not None:
                raise _Crossing
        outputs = tuple(replace(out, node=self.local[out.node]) for out in program.outputs)
        result = replace(
            program,
            inputs=tuple(self.local.get(node, node) for node in program.inputs),
            nodes=live(self.nodes, [output.node for output in outputs]),
            outputs=outputs,
        )
        verify(result)
        return Local(result, tuple(where.axis for where in found if where))

    def check_replicated(self, node: Node) -> None:
        """Each rank applies this custom gradient's rule to a partial sum of the gradient."""
        if not self.sharded.keys().isdisjoint(node.args) or not is_linear(self.program, node):
            raise _Crossing

    def add(self, node: Node, args: tuple[Node, ...], where: _Sharded) -> None:
        shape = list(node.shape)
        extent = sizes.divide(shape[where.axis], where.outer, whole=False)
        if extent is None:
            raise _Crossing
        shape[where.axis] = where.outer * self.part(extent, self.share.length)
        self.sharded[node], self.local[node] = where, replace(node, args=args, shape=tuple(shape))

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
            where = _reshaped(self.sharded[arg], arg.shape, node.shape)
            self.add(node, (self.local[arg],), where)
            return
        places = {
            self.sharded[arg]._replace(axis=self.axis_after(node, i))
            for i, arg in enumerate(node.args)
            if arg in self.sharded
        }
        if len(places) > 1:
            raise _Crossing
        where = places.pop()
        data = STRUCTURAL[node.op].data(node) if node.op in STRUCTURAL else node.args
        cuts = node.op != "gather"  # its table has none of the index's axes
        args = (
            self.local.get(arg) or (self.cut(arg, node, where) if cuts and arg in data else arg)
            for arg in node.args
        )
        self.add(node, tuple(args), where)

    def axis_after(self, node: Node, operand: int) -> int:
        arg = node.args[operand]
        axis = self.sharded[arg].axis
        if node.op not in STRUCTURAL:
            return axis + len(node.shape) - len(arg.shape)
        found = STRUCTURAL[node.op].carried_axis(node, operand, axis)
        if found is None:
            raise _Crossing
        return found

    def cut(self, arg: Node, user: Node, where: _Sharded) -> Node:
        """This rank's part of an operand that it has whole, such as RoPE's table."""
        axis = where.axis + len(arg.shape) - len(user.shape)
        if axis < 0 or arg.shape[axis] != user.shape[where.axis]:  # it broadcasts
            return arg
        if where.outer != 1:
            raise _Crossing
        start, count = (self.part(arg.shape[axis], n) for n in self.share[:2])
        self.nodes.append(pieces.slice_node(arg, [pieces.Cut(axis, start, 1, count)]))
        return self.nodes[-1]


def _reshaped(where: _Sharded, old: Shape, new: Shape) -> _Sharded:
    """The new axis that begins no later than the sharded elements do, and ends after."""
    before = sizes.product(old[: where.axis]) * where.outer
    for axis in reversed(range(len(new))):
        outer = sizes.divide(before, sizes.product(new[:axis]))
        if outer is not None:
            return _Sharded(axis, outer)
    raise _Crossing
