"""Values that break the arithmetic of a norm: offsets, overflow, long sums, NaN and zeros."""

import pytest
import torch

import normc as nc
from tests import support
from tests.cases.norms import NORMS, SHAPE, assert_trains, for_norms, train
from tests.support import assert_accurate, assert_cancels, assert_matches, randn


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([40000, 40001, 40002, 40003], [-1.3416, -0.4472, 0.4472, 1.3416]),
        ([1, 2, 3], [-1.2247, 0, 1.2247]),
    ],
    ids=["large-mean", "padding-lanes"],
)
def test_layer_norm_of_a_short_row_is_exact(values, expected, target, device):
    x = torch.tensor(values, dtype=torch.float32, device=device)
    y = nc.jit(lambda x: nc.layer_norm(x), target=target)(x)
    assert y.tolist() == pytest.approx(expected, abs=1e-4)
    assert_matches(y, support.layer_norm(x))


@for_norms()
def test_padding_lanes_do_not_count(norm, target, device):
    x, weight, bias = norm.operands(SHAPE, device)
    # Off centre, a lane of zeros would move the variance as well as the count.
    operands = (x + 2, weight, bias)
    assert_trains(norm.jit(target), norm.reference, operands, norm.output_gradient(x))


@for_norms(but=["rms"])
def test_a_large_mean_does_not_cancel_the_variance(norm, target, device):
    x, weight, bias = norm.operands(SHAPE, device)
    offset = 40000
    x = 4 * x + offset
    y = norm.jit(target)(x, weight, bias)
    # x - mean cancels, and a float32 mean is only so close. E[x²] - mean² would be off by 1.
    rounding = 4 * torch.finfo(torch.float32).eps * offset
    torch.testing.assert_close(y.double(), norm.reference(x, weight, bias), rtol=0, atol=rounding)


def test_rms_norm_of_float16_300s_is_one(target, device):
    x = torch.full((2, 64), 300, dtype=torch.float16, device=device)
    assert (nc.jit(lambda x: nc.rms_norm(x), target=target)(x) == 1).all()


@for_norms(without_gpu=["group-last"])
def test_squares_do_not_overflow_float16(norm, target, device):
    x, weight, bias = norm.operands(SHAPE, device, torch.float16, torch.float32)
    x = 300 * x
    assert_matches(norm.jit(target)(x, weight, bias), norm.reference(x, weight, bias))


def test_batch_norm_of_a_large_constant_is_exactly_zero(target, device):
    x = torch.full((1, 5, 10, 10), 1.2345e9, device=device)
    assert (nc.jit(lambda x: nc.batch_norm(x), target=target)(x) == 0).all()


@for_norms(but=["rms"])
def test_a_large_constant_leaves_exactly_the_bias(norm, target, device):
    x, weight, bias = norm.operands(SHAPE, device)
    x.fill_(1.2345e9)
    y = norm.jit(target)(x, weight, bias)
    assert torch.equal(y.double(), norm.reference(torch.zeros_like(x), weight, bias))


@for_norms()
def test_a_variance_beyond_float32_never_gives_zeros(norm, target, device):
    x, weight, bias = norm.operands(SHAPE, device)
    index_sum = sum(torch.meshgrid(*map(torch.arange, SHAPE), indexing="ij"))
    x.copy_(1e30 * (-1.0) ** index_sum)
    y = norm.jit(target)(x, weight, bias.zero_())
    if not y.isnan().all():
        assert_matches(y, norm.reference(x, weight, bias))


def _uniform(shape, device):
    return torch.rand(shape, device=device, generator=torch.Generator(device).manual_seed(0))


@for_norms(but=["layer", "rms", "channel"], without_gpu=["group", "batch-last"])
def test_long_sums_do_not_drift(norm, target, device):
    x = norm.arrange(_uniform((1, 2, 512, 512), device))
    assert_matches(nc.jit(lambda x: norm.traced(x), target=target)(x), norm.reference(x))


@pytest.mark.gpu
@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, support.channels_last])
def test_sums_of_38_million_values_do_not_drift(arrange, much_gpu_memory):
    x = arrange(_uniform((1, 32, 256, 256, 72), "cuda"))
    assert_matches(nc.jit(lambda x: nc.group_norm(x, 4))(x), support.group_norm(x, 4))


@for_norms()
def test_nan_fills_its_own_group_and_no_other(norm, target, device):
    operands = x, _, _ = norm.operands(SHAPE, device)
    x[1, 2, 3, 4] = torch.nan
    y, *_ = assert_trains(norm.jit(target), norm.reference, operands, norm.output_gradient(x))
    assert 1 < y.isnan().sum() < y.numel()


@for_norms()
@pytest.mark.parametrize("position", [(0, 0, 0, 0), (1, 2, 3, 4)], ids=["pivot", "inside"])
def test_infinity_gives_nan_and_stays_in_its_own_group(norm, position, target, device):
    x, weight, bias = norm.operands(SHAPE, device)
    x[position] = torch.nan
    expected = norm.reference(x, weight, bias)
    others = expected.isfinite()
    x[position] = torch.inf
    y = norm.jit(target)(x, weight, bias)
    assert y[position].isnan()
    assert_matches(y[others], expected[others])


@for_norms(without_gpu=["batch"])
def test_ops_that_compare_do_not_hide_nan(norm, target, device):
    def compare(x):
        y = norm.traced(x)
        return nc.relu(y), nc.leaky_relu(y), nc.clip(y, -1, 1), nc.maximum(y, 0), nc.minimum(y, 0)

    x, _, _ = norm.operands(SHAPE, device)
    x[1, 2, 3, 4] = torch.nan
    y = norm.reference(x)
    expected = y.relu(), y.where(y > 0, y / 100), y.clip(-1, 1), y.clip(min=0), y.clip(max=0)
    for actual, exact in zip(nc.jit(compare, target=target)(x), expected, strict=True):
        assert_matches(actual, exact)


def test_a_maximum_over_a_row_does_not_hide_nan(target, device):
    x = randn(3, 70, device=device)
    x[0, 0] = x[1, 41] = torch.nan
    assert_matches(nc.jit(lambda x: nc.max(x, -1), target=target)(x), x.double().amax(-1))


@for_norms(without_gpu=["rms"])
def test_parameter_gradients_are_summed_in_float32_and_rounded_once(norm, target, device):
    width = 8 if target == "emulator" else 128
    shape = (32768, width) if norm.parameter_axis == -1 else (256, width, 128)
    operands = x, _, _ = norm.operands(shape, device, torch.bfloat16)
    dy = norm.output_gradient(x)
    _, *gradients = train(norm.jit(target), operands, dy)
    exact = support.gradients(norm.reference, operands, dy)
    for gradient, expected in zip(gradients, exact, strict=True):
        assert gradient.dtype == torch.bfloat16
        assert_accurate(gradient, expected)


def test_rms_norm_gives_a_zero_weight_its_gradient(target, device):
    x, weight = torch.tensor([3.0, 4.0], device=device), torch.tensor([0.0, 1.0], device=device)
    fn = nc.jit(lambda x, weight: nc.rms_norm(x, weight), target=target)
    _, _, dweight = assert_trains(fn, support.rms_norm, (x, weight), torch.ones_like(x))
    assert dweight.tolist() == pytest.approx([0.8485, 1.1314], abs=1e-4)


@for_norms()
def test_backward_does_not_divide_by_the_weight(norm, target, device):
    operands = x, weight, _ = norm.operands(SHAPE, device)
    weight[::2] = 0
    assert_trains(norm.jit(target), norm.reference, operands, norm.output_gradient(x))


@pytest.mark.parametrize("name", ["instance", "instance-last", "batch", "batch-last"])
def test_a_constant_output_gradient_cancels(name, target, device):
    norm = NORMS[name]
    operands = x, _, _ = norm.operands(SHAPE, device)
    _, dx, dweight, dbias = train(norm.jit(target), operands, torch.ones_like(x))
    count = x[:, 0].numel()
    assert_cancels(dx, terms=1)
    assert_cancels(dweight, terms=count)
    assert (dbias == count).all()
