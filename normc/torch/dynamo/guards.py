"""Make Dynamo compile again when the Python state that a jit function reads has changed.

Dynamo does not look inside a jit function. It does guard on the attributes of modules that it
reads, so each call that it compiles gets an attribute of this module. That is worked out whenever
it is read, and is true while the function would still trace as it did.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from normc.api import tracing
from normc.api.calls import own_floats
from normc.api.constants import is_constant, is_constant_type
from normc.api.jit import FUNCTIONS, Jit
from normc.api.tracing import Static, flatten, name_of, unflatten
from normc.api.watching import ITEMS, Watch
from normc.torch import private, symbolic
from normc.torch.fakes import specialize

_GUARDS: weakref.WeakValueDictionary[str, _Guard] = weakref.WeakValueDictionary()
# By a str that stands for the object in Dynamo's graphs, which can hold no other.
_OBJECTS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_serial = itertools.count()
_prepared: list[str] = []  # what `prepare` last gave; Dynamo compiles one frame at a time


def __getattr__(name: str) -> bool:
    if not name.startswith("guard_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    guard = _GUARDS.get(name)
    return guard is not None and guard.holds()


def resolved(value: Any) -> Any:
    """`value`, with each object in place of the str that stands for it."""
    tree, leaves = flatten(value)
    return unflatten(tree, (_OBJECTS.get(x, x) if type(x) is str else x for x in leaves))


@torch.compiler.assume_constant_result
def prepared(place: int) -> str:
    """At 0 the guard's name, or "" if the call must run outside the graph. After that, the str that
    stands for each leaf, or "" for one that the graph can hold."""
    return _prepared[place]


def prepare(context: Any) -> None:
    """Dynamo runs this as it traces `dispatch`, whose variables it reads."""
    _prepared[:] = [""]
    function = FUNCTIONS[context.get_local("handle").as_python_constant()]
    tree = context.get_local("tree").as_python_constant()
    tracked = private.variable_of(context.get_local("leaves"))
    try:
        leaves, stand_ins = zip(*map(_example, tracked.unpack_var_sequence(None)), strict=True)
        args, kwargs = unflatten(tree, iter(leaves))
        if function.takes_out:
            kwargs.pop("out", None)
        trace = symbolic.trace(function, args, kwargs)
    except Exception:  # the call outside the graph reports what is wrong, if anything is
        return
    if _has_pending_writes(context, trace.state):
        return
    pairs = zip(leaves, stand_ins, strict=True)
    kept = (name or (None if isinstance(leaf, torch.Tensor) else leaf) for leaf, name in pairs)
    args, named = unflatten(tree, kept)
    guard = _Guard(function, args, {name: named[name] for name in kwargs}, trace)
    if guard.holds():  # or else each call traces differently, and no graph can stand for it
        function.dynamo_guards.append(guard)
        name = f"guard_{next(_serial)}"
        _GUARDS[name] = guard
        _prepared[:] = [name, *stand_ins]


def _example(variable: Any) -> tuple[Any, str]:
    """What Dynamo's variable stands for, and the str for it if a graph cannot hold it."""
    variable = variable.realize()
    if isinstance(variable, private.TensorVariable | private.SymNodeVariable):
        example = private.ComptimeVar(variable).as_fake()
        return (0.0 if isinstance(example, torch.SymFloat) else specialize(example)), ""
    value = variable.as_python_constant() if variable.is_python_constant() else variable.value
    if is_constant_type(type(value)):
        return value, ""
    if variable.source:
        private.install_guard(variable.source.make_guard(private.ID_MATCH))
    elif not is_constant(value):
        raise LookupError("the compiled code makes this object, so it does not exist yet")
    name = f"normc's object {id(value)}"
    _OBJECTS[name] = value
    return value, name


def _has_pending_writes(context: Any, state: Watch) -> bool:
    """Whether the compiled code has assigned to what the function reads. Dynamo makes such
    assignments only after the graph has run, so a trace would miss them."""
    translator = private.translator_of(context)
    effects = translator.output.side_effects
    for variable in effects.id_to_variable.values():
        if variable.source and effects.is_modified(variable):
            written = effects.store_attr_mutations.get(variable) or [ITEMS]
            if not state.holds or state.names.intersection(written):
                return True
    return False


class _Guard:
    """Keeps no tensor, and no object but by the str for it."""

    def __init__(
        self, function: Jit, args: tuple[Any, ...], kwargs: Mapping[str, Any], trace: symbolic.Trace
    ) -> None:
        self._form, self._args, self._kwargs = function.form(args, kwargs), args, kwargs
        self._tree, self._given = flatten(self._form.arrange(args, kwargs))
        self._leaves = [... if type(leaf) is Static else leaf for leaf in trace.leaves]
        self._name, self._values, self._state = name_of(function), trace.values, trace.state
        self._outcome = _outcome(trace.traced)

    def holds(self) -> bool:
        if self._form.has_defaults and not self._has_same_defaults():
            return False
        given = [_OBJECTS.get(x, x) if type(x) is str else x for x in self._given]
        if self._state.holds and self._state.holds(given):
            return True
        pairs = zip(self._leaves, given, strict=True)
        leaves = [Static(type(value), value) if leaf is ... else leaf for leaf, value in pairs]
        try:
            trace = tracing.trace(
                self._form, self._tree, leaves, self._name, self._values, self._state
            )
        except Exception:  # compiling again reports it
            return False
        return _outcome(trace) == self._outcome

    def _has_same_defaults(self) -> bool:
        """They are arguments that Dynamo does not see, and one may be a list or a dict."""
        tree, given = flatten(self._form.arrange(self._args, self._kwargs))
        same = tree == self._tree and all(map(operator.is_, given, self._given))
        return same and self._form.is_current()


def _outcome(trace: tracing.Trace) -> str:
    return repr((tracing.structure(trace.program), own_floats(trace.program), trace.outline()))
