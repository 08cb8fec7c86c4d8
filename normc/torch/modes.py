"""Which of torch's modes and tracers are active. None of them can see a kernel's launch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# The homes of the modes that neither record nor change a norm: `torch.device` and FlopCounterMode.
_PASSIVE = ("torch.utils._device", "torch.utils.flop_counter")
_PLAIN = frozenset((Tensor, nn.Parameter, type(None)))
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch

dispatch_modes = torch._C._len_torch_dispatch_stack
function_modes = torch._C._is_torch_function_mode_enabled
_included = torch._C._dispatch_tls_is_dispatch_key_included
_transforms = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing


def is_observed() -> bool:
    """Whether something must see each op. A kernel then runs as an operator of torch's."""
    if dispatch_modes() and _any_active(_get_current_dispatch_mode_stack()):
        return True
    if function_modes() and _any_active(_get_current_function_mode_stack()):
        return True
    return is_jit_tracing() or _included(_PRE_DISPATCH)


def left_to_torch(*tensors: Any) -> bool:
    """Whether only torch's own op can give a drop-in's call the meaning that it has in torch."""
    for x in tensors:  # a subclass may give torch's ops a meaning of its own
        if type(x) not in _PLAIN and isinstance(x, (Tensor, Proxy)):
            return True
    if is_dynamo_compiling():  # more questions would leave nodes in its graph
        return False
    return tensors[0].is_nested or tensors[0].is_meta or _needs_torch_ops()


def _needs_torch_ops() -> bool:
    """Whether a tracer, a transform or a function mode is active: they know only torch's norms."""
    if dispatch_modes() and any(m.is_infra_mode() for m in _get_current_dispatch_mode_stack()):
        return True
    if function_modes() and _any_active(_get_current_function_mode_stack()):
        return True
    return is_jit_tracing() or _transforms()


def _any_active(modes: Iterable[object]) -> bool:
    return any(type(mode).__module__ not in _PASSIVE for mode in modes)
