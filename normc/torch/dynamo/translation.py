"""Translate nodes of a Dynamo graph into normc's IR.

A rule's parameters are the arguments of its torch op that it understands, under torch's names.
A call that sets any other is left to Inductor.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from normc.api.jit import FUNCTIONS
from normc.errors import NormcError
from normc.ir import functions, norms
from normc.ir.dtypes import ARITHMETIC, as_dtype
from normc.ir.graph import Graph, Value
from normc.torch import functional
from normc.torch.dynamo import nodes, traced
from normc.torch.dynamo.canonical import is_cast
from normc.torch.dynamo.nodes import example, op_of, operand
from normc.torch.dynamo.signatures import bind

_DTYPES = {getattr(torch, dtype.name) for dtype in ARITHMETIC}


class Unsupported(NormcError):
    """These nodes cannot be one region. The message says why, for the report."""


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


NORMS: dict[str, Callable[..., Value]] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "hand_written_norm": lambda input, axes, eps, center, by_var, dtype: (
        norms.normalize_by_var(input, axes, eps)
        if by_var
        else norms.normalize(input, axes, eps=eps, center=center)
    ),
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
    **{
        name: _unary(getattr(functions, name))
        for name in ("relu", "silu", "sigmoid", "tanh", "mish", "erf", "exp", "abs", "square")
    },
    "gelu": lambda input, approximate: functions.gelu(input, approximate),
    "leaky_relu": lambda input, negative_slope: functions.leaky_relu(input, negative_slope),
    "elu": lambda input, alpha: functions.elu(input, alpha),
    "softplus": lambda input: functions.softplus(input),
    "pow": lambda input, exponent: input**exponent,
    "conv_bias": lambda input, conv_bias, rank: input + conv_bias.reshape(-1, *[1] * rank),
}
_RULES: dict[str, Callable[..., Value]] = {
    **NORMS,
    **ELEMENTWISE,
    "permute": lambda input, dims: input.permute(dims),
    "transpose": _transpose,
    "contiguous": lambda input: input,
}
BY_CHANNEL = ("group_norm", "instance_norm", "batch_norm")
RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")


def _drop_in(node: Node) -> Callable[..., Value] | None:
    """The rule of one of normc's own norm functions. Its arguments follow the handle."""
    function = FUNCTIONS[str(node.args[0])] if node.target is traced.call else None
    return function.function if function and function in functional.NORMS else None


def kind_of_norm(node: Node) -> str | None:
    """What the report calls this norm, or None if it is no norm."""
    if rule := _drop_in(node):
        return rule.__name__.strip("_")
    return op_of(node) if op_of(node) in NORMS else None


def is_view(node: Node) -> bool:
    """Whether it is a view that the IR has, of the whole of its operand."""
    name = nodes.spelling(node)
    if name == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        if not all(item is None or item is ... or item == slice(None) for item in index):
            return False
    elif name not in (*RESHAPES, "permute", "transpose"):
        return False
    x = operand(node)
    plain = nodes.is_plain(node) and nodes.is_plain(x)
    return (
        plain
        and example(node).dtype is example(x).dtype
        and nodes.storages(node) == nodes.storages(x)
    )


def operands(node: Node) -> list[Node]:
    """The tensors whose values it reads."""
    given = [operand(node)] if is_cast(node) or is_view(node) else node.all_input_nodes
    return [n for n in given if isinstance(example(n), torch.Tensor)]


class Translation:
    """The IR of `members`, with no outputs chosen yet. What else they read becomes `inputs`."""

    def __init__(self, members: Sequence[Node]) -> None:
        self.graph = Graph()
        self.inputs: list[Node] = []
        self.values: dict[Node, Value] = {}
        self._sizes: dict[object, Any] = {}
        self._equal: dict[object, Any] = {}
        for node in members:
            self._check(node)
            self._equate_sizes(node)
        for node in members:
            try:
                self.values[node] = self._translate(node)._retype(as_dtype(example(node).dtype))
            except NormcError as error:
                raise Unsupported(str(error)) from None

    @property
    def updated(self) -> list[Node]:
        return [n for n in self.inputs if self.graph._state(self.values[n]) in self.graph._updates]

    def _check(self, node: Node) -> None:
        for tensor in (node, *operands(node)):
            value = example(tensor)
            if "normc_reshaped" in tensor.meta:
                raise Unsupported("the model reshapes one of its tensors in place")
            if not nodes.is_plain(tensor):
                got = type(value).__name__
                raise Unsupported(f"it takes a {got}, or runs inside a torch.func transform")
            if value.dtype not in _DTYPES:
                raise Unsupported(f"it takes the dtype {value.dtype}")
            if value.device.type not in ("cpu", "cuda") or value.device != example(node).device:
                raise Unsupported(f"it takes a tensor on {value.device}")
        if nodes.is_in_place(node) and "normc_pure" not in node.meta:
            raise Unsupported("it writes to memory that others read")

    def _translate(self, node: Node) -> Value:
        name = op_of(node)
        if is_view(node) and name not in ("permute", "transpose"):
            return self._reshape(node, self._value(operand(node), "x"))
        if is_cast(node):
            return self._value(operand(node), "x").astype(example(node).dtype)
        given: dict[str, Any] | None
        if rule := _drop_in(node):
            given = inspect.signature(rule).bind(*node.args[1:], **node.kwargs).arguments
        elif rule := _RULES.get(name):
            given = bind(node, *inspect.signature(rule).parameters)
        else:
            raise Unsupported(f"{name or node.target} is not an op of normc's")
        if given is None:
            raise Unsupported(f"{name} has an argument that normc does not take")
        values = {key: self._argument(node, key, value) for key, value in given.items()}
        if name in NORMS:  # autocast widens a norm's input without leaving a node
            values["input"] = values["input"]._retype(as_dtype(example(node).dtype))
        return rule(**values)

    def _argument(self, node: Node, name: str, given: Any) -> Any:
        if isinstance(example(given), torch.Tensor):
            return self._value(given, "x" if name == "input" else name)
        # A guard on a factor that changes would compile the whole graph again for each value.
        free = op_of(node) in ARITHMETIC_RULES and nodes.known_float(given) != 1
        value = given if free else nodes.specialize(given)
        if isinstance(value, Node):
            raise Unsupported(f"its {name} is known only at run time")
        return value

    def _value(self, node: Node, name: str) -> Value:
        """Names come from roles, so that layers that are alike share a program."""
        if node not in self.values:
            name += str(len(self.inputs)) if name in self.graph._inputs else ""
            shape = [self._size(size, f"n{len(self._sizes)}") for size in example(node).shape]
            self.values[node] = self.graph.input(name, shape, example(node).dtype)
            self.inputs.append(node)
        return self.values[node]

    def _size(self, size: int | torch.SymInt, unknown: Any) -> Any:
        """A number, or one symbol for each of Dynamo's expressions."""
        expr = self._expression(size)
        if isinstance(expr, int):
            return expr
        return self._sizes.get(expr, -1) if unknown == -1 else self._sizes.setdefault(expr, unknown)

    def _expression(self, size: int | torch.SymInt) -> Any:
        expr = nodes.expression(size)
        while expr in self._equal:
            expr = self._equal[expr]
        return expr

    def _equate_sizes(self, node: Node) -> None:
        """Dynamo guards that sizes which meet in an op are equal, but may spell them apart."""
        for i, source in enumerate(
            [] if is_view(node) or op_of(node) == "conv_bias" else operands(node)
        ):
            per_channel = i and kind_of_norm(node) in BY_CHANNEL
            shape = example(node).shape[: 2 if per_channel else None]
            for pair in zip(example(source).shape[::-1], shape[::-1], strict=False):
                a, b = sorted(map(self._expression, pair), key=lambda e: isinstance(e, int))
                if (
                    a != b
                    and not isinstance(a, int)
                    and nodes.hint(pair[0]) == nodes.hint(pair[1]) > 1
                ):
                    self._equal[a] = b

    def _reshape(self, node: Node, x: Value) -> Value:
        """A view that keeps the order of the elements: its example tells all that it does."""
        shape = example(node).shape
        result = x.reshape([self._size(size, -1) for size in shape])
        for size, found in zip(shape, result.shape, strict=True):
            self._size(size, found)
        return result
