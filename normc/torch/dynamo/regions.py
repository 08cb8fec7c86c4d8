"""Grow a region round a norm in a Dynamo graph, and collapse it into one node.

A region runs at one point, after its inputs are made and before its outputs are first read. A set
of nodes with no such point is refused, so nothing else moves and no cycle can form.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from normc.torch.dynamo import nodes
from normc.torch.dynamo.canonical import is_cast
from normc.torch.dynamo.nodes import elements, example, op_of, operand
from normc.torch.dynamo.translation import (
    ARITHMETIC_RULES,
    Translation,
    Unsupported,
    is_view,
    kind_of_norm,
    operands,
)  # fmt: skip

MAX_MEMBERS = 32
MAX_NORMS = 2


class Region:
    """A set of nodes that can run as one. Raises `Unsupported` if they cannot."""

    def __init__(self, members: Iterable[Node]) -> None:
        self.members = sorted(members)
        self.norms = [node for node in self.members if kind_of_norm(node)]
        # A view that others read stays in the graph, so that it aliases its base as in eager.
        self.inner: set[Node] = set()
        for node in reversed(self.members):
            if not is_view(node) or self.inner.issuperset(node.users):
                self.inner.add(node)
        computed = [node for node in self.members if not is_view(node)]
        self.outputs = [n for n in computed if not (n.users and self.inner.issuperset(n.users))]
        self.translation = Translation(self.members)
        readers = [user for node in self.outputs for user in node.users if user not in self.inner]
        self.before = min([*readers, self.members[-1].next])
        self._check()

    def _check(self) -> None:
        inputs = self.translation.inputs
        if max(inputs) >= self.before:
            raise Unsupported("an output is read before an input is made")
        reductions = {
            (n.shape, n.attr) for n in self.translation.graph._nodes if n.op == "normalize"
        }
        if len(self.members) > MAX_MEMBERS or len(self.norms) > MAX_NORMS or len(reductions) > 1:
            raise Unsupported("it would not be one pass over memory")
        read = nodes.storages(inputs, self.members)
        updated = self.translation.updated
        written = nodes.storages(updated)
        readers = [n for n in self.members if nodes.storages(n.all_input_nodes) & written]
        if len(readers) > 1 or nodes.storages([n for n in inputs if n not in updated]) & written:
            raise Unsupported("it reads the running statistics that it updates")
        node = self.members[0]
        while (node := node.next) < self.members[-1]:
            if node not in self.inner and (
                nodes.is_opaque(node)
                or nodes.writes(node) & read
                or nodes.storages(node.all_input_nodes) & written
            ):
                raise Unsupported(f"it cannot move past {node}")

    def extended(self, *more: Node) -> Region | None:
        try:
            return Region([*self.members, *more])
        except Unsupported:
            return None


def grow(norm: Node) -> Region:
    """The region round `norm`. Raises `Unsupported` if normc cannot take the norm itself."""
    best = region = _with_operands(Region([norm]), norm, spill=True)
    results, tried = {norm}, set[Node]()
    while users := {user for node in results for user in node.users} - tried - {*region.members}:
        tried.add(user := min(users))
        if nodes.is_plain(user) and elements(user) == elements(norm):
            if not (larger := region.extended(user)):
                continue
            region = _with_operands(larger, user, spill=bool(kind_of_norm(user)))
            results.add(user)
            # An op that costs a store of its own is cheaper in the kernel that reads it.
            if len(results.intersection(region.outputs)) <= len(results.intersection(best.outputs)):
                best = region
    return best


def _with_operands(region: Region, node: Node, spill: bool) -> Region:
    """Take in what makes `node`'s operands. With `spill`, also what others read, as outputs."""
    for source in operands(node):
        chain = [source]
        while is_view(chain[-1]) and chain[-1] not in region.members:
            chain.append(operand(chain[-1]))
        source = chain[-1]
        if source in region.members or not nodes.is_plain(source):
            continue
        large = elements(source) == elements(region.norms[0])
        if not large and op_of(source) not in ARITHMETIC_RULES and not is_cast(source):
            continue  # it would be computed again for each element that it is broadcast to
        larger = region.extended(*chain)
        if larger and ((spill and large) or source not in larger.outputs):
            region = _with_operands(larger, source, spill or bool(kind_of_norm(source)))
    return region


@nodes.marker
def pending(*inputs: Any) -> Any:
    """Holds a region's place until the dtypes of its outputs, and so its op, are settled."""
    raise AssertionError("a region was left without an op")


def collapse(region: Region) -> Node:
    """Replace the members by a `pending` node, whose users pick its outputs in order."""
    graph = region.before.graph
    region.outputs += [node for node in _sums_to_save(region) if node not in region.outputs]
    with graph.inserting_before(region.before):
        call = graph.call_function(pending, tuple(region.translation.inputs))
        call.meta = {
            **region.norms[0].meta,
            "example_value": tuple(map(example, region.outputs)),
            "normc_writes": nodes.storages(region.translation.updated),
        }
        for i, output in enumerate(region.outputs):
            result = graph.call_function(operator.getitem, (call, i))
            result.meta = nodes.result_meta(output)
            output.replace_all_uses_with(result, lambda user: user not in region.inner)
    for node in sorted(region.inner, reverse=True):
        graph.erase_node(node)
    return call


def _sums_to_save(region: Region) -> Iterable[Node]:
    """Backward reads only inputs and outputs, and a sum takes half the memory of its addends."""
    for norm in region.norms:
        node = operands(norm)[0]
        while node in region.inner and node not in region.outputs and len(operands(node)) == 1:
            node = operands(node)[0]
        addends = [n for n in operands(node) if elements(n) == elements(norm)]
        adds = node in region.inner and op_of(node) in ("add", "sub") and len(addends) == 2
        if adds and example(norm).requires_grad:
            yield node
