"""normc for PyTorch: the torch.compile backend "normc", and drop-in modules and functions.

A plain call on torch tensors imports this package too, and has no time to spare for Dynamo, which
takes seconds. So each name is imported when it is first used.
"""

# ruff: noqa: I001 (it would give each name a line of its own)

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from normc.torch.dynamo import registration

if TYPE_CHECKING:
    from normc.torch.dynamo.compiler import backend
    from normc.torch.functional import (
        batch_norm, conv_bias_act, dense_bias_act, group_norm, instance_norm, layer_norm, rms_norm,
    )  # fmt: skip
    from normc.torch.modules import (
        BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm, InstanceNorm1d, InstanceNorm2d,
        InstanceNorm3d, LayerNorm, RMSNorm, SyncBatchNorm, convert, register,
    )  # fmt: skip
    from normc.torch.dynamo.reporting import report

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d",
    "InstanceNorm3d", "LayerNorm", "RMSNorm", "SyncBatchNorm", "backend", "batch_norm",
    "conv_bias_act", "convert", "dense_bias_act", "group_norm", "instance_norm", "layer_norm",
    "register", "report", "rms_norm",
]  # fmt: skip
_HOMES = {"backend": "dynamo.compiler", "report": "dynamo.reporting"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES.get(name, "functional" if name.endswith(("_norm", "_act")) else "modules")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


registration.register_backend()
