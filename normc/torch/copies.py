"""Copy another library's array into a tensor, which autograd can keep and a tracer can see."""

from __future__ import annotations

from typing import Any

import torch

from normc.api.jit import jit
from normc.api.operands import read
from normc.torch import private

# A call takes any library's array and orders the streams. The interpreter needs no C++ compiler.
_COPIES = {
    "cpu": jit(lambda array: array, target="numpy"),
    "cuda": jit(lambda array: array, target="cuda"),
}


def to_tensor(array: Any, what: str, device: torch.device) -> torch.Tensor:
    view = read(array, what).view
    with private.without_function_modes(), private.without_dispatch_modes():
        tensor = torch.empty(view.shape, dtype=getattr(torch, view.dtype), device=device)
        if view.shape or hasattr(array, "__len__"):
            _COPIES[device.type](array, out=tensor)
        else:  # one of NumPy's scalars, which jit would take for a number
            tensor.fill_(array.item())
    return tensor
