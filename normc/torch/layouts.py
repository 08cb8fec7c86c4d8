"""The layout of a drop-in's result."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_compiling

from normc.torch import private

_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


def layout_for(x: Tensor) -> str | None:
    """None lets the output follow `x`, which leaves Inductor free to change both."""
    if is_compiling() and private.guard_or_true(x.numel() == 0):
        return "contiguous"  # if a size depends on data, torch cannot say how `x` is laid out
    if x.is_contiguous():
        return None
    if x.ndim in _CHANNELS_LAST:
        steps = [x.stride(d) for d in _CHANNELS_LAST[x.ndim] if x.shape[d] > 1]
        if all(steps[i] > steps[i + 1] > 0 for i in range(len(steps) - 1)):
            return "channels_last"
    return "contiguous"
