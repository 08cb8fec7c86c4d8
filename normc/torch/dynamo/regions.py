"""A region: nodes of a Dynamo graph that run as one operator.

A region runs at one point, after its inputs are made and before its outputs are first read. A set
of nodes with no such point is never collapsed, so nothing else moves and no cycle can form.
"""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from normc.ir.graph import finish
from normc.ir.ranks import ALL_TO_ALL
from normc.ir.structural.statistics import normalized_axes
from normc.torch.dynamo import nodes
from normc.torch.dynamo.assignments import assignment
from normc.torch.dynamo.nodes import elements, example, op_of
from normc.torch.dynamo.rules import ELEMENTWISE
from normc.torch.dynamo.translation import Translation, Unsupported, kind_of_norm
from normc.torch.dynamo.views import is_bitcast, is_view, operands
from normc.torch.modes import is_distributed

MAX_MEMBERS = 128
MAX_NORMS = 2
_PLACING = ("full_tensor", "redistribute", "prim_redistribute")
_PLACING_FOR_THEMSELVES = ("linear", "matmul", "sum", "mean")
EXCLUDED = "normc_excluded"  # in the `meta` of a norm that the user wants left
_EFFECTS: weakref.WeakKeyDictionary[Node, bool] = weakref.WeakKeyDictionary()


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
        self.writes = [node for node in self.members if assignment(node)]
        computed = [n for n in self.members if not is_view(n) and n not in self.writes]
        self.outputs = [n for n in computed if not (n.users and self.inner.issuperset(n.users))]
        self.translation = Translation(self.members)
        users = (user for node in (*self.outputs, *self.writes) for user in node.users)
        readers = [user for user in users if user not in self.inner]
        self.before = min([*readers, self.members[-1].next])
        self._check()
        if any(is_distributed(example(node)) for node in self.translation.inputs):
            self._check_shards()

    @property
    def has_place(self) -> bool:
        """Whether all inputs are made before an output is read, and no two of them or the outputs
        are one tensor in two dtypes. A larger region may have that."""
        edges = [*self.translation.inputs, *self.outputs]
        for bitcast in filter(is_bitcast, self.members):
            sharing = [n for n in edges if nodes.storages(n) == nodes.storages(bitcast)]
            if sharing[1:] and sharing[-1] in self.outputs:
                return False
        return max(self.translation.inputs) < self.before

    def _check(self) -> None:
        inputs = self.translation.inputs
        if any(EXCLUDED in norm.meta for norm in self.norms):
            raise Unsupported("the option `exclude` names it")
        reductions = {
            (len(n.args[0].shape), axes, *(n.args[0].shape[axis] for axis in axes))
            for n in self.translation.graph._nodes
            if (axes := normalized_axes(n))
        }
        if len(self.members) > MAX_MEMBERS or len(self.norms) > MAX_NORMS or len(reductions) > 1:
            raise Unsupported("it would not be one pass over memory")
        # A rank with other sizes may grow other regions, but must keep the collectives' order.
        crosses = any(node.op == ALL_TO_ALL for node in self.translation.graph._nodes)
        if crosses and self.norms[1:]:
            raise Unsupported("a norm with a process group shares its region with no other")
        read = nodes.storages(inputs, self.members)
        updated = self.translation.updated
        written = nodes.storages(updated)
        statistics = written - nodes.storages([*map(nodes.operand, self.writes)])
        readers = [n for n in self.members if nodes.storages(n.all_input_nodes) & statistics]
        others = nodes.storages([n for n in inputs if n not in updated])
        written_twice = self.writes and len(written) < len(updated)  # through two views
        if len(readers) > 1 or others & written or written_twice:
            raise Unsupported("it reads the running statistics or other memory that it updates")
        node = self.members[0]
        while (node := node.next) < self.members[-1]:
            if crosses and node.target is pending:
                raise Unsupported(f"it cannot move past {node}")
            if node in self.inner or not (written or _has_effects(node)) or is_view(node):
                continue
            if (
                nodes.is_opaque(node)
                or nodes.writes(node) & read
                or nodes.storages(node.all_input_nodes) & written
            ):
                raise Unsupported(f"it cannot move past {node}")

    def _check_shards(self) -> None:
        """On DTensors a region gathers no input, and changes no placement that the model uses."""
        from normc.torch import sharded

        translation, tensors = self.translation, [*map(example, self.translation.inputs)]
        if translation.seed_place is not None or translation.updated:
            raise Unsupported("it has dropout, writes or running statistics on DTensors")
        if not all(is_distributed(x) and x.device_mesh == tensors[0].device_mesh for x in tensors):
            raise Unsupported("it takes DTensors of one mesh beside other tensors")
        graph = copy.copy(translation.graph)
        graph._outputs = [translation.values[node]._node for node in self.outputs]
        if (program := finish(graph)).symbols:
            raise Unsupported("it takes DTensors whose sizes vary")
        plan = sharded.plan(program, tensors)
        if [x.placements for x in tensors] != plan.inputs:
            raise Unsupported("a rank would need another's shards")
        for node, placements in zip(self.outputs, plan.outputs, strict=True):
            if example(node).placements != placements and (user := _relying_on_placement(node)):
                raise Unsupported(f"{user} may rely on the gather that torch's norm makes")

    def extended(self, *more: Node) -> Region | None:
        try:
            return Region([*self.members, *more])
        except Unsupported:
            return None


def _relying_on_placement(node: Node) -> Node | None:
    """A later node that could fail, or mean something else, if this DTensor lay otherwise."""
    pending, seen = list(node.users), set[Node]()
    while pending:
        user = pending.pop()
        name = getattr(user.target, "__name__", user.target)
        if user in seen or user.op == "output" or name in _PLACING:
            continue
        seen.add(user)
        known = op_of(user) in (*ELEMENTWISE, *_PLACING_FOR_THEMSELVES) or nodes.is_cast(user)
        if nodes.is_in_place(user) or not (known or kind_of_norm(user)):
            return user
        pending += user.users
    return None


def _has_effects(node: Node) -> bool:
    """Each region that is tried asks this of every node between its members."""
    if (known := _EFFECTS.get(node)) is None:
        known = _EFFECTS[node] = nodes.is_opaque(node) or bool(nodes.writes(node))
    return known


@nodes.marker
def pending(*inputs: Any) -> Any:
    """Holds a region's place until the dtypes of its outputs, and so its op, are settled."""
    raise AssertionError("a region was left without an op")


def collapse(region: Region) -> Node:
    """Replace the members by a `pending` node, whose users pick its outputs in order."""
    graph = region.before.graph
    region.outputs += [node for node in _sums_to_save(region) if node not in region.outputs]
    inputs, norm = list(region.translation.inputs), region.norms[0]
    if (place := region.translation.seed_place) is not None:
        device = example(norm).device
        inputs.insert(
            place,
            nodes.inserted(region.before, torch.randint, 2**62, (1,), like=norm, device=device),
        )
    with graph.inserting_before(region.before):
        call = graph.call_function(pending, tuple(inputs))
        call.meta = {
            **region.norms[0].meta,
            "example_value": tuple(map(example, region.outputs)),
            "normc_writes": nodes.storages(region.translation.updated),
        }
        for i, output in enumerate(region.outputs):
            result = graph.call_function(operator.getitem, (call, i))
            result.meta = nodes.result_meta(output)
            output.replace_all_uses_with(result, lambda user: user not in region.inner)
    for write in region.writes:
        write.replace_all_uses_with(nodes.operand(write))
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
