"""What a result is judged by: float64 references, tolerances, and seeded inputs to feed them.

The references take two passes and use only elementary torch ops, never torch's own norms, which
are wrong on some of the hard cases. They take tensors of any dtype on any device, return float64,
have normc's signatures, and can be differentiated (see `gradients`).
"""

import numpy as np
import torch

RELATIVE_ERROR = {torch.float32: 1e-5, torch.float64: 1e-12}
ROUNDING_MARGIN = 1.5
# torch.testing.assert_close's defaults, as (rtol, atol).
ELEMENT_TOLERANCE = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


def randn(*shape, dtype=torch.float32, device="cpu", seed=0):
    """Standard normal values, the same on every device. Give each operand its own seed."""
    values = torch.randn(shape, device="cpu", generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype)


def channels_last(x):
    """A copy of `x`, of any rank, whose axis 1 is innermost in memory."""
    return x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


def as_tensor(array):
    """A torch tensor, outside autograd, with the dtype and values of a torch or NumPy array."""
    if isinstance(array, torch.Tensor):
        return array.detach()
    array = np.asarray(array)
    if array.dtype.name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"):
        return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))
    return torch.from_numpy(array.copy())


def normalize(x, axes, *, eps=1e-5, center=True):
    x = x.double()
    if center:
        x = x - x.mean(axes, keepdim=True)
    return x / ((x * x).mean(axes, keepdim=True) + eps).sqrt()


def layer_norm(x, weight=None, bias=None, *, axes=-1, eps=1e-5):
    return _scale_and_shift(normalize(x, axes, eps=eps), weight, bias, axes)


def rms_norm(x, weight=None, *, axes=-1, eps=1e-6):
    return _scale_and_shift(normalize(x, axes, eps=eps, center=False), weight, None, axes)


def group_norm(x, groups, weight=None, bias=None, *, eps=1e-5, channel_axis=1):
    grouped = x.movedim(channel_axis, 1).unflatten(1, (groups, -1))
    y = normalize(grouped, tuple(range(2, grouped.ndim)), eps=eps)
    return _scale_and_shift(y.flatten(1, 2).movedim(1, channel_axis), weight, bias, channel_axis)


def instance_norm(x, weight=None, bias=None, *, eps=1e-5, channel_axis=1):
    y = normalize(x, _axes_but(x, 0, channel_axis), eps=eps)
    return _scale_and_shift(y, weight, bias, channel_axis)


def batch_norm(x, weight=None, bias=None, *, eps=1e-5, channel_axis=1):
    y = normalize(x, _axes_but(x, channel_axis), eps=eps)
    return _scale_and_shift(y, weight, bias, channel_axis)


def inference_norm(x, mean, var, weight=None, bias=None, *, eps=1e-5, channel_axis=1):
    """Batch or instance norm from its running statistics."""
    mean, var = (_along(statistic, x, channel_axis) for statistic in (mean, var))
    return _scale_and_shift((x.double() - mean) / (var + eps).sqrt(), weight, bias, channel_axis)


def running_statistics(x, mean, var, *, momentum=0.1, channel_axis=1, per_sample=False):
    """The running mean and variance after a batch norm of `x`, or an instance norm (per_sample)."""
    x = x.double().movedim(channel_axis, 1)
    axes = _axes_but(x, 0, 1) if per_sample else _axes_but(x, 1)
    batch_mean = x.mean(axes, keepdim=True)
    count = x.numel() // batch_mean.numel()
    batch_var = (x - batch_mean).square().sum(axes, keepdim=True) / (count - 1)
    return tuple(
        (1 - momentum) * old.double() + momentum * new.mean(0).flatten()
        for old, new in ((mean, batch_mean), (var, batch_var))
    )


def gradients(reference, inputs, output_gradients):
    """The float64 gradients of `reference(*inputs)`, one for each input."""
    leaves = [x.detach().double().requires_grad_() for x in inputs]
    if isinstance(output_gradients, torch.Tensor):
        output_gradients = [output_gradients]
    return torch.autograd.grad(reference(*leaves), leaves, [dy.double() for dy in output_gradients])


def assert_accurate(actual, exact):
    """Holds the relative L2 error: the tolerance for gradients, and for results of any scale.

    That is 1e-5 for float32, and for narrower dtypes 1.5 times the error of rounding `exact`.
    NaNs and infinities must be where `exact` has them.
    """
    actual, exact, dtype = _in_float64(actual, exact)
    finite = exact.isfinite()
    torch.testing.assert_close(actual[~finite], exact[~finite], rtol=0, atol=0, equal_nan=True)
    actual, exact = actual.where(finite, 0), exact.where(finite, 0)
    if dtype in RELATIVE_ERROR:
        allowed = RELATIVE_ERROR[dtype] * exact.norm()
    else:
        allowed = ROUNDING_MARGIN * (exact.to(dtype).double() - exact).norm()
    error = (actual - exact).norm()
    assert error <= allowed, (
        f"{dtype}: L2 error {error:.3g}, allowed {allowed:.3g}, of a norm of {exact.norm():.3g}"
    )


def assert_matches(actual, exact):
    """As `assert_accurate`, and element by element too: for unit-scale forward results."""
    assert_accurate(actual, exact)
    actual, exact, dtype = _in_float64(actual, exact)
    rtol, atol = ELEMENT_TOLERANCE[dtype]
    torch.testing.assert_close(actual, exact, rtol=rtol, atol=atol, equal_nan=True)


def assert_cancels(actual, terms):
    """Holds a result that is exactly zero in theory, being a sum of terms of size `terms`."""
    largest = as_tensor(actual).double().abs().max()
    allowed = RELATIVE_ERROR[torch.float32] * terms
    assert largest <= allowed, f"{largest:.3g} is left of terms of size {terms:.3g}"


def assert_same_bits(actual, expected):
    """Equal in dtype, shape and every bit, NaNs and signed zeros included."""
    actual, expected = as_tensor(actual), as_tensor(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    differing = (actual.view(bits) != expected.to(actual.device).view(bits)).sum()
    assert differing == 0, f"{differing} of {actual.numel()} elements differ"


def _in_float64(actual, exact):
    actual, exact = as_tensor(actual), as_tensor(exact)
    assert actual.shape == exact.shape, f"shape {actual.shape}, expected {exact.shape}"
    return actual.double(), exact.to(actual.device, torch.float64), actual.dtype


def _axes_but(x, *kept):
    return tuple(sorted(set(range(x.ndim)) - {axis % x.ndim for axis in kept}))


def _along(parameter, x, axes):
    """`parameter` in float64, shaped to broadcast along `axes` of `x`."""
    others = _axes_but(x, *([axes] if isinstance(axes, int) else axes))
    return parameter.double().reshape([1 if i in others else n for i, n in enumerate(x.shape)])


def _scale_and_shift(y, weight, bias, axes):
    if weight is not None:
        y = y * _along(weight, y, axes)
    if bias is not None:
        y = y + _along(bias, y, axes)
    return y
