"""Symbolic sizes, and the integer expressions of them that the host works out for a launch.

An array's dimension is a `Dim`: an int, or a `Size` such as `2*n*c`. That form is canonical, so
equal dimensions compare equal. An `Expr` may also be an `Apply`, such as `ceil_div(n, 4)`. Every
constructor here gives a plain int when its operands are ints.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias, overload

from normc.errors import BadValue

MAX_ELEMENTS = 2**56  # in an array, so that every count of bytes fits a 64-bit integer


@dataclass(frozen=True)
class Size:
    """`factor` times the product of `symbols`. The factor of "c split 32 ways" is a fraction."""

    factor: Fraction
    symbols: tuple[str, ...]  # sorted, never empty

    def __mul__(self, other: Dim) -> Dim:
        return _make(self.factor * factor(other), self.symbols + symbols(other))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        top, bottom = self.factor.numerator, self.factor.denominator
        text = "*".join(self.symbols if top == 1 else (str(top), *self.symbols))
        return text if bottom == 1 else f"{text}/{bottom}"


@dataclass(frozen=True)
class Apply:
    op: str  # a key of OPERATIONS
    left: Expr
    right: Expr

    def __repr__(self) -> str:
        if sign := {"add": "+", "mul": "*"}.get(self.op):
            return f"({self.left} {sign} {self.right})"
        return f"{self.op}({self.left}, {self.right})"


Dim: TypeAlias = int | Size
Expr: TypeAlias = int | Size | Apply
Shape: TypeAlias = tuple[Dim, ...]

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floor_div": lambda a, b: a // b if b else 0,
    "ceil_div": lambda a, b: -(-a // b) if b else 0,
    "min": min,
    "max": max,
}


def _make(number: Fraction, names: Iterable[str]) -> Dim:
    ordered = tuple(sorted(names))
    return Size(number, ordered) if ordered and number else int(number)


def symbol(name: str) -> Size:
    return Size(Fraction(1), (name,))


def factor(dim: Dim) -> Fraction:
    return dim.factor if isinstance(dim, Size) else Fraction(dim)


def symbols(*dims: Dim) -> tuple[str, ...]:
    return tuple(name for dim in dims if isinstance(dim, Size) for name in dim.symbols)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def divide(top: Dim, bottom: Dim, *, whole: bool = True) -> Dim | None:
    """`top / bottom`, or None. With `whole`, only if it is an integer whatever the symbols are."""
    if isinstance(top, int) and isinstance(bottom, int):
        return top // bottom if bottom and top % bottom == 0 else None
    if bottom == 0:
        return None
    left = Counter(symbols(top))
    left.subtract(symbols(bottom))
    number = factor(top) / factor(bottom)
    if top != 0 and min(left.values()) < 0:
        return None
    if number.denominator != 1 and (whole or not any(left.values())):
        return None
    return _make(number, left.elements())


def _apply(op: str, left: Expr, right: Expr) -> Expr:
    if isinstance(left, int) and isinstance(right, int):
        return OPERATIONS[op](left, right)
    return Apply(op, left, right)


def add(*terms: Expr) -> Expr:
    total: Expr = 0
    for term in terms:
        if term != 0:
            total = term if total == 0 else _apply("add", total, term)
    return total


def mul(*factors: Expr) -> Expr:
    if Apply not in map(type, factors):  # the planner's usual case
        return math.prod(factors)  # type: ignore[arg-type,no-any-return]
    total: Expr = product(each for each in factors if not isinstance(each, Apply))
    for each in factors:
        if isinstance(each, Apply) and total != 0:
            total = each if total == 1 else Apply("mul", total, each)
    return total


@overload
def ceil_div(top: int, bottom: int) -> int: ...
@overload
def ceil_div(top: Expr, bottom: Expr) -> Expr: ...
def ceil_div(top: Expr, bottom: Expr) -> Expr:
    if type(top) is int and type(bottom) is int and bottom:  # the planner's usual case
        return -(-top // bottom)
    if bottom == 1:
        return top
    if not isinstance(top, Apply) and not isinstance(bottom, Apply):
        exact = divide(top, bottom)
        if exact is not None:
            return exact
    return _apply("ceil_div", top, bottom)


def floor_div(top: Expr, bottom: Expr) -> Expr:
    return top if bottom == 1 else _apply("floor_div", top, bottom)


def round_up(value: Expr, multiple: int) -> Expr:
    return mul(ceil_div(value, multiple), multiple)


def minimum(left: Expr, right: Expr) -> Expr:
    return _apply("min", left, right)


def maximum(left: Expr, right: Expr) -> Expr:
    return _apply("max", left, right)


def evaluate(expr: Expr, values: Mapping[str, int], *, exact: bool = True) -> int:
    """A size such as c/32 that is not whole is an error, or without `exact` is rounded up."""
    if isinstance(expr, int):
        return expr
    if isinstance(expr, Apply):
        left = evaluate(expr.left, values, exact=exact)
        return OPERATIONS[expr.op](left, evaluate(expr.right, values, exact=exact))
    total = expr.factor.numerator * math.prod(values[name] for name in expr.symbols)
    quotient, remainder = divmod(total, expr.factor.denominator)
    if remainder and exact:
        known = ", ".join(f"{name} = {values[name]}" for name in dict.fromkeys(expr.symbols))
        raise BadValue(f"got {known}, expected a size divisible so that {expr} is a whole number")
    return quotient + bool(remainder)


def substitute(expr: Expr, meanings: Mapping[str, Expr]) -> Expr:
    """`expr` with the symbols in `meanings` written out."""
    if isinstance(expr, Apply):
        return _apply(expr.op, substitute(expr.left, meanings), substitute(expr.right, meanings))
    if isinstance(expr, int) or meanings.keys().isdisjoint(expr.symbols):
        return expr
    factors = (meanings.get(name, symbol(name)) for name in expr.symbols)
    return floor_div(mul(expr.factor.numerator, *factors), expr.factor.denominator)


def show(shape: Iterable[object]) -> str:
    return f"({', '.join(map(str, shape))})"
