"""What a node of a Dynamo graph is: its op, its example value, and the memory that it writes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from normc.torch import fakes, private
from normc.torch.fakes import hint
from normc.torch.modes import is_distributed
from normc.torch.private import FakeTensor, pytree

Function = TypeVar("Function", bound=Callable[..., Any])

_MARKERS: set[object] = set()
_ANSWERS: ContextVar[dict[object, Any] | None] = ContextVar("answers", default=None)
_TORCH_MODULES = (
    "torch",
    "torch.functional",
    "torch.nn.functional",
    "torch._C._nn",
    "torch._C._linalg",
    "_operator",
)
_AUGMENTED = (
    "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul",
    "iand", "ior", "ixor", "ilshift", "irshift",
)  # fmt: skip
_HARMLESS = (
    private.log_api_usage, private.check, private.assert_, private.assert_async,
    torch.cuda.get_device_capability, torch.cuda.is_available, torch.cuda.current_device,
)  # fmt: skip
# These write to an argument other than their first, as an embedding does with `max_norm`.
_WRITERS = ("embedding", "embedding_bag", "fused_moving_avg_obs_fake_quant", "rrelu_with_noise")
# One name for each argument: torch.nn.functional's, where ATen, NumPy or a method has another.
ALIASES = {
    **dict.fromkeys(("self", "tensor", "x", "a", "x1"), "input"), "x2": "other", "axis": "dim",
    "keepdims": "keepdim", "train": "training", "split_size_or_sections": "split_size",
}  # fmt: skip
CASTS = (
    "to", "type", "type_as", "float", "double", "half", "bfloat16", "bool", "byte", "char", "int",
    "long",
)  # fmt: skip
# No schema describes these methods. What their other arguments do shows in their result's example.
_CAST_KEYWORDS = {"dtype", "device", "other", "tensor", "non_blocking", "copy"}
CONVOLUTIONS = tuple(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
_PLAIN_NAMES = {
    **{name: name[1:] for name in _AUGMENTED},
    **{f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}

signature_of = functools.lru_cache(1024)(inspect.signature)


@contextmanager
def unchanging() -> Iterator[None]:
    """A block in which the graph is only read, so that `remembered` answers hold."""
    token = _ANSWERS.set({})
    try:
        yield
    finally:
        _ANSWERS.reset(token)


def remembered(question: Function) -> Function:
    """Work it out once for each node in an `unchanging` block. Callers must not alter it."""

    @functools.wraps(question)
    def answer(node: Any, *more: Any) -> Any:
        if (answers := _ANSWERS.get()) is None or not isinstance(node, Node):
            return question(node, *more)
        if (key := (question, node, more)) not in answers:
            answers[key] = question(node, *more)
        return answers[key]

    return cast(Function, answer)


def marker(function: Function) -> Function:
    """Let a function of normc's stand in a graph as an op that has no side effects."""
    _MARKERS.add(function)
    return function


def example(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def is_plain(node: object) -> bool:
    """Whether this is a strided tensor, or a DTensor of such, and keeps its shape."""
    if not isinstance(node, Node) or "normc_reshaped" in node.meta:
        return False
    value = _local(example(node))
    return type(value) is FakeTensor and value.layout is torch.strided and not value.is_nested


def _local(value: Any) -> Any:
    return value._local_tensor if is_distributed(value) else value


def spelling(node: Node) -> str:
    """The name of the torch function, method or marker that `node` calls; "" for anything else."""
    if node.op == "call_method":
        return str(node.target)
    known = getattr(node.target, "__module__", None) in _TORCH_MODULES or node.target in _MARKERS
    return getattr(node.target, "__name__", "") if node.op == "call_function" and known else ""


def op_of(node: object) -> str:
    """Its `spelling`, with an in-place form named as the plain one."""
    name = spelling(node) if isinstance(node, Node) else ""
    return _PLAIN_NAMES.get(name) or name.removesuffix("_")


def name_of_op(node: Node) -> str:
    """What the report calls it."""
    if node.op == "output":
        return "the graph's output"
    return op_of(node) or getattr(node.target, "__name__", str(node.target))


def is_call(node: object, *names: str) -> bool:
    return isinstance(node, Node) and spelling(node) in names


def is_cast(node: Any) -> bool:
    """Whether it sets its operand's dtype or device, and not its layout."""
    return is_call(node, *CASTS) and node.kwargs.keys() <= _CAST_KEYWORDS


def argument(node: Node, position: int, name: str, default: object = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def operand(node: Node) -> Any:
    """Its first argument, by position or under any of its names."""
    named = (value for key, value in node.kwargs.items() if ALIASES.get(key, key) == "input")
    return node.args[0] if node.args else next(named, None)


@remembered
def is_in_place(node: Node) -> bool:
    name = spelling(node)
    if inspect.isfunction(node.target):
        names = list(signature_of(node.target).parameters)
        if "inplace" in names:
            return bool(argument(node, names.index("inplace"), "inplace"))
    if name.endswith("__"):  # a special method that is called by name
        return name.strip("_") in (*_AUGMENTED, "setitem")
    return name in (*_AUGMENTED, "setitem") or (name.endswith("_") and name not in ("and_", "or_"))


def storages(*values: object) -> set[StorageWeakRef]:
    """The memory behind these nodes. Views of one tensor share it."""
    return {storage for node in _leaves(values) for storage in _storages_of(node)}


@remembered
def _storages_of(node: object) -> set[StorageWeakRef]:
    tensors = map(_local, _leaves(example(node)))
    plain = (t for t in tensors if type(t) is FakeTensor and t.layout is torch.strided)
    return {StorageWeakRef(t.untyped_storage()) for t in plain}


def _leaves(tree: object) -> list[Any]:
    """As pytree's, which is too slow for what nearly all trees here are."""
    if isinstance(tree, (Node, torch.Tensor)):
        return [tree]
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in _leaves(branch)]
    return pytree.tree_leaves(tree)


def is_opaque(node: Node) -> bool:
    """Whether it may do anything: switch grad mode or streams, or run code that we cannot see."""
    if node.op in ("placeholder", "get_attr") or "normc_writes" in node.meta:
        return False
    if isinstance(node.target, private.OpOverload):
        return node.target._schema.is_mutable
    if node.target in _HARMLESS or spelling(node) == "setitem":
        return False
    return not spelling(node) or example(node) is None


def switches_mode(node: Node) -> bool:
    """Whether it may switch grad mode, autocast or the like."""
    return is_opaque(node) and not storages(node, node.all_input_nodes)


def is_ever_written(node: Node) -> bool:
    return is_plain(node) and (example(node).is_inference() or example(node)._version > 0)


def writes(node: Node) -> set[StorageWeakRef]:
    """The memory that it writes. Of an opaque node's arguments, those that anything has written."""
    if "normc_writes" in node.meta:
        return node.meta["normc_writes"]
    if is_opaque(node) or op_of(node) in _WRITERS:
        return storages([n for n in node.all_input_nodes if is_ever_written(n)])
    if "batch_norm" in op_of(node) or "instance_norm" in op_of(node):
        return storages([n for n in node.all_input_nodes if n is not operand(node)])
    if is_in_place(node):
        return storages(operand(node) or node.all_input_nodes)
    return storages(node.kwargs.get("out"))


def result_meta(node: Node) -> dict[str, Any]:
    """The metadata for another node that gives the same value."""
    return {k: value for k, value in node.meta.items() if k not in ("normc_pure", "normc_writes")}


def supersede(old: Node, function: Callable[..., Any], *args: Any) -> None:
    """Have the users of `old` read `function(*args)`, which may itself read `old`."""
    with old.graph.inserting_after(old):
        new = old.graph.call_function(function, args)
    new.meta = result_meta(old)
    old.replace_all_uses_with(new, lambda user: user is not new)


def inserted(
    before: Node, function: Callable[..., Any], *args: Any, like: Node | None = None, **kwargs: Any
) -> Node:
    """A new call, with its example in the fake mode of `like`, or else of `before`."""
    with before.graph.inserting_before(before):
        new = before.graph.call_function(function, args, kwargs)
    with next(
        x for x in pytree.tree_leaves(example(like or before)) if isinstance(x, FakeTensor)
    ).fake_mode:
        values = pytree.tree_map(lambda x: example(x) if isinstance(x, Node) else x, args)
        new.meta["example_value"] = function(*values, **kwargs)
    return new


@remembered
def elements(node: Node) -> int:
    """Of its tensor, or of all those of a split."""
    return sum(hint(x.numel()) for x in _leaves(example(node)) if isinstance(x, torch.Tensor))


def size_in_bytes(node: Node) -> int:
    return elements(node) * example(node).dtype.itemsize if is_plain(node) else 0


def constant(node: Any) -> int | float | None:
    """The number in a tensor with no axes that the graph makes from a literal."""
    value = example(node)
    if type(value) is not FakeTensor or value.ndim or value.constant is None:
        return None
    if value.requires_grad or value.dtype is torch.bool or is_ever_written(node):
        return None
    with private.without_fake_mode():
        return value.constant.item()


def known_float(value: object) -> float | None:
    """The value, in the call being compiled, of a Python number or a symbolic float."""
    given = example(value) if isinstance(value, Node) else value
    given = given.node.hint if isinstance(given, torch.SymFloat) else given
    return given if isinstance(given, int | float) else None


def specialize(value: Any) -> Any:
    """A symbolic number as a plain one. Dynamo then guards on it, as it does for Inductor's ops."""
    given = fakes.specialize(example(value) if isinstance(value, Node) else value)
    return given if isinstance(given, int | float) else value
