"""Dropout's mask follows from the seed and the position, and from nothing else."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import normc as nc
from normc.ir.philox import philox
from tests import support
from tests.support import randn


def drop(x, seed, p=0.25):
    return nc.dropout(x, p, seed)


def reference(shape, seed):
    return nc.jit(drop, target="numpy")(torch.ones(shape), torch.tensor([seed]))


def test_philox_gives_its_published_answers():
    assert philox([0] * 4, [0, 0]) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones = 0xFFFFFFFF
    assert philox([ones] * 4, [ones] * 2) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@pytest.mark.parametrize("shape", [(6, 64), (5, 21), (2, 8, 3, 4)])
@pytest.mark.parametrize("width", [None, 1, 2, 4, 16])
def test_the_mask_is_the_same_on_any_target_schedule_and_layout(shape, width, target, device):
    schedule = width and nc.Schedule().vectorize(width)
    fn, seed = nc.jit(drop, target=target, schedule=schedule), -(2**62) - 12345
    x = torch.ones(shape, dtype=torch.float16, device=device)
    for laid_out in (x, support.channels_last(x))[: 1 + (len(shape) > 2)]:
        y = fn(laid_out, torch.tensor([seed], device=device))
        assert torch.equal(y.cpu(), reference(shape, seed).half())


def test_seeds_and_streams_are_independent_and_have_the_rate_asked_for():
    fn = nc.jit(lambda x, seed: (drop(x, seed), drop(x, seed)), target="cpu")
    masks = [y == 0 for seed in (0, 1, 2**32) for y in fn(torch.ones(400, 512), torch.tensor(seed))]
    masks += [masks[0].roll(1, axis) for axis in (0, 1)]
    rows = torch.stack(masks).flatten(1).float()
    assert (rows.mean(1) - 0.25).abs().max() < 0.004
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 0.01


def test_p_is_an_argument_from_0_to_1(target, device):
    fn, seed = nc.jit(drop, target=target), torch.tensor([3], device=device)
    x = randn(4, 32, device=device).requires_grad_()
    for p, factor in ((0.0, 1), (1.0, 0)):
        y = fn(x, seed, p)
        assert torch.equal(y, x * factor)
        assert (torch.autograd.grad(y.sum(), x)[0] == factor).all()
    for p in (-0.1, 1.1, float("nan")):
        with pytest.raises(ValueError, match="expected a probability"):
            fn(x, seed, p)


def test_backward_saves_no_mask_and_agrees_with_a_checkpoint(target, device):
    fn = nc.jit(lambda x, seed: nc.rms_norm(drop(x, seed)), target=target)
    x = randn(8, 64, device=device).requires_grad_()

    def step(x):
        return fn(x, torch.randint(2**62, (1,), device=device))

    gradients = []
    for run in (step, lambda x: checkpoint(step, x, use_reentrant=False)):
        torch.manual_seed(0)
        y = run(x)
        if run is step:
            assert sorted(t.numel() for t in y.grad_fn.saved_tensors) == [1, 8, x.numel()]
        gradients += torch.autograd.grad(y, x, x.detach().cos())
        assert torch.equal(gradients[-1] == 0, y == 0)
    assert torch.equal(*gradients)


@pytest.mark.gpu
def test_a_cuda_graph_draws_a_new_mask_at_each_replay():
    fn, x = nc.jit(drop), torch.ones(8, 64, device="cuda")
    fn(x, torch.randint(2**62, (1,), device="cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fn(x, seed := torch.randint(2**62, (1,), device="cuda"))
    seeds = set()
    for _ in range(3):
        graph.replay()
        seeds.add(seed.item())
        assert torch.equal(y.cpu(), reference(x.shape, seed.item()))
    assert len(seeds) == 3
