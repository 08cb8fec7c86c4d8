"""Random chains of slices, joins, gathers, writes and norms give what they give in PyTorch."""

import os
import random

import pytest
import torch
from torch.nn import functional as F

import normc as nc
from normc.ir.graph import Value

SEEDS = range(int(os.environ.get("NORMC_FIRST_SEED", 0)), int(os.environ.get("NORMC_SEEDS", 12)))
SHAPES = [(3, 16), (2, 4, 8), (5, 7), (2, 3, 32), (4, 6, 2, 4), (9, 64), (1, 12)]


def cat(values, axis):
    return (nc.concatenate if isinstance(values[0], Value) else torch.cat)(values, axis)


def stack(values, axis):
    return (nc.stack if isinstance(values[0], Value) else torch.stack)(values, axis)


def pad(x, widths, value):
    if isinstance(x, Value):
        return nc.pad(x, widths, value)
    return F.pad(x, [n for pair in reversed(widths) for n in pair], value=value)


def take(x, axis, item):
    """torch has no negative steps."""
    if isinstance(item, slice) and item.step == -1:
        return x.flip(axis)
    return x[(*[slice(None)] * axis, item)]


def normalize(x, axis, center):
    if isinstance(x, Value):
        return nc.normalize(x, axis, eps=0.1, center=center)
    x = x - x.mean(axis, keepdim=True) if center else x
    return x * (x.square().mean(axis, keepdim=True) + 0.1).rsqrt()


def scattered(x, slots, values):
    x = x.clone()
    if isinstance(x, Value):
        nc.scatter(x, slots, values)
    else:
        x[slots[slots >= 0]] = values[slots >= 0]
    return x


def assigned(x, axis, item, scale):
    x = x.clone()
    part = take(x, axis, item)
    part += take(x.clone(), axis, item).tanh() * scale
    return x


def random_slice(rng, size):
    start = rng.choice([0, 0, 1, size // 2, size // 4]) % size
    stop = rng.choice([None, None, -1, size // 2]) if size > 3 else None
    item = slice(start, stop, rng.choice([1, 1, 1, 2, 3]))
    return item if range(size)[item] else slice(None)


def random_step(rng, shape):
    """A function of the latest value, and of arrays of indices and slots."""
    axis = rng.choice([*range(len(shape)), len(shape) - 1])
    size, item, center = shape[axis], random_slice(rng, shape[axis]), rng.random() < 0.5
    half = slice(size // 2), slice(size // 2, None)
    widths = [(rng.choice([0, 0, 1, 8]), rng.choice([0, 0, 2])) for _ in shape]
    steps = [
        lambda x, *_: normalize(x, axis, center),
        lambda x, *_: normalize(x, len(shape) - 1, center),
        lambda x, *_: x.tanh() * x,
        lambda x, *_: take(x, axis, item),
        lambda x, *_: take(x, axis, slice(None, None, -1)) * x,
        lambda x, *_: cat([x, take(x, axis, item).sin()], axis),
        lambda x, *_: cat([-take(x, axis, half[1]), take(x, axis, half[0])], axis) * 0.5 + x,
        lambda x, *_: stack([x.cos(), x], axis + 1).flatten(axis, axis + 1),
        lambda x, *_: x.repeat_interleave(2, axis),
        lambda x, *_: pad(x, widths, 0.5),
        lambda x, *_: x.transpose(axis, 0),
        lambda x, *_: assigned(x, axis, item, 2.0),
        lambda x, *_: x - take(x, axis, slice(-1, None)),
        lambda x, index, _: x[index % shape[0] - 1],
        lambda x, _, slots: scattered(x, slots, x[:1].expand(2, *shape[1:]).sin()),
    ]
    if size % 2 == 0:
        even, odd = slice(0, None, 2), slice(1, None, 2)
        steps += [
            lambda x, *_: take(x, axis, half[0]) * take(x, axis, half[1]).sigmoid(),
            lambda x, *_: x.unflatten(axis, (2, size // 2)),
            lambda x, *_: (
                x
                + stack([-take(x, axis, odd), take(x, axis, even)], axis + 1).flatten(
                    axis, axis + 1
                )
            ),
        ]
    if len(shape) > 1:
        steps += [lambda x, *_: x.flatten(-2), lambda x, *_: take(x, axis, -1)]
    return rng.choice(steps)


def random_case(seed):
    rng = random.Random(seed)
    x = torch.randn(rng.choice(SHAPES), generator=torch.Generator().manual_seed(seed))
    x = x.transpose(0, -1).contiguous().transpose(0, -1) if rng.random() < 0.2 else x
    arrays = torch.tensor([5, 0, 5, 2], dtype=torch.int32), torch.tensor([-1, 0])
    steps, y = [], x
    while len(steps) < 2 + seed % 4:
        step = random_step(rng, y.shape)
        if (new := step(y, *arrays)).numel() <= 4096:
            steps.append(step)
            y = new
    also = rng.randrange(len(steps))
    axis = rng.randrange(y.ndim) if y.ndim and seed % 3 == 2 else None
    item = axis is not None and random_slice(rng, y.shape[axis])

    def function(x, index, slots):
        values = [x]
        for step in steps:
            values.append(step(values[-1], index, slots))
        part = [take(values[-1], axis, item)] if item else []
        return (values[-1], values[also] * 2, *part) if also else (values[-1], *part)

    return function, x, arrays


def results(function, x, arrays):
    x = x.detach().requires_grad_()
    outputs = function(x, *arrays)
    weights = [torch.arange(y.numel()).reshape(y.shape).sin().to(y) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, x, weights)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_chain_matches_torch(seed, target, device):
    function, x, arrays = random_case(seed)
    fn = nc.jit(function, target=target)
    # A second size makes the first axis symbolic, wherever the chain allows that.
    for rows in (x, torch.cat([x, x.cos()]))[: 1 + seed % 2]:
        try:
            wanted = results(function, rows.double(), arrays)
        except (RuntimeError, IndexError):  # the chain was made for the first size
            continue
        got = results(fn, rows.to(device), [array.to(device) for array in arrays])
        for a, b in zip(got, wanted, strict=True):
            scale = max(b.abs().max().item(), 1)
            torch.testing.assert_close(a.cpu().double(), b, rtol=1e-4, atol=1e-4 * scale)
