"""Rewrites that leave a Dynamo graph with one spelling for each thing that can fuse."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, Node

from normc.torch.dynamo import nodes
from normc.torch.dynamo.nodes import argument, example, op_of, operand
from normc.torch.dynamo.signatures import bind

CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
# No schema describes these methods. What their other arguments do shows in their result's example.
_CAST_KEYWORDS = {"dtype", "device", "other", "tensor", "non_blocking", "copy"}
_STEPS = ("add", "sub", "mul", "div", "truediv", "pow", "square", "sqrt", "rsqrt", "mean", "var")
_RESHAPE_IN_PLACE = (
    "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_",
    "resize_", "resize_as_", "set_",
)  # fmt: skip


@nodes.marker
def hand_written_norm(
    input: Any, axes: tuple[int, ...], eps: Any, center: bool, by_var: bool, dtype: torch.dtype
) -> Any:
    """Stands for a norm that the model spelled out, and computes it if no region does."""
    x = input.to(torch.promote_types(dtype, torch.float32))
    x = x - x.mean(axes, keepdim=True) if center else x
    spread = x.var(axes, False, keepdim=True) if by_var else x.square().mean(axes, keepdim=True)
    return (x * torch.rsqrt(spread + eps)).to(dtype)


@nodes.marker
def conv_bias(input: Any, conv_bias: Any, rank: int) -> Any:
    """The last step of a convolution over `rank` spatial axes."""
    return input + conv_bias.to(input.dtype).reshape(-1, *[1] * rank)


def is_cast(node: Any) -> bool:
    """Whether it sets its operand's dtype or device, and not its layout."""
    return _is(node, *CASTS) and node.kwargs.keys() <= _CAST_KEYWORDS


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
            nodes.supersede(node, hand_written_norm, *found, example(node).dtype)
            _erase_if_dead(node)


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
                graph.call_function(torch._foreach_add_, ([*map(operand, group)], 1))
            for node in group:
                graph.erase_node(node)


def _is_count(node: Node) -> bool:
    if not _is(node, "add_", "iadd") or node.users or not (given := bind(node, "input", "other")):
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
            read = [n for n in earlier if any(user > node for user in n.users)]
            # Under no_grad a write leaves a tensor its history, which a new tensor would lack.
            untracked = value.requires_grad and switch and any(n < switch for n in earlier)
            if (
                not untracked
                and all(n.op.startswith("call") for n in earlier)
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
        nodes.supersede(conv, conv_bias, conv, bias, rank)
        _set_bias(conv, None)


def _set_bias(conv: Any, bias: Any) -> None:
    if len(conv.args) > 2:
        conv.update_arg(2, bias)
    else:
        conv.update_kwarg("bias", bias)


def _erase_if_dead(node: Node) -> None:
    """Erase the steps of a hand-written norm that nothing else reads."""
    step = is_cast(node) or (_is(node, *_STEPS) and not nodes.writes(node))
    if step and not node.users and not node._erased:
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _erase_if_dead(source)


def _match_norm(node: Node) -> tuple[Node, tuple[int, ...], object, bool, bool] | None:
    """Match `x * rsqrt(mean(x²) + eps)`, and the same with `x - mean(x)` or spelled otherwise."""
    for x, total in _divisions_by_root(node):
        for spread, eps in _both_ways(total, "add"):
            axes = _reduced_axes(spread)
            if axes is None or nodes.known_float(eps) is None or not _is_float(x):
                continue
            whole = _uncentered(x, axes)
            if op_of(spread) == "var":
                matches = _same(whole, operand(spread))
            else:  # the model may subtract the mean once for each use
                base = _squared(operand(spread))
                matches = _same(base, x) or _same(whole, _uncentered(base, axes))
            if matches and _is_undisturbed(_uncast(whole or x), node):
                return whole or x, axes, eps, whole is not None, op_of(spread) == "var"
    return None


def _is(node: object, *ops: str) -> bool:
    return isinstance(node, Node) and nodes.spelling(node) in ops


def _is_float(node: object) -> bool:
    return nodes.is_plain(node) and example(node).is_floating_point()


def _operands(node: Any, *ops: str) -> tuple[Any, ...]:
    """The two operands of a plain binary op, or nothing."""
    given = _is(node, *ops) and bind(node, "input", "exponent" if "pow" in ops else "other")
    return tuple(given.values()) if given else ()


def _both_ways(node: object, op: str) -> list[tuple[Any, ...]]:
    pair = _operands(node, op)
    return [pair, pair[::-1]] if pair else []


def _power(node: Any, op: str, exponent: float) -> Any:
    """The base, if `node` is `op(base)` or `base ** exponent`."""
    raised = _operands(node, "pow")[1:] == (exponent,)
    return operand(node) if raised or (_is(node, op) and bind(node, "input")) else None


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
    """The axes of a mean, or of a biased variance, that keeps them."""
    if not _is(node, "mean", "var") or not _is_float(operand(node)):
        return None
    names = ("input", "dim", "keepdim")
    if _is(node, "mean"):
        given = bind(node, *names)
    else:
        given = bind(node, *names, "unbiased") or bind(node, *names, "correction")
    if not given or not given["keepdim"] or given.get("unbiased", given.get("correction", 0)) != 0:
        return None
    rank = example(operand(node)).ndim
    axes = given["dim"] if isinstance(given["dim"], tuple | list) else [given["dim"]]
    if not rank or not axes or not all(type(axis) is int for axis in axes):
        return None
    return tuple(sorted(axis % rank for axis in axes))


def _uncast(node: Any) -> Any:
    """`node` before any casts that lose nothing."""
    while is_cast(node) and _is_float(node) and _is_float(operand(node)):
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
        sources = [operand(step)] if is_cast(step) else step.all_input_nodes
        pending += [n for n in sources if n is not x and n not in steps and nodes.is_plain(n)]
    memory, node = nodes.storages(x, list(steps)), min(steps)
    while node is not last and not nodes.is_opaque(node) and not nodes.writes(node) & memory:
        node = node.next
    return node is last
