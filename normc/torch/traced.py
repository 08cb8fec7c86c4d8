"""Calls of jit functions under torch.compile: one node for Dynamo, and then an operator."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map

from normc.errors import BadValue, NeedsStaticSize
from normc.jit import FUNCTIONS
from normc.torch.nodes import expression, specialize
from normc.torch.operators import operator_for


class _Rebuilds:
    """Attributes, since Dynamo would not see a dict grow while it traces."""


_latest: dict[str, str] = {}  # the attribute that rebuilds what each function last returned


def dispatch(handle: str, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo traces this. A node can give only tensors, so what holds them is built here."""
    results = call(handle, *args, **kwargs)
    plain = isinstance(results, torch.Tensor)
    return results if plain else getattr(_Rebuilds, _attribute(handle))(results)


@torch.compiler.assume_constant_result
def _attribute(handle: str) -> str:
    return _latest[handle]


@torch.compiler.allow_in_graph
def call(handle: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the jit function that `handle` names: a graph can hold a str, but not the function."""
    function = FUNCTIONS[handle]
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if not any(map(is_fake, tensors)):  # a backend that runs Dynamo's graph as it is
        return _tensors(function(*args, **kwargs))
    if function._takes_out and kwargs.pop("out", None) is not None:
        raise BadValue("out: got it under torch.compile, expected none: Inductor places results")
    args, kwargs = tree_map(specialize, (args, kwargs))
    while True:
        symbols: dict[object, tuple[str, Any]] = {}
        try:
            program, arguments, rebuild = function._program(
                args,
                kwargs,
                lambda x: [_size(size, symbols) for size in x.shape],  # noqa: B023
            )
            break
        except NeedsStaticSize as error:
            culprits = [size for name, size in symbols.values() if name in error.symbols]
            if not culprits:
                raise
            for size in culprits:
                specialize(size)
    options = replace(function._options, target=function._options.target or tensors[0].device.type)
    wanted = [i for i, x in enumerate(arguments) if getattr(x, "requires_grad", False)]
    outputs = operator_for(program, options, wanted * torch.is_grad_enabled())(*arguments)
    name = _latest[handle] = "_" + f"{handle}{rebuild([...] * len(outputs))}".encode().hex()
    if not hasattr(_Rebuilds, name):
        setattr(_Rebuilds, name, rebuild)
    return _tensors(rebuild(outputs))


def _tensors(result: Any) -> Any:
    found = tuple(x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
    return result if isinstance(result, torch.Tensor) else found


def _size(size: int | torch.SymInt, symbols: dict[object, tuple[str, Any]]) -> int | str:
    expr = expression(size)
    return (
        expr if isinstance(expr, int) else symbols.setdefault(expr, (f"n{len(symbols)}", size))[0]
    )
