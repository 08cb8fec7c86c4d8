"""Writes to traced values. As in torch, a write to a view reaches its array and other views."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from normc.errors import BadValue
from normc.ir import pieces, shapes
from normc.ir.ops import Traced
from normc.ir.program import Node
from normc.ir.structural import STRUCTURAL

# Why a write is not followed through each of these ops, and what to do instead.
_UNCERTAIN = {
    "reshape": "a reshape that merges the axes of a slice or a transpose is a copy for some "
    "strides and a view for others; use `view` for a view, or `clone` for a copy",
    "layout": "`contiguous` and `with_layout` give a copy for some strides and a view for others; "
    "leave that out for a view, or add `clone` for a copy",
    "detach": "normc follows no write through `detach`; leave that out for a view, or add `clone` "
    "for a copy",
}


@dataclass
class Memory:
    """What an array and all its views share."""

    argument: Node | None = None  # the input that it is
    immutable: bool = False  # as a JAX array is
    writes: int = 0
    hidden_by: str = ""  # the op of a view that may be a copy, and has been written


@dataclass
class Alias:
    """How a value stands to its memory."""

    memory: Memory = field(default_factory=Memory)
    seen: float = 0  # how many of its writes the value has taken in
    parent: Traced | None = None  # what it is a view of
    view: Node | None = None  # the op that made it so
    dense: bool = True  # no view on the way has reordered or left out elements
    never_copies: bool = False  # a reshape by `view`

    @property
    def is_certain(self) -> bool:
        """Whether it is a view of its parent whatever the array's strides are."""
        assert self.view is not None and self.parent is not None
        if self.view.op == "reshape":
            old, new = self.view.args[0].shape, self.view.shape
            return self.dense or self.never_copies or not shapes.merged_axes(old, new)
        return self.view.op not in _UNCERTAIN


def viewing(parent: Traced, view: Node) -> Alias:
    """The alias of a new view of `parent`."""
    own = parent._alias
    dense = own.dense and view.op not in ("permute", "slice", "broadcast")
    return Alias(own.memory, own.memory.writes, parent, view, dense)


def current(x: Traced) -> Node:
    """The node of a value whose memory has been written since it last looked."""
    alias = x._alias
    if alias.parent is None or not alias.is_certain:
        reason = _UNCERTAIN[alias.memory.hidden_by if alias.parent is None else alias.view.op]
        raise BadValue(f"{x!r} may share its memory with a value that has been written: {reason}")
    _rely_on(x)
    parent, view = pieces.value(x, alias.parent._node), alias.view
    if view.op == "slice":
        x._latest = pieces.sliced(parent, *pieces.cuts(view))._node
    else:
        x._latest = x._graph._add(replace(view, args=(parent._node,)))._node
    alias.seen = alias.memory.writes
    return x._latest


def write(x: Traced, new: Traced, what: str) -> None:
    """Store `new`, which has x's shape and dtype."""
    memory = x._alias.memory
    if memory.immutable:
        raise BadValue(f"{what}: got an immutable array, as JAX's are; expected a writable one")
    nodes = {x: (new.astype(x._node.dtype) if memory.argument else new)._node}
    while (alias := x._alias).parent is not None:
        if alias.view.op == "broadcast":
            raise BadValue(f"{what}: got a broadcast view, whose elements overlap; expected a copy")
        if not alias.is_certain:
            if memory.argument:
                got = f"got a value that may share its memory with {memory.argument.name}"
                raise BadValue(f"{what}: {got}: {_UNCERTAIN[alias.view.op]}")
            if alias.view.op == "layout":
                nodes[x] = x._graph._add(replace(alias.view, args=(nodes[x],)))._node
            _separate(x)
            break
        _rely_on(x)
        old, held = (pieces.value(x, node) for node in (alias.parent._node, nodes[x]))
        nodes[x := alias.parent] = STRUCTURAL[alias.view.op].written(alias.view, old, held)._node
    memory.writes += 1
    for value, node in nodes.items():
        value._latest, value._alias.seen = node, memory.writes
    if memory.argument:
        x._graph._updates[memory.argument] = nodes[x]


def _rely_on(x: Traced) -> None:
    """Note the axes that an argument's strides must let the view `x` merge."""
    alias, argument = x._alias, x._alias.memory.argument
    if argument and alias.view.op == "reshape" and alias.dense and not alias.never_copies:
        axes = shapes.merged_axes(argument.shape, alias.view.shape)
        x._graph._merged.update((argument, axis) for axis in axes)


def _separate(x: Traced) -> None:
    """Make `x` an array of its own. What it was a view of can no longer be read."""
    x._alias.memory.hidden_by = x._alias.view.op
    above = x._alias.parent
    while above is not None:
        above._alias.seen, above = -math.inf, above._alias.parent
    x._alias.parent = None
