"""Calls of jit functions under torch.compile: one node for Dynamo, and then an operator."""

from __future__ import annotations

from typing import Any

import torch

from normc.api.constants import is_constant
from normc.api.jit import FUNCTIONS
from normc.api.tracing import flatten, unflatten
from normc.torch import private, symbolic
from normc.torch.dynamo import guards, inductor
from normc.torch.private import comptime

inductor.register()


class _Rebuilds:
    """Attributes, since Dynamo would not see a dict grow while it traces."""


_latest: dict[str, str] = {}  # the attribute that rebuilds what each function last returned


def dispatch(handle: str, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo traces this. A node can give only tensors, so what holds them is built here."""
    if not torch.compiler.is_dynamo_compiling():  # it has given up on this frame
        return _outside_the_graph(handle, args, kwargs)
    if not _is_own(handle):
        tree, leaves = flatten((args, kwargs))
        comptime(guards.prepare)
        if not guards.prepared(0) or not getattr(guards, guards.prepared(0)):
            return _outside_the_graph(handle, args, kwargs)
        held = [guards.prepared(i + 1) or leaf for i, leaf in enumerate(leaves)]
        args, kwargs = unflatten(tree, iter(held))
    results = call(handle, *args, **kwargs)
    plain = isinstance(results, torch.Tensor)
    return results if plain else getattr(_Rebuilds, _attribute(handle))(results)


@torch.compiler.disable
def _outside_the_graph(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return FUNCTIONS[handle](*args, **kwargs)


@torch.compiler.assume_constant_result
def _is_own(handle: str) -> bool:
    """Whether it is one of normc's functions, which read nothing but their arguments."""
    return is_constant(FUNCTIONS[handle].function)


@torch.compiler.assume_constant_result
def _attribute(handle: str) -> str:
    return _latest[handle]


@torch.compiler.allow_in_graph
def call(handle: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the jit function that `handle` names: a graph can hold a str, but not the function."""
    function = FUNCTIONS[handle]
    args, kwargs = guards.resolved((args, kwargs))
    tensors = [x for x in private.pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if not any(map(private.is_fake, tensors)):  # a backend that runs Dynamo's graph as it is
        return _tensors(function(*args, **kwargs))
    out = kwargs.pop("out", None) if function.takes_out else None
    result, traced = symbolic.call(function, args, kwargs, out)
    name = _latest[handle] = "_" + f"{handle}{traced.outline()}".encode().hex()
    if not hasattr(_Rebuilds, name):
        setattr(_Rebuilds, name, traced.rebuild)
    return _tensors(result)


def _tensors(result: Any) -> Any:
    found = tuple(x for x in private.pytree.tree_leaves(result) if isinstance(x, torch.Tensor))
    return result if isinstance(result, torch.Tensor) else found
