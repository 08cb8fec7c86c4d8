"""Shapes that break indexing and launches: ragged, empty, very tall, very wide and huge."""

import pytest
import torch

import normc as nc
from tests import support
from tests.cases.norms import NORMS, SHAPE, for_norms, train
from tests.support import assert_accurate, assert_matches, assert_same_bits, randn


def test_the_tail_of_a_row_does_not_spill_into_the_next(target, device):
    norm = NORMS["rms"]
    x, weight, _ = norm.operands((7, 769), device, torch.float16)
    # One value from a neighbour would then swamp a row.
    x[1::2] *= 1000
    y = nc.jit(lambda x, weight: nc.rms_norm(x, weight), target=target)(x, weight)
    assert_matches(y, support.rms_norm(x, weight))


def test_batch_norm_takes_131072_samples_of_one_channel(target, device):
    x = randn(131072, 1, device=device)
    assert_matches(nc.jit(lambda x: nc.batch_norm(x), target=target)(x), support.batch_norm(x))


@for_norms(without_gpu=["group-last"])
def test_a_batch_over_65535_launches(norm, target, device):
    x, weight, bias = norm.operands((65537, 2, 2), device)
    # Apart from each other, since a pair of near-equal values has an ill-conditioned norm.
    x.div_(16).add_(torch.arange(4, device=device).view(2, 2))
    assert_matches(norm.jit(target)(x, weight, bias), norm.reference(x, weight, bias))


@pytest.mark.parametrize("width", [16384, 2**24])
def test_add_and_rms_norm_take_one_long_row(width, target, device):
    def add_norm(x, residual, weight):
        h = x + residual
        return nc.rms_norm(h, weight), h

    if target == "emulator":
        width = min(width, 2**19)  # still more than a cluster holds
    x, residual, weight = (randn(1, width, device=device, seed=seed) for seed in range(3))
    y, h = nc.jit(add_norm, target=target)(x, residual, weight[0])
    assert_same_bits(h, x + residual)
    assert_matches(y, support.rms_norm(h, weight[0]))


def test_symbolic_channels_split_into_groups_that_are_no_power_of_two(target, device):
    g = nc.Graph()
    g.output(nc.sum(nc.group_norm(g.input("x", (4, "c", 8), "float32"), 5), 1))
    x = randn(4, 5000, 8, device=device)
    exact = torch.nn.functional.group_norm(x.double(), 5).sum(1)
    assert_accurate(nc.compile(g, target=target)(x), exact)


def test_rms_norm_of_no_rows_is_empty_with_a_zero_weight_gradient(target, device):
    x, weight, _ = NORMS["rms"].operands((3, 0, 2520), device, torch.bfloat16)
    fn = nc.jit(lambda x, weight: nc.rms_norm(x, weight), target=target)
    y, dx, dweight = train(fn, (x, weight), torch.empty_like(x))
    assert y.shape == dx.shape == x.shape
    assert torch.equal(dweight, torch.zeros_like(weight))


@for_norms(without_gpu=["group-last", "batch"])
def test_an_empty_batch_gives_zero_parameter_gradients(norm, target, device):
    operands = x, weight, _ = norm.operands((0, *SHAPE[1:]), device)
    y, dx, dweight, dbias = train(norm.jit(target), operands, torch.empty_like(x))
    assert y.shape == dx.shape == x.shape
    assert torch.equal(dweight, torch.zeros_like(weight))
    assert torch.equal(dbias, torch.zeros_like(weight))


@pytest.mark.gpu
def test_the_last_of_over_2_to_the_32_elements_equal_their_row_run_alone(much_gpu_memory):
    torch.manual_seed(0)
    x = torch.randn(1048577, 4096, dtype=torch.float16, device="cuda")
    checked = [0, 524287, 524288, 1048575, 1048576]  # either side of 2³¹ and 2³² elements
    y = nc.jit(lambda x: nc.layer_norm(x))(x)[checked]
    assert_matches(y, support.layer_norm(x[checked]))
    invariant = nc.jit(lambda x: nc.layer_norm(x), batch_invariant=True)
    assert_same_bits(invariant(x)[-1:], invariant(x[-1:]))


@pytest.mark.gpu
@for_norms(but=["rms", "instance", "instance-last"])
def test_over_2_to_the_32_elements_train(norm, much_gpu_memory):
    # Copies of one sample have its statistics. Its size does not divide 2³², so an index that
    # wraps finds other values.
    operands = sample, weight, bias = norm.operands((1, 48, 63, 64), "cuda", torch.float16)
    sample_dy = norm.output_gradient(sample)
    batch = 2**32 // sample.numel() + 2
    x, dy = (norm.arrange(one.expand(batch, -1, -1, -1)) for one in (sample, sample_dy))
    y = norm.jit("cuda")(x.requires_grad_(), weight, bias)
    (dx,) = torch.autograd.grad(y, x, dy)
    exact_dx, _, _ = support.gradients(norm.reference, operands, sample_dy)
    for i in (0, batch // 2, batch - 1):
        assert_matches(y[i : i + 1], norm.reference(*operands))
        assert_accurate(dx[i : i + 1], exact_dx)
