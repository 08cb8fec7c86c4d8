"""Statistics over a mask: a padded sample gets what it would get alone."""

import random

import pytest
import torch

import normc as nc
from tests import support
from tests.support import assert_accurate, assert_matches, channels_last, randn

LENGTHS = (37, 5, 0, 1, 40)
# Each takes normc or the references, x of shape (samples, 8, time), and parameters of length 8.
NORMS = {
    "layer": lambda m, x, w, b, **k: m.layer_norm(x, w, b, axes=1, **k),
    "rms": lambda m, x, w, b, **k: m.rms_norm(x, w, axes=1, **k),
    "rms over time": lambda m, x, w, b, **k: m.rms_norm(x, axes=(1, 2), **k),
    "group": lambda m, x, w, b, **k: m.group_norm(x, 2, w, b, **k),
    "instance": lambda m, x, w, b, **k: m.instance_norm(x, w, b, **k),
    "batch": lambda m, x, w, b, **k: m.batch_norm(x, w, b, **k),
}


def padded(device, lengths=LENGTHS, dtype=torch.float32, mean=0.0):
    """x with NaN in its padding, and its mask."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None, None]
    x = (randn(len(lengths), 8, max(lengths)) + mean).to(dtype)
    return x.where(mask, torch.nan).to(device), mask.to(device)


def alone(name, x, weight, bias, lengths):
    """The reference on the samples without their padding, and then padded with zeros."""
    samples = [x[i : i + 1, :, :n] for i, n in enumerate(lengths)]
    if name == "batch":
        results = NORMS[name](support, torch.cat(samples, 2), weight, bias).split(lengths, 2)
    else:
        results = [NORMS[name](support, s, weight, bias) if s.numel() else s for s in samples]
    return torch.cat([torch.nn.functional.pad(y, (0, x.shape[2] - y.shape[2])) for y in results])


def check(name, x, mask, lengths, **options):
    weight, bias = (randn(8, dtype=x.dtype, device=x.device, seed=seed) for seed in (1, 2))
    dy = randn(*x.shape, dtype=x.dtype, device=x.device, seed=3).where(mask, torch.nan)
    given = [t.requires_grad_() for t in (x, weight, bias)]
    y = nc.jit(lambda *xs: NORMS[name](nc, *xs[:3], mask=xs[3]), **options)(*given, mask)
    leaves = [t.detach().double().requires_grad_() for t in given]
    exact = alone(name, *leaves, lengths)
    assert_matches(y, exact)
    found = torch.autograd.grad(y, given, dy, allow_unused=True)
    expected = torch.autograd.grad(exact, leaves, dy.double().nan_to_num(), allow_unused=True)
    for ours, theirs in zip(found, expected, strict=True):
        if theirs is not None:
            assert_accurate(ours, theirs)
    assert not y.masked_select(~mask).any() and not found[0].masked_select(~mask).any()


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_a_padded_sample_gets_what_it_would_alone(name, last, target, device):
    x, mask = padded(device, dtype=torch.bfloat16 if last else torch.float32)
    check(name, channels_last(x) if last else x, mask, LENGTHS, target=target)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("name", "sharing"),
    [("group", "split"), ("batch", "split"), ("group", "cluster"), ("batch", "gang")],
)
def test_rows_that_blocks_share_count_only_true_elements(name, sharing, last, target, device):
    lengths = (9000, 70, 0)
    x, mask = padded(device, lengths)
    schedule = getattr(nc.Schedule(), sharing)(4) if target in ("cuda", "emulator") else None
    check(name, channels_last(x) if last else x, mask, lengths, target=target, schedule=schedule)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", ["group", "instance", "batch"])
def test_a_large_mean_loses_nothing_behind_leading_padding(name, last, target, device):
    x, mask = (t.flip(2) for t in padded(device, (3000, 1500, 333), mean=1e5))
    x = channels_last(x) if last else x
    y = nc.jit(lambda x, mask: NORMS[name](nc, x, None, None, mask=mask), target=target)(x, mask)
    exact = alone(name, x.flip(2).double(), None, None, (3000, 1500, 333)).flip(2)
    # The mean itself is a float32, whose last bit here is 2**-7.
    torch.testing.assert_close(y.double(), exact, rtol=0, atol=2**-6)


@pytest.mark.parametrize("seed", range(16))
def test_any_mask_that_broadcasts_selects_the_elements(seed, target, device):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 8, 33]) for _ in range(rng.randint(1, 4))]
    axes = tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    own = [rng.choice([1, n, n]) for n in shape][rng.randint(0, 1) :]
    mask, center = (randn(*own, seed=seed, device=device) > -0.3), rng.random() < 0.7
    x = randn(*shape, dtype=torch.float64, device=device).where(mask, torch.inf)
    x = x.permute(*reversed(range(x.ndim))).contiguous().permute(*reversed(range(x.ndim)))

    def exact(x):
        def mean(v):
            count = mask.expand(shape).sum(axes, keepdim=True).clamp(min=1)
            return v.where(mask, 0).sum(axes, keepdim=True) / count

        x = (x - mean(x) if center else x).where(mask, 0)
        return x / (mean(x * x) + 0.1).sqrt()

    def derivatives(function):
        leaf = x.detach().requires_grad_()
        y = function(leaf)
        (dx,) = torch.autograd.grad(y.sin().sum(), leaf, create_graph=True)
        return y, dx, torch.autograd.grad(dx.square().sum(), leaf)

    ours = nc.jit(lambda x, m: nc.normalize(x, axes, eps=0.1, center=center, mask=m), target=target)
    torch.testing.assert_close(derivatives(lambda x: ours(x, mask)), derivatives(exact))


def test_l2_norm_takes_the_length_of_the_true_elements(target, device):
    x, mask = padded(device)
    y = nc.jit(lambda x, mask: nc.l2_norm(x, mask=mask), target=target)(x.requires_grad_(), mask)
    exact = torch.nn.functional.normalize(x.double().where(mask, 0), dim=-1)
    assert_matches(y, exact)
    dy = randn(*x.shape, device=device, seed=1)
    assert_accurate(*(torch.autograd.grad(v, x, dy.to(v.dtype))[0] for v in (y, exact)))


def test_an_empty_row_gives_zeros_even_with_no_eps(target, device):
    x, mask = padded(device, (4, 0))
    weight = torch.ones(8, device=device, requires_grad=True)
    norm = nc.jit(lambda x, w, mask: nc.group_norm(x, 2, w, eps=0.0, mask=mask), target=target)
    y = norm(x, weight, mask)
    y.square().sum().backward()
    assert not y[1].any() and weight.grad.isfinite().all()


@pytest.mark.parametrize("norm", [nc.batch_norm, nc.instance_norm])
def test_running_statistics_count_only_true_elements(norm, target, device):
    @nc.jit(target=target)
    def step(x, mask, mean, var, training=True):
        state = {"running_mean": mean, "running_var": var, "training": training}
        return norm(x, mask=mask, momentum=0.25, **state)

    def after(lengths):
        x, mask = padded(device, (*lengths, 6))
        state = [torch.full((8,), value, device=device) for value in (2.0, 3.0)]
        step(x[:-1], mask[:-1], *state)
        samples = [x[i, :, :n].double() for i, n in enumerate(lengths)]
        return state, [torch.cat(samples, 1)] if norm is nc.batch_norm else samples

    (mean, var), rows = after((6, 0, 1, 3))
    assert_accurate(mean, 1.5 + torch.stack([r.mean(1) for r in rows if r.numel()]).mean(0) / 4)
    assert_accurate(var, 2.25 + torch.stack([r.var(1) for r in rows if r.numel() > 8]).mean(0) / 4)

    x, mask = padded(device, (6, 0, 1, 3))
    exact = support.inference_norm(x, mean, var).where(mask, 0)
    assert_matches(step(x, mask, mean, var, False), exact)

    (mean, var), _ = after((0, 0, 0, 0))
    assert (mean.tolist(), var.tolist()) == ([2] * 8, [3] * 8)
    (mean, var), rows = after((1, 0, 0, 0))
    assert_accurate(mean, 1.5 + rows[0][:, 0] / 4)
    assert var.tolist() == [3] * 8


def test_a_mask_costs_no_further_kernel():
    def kernels(name, masked):
        g = nc.Graph()
        x, mask = g.input("x", (16, 8, 1024), "bfloat16"), g.input("m", (16, 1, 1024), "bool")
        g.output(NORMS[name](nc, x, None, None, mask=mask if masked else None))
        return len(nc.compile(g, target="emulator").kernels)

    assert [kernels(name, True) for name in NORMS] == [kernels(name, False) for name in NORMS]


def test_a_bad_mask_is_refused():
    x, norm = randn(2, 4, 3), nc.jit(lambda x, mask: nc.group_norm(x, 2, mask=mask))
    with pytest.raises(TypeError, match=r"group_norm: mask: got dtype float32, expected .* bools"):
        norm(x, x)
    with pytest.raises(ValueError, match=r"mask: got the shape \(2, 3\), .* x's, \(2, 4, 3\)"):
        norm(x, x[:, 0] > 0)
    with pytest.raises(ValueError, match="mask: got the shape"):
        norm(x, x[None] > 0)
