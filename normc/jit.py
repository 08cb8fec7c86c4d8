"""`jit`: trace a function from its arguments, and make sizes symbolic once they change."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, overload

from normc import tracing
from normc.calls import Scanner, Warm, keep
from normc.errors import BadType, BadValue, NeedsStaticSize
from normc.function import Function
from normc.ir.graph import Value
from normc.ir.program import Program
from normc.runtime import forking
from normc.runtime.arrays import HOST
from normc.schedules.schedule import Schedule
from normc.tracing import Array, Form, Leaf, Rebuild, Static, Tree, describe, flatten, name_of
from normc.variants import Options, check_options

# By a str that stands for the function in torch.compile's graphs.
FUNCTIONS: weakref.WeakValueDictionary[str, Jit] = weakref.WeakValueDictionary()
_serial = itertools.count()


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
    tune: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """Compile `function` for the arguments that it is called with. Takes `compile`'s keywords.

    Arrays and floats, also inside tuples, lists and dicts, are traced. Any other argument must be
    hashable, and each value of it is traced anew. What the function reads from elsewhere, such as
    globals or the attributes of `self`, is fixed when it is traced. By default the target is where
    the arrays live.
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


class _Traced(NamedTuple):
    function: Function
    rebuild: Rebuild
    dynamic: tuple[int, ...]  # the leaves that are the function's arguments

    def arguments(self, leaves: Sequence[Any]) -> list[Any]:
        return _arguments(self.function._program, [leaves[i] for i in self.dynamic])


class Jit:
    """A function that is traced and compiled when it is called."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise BadType(
                f"jit: got {function!r}, expected a Python function; options go by keyword"
            ) from None
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._handle = f"{name_of(function)}#{next(_serial)}"
        FUNCTIONS[self._handle] = self
        self._takes_out = not any(p.name == "out" or p.kind is p.VAR_KEYWORD for p in parameters)
        self._lock = forking.lock()
        self._static: set[type] = set()  # the types that have been seen to specialize
        self._scan = Scanner(self._static).scan
        self._forms: dict[Any, Form] = {}
        self._histories: dict[Any, _History] = {}  # by all of a signature but its sizes
        self._traces: dict[Any, _Traced] = {}  # by signature, with or without symbols
        self._warm: dict[Any, tuple[_Traced, Warm | None]] = {}  # by the scan of torch tensors

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _has_torch() and _is_dynamo_compiling():
            from normc.torch.traced import dispatch

            return dispatch(self._handle, *args, **kwargs)
        out = kwargs.pop("out", None) if kwargs and self._takes_out else None
        form = self._forms.get((len(args), *kwargs)) or self._form(args, kwargs)
        values = form.arrange(args, kwargs)
        leaves: Any = values
        tree = None
        if not (scan := self._scan(leaves)):
            tree, leaves = flatten(values)
            scan = self._scan(leaves)
        if scan and (known := self._warm.get((form, tree, scan[0]))):
            traced, warm = known
            if scan[3] and out is None:
                return traced.rebuild(traced.function._record([leaves[i] for i in traced.dynamic]))
            if warm and out is None:
                # Only running statistics make a warm call look at the arguments themselves.
                arguments = [leaves[i] for i in traced.dynamic] if traced.function._updated else ()
                if (results := warm(arguments, scan[1], scan[2])) is not None:
                    return traced.rebuild(results)
        elif any(isinstance(leaf, Value) for leaf in leaves):
            if out is not None:
                raise BadValue("out: got it in a call on traced values, which have no memory")
            return self._function(*args, **kwargs)
        else:
            traced, warm = self._specialize(form, values), None
        arguments = traced.arguments(leaves)
        results = traced.function._call(arguments, out if out is None else flatten(out)[1])
        if scan and not warm:
            if out is None and (own := traced.function._scan(arguments)):
                warm = traced.function._warm.get(own[0])
            keep(self._warm, (form, tree, scan[0]), (traced, warm))
        return traced.rebuild(results)

    def compiled(self, /, *args: Any, **kwargs: Any) -> Function:
        """The function that these arguments would run. It takes their arrays and floats."""
        form = self._form(args, kwargs)
        values = form.arrange(args, kwargs)
        traced = self._specialize(form, values)
        return traced.function._showing(traced.arguments(flatten(values)[1]))

    def __get__(self, instance: object, owner: object = None) -> Any:
        if instance is None:
            return self
        method: Any = functools.partial(self, instance)
        method.compiled = functools.partial(self.compiled, instance)
        return method

    def __repr__(self) -> str:
        return f"<normc.jit function {name_of(self._function)}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator it has taken the function's name, so the function cannot go by that name.
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jit, (self._function, self._options))

    def __deepcopy__(self, memo: object) -> Jit:
        return self

    def _form(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Form:
        key = (len(args), *kwargs)
        return self._forms.get(key) or keep(
            self._forms, key, Form(self._function, len(args), list(kwargs))
        )

    def _program(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        shape_of: Callable[[Any], Sequence[int | str]] = lambda array: array.shape,
    ) -> tuple[Program, list[Any], Rebuild]:
        """Trace from shapes and dtypes alone: the program, its arguments, and its results' builder.

        `shape_of` may name symbols, and then `NeedsStaticSize` may be raised. Nothing is kept.
        """
        form = self._form(args, kwargs)
        tree, leaves = flatten(form.arrange(args, kwargs))
        described = [
            leaf._replace(shape=tuple(shape_of(value))) if isinstance(leaf, Array) else leaf
            for value, (leaf, _) in zip(
                leaves, map(describe, leaves, form.names(tree)), strict=True
            )
        ]
        program, rebuild = tracing.trace(form, tree, described, name_of(self._function))
        return program, _arguments(program, [leaves[i] for i in _dynamic(described)]), rebuild

    def _specialize(self, form: Form, values: Sequence[Any]) -> _Traced:
        tree, leaves = flatten(values)
        names = form.names(tree)
        pairs = list(map(describe, leaves, names))
        described = tuple(leaf for leaf, _ in pairs)
        on_gpu = any(device not in (None, HOST) for _, device in pairs)
        # Calls that differ only in what they pass by name share their traces.
        call = (self._options.target or ("cuda" if on_gpu else "cpu"), tuple(names), tree)
        if traced := self._traces.get((call, described)):
            return traced
        self._static.update(leaf.cls for leaf in described if isinstance(leaf, Static))
        with self._lock:
            return keep(self._traces, (call, described), self._generalize(form, call, described))

    def _generalize(
        self, form: Form, call: tuple[str, tuple[str, ...], Tree], leaves: Sequence[Leaf]
    ) -> _Traced:
        """Find or make a trace in which as many sizes that have changed as can be are symbols."""
        target, names, tree = call
        arrays = [(n, leaf) for n, leaf in zip(names, leaves, strict=True) if type(leaf) is Array]
        sizes = [int(size) for _, leaf in arrays for size in leaf.shape]
        symbols = [f"{name}_dim{axis}" for name, leaf in arrays for axis in range(len(leaf.shape))]
        family = (call, _reshaped(leaves, [0] * len(sizes)))
        history = self._histories.get(family) or _History(tuple(sizes), (0,) * len(sizes))
        history = history.after(sizes)
        while True:
            dims = history.dims(sizes, symbols)
            general = _reshaped(leaves, dims)
            if traced := self._traces.get((call, general)):
                break
            try:
                program, rebuild = tracing.trace(form, tree, general, name_of(self._function))
            except Exception as error:
                # Code that cannot take a symbol may fail in any way. If the fault lies elsewhere,
                # the trace with numbers alone reports it, and the history stays as it was.
                free = [i for i, dim in enumerate(dims) if isinstance(dim, str)]
                if not free:
                    raise
                named = error.symbols if isinstance(error, NeedsStaticSize) else ()
                history = history.narrowed([i for i in free if dims[i] in named] or free, sizes)
            else:
                function = Function(program, replace(self._options, target=target))
                traced = _Traced(function, rebuild, _dynamic(leaves))
                keep(self._traces, (call, general), traced)
                break
        keep(self._histories, family, history)
        return traced


def _dynamic(leaves: Sequence[Leaf]) -> tuple[int, ...]:
    return tuple(i for i, leaf in enumerate(leaves) if not isinstance(leaf, Static))


def _arguments(program: Program, values: Sequence[Any]) -> list[Any]:
    pairs = zip(program.inputs, values, strict=True)
    return [float(value) if node.op == "scalar" else value for node, value in pairs]


def _reshaped(leaves: Sequence[Leaf], dims: Sequence[int | str]) -> tuple[Leaf, ...]:
    rest = iter(dims)
    return tuple(
        leaf._replace(shape=tuple(next(rest) for _ in leaf.shape)) if type(leaf) is Array else leaf
        for leaf in leaves
    )
