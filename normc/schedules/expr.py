"""Integer expressions over symbolic sizes, for what is worked out on the host at launch."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from normc.ir import sizes
from normc.ir.sizes import Size


def ceil(top: int, bottom: int) -> int:
    return -(-top // bottom)


OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floor_div": lambda a, b: a // b if b else 0,
    "ceil_div": lambda a, b: ceil(a, b) if b else 0,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Apply:
    op: str  # a key of OPERATIONS
    left: Expr
    right: Expr

    def __repr__(self) -> str:
        sign = {"add": " + ", "mul": " * "}.get(self.op)
        return (
            f"({self.left}{sign}{self.right})" if sign else f"{self.op}({self.left}, {self.right})"
        )


Expr: TypeAlias = int | Size | Apply


def _apply(op: str, left: Expr, right: Expr) -> Expr:
    if isinstance(left, int) and isinstance(right, int):
        return OPERATIONS[op](left, right)
    return Apply(op, left, right)


def add(*terms: Expr) -> Expr:
    total: Expr = 0
    for term in terms:
        total = term if total == 0 else total if term == 0 else _apply("add", total, term)
    return total


def minus(left: Expr, right: Expr) -> Expr:
    return add(left, mul(right, -1))


def mul(*factors: Expr) -> Expr:
    if Apply not in map(type, factors):  # the planner's usual case
        return math.prod(factors)  # type: ignore[arg-type,no-any-return]
    total: Expr = sizes.product(f for f in factors if not isinstance(f, Apply))
    for factor in factors:
        if isinstance(factor, Apply) and total != 0:
            total = factor if total == 1 else Apply("mul", total, factor)
    return total


def ceil_div(top: Expr, bottom: Expr) -> Expr:
    if isinstance(top, int) and isinstance(bottom, int) and bottom:  # the planner's usual case
        return ceil(top, bottom)
    if bottom == 1:
        return top
    if not isinstance(top, Apply) and not isinstance(bottom, Apply):
        exact = sizes.divide(top, bottom)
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


def evaluate(expr: Expr, values: Mapping[str, int]) -> int:
    if isinstance(expr, Apply):
        return OPERATIONS[expr.op](evaluate(expr.left, values), evaluate(expr.right, values))
    return sizes.evaluate(expr, values)


def substitute(expr: Expr, meanings: Mapping[str, Expr]) -> Expr:
    """`expr` with the symbols in `meanings` written out."""
    if isinstance(expr, Apply):
        return _apply(expr.op, substitute(expr.left, meanings), substitute(expr.right, meanings))
    if isinstance(expr, int) or meanings.keys().isdisjoint(expr.symbols):
        return expr
    factors = (meanings.get(name, sizes.symbol(name)) for name in expr.symbols)
    return floor_div(mul(expr.factor.numerator, *factors), expr.factor.denominator)
