"""Which of torch's modes and tracers are active. None of them can see a kernel's launch."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# The homes of the modes that neither record nor change a norm: `torch.device` and FlopCounterMode.
_PASSIVE = ("torch.utils._device", "torch.utils.flop_counter")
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


def needs_torch_ops() -> bool:
    """Whether a tracer, a transform or a function mode is active: they know only torch's norms."""
    if dispatch_modes() and any(m.is_infra_mode() for m in _get_current_dispatch_mode_stack()):
        return True
    if function_modes() and _any_active(_get_current_function_mode_stack()):
        return True
    return is_jit_tracing() or _transforms()


def _any_active(modes: Iterable[object]) -> bool:
    return any(type(mode).__module__ not in _PASSIVE for mode in modes)
