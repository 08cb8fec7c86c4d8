"""Translate nodes of a Dynamo graph into normc's IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from normc.api.jit import FUNCTIONS
from normc.errors import NormcError
from normc.ir import indexing
from normc.ir.dtypes import (
    ARITHMETIC,
    DTYPES,
    FLOAT4_PAIR,
    FLOAT8_E4M3,
    INT8,
    INT32,
    INTEGERS,
    UINT8,
    DType,
    as_dtype,
)
from normc.ir.graph import Graph, Value
from normc.torch import fakes, functional, private
from normc.torch.dynamo import nodes, traced, views
from normc.torch.dynamo.assignments import Assignment, assignment
from normc.torch.dynamo.nodes import example, is_call, is_cast, op_of, operand
from normc.torch.dynamo.rules import (
    ARITHMETIC_RULES,
    BITWISE,
    BY_CHANNEL,
    COMPARISONS,
    ELEMENTWISE,
    GATHERS,
    JOINS,
    NORMS,
    RULES,
)
from normc.torch.dynamo.signatures import bind
from normc.torch.dynamo.views import is_view, operands

_ORDERING = (*COMPARISONS, "minimum", "maximum")
_DTYPES = {getattr(torch, name) for name in DTYPES}


class Unsupported(NormcError):
    """These nodes cannot be one region. The message says why, for the report."""


def _drop_in(node: Node) -> Callable[..., Value] | None:
    """The rule of one of normc's own norm functions. Its arguments follow the handle."""
    function = FUNCTIONS[str(node.args[0])] if node.target is traced.call else None
    return function.function if function and function in functional.NORMS else None


def _arguments(node: Node, rule: Callable[..., Value]) -> dict[str, Any]:
    return nodes.signature_of(rule).bind(*node.args[1:], **node.kwargs).arguments


def declare_writes(node: Node) -> None:
    """Say what a drop-in norm writes, so that a region can move past it as past torch's norms.

    One with a process group stays opaque, so that the collectives keep their order.
    """
    if (rule := _drop_in(node)) and not (given := _arguments(node, rule))["ranks"]:
        state = given.get("running_mean"), given.get("running_var")
        node.meta["normc_writes"] = nodes.storages(state)


@nodes.remembered
def kind_of_norm(node: Node) -> str | None:
    """What the report calls this norm, or None if it is no norm."""
    if rule := _drop_in(node):
        return rule.__name__.strip("_")
    return op_of(node) if op_of(node) in NORMS else None


class _Graph(Graph):
    def _line(self) -> None:
        """No line of the user's is on the stack, and searching it for one is slow."""


class Translation:
    """The IR of `members`, with no outputs chosen yet. What else they read becomes `inputs`."""

    def __init__(self, members: Sequence[Node]) -> None:
        self.graph = _Graph()
        self.inputs: list[Node] = []
        self.values: dict[Node, Any] = {}  # a split's is a tuple
        self.seed_place: int | None = None  # among the inputs, of the seed that dropout needs
        self._sizes: dict[object, Any] = {}
        self._equal: dict[object, Any] = {}
        for node in members:
            _check(node)
            _specialize_features(node)
        for pair in (pair for node in members for pair in _sizes_that_meet(node)):
            self._equate(pair)
        for node in members:
            checks = len(self.graph._checks)
            try:
                if write := assignment(node):
                    self.values[node] = self._assign(node, write)
                else:
                    self.values[node] = self._typed(node, self._translate(node))
            except NormcError as error:
                raise Unsupported(str(error)) from None
            if views.is_part(node) and len(self.graph._checks) > checks:
                raise Unsupported("it slices an axis whose size varies")
        if len({example(node).device for node in self.inputs}) > 1:
            raise Unsupported("it takes a tensor that a literal makes on the CPU")

    @property
    def updated(self) -> list[Node]:
        return [n for n in self.inputs if self.graph._state(self.values[n]) in self.graph._updates]

    def _assign(self, node: Node, write: Assignment) -> Value:
        target = self._value(operand(node), "x")
        if operand(node) not in self.inputs:
            raise Unsupported("it writes to memory that others read")
        new = self._value(write.source, "x") if write.source else self._translate(node)
        new = _cast(new, target._node.dtype)
        if (axis := write.axis) is None:
            target[tuple(map(_fixed, write.key))] = new
        else:
            index = self._value(write.key[axis], "index")
            indexing.put(target, index, new, axis, "wraps" if is_call(node, "setitem") else "fails")
        return target

    def _typed(self, node: Node, result: Any) -> Any:
        """`result` in the node's dtype. Its sizes come to stand for those of Dynamo's."""
        if views.is_split(node):
            return result
        for size, found in zip(example(node).shape, result.shape, strict=True):
            self._size(size, found)
        dtype, own = as_dtype(example(node).dtype), result._node
        result = result if is_view(node) else Value(self.graph, own)  # a later write is not seen
        if dtype in ARITHMETIC:
            return result._retype(dtype)
        if own.dtype is not dtype and not own.weak:
            raise Unsupported(f"normc would work {op_of(node)} out in {own.dtype}, not in {dtype}")
        return result.astype(dtype) if own.weak else result

    def _translate(self, node: Node) -> Any:
        name = op_of(node)
        if is_call(node, "getitem") and not views.is_whole(node):
            return self._index(node)
        if is_call(node, "getitem", *views.RESHAPES) and (is_view(node) or name != "contiguous"):
            if views.is_bitcast(node):
                return self._value(operand(node), "x").view(example(node).dtype)
            return self._reshape(node, self._value(operand(node), "x"))
        if name == "dropout":
            return self._dropout(node)
        if name == "interpolate":
            return self._upsample(node)
        if is_cast(node):
            return _cast(self._value(operand(node), "x"), as_dtype(example(node).dtype))
        given: dict[str, Any] | None
        if rule := _drop_in(node):
            given = _arguments(node, rule)
        elif rule := RULES.get(name):
            given = bind(node, *nodes.signature_of(rule).parameters)
        else:
            raise Unsupported(f"{name or node.target} is not an op of normc's")
        if given is None:
            raise Unsupported(f"{name} has an argument that normc does not take")
        values = {key: self._argument(node, key, value) for key, value in given.items()}
        if name in NORMS:  # autocast widens a norm's input without leaving a node
            values["input"] = values["input"]._retype(as_dtype(example(node).dtype))
        return rule(**values)

    def _index(self, node: Node) -> Value:
        if views.is_split(operand(node)):
            return self.values[operand(node)][node.args[1]]
        if not nodes.is_plain(operand(node)):
            raise Unsupported("it picks one of another op's results")
        table, index = self._value(operand(node), "x"), views.index_of(node)
        if index and isinstance(example(index[0]), torch.Tensor):
            return table[(self._value(index[0], "index"), *map(_fixed, index[1:]))]
        return table[tuple(map(_fixed, index))]

    def _dropout(self, node: Node) -> Value:
        given = bind(node, "input", "p", "training")
        if not given or given["training"] is not True or private.inductor_config.fallback_random:
            raise Unsupported("its dropout must draw eager's random numbers")
        x = self._value(given["input"], "x")
        if self.seed_place is None:
            self.seed_place = len(self.inputs)
            self._seed = self.graph.input("seed", (1,), "int64")
        return indexing.dropout(x, float(self._argument(node, "p", given["p"])), self._seed)

    def _upsample(self, node: Node) -> Value:
        given = bind(node, "input", "size", "scale_factor", "mode")
        if not given or given["mode"] not in ("nearest", "nearest-exact"):
            raise Unsupported("it is no nearest upsampling")
        x, scales = self._value(given["input"], "x"), given["scale_factor"]
        scales = scales if isinstance(scales, tuple | list) else [scales] * (x.ndim - 2)
        for axis, scale in enumerate(scales, 2):
            if scale is None:
                new, old = (
                    fakes.expression(example(n).shape[axis]) for n in (node, given["input"])
                )
                scale = new / old if isinstance(new, int) and isinstance(old, int) else 0.5
            if not isinstance(scale, int | float) or scale % 1:
                raise Unsupported("it upsamples by no whole factor")
            x = indexing.repeat(x, int(scale), axis)
        return x

    def _argument(self, node: Node, name: str, given: Any) -> Any:
        if name == "tensors":
            return [self._value(tensor, "x") for tensor in given]
        if name == "normalized_shape":  # only its length is read, so it may be `x.shape[-1:]`
            return example(given) or given
        number = nodes.constant(given)
        if number is not None and given not in operands(node) and op_of(node) not in GATHERS:
            given = number
        if type(given) is int and name in ("input", "other"):
            given = _wrapped(given, node)
        if isinstance(example(given), torch.Tensor):
            return self._value(given, "x" if name == "input" else name)
        if is_view(node) or op_of(node) in JOINS:  # a guard on a size would compile for each one
            return _fixed(given)
        # A guard on a factor that changes would compile the whole graph again for each value.
        free = op_of(node) in ARITHMETIC_RULES and nodes.known_float(given) != 1
        value = given if free else nodes.specialize(given)
        if isinstance(value, Node):
            raise Unsupported(f"its {name} is known only at run time")
        return value

    def _value(self, node: Node, name: str) -> Value:
        """Names come from roles, so that layers that are alike share a program."""
        if node not in self.values:
            name += str(len(self.inputs)) if name in self.graph._inputs else ""
            shape = [self._size(size, f"n{len(self._sizes)}") for size in example(node).shape]
            self.values[node] = self.graph.input(name, shape, example(node).dtype)
            self.inputs.append(node)
        return self.values[node]

    def _size(self, size: int | torch.SymInt, unknown: Any) -> Any:
        """A number, or one size for each of Dynamo's expressions: `unknown` for a new one."""
        expr = self._expression(size)
        return expr if isinstance(expr, int) else self._sizes.setdefault(expr, unknown)

    def _expression(self, size: int | torch.SymInt) -> Any:
        expr = fakes.expression(size)
        while expr in self._equal:
            expr = self._equal[expr]
        return expr

    def _equate(self, pair: Sequence[int | torch.SymInt]) -> None:
        a, b = sorted(map(self._expression, pair), key=lambda e: isinstance(e, int))
        if a != b and not isinstance(a, int):
            self._equal[a] = b

    def _reshape(self, node: Node, x: Value) -> Value:
        """A view that keeps the order of the elements: its example tells all that it does."""
        dims = map(self._expression, example(node).shape)
        return x.reshape([d if isinstance(d, int) else self._sizes.get(d, -1) for d in dims])


@nodes.remembered
def _check(node: Node) -> None:
    write = assignment(node)
    tensors = [n for n in (node, *operands(node))[bool(write) :] if not views.is_split(n)]
    for tensor in tensors:
        value = example(tensor)
        if "normc_reshaped" in tensor.meta:
            raise Unsupported("the model reshapes one of its tensors in place")
        if not nodes.is_plain(tensor):
            got = type(value).__name__
            raise Unsupported(f"it takes a {got}, or runs inside a torch.func transform")
        if value.dtype not in _DTYPES:
            raise Unsupported(f"it takes the dtype {value.dtype}")
        if value.device.type not in ("cpu", "cuda") or value.device != example(tensors[0]).device:
            raise Unsupported(f"it takes a tensor on {value.device}")
    picks = is_call(node, "getitem") and any(map(nodes.is_plain, views.index_of(node)))
    if (picks or op_of(node) in GATHERS) and example(node).requires_grad:
        raise Unsupported("torch finds the gradient of a gathered table much faster")
    if op_of(node) in _ORDERING and _narrows_an_operand(node):
        raise Unsupported(f"torch would first narrow an operand of {op_of(node)}")
    if nodes.is_in_place(node) and "normc_pure" not in node.meta and not write:
        raise Unsupported("it writes to memory that others read")


@nodes.remembered
def _sizes_that_meet(node: Node) -> list[tuple[Any, Any]]:
    """Dynamo guards that symbolic sizes which meet in an op are equal, but may spell them apart."""
    alike = kind_of_norm(node) or op_of(node) in ELEMENTWISE.keys() - {"conv_bias", "prelu"}
    pairs: list[tuple[Any, Any]] = []
    for i, source in enumerate(operands(node) if alike or op_of(node) == "cat" else []):
        is_mask = example(source).dtype is torch.bool  # which broadcasts
        per_channel = i and kind_of_norm(node) in BY_CHANNEL and not is_mask
        shape = example(node).shape[: 2 if per_channel else None]
        pairs += zip(example(source).shape[::-1], shape[::-1], strict=False)
    symbolic = ((a, b) for a, b in pairs if not (isinstance(a, int) and isinstance(b, int)))
    return [(a, b) for a, b in symbolic if fakes.hint(a) == fakes.hint(b) > 1]


def _cast(x: Value, dtype: DType) -> Value:
    """As Inductor's on a GPU: integers wrap, and float8 saturates, which torchao relies on."""
    old = x._node.dtype
    if FLOAT4_PAIR in (old, dtype) or (dtype is INT8 and old in INTEGERS):
        raise Unsupported(f"it casts {old} to {dtype}")
    if dtype is FLOAT8_E4M3 and old in ARITHMETIC:
        return x._derive("cast", attr=dtype.largest, dtype=dtype)
    if dtype is UINT8 and old.is_float:  # so that -1 becomes 255
        x = x.astype(INT32)
    return x.astype(dtype)


def _narrows_an_operand(node: Node) -> bool:
    """Whether torch rounds to float8, rounds an integer to 16 bits, or wraps one, before the op."""
    values = [example(n) for n in operands(node)]
    common = torch.result_type(*values) if len(values) == 2 else values[0].dtype
    if not common.is_floating_point:
        return any(x.itemsize > common.itemsize for x in values)
    has_integer = any(not x.is_floating_point() and x.dtype is not torch.bool for x in values)
    return common.itemsize == 1 or (common.itemsize == 2 and has_integer)


def _wrapped(number: int, node: Node) -> int:
    """torch takes a number such as 0x80000000 in the dtype of the integers beside it."""
    dtypes = [as_dtype(example(n).dtype) for n in operands(node)]
    if len(dtypes) != 1 or dtypes[0] not in INTEGERS or number in (values := dtypes[0].range):
        return number
    if op_of(node) not in (*BITWISE, *BITWISE.values()) or "shift" in op_of(node):
        raise Unsupported(f"it takes {number}, which is no value of {dtypes[0]}")
    return (number - values.start) % (values.stop - values.start) + values.start


def _fixed(value: Any) -> Any:
    """An index or a size, with numbers in place of any nodes."""
    if isinstance(value, slice):
        return slice(*map(_fixed, (value.start, value.stop, value.step)))
    if isinstance(value, tuple | list):
        return [*map(_fixed, value)]
    if not isinstance(value, Node):
        return value
    if isinstance(given := example(value), int | torch.SymInt) and isinstance(
        size := fakes.expression(given), int
    ):
        return size
    raise Unsupported("it takes an index or a size that varies")


def _specialize_features(node: Node) -> None:
    """A slice of the last axis needs its size, which is one of the model's and does not vary,
    unless all the axes have been merged."""
    if views.is_part(node) and not views.is_split(source := operand(node)):
        first = example(node)[0] if views.is_split(node) else example(node)
        whole = example(source).shape
        if first.ndim == len(whole) > 1 and fakes.hint(first.shape[-1]) != fakes.hint(whole[-1]):
            nodes.specialize(whole[-1])
