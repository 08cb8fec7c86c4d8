"""Find the Python state that a function reads, and build a quick test that it has not changed.

The bytecode shows each global, closure variable and argument that is read, with the attributes and
items that are taken from it. If all of these lead to constants, to containers of them or to
functions of the same sort, then the test compares them. Anything else cannot be watched.
"""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from normc.api.constants import STATELESS_MODULES, is_constant

MAX_CONDITIONS = 256
ITEMS = "[]"  # among `Watch.names`, the contents of any container
_PROCESS_GROUP = "torch.distributed.distributed_c10d.ProcessGroup"

_UNWATCHABLE = {
    "LOAD_BUILD_CLASS", "LOAD_NAME", "STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL",
}  # fmt: skip


class Wrapper:
    """An object whose call traces as that of its `function` does."""

    function: Callable[..., Any]


class Method:
    """An object whose call is that of a function, with an instance as the first argument."""

    # A pair, since torch 2.11's Dynamo takes an attribute that has `__get__` for the class's.
    parts: tuple[Any, Any]


# Reading an attribute through one of these runs none of the user's code, as a property would.
_PLAIN_DESCRIPTORS = (
    types.FunctionType, types.MemberDescriptorType, types.GetSetDescriptorType,
    types.MethodDescriptorType, staticmethod, classmethod, Wrapper,
)  # fmt: skip


class Watch(NamedTuple):
    holds: Callable[[Sequence[Any]], bool] | None  # takes a call's leaves; None if unwatchable
    names: set[str]  # of the globals and attributes that are read
    calls_type: bool  # `type` is the one use of a size that a symbolic size cannot notice


def watch(function: object, leaves: Sequence[Any], objects: Mapping[str | int, int]) -> Watch:
    """Watch `function` and the leaves at the places in `objects`. Of the leaves and what they
    lead to, the test keeps only constants and code alive.

    A key of `objects` is the name of the parameter that the leaf is, or else a number below 0.
    """
    watcher = _Watcher()
    bound = {key: _Found(f"leaves[{i}]", leaves[i]) for key, i in objects.items()}
    found = _Found(watcher.constant(function), function)
    if type(function) is types.FunctionType and not is_constant(function):
        watcher.body(found, bound)  # its defaults are among the leaves
    else:
        watcher.visit(found, bound)
    return Watch(watcher.test(), watcher.names, watcher.calls_type)


class _Found(NamedTuple):
    source: str  # an expression that gives the value in the test
    value: Any

    def attribute(self, name: str) -> _Found:
        return _Found(f"{self.source}.{name}", getattr(self.value, name))

    def item(self, key: object) -> _Found:
        return _Found(f"{self.source}[{key!r}]", self.value[key])


_Bound = Mapping[str | int, _Found]  # known arguments, by name, or 0 for the first


class _Read(NamedTuple):
    name: str
    is_global: bool
    steps: list[tuple[bool, Any]]  # (True, an attribute's name) or (False, an item's key)


class _Watcher:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self.calls_type = False
        self._watchable = True
        self._conditions: dict[str, None] = {}
        self._namespace: dict[str, Any] = {}
        self._bodies: dict[tuple[int, ...], list[_Found]] = {}

    def test(self) -> Callable[[Sequence[Any]], bool] | None:
        """The conditions as one function, which is several times as quick as a loop over them."""
        if not self._watchable:
            return None
        exec(_compiled(" and ".join(self._conditions) or "True"), self._namespace)
        return self._namespace.pop("holds")

    def constant(self, value: object) -> str:
        name = f"c{len(self._namespace)}"
        self._namespace[name] = value
        return name

    def visit(self, found: _Found, bound: _Bound | None = None) -> None:
        """Watch a value that the code may do anything with. `bound` is what a call of it gets."""
        value, cls, bound = found.value, type(found.value), bound or {}
        if len(self._conditions) > MAX_CONDITIONS:
            self._watchable = False
        elif is_constant(value) or (
            cls is types.ModuleType and value.__name__ in STATELESS_MODULES
        ):
            self.calls_type |= value is type
            self._require(f"{found.source} is {self.constant(value)}")
            self._visit_all(bound)
        elif cls is types.FunctionType:
            found = self._typed(found)
            self._require(f"len({found.source}.__dict__) == {len(vars(value))}")  # for `getattr`
            self.visit(found.attribute("__defaults__"))
            if value.__code__.co_kwonlyargcount:
                self.visit(found.attribute("__kwdefaults__"))
            self.body(found, bound)
        elif issubclass(cls, Wrapper):
            self.visit(self._typed(found).attribute("function"), bound)
        elif cls is types.MethodType:
            found = self._typed(found)
            self._visit_all(bound)
            self.visit(found.attribute("__func__"), {0: found.attribute("__self__")})
        elif issubclass(cls, Method):
            parts = self._typed(found).attribute("parts")
            self._visit_all(bound)
            self.visit(parts.item(0), {0: parts.item(1)})
        else:
            self._visit_all(bound)
            self._visit_parts(found)

    def body(self, found: _Found, bound: _Bound) -> None:
        """Watch what a Python function reads."""
        function, call = found.value, [found, *bound.values()]
        earlier = self._bodies.setdefault(tuple(id(part.value) for part in call), call)
        if earlier is not call:  # it is called twice, or calls itself
            for old, new in zip(earlier, call, strict=True):
                self._require(f"{new.source} is {old.source}")
            return
        code, scope = function.__code__, self.constant(function.__globals__)
        self._require(f"{found.source}.__code__ is {self.constant(code)}")
        if found.source not in self._namespace:  # or else it is always the same function
            self._require(f"{found.source}.__globals__ is {scope}")
        reads, watchable = _reads(code)
        self._watchable &= watchable and vars(function).keys() <= {"__wrapped__"}
        known = self._parameters(function, bound)
        for read in reads:
            if read.is_global:
                self.names.add(read.name)
            try:
                if read.is_global and read.name in function.__globals__:
                    start = _Found(scope, function.__globals__).item(read.name)
                elif read.is_global:
                    self._require(f"{read.name!r} not in {scope}")
                    builtins = function.__builtins__
                    start = _Found(self.constant(builtins), builtins).item(read.name)
                elif read.name in code.co_freevars:
                    cell = found.attribute("__closure__").item(code.co_freevars.index(read.name))
                    start = cell.attribute("cell_contents")
                    self.names.add("cell_contents")
                elif read.name in known:
                    start = known[read.name]
                else:
                    continue
                self.visit(self._follow(start, read.steps))
            except Exception:  # a branch that is not taken may read what is not there
                self._watchable = False

    def _parameters(self, function: types.FunctionType, bound: _Bound) -> dict[str, _Found]:
        """The bound arguments by their variables. The code may do anything with the others."""
        code, known = function.__code__, {}
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for key, argument in bound.items():
            if key == 0 and code.co_argcount:
                known[names[0]] = argument
            elif key in names and not hasattr(function, "__wrapped__"):  # else it is another's name
                known[str(key)] = argument
            else:
                self.visit(argument)
        return known

    def _follow(self, found: _Found, steps: Sequence[tuple[bool, Any]]) -> _Found:
        for is_attribute, key in steps:
            if is_constant(found.value):
                break
            if is_attribute:
                member = inspect.getattr_static(found.value, key, None)
                computed = hasattr(member, "__get__") and not isinstance(member, _PLAIN_DESCRIPTORS)
                if computed and type(found.value) is not types.ModuleType:
                    break
                self.names |= {key, ITEMS} if member is None else {key}  # as for `__getattr__`
                found = found.attribute(key)
            elif type(found.value) in (dict, list, tuple) and type(key) in (int, str):
                self.names.add(ITEMS)
                found = found.item(key)
            else:
                break
        return found

    def _visit_all(self, bound: _Bound) -> None:
        for argument in bound.values():
            self.visit(argument)

    def _visit_parts(self, found: _Found) -> None:
        value, cls = found.value, type(found.value)
        found = self._typed(found)
        if cls is functools.partial:
            parts = [found.attribute(name) for name in ("func", "args", "keywords")]
        elif cls is types.BuiltinMethodType and type(value.__self__) in (dict, list):
            self._require(f"{found.source}.__name__ == {value.__name__!r}")
            parts = [found.attribute("__self__")]
        elif f"{cls.__module__}.{cls.__name__}" == _PROCESS_GROUP:  # which is not kept alive
            group, parts = found.source, []
            seen = self.constant((value.group_name, value.size(), value.rank()))
            self._require(f"({group}.group_name, {group}.size(), {group}.rank()) == {seen}")
        elif cls in (list, tuple) and len(value) < MAX_CONDITIONS:
            self._require(f"len({found.source}) == {len(value)}")
            parts = [found.item(i) for i in range(len(value))]
        elif cls is dict and len(value) < MAX_CONDITIONS and {*map(type, value)} <= {int, str}:
            self._require(f"[*{found.source}] == {self.constant([*value])}")
            parts = [found.item(key) for key in value]
        else:
            self._watchable, parts = False, []
        if cls in (list, dict):
            self.names.add(ITEMS)
        for part in parts:
            self.visit(part)

    def _typed(self, found: _Found) -> _Found:
        """Require the value's type, and give the value a variable in the test."""
        cls = self.constant(type(found.value))
        self._require(f"type(a_{cls} := {found.source}) is {cls}")
        return _Found(f"a_{cls}", found.value)

    def _require(self, condition: str) -> None:
        self._conditions[condition] = None


@functools.lru_cache(maxsize=1024)
def _compiled(condition: str) -> types.CodeType:
    lines = ["def holds(leaves):", f" try: return {condition}", " except Exception: return False"]
    return compile("\n".join(lines), "<normc's watch>", "exec")


@functools.lru_cache(maxsize=1024)
def _reads(code: types.CodeType) -> tuple[list[_Read], bool]:
    """The different reads of variables in `code`, and whether it reaches state in no other way."""
    instructions = list(_instructions(code))
    reads: list[_Read] = []
    watchable = True
    for i, (op, argument) in enumerate(instructions):
        rebinds = op in ("STORE_DEREF", "DELETE_DEREF") and argument in code.co_freevars
        watchable &= op not in _UNWATCHABLE and not rebinds
        if op == "IMPORT_NAME":  # two instructions before it stands the number of leading dots
            watchable &= argument in STATELESS_MODULES and instructions[i - 2][1] == 0
        elif op in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in op:
            # From Python 3.13 on, one instruction may load two variables.
            *others, last = argument if isinstance(argument, tuple) else [argument]
            reads += [_Read(name, False, []) for name in others]
            reads.append(_Read(last, op == "LOAD_GLOBAL", _steps(instructions, i + 1)))
    return list({repr(read): read for read in reads}.values()), watchable


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Those of the functions and comprehensions inside `code` too."""
    for instruction in dis.get_instructions(code):
        if instruction.opname != "EXTENDED_ARG":
            yield instruction.opname, instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _steps(instructions: Sequence[tuple[str, Any]], i: int) -> list[tuple[bool, Any]]:
    """The attributes and constant items that are taken from instruction `i` on."""
    steps = []
    while True:
        op, argument = instructions[i]
        if op in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append((True, argument))
            i += 1
        elif op == "LOAD_CONST" and instructions[i + 1][0] == "BINARY_SUBSCR":
            steps.append((False, argument))
            i += 2
        else:
            return steps
