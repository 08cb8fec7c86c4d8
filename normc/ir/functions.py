"""The public elementwise functions and reductions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeAlias, TypeVar

from normc.errors import BadType, BadValue
from normc.ir import shapes
from normc.ir.dtypes import BOOL
from normc.ir.graph import Graph, Value
from normc.ir.methods import Axes, reduce
from normc.ir.sizes import show

Operand: TypeAlias = Value | float
_P = ParamSpec("_P")
_Result = TypeVar("_Result")


def checks_keywords(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """Answer NumPy's `axis=` or torch's `dim=` with the names that `function` does take."""
    names = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        for name in kwargs:
            if name not in names:
                raise BadType(
                    f"{function.__name__}: got the keyword {name}=, "
                    f"expected one of {', '.join(names)}"
                )
        return function(*args, **kwargs)

    return checked


def graph_of(what: str, *operands: object) -> Graph:
    for operand in operands:
        if isinstance(operand, Value):
            return operand._graph
    raise BadType(
        f"{what}: got {type(operands[0]).__name__}, expected a traced value: "
        "call this inside a normc.jit function, or on a Graph's inputs"
    )


def _apply(op: str, *operands: object) -> Value:
    return graph_of(op, *operands)._apply(op, *operands)


def _unary(op: str) -> Callable[[Value], Value]:
    def function(x: Value) -> Value:
        return _apply(op, x)

    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"The {op} of each element, as in PyTorch."
    return function


abs, exp, log, sqrt, rsqrt = map(_unary, ("abs", "exp", "log", "sqrt", "rsqrt"))
square, tanh, erf, round = map(_unary, ("square", "tanh", "erf", "round"))
relu, silu, sigmoid = map(_unary, ("relu", "silu", "sigmoid"))
softplus, mish, relu6, hardswish = map(_unary, ("softplus", "mish", "relu6", "hardswish"))
sin, cos, exp2, log2, log1p = map(_unary, ("sin", "cos", "exp2", "log2", "log1p"))
floor, ceil, sign = map(_unary, ("floor", "ceil", "sign"))


def stop_gradient(x: Value) -> Value:
    """`x`, through which no gradient flows."""
    graph_of("stop_gradient", x)
    return x.detach().clone()


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of each pair; NaN if either is."""
    return _apply("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of each pair; NaN if either is."""
    return _apply("maximum", a, b)


def clip(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    """`x` held between the bounds that are given."""
    return graph_of("clip", x, min, max)._operand(x, "clip").clip(min, max)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """`a` where `condition` holds, and `b` elsewhere."""
    result = _apply("where", condition, a, b)
    masks = all(isinstance(v, bool) or getattr(v, "dtype", "") == "bool" for v in (a, b))
    return result.astype(BOOL) if masks else result


def leaky_relu(x: Value, negative_slope: Operand = 0.01) -> Value:
    """`x` where it is positive, and `x * negative_slope` elsewhere."""
    graph = graph_of("leaky_relu", x)
    return _apply("leaky_relu", x, graph._operand(negative_slope, "negative_slope", "slope"))


def prelu(x: Value, weight: Value) -> Value:
    """`leaky_relu` with a slope for each channel along axis 1, or one for all."""
    slopes = graph_of("prelu", x)._operand(weight, "prelu: weight")
    shape, channels = slopes._node.shape, x._node.shape[1:2]
    if shape not in ((), (1,), channels):
        message = f"prelu: weight: got the shape {show(shape)}, expected (1,) or {show(channels)}"
        raise shapes.mismatch(message, *shape, *channels)
    lined_up = (*shape, *[1] * (x.ndim - 2)) if shape == channels else ()
    return _apply("leaky_relu", x, slopes._reshape(lined_up))


def elu(x: Value, alpha: Operand = 1.0) -> Value:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _apply("elu", x, graph_of("elu", x)._operand(alpha, "alpha", "alpha"))


def gelu(x: Value, approximate: str = "none") -> Value:
    """`x` times the normal distribution's CDF, or its tanh approximation."""
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise BadValue(f"gelu: got approximate={approximate!r}, expected 'none' or 'tanh'")
    return _apply("gelu" if approximate == "none" else "gelu_tanh", x)


def _reduce(op: str, x: Value, axes: Axes | None, keepdims: bool) -> Value:
    graph_of(op, x)
    return reduce(op, x, axes, keepdims)


@checks_keywords
def sum(x: Value, axes: Axes | None = None, keepdims: bool = False) -> Value:
    """The sum over `axes`, or over all of them."""
    return _reduce("sum", x, axes, keepdims)


@checks_keywords
def mean(x: Value, axes: Axes | None = None, keepdims: bool = False) -> Value:
    """The mean over `axes`, or over all of them."""
    return _reduce("mean", x, axes, keepdims)


@checks_keywords
def var(x: Value, axes: Axes | None = None, keepdims: bool = False) -> Value:
    """The variance that norms use: the squared deviations over their count, not one less."""
    return _reduce("var", x, axes, keepdims)


@checks_keywords
def max(x: Value, axes: Axes | None = None, keepdims: bool = False) -> Value:
    """The largest value over `axes`, or over all of them; NaN if any is."""
    return _reduce("max", x, axes, keepdims)


@checks_keywords
def min(x: Value, axes: Axes | None = None, keepdims: bool = False) -> Value:
    """The smallest value over `axes`, or over all of them; NaN if any is."""
    return _reduce("min", x, axes, keepdims)
