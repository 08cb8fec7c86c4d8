"""Rewrites that leave a Dynamo graph with one spelling for each thing that can fuse."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from normc.torch import private
from normc.torch.dynamo import nodes, patterns
from normc.torch.dynamo.nodes import argument, example, is_call, is_cast, op_of, operand
from normc.torch.dynamo.signatures import bind
from normc.torch.modes import is_distributed

_RESHAPE_IN_PLACE = (
    "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_",
    "resize_", "resize_as_", "set_",
)  # fmt: skip


@nodes.marker
def conv_bias(input: Any, conv_bias: Any, rank: int) -> Any:
    """The last step of a convolution over `rank` spatial axes."""
    return input + conv_bias.to(input.dtype).reshape(-1, *[1] * rank)


def canonicalize(graph: Graph) -> None:
    # Dynamo's examples show only the last shape of such a tensor.
    reshaped = nodes.storages([n for n in graph.nodes if nodes.spelling(n) in _RESHAPE_IN_PLACE])
    for node in graph.nodes if reshaped else ():
        if nodes.storages(node) & reshaped:
            node.meta["normc_reshaped"] = True
    for node in list(graph.nodes):
        if _is_identity(node):
            node.replace_all_uses_with(operand(node))
            graph.erase_node(node)
    for node in reversed(list(graph.nodes)):  # such as a cache that the model then drops
        copies = is_call(node, "clone", "cat", "getitem", "unsqueeze", "to")
        if copies and nodes.is_plain(node) and not node.users and not nodes.writes(node):
            graph.erase_node(node)
    for node in list(graph.nodes):
        if not is_distributed(example(operand(node))):
            patterns.rewrite_assignments(node)
            patterns.rewrite_padding(node)
    _free_in_place_ops(graph)
    for node in list(graph.nodes):
        if op_of(node) in nodes.CONVOLUTIONS:
            _split_bias(node)
        elif not node._erased:
            patterns.rewrite(node)


def restore_biases(graph: Graph) -> None:
    """Give back to its convolution each bias that no region took."""
    for node in graph.find_nodes(op="call_function", target=conv_bias):
        conv, bias, _ = node.args
        node.prepend(conv)  # a region between the two may make the bias
        _set_bias(conv, bias)
        node.replace_all_uses_with(conv)
        graph.erase_node(node)


def gather_counters(graph: Graph) -> None:
    """Make one op of batch norms' `num_batches_tracked += 1`, which each take a launch."""
    uses = Counter(s for node in graph.nodes for s in nodes.storages(node.all_input_nodes))
    groups: dict[object, list[Node]] = defaultdict(list)
    barrier = None
    for node in graph.nodes:
        if _is_count(node) and all(uses[s] == 1 for s in nodes.storages(node)):
            groups[barrier, example(node).device].append(node)
        elif nodes.is_opaque(node):
            barrier = node
    for group in groups.values():
        if len(group) > 1:
            with graph.inserting_after(group[-1]):
                graph.call_function(private.foreach_add_, ([*map(operand, group)], 1))
            for node in group:
                graph.erase_node(node)


def _is_count(node: Node) -> bool:
    if (
        not is_call(node, "add_", "iadd")
        or node.users
        or not (given := bind(node, "input", "other"))
    ):
        return False
    x, step = given.values()
    counter = nodes.is_plain(x) and example(x).dtype is torch.int64 and not example(x).ndim
    return counter and type(step) is int and step == 1


def _is_identity(node: Node) -> bool:
    x = operand(node) if op_of(node) else None
    if not nodes.is_plain(x):
        return False
    if is_cast(node):
        return example(node) is example(x)
    drops = op_of(node) in ("dropout", "dropout1d", "dropout2d", "dropout3d")
    if drops and (given := bind(node, "input", "p", "training")):
        never = nodes.known_float(given["p"]) == 0
        return given["training"] is False or (never and nodes.specialize(given["p"]) == 0)
    return False


def _free_in_place_ops(graph: Graph) -> None:
    """Mark the in-place ops whose write is seen only through their own result."""
    holders: dict[object, list[Node]] = defaultdict(list)
    switch = None
    for node in graph.nodes:
        switch = node if nodes.switches_mode(node) else switch
        if nodes.is_plain(node) and nodes.is_in_place(node):
            value, earlier = example(node), holders[next(iter(nodes.storages(node)))]
            read = [n for n in earlier if any(u > node and not _is_like(u) for u in n.users)]
            # Under no_grad a write leaves a tensor its history, which a new tensor would lack.
            untracked = value.requires_grad and switch and any(n < switch for n in earlier)
            if (
                not untracked
                and all(n.op.startswith("call") for n in earlier)
                and all(example(n) is value for n in read)
                and private.is_dense(value)
            ):
                for old in read:
                    old.replace_all_uses_with(node, node.__lt__)
                node.meta["normc_pure"] = True
        for storage in nodes.storages(node):
            holders[storage].append(node)


def _is_like(node: Node) -> bool:
    """Whether it reads only its operand's shape and dtype."""
    return is_call(node, "full_like", "zeros_like", "ones_like", "empty_like")


def _split_bias(conv: Node) -> None:
    bias = argument(conv, 2, "bias")
    if nodes.is_plain(bias) and nodes.is_plain(conv) and not is_distributed(example(conv)):
        rank = example(argument(conv, 1, "weight")).ndim - 2
        nodes.supersede(conv, conv_bias, conv, bias, rank)
        _set_bias(conv, None)


def _set_bias(conv: Any, bias: Any) -> None:
    if len(conv.args) > 2:
        conv.update_arg(2, bias)
    else:
        conv.update_kwarg("bias", bias)
