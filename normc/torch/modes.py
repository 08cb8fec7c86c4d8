"""Which of torch's modes, tracers and wrappers a call meets. None can see a kernel's launch."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from normc.torch import private
from normc.torch.private import (
    PRE_DISPATCH,
    dispatch_modes,
    function_modes,
    is_jit_tracing,
    is_key_included,
    is_transformed,
)

PLAIN = frozenset((Tensor, nn.Parameter))
DEVICES = ("cpu", "cuda", "meta")
PLAIN_OR_NONE = frozenset((*PLAIN, type(None)))
# The homes of the modes that neither record nor change a norm: `torch.device` and FlopCounterMode.
_PASSIVE = ("torch.utils._device", "torch.utils.flop_counter")
# The homes of the subclasses that pass any operator on: fake, functional and pending tensors.
_TRANSPARENT = ("torch._subclasses.", "torch.distributed._functional_collectives")
_DISTRIBUTED = "torch.distributed.tensor"


def is_observed() -> bool:
    """Whether something must see each op. A kernel then runs as an operator of torch's."""
    if dispatch_modes() and _any_active(private.dispatch_mode_stack()):
        return True
    if function_modes() and _any_active(private.function_mode_stack()):
        return True
    return bool(is_jit_tracing() or is_key_included(PRE_DISPATCH) or is_transformed())


def _any_active(modes: Iterable[object]) -> bool:
    return any(type(mode).__module__ not in _PASSIVE for mode in modes)


def is_direct(arguments: Iterable[Any]) -> bool:
    """Whether kernels can be launched on these at once."""
    return not is_observed() and all(has_memory(x) for x in arguments if isinstance(x, Tensor))


def has_memory(x: Tensor) -> bool:
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ or x.is_meta:
        return False
    try:
        return bool(x.untyped_storage().data_ptr() or not x.numel())
    except RuntimeError:
        return False


def takes_operators(x: Tensor) -> bool:
    """Whether an operator that torch does not know can be called on it."""
    if type(x).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return x.device.type in DEVICES and not private.is_legacy_batched(x)
    return type(x).__module__.startswith(_TRANSPARENT)


def is_dual(x: Tensor) -> bool:
    return private.forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


def is_distributed(x: object) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return type(x).__module__.startswith(_DISTRIBUTED) and isinstance(x, Tensor)


def left_to_torch(*tensors: Any) -> bool:
    """Whether only torch's own op can give a drop-in's call the meaning that it has in torch."""
    for x in tensors:  # a subclass may give torch's ops a meaning of its own
        if (
            type(x) not in PLAIN_OR_NONE
            and isinstance(x, (Tensor, Proxy))
            and not _suits(x, tensors)
        ):
            return True
    if is_dynamo_compiling():  # more questions would leave nodes in its graph
        return False
    if tensors[0].is_nested or private.forward_ad._current_level >= 0:
        return True
    return is_observed() and _needs_torch_ops()


def _suits(x: object, tensors: Iterable[Any]) -> bool:
    if is_distributed(x):
        return all(is_distributed(other) for other in tensors if other is not None)
    return type(x).__module__.startswith(_TRANSPARENT)


def _needs_torch_ops() -> bool:
    """These know only torch's norms, or run them at less cost."""
    if any(
        not type(mode).__module__.startswith("torch.") for mode in private.function_mode_stack()
    ):
        return True
    onnx = sys.modules.get("torch.onnx")
    return bool(is_jit_tracing() or is_transformed() or (onnx and torch.onnx.is_in_onnx_export()))
