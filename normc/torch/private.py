"""Every part of torch that normc uses and torch does not promise to keep.

Each is imported when it is first asked for, so a torch that lacks one fails only where it is
needed, with an error that names it.
"""

from __future__ import annotations

import pkgutil
import warnings
from typing import Any

import torch

from normc.errors import BackendError

if [int(n) for n in torch.__version__.split(".")[:2]] < [2, 11]:
    warnings.warn(f"normc needs torch 2.11 or later, and this is {torch.__version__}", stacklevel=1)

PATHS = {
    # Modes, transforms and tracers
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "function_modes": "torch._C:_is_torch_function_mode_enabled",
    "dispatch_mode_stack": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "function_mode_stack": "torch.overrides:_get_current_function_mode_stack",
    "without_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "without_function_modes": "torch._C:DisableTorchFunction",
    "proxy_mode": "torch.fx.experimental.proxy_tensor:get_proxy_mode",
    "is_key_included": "torch._C:_dispatch_tls_is_dispatch_key_included",
    "has_kernel": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "is_transformed": "torch._C:_are_functorch_transforms_active",
    "transform_stack": "torch._C:_functorch.get_interpreter_stack",
    "is_jit_tracing": "torch._C:_is_tracing",
    "forward_ad": "torch.autograd.forward_ad",  # for its `_current_level`
    "is_forward_grad_enabled": "torch._C:_is_fwd_grad_enabled",
    "saved_tensors_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    "has_global_hooks": "torch.nn.modules.module:_has_any_global_hook",
    "PRE_DISPATCH": "torch._C:DispatchKey.PreDispatch",
    # Tensors
    "is_zero_tensor": "torch:Tensor._is_zerotensor",
    "is_legacy_batched": "torch._C:_functorch.is_legacy_batchedtensor",
    "increment_version": "torch._C:_increment_version",
    "current_stream": "torch._C:_cuda_getCurrentRawStream",
    "current_device": "torch._C:_cuda_getDevice",
    "guards": "torch._C:_dynamo.guards",
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "is_dense": "torch._prims_common:is_non_overlapping_and_dense_or_false",
    "guard_or_true": "torch.fx.experimental.symbolic_shapes:guard_or_true",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "without_fake_mode": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "pytree": "torch.utils._pytree",
    # Collectives. Importing that module gives the operators their rules for fake tensors.
    "functional_collectives": "torch.distributed._functional_collectives",
    "collective_operators": "torch.distributed._functional_collectives:torch.ops._c10d_functional",
    "process_group_named": "torch.distributed.distributed_c10d:_resolve_process_group",
    # Dynamo's graphs
    "OpOverload": "torch._ops:OpOverload",
    "schemas_of": "torch._C:_jit_get_schemas_for_operator",
    "log_api_usage": "torch._C:_log_api_usage_once",
    "check": "torch:_check",
    "assert_": "torch:_assert",
    "assert_async": "torch:_assert_async",
    "foreach_add_": "torch:_foreach_add_",
    "comptime": "torch._dynamo.comptime:comptime",
    "ComptimeVar": "torch._dynamo.comptime:ComptimeVar",
    "ID_MATCH": "torch._dynamo.guards:GuardBuilder.ID_MATCH",
    "install_guard": "torch._dynamo.guards:install_guard",
    "SymNodeVariable": "torch._dynamo.variables.tensor:SymNodeVariable",
    "TensorVariable": "torch._dynamo.variables.tensor:TensorVariable",
    "variable_of": "torch._dynamo.comptime:ComptimeVar."
    "_i_will_not_complain_if_bc_breaks_VariableTracker",
    "translator_of": "torch._dynamo.comptime:ComptimeContext."
    "_i_will_not_complain_if_bc_breaks_InstructionTranslator",
    # Inductor
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "AsyncCompile": "torch._inductor.async_compile:AsyncCompile",
    "mode_options": "torch._inductor:list_mode_options",
    "inductor_config": "torch._inductor.config",
    "inductor_ir": "torch._inductor.ir",
    "lowerings": "torch._inductor.lowering:lowerings",
    "make_fallback": "torch._inductor.lowering:make_fallback",
    "extern_kernels": "torch._inductor.select_algorithm:extern_kernels",
    "virtualized": "torch._inductor.virtualized:V",
}


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = pkgutil.resolve_name(PATHS[name])
    except (ImportError, AttributeError) as error:
        raise BackendError(
            f"normc needs {PATHS[name].replace(':', '.')}, which torch {torch.__version__} does "
            "not have: upgrade normc, or install a torch that it is tested with (2.11 to 2.14)"
        ) from error
    globals()[name] = found
    return found
