"""Drop-in functions with torch's arguments and an optional activation, and bias + activation.

Each norm also takes the `mask` and `process_group` of `normc.normalize`. torch has no op to fall
back on for those, so such a call is always ours.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional as F

from normc.api.jit import jit
from normc.errors import BadShape, BadType, BadValue
from normc.ir import norms, sizes
from normc.ir.dtypes import FLOAT32
from normc.ir.graph import Value
from normc.ir.ops import OPS
from normc.ir.ranks import Ranks, ranks_of
from normc.torch import private, scripting, small
from normc.torch.fallback import REFUSALS, bare, by_torch, normc_takes
from normc.torch.layouts import layout_for

Activation: TypeAlias = str | nn.Module | None

# The number is the default of the op's one parameter.
_ACTIVATIONS = {
    **dict.fromkeys(("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "softplus", "mish")),
    "leaky_relu": 0.01,
    "elu": 1.0,
}
_MODULES = {
    nn.ReLU: "relu", nn.SiLU: "silu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh", nn.Mish: "mish",
}  # fmt: skip
# Which norms CUDA's autocast runs in float32 depends on the version of torch.
_WIDENED = {
    name: private.has_kernel(f"aten::{name}", "AutocastCUDA")
    for name in ("layer_norm", "rms_norm", "group_norm", "linalg_vector_norm")
}


def parse_activation(activation: Any) -> tuple[str | None, float | None]:
    """The name of its op, and its parameter if it has one."""
    if activation is None:
        return None, None
    cls = type(activation)
    if cls is str and activation in _ACTIVATIONS:
        return activation, _ACTIVATIONS[activation]
    if cls in _MODULES:
        return _MODULES[cls], None
    if cls is nn.LeakyReLU:
        return "leaky_relu", float(activation.negative_slope)
    if cls is nn.ELU:
        return "elu", float(activation.alpha)
    if cls is nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu", None
    if cls is nn.Softplus and activation.beta == 1 and activation.threshold == 20:
        return "softplus", None
    raise BadValue(
        f"activation: got {activation!r}, expected None, one of {', '.join(_ACTIVATIONS)}, "
        "or the torch.nn module for one of them"
    )


def default_eps(double: bool) -> float:
    """RMS norm's: the epsilon of the type that torch computes in."""
    return 2.0**-52 if double else 2.0**-23


def finished(
    y: Value, activation: str | None, slope: Any, layout: str | None, mask: Value | None = None
) -> Value:
    if activation:
        operands = [y] if slope is None else [y, slope]
        y = y._apply(activation, *operands[1:])
        if mask is not None and OPS[activation].numpy(np, *np.zeros((len(operands), 1))):
            y = mask._apply("where", y, 0)  # it has moved the norm's zeros
    return y.with_layout(layout) if layout else y


def activate(y: Tensor, activation: Activation) -> Tensor:
    """`activation` by torch's own op."""
    name, slope = parse_activation(activation)
    return scripting.activate(y, name, slope or 0.0) if name else y


def _widens(name: str, x: Tensor) -> bool:
    autocast = x.is_cuda and _WIDENED[name] and torch.is_autocast_enabled("cuda")
    return autocast and x.dtype is not torch.float64


def _rank(what: str, x: Tensor, normalized_shape: Sequence[int]) -> int:
    try:
        rank = len(normalized_shape)
    except TypeError:
        raise BadType(
            f"{what}: normalized_shape: got {normalized_shape!r}, expected a sequence of sizes"
        ) from None
    if rank == 1 and x.ndim and x.shape[-1] == normalized_shape[0]:  # slicing a shape is slow
        return 1
    if not rank or tuple(x.shape)[-rank:] != tuple(normalized_shape):
        raise BadValue(
            f"{what}: got an input of shape {tuple(x.shape)}, expected one that ends in "
            f"normalized_shape, {tuple(normalized_shape)}"
        )
    return rank


def _ranks(x: object, process_group: Any) -> tuple[str, int] | None:
    """The group as plain values, which a graph of Dynamo's can hold."""
    if not isinstance(x, Tensor):
        raise BadType(f"input: got {type(x).__name__}, expected a tensor")
    ranks = ranks_of(process_group)
    return ranks and (ranks.name, ranks.size)


def _over(mask: Value | None, ranks: Any) -> dict[str, Any]:
    return {"mask": mask, "process_group": ranks and Ranks(*ranks)}


def _norm(
    drop_in: Any, op: Any, ours: Callable[..., Tensor], given: Any, tensors: Any,
    activation: Activation, mask: Any, process_group: Any, axes: int = 0,
) -> Tensor:  # fmt: skip
    """Run `drop_in`'s call by torch's `op(*given)`, or by `ours(activation, slope, mask, ranks)`.

    `tensors` are the input, the weight, the bias and any running statistics. An input with fewer
    than `axes` axes is torch's, even under `torch.compile`, where no refusal can be caught.
    """
    if mask is not None or process_group is not None:
        if isinstance(mask, Proxy):  # `torch.fx` keeps the call whole
            keywords = {"activation": activation, "mask": mask, "process_group": process_group}
            return mask.tracer.create_proxy("call_function", drop_in, given, keywords)  # type: ignore[return-value]
        ranks = _ranks(given[0], process_group)
        return ours(*parse_activation(activation), mask, ranks)
    if activation is None and (y := small.run(drop_in.__name__, given, tensors)) is not None:
        return y
    name, slope = parse_activation(activation)
    refusal = None
    try:
        if normc_takes(*tensors) and (not axes or given[0].ndim >= axes):
            return ours(name, slope, None, None)
    except REFUSALS as error:
        refusal = bare(error)
    return activate(by_torch(refusal, op, *given), activation)


@jit
def _layer_norm(
    x: Value, rank: int, weight: Any, bias: Any, eps: Any, widen: bool,
    activation: Any, slope: Any, layout: Any, mask: Any, ranks: Any,
) -> Value:  # fmt: skip
    x = x._retype(FLOAT32) if widen else x
    y = norms.layer_norm(x, weight, bias, axes=range(-rank, 0), eps=eps, **_over(mask, ranks))
    return finished(y, activation, slope, layout, mask)


@jit
def _rms_norm(
    x: Value, rank: int, weight: Any, eps: Any, widen: bool,
    activation: Any, slope: Any, layout: Any, mask: Any, ranks: Any,
) -> Value:  # fmt: skip
    x = x._retype(FLOAT32) if widen else x
    y = norms.rms_norm(x, weight, axes=range(-rank, 0), eps=eps, **_over(mask, ranks))
    return finished(y, activation, slope, layout, mask)


@jit
def _group_norm(
    x: Value, groups: int, weight: Any, bias: Any, eps: Any, widen: bool,
    activation: Any, slope: Any, layout: Any, mask: Any, ranks: Any,
) -> Value:  # fmt: skip
    x = x._retype(FLOAT32) if widen else x
    y = norms.group_norm(x, groups, weight, bias, eps=eps, **_over(mask, ranks))
    message = "group_norm: got one sample with 1 value in each group, expected more than 1 value"
    if mask is None and not ranks:
        x._graph._require(sizes.product(x._node.shape), range(groups, groups + 1), message)
    return finished(y, activation, slope, layout, mask)


@jit
def _normalize(
    x: Value, axes: Any, eps: Any, widen: bool, activation: Any, slope: Any, mask: Any, ranks: Any
) -> Value:
    x = x._retype(FLOAT32) if widen else x
    y = norms.l2_norm(x, axes=axes, eps=eps, **_over(mask, ranks))
    return finished(y, activation, slope, None, mask)


def _with_statistics(norm: Callable[..., Value]) -> Any:
    def function(
        x: Value, running_mean: Any, running_var: Any, weight: Any, bias: Any, training: bool,
        momentum: Any, eps: Any, activation: Any, slope: Any, layout: Any, mask: Any, ranks: Any,
    ) -> Value:  # fmt: skip
        state = {"running_mean": running_mean, "running_var": running_var, **_over(mask, ranks)}
        y = norm(x, weight, bias, eps=eps, training=training, momentum=momentum, **state)
        return finished(y, activation, slope, layout, mask)

    function.__name__ = norm.__name__
    return jit(function)


_batch_norm, _instance_norm = map(_with_statistics, (norms.batch_norm, norms.instance_norm))
NORMS = (_layer_norm, _rms_norm, _group_norm, _batch_norm, _instance_norm, _normalize)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    mask: Tensor | None = None,
    process_group: Any = None,
) -> Tensor:
    """`torch.nn.functional.layer_norm`, then `activation`."""

    def ours(name: Any, slope: Any, mask: Any, ranks: Any) -> Tensor:
        rank, layout = _rank("layer_norm", input, normalized_shape), layout_for(input)
        widen = _widens("layer_norm", input)
        return _layer_norm(input, rank, weight, bias, eps, widen, name, slope, layout, mask, ranks)

    given, tensors = (input, normalized_shape, weight, bias, eps), (input, weight, bias)
    return _norm(layer_norm, F.layer_norm, ours, given, tensors, activation, mask, process_group)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: Activation = None,
    mask: Tensor | None = None,
    process_group: Any = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, then `activation`."""

    def ours(name: Any, slope: Any, mask: Any, ranks: Any) -> Tensor:
        rank, layout = _rank("rms_norm", input, normalized_shape), layout_for(input)
        widen = _widens("rms_norm", input)
        least = default_eps(input.dtype is torch.float64) if eps is None else eps
        return _rms_norm(input, rank, weight, least, widen, name, slope, layout, mask, ranks)

    given, tensors = (input, normalized_shape, weight, eps), (input, weight, None)
    return _norm(rms_norm, F.rms_norm, ours, given, tensors, activation, mask, process_group)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    mask: Tensor | None = None,
    process_group: Any = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`, then `activation`."""
    given, tensors = (input, num_groups, weight, bias, eps), (input, weight, bias)

    def ours(name: Any, slope: Any, mask: Any, ranks: Any) -> Tensor:
        widen = _widens("group_norm", input)
        return _group_norm(*given, widen, name, slope, layout_for(input), mask, ranks)

    return _norm(group_norm, F.group_norm, ours, given, tensors, activation, mask, process_group)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    mask: Tensor | None = None,
    process_group: Any = None,
) -> Tensor:
    """`torch.nn.functional.instance_norm`, then `activation`."""
    given = (input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)

    def ours(name: Any, slope: Any, mask: Any, ranks: Any) -> Tensor:
        return _instance_norm(*given, name, slope, layout_for(input), mask, ranks)

    op, tensors = F.instance_norm, (input, weight, bias, running_mean, running_var)
    return _norm(instance_norm, op, ours, given, tensors, activation, mask, process_group)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    mask: Tensor | None = None,
    process_group: Any = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, then `activation`."""
    given = (input, running_mean, running_var, weight, bias, training, momentum, eps)

    def ours(name: Any, slope: Any, mask: Any, ranks: Any) -> Tensor:
        if eps < 0 or (training and eps == 0):
            expected = "a positive number in training" if training else "a non-negative number"
            raise BadValue(f"batch_norm: eps: got {eps}, expected {expected}")
        return _batch_norm(*given, name, slope, layout_for(input), mask, ranks)

    op, tensors = _torchs_batch_norm, (input, weight, bias, running_mean, running_var)
    return _norm(batch_norm, op, ours, given, tensors, activation, mask, process_group, axes=2)


def _torchs_batch_norm(*given: Any) -> Tensor:
    *rest, momentum, eps = given
    op: Callable[..., Tensor] = F.batch_norm
    return op(*rest, float(momentum) if isinstance(momentum, Tensor) else momentum, eps)


def normalize(
    input: Tensor,
    p: float = 2.0,
    dim: int | Sequence[int] = 1,
    eps: float = 1e-12,
    out: Tensor | None = None,
    *,
    activation: Activation = None,
    mask: Tensor | None = None,
    process_group: Any = None,
) -> Tensor:
    """`torch.nn.functional.normalize`, then `activation`. normc's kernels are for `p=2`."""
    given = (input, p, dim, eps, out)
    if p != 2 or out is not None:
        if mask is not None or process_group is not None:
            raise BadValue("normalize: got a mask or a process_group, expected p=2 and no out")
        y = activate(by_torch(None, F.normalize, *given), activation)
        return y if out is None or y is out else out.copy_(y)

    def ours(name: Any, slope: Any, mask: Any, ranks: Any) -> Tensor:
        widen = _widens("linalg_vector_norm", input)
        return _normalize(input, dim, eps, widen, name, slope, mask, ranks)

    op, tensors = F.normalize, (input, None, None)
    return _norm(normalize, op, ours, given, tensors, activation, mask, process_group, axes=1)


@jit
def _bias_act(x: Value, bias: Any, trailing: int, activation: Any, slope: Any) -> Value:
    if bias is not None:
        channels = x._node.shape[-1 - trailing]
        if bias._node.shape != (channels,):
            raise BadValue(f"bias: got the shape {bias._node.shape}, expected ({channels},)")
        x = (x + bias.reshape(channels, *[1] * trailing))._retype(x._node.dtype)
    return finished(x, activation, slope, None)


def dense_bias_act(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: Activation = None
) -> Tensor:
    """`torch.nn.functional.linear`, with its bias and `activation` in one kernel."""
    return _with_bias(F.linear, 0, activation, input, weight, bias)


def conv_bias_act(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    activation: Activation = None,
) -> Tensor:
    """A convolution of `weight`'s rank, with its bias and `activation` in one kernel."""
    rank = weight.ndim - 2
    if rank not in (1, 2, 3):
        raise BadShape(f"weight: got the shape {tuple(weight.shape)}, expected 3 to 5 dimensions")
    convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[rank - 1]
    options = (stride, padding, dilation, groups)
    return _with_bias(convolve, rank, activation, input, weight, bias, *options)


def _with_bias(
    op: Any, trailing: int, activation: Activation, x: Tensor, weight: Tensor, bias: Any, *rest: Any
) -> Tensor:
    name, slope = parse_activation(activation)
    refusal = None
    if (bias is not None or name) and normc_takes(x, weight, bias):
        y = by_torch(None, op, x, weight, None, *rest)
        try:
            return _bias_act(y, bias, trailing, name, slope)
        except REFUSALS as error:
            refusal = bare(error)
    return activate(by_torch(refusal, op, x, weight, bias, *rest), activation)
