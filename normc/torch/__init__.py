"""normc for PyTorch: the torch.compile backend "normc", and drop-in modules and functions.

A plain call on torch tensors imports this package too, and has no time to spare for Dynamo, which
takes seconds. So the backend is imported when it is first used.
"""

# ruff: noqa: I001 (it would give each name a line of its own)

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from normc.torch.conversion import convert, revert
from normc.torch import dispatch  # noqa: F401 (it registers the operator)
from normc.torch.dynamo.registration import register_backend
from normc.torch.functional import (
    batch_norm, conv_bias_act, dense_bias_act, group_norm, instance_norm, layer_norm, normalize,
    rms_norm,
)  # fmt: skip
from normc.torch.modules import (
    BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm, InstanceNorm1d, InstanceNorm2d,
    InstanceNorm3d, LayerNorm, RMSNorm, SyncBatchNorm, register,
)  # fmt: skip
from normc.torch.reporting import report

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d",
    "InstanceNorm3d", "LayerNorm", "RMSNorm", "SyncBatchNorm", "backend", "batch_norm",
    "conv_bias_act", "convert", "dense_bias_act", "group_norm", "instance_norm", "layer_norm",
    "normalize", "register", "report", "revert", "rms_norm",
]  # fmt: skip


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="normc")`.

    `options` takes `exclude`, `include`, the keywords of `normc.compile` and Inductor's options.
    `mode` is Inductor's.
    """
    from normc.torch.dynamo.compiler import compile_graph

    return compile_graph(module, example_inputs, options or {}, mode)


register_backend()
