"""Operands that are not where a fast path expects them: misaligned, strided, or in mixed orders."""

import pytest
import torch

import normc as nc
from tests import support
from tests.cases.norms import SHAPE, assert_trains, for_norms
from tests.support import assert_matches, assert_same_bits, channels_last, randn

# Every run of it fills whole vectors, so aligned operands take the fastest path.
VECTOR_SHAPE = (2, 16, 2, 32)
MARGIN = 64


def _among_nans(tensor, shift=0):
    """A copy of a dense tensor, `shift` elements off alignment, and the buffer around it."""
    buffer = tensor.new_full((tensor.numel() + 2 * MARGIN,), torch.nan)
    return buffer.as_strided(tensor.shape, tensor.stride(), MARGIN + shift).copy_(tensor), buffer


@for_norms()
def test_nothing_outside_the_operands_is_used_or_written(norm, target, device):
    originals = norm.operands(SHAPE, device)
    operands = [_among_nans(operand)[0] for operand in originals]
    out, buffer = _among_nans(torch.full_like(originals[0], torch.nan))
    norm.jit(target).compiled(*operands)(*operands, out=out)
    assert_matches(out, norm.reference(*originals))
    assert buffer.isnan().sum() == 2 * MARGIN
    for operand, original in zip(operands, originals, strict=True):
        assert_same_bits(operand, original)


@for_norms(without_gpu=["layer", "group-last"])
def test_a_misaligned_operand_after_an_aligned_call(norm, target, device):
    fn, aligned = norm.jit(target), norm.operands(VECTOR_SHAPE, device, torch.float16)
    x, weight, bias = aligned
    shifted_x, shifted_weight = (_among_nans(operand, shift=1)[0] for operand in (x, weight))
    for operands in (aligned, (shifted_x, weight, bias), (x, shifted_weight, bias), aligned):
        assert_matches(fn(*operands), norm.reference(*aligned))


@for_norms(without_gpu=["layer"])
def test_a_misaligned_output_gradient_after_an_aligned_one(norm, target, device):
    fn, operands = norm.jit(target), norm.operands(VECTOR_SHAPE, device, torch.float16)
    dy = norm.output_gradient(operands[0])
    assert_trains(fn, norm.reference, operands, dy)
    assert_trains(fn, norm.reference, operands, _among_nans(dy, shift=1)[0])


def test_rms_norm_takes_a_slice_of_packed_heads(target, device):
    x, weight = randn(2, 12, 128, device=device)[:, 4:8], randn(128, device=device, seed=1)
    assert x.stride() == (1536, 128, 1)
    y = nc.jit(lambda x, weight: nc.rms_norm(x, weight), target=target)(x, weight)
    assert_matches(y, support.rms_norm(x, weight))


@for_norms(without_gpu=["batch-last"])
def test_a_view_with_gaps_on_every_axis_after_a_dense_call(norm, target, device):
    fn, (x, weight, bias) = norm.jit(target), norm.operands(SHAPE, device)
    nans = norm.arrange(x.new_full([2 * size for size in SHAPE], torch.nan))
    for view in (x, nans[::2, ::2, ::2, ::2].copy_(x)):
        assert_matches(fn(view, weight, bias), norm.reference(x, weight, bias))


@pytest.mark.gpu
@for_norms()
@pytest.mark.parametrize("view", ["dense", "sliced", "permuted", "broadcast"])
def test_views_are_not_copied(norm, view):
    x, weight, bias = norm.operands((8, 64, 64, 64), "cuda")
    x = {
        "dense": x,
        "sliced": x[::2],
        "permuted": x.transpose(2, 3),
        "broadcast": x[:1].expand_as(x),
    }[view]
    fn = norm.jit("cuda")
    fn(x, weight, bias)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    y = fn(x, weight, bias)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < 1.5 * y.nbytes
    assert_matches(y, norm.reference(x, weight, bias))


@for_norms(without_gpu=["layer"])
def test_an_output_gradient_with_gaps(norm, target, device):
    shape = (4, 8) if norm.parameter_axis == -1 else (4, 6, 8)
    dy = randn(*shape[:-1], 16, device=device, seed=2)[..., ::2]
    assert_trains(norm.jit(target), norm.reference, norm.operands(shape, device), dy)


# Instance and batch norm's gradients cancel here, so they have a test of their own.
@for_norms(but=["instance", "instance-last", "batch", "batch-last"], without_gpu=["rms", "group"])
def test_the_broadcast_output_gradient_of_a_sum(norm, target, device):
    dy = torch.ones((), device=device).expand(SHAPE)
    assert_trains(norm.jit(target), norm.reference, norm.operands(SHAPE, device), dy)


@for_norms(but=["group-last", "instance-last", "batch-last"], without_gpu=["group"])
@pytest.mark.parametrize("arrange_x", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("arrange_dy", [torch.Tensor.contiguous, channels_last])
def test_x_and_dy_in_any_pair_of_layouts(norm, arrange_x, arrange_dy, target, device):
    x, weight, bias = norm.operands((2, 4, 3, 3), device)
    x, dy = arrange_x(x), arrange_dy(norm.output_gradient(x))
    y, dx, _, _ = assert_trains(norm.jit(target), norm.reference, (x, weight, bias), dy)
    assert y.stride() == dx.stride() == x.stride()
