"""What must hold from call to call: running statistics, second derivatives, bits and compiles."""

import pytest
import torch

import normc as nc
from tests import support
from tests.cases.norms import NORMS, SHAPE, assert_trains, for_norms, train
from tests.support import assert_matches, assert_same_bits, randn

UNTRACKED = ["layer", "rms", "channel", "group", "group-last"]


def _tracking(norm, target, training=True):
    def tracked(x, weight, bias, mean, var):
        return norm.traced(x, weight, bias, running_mean=mean, running_var=var, training=training)

    return nc.jit(tracked, target=target)


def _running(channels, device):
    return randn(channels, device=device, seed=3), randn(channels, device=device, seed=4).exp()


def test_the_running_variance_is_unbiased(target, device):
    def tracked(x, mean, var):
        return nc.batch_norm(x, running_mean=mean, running_var=var, momentum=0.1)

    x = torch.tensor([[1.0], [2.0], [3.0], [4.0]], device=device)
    mean, var = torch.zeros(1, device=device), torch.ones(1, device=device)
    assert_matches(nc.jit(tracked, target=target)(x, mean, var), support.batch_norm(x))
    assert mean.item() == pytest.approx(0.25)
    assert var.item() == pytest.approx(0.9 + 0.1 * 5 / 3)


@for_norms(but=UNTRACKED, without_gpu=["instance", "batch-last"])
def test_a_training_step_updates_running_statistics_once(norm, target, device):
    fn, operands = _tracking(norm, target), norm.operands(SHAPE, device)
    x, running = operands[0], _running(SHAPE[1], device)
    expected = running
    for _ in range(2):
        expected = support.running_statistics(x, *expected, per_sample="instance" in norm.name)
        dy = norm.output_gradient(x)
        assert_trains(lambda *trained: fn(*trained, *running), norm.reference, operands, dy)
        assert_matches(running[0], expected[0])
        assert_matches(running[1], expected[1])


@for_norms(but=UNTRACKED, without_gpu=["instance-last", "batch"])
def test_inference_uses_running_statistics_and_leaves_them(norm, target, device):
    (x, weight, bias), running = norm.operands(SHAPE, device), _running(SHAPE[1], device)
    y = _tracking(norm, target, training=False)(x, weight, bias, *running)
    assert_matches(y, support.inference_norm(x, *running, weight, bias))
    assert_same_bits(torch.stack(running), torch.stack(_running(SHAPE[1], device)))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("batch", (1, 6)), ("batch-last", (1, 6, 1, 1)), ("instance", (3, 6, 1))],
)
def test_training_on_one_value_per_channel_is_refused(name, shape, target, device):
    norm, running = NORMS[name], _running(6, device)
    for fn, state in ((norm.jit(target), ()), (_tracking(norm, target), running)):
        with pytest.raises(ValueError, match="per channel"):
            fn(*norm.operands(shape, device), *state)
    assert_same_bits(torch.stack(running), torch.stack(_running(6, device)))


def test_a_symbolic_batch_of_one_value_per_channel_is_refused(target, device):
    g = nc.Graph()
    g.output(nc.batch_norm(g.input("x", ("batch", 6), "float32")))
    with pytest.raises(ValueError, match="per channel"):
        nc.compile(g, target=target)(randn(1, 6, device=device))


@for_norms(without_gpu=["rms", "group-last"])
def test_second_derivatives_include_the_weight(norm, target, device):
    operands = [t.requires_grad_() for t in norm.operands((2, 4, 3), device, torch.float64)]
    torch.manual_seed(0)
    assert torch.autograd.gradgradcheck(norm.jit(target), operands, fast_mode=True)


def test_add_and_rms_norm_give_the_same_bits_at_once_and_in_chunks(target, device):
    def add_norm(x, residual, weight):
        h = x + residual
        return nc.rms_norm(h, weight), h

    fn = nc.jit(add_norm, target=target, batch_invariant=True)
    # An odd width puts a chunk's rows at other alignments than they have in the whole.
    width = 4099 if target == "cuda" else 67
    x, residual = (randn(4096, width, device=device, seed=seed) for seed in (0, 1))
    weight = randn(width, device=device, seed=2)
    y, h = fn(x, residual, weight)
    pairs = zip(x.split(255), residual.split(255), strict=True)
    ys, hs = zip(*(fn(a.clone(), b.clone(), weight) for a, b in pairs), strict=True)
    assert_same_bits(torch.cat(ys), y)
    assert_same_bits(torch.cat(hs), h)
    assert_matches(y, support.rms_norm(h, weight))


@for_norms(but=["batch", "batch-last"], without_gpu=["group-last"])
def test_a_sample_has_the_same_output_and_dx_alone_and_in_a_batch(norm, target, device):
    fn = norm.jit(target, batch_invariant=True)
    x, *parameters = norm.operands((150, 30, 33, 31) if target == "cuda" else (9, 6, 9, 7), device)
    dy = norm.output_gradient(x)
    y, dx, _, _ = assert_trains(fn, norm.reference, (x, *parameters), dy)
    y_alone, dx_alone, _, _ = train(fn, (x[-1:].clone(), *parameters), dy[-1:].clone())
    assert_same_bits(y_alone, y[-1:])
    assert_same_bits(dx_alone, dx[-1:])


def test_a_sample_shaped_parameter_leaves_dx_batch_invariant(target, device):
    x, dy = (support.channels_last(randn(4, 32, 16, 16, device=device, seed=i)) for i in (0, 1))
    position = randn(16, 16, 32, device=device, seed=2).permute(2, 0, 1)

    def first_dx(batch):
        g = nc.Graph()
        p = g.input("position", (32, 16, 16), "float32")
        g.output(nc.group_norm(g.input("x", (batch, 32, 16, 16), "float32"), 4) * p)
        backward = nc.compile(nc.vjp(g), target=target, batch_invariant=True)
        return backward(position, x[:batch], dy[:batch])[1][0]

    support.assert_same_bits(first_dx(1), first_dx(4))


def test_batch_statistics_refuse_to_be_batch_invariant(target, device):
    norm = NORMS["batch"]
    with pytest.raises(nc.NormcError, match="batch_invariant"):
        norm.jit(target, batch_invariant=True)(*norm.operands(SHAPE, device))


def test_a_hundred_lengths_cost_at_most_four_compiles(target, device, tmp_path, monkeypatch):
    monkeypatch.setenv("NORMC_CACHE_DIR", str(tmp_path))
    fn = nc.jit(lambda x, weight: nc.rms_norm(x, weight), target=target)
    x, weight = randn(1100, 128, device=device), randn(128, device=device, seed=1)
    expected = support.rms_norm(x, weight)
    before = nc.cache_info().compiles
    # Steps of 11 still meet every remainder modulo 8.
    for length in range(1000, 1101, 11 if target == "emulator" else 1):
        assert_matches(fn(x[:length], weight), expected[:length])
    assert nc.cache_info().compiles - before <= 4
