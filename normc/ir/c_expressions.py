"""Reads the C expression of a user's op. What it accepts compiles, and means the same, everywhere.

The grammar is C's, for floats: arithmetic, comparisons, logic, `?:` and the math library.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from normc.errors import BadValue

_UNARY = """acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor
lgamma log log10 log1p log2 rint round rsqrt sin sinh sqrt tan tanh tgamma trunc"""
_BINARY = "atan2 copysign fmax fmin fmod hypot pow"
FUNCTIONS = {**dict.fromkeys(_UNARY.split(), 1), **dict.fromkeys(_BINARY.split(), 2), "fma": 3}

# From the loosest binding to the tightest.
_LEVELS = (("||",), ("&&",), ("==", "!="), ("<", "<=", ">", ">="), ("+", "-"), ("*", "/"))
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?[fF]?"
_TOKEN = re.compile(rf"{_NUMBER}|\w+|[<>=!]=|&&|\|\||\+\+|--|\S")


class Expression(NamedTuple):
    """`head` is "number" or "operand" with a `text`, or else an operator, "?" or a function."""

    head: str
    args: tuple[Expression, ...] = ()
    text: str = ""

    @property
    def is_condition(self) -> bool:
        return self.head == "!" or any(self.head in level for level in _LEVELS[:4])


_ZERO, _ONE = (Expression("number", text=digits) for digits in ("0.0", "1.0"))


def parse(text: str, operands: Sequence[str], what: str) -> Expression:
    """Conversions between conditions and numbers, which C leaves implicit, are spelled out."""
    parser = _Parser(text, operands, what)
    expression = _number(parser.choice())
    if parser.next:
        parser.refuse("an operator: + - * / < <= > >= == != && || or ?:")
    return expression


def _number(x: Expression) -> Expression:
    return Expression("?", (x, _ONE, _ZERO)) if x.is_condition else x


def _condition(x: Expression) -> Expression:
    return x if x.is_condition else Expression("!=", (x, _ZERO))


class _Parser:
    def __init__(self, text: str, operands: Sequence[str], what: str) -> None:
        self._text, self._operands, self._what = text, operands, what
        self._tokens = [*_TOKEN.finditer(text)][::-1]

    @property
    def next(self) -> str:
        return self._tokens[-1][0] if self._tokens else ""

    def refuse(self, expected: str) -> NoReturn:
        got = f"{self.next!r} at column {self._tokens[-1].start() + 1}" if self.next else "the end"
        raise BadValue(f"{self._what}: got {got} of {self._text!r}, expected {expected}")

    def _take(self, *tokens: str) -> str:
        return self._tokens.pop()[0] if self.next in tokens else ""

    def _expect(self, token: str, reason: str = "") -> None:
        if not self._take(token):
            self.refuse(repr(token) + reason)

    def choice(self) -> Expression:
        x = self._binary(0)
        if not self._take("?"):
            return x
        yes = self.choice()
        self._expect(":")
        return Expression("?", (_condition(x), _number(yes), _number(self.choice())))

    def _binary(self, level: int) -> Expression:
        if level == len(_LEVELS):
            return self._unary()
        x = self._binary(level + 1)
        while operator := self._take(*_LEVELS[level]):
            convert = _condition if operator in ("&&", "||") else _number
            x = Expression(operator, (convert(x), convert(self._binary(level + 1))))
        return x

    def _unary(self) -> Expression:
        if self._take("!"):
            return Expression("!", (_condition(self._unary()),))
        if sign := self._take("+", "-"):
            return Expression(sign, (_number(self._unary()),))
        if self._take("("):
            x = self.choice()
            self._expect(")")
            return x
        if name := self._take(*self._operands):
            return Expression("operand", text=name)
        if name := self._take(*FUNCTIONS):
            return self._call(name)
        if re.fullmatch(_NUMBER, self.next) and math.isfinite(n := float(self.next.rstrip("fF"))):
            self._tokens.pop()
            return Expression("number", text=repr(n))
        self.refuse(
            f"a number, an operand ({', '.join(self._operands)}) or a function "
            f"({', '.join(sorted(FUNCTIONS))})"
        )

    def _call(self, name: str) -> Expression:
        args, count = [], FUNCTIONS[name]
        reason = f", since {name} takes {count} argument{'s' * (count > 1)}"
        for before in "(" + "," * (count - 1):
            self._expect(before, reason)
            args.append(_number(self.choice()))
        self._expect(")", reason)
        return Expression(name, tuple(args))
