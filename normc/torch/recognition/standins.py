"""Run a `forward` on stand-ins for all that it can reach, so that it can change nothing.

Each global, attribute and item that it reads becomes a condition. While those hold, it would do
the same again. Any other use of an object stops the trace.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.jit import is_scripting, is_tracing  # type: ignore[attr-defined]

from normc.api.constants import is_constant
from normc.torch import private

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Their answers are the same in each call that a trace serves: eager, with one state of autocast.
_HARMLESS = (
    hasattr, torch.Size, torch.autocast, contextlib.nullcontext, torch.is_autocast_enabled,
    torch.get_autocast_dtype, torch.promote_types, is_scripting, is_tracing,
    torch.compiler.is_compiling, private.assert_,
)  # fmt: skip
_PLAIN_DESCRIPTORS = (
    types.FunctionType, types.MemberDescriptorType, types.GetSetDescriptorType,
    types.MethodDescriptorType, staticmethod, classmethod,
)  # fmt: skip
_USES = "bool contains delattr delitem eq float hash index int iter len ne repr setitem".split()  # noqa: SIM905


class Refused(BaseException):
    """normc cannot stand in for this call. No `except Exception` in the traced code catches it."""


def refuse(reason: str) -> NoReturn:
    raise Refused(reason)


def refusing(*names: str) -> Callable[[type], type]:
    """Give a stand-in's class each special method that it lacks, as one that stops the trace."""

    def method(name: str) -> Callable[..., NoReturn]:
        return lambda self, *_: refuse(f"it calls {name} on {type(self)._describe(self)}")

    def decorate(cls: Any) -> type:
        for name in (f"__{name}__" for name in (*_USES, *names)):
            if vars(cls).get(name) is None:
                setattr(cls, name, method(name))
        return cls

    return decorate


class Reads:
    """What the traced code has read. A source is an expression that gives a value in `test`."""

    def __init__(self) -> None:
        self._conditions: dict[str, None] = {}
        self._namespace: dict[str, Any] = {}
        self._by_source: dict[str, Any] = {}
        self._by_id: dict[int, Any] = {}

    def tensor(self, source: str, label: str, value: torch.Tensor) -> Any:
        raise NotImplementedError

    def op(self, function: Any) -> Callable[..., Any] | None:
        """What records a call of `function`, if it is one of torch's ops."""
        raise NotImplementedError

    def isinstance(self, value: Any, classes: Any) -> bool:
        return isinstance(real(value), real(classes))

    def test(self, results: Sequence[str]) -> Callable[..., Any]:
        """A function of `(self, args, kwargs)` that gives `results` if the conditions hold."""
        found = f"({''.join(f'{source}, ' for source in results)})"
        lines = [
            "def test(self, args, kwargs):",
            f" try: return {found} if {' and '.join(self._conditions) or True} else None",
            " except Exception: return None",
        ]
        exec(compile("\n".join(lines), "<normc's conditions>", "exec"), self._namespace)
        return self._namespace.pop("test")

    def require(self, condition: str) -> None:
        self._conditions[condition] = None

    def constant(self, value: object) -> str:
        self._namespace[name := f"c{len(self._namespace)}"] = value
        return name

    def read(self, source: str, label: str, value: Any) -> Any:
        """What the traced code gets for `value`. `label` is what a reason calls it."""
        if source not in self._by_source:
            self._by_source[source] = self._read(source, label, value)
        return self._by_source[source]

    def _read(self, source: str, label: str, value: Any) -> Any:
        cls = type(value)
        if _is_data(value):
            known, kind = self.constant(value), self.constant(cls)
            self.require(f"((v := {source}) is {known} or type(v) is {kind} and v == {known})")
            return self.isinstance if value is isinstance else value
        variable = f"v{self.constant(None)}"
        if issubclass(cls, torch.Tensor):
            self.require(f"({variable} := {source}) is not None")
            return self.tensor(variable, label, value)
        # Modules that are alike share a trace, so only code is told apart by its identity.
        if issubclass(cls, types.ModuleType | type | types.FunctionType) or self.op(value):
            self.require(f"{source} is {(variable := self.constant(value))}")
        else:
            self.require(f"type({variable} := {source}) is {self.constant(cls)}")
        if cls is tuple:
            self.require(f"len({variable}) == {len(value)}")
            return tuple(self.read(f"{variable}[{i}]", label, x) for i, x in enumerate(value))
        found = self._by_id.setdefault(id(value), _Object(self, variable, label, value))
        if (first := _parts(found)[1]) != variable:
            self.require(f"{variable} is {first}")
        return found

    def attribute(self, source: str, label: str, owner: Any, name: str) -> Any:
        place, label = f"{source}.{name}", f"{label}.{name}"
        member = inspect.getattr_static(type(owner), name, None)
        if type(member) is property:
            self.require(f"type({source}).{name} is {self.constant(member)}")
            return self.run(member.fget, self._by_id[id(owner)])
        if hasattr(member, "__get__") and not isinstance(member, _PLAIN_DESCRIPTORS):
            refuse(f"it reads {label}, which is computed")
        if not name.isidentifier() or not _has_plain_attributes(owner):
            refuse(f"it reads {label}, which is computed")
        if not hasattr(owner, name):
            self.require(f"not hasattr({source}, {name!r})")
        return self.read(place, label, getattr(owner, name))

    def item(self, source: str, label: str, owner: Any, key: Any) -> Any:
        if type(key) not in (int, str) or not isinstance(owner, list | dict):
            refuse(f"it takes an item of {label}")
        if isinstance(owner, dict):
            self.require(f"({key!r} in {source}) is {key in owner}")
        if type(owner) in (list, dict):
            return self.read(f"{source}[{key!r}]", f"{label}[{key!r}]", owner[key])
        # A table of activations may hold their classes, and make a module for each look-up.
        entry = dict.get(owner, key) if isinstance(owner, dict) else None
        if not (isinstance(entry, type) and issubclass(entry, nn.Module)):
            refuse(f"it takes an item of {label}")
        self.require(f"dict.get({source}, {key!r}) is {self.constant(entry)}")
        return self.read(self.constant(made := owner[key]), f"{label}[{key!r}]", made)

    def call(self, source: str, label: str, callee: Any, args: Any, kwargs: Any) -> Any:
        if record := self.op(callee):
            return record(*args, **kwargs)
        if type(callee) is types.FunctionType and not _is_torchs_op(callee):
            return self.run(callee, *args, **kwargs)
        if type(callee) is types.MethodType:
            function = self.read(f"{source}.__func__", label, callee.__func__)
            owner = self.read(f"{source}.__self__", label, callee.__self__)
            return function(owner, *args, **kwargs)
        if isinstance(callee, nn.Module) and type(callee).__call__ is nn.Module.__call__:
            hooks = [f"{self.constant(private.has_global_hooks)}()"]
            hooks += [f"{source}.{name}" for name in _HOOKS]
            hooked = private.has_global_hooks() or any(getattr(callee, name) for name in _HOOKS)
            self.require(f"{'' if hooked else 'not '}({' or '.join(hooks)})")
            if hooked:
                refuse(f"it calls {label}, which has hooks")
            return self.attribute(source, label, callee, "forward")(*args, **kwargs)
        refuse(f"it calls {label}")

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a copy of a Python function whose globals, closure and defaults are stand-ins."""
        code, source = function.__code__, self.constant(function)
        self.require(f"{source}.__code__ is {self.constant(code)}")
        closed = [
            self.read(f"{source}.__closure__[{i}].cell_contents", name, cell.cell_contents)
            for i, (name, cell) in enumerate(
                zip(code.co_freevars, function.__closure__ or (), strict=True)
            )
        ]
        scope, cells = _Globals(self, function), tuple(map(types.CellType, closed))
        defaults = self.read(f"{source}.__defaults__", "a default", function.__defaults__)
        copy = types.FunctionType(code, scope, None, defaults, cells)
        copy.__kwdefaults__ = {
            name: self.read(f"{source}.__kwdefaults__[{name!r}]", name, value)
            for name, value in (function.__kwdefaults__ or {}).items()
        }
        result = copy(*args, **kwargs)
        rebound = any(cell.cell_contents is not x for cell, x in zip(cells, closed, strict=True))
        if rebound or len(scope) > 1:
            refuse(f"{function.__name__} assigns to a variable outside it")
        return result

    def find(self, function: types.FunctionType, name: str) -> Any:
        """A global or a builtin."""
        scope = self.constant(function.__globals__)
        if name in function.__globals__:
            return self.read(f"{scope}[{name!r}]", name, function.__globals__[name])
        self.require(f"{name!r} not in {scope}")
        if not hasattr(builtins, name):
            raise NameError(name)
        if name == "super":
            return self._super
        return self.read(self.constant(value := getattr(builtins, name)), name, value)

    def module(self, name: str, scope: Any, variables: Any, names: Any, level: int) -> Any:
        """As `__import__`, for a module that is loaded already."""
        if level or name not in sys.modules:
            refuse(f"it imports {name}")
        found = sys.modules[name if names else name.partition(".")[0]]
        return self.read(self.constant(found), found.__name__, found)

    def _super(self, *given: Any) -> Any:
        if not given:
            frame = sys._getframe(1)
            given = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        (_, cls, _, real_cls), (_, owner, _, real_owner) = map(_parts, given)
        return self.read(f"super({cls}, {owner})", "super()", super(real_cls, real_owner))


class _Globals(dict[str, Any]):
    def __init__(self, reads: Reads, function: types.FunctionType) -> None:
        super().__init__(__builtins__={"__import__": reads.module})
        self.find = functools.partial(reads.find, function)

    def __missing__(self, name: str) -> Any:
        return self.find(name)


@refusing()
class _Object:
    """Stands in for a module, a function or any other object that is not plain data."""

    def __init__(self, *parts: Any) -> None:
        object.__setattr__(self, "parts", parts)

    def _describe(self) -> str:
        return str(_parts(self)[2])

    def __getattribute__(self, name: str) -> Any:
        reads, source, label, value = _parts(self)
        return reads.attribute(source, label, value, name)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse(f"it assigns to {_parts(self)[2]}.{name}")

    def __getitem__(self, key: Any) -> Any:
        reads, source, label, value = _parts(self)
        return reads.item(source, label, value, key)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        reads, source, label, value = _parts(self)
        return reads.call(source, label, value, args, kwargs)


def _parts(standin: _Object) -> tuple[Reads, str, str, Any]:
    """Who records its uses, and its source, label and value."""
    return object.__getattribute__(standin, "parts")


def real(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(real, value))
    return _parts(value)[3] if type(value) is _Object else value


def is_among(value: object, others: Iterable[object]) -> bool:
    return any(value is other for other in others)


def _is_data(value: Any) -> bool:
    """Whether the traced code may have `value` itself."""
    if is_among(value, _HARMLESS) or type(value) in (torch.Size, torch.memory_format):
        return True
    return type(value) is not types.FunctionType and is_constant(value)


def _is_torchs_op(function: types.FunctionType) -> bool:
    """An op that is written in Python is better named in a reason than its insides are."""
    return function.__module__ in ("torch.functional", "torch.nn.functional")


def _has_plain_attributes(owner: Any) -> bool:
    """Whether reading an attribute runs no code but Python's or torch's."""
    cls = type(owner)
    if issubclass(cls, types.ModuleType):
        return True
    fallback = inspect.getattr_static(cls, "__getattr__", nn.Module.__getattr__)
    built_in = type(cls.__getattribute__) is types.WrapperDescriptorType
    return built_in and fallback is nn.Module.__getattr__
