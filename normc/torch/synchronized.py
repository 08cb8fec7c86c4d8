"""Batch norm over several processes: the split plan, with a collective after its partial sums.

No program can hold a collective, so the backward is written out, in a node of autograd of its own.
Dynamo traces that node, and with it the all-reduces, into its graph.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed

from normc.api.jit import jit
from normc.errors import BackendError
from normc.ir import functions
from normc.ir.graph import Value
from normc.ir.ops import OPS
from normc.torch.functional import finished
from normc.torch.layouts import layout_for


def _others(x: Value) -> list[int]:
    return [axis for axis in range(x.ndim) if axis != 1]


def _per_channel(x: Value, value: Value) -> Value:
    return value.reshape(-1, *[1] * (x.ndim - 2))


@jit
def _local_moments(x: Value) -> tuple[Value, Value]:
    x = x._retype(x._node.dtype.held)
    with x._graph._builtin():
        return functions.mean(x, _others(x)), functions.var(x, _others(x))


@jit
def _merge(counts: Value, means: Value, variances: Value, eps: Any, dtype: str) -> Any:
    """Merge each process's count, mean and M2. Every process adds them in the same order."""
    count = functions.sum(counts, 0)
    divisor = functions.maximum(count, 1)
    mean = functions.sum(counts * means, 0) / divisor
    m2 = functions.sum(counts * (variances + functions.square(means - mean)), 0)
    rstd = (m2 / divisor + eps)._apply("inverse_std")
    return [v.astype(dtype) for v in (divisor, mean, rstd, m2 / functions.maximum(count - 1, 1))]


def _affine(x: Value, mean: Value, rstd: Value, weight: Any, bias: Any) -> tuple[Value, Value]:
    with x._graph._builtin():
        xhat = (x - _per_channel(x, mean)) * _per_channel(x, rstd)
        z = xhat if weight is None else xhat * _per_channel(x, weight)
    return xhat, z if bias is None else z + _per_channel(x, bias)


@jit
def _normalize(saved: Any, activation: Any, slope: Any, layout: Any) -> Value:
    return finished(_affine(*saved)[1]._retype(saved[0]._node.dtype), activation, slope, layout)


def _before_activation(saved: Any, dy: Value, activation: Any, slope: Any) -> tuple[Value, Value]:
    """xhat, and the gradient of the affine result."""
    xhat, z = _affine(*saved)
    g = dy._retype(z._node.dtype)
    if activation:
        operands = (z,) if slope is None else (z, slope)
        g = OPS[activation].gradients[0](g, z._apply(activation, *operands[1:]), *operands)  # type: ignore[misc]
    return xhat, g


@jit
def _local_sums(saved: Any, dy: Value, activation: Any, slope: Any) -> tuple[Value, Value]:
    xhat, g = _before_activation(saved, dy, activation, slope)
    with g._graph._builtin():
        return functions.sum(g, _others(g)), functions.sum(g * xhat, _others(g))


@jit
def _input_gradient(
    saved: Any, dy: Value, sums: Value, count: Value, activation: Any, slope: Any
) -> Value:
    x, _, rstd, weight, _ = saved
    xhat, g = _before_activation(saved, dy, activation, slope)
    mean_g, mean_g_xhat = (_per_channel(x, sums[i] / count) for i in range(2))
    scale = _per_channel(x, rstd if weight is None else rstd * weight)
    with g._graph._builtin():
        return ((g - mean_g - xhat * mean_g_xhat) * scale).astype(x.dtype)


class BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any,
        momentum: Any, eps: float, group: Any, activation: Any, slope: Any,
    ) -> Tensor:  # fmt: skip
        # Each process fills its own row, so the sum is a gather. float64 holds any count exactly.
        shape = (3, distributed.get_world_size(group), x.shape[1])
        table, row = x.new_zeros(shape, dtype=torch.float64), distributed.get_rank(group)
        if x.numel():
            table[0, row] = x.numel() // x.shape[1]
            table[1:, row] = torch.stack(_local_moments(x))
        distributed.all_reduce(table, group=group)
        dtype = "float64" if x.dtype is torch.float64 else "float32"
        count, mean, rstd, unbiased = _merge(table[0], table[1], table[2], eps, dtype)
        if running_mean is not None:
            rate = (count > 1).to(count.dtype) * momentum  # fewer values have no variance
            for state, value in ((running_mean, mean), (running_var, unbiased)):
                state.copy_(torch.lerp(state.to(value.dtype), value, rate))
        ctx.save_for_backward(x, mean, rstd, weight, bias, count)
        ctx.group, ctx.activation = group, (activation, slope)
        return _normalize((x, mean, rstd, weight, bias), activation, slope, layout_for(x))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad
        given = (ctx.group, ctx.activation, needs[0], dy, *ctx.saved_tensors)
        dx, dweight, dbias = _Gradients.apply(*given)
        return (dx, dweight if needs[1] else None, dbias if needs[2] else None, *[None] * 7)


class _Gradients(torch.autograd.Function):
    """A node that refuses second derivatives, which `once_differentiable` can silently omit."""

    @staticmethod
    def forward(
        ctx: Any, group: Any, activation: Any, needs_dx: bool, dy: Tensor, *tensors: Any
    ) -> tuple[Any, ...]:
        *saved, count = tensors
        dbias, dweight = _local_sums(saved, dy, *activation)
        dx = None
        if needs_dx:
            sums = torch.stack((dbias, dweight))
            distributed.all_reduce(sums, group=group)
            dx = _input_gradient(saved, dy, sums, count, *activation)
        # The parameters' gradients stay local: averaging them is the data-parallel wrapper's job.
        return dx, dweight, dbias

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise BackendError("SyncBatchNorm has no second derivatives across processes")
