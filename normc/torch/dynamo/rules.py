"""What each torch op is in normc's IR.

A rule's parameters are the arguments of its torch op that it understands, under torch's names.
A call that sets any other is left to Inductor.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from normc.errors import BadValue
from normc.ir import functions, indexing, norms, pieces
from normc.ir.dtypes import ENCODED
from normc.ir.graph import Value
from normc.ir.ops import Exact
from normc.ir.program import Node
from normc.torch import functional


def _trailing(shape: Any) -> tuple[int, ...]:
    return tuple(range(-len(shape), 0))


def _layer_norm(input: Value, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Value:
    return norms.layer_norm(input, weight, bias, axes=_trailing(normalized_shape), eps=eps)


def _rms_norm(input: Value, normalized_shape: Any, weight: Any, eps: float | None) -> Value:
    eps = functional.default_eps(input.dtype == "float64") if eps is None else eps
    return norms.rms_norm(input, weight, axes=_trailing(normalized_shape), eps=eps)


def _group_norm(input: Value, num_groups: int, weight: Any, bias: Any, eps: float) -> Value:
    return norms.group_norm(input, num_groups, weight, bias, eps=eps)


def _batch_norm(
    input: Value, running_mean: Any, running_var: Any, weight: Any, bias: Any, training: bool,
    momentum: float, eps: float,
) -> Value:  # fmt: skip
    state = {"running_mean": running_mean, "running_var": running_var, "momentum": momentum}
    return norms.batch_norm(input, weight, bias, eps=eps, training=training, **state)


def _instance_norm(
    input: Value, running_mean: Any, running_var: Any, weight: Any, bias: Any,
    use_input_stats: bool, momentum: float, eps: float,
) -> Value:  # fmt: skip
    state = {"running_mean": running_mean, "running_var": running_var, "momentum": momentum}
    return norms.instance_norm(input, weight, bias, eps=eps, training=use_input_stats, **state)


def _hand_written_norm(
    input: Value, axes: Sequence[int], eps: float, center: bool, spread: str, dtype: object
) -> Value:
    if spread == "var":
        return norms.normalize_by_var(input, axes, eps)
    if spread == "mean":
        return norms.normalize(input, axes, eps=eps, center=center)
    count = input._graph._operand(math.prod(input.shape[axis] for axis in axes), "count")
    return norms.normalize(input, axes, eps=eps / count, center=center) * count**-0.5


def _l2_norm(input: Value, p: float, dim: Any, eps: float) -> Value:
    if p != 2:
        raise BadValue(f"it takes p={p}, and normc has only p=2")
    return norms.l2_norm(input, axes=dim, eps=eps)


def _pad(input: Value, pad: Sequence[int], mode: str, value: float | None) -> Value:
    if mode != "constant":
        raise BadValue(f"it pads in the mode {mode!r}")
    pairs = [tuple(pad[i : i + 2]) for i in range(0, len(pad), 2)]
    return indexing.pad(input, [*[(0, 0)] * (input.ndim - len(pairs)), *pairs[::-1]], value or 0)


def _hardtanh(input: Value, min_val: float, max_val: float) -> Value:
    """Unlike `clamp`, it has no gradient at its ends."""
    flat = (input <= min_val) | (input >= max_val)
    return functions.where(flat, input.detach().clip(min_val, max_val), input)


def _clamp(input: Value, min: Any = None, max: Any = None) -> Value:
    """Bounds are written into the source, where a cast that saturates can stand in for them."""
    return input.clip(*(Exact(end) if type(end) is float else end for end in (min, max)))


def _amax(input: Value, dim: Any, keepdim: bool) -> Value:
    """A scale's. Others, such as a pooling's, would not run in the norm's kernel."""
    if not _is_magnitude(input._node):
        raise BadValue("it takes a maximum of something other than magnitudes")
    return input.amax(dim if dim not in ((), []) else None, keepdim)


def _is_magnitude(node: Node) -> bool:
    return node.op == "abs" or (
        node.op in ("cast", "retype", "reshape") and _is_magnitude(node.args[0])
    )


def _full_like(input: Value, fill_value: Any, dtype: object) -> Value:
    fill = input._graph._operand(fill_value, "full_like").astype(dtype or input.dtype)
    return fill.expand(input.shape)


def _placed(input: Value, shape: Sequence[int]) -> Value:
    data = input.view("uint8") if input._node.dtype in ENCODED else input
    ends = [(0, new - old) for new, old in zip(shape, input.shape, strict=True)]
    return indexing.pad(data, ends).view(input.dtype)


def _complex_product(input: Value, other: Value) -> Value:
    real, imaginary = other[..., :1], other[..., 1:]
    return input * real + input.flip(-1) * indexing.concatenate([-imaginary, imaginary], -1)


def _along(x: Value, dim: int, item: object) -> Value:
    return x[(*[slice(None)] * (dim % x.ndim), item)]


def _embedding(input: Value, weight: Value) -> Value:
    """A negative index is out of range, as in torch."""
    return pieces.gathered(weight, weight._index(input, "index"), "fails")


def _index_select(input: Value, dim: int, index: Value) -> Value:
    return _embedding(index.flatten(), input.movedim(dim, 0)).movedim(0, dim)


def _transpose(input: Value, dim0: int, dim1: int) -> Value:
    order = list(range(input.ndim))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return input.permute(order)


def _scale(apply: Callable[[Any, Any], Value]) -> Callable[..., Value]:
    # Diffusers divides every residual sum by a factor of 1.
    return lambda input, other: (
        input if not isinstance(other, Value) and other == 1 else apply(input, other)
    )


def _unary(function: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda input: function(input)


def _binary(function: Callable[[Any, Any], Value]) -> Callable[..., Value]:
    return lambda input, other: function(input, other)


def _truth(x: Any) -> Any:
    return x.astype("bool") if isinstance(x, Value) else bool(x)


def _logical(function: Callable[[Any, Any], Value]) -> Callable[..., Value]:
    return lambda input, other: function(_truth(input), _truth(other))


COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
BITWISE = {
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}  # fmt: skip
_UNARY = (
    "relu", "silu", "sigmoid", "tanh", "mish", "erf", "exp", "abs", "square", "sin", "cos", "exp2",
    "log", "log2", "log1p", "sqrt", "rsqrt", "floor", "ceil", "sign", "relu6", "hardswish",
    "round",
)  # fmt: skip
NORMS: dict[str, Callable[..., Value]] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "hand_written_norm": _hand_written_norm,
    "normalize": _l2_norm,
}
ARITHMETIC_RULES: dict[str, Callable[..., Value]] = {
    "add": lambda input, other: input + other,
    "sub": lambda input, other: input - other,
    "mul": _scale(operator.mul),
    "div": _scale(operator.truediv),
    "truediv": _scale(operator.truediv),
    "neg": _unary(operator.neg),
}
ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **ARITHMETIC_RULES,
    **{name: _unary(getattr(functions, name)) for name in _UNARY},
    "addcmul": lambda input, tensor1, tensor2, value: (
        input + _scale(operator.mul)(tensor1, value) * tensor2
    ),
    **dict.fromkeys(("clamp", "clip"), _clamp),
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "maximum": _binary(functions.maximum),
    "minimum": _binary(functions.minimum),
    "reciprocal": lambda input: 1.0 / input,
    **{name: _binary(getattr(operator, name)) for name in COMPARISONS},
    **{
        name: _binary(getattr(operator, f"__{short}__"))
        for short, long in BITWISE.items()
        for name in (short, long)
    },
    **dict.fromkeys(("invert", "bitwise_not"), _unary(operator.invert)),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_not": lambda input: ~input.astype("bool"),
    "isnan": lambda input: input != input,
    "isinf": lambda input: abs(input) == Exact(math.inf),
    "full_like": _full_like,
    "hardtanh": _hardtanh,
    "prelu": lambda input, weight: functions.prelu(input, weight),
    "where": lambda condition, input, other: functions.where(condition, input, other),
    "masked_fill": lambda input, mask, value: functions.where(mask, value, input),
    "clone": lambda input: input,
    "complex_product": _complex_product,
    "gelu": lambda input, approximate: functions.gelu(input, approximate),
    "leaky_relu": lambda input, negative_slope: functions.leaky_relu(input, negative_slope),
    "elu": lambda input, alpha: functions.elu(input, alpha),
    "softplus": lambda input: functions.softplus(input),
    "pow": lambda input, exponent: input**exponent,
    "conv_bias": lambda input, conv_bias, rank: input + conv_bias.reshape(-1, *[1] * rank),
}
# Their operands are each only a part of their result.
JOINS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(
        ("cat", "concat", "concatenate"), lambda tensors, dim: indexing.concatenate(tensors, dim)
    ),
    "stack": lambda tensors, dim: indexing.stack(tensors, dim),
    "interleave": lambda input, other, dtype: (
        indexing.stack([input, other], -1).flatten(-2).astype(dtype)
    ),
    "pad": _pad,
    "placed": _placed,
}
GATHERS: dict[str, Callable[..., Value]] = {
    "embedding": _embedding,
    "index_select": _index_select,
}
RULES: dict[str, Callable[..., Any]] = {
    **NORMS,
    **ELEMENTWISE,
    **JOINS,
    **GATHERS,
    "amax": _amax,
    "max": lambda input: _amax(input, None, False),
    "permute": lambda input, dims: input.permute(dims),
    "transpose": _transpose,
    "t": lambda input: input.T,
    "swapaxes": lambda input, axis0, axis1: _transpose(input, axis0, axis1),
    **dict.fromkeys(
        ("movedim", "moveaxis"),
        lambda input, source, destination: input.movedim(source, destination),
    ),
    "contiguous": lambda input: input,
    "flip": lambda input, dims: input.flip(dims),
    "chunk": lambda input, chunks, dim: input.chunk(chunks, dim),
    "split": lambda input, split_size, dim: input.split(split_size, dim),
    "split_with_sizes": lambda input, split_sizes, dim: input.split(split_sizes, dim),
    "unbind": lambda input, dim: input.unbind(dim),
    "select": lambda input, dim, index: _along(input, dim, index),
    "narrow": lambda input, dim, start, length: _along(
        _along(input, dim, slice(start, None)), dim, slice(length)
    ),
}
BY_CHANNEL = ("group_norm", "instance_norm", "batch_norm")
