"""Symbolic sizes, and the integer expressions of them that the host works out for a launch.

An array's dimension is a `Dim`: an int, or a `Size` such as `2*n*c` or `c*(n + 2)`. That form is
canonical, so equal dimensions compare equal. An `Expr` may also be an `Apply`, such as
`ceil_div(n, 4)`. Every constructor here gives a plain int when its operands are ints.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias, overload

from normc.errors import BadValue

MAX_ELEMENTS = 2**56  # in an array, so that every count of bytes fits a 64-bit integer


@dataclass(frozen=True)
class Size:
    """`factor` times the product of `symbols`. The factor of "c split 32 ways" is a fraction."""

    factor: Fraction
    symbols: tuple[Part, ...]  # sorted, never empty

    def __mul__(self, other: Dim) -> Dim:
        return _make(self.factor * factor(other), self.symbols + symbols(other))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        top, bottom = self.factor.numerator, self.factor.denominator
        text = "*".join(map(str, self.symbols if top == 1 else (top, *self.symbols)))
        return text if bottom == 1 else f"{text}/{bottom}"


@dataclass(frozen=True)
class Sum:
    """Products of named symbols that have no common factor. In a `Size` it acts as one symbol."""

    terms: tuple[Dim, ...]

    def __repr__(self) -> str:
        return f"({' + '.join(map(str, self.terms))})".replace("+ -", "- ")


@dataclass(frozen=True)
class Ceiling:
    """A quotient, rounded up. In a `Size` it acts as one symbol."""

    top: Size
    bottom: int

    def __repr__(self) -> str:
        return f"ceil({self.top}/{self.bottom})"


@dataclass(frozen=True)
class Apply:
    op: str  # a key of OPERATIONS
    left: Expr
    right: Expr

    def __repr__(self) -> str:
        if sign := {"add": "+", "mul": "*"}.get(self.op):
            return f"({self.left} {sign} {self.right})"
        return f"{self.op}({self.left}, {self.right})"


Part: TypeAlias = str | Sum | Ceiling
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


def _make(number: Fraction, names: Iterable[Part]) -> Dim:
    ordered = tuple(sorted(names, key=str))
    return Size(number, ordered) if ordered and number else int(number)


def symbol(name: Part) -> Size:
    return Size(Fraction(1), (name,))


def factor(dim: Dim) -> Fraction:
    return dim.factor if isinstance(dim, Size) else Fraction(dim)


def symbols(*dims: Dim) -> tuple[Part, ...]:
    return tuple(name for dim in dims if isinstance(dim, Size) for name in dim.symbols)


def names(*dims: Dim) -> tuple[str, ...]:
    """The named symbols that these sizes depend on, also through sums and ceilings."""
    found: list[str] = []
    for part in symbols(*dims):
        if isinstance(part, str):
            found.append(part)
        else:
            found += names(*part.terms) if isinstance(part, Sum) else names(part.top)
    return tuple(found)


_Polynomial: TypeAlias = dict[tuple[Part, ...], Fraction]


def _polynomial(*dims: Dim) -> _Polynomial:
    """Their total, multiplied out: the factor of each product of named symbols."""
    found: _Polynomial = {}
    # Not as dimensions, since the constant in (n + 2)/10 is no integer.
    pending = [(factor(dim), symbols(dim)) for dim in dims]
    while pending:
        number, parts = pending.pop()
        if inner := next((s for s in parts if isinstance(s, Sum)), None):
            rest = list(parts)
            rest.remove(inner)
            pending += [(number * factor(t), (*rest, *symbols(t))) for t in inner.terms]
        else:
            key = tuple(sorted(parts, key=str))
            found[key] = found.get(key, 0) + number
    return {key: number for key, number in found.items() if number}


def terms(*dims: Dim) -> tuple[Dim, ...]:
    """Their total as a sum of integers, in one order however it was put together."""
    if all(type(dim) is int for dim in dims):
        return (total,) if (total := sum(dims)) else ()  # type: ignore[arg-type]
    parts = _polynomial(*dims)
    keys = sorted(parts, key=lambda key: [*map(str, key)])
    whole = tuple(_make(parts[key], key) for key in keys if parts[key].denominator == 1)
    fractions = {key: number for key, number in parts.items() if number.denominator > 1}
    return (*whole, _factored(fractions)) if fractions else whole


def plus(*dims: Dim) -> Dim:
    """The sum as a dimension, with whatever its terms share taken out."""
    return _factored(_polynomial(*dims))


def _factored(parts: _Polynomial) -> Dim:
    if len(parts) < 2:
        return next((_make(number, key) for key, number in parts.items()), 0)
    top = math.gcd(*(number.numerator for number in parts.values()))
    common = Fraction(top, math.lcm(*(number.denominator for number in parts.values())))
    shared = functools.reduce(operator.and_, map(Counter, parts))
    ordered = sorted(parts, key=lambda key: (parts[key] < 0, not key, [*map(str, key)]))
    rest = (_make(parts[key] / common, (Counter(key) - shared).elements()) for key in ordered)
    return _make(common, (*shared.elements(), Sum(tuple(rest))))


def minus(left: Dim, right: Dim) -> Dim:
    return plus(left, right * -1)


def ceiling(top: Dim, bottom: int) -> Dim:
    """As `ceil_div`, but the result can be an array's dimension."""
    if isinstance(top, int):
        return -(-top // bottom)
    return divide(top, bottom) or symbol(Ceiling(top, bottom))


def with_most_padding(expr: Expr) -> Expr:
    """`expr`, or a bound on it in which each gap up to a multiple, `k*ceil(n/k) - n`, is k."""

    def each(part: Part) -> Dim:
        ceilings = symbols(*part.terms) if isinstance(part, Sum) else ()
        for up in (inner for inner in ceilings if isinstance(inner, Ceiling)):
            if symbol(part) == minus(symbol(up) * up.bottom, up.top):
                return up.bottom
        return symbol(part)

    if isinstance(expr, Size):
        rest = product(map(each, expr.symbols))
        number = expr.factor * factor(rest)
        return _make(number, symbols(rest)) if symbols(rest) else math.ceil(number)
    if isinstance(expr, Apply):  # a quotient falls as its divisor grows
        right = expr.right if "div" in expr.op else with_most_padding(expr.right)
        return _apply(expr.op, with_most_padding(expr.left), right)
    return expr


def always_at_most(left: Dim, right: Dim) -> bool:
    """Whether `left <= right` whatever the symbols are."""
    if isinstance(left, int) and isinstance(right, int):
        return left <= right
    return all(number > 0 for number in _polynomial(right, left * -1).values())


def mapped(value: Any, change: Callable[[Size], Dim]) -> Any:
    """A size, or nested tuples that hold some, with each one changed."""
    if type(value) is tuple:
        return tuple(mapped(item, change) for item in value)
    return change(value) if isinstance(value, Size) else value


def zeroed(value: Any, zeros: Container[str]) -> Any:
    """As `mapped`, with 0 in place of these symbols."""

    def each(part: Part) -> Dim:
        if isinstance(part, Sum):
            return plus(*zeroed(part.terms, zeros))
        if isinstance(part, Ceiling):
            return ceiling(zeroed(part.top, zeros), part.bottom)
        return 0 if part in zeros else symbol(part)

    def change(size: Size) -> Dim:
        rest = product(map(each, size.symbols))
        return _make(size.factor * factor(rest), symbols(rest))

    return mapped(value, change) if zeros else value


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
    total = expr.factor.numerator * math.prod(value_of(each, values) for each in expr.symbols)
    bottom = expr.factor.denominator
    if exact and total % bottom:  # no `divmod`, which would fix a symbolic int of torch's
        known = ", ".join(f"{name} = {values[name]}" for name in dict.fromkeys(names(expr)))
        raise BadValue(f"got {known}, expected a size divisible so that {expr} is a whole number")
    return (total + bottom - 1) // bottom


def value_of(part: Part, values: Mapping[str, int]) -> int:
    if isinstance(part, str):
        return values[part]
    if isinstance(part, Ceiling):
        top, bottom = part.top.factor.numerator, part.top.factor.denominator * part.bottom
        total = top * math.prod(value_of(each, values) for each in part.top.symbols)
        return (total + bottom - 1) // bottom
    return sum(
        int(factor(term)) * math.prod(value_of(each, values) for each in symbols(term))
        for term in part.terms
    )


def substitute(expr: Expr, meanings: Mapping[str, Expr]) -> Expr:
    """`expr` with the symbols in `meanings` written out."""
    if isinstance(expr, Apply):
        return _apply(expr.op, substitute(expr.left, meanings), substitute(expr.right, meanings))
    if isinstance(expr, int) or meanings.keys().isdisjoint(expr.symbols):
        return expr
    factors = (meanings.get(str(name), symbol(name)) for name in expr.symbols)
    return floor_div(mul(expr.factor.numerator, *factors), expr.factor.denominator)


def show(shape: Iterable[object]) -> str:
    return f"({', '.join(map(str, shape))})"
