"""What the planner may know about symbolic sizes, and the guards that keep it true."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from normc.ir import sizes
from normc.ir.sizes import Dim, Expr, Size, evaluate, substitute

HUGE = 1 << 40  # the class of a size about which nothing is known


@dataclass(frozen=True)
class Guard:
    """`expr` is at most `number`, or a multiple of it; `holds` is False for the opposite."""

    test: str  # "at_most" or "multiple_of"
    expr: Expr
    number: int
    holds: bool

    def passes(self, values: Mapping[str, int]) -> bool:
        value = evaluate(self.expr, values)
        outcome = value <= self.number if self.test == "at_most" else value % self.number == 0
        return outcome == self.holds


class ShapeEnv:
    """Answers questions about sizes, and records each answer as a guard.

    About a symbol that `values` lacks, every answer is no and none is recorded. A no never makes a
    plan wrong, so that gives the plan that takes any such size.
    """

    def __init__(self, values: Mapping[str, int] | None) -> None:
        self._values = values or {}
        self._meanings: dict[str, Expr] = {}
        self.guards: dict[Guard, None] = {}

    def define(self, name: str, expr: Expr) -> Dim:
        """A size that stands for `expr`, so that it can be an axis's and a kernel's argument."""
        if isinstance(expr, int):
            return expr
        name += f"\0{len(self._meanings)}"  # unlike any symbol of the user's
        self._meanings[name] = self.expanded(expr)
        return sizes.symbol(name)

    def expanded(self, expr: Expr) -> Expr:
        """`expr` in terms of the call's own symbols."""
        return substitute(expr, self._meanings)

    def _bounded(self, expr: Expr) -> Expr:
        """Padding is small, and not worth a kernel for each amount."""
        return sizes.with_most_padding(self.expanded(expr))

    def _value(self, expr: Expr) -> int | None:
        try:
            return evaluate(self._bounded(expr), self._values)
        except KeyError:
            return None

    def _ask(self, test: str, expr: Expr, number: int) -> bool:
        expr = self.expanded(expr)
        if self._value(expr) is None:
            return False
        answer = Guard(test, expr, number, True).passes(self._values)
        if not isinstance(expr, int):
            self.guards[Guard(test, expr, number, answer)] = None
        return answer

    def at_most(self, expr: Expr, limit: int) -> bool:
        return self._ask("at_most", self._bounded(expr), limit)

    def multiple_of(self, expr: Expr, number: int) -> bool:
        if number == 1 or (isinstance(expr, Size) and sizes.divide(expr, number) is not None):
            return True
        if isinstance(expr, Size) and not self._meanings.keys().isdisjoint(expr.symbols):
            # A count of blocks is not worth a kernel for each remainder: ask of the other factors.
            rest = [sizes.symbol(name) for name in expr.symbols if name not in self._meanings]
            whole = expr.factor.denominator == 1
            return whole and self.multiple_of(sizes.product([int(expr.factor), *rest]), number)
        is_exact = self._bounded(expr) == self.expanded(expr)
        return is_exact and self._ask("multiple_of", expr, number)

    def eventual(self, expr: Expr) -> int:
        """Its value when every size is huge. That holds for no one call, and needs no guard."""
        return evaluate(self._bounded(expr), defaultdict(lambda: HUGE), exact=False)

    def bound(self, expr: Expr, base: int = 2) -> int:
        """A number's own value. For a symbolic size, the next power of `base`, or HUGE."""
        if isinstance(expr, int):
            return expr
        if (value := self._value(expr)) is None:
            return HUGE
        power = 1
        while power < value:
            power *= base
        self.at_most(expr, power)
        if power > 1:
            self.at_most(expr, power // base)
        return power
