"""Give tensors eager's strides again, wherever other code could tell the difference.

A region's output keeps its input's layout, while eager returns contiguous tensors from most norms,
and code that follows may rely on that. Other strides are safe only as far as they reach nothing but
ops that give the same result for any strides.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from normc.ir.layout import memory_order
from normc.torch.dynamo import nodes
from normc.torch.dynamo.nodes import CASTS, example, is_cast, op_of, operand
from normc.torch.dynamo.regions import pending
from normc.torch.dynamo.rules import ELEMENTWISE
from normc.torch.dynamo.signatures import bind
from normc.torch.dynamo.views import PERMUTATIONS, SPLITS
from normc.torch.fakes import hint
from normc.torch.private import suggest_memory_format

MATMULS = ("linear", "matmul", "mm", "bmm")
CUDNN_DEVICES = ("cuda",)
_RESHAPES = ("view", "reshape", "flatten", "contiguous")
_QUERIES = ("size", "dim", "numel", "setitem")
# These take any strides, and their result may inherit them.
_INDIFFERENT = (
    *ELEMENTWISE.keys() - {"complex_product"},
    *PERMUTATIONS, *SPLITS, "getitem", "unsqueeze", "squeeze", "cat", "concat", "pad",
    "interpolate", "detach", "dropout", "dropout1d", "dropout2d", "dropout3d", "hardsigmoid", "glu",
    "mean", "sum", "amax",
    *(f"{a}{kind}_pool{n}d" for a in ("", "adaptive_") for kind in ("max", "avg") for n in "123"),
)  # fmt: skip


def restore_where_seen(graph: Graph, reordered: set[Node]) -> dict[Node, tuple[int, ...]]:
    """The regions' outputs that their kernels must write in eager's order, with that order.

    `reordered` are those that differ from eager's even for eager's inputs.
    """
    written = set().union(*map(nodes.writes, graph.nodes))
    free: set[Node] = set()  # they can have any strides without a change that could be seen
    for node in reversed(graph.nodes):
        if all(_tolerates(user, user in free, written) for user in node.users):
            free.add(node)
    orders = {}
    moved: set[Node] = set()  # their strides may differ from eager's
    for node in list(graph.nodes):
        inherits = not moved.isdisjoint(node.all_input_nodes) and not _forgets_strides(node)
        if node not in reordered and not inherits:
            continue
        if node in free or node.target is pending:
            moved.add(node)
            if op_of(node) == "view" and (given := bind(node, "input", "size")):
                node.target, node.args, node.kwargs = "reshape", tuple(given.values()), {}
        elif any(source.target is pending for source in node.all_input_nodes):
            orders[node] = _eager_order(node)
        else:  # the output of a convolution, which nothing aliases yet
            _restore(node)
    return orders


def preferred_order(output: Node) -> tuple[int, ...] | None:
    """The order that its reader asks for by `contiguous`, or channels-last for what only 3D
    convolutions read. cuDNN would otherwise transpose it and the result, and Inductor sees to that
    only for 2D ones."""
    value = example(output)
    if any(map(_sets_strides, output.users)):
        return _eager_order(next(iter(output.users)))
    reads = [op_of(user) == "conv3d" and operand(user) is output for user in output.users]
    fast = value.device.type in CUDNN_DEVICES and all(
        example(n).itemsize == 2 for n in output.users if nodes.is_plain(n)
    )
    return (0, 2, 3, 4, 1) if reads and all(reads) and fast and value.ndim == 5 else None


def _restore(node: Node) -> None:
    """Inductor fuses this copy into whatever follows."""
    graph, order, users = node.graph, _eager_order(node), list(node.users)
    with graph.inserting_before(node.next):
        dense = graph.call_method("contiguous", (graph.call_method("permute", (node, order)),))
        restored = graph.call_method("permute", (dense, [*map(order.index, range(len(order)))]))
    restored.meta["example_value"] = example(node)
    for user in users:
        user.replace_input_with(node, restored)


def _eager_order(node: Node) -> tuple[int, ...]:
    value = example(node)
    return memory_order([hint(n) for n in value.shape], [hint(s) for s in value.stride()])


def is_eager_order(node: Node, order: Sequence[int]) -> bool:
    wide = [hint(size) > 1 for size in example(node).shape]
    return [d for d in order if wide[d]] == [d for d in _eager_order(node) if wide[d]]


def _sets_strides(node: Node) -> bool:
    """Whether it is a `contiguous`, and nothing else could tell if it gives a view or a copy."""
    if op_of(node) != "contiguous" or not nodes.is_plain(node):
        return False
    x = operand(node)
    bases = nodes.storages([source for source in x.all_input_nodes if source.target is not pending])
    overwrites_saved = example(node).requires_grad and nodes.is_ever_written(node)
    return len(x.users) == 1 and not nodes.storages(x) & bases and not overwrites_saved


def _forgets_strides(node: Node) -> bool:
    """Whether its result has the same strides whatever strides its inputs have."""
    name = op_of(node)
    if node.kwargs.get("out") is not None:
        return False
    if name in nodes.CONVOLUTIONS:
        tensors = (example(node), example(nodes.argument(node, 1, "weight")))
        return all(suggest_memory_format(t) is not torch.contiguous_format for t in tensors)
    reduces = name in ("mean", "sum") or name.endswith("_loss")
    return (
        name in (*MATMULS, *_QUERIES)
        or _sets_strides(node)
        or (reduces and nodes.is_plain(node) and example(node).ndim <= 1)
    )


def _tolerates(user: Node, free: bool, written: set[Any]) -> bool:
    if user.target is pending or _forgets_strides(user):
        return True
    if op_of(user) in nodes.CONVOLUTIONS:  # its result can be restored, while the bias is added
        return nodes.is_plain(user)
    may_copy = op_of(user) in (*_RESHAPES, *CASTS) and not is_cast(user)
    if may_copy and nodes.is_plain(user) and nodes.is_plain(x := operand(user)):
        # With other strides a view may become a copy, which only a write would tell apart.
        return (
            free
            and example(x).dtype is example(user).dtype
            and not nodes.storages(user, x) & written
        )
    return free and (op_of(user) in _INDIFFERENT or is_cast(user))
