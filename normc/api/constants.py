"""Which Python values never change, and read no state when they are used or called."""

from __future__ import annotations

import builtins
import collections
import enum
import types
from typing import Any

_TYPES = {types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range}
_BUILTINS = {
    id(getattr(builtins, name))
    for name in """abs all any bool callable dict divmod enumerate filter float frozenset getattr
    int isinstance iter len list map max min next pow range repr reversed round set slice sorted
    str sum tuple type zip""".split()  # noqa: SIM905
}
# By name, since none of these libraries need be loaded.
_LIBRARY_VALUES = {
    "torch.dtype", "torch.device", "numpy.dtype", "numpy.number", "numpy.ufunc",
    "numpy._ArrayFunctionDispatcher",
}  # fmt: skip
_LIBRARY_CLASSES = {"torch.finfo", "torch.iinfo", "numpy.finfo", "numpy.iinfo", "numpy.generic"}
STATELESS_MODULES = ("normc", "math", "operator")
_OWN_MODULES = ("normc.ir.", "normc.torch.")
# What the class of a named tuple or an enum holds before its author adds anything.
_GENERATED = {
    *vars(collections.namedtuple("Empty", "")),
    *vars(enum.Enum("Single", {"__doc__": "", "member": 1})),
    *vars(enum.IntEnum("Single", {"member": 1})),
    "__annotations__", "__orig_bases__", "__firstlineno__", "__static_attributes__",
} - {"member"}  # fmt: skip


def is_constant_type(cls: type) -> bool:
    """Whether every instance is a constant that refers to no other object of the user's."""
    if cls in _TYPES:
        return True
    return cls.__module__.startswith(("torch", "numpy")) and bool(_names(cls) & _LIBRARY_VALUES)


def is_constant(value: Any) -> bool:
    cls = type(value)
    if is_constant_type(cls) or id(value) in _BUILTINS:
        return True
    if cls in (tuple, frozenset) or (issubclass(cls, tuple) and _is_bare(cls)):
        return all(map(is_constant, value))
    if cls is types.FunctionType:
        return str(value.__globals__.get("__name__")).startswith(_OWN_MODULES)
    if cls is types.BuiltinFunctionType:
        return value.__module__ in ("math", "_operator", "_functools")
    if issubclass(cls, enum.Enum):
        return _is_bare(cls) and is_constant(value.value)
    return issubclass(cls, type) and _is_constant_class(value)


def _is_constant_class(cls: type) -> bool:
    if issubclass(cls, enum.Enum):
        return all(map(is_constant, cls))
    if issubclass(cls, tuple):
        return _is_bare(cls)
    if cls.__module__ in ("builtins", "normc.errors"):
        return issubclass(cls, BaseException)
    return cls.__module__.startswith(("torch", "numpy")) and bool(_names(cls) & _LIBRARY_CLASSES)


def _names(cls: type) -> set[str]:
    return {f"{base.__module__}.{base.__name__}" for base in cls.__mro__}


def _is_bare(cls: type) -> bool:
    """Whether it is a named tuple or an enum with no methods or attributes of its author's."""
    members: Any = getattr(cls, "_fields", ()) or getattr(cls, "__members__", ())
    own = [base for base in cls.__mro__ if base.__module__ not in ("builtins", "enum")]
    return bool(members) and all(vars(base).keys() <= {*_GENERATED, *members} for base in own)
