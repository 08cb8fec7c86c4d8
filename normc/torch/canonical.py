"""Rewrites that leave a Dynamo graph with one spelling for each thing that can fuse."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, Node

from normc.torch import nodes
from normc.torch.nodes import argument, example, op_of, operand

CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
_RESHAPE_IN_PLACE = (
    "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_",
    "resize_", "resize_as_", "set_",
)  # fmt: skip


@nodes.marker
def hand_written_norm(
    x: Any, axes: tuple[int, ...], eps: Any, center: bool, dtype: torch.dtype
) -> Any:
    """Stands for a norm that the model spelled out, and computes it if no region does."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    x = x - x.mean(axes, keepdim=True) if center else x
    return (x * torch.rsqrt(x.square().mean(axes, keepdim=True) + eps)).to(dtype)


@nodes.marker
def conv_bias(y: Any, bias: Any, rank: int) -> Any:
    """The last step of a convolution over `rank` spatial axes."""
    return y + bias.to(y.dtype).reshape(-1, *[1] * rank)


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
    _free_in_place_ops(graph)
    for node in list(graph.nodes):
        if op_of(node) in nodes.CONVOLUTIONS:
            _split_bias(node)
        elif found := _match_norm(node):
            _replace(node, hand_written_norm, *found, example(node).dtype)
            _erase_if_dead(node)


def restore_biases(graph: Graph) -> None:
    """Give back to its convolution each bias that no region took."""
    for node in graph.find_nodes(op="call_function", target=conv_bias):
        conv, bias, _ = node.args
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
                graph.call_function(torch._foreach_add_, ([*map(operand, group)], 1))
            for node in group:
                graph.erase_node(node)


def _is_count(node: Node) -> bool:
    if nodes.spelling(node) not in ("add_", "iadd") or len(node.args) != 2 or node.users:
        return False
    x, step = node.args
    counter = nodes.is_plain(x) and example(x).dtype is torch.int64 and not example(x).ndim
    return counter and type(step) is int and step == 1 and not node.kwargs


def _is_identity(node: Node) -> bool:
    x = operand(node) if op_of(node) else None
    if not nodes.is_plain(x):
        return False
    if op_of(node) in CASTS:
        return example(node) is example(x) and "memory_format" not in node.kwargs
    if op_of(node) in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
        rate = argument(node, 1, "p", 0.5)
        training = argument(node, 2, "training", node.kwargs.get("train", True))
        return training is False or (nodes.known_float(rate) == 0 and nodes.specialize(rate) == 0)
    return False


def _free_in_place_ops(graph: Graph) -> None:
    """Mark the in-place ops whose write is seen only through their own result."""
    holders: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if nodes.is_plain(node) and nodes.is_in_place(node):
            value, earlier = example(node), holders[next(iter(nodes.storages(node)))]
            read = [n for n in earlier if any(user > node for user in n.users)]
            if (
                all(n.op.startswith("call") for n in earlier)
                and all(example(n) is value for n in read)
                and is_non_overlapping_and_dense_or_false(value)
            ):
                for old in read:
                    old.replace_all_uses_with(node, node.__lt__)
                node.meta["normc_pure"] = True
        for storage in nodes.storages(node):
            holders[storage].append(node)


def _split_bias(conv: Node) -> None:
    bias = argument(conv, 2, "bias")
    if nodes.is_plain(bias) and nodes.is_plain(conv):
        rank = example(argument(conv, 1, "weight")).ndim - 2
        _replace(conv, conv_bias, conv, bias, rank)
        _set_bias(conv, None)


def _set_bias(conv: Any, bias: Any) -> None:
    if len(conv.args) > 2:
        conv.update_arg(2, bias)
    else:
        conv.update_kwarg("bias", bias)


def _replace(old: Node, function: Callable[..., Any], *args: Any) -> Node:
    with old.graph.inserting_after(old):
        new = old.graph.call_function(function, args)
    new.meta = {key: value for key, value in old.meta.items() if key != "normc_pure"}
    old.replace_all_uses_with(new, lambda user: user is not new)
    return new


def _erase_if_dead(node: Node) -> None:
    """Erase the steps of a hand-written norm that nothing else reads."""
    if not node.users and op_of(node) and not node._erased:
        steps = node.all_input_nodes
        node.graph.erase_node(node)
        for step in steps:
            _erase_if_dead(step)


def _match_norm(node: Node) -> tuple[Node, tuple[int, ...], object, bool] | None:
    """Match `x * rsqrt(mean(x²) + eps)`, and the same with `x - mean(x)` or spelled otherwise."""
    for x, total in _divisions_by_root(node):
        for spread, eps in _both_ways(total, "add"):
            axes = _reduced_axes(spread)
            if axes is None or nodes.known_float(eps) is None or not nodes.is_plain(x):
                continue
            whole = _uncentered(x, axes)
            if op_of(spread) == "var":
                matches = _is_biased(spread) and _same(whole, operand(spread))
            else:  # the model may subtract the mean once for each use
                base = _squared(operand(spread))
                matches = _same(base, x) or _same(whole, _uncentered(base, axes))
            if matches and _is_undisturbed(_uncast(whole or x), node):
                return whole or x, axes, eps, whole is not None
    return None


def _is(node: object, *ops: str) -> bool:
    return isinstance(node, Node) and nodes.spelling(node) in ops


def _operands(node: Any, *ops: str) -> tuple[Any, ...]:
    """The two operands of a plain binary op, or nothing."""
    return node.args if _is(node, *ops) and len(node.args) == 2 and not node.kwargs else ()


def _both_ways(node: object, op: str) -> list[tuple[Any, ...]]:
    pair = _operands(node, op)
    return [pair, pair[::-1]] if pair else []


def _power(node: Any, op: str, exponent: float) -> Any:
    """The base, if `node` is `op(base)` or `base ** exponent`."""
    raised = _operands(node, "pow")[1:] == (exponent,)
    return operand(node) if raised or _is(node, op) else None


def _divisions_by_root(node: Node) -> list[tuple[Any, Any]]:
    found = [(x, _power(_uncast(r), "rsqrt", -0.5)) for x, r in _both_ways(node, "mul")]
    if pair := _operands(node, "truediv", "div"):
        found.append((pair[0], _power(_uncast(pair[1]), "sqrt", 0.5)))
    return found


def _squared(node: Any) -> Any:
    pair = _operands(node, "mul")
    return pair[0] if pair and _same(*pair) else _power(node, "square", 2)


def _uncentered(node: Any, axes: tuple[int, ...]) -> Node | None:
    """`x`, if `node` is `x - mean(x)` over these axes."""
    x, mean = _operands(node, "sub") or (None, None)
    centered = _is(mean, "mean") and _reduced_axes(mean) == axes and _same(operand(mean), x)
    return x if centered else None


def _reduced_axes(node: Any) -> tuple[int, ...] | None:
    if not _is(node, "mean", "var") or not nodes.is_plain(operand(node)):
        return None
    rank = example(operand(node)).ndim
    given = argument(node, 1, "dim", node.kwargs.get("axis"))
    axes = given if isinstance(given, tuple | list) else [given]
    if not axes or not all(type(axis) is int for axis in axes) or example(node).ndim != rank:
        return None
    return tuple(sorted(axis % rank for axis in axes))


def _is_biased(var: Node) -> bool:
    return argument(var, 2, "unbiased", var.kwargs.get("correction")) == 0


def _uncast(node: Any) -> Any:
    """`node` before any casts that lose nothing."""
    while _is(node, *CASTS) and nodes.is_plain(node):
        new, old = example(node), example(operand(node))
        if new.device != old.device or torch.promote_types(new.dtype, old.dtype) != new.dtype:
            break
        node = operand(node)
    return node


def _same(a: object, b: object) -> bool:
    return a is not None and _uncast(a) is _uncast(b)


def _is_undisturbed(x: Node, last: Node) -> bool:
    """Whether the steps from `x` to `last` run in one grad mode, and nothing writes to them."""
    steps, pending = set(), [last]
    while pending:
        step = pending.pop()
        steps.add(step)
        pending += [n for n in step.all_input_nodes if n is not x and nodes.is_plain(n)]
    memory, node = nodes.storages(x, list(steps)), min(steps)
    while node is not last and not nodes.is_opaque(node) and not nodes.writes(node) & memory:
        node = node.next
    return node is last
