"""Sizes and numbers as users give them, and a symbolic size as they see it in `x.shape`."""

from __future__ import annotations

import numbers
import operator
from typing import Any, NoReturn

from normc.errors import BadType, BadValue, NeedsStaticSize
from normc.ir import sizes
from normc.ir.sizes import Dim, Size


class Symbolic(str):
    """It multiplies and divides. Whatever needs its value raises, so no branch is taken blindly."""

    _size: Size

    def _refuse(self, other: object = None, *_: object) -> NoReturn:
        raise NeedsStaticSize(
            f"the symbolic size {self} has no value while the graph is built: it can be "
            "multiplied, divided exactly, used in a shape or combined with a traced value",
            self._size.symbols + (other._size.symbols if isinstance(other, Symbolic) else ()),
        )

    def _arithmetic(self, other: object) -> Any:
        # A traced value takes the size as an operand through its own reflected method.
        return NotImplemented if hasattr(other, "_graph") else self._refuse(other)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int | Symbolic):
            return self._arithmetic(other)
        return public(self._size * as_dim(other, "size", least=-1))

    def __floordiv__(self, other: Any) -> Any:
        if not isinstance(other, int | Symbolic):
            return self._arithmetic(other)
        quotient = sizes.divide(self._size, as_dim(other, "size", least=-1))
        return self._refuse(other) if quotient is None else public(quotient)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Symbolic):
            return self._size == other._size or self._refuse(other)
        if isinstance(other, int | float):
            self._refuse()
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    __hash__ = str.__hash__
    __rmul__ = __mul__


for _name in ("int", "index", "float", "bool", "neg"):
    setattr(Symbolic, f"__{_name}__", Symbolic._refuse)
for _name in "add radd sub rsub truediv rtruediv rfloordiv mod rmod pow rpow lt le gt ge".split():  # noqa: SIM905
    setattr(Symbolic, f"__{_name}__", Symbolic._arithmetic)


def public(dim: Dim) -> int | Symbolic:
    if isinstance(dim, int):
        return dim
    shown = Symbolic(dim)
    shown._size = dim
    return shown


def as_int(value: Any, what: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise BadType(f"{what}: got {value!r}, expected an int")


def as_float(value: Any, what: str) -> float:
    if not isinstance(value, numbers.Real):
        raise BadType(f"{what}: got {type(value).__name__}, expected a float")
    try:
        return float(value)
    except OverflowError:
        raise BadValue(f"{what}: got a number too large for a float") from None


def as_bool(value: object, what: str) -> bool:
    if type(value).__name__ not in ("bool", "bool_"):  # Python's or NumPy's
        raise BadType(f"{what}: got {value!r}, expected True or False")
    return bool(value)


def as_dim(value: object, what: str, least: int = 0) -> Dim:
    """Read a size that a user gave: an int, a symbol's name, or an entry of a shape."""
    if isinstance(value, Symbolic):
        return value._size
    if isinstance(value, Size):
        return value
    if isinstance(value, str) and value:
        return sizes.symbol(value)
    number = as_int(value, what)
    if number < least:
        raise BadValue(f"{what}: got the size {number}, expected {least} or more")
    return number
