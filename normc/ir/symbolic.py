"""Sizes and numbers as users give them, and a symbolic size as they see it in `x.shape`."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from normc.errors import BadType, BadValue, NeedsStaticSize
from normc.ir import sizes
from normc.ir.sizes import Dim, Size


@dataclass
class _Trace:
    values: Mapping[str, int]  # of the symbols, in the call that is traced
    hidden: bool  # whether the code must not see a symbol at all
    needed: list[NeedsStaticSize] = field(default_factory=list)
    over: bool = False


_trace: ContextVar[_Trace | None] = ContextVar("trace", default=None)


@contextmanager
def standing_for(values: Mapping[str, int], hidden: bool) -> Iterator[None]:
    """Run code that was written for ints on symbols that stand for `values`.

    If it does anything that could tell the two apart, this raises `NeedsStaticSize`, even though
    the code has caught that. With `hidden`, reading a shape is enough.
    """
    trace = _Trace(values, hidden)
    token = _trace.set(trace)
    try:
        yield
    except Exception:
        if not trace.needed:
            raise
    finally:
        _trace.reset(token)
        trace.over = True
    if trace.needed:
        message, symbols = str(trace.needed[0]), [s for e in trace.needed for s in e.symbols]
        trace.needed.clear()  # their tracebacks hold the arguments
        raise NeedsStaticSize(message, tuple(symbols))


def needs_value(message: str, *dims: Dim) -> NeedsStaticSize:
    """The error for something that cannot be done with these symbolic sizes."""
    error = NeedsStaticSize(message, sizes.names(*dims))
    if trace := _trace.get():
        trace.needed.append(error)
    return error


def _asked_by_normc() -> bool:
    """Whether the caller was called by normc's own code, which knows about symbols."""
    frame: Any = sys._getframe(1).f_back
    while frame and frame.f_globals.get("__name__") == "abc":
        frame = frame.f_back
    return bool(frame) and str(frame.f_globals.get("__name__")).startswith("normc.")


class Symbolic:
    """It multiplies and divides. Whatever needs its value raises, so no branch is taken blindly.

    One that a jit function has stored somewhere acts as its number once the trace is over.
    """

    __slots__ = ("_size", "_trace")

    def __init__(self, size: Size) -> None:
        self._size, self._trace = size, _trace.get()

    @property
    def _dim(self) -> Dim:
        trace = self._trace
        return sizes.evaluate(self._size, trace.values) if trace and trace.over else self._size

    def _number(self, *others: object) -> int:
        if isinstance(dim := self._dim, int):
            return dim
        raise needs_value(
            f"the symbolic size {dim} has no value while the graph is built: it can be "
            "multiplied, divided exactly, used in a shape or combined with a traced value",
            dim,
            *(other._dim for other in others if type(other) is Symbolic),
        )

    def _apply(self, op: Callable[[Any, Any], Any], other: Any, reflected: bool = False) -> Any:
        # A traced value takes the size as an operand through its own reflected method.
        if hasattr(other, "_graph"):
            return NotImplemented
        return op(other, self._number(other)) if reflected else op(self._number(other), other)

    def __mul__(self, other: Any) -> Any:
        factor = _factor(other)
        return self._apply(operator.mul, other) if factor is None else public(self._dim * factor)

    def __floordiv__(self, other: Any) -> Any:
        factor = _factor(other)
        quotient = None if factor is None else sizes.divide(self._dim, factor)
        return self._apply(operator.floordiv, other) if quotient is None else public(quotient)

    def __eq__(self, other: object) -> Any:
        if type(other) is Symbolic and self._dim == other._dim:
            return True
        if other is None or other is ... or isinstance(other, str):
            return not self._trace and other == str(self._size)
        return self._apply(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    # A graph's author chose the names, and may print them. A jit function knows only ints.

    def __str__(self) -> str:
        return str(self._number() if self._trace and not _asked_by_normc() else self._dim)

    def __repr__(self) -> str:
        if not self._trace:
            return repr(str(self._size))
        return str(self._dim if _asked_by_normc() else self._number())

    def __format__(self, spec: str) -> str:
        named = not spec and (not self._trace or _asked_by_normc())
        return str(self._dim) if named else format(self._number(), spec)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """What `isinstance` asks for."""
        return type(self._number()) if self._trace and not _asked_by_normc() else Symbolic

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return (int, (self._number(),)) if self._trace else (Symbolic, (self._size,))

    def __array__(self, *args: object, **kwargs: object) -> Any:
        return sys.modules["numpy"].array(self._number(), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(0, name):
            raise AttributeError(f"a size has no attribute {name!r}")
        return getattr(self._number(), name)

    __rmul__ = __mul__


def _factor(other: object) -> Dim | None:
    """`other`, if a size times it is a size."""
    if type(other) is Symbolic:
        return other._dim
    return other if type(other) is int and other >= -1 else None


def _add_operators() -> None:
    def unary(name: str) -> Callable[..., Any]:
        return lambda self, *args: getattr(self._number(), name)(*args)

    def binary(op: Callable[[Any, Any], Any], reflected: bool) -> Callable[..., Any]:
        return lambda self, other: self._apply(op, other, reflected)

    for name in "int index float bool hash neg pos abs invert round floor ceil trunc".split():  # noqa: SIM905
        setattr(Symbolic, f"__{name}__", unary(f"__{name}__"))
    for name in "add sub truediv floordiv mod divmod pow lshift rshift and or xor".split():  # noqa: SIM905
        op = getattr(operator, f"__{name}__", divmod)
        setattr(Symbolic, f"__r{name}__", binary(op, True))
        if name != "floordiv":
            setattr(Symbolic, f"__{name}__", binary(op, False))
    for name in ("lt", "le", "gt", "ge"):
        setattr(Symbolic, f"__{name}__", binary(getattr(operator, name), False))


_add_operators()


def public(dim: Dim) -> int | Symbolic:
    if isinstance(dim, int):
        return dim
    if (trace := _trace.get()) and trace.hidden:
        needs_value(f"the type of the symbolic size {dim} may be asked for", dim)
    return Symbolic(dim)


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
        return value._dim
    if isinstance(value, Size):
        return value
    if isinstance(value, str) and value:
        return sizes.symbol(value)
    number = as_int(value, what)
    if number < least:
        raise BadValue(f"{what}: got the size {number}, expected {least} or more")
    return number
