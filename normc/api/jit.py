"""`jit`: trace a function from its arguments, and make sizes symbolic once they change."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, overload

from normc.api import hooks, operands, tracing, watching
from normc.api.binding import bind_sizes
from normc.api.calls import Scan, Scanner, keep, limited_inputs, own_floats
from normc.api.function import Function
from normc.api.options import Options, Tune, check_options
from normc.api.tracing import (
    Array,
    Form,
    Leaf,
    Static,
    Trace,
    Tree,
    describe,
    flatten,
    is_object,
    name_of,
)  # fmt: skip
from normc.errors import BadType, BadValue, NeedsStaticSize, NoAttribute
from normc.ir.graph import Value
from normc.ir.program import Program
from normc.runtime import forking
from normc.runtime.arrays import HOST
from normc.runtime.launch import picker
from normc.schedules.schedule import Schedule

MAX_STATES = 8  # the traces that are kept for one signature, such as for training and for eval

# By a str that stands for the function in torch.compile's graphs.
FUNCTIONS: weakref.WeakValueDictionary[str, Jit] = weakref.WeakValueDictionary()
_serial = itertools.count()
_Call = tuple[str, tuple[str, ...], Tree]  # the target, and the leaves' names and containers


_is_dynamo_compiling: Any = None


def _has_torch() -> bool:
    global _is_dynamo_compiling
    if not _is_dynamo_compiling and (compiler := sys.modules.get("torch.compiler")):
        _is_dynamo_compiling = getattr(compiler, "is_dynamo_compiling", None)
    return bool(_is_dynamo_compiling)


# As `torch.compiler.assume_constant_result` would: sys.modules grows while Dynamo looks through it.
vars(_has_torch)["_dynamo_marked_constant"] = True


@overload
def jit(function: Callable[..., Any], /, **keywords: Any) -> Jit: ...
@overload
def jit(**keywords: Any) -> Callable[[Callable[..., Any]], Jit]: ...
def jit(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    target: str | None = None,
    schedule: Schedule | Sequence[Schedule] | None = None,
    sizes: Mapping[str, int] | None = None,
    tune: Tune = False,
    batch_invariant: bool = False,
) -> Any:
    """Compile `function` for the arguments that it is called with. Takes `compile`'s keywords.

    Arrays and floats, also inside tuples, lists and dicts, are traced. Any other argument must be
    hashable, and each value of it is traced anew. The function is also traced again when anything
    that it reads may have changed, such as a global or an attribute of `self`. By default the
    target is where the arrays live.
    """
    options = check_options(target, schedule, tune, batch_invariant)
    if sizes:
        raise BadValue(
            f"sizes: got {sizes!r}, expected none: a jit function takes its sizes from its "
            "arguments, and .compiled(*arguments) shows the variant for them"
        )
    return functools.partial(Jit, options=options) if function is None else Jit(function, options)


@dataclass(frozen=True)
class _History:
    """What the calls so far say about each dimension of the arrays, taken as one flat list."""

    first: tuple[int, ...]
    groups: tuple[int, ...]  # the first dimension that has always had the same size
    changed: frozenset[int] = frozenset()
    static: frozenset[int] = frozenset()  # the function needs these as numbers

    def after(self, sizes: Sequence[int]) -> _History:
        pairs = list(zip(self.groups, sizes, strict=True))
        changed = {i for i, size in enumerate(sizes) if size != self.first[i]}
        return replace(self, groups=tuple(map(pairs.index, pairs)), changed=self.changed | changed)

    def dims(self, sizes: Sequence[int], names: Sequence[str]) -> list[int | str]:
        free = self.changed - self.static
        return [names[self.groups[i]] if i in free and n > 1 else n for i, n in enumerate(sizes)]

    def narrowed(self, culprits: Sequence[int], sizes: Sequence[int]) -> _History:
        """Give culprits of equal size one symbol. If they have one already, make them static."""
        groups = list(self.groups)
        for i in culprits:
            groups[i] = next(self.groups[j] for j in culprits if sizes[j] == sizes[i])
        if tuple(groups) != self.groups:
            return replace(self, groups=tuple(groups))
        return replace(self, static=self.static.union(culprits))


@dataclass(frozen=True, slots=True, eq=False)
class _Traced:
    trace: Trace
    function: Function  # of the program's inputs and then `floats`
    floats: tuple[float, ...]
    inputs_of: Any  # picks the program's inputs from the leaves
    holds: Any  # takes the leaves, and says if the trace is still right; None if nothing can say

    def arguments(self, leaves: Sequence[Any]) -> list[Any]:
        return tracing.arguments(self.trace.program, self.inputs_of(leaves))


def _needs_arguments(function: object) -> NoReturn:
    raise NoAttribute(
        "a jit function's kernels depend on its arguments: ask its .compiled(*arguments), "
        "as in fn.compiled(x, weight).explain()"
    )


class _Method(watching.Method):
    """A jit function that is bound to an instance."""

    explain = source = kernels = property(_needs_arguments)

    def __init__(self, function: Jit, instance: object) -> None:
        self.parts = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, instance = self.parts
        return function(instance, *args, **kwargs)

    def compiled(self, /, *args: Any, **kwargs: Any) -> Function:
        function, instance = self.parts
        return function.compiled(instance, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        function, instance = self.parts
        return inspect.signature(functools.partial(function, instance))


class Jit(watching.Wrapper):
    """A function that is traced and compiled when it is called."""

    explain = source = kernels = property(_needs_arguments)

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise BadType(
                f"jit: got {function!r}, expected a Python function; options go by keyword"
            ) from None
        functools.update_wrapper(self, function, updated=())
        self.function, self.options = function, options
        self.handle = f"{name_of(function)}#{next(_serial)}"
        FUNCTIONS[self.handle] = self
        self.takes_out = not any(p.name == "out" or p.kind is p.VAR_KEYWORD for p in parameters)
        self._lock = forking.lock()
        self._static: set[type] = {int}  # the types of constants that have been seen
        self._objects: set[type] = set()  # the types of other arguments that are not traced
        self._scan = Scanner(self._static).scan
        self._forms: dict[Any, Form] = {}
        self._histories: dict[Any, _History] = {}  # by all of a signature but its sizes
        self._dims: dict[Any, list[int | str]] = {}  # what each signature was last traced with
        self._functions: dict[Any, Function] = {}  # by target and the structure of a program
        self._traces: dict[Any, tuple[_Traced, ...]] = {}  # by signature, with or without symbols
        self._scanned: dict[Any, tuple[_Traced, ...]] = {}  # by form, containers and scan
        self.dynamo_guards: list[object] = []  # torch.compile's, which live as long as the function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _has_torch() and _is_dynamo_compiling():
            return hooks.dynamo()(self.handle, *args, **kwargs)
        out = kwargs.pop("out", None) if kwargs and self.takes_out else None
        form = self._forms.get((len(args), *kwargs) if kwargs else len(args))
        if not form or (form.has_defaults and not form.is_current()):
            form = self.form(args, kwargs)
        values = args if form.is_direct else form.arrange(args, kwargs)

        tree, leaves = None, values
        scanner = self._scan_with_objects if self._objects else self._scan
        if not (scan := scanner(leaves)):
            tree, found = flatten(values)
            scan = scanner(leaves := tuple(found))

        # A scan of the arguments just as they came already tells the form.
        key = scan and (scan[0] if leaves is args else (form, tree, scan[0]))
        for traced in self._scanned.get(key, ()):
            if traced.holds(leaves):
                break
        else:
            if any(isinstance(leaf, Value) for leaf in leaves):
                return self._inline(args, kwargs, leaves, out)
            if not scan and operands.are_symbolic(leaves):
                return hooks.symbolic()(self, args, kwargs, out)[0]
            traced = self._specialize(form, values)
            if traced.trace.merged:
                traced.trace.check_views(traced.inputs_of(leaves), _layout)
            if scan:
                _remember(self._scanned, key, traced)

        function, (_, rebuild, places, _) = traced.function, traced.trace
        if scan and out is None:
            arguments = traced.inputs_of(leaves) + traced.floats
            outputs = (function.record if scan[2] else function.run)(arguments, scan)
        else:
            arguments = [*traced.arguments(leaves), *traced.floats]
            out = out if out is None else traced.trace.destinations(flatten(out)[1], arguments)
            outputs = function.call(arguments, out)
        return rebuild(outputs if places is None else traced.trace.arrays(outputs, arguments))

    def _inline(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], leaves: Sequence[Any], out: Any
    ) -> Any:
        """A call on traced values adds to their graph."""
        if out is not None:
            raise BadValue("out: got it in a call on traced values, which have no memory")
        if self.options.schedule != Schedule():
            raise BadValue(
                f"schedule: got one for {name_of(self)}, which is called on traced values and so "
                "has no kernels of its own; give it to the function that calls this one"
            )
        graph = next(leaf._graph for leaf in leaves if isinstance(leaf, Value))
        graph._batch_invariant |= self.options.batch_invariant
        return self.function(*args, **kwargs)

    def compiled(self, /, *args: Any, **kwargs: Any) -> Function:
        """The function that these arguments would run now. It takes their arrays and floats."""
        form = self.form(args, kwargs)
        values = form.arrange(args, kwargs)
        traced = self._specialize(form, values)
        return traced.function.showing(traced.trace.program, traced.arguments(flatten(values)[1]))

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __repr__(self) -> str:
        return f"<normc.jit function {name_of(self.function)}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator it has taken the function's name, so the function cannot go by that name.
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jit, (self.function, self.options))

    def __deepcopy__(self, memo: dict[int, Any]) -> Jit:
        function = copy.deepcopy(self.function, memo)  # a bound method follows its object's copy
        return self if function is self.function else Jit(function, self.options)

    def form(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Form:
        key = (len(args), *kwargs) if kwargs else len(args)
        if (form := self._forms.get(key)) and form.is_current():
            return form
        return keep(self._forms, key, Form(self.function, len(args), list(kwargs)))

    def _scan_with_objects(self, leaves: Sequence[Any]) -> Scan | None:
        """An object counts as its address, which keeps it free to go. That only says which traces
        to try: each one's watch decides if it is right for the object that is there."""
        objects = self._objects
        return self._scan([id(leaf) if type(leaf) in objects else leaf for leaf in leaves])

    def _specialize(self, form: Form, values: Sequence[Any]) -> _Traced:
        tree, given = flatten(values)
        names = form.names(tree)
        pairs = list(map(describe, given, names))
        leaves = tuple(leaf for leaf, _ in pairs)
        on_gpu = any(device not in (None, HOST) for _, device in pairs)
        # Calls that differ only in what they pass by name share their traces.
        call = (self.options.target or ("cuda" if on_gpu else "cpu"), tuple(names), tree)
        key = _signature(call, leaves)
        if traced := self._find(key, given):
            return traced
        for leaf in leaves:
            if isinstance(leaf, Static):
                (self._objects if is_object(leaf) else self._static).add(leaf.cls)
        with self._lock:
            traced = self._generalize(form, call, leaves, given)
            _remember(self._traces, key, traced)
            return traced

    def _find(self, key: object, given: Sequence[Any]) -> _Traced | None:
        for traced in self._traces.get(key, ()):
            if traced.holds(given):
                return traced
        return None

    def _generalize(
        self, form: Form, call: _Call, leaves: Sequence[Leaf], given: Sequence[Any]
    ) -> _Traced:
        """Find or make a trace in which as many sizes that have changed as can be are symbols."""
        names = call[1]
        arrays = [(n, leaf) for n, leaf in zip(names, leaves, strict=True) if type(leaf) is Array]
        shapes = [tuple(map(int, leaf.shape)) for _, leaf in arrays]
        sizes = [size for shape in shapes for size in shape]
        symbols = [f"{name}_dim{axis}" for name, leaf in arrays for axis in range(len(leaf.shape))]
        family = _signature(call, _reshaped(leaves, [0] * len(sizes)))
        history = self._histories.get(family) or _History(tuple(sizes), (0,) * len(sizes))
        history = history.after(sizes)
        # Sizes that have been seen keep their kernels, whatever has become a symbol since.
        dims = self._dims.get(exact := _signature(call, leaves)) or history.dims(sizes, symbols)
        while True:
            general = _reshaped(leaves, dims)
            free = [i for i, dim in enumerate(dims) if isinstance(dim, str)]
            values = {str(dims[i]): sizes[i] for i in free}
            try:
                traced = self._find(_signature(call, general), given)
                traced = traced or self._trace(form, call, general, given, values)
            except Exception as error:
                # Code that cannot take a symbol may fail in any way. If the fault lies elsewhere,
                # the trace with numbers alone reports it, and the history stays as it was.
                if not free:
                    raise
                named = error.symbols if isinstance(error, NeedsStaticSize) else ()
                history = history.narrowed([i for i in free if dims[i] in named] or free, sizes)
                dims = history.dims(sizes, symbols)
                continue
            if not free or _accepts(traced.trace.program, shapes):
                break
            dims = [*sizes]  # with numbers the function meets the error itself, and may handle it
        keep(self._dims, exact, dims)
        keep(self._histories, family, history)
        return traced

    def _trace(
        self,
        form: Form,
        call: _Call,
        leaves: Sequence[Leaf],
        given: Sequence[Any],
        values: Mapping[str, int],
    ) -> _Traced:
        """Run the body. A program that has been seen, whatever its floats, keeps its kernels."""
        target, _, tree = call
        state = form.watch(tree, given, leaves)
        trace = tracing.trace(form, tree, leaves, name_of(self.function), values, state)
        program = trace.program
        key = (target, tracing.structure(program))
        if not (function := self._functions.get(key)):
            options = replace(self.options, target=target)
            # A constant eps or p has been checked in the trace, and calls need not check it again.
            general = tracing.with_floats_as_inputs(program)
            function = Function(general, options, limits=limited_inputs(program))
            keep(self._functions, key, function)
        # A body that has changed what it reads must run in each call.
        holds = state.holds if state.holds and state.holds(given) else None
        inputs_of = picker([i for i, leaf in enumerate(leaves) if type(leaf) is not Static])
        traced = _Traced(trace, function, own_floats(program), inputs_of, holds)
        _remember(self._traces, _signature(call, leaves), traced)
        return traced


def _layout(array: object) -> Sequence[Sequence[int]]:
    return operands.read(array, "an argument").view[:2]


def _remember(table: dict[Any, tuple[_Traced, ...]], key: object, traced: _Traced) -> None:
    if traced.holds:
        others = [known for known in table.get(key, ()) if known is not traced]
        keep(table, key, (traced, *others)[:MAX_STATES])


def _signature(call: _Call, leaves: Sequence[Leaf]) -> object:
    """Objects are left out, so that none is kept alive. A trace's watch tells them apart."""
    return call, tuple([... if is_object(leaf) else leaf for leaf in leaves])


def _accepts(program: Program, shapes: Sequence[tuple[int, ...]]) -> bool:
    try:
        bind_sizes(program, shapes)
    except BadValue:
        return False
    return True


def _reshaped(leaves: Sequence[Leaf], dims: Sequence[int | str]) -> tuple[Leaf, ...]:
    rest = iter(dims)
    return tuple(
        leaf._replace(shape=tuple(next(rest) for _ in leaf.shape)) if type(leaf) is Array else leaf
        for leaf in leaves
    )
