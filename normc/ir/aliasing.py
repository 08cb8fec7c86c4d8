"""Writes to traced values. As in torch, a write to a view reaches its array and other views."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from normc.errors import BadValue
from normc.ir import pieces, shapes
from normc.ir.ops import Traced
from normc.ir.program import Node
from normc.ir.structural import STRUCTURAL

_UNCERTAIN = (
    "torch would make a copy here for some strides and a view for others, as when it merges "
    "the axes of a slice; write `x = x + y`, or take the view after the write"
)


@dataclass
class Memory:
    """What an array and all its views share."""

    argument: Node | None = None  # the input that it is
    immutable: bool = False  # as a JAX array is
    writes: int = 0


@dataclass
class Alias:
    """How a value stands to its memory."""

    memory: Memory = field(default_factory=Memory)
    seen: float = 0  # how many of its writes the value has taken in
    parent: Traced | None = None  # what it is a view of
    view: Node | None = None  # the op that made it so
    dense: bool = True  # no view on the way has reordered or left out elements

    @property
    def is_certain(self) -> bool:
        """Whether it is a view of its parent whatever the array's strides are."""
        assert self.view is not None and self.parent is not None
        if self.view.op == "reshape":
            return self.dense or not shapes.merges(self.view.args[0].shape, self.view.shape)
        return self.view.op not in ("layout", "detach")


def viewing(parent: Traced, view: Node) -> Alias:
    """The alias of a new view of `parent`."""
    own = parent._alias
    dense = own.dense and view.op not in ("permute", "slice", "broadcast")
    return Alias(own.memory, own.memory.writes, parent, view, dense)


def current(x: Traced) -> Node:
    """The node of a value whose memory has been written since it last looked."""
    alias = x._alias
    if alias.parent is None or not alias.is_certain:
        raise BadValue(
            f"{x!r} may share its memory with a value that has been written: {_UNCERTAIN}"
        )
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
                raise BadValue(
                    f"{what}: it may or may not write {memory.argument.name}: {_UNCERTAIN}"
                )
            if alias.view.op == "layout":
                nodes[x] = x._graph._add(replace(alias.view, args=(nodes[x],)))._node
            _separate(x)
            break
        old, held = (pieces.value(x, node) for node in (alias.parent._node, nodes[x]))
        nodes[x := alias.parent] = STRUCTURAL[alias.view.op].written(alias.view, old, held)._node
    memory.writes += 1
    for value, node in nodes.items():
        value._latest, value._alias.seen = node, memory.writes
    if memory.argument:
        x._graph._updates[memory.argument] = nodes[x]


def _separate(x: Traced) -> None:
    """Make `x` an array of its own. What it was a view of can no longer be read."""
    above = x._alias.parent
    while above is not None:
        above._alias.seen, above = -math.inf, above._alias.parent
    x._alias.parent = None
