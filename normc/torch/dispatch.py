"""Where a call goes that torch must see: to autograd, a transform, DTensor, or the operator."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from normc.api.calls import Scan
from normc.api.function import Function
from normc.ir.dtypes import FLOAT32
from normc.ir.program import Node
from normc.torch import aten, autograd, library, private, transforms, writes
from normc.torch.modes import is_direct, is_distributed, is_dual, is_observed, takes_operators
from normc.torch.tensors import TORCH


def call(function: Function, arguments: Sequence[Any], scan: Scan | None = None) -> tuple[Any, ...]:
    """The outputs of `function`. Scalars are given as floats."""
    if scan and not is_observed():
        return autograd.call(function, arguments, scan)
    for node, x in zip(function.program.inputs, arguments, strict=True):
        if isinstance(x, Tensor):
            TORCH.describe(x, node.name)  # refuses what nothing below can take
    if not is_direct(arguments):
        arguments = library.with_tensors(function.program, arguments)
    if torch.compiler.is_exporting() and not _has_own_rules(arguments):
        # The operator has a gradient, so the program need not hold what backward would save.
        keep_old = bool(autograd.needing_grad(arguments))
        return writes.copying(library.call, function, arguments, keep_old=keep_old)
    return _routed(function, arguments)


def _has_own_rules(arguments: Sequence[Any]) -> bool:
    tensors = (x for x in arguments if isinstance(x, Tensor))
    return private.is_transformed() or any(is_dual(x) or not takes_operators(x) for x in tensors)


def _routed(function: Function, arguments: Sequence[Any]) -> tuple[Any, ...]:
    if _has_own_rules(arguments):
        return writes.copying(_by_own_rules, function, arguments)
    if autograd.needing_grad(arguments):
        return autograd.call(function, arguments)
    return library.call(function, arguments)


def _by_own_rules(function: Function, arguments: list[Any]) -> Sequence[Any]:
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if private.is_transformed() or any(map(is_dual, tensors)):
        return transforms.call(function, library.with_tensors(function.program, arguments))
    if any(map(is_distributed, tensors)):
        from normc.torch import sharded  # as slow to import as DTensor is

        return sharded.call(function, arguments)
    return aten.run(function.program, arguments)


# A graph that holds the operator may be run in any of these ways too.


def _kernel(operator: Any, *given: Any) -> Any:
    return library.packed(operator, _routed(*library.bound(*given)))


def _autograd_kernel(operator: Any, *given: Any) -> Any:
    function, arguments = library.bound(*given)
    if _has_own_rules(arguments) or autograd.needing_grad(arguments):
        return library.packed(operator, _routed(function, arguments))
    with private.below_autograd():
        return operator(*given)


def _exported_kernel(*given: Any) -> Any:
    """A tracer that looks inside the exported operator finds torch's own ops."""
    function, arguments = library.bound(*given)
    arguments = [*map(_without_autocast, function.program.inputs, arguments)]
    if not torch.compiler.is_exporting() and not any(map(private.is_fake, arguments)):
        return list(_routed(function, arguments))
    # Only shapes are wanted. torch's ops would guard on them, and a user's op may have none.
    if private.proxy_mode() is None:
        return library.LAUNCH(*library.operands(function, arguments)[:3])
    return aten.run(function.program, arguments)


def _without_autocast(node: Node, x: Any) -> Any:
    """A program that was exported in float32 gets 16 bits from a matmul under autocast."""
    narrow = node.dtype is FLOAT32 and getattr(x, "dtype", None) in (torch.float16, torch.bfloat16)
    return x.float() if narrow and torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu") else x


def _register() -> None:
    implement = library.LIBRARY.impl
    implement(library.EXPORTED, _exported_kernel, "CompositeImplicitAutograd")
    implement(library.REGION, partial(_kernel, library.REGION), "CompositeImplicitAutograd")
    for operator in library.KERNELS:
        implement(operator, partial(_autograd_kernel, operator), "Autograd")
    for operator in (library.EXPORTED, *library.KERNELS):
        implement(operator, partial(_kernel, operator), "FuncTorchDynamicLayerFrontMode")


_register()
