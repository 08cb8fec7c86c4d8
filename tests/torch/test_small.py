"""Which small norms go to torch's own op."""

import contextlib
import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normc.torch as nt
from normc.torch import fallback, functional, small
from tests.support import channels_last
from tests.torch.test_modules import CASES, every_module, pair
from tests.torch.test_tracers import Tape
from tests.torch.twins import assert_twins, compiled, wide_strides


@pytest.fixture(autouse=True)
def kernels(kernels_at_any_size, monkeypatch):
    """Turns the rule on for every kind of norm, and lists the calls that it leaves to normc."""
    monkeypatch.setattr(small, "ENABLED", True)
    monkeypatch.setattr(small, "CPU_LIMITS", dict.fromkeys(small.GPU_LIMITS, 2**18))
    calls, takes = [], functional.normc_takes
    monkeypatch.setattr(functional, "normc_takes", lambda *args: calls.append(1) or takes(*args))
    return calls


@every_module
def test_a_small_module_trains_by_torchs_op(case, kernels, leaf, device):
    module, original = pair(case, device)
    module.momentum = original.momentum = 0.25
    for training in (True, True, False):
        assert_twins(module.train(training), original.train(training), leaf(*case[3]))
    assert not kernels


@every_module
def test_under_autocast_the_dtype_is_torchs(case, leaf, device):
    module, original = pair(case, device, torch.float32)
    x = leaf(*case[3], dtype=torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        y = module(x)
        assert y.dtype is original(x).dtype
    y.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("module", "shape", "by_torch"),
    [
        (nt.BatchNorm2d(8), (2, 8, 3, 5), True),
        (nt.BatchNorm2d(8).eval(), (2, 8, 3, 5), True),
        (nt.BatchNorm3d(8), (2, 8, 2, 3, 5), True),
        (nt.GroupNorm(2, 8), (2, 8, 3, 5), False),
        (nt.InstanceNorm2d(8), (2, 8, 3, 5), False),
        (nt.LayerNorm(5), (2, 8, 3, 5), False),
    ],
)
def test_channels_last_stays(module, shape, by_torch, dtype, kernels, leaf, device):
    x = channels_last(leaf(*shape, dtype=dtype if by_torch else torch.float32))
    assert wide_strides(copy.deepcopy(module).to(device)(x)) == wide_strides(x)
    assert bool(kernels) != by_torch


def test_a_transposed_input_gives_torchs_strides(kernels, leaf, device):
    module, original = pair(CASES[0], device)
    assert_twins(module, original, leaf(3, 2, 8).detach().transpose(0, 1).requires_grad_())
    assert not kernels


def test_above_the_limit_normcs_kernels_run(leaf, monkeypatch):
    x = leaf(128, 256)
    for limit in (x.numel(), x.numel() - 1):
        for limits in (small.CPU_LIMITS, small.GPU_LIMITS):
            monkeypatch.setitem(limits, "layer_norm", limit)
        assert ("Normc" in nt.layer_norm(x, (256,)).grad_fn.name()) == (limit < x.numel())


def test_an_activation_keeps_normcs_kernels(leaf):
    assert "Normc" in nt.layer_norm(leaf(2, 8), (8,), activation="relu").grad_fn.name()


@pytest.mark.parametrize(
    ("kind", "shape", "size", "fits"),
    [
        ("layer_norm", (16, 197, 384), 384, True),
        ("layer_norm", (256, 197, 768), 768, False),
        ("layer_norm", (200_000, 32), 32, False),  # short rows
        ("group_norm", (2, 320, 64, 64), 10 * 64 * 64, True),
        ("group_norm", (1, 64, 128, 128), 64 * 128 * 128, False),  # one large group
        ("batch_norm", (16, 256, 56, 56), 16 * 56 * 56, True),
        ("batch_norm", (16, 3, 224, 224), 16 * 224 * 224, False),
    ],
)
def test_on_a_gpu_the_shape_of_the_groups_counts(kind, shape, size, fits):
    assert small._fits(torch.empty(shape, device="meta"), size, small.GPU_LIMITS[kind]) == fits


def test_a_cumulative_average_and_a_lone_bias_stay_with_normc(kernels, leaf, device):
    module, original = pair(CASES[6], device)
    assert_twins(module, original, leaf(5, 4))
    nt.group_norm(leaf(2, 4, 3), 2, None, leaf(4)).sum().backward()
    nt.layer_norm(leaf(2, 4, dtype=torch.bfloat16), (4,), None, leaf(4).float()).sum().backward()
    assert len(kernels) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd_a_gpu_runs_normcs_kernels(mode, kernels, leaf):
    with mode():
        nt.layer_norm(leaf(2, 8), (8,))
    assert kernels


def test_on_a_gpu_a_custom_forward_counts_as_training(monkeypatch):
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            limits.append(small.limit_for("layer_norm", x, None, None))
            return x + 1

    x, limits = torch.ones(1, requires_grad=True), []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    Asks.apply(x)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            limits.append(small.limit_for("layer_norm", x, None, None))
    assert limits == [small.GPU_LIMITS["layer_norm"]] * 2 + [0, 0]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, lambda: FlopCounterMode(display=False), Tape]
)
def test_a_checkpoint_recomputes_what_it_first_ran(mode, reentrant, kernels, leaf, device):
    """The mode is active only in forward, and the first norm needs no gradient."""
    bare = nn.LayerNorm(8, elementwise_affine=False)
    original = nn.Sequential(bare, nn.Linear(8, 8), nn.LayerNorm(8)).to(device, torch.float64)
    model, x, results = nt.convert(copy.deepcopy(original)), leaf(3, 8), []
    for each in (model, original):
        with mode():
            y = checkpoint(lambda x, m=each: m(x.detach()) * x, x, use_reentrant=reentrant)
        y.sum().backward()
        results.append([p.grad for p in each.parameters()])
    assert_close(*results)
    assert not kernels or (reentrant and mode is Tape)


def test_a_mode_sees_normcs_operator(leaf):
    x = leaf(2, 8)
    with Tape() as tape:
        nt.layer_norm(x, (8,))
    assert any("normc" in str(step[0]) for step in tape.steps)


def test_the_backend_takes_a_small_norm(leaf, device, graphs, monkeypatch):
    monkeypatch.setattr(functional, "normc_takes", fallback.normc_takes)
    module, original = pair(CASES[0], device)
    assert_twins(compiled(module), original, leaf(2, 3, 8))
    assert [norm.reason for norm in nt.report()] == [None]


def test_the_environment_turns_the_rule_off():
    script = "from normc.torch import small; assert not small.ENABLED"
    assert os.environ["NORMC_SMALL_NORMS"] == "normc"
    subprocess.run([sys.executable, "-c", script], check=True)
