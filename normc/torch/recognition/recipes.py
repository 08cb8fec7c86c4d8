"""Turn a recorded graph into a recipe, which has no sizes of its own, and that into a jit function.

The ops mean what they do in the backend, whose patterns and rules these are.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import fx

from normc.api.jit import jit
from normc.errors import BadValue
from normc.ir.dtypes import ARITHMETIC, DType
from normc.ir.graph import Value
from normc.torch import private
from normc.torch.dynamo import canonical, nodes, rules, views
from normc.torch.dynamo.nodes import example, is_call, is_cast, op_of, operand
from normc.torch.dynamo.signatures import bind
from normc.torch.recognition.standins import refuse

_FLOATS = {f"torch.{dtype.name}": dtype for dtype in ARITHMETIC}
# Norms with running statistics write to them, and a recipe writes to nothing.
_NORMS = {name: rules.NORMS[name] for name in rules.NORMS.keys() - {"batch_norm", "instance_norm"}}
# For a norm that is spelled in a way that no pattern knows.
_STATISTICS: dict[str, Callable[..., Value]] = {
    "mean": lambda input, dim, keepdim: input.mean(_axes(dim), keepdim=keepdim),
    "var": lambda input, dim, unbiased, keepdim: input.var(
        _axes(dim), unbiased=unbiased, keepdim=keepdim
    ),
}
_RULES: dict[str, Callable[..., Value]] = {
    **_NORMS,
    **_STATISTICS,
    **rules.ELEMENTWISE,
    **{name: rules.RULES[name] for name in views.PERMUTATIONS},
}
# What a `forward` may call. The patterns and `canonicalize` remove the last four, if they can.
OPS = frozenset((*_RULES, *views.RESHAPES, *nodes.CASTS, "sum", "norm", "vector_norm", "dropout"))


class _Result(NamedTuple):
    """An earlier value: the inputs are numbered first, and then the steps."""

    number: int


class _Step(NamedTuple):
    rule: Callable[..., Value]
    arguments: tuple[tuple[str, Any], ...]
    dtype: DType


class Recipe(NamedTuple):
    inputs: tuple[int, ...]  # the placeholders that it reads
    steps: tuple[_Step, ...]
    order: tuple[int, ...]  # of the result's axes in memory, as in eager
    kind: str
    ops: tuple[str, ...]
    alone: bool  # whether the norm is its only op


def depends_on_sizes(node: fx.Node) -> bool:
    """Whether its step, or the pattern that takes it, may be wrong for other sizes."""
    reshapes = op_of(node) in (*views.RESHAPES, "getitem") and op_of(node) != "contiguous"
    return reshapes or op_of(node) == "sum" or nodes.is_in_place(node)


def is_never_saved(node: fx.Node) -> bool:
    """Whether torch's ops keep nothing of this tensor for backward."""
    return all(
        is_never_saved(user)
        if nodes.storages(user) & nodes.storages(node)
        else is_cast(user) or op_of(user) in ("add", "sub", "mean", "sum", *views.RESHAPES)
        for user in node.users
    )


def recipe_of(graph: fx.Graph) -> Recipe:
    """Raises `Refused` unless the graph is one norm, with only elementwise ops and views."""
    canonical.canonicalize(graph)
    for node in graph.nodes:
        if nodes.is_in_place(node) and "normc_pure" not in node.meta:
            refuse("it writes to a tensor in place")
    result = operand(next(iter(reversed(graph.nodes))))
    needed = {result}
    for node in reversed(graph.nodes):
        if node in needed and node.op != "placeholder":
            needed.update(views.operands(node))
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    inputs = [node for node in placeholders if node in needed]
    calls = [node for node in graph.nodes if node in needed and node.op != "placeholder"]
    for node in (*inputs, *calls):
        value = example(node)
        if str(value.dtype) not in _FLOATS:
            refuse(f"it has a tensor of dtype {value.dtype}")
        if value.device != example(result).device or value.device.type not in ("cpu", "cuda"):
            refuse(f"it has a tensor on {value.device}")
    results = {node: _Result(i) for i, node in enumerate((*inputs, *calls))}
    steps = tuple(_step(node, results) for node in calls)
    places = tuple(map(placeholders.index, inputs))
    strides = example(result).stride()
    order = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
    ops = tuple(op_of(node) for node in calls if not is_cast(node) and not views.is_view(node))
    kind, alone = _kind(calls, result), sum(not views.is_view(node) for node in calls) == 1
    return Recipe(places, steps, order, kind, ops, alone)


def _kind(calls: list[fx.Node], result: fx.Node) -> str:
    """What the report calls the one norm among `calls`."""
    reductions = [node for node in calls if op_of(node) in (*_NORMS, *_STATISTICS)]
    if len(reductions) > 1:
        refuse("it takes statistics more than once")
    rooted = any(op_of(node) in (*_NORMS, "sqrt", "rsqrt") for node in calls)
    if (
        not reductions
        or not rooted
        or nodes.elements(result) < nodes.elements(operand(*reductions))
    ):
        refuse("it does not divide its input by that input's spread")
    return op_of(*reductions) if op_of(*reductions) in _NORMS else "hand_written_norm"


def _step(node: fx.Node, results: dict[fx.Node, _Result]) -> _Step:
    name, dtype = op_of(node), _FLOATS[str(example(node).dtype)]
    given: dict[str, Any] | None = {"input": operand(node)}
    if is_cast(node):
        return _Step(_cast, (("input", results[operand(node)]), ("dtype", dtype)), dtype)
    if name == "contiguous":
        rule = _RULES["clone"]
    elif (name in views.RESHAPES and not views.is_bitcast(node)) or (
        is_call(node, "getitem") and views.is_whole(node)
    ):
        rule, given = _reshaping(node, results)
    elif name in _RULES:
        rule = _RULES[name]
        given = bind(node, *inspect.signature(rule).parameters)
    else:
        refuse(f"normc has no rule for its {nodes.name_of_op(node)}")
    if given is None:
        refuse(f"its {name} has an argument that normc does not take")
    return _Step(rule, tuple((key, _frozen(x, results)) for key, x in given.items()), dtype)


def _frozen(value: Any, results: dict[fx.Node, _Result]) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_frozen(item, results) for item in value)
    return results[value] if isinstance(value, fx.Node) else value


def _axes(dim: Any) -> Any:
    """Given no axes, torch reduces them all."""
    return None if dim == () else dim


def _reshaping(node: fx.Node, earlier: Iterable[fx.Node]) -> tuple[Any, dict[str, Any]]:
    """A rule and arguments that name few sizes, since each new recipe compiles its own kernels."""
    for other in earlier:
        if other < node and example(other).shape == example(node).shape:
            return _reshape_as, {"input": operand(node), "other": other}
    return _reshape, {"input": operand(node), **_new_axes(node)}


def _new_axes(node: fx.Node) -> dict[str, Any]:
    """A reshape by the axes that it keeps at each end, and with one size left to follow."""
    old, new = (list(example(x).shape) for x in (operand(node), node))
    kept = [0, 0]
    for end in (0, -1):
        while old and new and old[end] == new[end]:
            del old[end], new[end]
            kept[end] += 1
    if new and example(node).numel():
        asked = private.pytree.tree_leaves(node.args[1:])[kept[0] :][: len(new)]
        new[asked.index(-1) if is_call(node, "view", "reshape") and -1 in asked else 0] = -1
    return {"before": kept[0], "sizes": new, "after": kept[1]}


def _reshape(input: Value, before: int, sizes: tuple[int, ...], after: int) -> Value:
    return input.reshape(*input.shape[:before], *sizes, *input.shape[input.ndim - after :])


def _reshape_as(input: Value, other: Value) -> Value:
    return input.reshape(other.shape)


def _cast(input: Value, dtype: DType) -> Value:
    return input.astype(dtype)


@functools.lru_cache(maxsize=1024)
def function_for(recipe: Recipe) -> Callable[..., Any]:
    """Classes that compute the same share their function, and so their kernels."""

    def function(*x: Value) -> Value:
        values = list(x)
        for rule, arguments, dtype in recipe.steps:
            given = {k: values[v.number] if type(v) is _Result else v for k, v in arguments}
            if rule in _NORMS.values():  # autocast widens a norm's input without a cast
                given["input"] = given["input"]._retype(dtype)
                _check_shape(given["input"], given.get("normalized_shape", ()))
            values.append(rule(**given)._retype(dtype))
        return values[-1]._derive("layout", attr=recipe.order)

    function.__name__ = recipe.kind
    return jit(function)


def _check_shape(x: Value, trailing: Any) -> None:
    if x.shape[x.ndim - len(trailing) :] != trailing:
        raise BadValue(f"got the shape {x.shape}, expected one that ends in {trailing}")
