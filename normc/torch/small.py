"""Small norms with no activation go to torch's own op, since normc's call would cost more host time
than its kernels save: a Python node in autograd's graph cannot tie one in C++.

The choice must come out the same when a checkpoint is recomputed, so it does not look at
`requires_grad`.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normc.torch import modes, private
from normc.torch.layouts import layout_for
from normc.torch.modes import PLAIN_OR_NONE

# normc's forward and backward take about 100 µs of host time. These are the picoseconds that
# torch's take for each element on an H200.
_GPU_PICOSECONDS = {
    "layer_norm": 10, "rms_norm": 4.4, "group_norm": 14, "instance_norm": 14, "batch_norm": 7,
}  # fmt: skip
GPU_LIMITS = {kind: int(100e6 / each) for kind, each in _GPU_PICOSECONDS.items()}
# torch gives each group to one block. So fewer groups, or shorter ones, take as long as these.
_BLOCKS, _SHORTEST = 128, 256
# On a CPU torch's RMS and instance norms are several ops, and normc's are quicker at any size.
CPU_LIMITS = dict.fromkeys(("layer_norm", "group_norm", "batch_norm"), 2**18)

ENABLED = os.environ.get("NORMC_SMALL_NORMS") != "normc"

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError)

_is_grad_enabled = torch.is_grad_enabled
_is_forward_grad_enabled = private.is_forward_grad_enabled
_saved_tensors_hooks = private.saved_tensors_hooks


def run(kind: str, given: tuple[Any, ...], tensors: tuple[Any, ...]) -> Tensor | None:
    """torch's result for the arguments `given`, or None to leave the call to normc.

    It also leaves a call that torch refuses, so that what is accepted, and how an error reads, does
    not depend on the size. `tensors` begins with the input, the weight and the bias.
    """
    if not (limit := limit_for(kind, tensors[0], tensors[1], tensors[2])):
        return None
    try:
        return _NORMS[kind](limit, *given)
    except _REFUSALS as error:
        if type(error) not in (*_REFUSALS, NotImplementedError):  # as when memory has run out
            raise
        return None


def limit_for(kind: str, x: Any, weight: Any, bias: Any) -> int:
    """The most elements for which torch's op runs, which is 0 if it may not run at all."""
    if is_dynamo_compiling() or not ENABLED or type(x) not in PLAIN_OR_NONE:
        return 0
    if not x.is_cuda:
        limit = CPU_LIMITS.get(kind, 0) if x.is_cpu else 0
    elif _is_grad_enabled() or _in_custom_forward():
        limit = GPU_LIMITS.get(kind, 0)
    else:  # with no autograd, normc's call is as quick as torch's
        return 0
    if type(weight) not in PLAIN_OR_NONE or type(bias) not in PLAIN_OR_NONE:
        return 0
    if weight is None and bias is not None:  # some of torch's norms then fail, and only in backward
        return 0
    # A checkpoint has such hooks, and a mode may be active for only one of its two runs.
    if modes.is_observed() and not (private.dispatch_modes() and _saved_tensors_hooks(True)):
        return 0
    return limit


def _layer(limit: int, x: Tensor, shape: Any, weight: Any, bias: Any, eps: Any) -> Tensor | None:
    if _fits(x, math.prod(shape), limit) and layout_for(x) != "channels_last":
        return torch.layer_norm(x, shape, weight, bias, eps)
    return None


def _rms(limit: int, x: Tensor, shape: Any, weight: Any, eps: Any) -> Tensor | None:
    fused = weight is None or weight.dtype is x.dtype  # otherwise torch runs a chain of ops
    if fused and _fits(x, math.prod(shape), limit) and layout_for(x) != "channels_last":
        return torch.rms_norm(x, shape, weight, eps)
    return None


def _group(limit: int, x: Tensor, groups: Any, weight: Any, bias: Any, eps: Any) -> Tensor | None:
    size = x.numel() // (x.shape[0] * groups)
    if size > 1 and _fits(x, size, limit) and x.is_contiguous():
        return torch.group_norm(x, groups, weight, bias, eps)
    return None


def _instance(
    limit: int, x: Tensor, mean: Any, var: Any, weight: Any, bias: Any, training: Any,
    momentum: Any, eps: Any,
) -> Tensor | None:  # fmt: skip
    size = math.prod(x.shape[2:])
    if size > 1 and x.is_contiguous() and _is_usual(mean, var, momentum) and _fits(x, size, limit):
        cudnn = torch.backends.cudnn.enabled
        return torch.instance_norm(x, weight, bias, mean, var, training, momentum, eps, cudnn)
    return None


def _batch(
    limit: int, x: Tensor, mean: Any, var: Any, weight: Any, bias: Any, training: Any,
    momentum: Any, eps: Any,
) -> Tensor | None:  # fmt: skip
    count, shape = x.numel(), x.shape
    size, rank = count // shape[1], len(shape)
    if rank > 2 and x.is_contiguous():
        fits = _fits(x, size, limit)
    else:  # with the channels innermost, torch's kernels share each among many blocks
        last = _CHANNELS_LAST.get(rank)
        fits = count <= limit and (last is None or x.is_contiguous(memory_format=last))
    if fits and size > (1 if training else 0) and eps > 0 and _is_usual(mean, var, momentum):
        cudnn = torch.backends.cudnn.enabled
        return torch.batch_norm(x, weight, bias, mean, var, training, momentum, eps, cudnn)
    return None


_NORMS: dict[str, Callable[..., Tensor | None]] = {
    "layer_norm": _layer, "rms_norm": _rms, "group_norm": _group, "instance_norm": _instance,
    "batch_norm": _batch,
}  # fmt: skip


def _in_custom_forward() -> bool:
    """Whether an autograd.Function has turned gradients off, as a reentrant checkpoint does."""
    return not _is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


def _fits(x: Tensor, size: int, limit: int) -> bool:
    """Whether torch is quick on `x`, in groups of `size` elements."""
    count = x.numel()
    if not 0 < count <= limit:
        return False
    return x.is_cpu or (size * _BLOCKS <= limit and count // size * _SHORTEST <= limit)


def _is_usual(mean: Any, var: Any, momentum: Any) -> bool:
    """To read a momentum that is a tensor, torch would wait for the GPU."""
    return (
        type(mean) in PLAIN_OR_NONE and type(var) in PLAIN_OR_NONE and type(momentum) is not Tensor
    )
