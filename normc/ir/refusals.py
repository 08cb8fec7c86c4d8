"""What a traced value says when it is used as an array, a tensor or a Python number."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from normc.errors import BadType, NoAttribute

# For each ufunc that NumPy's operators call, the method of the operand on the right.
_REFLECTED = {
    "add": "radd", "subtract": "rsub", "multiply": "rmul", "divide": "rtruediv",
    "floor_divide": "rfloordiv", "remainder": "rmod", "power": "rpow", "matmul": "rmatmul",
    "bitwise_and": "rand", "bitwise_or": "ror", "bitwise_xor": "rxor", "equal": "eq",
    "left_shift": "rlshift", "right_shift": "rrshift",
    "not_equal": "ne", "less": "gt", "less_equal": "ge", "greater": "lt", "greater_equal": "le",
}  # fmt: skip
# What to write for a method or function of NumPy's or torch's.
_SPELLINGS = {
    name: spelling
    for names, spelling in {
        "t": "x.T",
        "type int": "x.astype(dtype)",
        "power": "x ** y",
        "absolute": "normc.abs(x)",
        "cat concat": "normc.concatenate(values, axis)",
        "repeat": "normc.repeat(x, repeats, axis) for NumPy's, or normc.concatenate for torch's",
        "add_ sub_ mul_ div_": "`+=` and its kin",
    }.items()
    for name in names.split()
}
# Those that are functions of normc's by the same name.
FUNCTIONS = """
abs batch_norm ceil clip concatenate cos dequantize dropout elu erf exp exp2 floor gelu
group_moments group_norm hardswish instance_norm l2_norm layer_norm leaky_relu log log1p log2 max
maximum mean min minimum mish moments normalize pad prelu quantize relu relu6 rms_norm rope round
rsqrt scatter sigmoid sign silu sin softplus sqrt square stack stop_gradient sum tanh var where
""".split()  # noqa: SIM905


def _instead(name: str) -> str:
    own = f"normc.{name}(x, ...)" if name in FUNCTIONS else "normc's functions and operators"
    return f"use {_SPELLINGS.get(name, own)}"


def _refused(message: str) -> Callable[..., NoReturn]:
    def method(self: object, *operands: object) -> NoReturn:
        raise BadType(message)

    return method


class Refusals:
    """The base of `Value`. Each error says what to write instead."""

    def __bool__(self) -> NoReturn:
        raise BadType("a traced value has no truth value: use normc.where(condition, a, b)")

    def __float__(self) -> NoReturn:
        raise BadType("a traced value is not a Python number: use normc's functions on it")

    __int__ = __float__

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise BadType("a traced value has no elements yet: use normc's functions, not NumPy's")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: object) -> Any:
        name, left = ufunc.__name__, inputs[0]
        if method != "__call__" or kwargs or name not in _REFLECTED or isinstance(left, Refusals):
            advice = _instead(name if method == "__call__" else "")
            raise BadType(f"numpy.{name}: got a traced value, which is no array: {advice}")
        # This is `numpy_scalar * value`. A comparison hands over its scalar as an array.
        number = left[()] if getattr(left, "shape", None) == () else left
        return getattr(self, f"__{_REFLECTED[name]}__")(number)

    @classmethod
    def __torch_function__(cls, function: Any, *args: object, **kwargs: object) -> NoReturn:
        name = function.__name__
        raise BadType(f"torch's {name}: got a traced value, which is no tensor: {_instead(name)}")

    if not TYPE_CHECKING:  # or a type checker would accept every misspelling

        def __getattr__(self, name: str) -> NoReturn:
            raise NoAttribute(f"a traced value has no attribute {name!r}: {_instead(name)}")

    __matmul__ = __rmatmul__ = _refused(
        "normc has no matrix product: do `@` outside, and pass its result in"
    )
    __delitem__ = _refused("`del` takes no part of a traced value: slice out what is to stay")
    __contains__ = _refused("`in` needs a traced value's elements: use normc.max(x == y) > 0")
    __reversed__ = _refused("reversed() takes no traced value: use x[::-1]")
    __round__ = _refused("round() takes no traced value: use normc.round(x)")
    __floor__ = __ceil__ = __trunc__ = _refused(
        "the math module takes no traced value: use normc.floor(x) or normc.ceil(x)"
    )
    __divmod__ = __rdivmod__ = _refused("divmod() takes no traced value: use x // y and x % y")
