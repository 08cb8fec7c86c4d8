"""One record per elementwise op: its NumPy function, its C spelling and its derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from normc.ir.c_expressions import Expression

Traced: TypeAlias = Any  # a `graph.Value`, which is built on this table


class Exact(float):
    """A number that is written into the source. A plain float is a kernel argument."""


@dataclass(frozen=True)
class Definition:
    """What is known of an op from `normc.define_op` alone. Programs hold its gradient."""

    name: str
    module: str  # that defines it
    operands: tuple[str, ...]
    expression: Expression
    torch: Callable[..., Any] | None


@dataclass(frozen=True)
class Op:
    """`numpy` takes the NumPy module and the operands; `c` is a format string of the operands.

    `gradients` has an entry per operand, None where it or the result is a bool. Each takes the
    result's gradient, the result and the operands. A C spelling that is not a call is an operator.
    """

    name: str
    numpy: Callable[..., Any]
    c: str
    gradients: tuple[Callable[..., Traced] | None, ...]
    boolean: bool = False  # the result is a bool
    conditions: int = 0  # this many leading operands are bools
    whole: str = ""  # the C spelling for integers, if the op keeps them integers
    encodes: bool = False  # the result is a byte that stands for its float32 operands
    definition: Definition | None = None  # if a user has defined it


OPS: dict[str, Op] = {}


def _op(
    name: str, numpy: Callable[..., Any], c: str, *grads: Callable[..., Traced] | None, **flags: Any
) -> None:
    OPS[name] = Op(name, numpy, c, grads, **flags)


def _erf(np: Any, x: Any, function: Callable[[float], float] = math.erf) -> Any:
    return np.asarray(np.frompyfunc(function, 1, 1)(x), dtype=x.dtype)


def _sigmoid(np: Any, x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _softplus(np: Any, x: Any) -> Any:
    return np.where(x > 20, x, np.log1p(np.exp(x)))


def _e2m1(np: Any, x: Any) -> Any:
    """The code rises by 2 a unit up to 2, by 1 up to 4, and by a half up to 6."""
    x = np.where(np.isnan(x), 1.5, x.astype(np.float64))
    code = np.minimum(np.minimum(2 * abs(x), abs(x) + 2), np.minimum(abs(x) / 2 + 4, 7))
    return np.rint(code).astype(np.int64) | np.signbit(x) * 8


def _e8m0_above(np: Any, x: Any) -> Any:
    fraction, exponent = np.frexp(np.clip(np.nan_to_num(np.abs(x)), 2.0**-127, 2.0**127))
    return np.where(np.isnan(x), 255, exponent + 127 - (fraction == 0.5))


def _where(condition: Traced, yes: Any, no: Any) -> Traced:
    return condition._apply("where", yes, no)


def _flat(g: Traced, *_: Traced) -> Traced:
    return g._zeros_like()


def _extreme_gradient(g: Traced, loses: Traced, ties: Traced) -> Traced:
    return _where(loses, 0, _where(ties, g * Exact(0.5), g))


def _silu_gradient(g: Traced, y: Traced, x: Traced) -> Traced:
    s = x._apply("sigmoid")
    y = x * s
    with g._graph._builtin():  # not the user's difference, so it need not prevent contraction
        rest = x - y
    return g * (s + s * rest)


def _gelu_gradient(g: Traced, y: Traced, x: Traced) -> Traced:
    return g * (x._apply("normal_cdf") + x * _normal_density(x))


def _normal_density(x: Traced) -> Traced:
    return (x * x * Exact(-0.5))._apply("exp") * Exact(1 / math.sqrt(2 * math.pi))


# gelu's tanh form is x * sigmoid(x * (_LINEAR + _CUBIC * x * x)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _gelu_tanh_gradient(g: Traced, y: Traced, x: Traced) -> Traced:
    s = (x * (x * x * Exact(_CUBIC) + Exact(_LINEAR)))._apply("sigmoid")
    return g * (s + x * s * (1 - s) * (x * x * Exact(3 * _CUBIC) + Exact(_LINEAR)))


def _softplus_gradient(g: Traced, y: Traced, x: Traced) -> Traced:
    e = x._apply("at_most", 20)._apply("exp")  # sigmoid(x) would reach zero long before this does
    return g * _where(x > 20, 1, e / (1 + e))


def _mish_gradient(g: Traced, y: Traced, x: Traced) -> Traced:
    t = x._apply("softplus")._apply("tanh")
    return g * (t + x * (1 - t * t) * x._apply("sigmoid"))


# fmt: off
_op("add", lambda np, a, b: a + b, "{} + {}", lambda g, y, a, b: g, lambda g, y, a, b: g)
_op("sub", lambda np, a, b: a - b, "{} - {}", lambda g, y, a, b: g, lambda g, y, a, b: -g)
_op("mul", lambda np, a, b: a * b, "{} * {}", lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
_op("div", lambda np, a, b: a / b, "{} / {}",
    lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b))
_op("neg", lambda np, x: -x, "-{}", lambda g, y, x: -g)
_op("floordiv", lambda np, a, b: np.floor_divide(a, b), "floor_divide({}, {})", _flat, _flat)
_op("mod", lambda np, a, b: np.remainder(a, b), "floor_modulo({}, {})",
    lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b))
_op("pow", lambda np, a, b: np.power(a, b), "pow({}, {})",
    lambda g, y, a, b: _where(b == 0, 0, g * (b * a ** (b - 1))),
    lambda g, y, a, b: _where((a == 0) & (b >= 0), 0, g * (y * a._apply("log"))))

_op("lt", lambda np, a, b: a < b, "{} < {}", None, None, boolean=True)
_op("le", lambda np, a, b: a <= b, "{} <= {}", None, None, boolean=True)
_op("gt", lambda np, a, b: a > b, "{} > {}", None, None, boolean=True)
_op("ge", lambda np, a, b: a >= b, "{} >= {}", None, None, boolean=True)
_op("eq", lambda np, a, b: a == b, "{} == {}", None, None, boolean=True)
_op("ne", lambda np, a, b: a != b, "{} != {}", None, None, boolean=True)
_op("and", lambda np, a, b: a & b, "{} && {}", None, None, boolean=True, conditions=2)
_op("or", lambda np, a, b: a | b, "{} || {}", None, None, boolean=True, conditions=2)
_op("not", lambda np, x: ~x, "!{}", None, boolean=True, conditions=1)
_op("where", lambda np, c, a, b: np.where(c, a, b), "{} ? {} : {}", None,
    lambda g, y, c, a, b: _where(c, g, 0), lambda g, y, c, a, b: _where(c, 0, g), conditions=1)

_op("abs", lambda np, x: np.abs(x), "fabs({})",
    lambda g, y, x: _where(x > 0, g, _where(x < 0, -g, 0)))
_op("exp", lambda np, x: np.exp(x), "exp({})", lambda g, y, x: g * y)
_op("log", lambda np, x: np.log(x), "log({})", lambda g, y, x: g / x)
_op("sqrt", lambda np, x: np.sqrt(x), "sqrt({})", lambda g, y, x: g / (2 * y))
_op("rsqrt", lambda np, x: 1 / np.sqrt(x), "rsqrt({})",
    lambda g, y, x: g * (y * y * y * Exact(-0.5)))
# A norm's rsqrt: an overflowed variance must give NaN, not a row of zeros.
_op("inverse_std", lambda np, x: np.where(x == np.inf, np.nan, 1 / np.sqrt(x)), "inverse_std({})",
    lambda g, y, x: g * (y * y * y * Exact(-0.5)))
_op("square", lambda np, x: x * x, "square({})", lambda g, y, x: g * (2 * x))
_op("tanh", lambda np, x: np.tanh(x), "tanh({})", lambda g, y, x: g * (1 - y * y))
_op("erf", _erf, "erf({})",
    lambda g, y, x: g * ((-(x * x))._apply("exp") * Exact(2 / math.sqrt(math.pi))))
_op("round", lambda np, x: np.rint(x), "rint({})", _flat)
_op("floor", lambda np, x: np.floor(x), "floor({})", _flat)
_op("ceil", lambda np, x: np.ceil(x), "ceil({})", _flat)
_op("sign", lambda np, x: (x > 0).astype(x.dtype) - (x < 0), "sign({})", _flat)
_op("sin", lambda np, x: np.sin(x), "sin({})", lambda g, y, x: g * x._apply("cos"))
_op("cos", lambda np, x: np.cos(x), "cos({})", lambda g, y, x: g * -x._apply("sin"))
_op("exp2", lambda np, x: np.exp2(x), "exp2({})", lambda g, y, x: g * (y * Exact(math.log(2))))
_op("log2", lambda np, x: np.log2(x), "log2({})", lambda g, y, x: g / (x * Exact(math.log(2))))
_op("log1p", lambda np, x: np.log1p(x), "log1p({})", lambda g, y, x: g / (x + 1))
_op("minimum", lambda np, a, b: np.minimum(a, b), "min_nan({}, {})",
    lambda g, y, a, b: _extreme_gradient(g, a > b, a == b),
    lambda g, y, a, b: _extreme_gradient(g, a < b, a == b))
_op("maximum", lambda np, a, b: np.maximum(a, b), "max_nan({}, {})",
    lambda g, y, a, b: _extreme_gradient(g, a < b, a == b),
    lambda g, y, a, b: _extreme_gradient(g, a > b, a == b))
# The two halves of clip. At a tie the whole gradient goes to the clipped value.
_op("at_most", lambda np, a, b: np.minimum(a, b), "min_nan({}, {})",
    lambda g, y, a, b: _where(a <= b, g, 0), lambda g, y, a, b: _where(a > b, g, 0))
_op("at_least", lambda np, a, b: np.maximum(a, b), "max_nan({}, {})",
    lambda g, y, a, b: _where(a >= b, g, 0), lambda g, y, a, b: _where(a < b, g, 0))

_op("relu", lambda np, x: np.maximum(x, 0), "relu({})", lambda g, y, x: _where(x <= 0, 0, g))
_op("leaky_relu", lambda np, x, s: np.where(x > 0, x, x * s), "leaky_relu({}, {})",
    lambda g, y, x, s: _where(x > 0, g, g * s), lambda g, y, x, s: _where(x > 0, 0, g * x))
_op("elu", lambda np, x, a: np.where(x > 0, x, a * np.expm1(x)), "elu({}, {})",
    lambda g, y, x, a: g * _where(x > 0, 1, a * x._apply("at_most", 0)._apply("exp")),
    lambda g, y, x, a: _where(x > 0, 0, g * x._apply("elu", 1)))
_op("sigmoid", _sigmoid, "sigmoid({})", lambda g, y, x: g * y * (1 - y))
_op("silu", lambda np, x: x * _sigmoid(np, x), "silu({})", _silu_gradient)
_op("softplus", _softplus, "softplus({})", _softplus_gradient)
_op("mish", lambda np, x: x * np.tanh(_softplus(np, x)), "mish({})", _mish_gradient)
_op("normal_cdf", lambda np, x: _erf(np, x * -math.sqrt(0.5), math.erfc) / 2, "normal_cdf({})",
    lambda g, y, x: g * _normal_density(x))
_op("gelu", lambda np, x: x * OPS["normal_cdf"].numpy(np, x), "gelu({})", _gelu_gradient)
_op("gelu_tanh", lambda np, x: x * _sigmoid(np, x * (_LINEAR + _CUBIC * x * x)), "gelu_tanh({})",
    _gelu_tanh_gradient)
_op("relu6", lambda np, x: np.clip(x, 0, 6), "relu6({})",
    lambda g, y, x: _where((x <= 0) | (x >= 6), 0, g))
_op("hardswish", lambda np, x: x * np.clip(x + 3, 0, 6) / 6, "hardswish({})",
    lambda g, y, x: _where(x <= -3, 0, _where(x < 3, g * (x * Exact(1 / 3) + Exact(0.5)), g)))

_op("bit_and", lambda np, a, b: a & b, "{} & {}", None, None)
_op("bit_or", lambda np, a, b: a | b, "{} | {}", None, None)
_op("bit_xor", lambda np, a, b: a ^ b, "{} ^ {}", None, None)
_op("lshift", lambda np, a, b: a << b, "shift_left({}, {})", None, None)
_op("rshift", lambda np, a, b: a >> b, "shift_right({}, {})", None, None)
BITWISE = ("bit_and", "bit_or", "bit_xor", "lshift", "rshift")

# Two 4-bit floats, the first in the low bits. They saturate. NaN becomes 1.5, as in torchao.
_op("e2m1_pair", lambda np, low, high: _e2m1(np, low) | _e2m1(np, high) << 4, "e2m1_pair({}, {})",
    None, None, encodes=True)
# The least power of two that is at least |x|, from 2**-127 to 2**127. NaN is 255.
_op("e8m0_above", _e8m0_above, "e8m0_above({})", None, encodes=True)

_WHOLE = {
    **{name: OPS[name].c for name in (*BITWISE, "e2m1_pair", "e8m0_above")},
    **{name: OPS[name].c for name in ("add", "sub", "mul", "neg", "where", "sign")},
    **dict.fromkeys(("minimum", "at_most"), "least({}, {})"),
    **dict.fromkeys(("maximum", "at_least"), "greatest({}, {})"),
    "abs": "magnitude({})", "floordiv": "whole_divide({}, {})", "mod": "whole_modulo({}, {})",
}
OPS.update({name: replace(OPS[name], whole=c) for name, c in _WHOLE.items()})
# fmt: on
