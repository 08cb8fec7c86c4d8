"""The methods behind a traced value's operators, which mean what torch's do or are refused.

One goes further than torch: a bool counts as 0 or 1 beside a float in `-` too, as in NumPy.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from normc.errors import BadType, BadValue
from normc.ir import aliasing, encodings, pieces, shapes
from normc.ir.dtypes import ARITHMETIC, BOOL, INT8, INTEGERS
from normc.ir.program import Node
from normc.ir.sizes import Shape, Size, show
from normc.ir.symbolic import Symbolic
from normc.ir.views import is_exact

V = TypeVar("V", bound=Any)  # `graph.Value`, which takes these methods

_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "and": "&", "or": "|", "xor": "^", "neg": "-", "pos": "+", "abs": "abs", "not": "~",
    "lshift": "<<", "rshift": ">>",
}  # fmt: skip


def _node_of(x: object) -> Node | None:
    return getattr(x, "_node", None)


def _is_integer(x: object) -> bool:
    """Whether an operand is an int, a bool, a size, or an array of integers or bools."""
    if node := _node_of(x):
        return not node.dtype.is_float
    return isinstance(x, numbers.Integral | Symbolic | Size)


def _is_bool(x: object) -> bool:
    node = _node_of(x)
    return node.dtype is BOOL if node else isinstance(x, bool)


def _have_bits(*operands: object) -> bool:
    """Whether they are integers, and one is an array of a dtype that has arithmetic."""
    wide = any((node := _node_of(x)) and node.dtype in INTEGERS for x in operands)
    return wide and all(map(_is_integer, operands))


def _described(operands: Sequence[object]) -> str:
    return " and ".join(n.dtype.name if (n := _node_of(x)) else type(x).__name__ for x in operands)


def require_float(name: str, *operands: object) -> None:
    """Refuse arithmetic that torch would do in bool or int8, and powers of integers."""
    for node in filter(None, map(_node_of, operands)):
        encodings.refuse(node, f"`{_SYMBOLS[name]}`")
    if all(map(_is_integer, operands)) and (not _have_bits(*operands) or name == "pow"):
        logic = ", or use & | ^ ~ for logic" if any(map(_is_bool, operands)) else ""
        raise BadType(
            f"`{_SYMBOLS[name]}`: got {_described(operands)}, expected a float, since normc has "
            f'no such integer arithmetic: write x.astype("float32"), or 1.0 for 1{logic}'
        )


def require_bools(name: str, *operands: object) -> None:
    if not all(map(_is_bool, operands)):
        advice = "`**` for a power, or " if name == "xor" else ""
        raise BadType(
            f"`{_SYMBOLS[name]}`: got {_described(operands)}, expected bools or integers: "
            f"write {advice}`x != 0` for a mask"
        )


def arithmetic(name: str, reflected: bool = False) -> Callable[[V, Any], V]:
    def method(self: V, other: Any) -> V:
        operands = (other, self) if reflected else (self, other)
        if name == "mul" and all(map(_is_bool, operands)):
            return self & other
        if name != "div":
            require_float(name, *operands)
        return self._graph._apply(name, *operands)

    return method


def logic(name: str) -> Callable[[V, Any], V]:
    def method(self: V, other: Any) -> V:
        if _have_bits(self, other):
            return self._apply(f"bit_{name}", other)
        require_bools(name, self, other)
        return self._apply("ne" if name == "xor" else name, other)

    return method


def shift(name: str, reflected: bool = False) -> Callable[[V, Any], V]:
    def method(self: V, other: Any) -> V:
        operands = (other, self) if reflected else (self, other)
        if not _have_bits(*operands):
            raise BadType(
                f"`{_SYMBOLS[name]}`: got {_described(operands)}, expected uint8, int32 or int64: "
                'write x.view("int32") for the bits of a float32, or multiply by 2.0 ** n'
            )
        return self._graph._apply(name, *operands)

    return method


def comparison(name: str) -> Callable[[V, Any], V]:
    def method(self: V, other: Any) -> Any:
        if other is None:
            return NotImplemented
        a, b = self, self._graph._operand(other, name)
        whole = isinstance(other, numbers.Integral)
        if a._node.dtype is INT8 and whole and not -128 <= other < 128:
            raise BadValue(f"{name}: got {other}, expected a value of int8, or write {other}.0")
        return _rounded_beside(a, b)._apply(name, _rounded_beside(b, a))

    return method


def _rounded_beside(x: V, other: V) -> V:
    """As in torch, a single number is rounded to the dtype of the array it is compared with."""
    node, array = x._node, other._node
    yields = node.weak or (node.dtype in ARITHMETIC and array.shape and not node.shape)
    if not yields or array.weak or array.dtype not in ARITHMETIC or not is_exact(array):
        return x
    if node.weak and array.dtype is array.dtype.held:  # kernels read it in that dtype
        return x
    small = node.op == "constant" and isinstance(node.attr, int) and abs(node.attr) <= 256
    return x if small or node.dtype is array.dtype else x.astype(array.dtype)


def augmented(name: str) -> Callable[[V, Any], V]:
    """`x += y` writes to x's memory, so every name and view of it sees the result."""
    symbol, compute = _SYMBOLS[name], getattr(operator, f"__{name}__")

    def method(self: V, other: Any) -> V:
        old, advice = self._node, f"write `x = x {symbol} y`"
        if old.weak or self._alias.memory.immutable:  # a Python float, or a JAX array
            return compute(self, other)
        new = compute(self, other)
        if new._node.shape != old.shape:
            got = f"got a result of shape {show(new._node.shape)}, expected {show(old.shape)}"
            raise shapes.mismatch(f"`{symbol}=`: {got}: {advice}", *new._node.shape, *old.shape)
        dtypes = {old.dtype, new._node.dtype}
        if dtypes <= {*INTEGERS}:
            new = new.astype(old.dtype)  # it wraps
        elif len(dtypes) > 1 and not all(dtype.is_float for dtype in dtypes):
            got = f"got a result of dtype {new.dtype}, expected {old.dtype}"
            raise BadType(f"`{symbol}=`: {got}: {advice}")
        aliasing.write(self, new._retype(old.dtype), f"`{symbol}=`")
        return self

    return method


def stored(new: V, shape: Shape, target: V, what: str) -> V:
    """`new` as it is assigned to a part of `target` that has this shape."""
    own, dtype = new._node.shape, target._node.dtype
    spare = max(len(own) - len(shape), 0)
    if any(size != 1 for size in own[:spare]) or not shapes.broadcast_to([own[spare:]], shape):
        got = f"got a value of shape {show(own)}, expected one that broadcasts to {show(shape)}"
        raise shapes.mismatch(f"{what}: {got}", *{*own} ^ {*shape})
    return pieces.fits(
        new if new._node.dtype is dtype and not new._node.weak else new.astype(dtype), shape
    )
