"""Arguments that are absent, of mixed dtypes, oddly named, or wrong."""

import pytest
import torch

import normc as nc
from tests import support
from tests.cases.norms import SHAPE, assert_trains, for_norms
from tests.support import assert_matches, randn


@for_norms(without_gpu=["layer"])
def test_a_weight_without_a_bias(norm, target, device):
    x, weight, _ = norm.operands(SHAPE, device)
    fn = nc.jit(lambda x, weight: norm.traced(x, weight), target=target)
    assert_trains(fn, norm.reference, (x, weight), norm.output_gradient(x))


@for_norms(without_gpu=["group-last"])
def test_a_bias_without_a_weight(norm, target, device):
    x, _, bias = norm.operands(SHAPE, device)
    fn = nc.jit(lambda x, bias: norm.traced(x, None, bias), target=target)
    dy = norm.output_gradient(x)
    assert_trains(fn, lambda x, bias: norm.reference(x, None, bias), (x, bias), dy)


# RMS norm has no bias, and adding a float32 one promotes the result.
@for_norms(but=["rms"], without_gpu=["layer", "batch-last"])
def test_bfloat16_data_with_float32_parameters(norm, target, device):
    operands = x, _, _ = norm.operands(SHAPE, device, torch.bfloat16, torch.float32)
    assert_trains(norm.jit(target), norm.reference, operands, norm.output_gradient(x))


def test_rms_norm_keeps_the_dtype_of_x_beside_a_float32_weight(target, device):
    x, weight = randn(5, 40, dtype=torch.bfloat16, device=device), randn(40, device=device, seed=1)
    y = nc.jit(lambda x, weight: nc.rms_norm(x, weight), target=target)(x, weight)
    assert y.dtype == torch.bfloat16
    assert_matches(y, support.rms_norm(x, weight))


def test_a_name_is_never_code(target, device):
    names = ["int", "threadIdx", "größe", "a*/b", "a__b", "a\n#error", "a\\", "9", "rstd", "sqrtf"]
    g = nc.Graph()
    first, *others = (g.input(name, (3, 8), "float32") for name in names)
    # Each has its own factor, so two names that became one variable would show.
    g.output(nc.layer_norm(sum((x * (i + 2) for i, x in enumerate(others)), first)))
    arrays = {name: randn(3, 8, device=device, seed=i) for i, name in enumerate(names)}
    total = sum(x.double() * (i + 1) for i, x in enumerate(arrays.values()))
    assert_matches(nc.compile(g, target=target)(**arrays), support.layer_norm(total))


def _refusal(argument, fn, *operands):
    """The error that the call raises, which must name the argument."""
    with pytest.raises(nc.NormcError, match=rf"\b{argument}\b") as caught:
        fn(*operands)
    assert isinstance(caught.value, ValueError | TypeError)
    return caught.value


@pytest.mark.parametrize("groups", [4, 12, 0, -2])
def test_groups_must_divide_the_channels(groups, target, device):
    fn = nc.jit(lambda x: nc.group_norm(x, groups), target=target)
    error = _refusal("groups", fn, randn(*SHAPE, device=device))
    assert isinstance(error, ValueError)
    assert str(groups) in str(error) and "6" in str(error)


@for_norms()
@pytest.mark.parametrize("length", [1, 5, 8])
def test_a_weight_of_the_wrong_length_is_refused(norm, length, target, device):
    x, _, bias = norm.operands(SHAPE, device)
    error = _refusal("weight", norm.jit(target), x, torch.ones(length, device=device), bias)
    assert isinstance(error, ValueError)


@for_norms()
def test_a_wrong_weight_is_refused_after_a_good_call(norm, target, device):
    x, weight, bias = norm.operands(SHAPE, device)
    jitted = norm.jit(target)
    for fn in (jitted.compiled(x, weight, bias), jitted):
        fn(x, weight, bias)
        _refusal("weight", fn, x, weight[:-1], bias)


@for_norms()
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64, torch.bool], ids=str)
def test_an_integer_x_is_refused(norm, dtype, target, device):
    x, weight, bias = norm.operands(SHAPE, device)
    assert isinstance(_refusal("x", norm.jit(target), x.to(dtype), weight, bias), TypeError)


@for_norms()
def test_a_weight_on_another_device_is_refused_before_and_after_a_good_call(norm, target, device):
    fn, (x, weight, bias) = norm.jit(target), norm.operands(SHAPE, device)
    elsewhere = weight.to("cpu" if device.type == "cuda" else "meta")
    _refusal("weight", fn, x, elsewhere, bias)
    fn(x, weight, bias)
    _refusal("weight", fn, x, elsewhere, bias)
