"""Calls of jit functions under torch.compile: one node for Dynamo, and then an operator."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map

from normc.api.constants import is_constant
from normc.api.jit import FUNCTIONS
from normc.api.tracing import flatten, unflatten
from normc.errors import BadValue
from normc.torch import writes
from normc.torch.autograd import needing_grad
from normc.torch.dynamo import fakes, guards
from normc.torch.dynamo.nodes import specialize
from normc.torch.dynamo.operators import operator_for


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
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if not any(map(is_fake, tensors)):  # a backend that runs Dynamo's graph as it is
        return _tensors(function(*args, **kwargs))
    if function.takes_out and kwargs.pop("out", None) is not None:
        raise BadValue("out: got it under torch.compile, expected none: Inductor places results")
    args, kwargs = tree_map(specialize, (args, kwargs))
    traced, arguments, *_ = fakes.trace(function, args, kwargs)
    options = replace(function.options, target=function.options.target or tensors[0].device.type)
    needed = needing_grad(arguments)
    if pure := writes.functional(traced.program, needed):
        operator = operator_for(pure.program, options, needed)
        outputs = pure.call(lambda given: operator(*given), arguments)
    else:
        outputs = operator_for(traced.program, options, needed)(*arguments)
    name = _latest[handle] = "_" + f"{handle}{traced.outline()}".encode().hex()
    if not hasattr(_Rebuilds, name):
        setattr(_Rebuilds, name, traced.rebuild)
    return _tensors(traced.rebuild(traced.arrays(outputs, arguments)))


def _tensors(result: Any) -> Any:
    found = tuple(x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
    return result if isinstance(result, torch.Tensor) else found
