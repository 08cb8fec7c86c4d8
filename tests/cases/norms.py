"""Every norm in every layout, in one form, so that a case can be held for all of them."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import normc as nc
from tests import support

GROUPS = 2


@dataclass(frozen=True)
class Norm:
    """A norm of an x whose axes are batch, channels and space, and the layout to give x."""

    name: str
    # Of a library, x, weight, bias and keywords: normc and the references share their signatures.
    apply: Callable
    parameter_axis: int = 1
    channels_last: bool = False

    def traced(self, x, weight=None, bias=None, **keywords):
        return self.apply(nc, x, weight, bias, **keywords)

    def reference(self, x, weight=None, bias=None, **keywords):
        return self.apply(support, x, weight, bias, **keywords)

    def jit(self, target, **options):
        """A function of x, weight and bias."""
        return nc.jit(
            lambda x, weight, bias: self.traced(x, weight, bias), target=target, **options
        )

    def arrange(self, x):
        return support.channels_last(x) if self.channels_last else x.contiguous()

    def operands(self, shape, device, dtype=torch.float32, parameter_dtype=None):
        """Random x, weight and bias."""
        x = self.arrange(support.randn(*shape, dtype=dtype, device=device))
        weight, bias = support.randn(2, shape[self.parameter_axis], device=device, seed=1) / 4
        return x, *(p.to(parameter_dtype or dtype, copy=True) for p in (1 + weight, bias))

    def output_gradient(self, x):
        return self.arrange(support.randn(*x.shape, dtype=x.dtype, device=x.device, seed=2))


def _layer(library, x, weight, bias, **keywords):
    return library.layer_norm(x, weight, bias, **keywords)


def _rms(library, x, weight, bias, **keywords):
    y = library.rms_norm(x, weight, **keywords)
    return y if bias is None else y + bias


def _channel(library, x, weight, bias, **keywords):
    return library.layer_norm(x, weight, bias, axes=1, **keywords)


def _group(library, x, weight, bias, **keywords):
    return library.group_norm(x, GROUPS, weight, bias, **keywords)


def _instance(library, x, weight, bias, **keywords):
    return library.instance_norm(x, weight, bias, **keywords)


def _batch(library, x, weight, bias, **keywords):
    return library.batch_norm(x, weight, bias, **keywords)


NORMS = {
    norm.name: norm
    for norm in (
        Norm("layer", _layer, parameter_axis=-1),
        Norm("rms", _rms, parameter_axis=-1),
        Norm("channel", _channel),
        Norm("group", _group),
        Norm("group-last", _group, channels_last=True),
        Norm("instance", _instance),
        Norm("instance-last", _instance, channels_last=True),
        Norm("batch", _batch),
        Norm("batch-last", _batch, channels_last=True),
    )
}
# Most tests use this shape and float32, and so share their kernels. No run fills its vectors.
SHAPE = (3, 6, 5, 7)
# Groups of 2 MB or more, which no block or cluster holds, and parameter sums across many blocks.
SPLIT_SHAPE = (1, 8, 512, 1024)


def for_norms(*, but=(), without_gpu=None):
    """Parametrizes `norm` over all norms `but` some.

    The host targets are slow to build kernels, so a test that needs its own names a few norms
    to run `without_gpu`.
    """
    names = [name for name in NORMS if name not in but]
    if without_gpu is not None and not torch.cuda.is_available():
        names = without_gpu
    return pytest.mark.parametrize("norm", [NORMS[name] for name in names], ids=names)


def train(fn, operands, dy):
    """The output of `fn` and the gradient of each operand, through autograd."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    y = fn(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def assert_trains(fn, reference, operands, dy):
    """Holds the output and every gradient to the reference, and returns them."""
    y, *gradients = train(fn, operands, dy)
    assert y.dtype == operands[0].dtype
    support.assert_matches(y, reference(*operands))
    exact = support.gradients(reference, operands, dy)
    for gradient, expected, operand in zip(gradients, exact, operands, strict=True):
        assert gradient.dtype == operand.dtype
        support.assert_accurate(gradient, expected)
    return y, *gradients


def stall():
    """Keeps torch's current stream busy for some tens of milliseconds."""
    torch.cuda._sleep(50_000_000)
