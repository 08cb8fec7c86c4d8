"""Sizes: integers, or a number times a product of symbols."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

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


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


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


def evaluate(dim: Dim, values: Mapping[str, int]) -> int:
    if isinstance(dim, int):
        return dim
    total = dim.factor.numerator * math.prod(values[name] for name in dim.symbols)
    if total % dim.factor.denominator:
        known = ", ".join(f"{name} = {values[name]}" for name in dict.fromkeys(dim.symbols))
        raise BadValue(f"got {known}, expected a size divisible so that {dim} is a whole number")
    return total // dim.factor.denominator


def show(shape: Iterable[object]) -> str:
    return f"({', '.join(map(str, shape))})"
