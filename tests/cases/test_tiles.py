"""Moments of tiles, merged and given to a norm, stand for those of the whole array."""

import functools

import pytest
import torch

import normc as nc
from tests import support
from tests.support import assert_accurate, assert_matches, randn

TILES = (1, 0, 30, 9)
# For x of shape (2, 8, length): how to take its moments, the norm, and the reference.
NORMS = {
    "group": (
        lambda x, **k: nc.group_moments(x, 2, **k),
        lambda x, **k: nc.group_norm(x, 2, **k),
        lambda x: support.group_norm(x, 2),
    ),
    "batch": (lambda x: nc.moments(x, (0, 2)), nc.batch_norm, support.batch_norm),
    "instance": (nc.moments, nc.instance_norm, support.instance_norm),
    "layer": (nc.moments, nc.layer_norm, support.layer_norm),
    "rms": (nc.moments, nc.rms_norm, support.rms_norm),
    "l2": (nc.moments, nc.l2_norm, lambda x: x / x.norm(dim=-1, keepdim=True)),
}


@pytest.mark.parametrize("name", NORMS)
def test_tiles_in_one_graph_match_the_whole_forward_and_backward(name, target, device):
    measure, norm, reference = NORMS[name]

    @nc.jit(target=target)
    def tiled(tiles):
        moments = nc.merge_moments(*map(measure, tiles))
        return [norm(tile, moments=moments) for tile in tiles]

    x, dy = (randn(2, 8, 40, device=device, seed=seed) + seed for seed in (1, 2))
    y = torch.cat(tiled(x.requires_grad_().split(TILES, 2)), 2)
    assert_matches(y, reference(x.double()))
    assert_accurate(*torch.autograd.grad(y, x, dy), *support.gradients(reference, [x], dy))


def test_a_running_merge_of_masked_tiles_keeps_a_large_mean(target, device):
    measure, norm, _ = (nc.jit(step, target=target) for step in NORMS["group"])
    merge = nc.jit(nc.merge_moments, target=target)
    mask = (torch.arange(40, device=device) > 4).expand(2, 1, 40)
    x = (randn(2, 8, 40, device=device) + 1e5).where(mask, torch.nan)
    tiles = list(zip(x.split(TILES, 2), mask.split(TILES, 2), strict=True))
    moments = functools.reduce(merge, (measure(tile, mask=own) for tile, own in tiles))
    groups = x[..., 5:].double().reshape(2, 2, -1)
    assert isinstance(moments, nc.Moments) and moments.count.tolist() == [[140, 140]] * 2
    assert_accurate(moments.mean, groups.mean(2))
    # Each tile's mean is a float32, whose last bit here is 2**-7.
    torch.testing.assert_close(moments.var.double(), groups.var(2, False), rtol=2**-8, atol=0)
    y = torch.cat([norm(tile, mask=own, moments=moments) for tile, own in tiles], 2)
    exact = torch.nn.functional.pad(support.group_norm(x[..., 5:], 2), (5, 0))
    torch.testing.assert_close(y.double(), exact, rtol=0, atol=2**-6)


def test_moments_that_do_not_fit_are_refused():
    def call(function, *given):
        return nc.jit(function, target="numpy")(*given)

    x = randn(2, 8, 5)
    moments = call(lambda x: nc.group_moments(x, 4), x)
    with pytest.raises(ValueError, match=r"count: got the shape \(2, 4\), expected \(2, 2\)"):
        call(lambda x, m: nc.group_norm(x, 2, moments=m), x, moments)
    with pytest.raises(TypeError, match=r"moments: got tuple, expected \(count, mean, var\)"):
        call(lambda x, m: nc.group_norm(x, 4, moments=m), x, moments[1:])
    with pytest.raises(ValueError, match="merge_moments: count: got the shape"):
        call(lambda x, m: nc.merge_moments(m, nc.moments(x)), x, moments)
    with pytest.raises(ValueError, match="got moments and running statistics"):
        state = {"running_mean": torch.zeros(8), "running_var": torch.ones(8)}
        call(lambda x, s: nc.batch_norm(x, moments=nc.moments(x, (0, 2)), **s), x, state)
