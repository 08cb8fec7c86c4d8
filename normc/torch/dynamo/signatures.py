"""Read a call in a Dynamo graph by its real signature: a Python function's, or ATen's schemas.

A caller names the arguments that it understands, and gets nothing if the call sets any other.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from inspect import Parameter, Signature
from typing import Any

import torch
from torch.fx import Node

from normc.torch import private
from normc.torch.dynamo import nodes
from normc.torch.dynamo.rules import BITWISE

# `nodes.is_in_place` reads the first, and the others only choose among torch's kernels.
_IGNORED = ("inplace", "cudnn_enable", "cudnn_enabled")
_ATEN_NAMES = {"truediv": "div", "invert": "bitwise_not", **BITWISE}  # of Python's operators
_FIRST = ("self", "input", "tensors", "condition")
_NUMBER = (Node, int, float)
_INTS = (Node, int, tuple, list)
# What may be given for each of ATen's types. Torch has checked the call: this only picks overloads.
_TYPES: dict[str, Any] = {
    "Tensor": _NUMBER, "number": _NUMBER, "float": _NUMBER, "int": (Node, int), "List[int]": _INTS,
    "bool": bool, "str": str, "ScalarType": torch.dtype, "MemoryFormat": torch.memory_format,
    "List[Tensor]": (tuple, list),
}  # fmt: skip


@nodes.remembered
def bind(node: Node, *understood: str) -> dict[str, Any] | None:
    """These arguments of `node`, with torch's defaults, in the order of its signature.

    None if it has no such arguments, or if any other differs from its default.
    """
    for signature, given in _readings(node):
        values = {name: given.get(name, p.default) for name, p in signature.parameters.items()}
        others = given.keys() - {*understood, *_IGNORED}
        if values.keys() >= {*understood} and all(
            given[name] == signature.parameters[name].default for name in others
        ):
            return {name: value for name, value in values.items() if name in understood}
    return None


def _readings(node: Node) -> Iterator[tuple[Signature, dict[str, Any]]]:
    """Each signature that the call fits, with the arguments that it gives."""
    function = getattr(torch.Tensor, str(node.target), None) if node.op == "call_method" else None
    kwargs = {nodes.ALIASES.get(k, k): v for k, v in node.kwargs.items()}
    if inspect.isfunction(function := function or node.target):
        signature = _renamed(function)
        yield signature, signature.bind(*node.args, **kwargs).arguments
        return
    name = nodes.op_of(node)
    for signature in _overloads(_ATEN_NAMES.get(name, name)):
        args, types = node.args, [p.annotation for p in signature.parameters.values()]
        if types[1:] == [_INTS] and len(args) > 2:  # as in x.permute(1, 0)
            args = (args[0], args[1:])
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError:
            continue
        if all(_fits(value, signature.parameters[key]) for key, value in given.items()):
            yield signature, given


def _fits(value: object, parameter: Parameter) -> bool:
    if isinstance(value, bool) and parameter.annotation is _INTS:  # var(x, False) gives no dim
        return False
    return value is None or isinstance(value, parameter.annotation)


@functools.lru_cache(1024)
def _renamed(function: Any) -> Signature:
    given = inspect.signature(function).parameters.items()
    return Signature([p.replace(name=nodes.ALIASES.get(name, name)) for name, p in given])


@functools.cache
def _overloads(name: str) -> list[Signature]:
    schemas = private.schemas_of(f"aten::{name}")
    # TorchScript's overloads, such as the sum of two lists, name their first argument otherwise.
    on_tensors = (s for s in schemas if s.arguments and s.arguments[0].name in _FIRST)
    return [
        Signature([*map(_parameter, schema.arguments)], __validate_parameters__=False)
        for schema in on_tensors
    ]


def _parameter(argument: Any) -> Parameter:
    kind = argument.real_type
    kind = kind.getElementType() if isinstance(kind, torch.OptionalType) else kind
    default = argument.default_value if argument.has_default_value() else Parameter.empty
    if str(kind) == "MemoryFormat" and default == 0:
        default = torch.contiguous_format
    return Parameter(
        nodes.ALIASES.get(argument.name, argument.name),
        Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
        default=default,
        annotation=_TYPES.get(str(kind).replace("SymInt", "int"), ()),
    )
