"""What TorchScript compiles in a drop-in module: torch's own norm, and then the activation."""

import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def renamed(method: Any, name: str) -> Any:
    """A copy of torch's method. TorchScript has no `super()`, and finds a method by its name."""
    copy = types.FunctionType(method.__code__, method.__globals__, name, None, method.__closure__)
    copy.__annotations__ = method.__annotations__
    return copy


def refuse_mask(mask: Tensor | None) -> None:
    if mask is not None:
        raise ValueError("mask: TorchScript has no masked norm; use torch.export or torch.compile")


def activate(y: Tensor, name: str, slope: float) -> Tensor:
    """By torch's own op, in the Python that TorchScript takes. The name "" is for none."""
    if name == "relu":
        return torch.relu(y)
    if name == "leaky_relu":
        return F.leaky_relu(y, slope)
    if name == "elu":
        return F.elu(y, slope)
    if name == "gelu":
        return F.gelu(y)
    if name == "gelu_tanh":
        return F.gelu(y, approximate="tanh")
    if name == "silu":
        return F.silu(y)
    if name == "sigmoid":
        return torch.sigmoid(y)
    if name == "tanh":
        return torch.tanh(y)
    if name == "softplus":
        return F.softplus(y)
    if name == "mish":
        return F.mish(y)
    assert name == "", "an activation that normc has no TorchScript for"
    return y
