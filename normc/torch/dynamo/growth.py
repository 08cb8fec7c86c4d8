"""Grows a region round a norm, and weighs what its edges cost."""

from __future__ import annotations

import functools

import torch
from torch.fx import Node

from normc.ir.structural.statistics import normalized_axes
from normc.torch import fakes
from normc.torch.dynamo import nodes, views
from normc.torch.dynamo.assignments import assignment
from normc.torch.dynamo.nodes import elements, example, is_cast, op_of, operand, size_in_bytes
from normc.torch.dynamo.regions import Region
from normc.torch.dynamo.rules import ARITHMETIC_RULES, BY_CHANNEL, GATHERS, JOINS, RULES
from normc.torch.dynamo.translation import Translation, kind_of_norm
from normc.torch.dynamo.views import is_view, operands

# Inductor fuses these too, besides the ops that normc knows and those that torch calls pointwise.
_FUSED_BY_INDUCTOR = (
    "dropout", "dropout1d", "dropout2d", "dropout3d", "sum", "mean", "amax", "amin", "softmax",
    "glu", "roll", "repeat", "repeat_interleave", "setitem", "copy", "index_copy", "reshape",
)  # fmt: skip
_SMALL = 8  # a tensor with so many times fewer elements than the norm costs little


def grow(norm: Node) -> Region:
    """The region round `norm`. Raises `Unsupported` if normc cannot take the norm itself."""
    with nodes.unchanging():  # each region that it tries asks the same of nearly the same nodes
        return _with_whole_inputs(_grown(norm))


def _grown(norm: Node) -> Region:
    best = region = _with_operands(Region([norm]), norm, spill=True)
    results, tried = {norm}, set[Node]()
    least = _cost(best, results)
    while users := {user for node in results for user in node.users} - tried - {*region.members}:
        tried.add(user := min(users))
        # An op that spreads its operand over more elements would make a second kernel.
        spreads = elements(user) > max(map(elements, results)) and op_of(user) not in JOINS
        known = nodes.is_plain(user) or views.is_split(user)
        writes = assignment(user) is not None
        if not (writes or (known and not spreads)) or not (larger := region.extended(user)):
            continue
        if writes:  # what reads the written tensor is no neighbour of the norm
            region = larger
        else:
            region = _with_operands(larger, user, spill=bool(kind_of_norm(user)))
            results.add(user)
        if region.has_place and (cost := _cost(region, results)) <= least:
            best, least = region, cost
    return best


def _cost(region: Region, results: set[Node]) -> float:
    """The stores of the norm's results, each counted as one unless it is smaller than the norm.

    An op that costs a store of its own is cheaper in the kernel that reads it. But a join that is
    left outside is a copy in any case, and quantized values and their scales are stored anyway.
    """
    whole, cost = max(elements(region.norms[0]), 1), 0.0
    for output in results.intersection(region.outputs):
        byte, small = example(output).itemsize == 1, elements(output) * _SMALL <= whole
        final = not any(map(_fuses, {*views.readers(output)} - {*region.members}))
        if (byte and small) or (final and (byte or small)):
            continue
        cost += min(elements(output) / whole, 1) * (3 if _reaches_join(output, region) else 1)
    return max(cost, 1)


def _reaches_join(output: Node, region: Region) -> bool:
    """Whether ops outside the region that read nothing else of its size lead to a join."""
    pending = [reader for reader in views.readers(output) if reader not in region.members]
    while pending:
        if op_of(node := pending.pop()) in JOINS and not _waits_for(node, region):
            return True
        if _fuses(node) and sum(elements(n) >= elements(node) for n in operands(node)) == 1:
            pending += views.readers(node)
    return False


def _with_operands(region: Region, node: Node, spill: bool, large: bool = True) -> Region:
    """Take in what makes `node`'s operands. With `spill`, also what others read, as outputs."""
    for given in operands(node):
        chain = [given]
        while views.is_whole(chain[-1]) and chain[-1] not in region.members:
            chain.append(operand(chain[-1]))
        source = chain[-1]
        if source in region.members or not nodes.is_plain(source) or views.is_part(source):
            continue
        if op_of(source) == "clone":  # the model keeps a copy so that the original can go
            continue
        full = large and (
            elements(source) == elements(node) or op_of(node) in (*JOINS, "interpolate")
        )
        if (
            not full
            and op_of(source) not in (*ARITHMETIC_RULES, *GATHERS, "getitem")
            and not is_cast(source)
        ):
            continue  # it would be computed again for each element that it is broadcast to
        if not full and not example(source).is_floating_point():
            continue  # an index must lie in memory
        larger = region.extended(*chain)
        if (
            larger
            and larger.has_place >= region.has_place
            and ((spill and full) or source not in larger.outputs)
        ):
            region = _with_operands(larger, source, spill or bool(kind_of_norm(source)), full)
    return region


def _with_whole_inputs(region: Region) -> Region:
    """Take the tensor that inputs are parts of, if this region, or it and a second norm's, read
    nothing else of it. Its gradient is then written in place, and not put together by a copy."""
    for given in region.translation.inputs:
        *chain, base = views.base_of(given)
        if not any(map(views.is_part, chain)) or not nodes.is_plain(base):
            continue
        readers, members = views.readers(base), {*region.members, *_views_of(base)}
        for reader in readers if example(base).requires_grad else ():
            norm = (
                next(iter(reader.users)) if is_cast(reader) and len(reader.users) == 1 else reader
            )
            if reader not in members and kind_of_norm(norm) and region.extended(norm):
                members |= {*_grown(norm).members}
        larger = (
            region.extended(*members - {*region.members}) if members.issuperset(readers) else None
        )
        if (
            larger
            and larger.has_place
            and base in larger.translation.inputs
            and larger.inner.issuperset(_views_of(base))
        ):
            return _with_whole_inputs(_with_operands(larger, min(_views_of(base)), spill=False))
    return region


def _views_of(node: Node) -> list[Node]:
    return [view for user in node.users if is_view(user) for view in (user, *_views_of(user))]


def edges(region: Region) -> list[Node]:
    """The ops that read its results."""
    readers = (reader for output in region.outputs for reader in views.readers(output))
    return sorted({reader for reader in readers if reader not in region.members})


def loss(region: Region) -> str | None:
    """Why the model would move more bytes with this region than with Inductor alone, if it would.

    Inductor makes one kernel of a norm along rows and the ops round it. Each of those that the
    region leaves out costs a trip through memory, forward and again backward. The region saves
    only the second read that Inductor needs for a weight's gradient. For any other norm Inductor
    has no single kernel to lose.
    """
    if not all(map(_is_along_rows, region.norms)):
        return None
    size = max(size_in_bytes(norm) for norm in region.norms)
    cuts: dict[Node, int] = {}
    for output in region.outputs:
        outside = [reader for reader in views.readers(output) if reader not in region.members]
        fused = [n for n in outside if _fuses(n) and not _waits_for(n, region)]
        if fused and elements(output) * _SMALL > elements(region.norms[0]):
            cuts[fused[0]] = size_in_bytes(output) * (1 + (len(fused) == len(outside)))
    for given in region.translation.inputs:
        source = views.base_of(given)[-1]
        full = elements(given) >= min(map(elements, region.norms))
        if full and _fuses(source) and all(n in region.members for n in views.readers(source)):
            cuts[source] = 2 * size_in_bytes(given)
    training = any(example(output).requires_grad for output in region.outputs)
    small = (n for n in region.translation.inputs if elements(n) < min(map(elements, region.norms)))
    saved = 2 * size * (training and any(example(n).requires_grad for n in small))
    if sum(cuts.values()) * (1 + training) <= saved:
        return None
    names = " and ".join(dict.fromkeys(map(nodes.name_of_op, cuts)))
    return f"Inductor fuses it with {names}, and a cut there would move more bytes"


def _is_along_rows(norm: Node) -> bool:
    """Whether what it reduces lies together in memory."""
    if kind_of_norm(norm) in BY_CHANNEL:
        return False
    translation = Translation([norm])
    x, graph = example(translation.inputs[0]), translation.graph
    axes = next(filter(None, map(normalized_axes, graph._nodes)))
    return any(fakes.hint(x.stride(axis)) == 1 for axis in axes)


def _fuses(node: Node) -> bool:
    """Whether Inductor would put it in one kernel with a neighbour."""
    name = op_of(node)
    if is_cast(node) or name in (*RULES, *_FUSED_BY_INDUCTOR):
        return not is_view(node) and not kind_of_norm(node)
    return _is_pointwise(name)


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _waits_for(node: Node, region: Region) -> bool:
    """Whether it reads something that a kernel of another kind makes, after the region's norm."""
    pending, seen = list(node.all_input_nodes), set[Node]()
    while pending:
        source = pending.pop()
        if source in seen or source in region.members or source < region.norms[0]:
            continue
        if (
            nodes.is_plain(source)
            and source.all_input_nodes
            and not (_fuses(source) or is_view(source))
        ):
            return True
        seen.add(source)
        pending += source.all_input_nodes
    return False
