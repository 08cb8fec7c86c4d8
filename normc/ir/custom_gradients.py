"""Tracing a function together with the rule for its gradient, so that the program holds both."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from normc.errors import BadType, BadValue
from normc.ir import encodings, pieces, shapes
from normc.ir.functions import graph_of, stop_gradient
from normc.ir.graph import Value
from normc.ir.program import CUSTOM_GRADIENT, Node
from normc.ir.sizes import show

MAX_RECURSION = 4  # how deep a rule is traced within itself, as that of sinh is by way of cosh


def call_with_rule(
    name: str,
    function: Callable[..., Any],
    rule: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Value:
    """`function(*args, **kwargs)`, whose gradients are `rule(g, y, *args, **kwargs)`."""
    graph = graph_of(name, *args, *kwargs.values(), None)
    if graph._rules.count(rule) >= MAX_RECURSION:  # a derivative that reaches this one is refused
        y = _result(name, function(*map(_copy, args), **kwargs))._node
        return graph._add(_node(name, y, *_placeholders(Value(graph, y))))

    inside = [stop_gradient(x) if _takes_gradient(x) else _copy(x) for x in args]
    y = graph._operand(_result(name, function(*inside, **kwargs)), name)._node
    if y.weak:  # it is made of numbers alone
        return Value(graph, y)
    g, result = _placeholders(Value(graph, y))
    updates = dict(graph._updates)
    graph._rules.append(rule)
    try:
        found = rule(Value(graph, g), Value(graph, result), *map(_copy, args), **kwargs)
    finally:
        graph._rules.pop()
    if graph._updates != updates:
        raise BadValue(f"{name}: its gradient writes to an input, expected one that only reads")

    gradients = found if isinstance(found, tuple | list) else [found]
    if len(gradients) != len(args):
        raise BadValue(
            f"{name}: its gradient returned {len(gradients)} values, expected {len(args)}: one for "
            "each argument that is given by position, with None for those that get no gradient"
        )
    pairs = [
        _pair(f"{name}: the gradient of argument {i}", x, dx, y)
        for i, (x, dx) in enumerate(zip(args, gradients, strict=True))
        if dx is not None and _takes_gradient(x)
    ]
    return graph._add(_node(name, y, g, result, *(node for pair in pairs for node in pair)))


def _takes_gradient(x: object) -> bool:
    return isinstance(x, Value) and x._node.dtype.is_float and not x._node.weak


def _copy(x: Any) -> Any:
    """So that no write reaches the caller's value."""
    return Value(x._graph, x._node) if isinstance(x, Value) else x


def _result(name: str, y: object) -> Value:
    if not isinstance(y, Value) or not y._node.dtype.is_float:
        got = f"a value of dtype {y.dtype}" if isinstance(y, Value) else f"a {type(y).__name__}"
        raise BadType(f"{name}: it returned {got}, expected one traced value of a float dtype")
    encodings.refuse(y._node, name)
    return y


def _placeholders(y: Value) -> tuple[Node, Node]:
    """For its gradient, which is never rounded, and for itself."""
    gradient = y._derive("placeholder", dtype=y._node.dtype.held, name="g")
    return gradient._node, y._derive("placeholder", name="y")._node


def _node(name: str, y: Node, *rule: Node) -> Node:
    return Node(CUSTOM_GRADIENT, (y, *rule), y.shape, y.dtype, name=name)


def _pair(what: str, x: Value, given: object, y: Node) -> tuple[Node, Node]:
    """`x` and its gradient in one shape. The sum over a broadcast is thus no part of the rule."""
    dx = x._graph._operand(given, what)._retype(x._node.dtype.held)
    own, got = x._node.shape, dx._node.shape
    fits = shapes.broadcast_to([got], own)
    if not fits and not shapes.broadcast_to([got, own], y.shape):
        raise BadValue(
            f"{what}: got the shape {show(got)}, expected the argument's, {show(own)}, or the "
            "result's if the argument broadcasts to that"
        )
    shape = own if fits else shapes.broadcast([got, own], what)
    return pieces.fits(x, shape)._node, pieces.fits(dx, shape)._node
