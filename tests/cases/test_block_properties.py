"""Random recipes over blocks of a norm's result give the interpreter's bytes under any schedule."""

import os
import random

import pytest
import torch

import normc as nc
from normc.errors import BadValue
from normc.ir.quantization import FORMATS
from normc.ir.scale_layouts import NAMES
from tests.cases.test_quantization import assert_same
from tests.support import randn

SEEDS = range(int(os.environ.get("NORMC_FIRST_SEED", 0)), int(os.environ.get("NORMC_SEEDS", 16)))


def random_recipe(rng):
    """Every step is exact, so the results follow from `y`'s bits alone."""
    block, few = rng.choice((2, 4, 8, 16, 32, 128)), rng.choice((2, 4, 8))
    format, layout = rng.choice(list(FORMATS)), rng.choice(NAMES)

    def blocks(y):
        return y.float().unflatten(-1, (-1, block))

    def packed(y):
        codes = (blocks(y) - blocks(y).amin(-1, keepdim=True)).clip(max=3).to(torch.int32)
        parts = [codes.flatten(-2)[..., k::few] << 2 * k for k in range(few)]
        return (sum(parts[1:], parts[0]),)

    recipes = [
        lambda y: nc.quantize(y, format, scale_layout=layout),
        lambda y: nc.quantize(y, format, scale_layout=layout),
        lambda y: (*nc.quantize(y, format, scale_layout=layout), abs(y).max()),
        lambda y: (nc.dequantize(*nc.quantize(y, format), format),),
        lambda y: (blocks(y).amax(-1), blocks(y).amin(-1)),
        lambda y: (blocks(y).amax(-1).mT.contiguous(), y.amax(-1)),
        lambda y: ((blocks(y) - blocks(y).amax(-1, keepdim=True)).amin((-1, -2)),),
        lambda y: (nc.maximum(y[..., ::2], y[..., 1::2]).astype("float4_e2m1fn_x2"),),
        lambda y: (blocks(y)[..., -1], nc.pad(y[..., 1::few], 1)),
        packed,
    ]
    return rng.choice(recipes)


def random_schedule(rng):
    choices = {
        "threads": (32, 64, 96, 256),
        "vectorize": (1, 2, 4, 8),
        "hold": ("registers", "shared", "memory"),
        "rows": (1, 2, 8),
        "cluster": (2, 3),
    }
    schedule = nc.Schedule()
    for name in rng.sample(list(choices), rng.choice((0, 0, 1, 2, 3))):
        schedule = getattr(schedule, name)(rng.choice(choices[name]))
    return schedule


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_recipe_has_the_interpreters_bytes(seed, target, device):
    rng = random.Random(seed)
    recipe, schedule = random_recipe(rng), random_schedule(rng)
    width, heads = rng.choice((128, 256, 640, 2304)), rng.choice((1, 1, 1, 2))
    norm, dtype = rng.choice((nc.rms_norm, nc.layer_norm)), rng.choice((torch.half, torch.float))
    lead, transposed = rng.choice(((), (), (3,))), rng.random() < 0.15

    def function(x):
        y = norm(x.unflatten(-1, (heads, -1))).flatten(-2)
        return y, *recipe(y)

    fn = nc.jit(function, target=target, schedule=schedule, batch_invariant=seed % 7 == 0)
    for rows in rng.sample((1, 2, 7, 32, 129), 2):
        x = randn(*lead, rows, width, dtype=dtype, device=device, seed=seed)
        x = x.mT.contiguous().mT if transposed else x
        try:
            y, *found = fn(x)
        except BadValue as error:
            assert str(error).startswith("schedule:")
            y, *found = nc.jit(function, target=target)(x)
        assert_same(found, nc.jit(recipe, target="numpy")(y.cpu()))
