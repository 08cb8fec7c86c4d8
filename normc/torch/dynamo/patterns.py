"""Finds what models spell out in several steps: norms, and RoPE's pairs and scales' padding."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional as F

from normc.torch import fakes
from normc.torch.dynamo import nodes
from normc.torch.dynamo.nodes import example, is_call, is_cast, op_of, operand
from normc.torch.dynamo.signatures import bind

_STEPS = (
    "add", "sub", "mul", "div", "truediv", "pow", "square", "sqrt", "rsqrt", "mean", "var", "sum",
    "norm", "linalg_vector_norm", "clamp", "clamp_min", "view_as_complex", "view_as_real", "max",
    "min", "getitem",
)  # fmt: skip


@nodes.marker
def hand_written_norm(
    input: Any, axes: tuple[int, ...], eps: Any, center: bool, spread: str, dtype: torch.dtype
) -> Any:
    """Stands for a norm that the model spelled out, and computes it if no region does.

    `spread` is "var", or the "mean" or "sum" of the squares.
    """
    x = input.to(torch.promote_types(dtype, torch.float32))
    x = x - x.mean(axes, keepdim=True) if center else x
    if spread == "var":
        return (x * torch.rsqrt(x.var(axes, False, keepdim=True) + eps)).to(dtype)
    return (x * torch.rsqrt(getattr(x.square(), spread)(axes, keepdim=True) + eps)).to(dtype)


@nodes.marker
def complex_product(input: Any, other: Any) -> Any:
    """Of numbers whose real and imaginary parts lie along the last axis."""
    return torch.view_as_real(torch.view_as_complex(input) * torch.view_as_complex(other))


@nodes.marker
def interleave(input: Any, other: Any, dtype: torch.dtype) -> Any:
    """The even and the odd elements along the last axis."""
    return torch.stack([input, other], -1).flatten(-2).to(dtype)


@nodes.marker
def placed(input: Any, shape: tuple[int, ...]) -> Any:
    """`input` in the first corner of an array of zeros."""
    result = torch.zeros(shape, dtype=input.dtype, device=input.device)
    result[tuple(map(slice, input.shape))] = input
    return result


def rewrite(node: Node) -> None:
    """If `node` is the last step of a norm or of a complex product, make that one call."""
    if found := _match_norm(node):
        nodes.supersede(node, hand_written_norm, *found, example(node).dtype)
    elif length := _match_length(node):
        nodes.supersede(node, F.normalize, *length)
    elif largest := _match_maximum(node):
        nodes.supersede(node, torch.amax, *largest)
    elif (pair := _operands(node, "max", "min")) and all(map(nodes.is_plain, pair)):
        nodes.supersede(node, torch.maximum if is_call(node, "max") else torch.minimum, *pair)
    elif factors := _match_complex_product(node):
        pairs = [
            operand(x)
            if is_call(x, "view_as_complex")
            else nodes.inserted(node, torch.view_as_real, x)
            for x in factors
        ]
        nodes.supersede(node, complex_product, *pairs)
    else:
        return
    _erase_if_dead(node)


def rewrite_assignments(node: Node) -> None:
    """`y = empty_like(x); y[..., 0::2] = a; y[..., 1::2] = b`, as in Wan's RoPE."""
    if not is_call(node, "empty_like") or not _is_float(node) or not example(node).is_contiguous():
        return
    writes = sorted(node.users)[:2]
    indices = [(..., slice(start, None, 2)) for start in (0, 1)]
    if [is_call(w, "setitem") and w.args[:2] for w in writes] != [(node, i) for i in indices]:
        return
    values: list[Any] = [write.args[2] for write in writes]
    whole = example(node).shape
    half = [*map(fakes.expression, whole[:-1]), fakes.expression(whole[-1]) / 2]
    between, undisturbed = writes[0], True
    while (between := between.next) is not writes[1]:
        undisturbed &= not nodes.is_opaque(between) and not nodes.writes(between)
    alike = all(_is_float(v) and [*map(fakes.expression, example(v).shape)] == half for v in values)
    if alike and undisturbed and all(example(v).device == example(node).device for v in values):
        joined = nodes.inserted(writes[1].next, interleave, *values, example(node).dtype, like=node)
        joined.meta["example_value"] = example(node)  # whose memory its views share
        for write in writes:
            node.graph.erase_node(write)
        node.replace_all_uses_with(joined)
        node.graph.erase_node(node)


def rewrite_padding(node: Node) -> None:
    """`y = zeros(shape); y[:rows, :columns] = scales`, as before a swizzle."""
    write = min(node.users) if is_call(node, "zeros") and node.users else node
    if not is_call(write, "setitem") or write.args[0] is not node:
        return
    index, value = write.args[1:]
    if not nodes.is_plain(value) or not nodes.is_plain(node):
        return
    part, whole = example(value), example(node)
    sizes = [*map(fakes.expression, (*part.shape, *whole.shape))]
    fixed = all(type(size) is int for size in sizes) and part.ndim == whole.ndim
    alike = (part.dtype, part.device) == (whole.dtype, whole.device) and not part.requires_grad
    if fixed and alike and index == tuple(map(slice, sizes[: part.ndim])):
        new = nodes.inserted(write, placed, value, tuple(sizes[part.ndim :]), like=node)
        new.meta["example_value"] = whole  # whose memory its views share
        node.graph.erase_node(write)
        node.replace_all_uses_with(new)
        node.graph.erase_node(node)


def _match_maximum(node: Node) -> tuple[Any, ...] | None:
    """Match `x.max(dim).values`, and give `amax`'s arguments. The gradients would differ."""
    if not is_call(node, "getitem") or not is_call(pair := node.args[0], "max") or node.args[1]:
        return None
    assert isinstance(pair, Node)
    given = bind(pair, "input", "dim", "keepdim")
    if not given or any(user.users for user in pair.users if user is not node):
        return None
    plain = nodes.is_plain(node) and not example(node).requires_grad
    return tuple(given.values()) if plain and pair.next is node else None


def _match_complex_product(node: Node) -> tuple[Any, ...] | None:
    pair = _operands(operand(node), "mul") if is_call(node, "view_as_real") else ()
    viewed = [x for x in pair if is_call(x, "view_as_complex")]
    if not viewed or not all(
        nodes.is_plain(x) and example(x).dtype is example(viewed[0]).dtype for x in pair
    ):
        return None
    if any(example(x).is_conj() for x in pair) or len(operand(node).users) > 1:
        return None
    return pair if all(_is_undisturbed(operand(x), node) for x in viewed) else None


def _match_length(node: Node) -> tuple[Any, ...] | None:
    """Match `x / x.norm(dim, keepdim=True).clamp(min=eps)`, and give `F.normalize`'s arguments."""
    x, floor = _operands(node, "truediv", "div") or (None, None)
    clamped = is_call(floor, "clamp", "clamp_min") and bind(floor, "input", "min")
    if not clamped or not is_call(length := clamped["input"], "norm", "linalg_vector_norm"):
        return None
    order = "p" if is_call(length, "norm") else "ord"
    given = bind(length, "input", order, "dim", "keepdim")
    if not given or given[order] not in (2, "fro") or given["keepdim"] is not True:
        return None
    same = given["input"] is x and _is_float(x) and example(x).dtype is example(node).dtype
    usual = type(given["dim"]) is int and (nodes.known_float(clamped["min"]) or 0) > 0
    matches = same and usual and _is_undisturbed(x, node)
    return (x, 2.0, given["dim"], clamped["min"]) if matches else None


def _erase_if_dead(node: Node) -> None:
    """Erase the steps of a hand-written norm that nothing else reads."""
    step = is_cast(node) or (is_call(node, *_STEPS) and not nodes.writes(node))
    if is_call(node, "max"):  # whose indices may have been picked, and never read
        for user in [user for user in node.users if not user.users and is_call(user, "getitem")]:
            node.graph.erase_node(user)
    if step and not node.users and not node._erased:
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _erase_if_dead(source)


def _match_norm(node: Node) -> tuple[Node, tuple[int, ...], object, bool, str] | None:
    """Match `x * rsqrt(mean(x²) + eps)`, and the same with `x - mean(x)` or spelled otherwise."""
    for x, total in _divisions_by_root(node):
        for spread, eps in _both_ways(total, "add"):
            spread, kind = _as_mean(spread)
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
                return whole or x, axes, eps, whole is not None, kind
    return None


def _as_mean(node: Any) -> tuple[Any, str]:
    """The reduction that `node` is, and its kind. A sum over its count is a "mean"."""
    total, count = _operands(node, "truediv", "div") or (None, None)
    if is_call(total, "sum") and (axes := _reduced_axes(total)) and isinstance(count, int | float):
        shape = example(operand(total)).shape
        if count == math.prod(fakes.expression(shape[axis]) for axis in axes):
            return total, "mean"
    return node, op_of(node)


def _is_float(node: object) -> bool:
    """Whether it has a float dtype with arithmetic."""
    return nodes.is_plain(node) and example(node).is_floating_point() and example(node).itemsize > 1


def _operands(node: Any, *ops: str) -> tuple[Any, ...]:
    """The two operands of a plain binary op, or nothing."""
    given = is_call(node, *ops) and bind(node, "input", "exponent" if "pow" in ops else "other")
    return tuple(given.values()) if given else ()


def _both_ways(node: object, op: str) -> list[tuple[Any, ...]]:
    pair = _operands(node, op)
    return [pair, pair[::-1]] if pair else []


def _power(node: Any, op: str, exponent: float) -> Any:
    """The base, if `node` is `op(base)` or `base ** exponent`."""
    raised = _operands(node, "pow")[1:] == (exponent,)
    return operand(node) if raised or (is_call(node, op) and bind(node, "input")) else None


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
    centered = is_call(mean, "mean") and _reduced_axes(mean) == axes and _same(operand(mean), x)
    return x if centered else None


def _reduced_axes(node: Any) -> tuple[int, ...] | None:
    """The axes of a mean, a sum or a biased variance that keeps them."""
    if not is_call(node, "mean", "sum", "var") or not _is_float(operand(node)):
        return None
    names = ("input", "dim", "keepdim")
    if is_call(node, "mean", "sum"):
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
