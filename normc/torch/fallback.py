"""torch's own op has the last word on a drop-in's call that normc cannot take, or refuses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normc.errors import BadType, BadValue, NormcError, joint
from normc.runtime import hostcc
from normc.torch.modes import left_to_torch

REFUSALS = (BadValue, BadType)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_ABOUT_TYPES = (TypeError, AttributeError, NotImplementedError)  # the last is for a dtype
_IS_NVIDIA = torch.version.hip is None  # ROCm calls its devices "cuda" too
_found_compiler = False


def normc_takes(*tensors: Any) -> bool:
    """Whether normc has kernels for such a call. They may still refuse its arguments."""
    x = tensors[0]
    if not isinstance(x, Tensor) or left_to_torch(*tensors):
        return False
    if is_dynamo_compiling():  # nothing can catch a refusal there, and `is_cpu` would be a node
        return x.dtype in _DTYPES and _has_kernels(x.device.type)
    if x.is_cuda:
        return _IS_NVIDIA
    return (_found_compiler or _has_compiler()) if x.is_cpu else x.is_meta


def _has_kernels(device: str) -> bool:
    if device == "cuda":
        return _IS_NVIDIA
    return _has_compiler() if device == "cpu" else device == "meta"


def _has_compiler() -> bool:
    global _found_compiler
    _found_compiler = _found_compiler or hostcc.compiler() is not None
    return _found_compiler


# As `torch.compiler.assume_constant_result` would, but without importing Dynamo.
vars(_has_compiler)["_dynamo_marked_constant"] = True


def bare(error: NormcError) -> NormcError:
    """A copy with no traceback. In a variable, one would keep its frame's tensors in a cycle."""
    return (BadType if isinstance(error, BadType) else BadValue)(str(error))


def by_torch(refusal: NormcError | None, op: Callable[..., Tensor], *args: Any) -> Tensor:
    """`op(*args)`. If it fails, the error has the classes of both torch's and normc's `refusal`."""
    if is_dynamo_compiling():
        return op(*args)
    try:
        if refusal is not None:
            _check_storages(args)
        return op(*args)
    except Exception as error:
        mistyped = isinstance(refusal or error, _ABOUT_TYPES)
        cls = joint(BadType if mistyped else BadValue, type(error))
        if cls is None:  # a lack of memory, or a signal such as the one that ends a recomputation
            raise
        raise cls(f"{refusal} (torch: {error})" if refusal else str(error)) from error


def _check_storages(args: tuple[Any, ...]) -> None:
    """torch's norms would read past the end of a storage that has shrunk. A new view checks."""
    for x in args:
        if isinstance(x, Tensor) and x.layout is torch.strided:
            x.detach().as_strided(x.shape, x.stride())
