"""Trace a Python function into a program, given its arguments as a flat list of leaves."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

from normc.api.constants import is_constant, is_constant_type
from normc.api.operands import kind_of
from normc.api.watching import Watch, watch
from normc.compiler.plan_cache import fingerprint
from normc.errors import BadType, BadValue
from normc.ir import shapes
from normc.ir.graph import Graph, Value, finish
from normc.ir.program import Node, Program, substituted
from normc.ir.symbolic import Symbolic, standing_for
from normc.runtime.interop import JAX, needs_xla

Tree = Any  # None for a leaf, or (a container's type, its keys, its items' trees)
Rebuild = Callable[[Sequence[Any]], Any]


def flatten(value: Any) -> tuple[Tree, list[Any]]:
    """The structure of nested tuples, lists and dicts, and what they hold."""
    leaves: list[Any] = []
    return _walk(value, leaves), leaves


def _walk(value: Any, leaves: list[Any]) -> Tree:
    if isinstance(value, dict):
        return dict, tuple(value), tuple([_walk(item, leaves) for item in value.values()])
    if isinstance(value, (tuple, list)):
        named = hasattr(value, "_fields")
        cls = type(value) if named else list if isinstance(value, list) else tuple
        return cls, range(len(value)), tuple([_walk(item, leaves) for item in value])
    leaves.append(value)
    return None


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    cls, keys, trees = tree
    items = [unflatten(item, leaves) for item in trees]
    if cls is dict:
        return dict(zip(keys, items, strict=True))
    return cls(*items) if hasattr(cls, "_fields") else cls(items)


def _paths(name: str, tree: Tree) -> Iterator[str]:
    if tree is None:
        yield name
    else:
        for key, item in zip(*tree[1:], strict=True):
            yield from _paths(f"{name}_{key}", item)


def _is_plain(tree: Tree) -> bool:
    """Whether the containers' classes and keys are constants."""
    if tree is None:
        return True
    cls, keys, trees = tree
    return is_constant(cls) and is_constant(keys) and all(map(_is_plain, trees))


class Form:
    """One way to call a function: so many arguments by position, and these by name.

    It puts them, with the defaults, in the order of the parameters.
    """

    def __init__(self, function: Callable[..., Any], count: int, keywords: Sequence[str]) -> None:
        signature = inspect.signature(function)
        try:
            bound = signature.bind(*range(count), **{k: i for i, k in enumerate(keywords, count)})
        except TypeError as error:
            raise BadType(f"{name_of(function)}{signature}: {error}") from None
        self._function = function
        self._names: list[str] = []
        self._defaults: tuple[Any, ...] = ()
        self._order: list[int] = []
        self._positional = 0
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                places = {f"{name}_{i}": p for i, p in enumerate(bound.arguments.get(name, ()))}
            elif parameter.kind is parameter.VAR_KEYWORD:
                places = bound.arguments.get(name, {})
            elif name in bound.arguments:
                places = {name: bound.arguments[name]}
            else:
                places = {name: count + len(keywords) + len(self._defaults)}
                self._defaults += (parameter.default,)
            self._names += places
            self._order += places.values()
            if parameter.kind < parameter.KEYWORD_ONLY:
                self._positional = len(self._names)
        self._in_order = self._order == sorted(self._order)
        self.is_direct = self._in_order and not keywords and not self._defaults
        source = inspect.unwrap(function)
        self.has_defaults = bool(self._defaults) and hasattr(source, "__defaults__")
        if self.has_defaults:
            self._source = source
            self._by_position = source.__defaults__
            self._by_name = list((source.__kwdefaults__ or {}).items())

    def is_current(self) -> bool:
        """Whether the function's defaults are still the ones that this fills in."""
        if not self.has_defaults:
            return True
        source = self._source
        for name, default in self._by_name:
            if (source.__kwdefaults__ or {}).get(name, self) is not default:
                return False
        return source.__defaults__ is self._by_position

    def arrange(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        values = (*args, *kwargs.values(), *self._defaults) if kwargs else args + self._defaults
        return values if self._in_order else tuple([values[i] for i in self._order])

    def names(self, tree: Tree) -> list[str]:
        """A name of its own for each leaf of the arranged arguments."""
        names: dict[str, None] = {}
        for name, item in zip(self._names, tree[2], strict=True):
            for path in _paths(name, item):
                while path in names or (item and path in self._names):
                    path += "_"
                names[path] = None
        return list(names)

    def watch(self, tree: Tree, values: Sequence[Any], leaves: Sequence[Leaf]) -> Watch:
        """Watch the function, and those of the flat `values` that are objects."""
        pairs = zip(self._names, tree[2], strict=True)
        whole = {name for name, item in pairs if item is None}
        objects: dict[str | int, int] = {
            name if name in whole else ~i: i
            for i, (name, leaf) in enumerate(zip(self.names(tree), leaves, strict=True))
            if is_object(leaf)
        }
        found = watch(self._function, values, objects)
        return found if _is_plain(tree) else found._replace(holds=None)

    def call(self, values: Sequence[Any]) -> Any:
        split = self._positional
        named = dict(zip(self._names[split:], values[split:], strict=True))
        return self._function(*values[:split], **named)


def name_of(function: object) -> str:
    return getattr(function, "__name__", "").strip("<>") or "graph"


class Array(NamedTuple):
    shape: tuple[int | str, ...]
    dtype: str
    immutable: bool = False  # as JAX's are, so that `+=` makes a new one


class Static(NamedTuple):
    cls: type  # 1, 1.0 and True are equal, but trace differently
    value: Any


Leaf = Array | Static | None  # None stands for any float


def is_object(leaf: Leaf) -> bool:
    """Whether the argument may hold state, so that its identity says nothing about its trace."""
    return type(leaf) is Static and not is_constant_type(leaf.cls)


def describe(value: Any, name: str) -> tuple[Leaf, int | None]:
    """What a trace may know of an argument, and its device if it has one."""
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return None, None
    if needs_xla(value) and value.weak_type and not value.shape and value.dtype.kind == "f":
        return None, None  # a Python float that has passed through jax.jit
    if kind := kind_of(value):
        shape, dtype, device = kind.describe(value, name)
        if shape or hasattr(value, "__len__") or not hasattr(value, "item"):
            return Array(shape, dtype, kind is JAX), device
        value = value.item()  # one of NumPy's scalars
        return describe(value, name)
    try:
        hash(value)
    except TypeError:
        raise BadType(
            f"{name}: got {type(value).__name__}, expected an array, a float, a hashable value, "
            "or a tuple, list or dict of them"
        ) from None
    return Static(type(value), value), None


class Trace(NamedTuple):
    program: Program
    rebuild: Rebuild  # gives the arrays that the function returned the structure that it gave them
    # Where those are in (*outputs, *inputs), unless they are the outputs. An argument that has
    # been written is returned as it is.
    places: tuple[int, ...] | None
    # Each (input, axis) that a reshape joins to the axis before, and that a write passes through.
    merged: tuple[tuple[int, int], ...]

    def check_views(
        self, arguments: Sequence[Any], layout_of: Callable[[Any], Sequence[Sequence[int]]]
    ) -> None:
        """Refuse an argument of which such a reshape would be a copy in torch and in NumPy."""
        for i, axis in self.merged:
            shape, strides = layout_of(arguments[i])
            if not shapes.can_merge(shape, strides, axis):
                raise BadValue(
                    f"{self.program.inputs[i].name}: got an array whose axes {axis - 1} and {axis} "
                    "are not contiguous, so the reshape that merges them is a copy, which shares "
                    "no write with it; use `view` to share writes all the same, or add `clone`"
                )

    def destinations(self, out: Sequence[Any], arguments: Sequence[Any]) -> Sequence[Any]:
        """The arrays for the outputs, from `out`, which has one for each returned array."""
        if self.places is None:
            return out
        count = len(self.program.outputs)
        if len(out) != len(self.places):
            expected = f"{len(self.places)}: one for each array that the function returns"
            raise BadValue(f"out: got {len(out)} arrays, expected {expected}")
        for i, (array, place) in enumerate(zip(out, self.places, strict=True)):
            if place >= count and array is not None and array is not arguments[place - count]:
                name = self.program.inputs[place - count].name
                raise BadValue(
                    f"out[{i}]: got another array, expected None or {name}, since the function "
                    f"writes {name} in place and returns it; for a new array write `{name} = "
                    f"{name} + y`, not `{name} += y`"
                )
        return [array for array, place in zip(out, self.places, strict=True) if place < count]

    def arrays(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> Sequence[Any]:
        if self.places is None:
            return outputs
        values = (*outputs, *arguments)
        return tuple([values[i] for i in self.places])

    def outline(self) -> str:
        """What the function returned, apart from its arrays."""
        blanks = self.arrays([...] * len(self.program.outputs), range(len(self.program.inputs)))
        return repr(self.rebuild(blanks))


def trace(
    form: Form,
    tree: Tree,
    leaves: Sequence[Leaf],
    name: str,
    values: Mapping[str, int],
    state: Watch,
) -> Trace:
    """Run the function on traced values.

    `values` are those of the symbols in `leaves`. `NeedsStaticSize` names any that must be numbers.
    """
    graph = Graph()
    graph._name = name

    def declare(leaf: Leaf, name: str) -> Any:
        if isinstance(leaf, Array):
            value = graph.input(name, leaf.shape, leaf.dtype)
            value._alias.memory.immutable = leaf.immutable
            return value
        return graph.scalar(name) if leaf is None else leaf.value

    with standing_for(values, hidden=state.calls_type):
        declared = unflatten(tree, map(declare, leaves, form.names(tree)))
        shape, results = flatten(form.call(declared))
        results = [int(r) if isinstance(r, Symbolic) else r for r in results]  # type: ignore[call-overload]
    traced = [isinstance(result, Value) for result in results]
    for result in results:
        if not isinstance(result, Value | int | float | str | None):
            got = type(result).__name__
            raise BadType(f"{name}: it returned a {got}, expected traced values or constants")
    if not any(traced) and not graph._updates:
        raise BadValue(f"{name}: it returned no traced value, expected at least one")
    places = _declare_outputs(graph, [result for result in results if isinstance(result, Value)])
    constants = [None if output else result for result, output in zip(results, traced, strict=True)]

    def rebuild(outputs: Sequence[Any]) -> Any:
        rest = iter(outputs)
        pairs = zip(constants, traced, strict=True)
        return unflatten(shape, (next(rest) if output else value for value, output in pairs))

    program = finish(graph)
    merged = tuple(sorted((program.inputs.index(node), axis) for node, axis in graph._merged))
    # The two common results cost a warm call no Python frame.
    if all(traced) and shape is None:
        return Trace(program, itemgetter(0), places, merged)
    if all(traced) and shape[0] is tuple and not any(shape[2]):
        return Trace(program, tuple, places, merged)
    return Trace(program, rebuild, places, merged)


def _declare_outputs(graph: Graph, results: Sequence[Value]) -> tuple[int, ...] | None:
    """Returns `Trace.places`."""
    states = [graph._state(result) if result._graph is graph else None for result in results]
    written = [state if state in graph._updates else None for state in states]
    graph.output(*(result for result, state in zip(results, written, strict=True) if not state))
    inputs, outputs = [*graph._inputs.values()], iter(range(count := len(graph._outputs)))
    places = (count + inputs.index(state) if state else next(outputs) for state in written)
    return tuple(places) if any(written) else None


def arguments(program: Program, values: Sequence[Any]) -> list[Any]:
    """The values for the program's inputs, with any real number as a float."""
    pairs = zip(program.inputs, values, strict=True)
    return [x if node.op == "input" or needs_xla(x) else float(x) for node, x in pairs]


def structure(program: Program) -> object:
    """All that a program holds but the values of its floats."""
    return (
        fingerprint(program),
        tuple((out.order, out.rows) for out in program.outputs),
        program.checks,
    )


def with_floats_as_inputs(program: Program) -> Program:
    """The program that takes its `own_floats` after its inputs. Each float keeps its slot."""
    new: dict[Node, Node] = {}
    inputs = {node.name: node for node in program.inputs}
    for node in program.nodes:
        if node.op == "float":
            name = node.name or "number"
            while name in inputs:
                name = f"{name}_{len(inputs)}"
            new[node] = inputs[name] = replace(node, op="scalar", attr=None, name=name)
    return replace(substituted(program, new), inputs=tuple(inputs.values()))
