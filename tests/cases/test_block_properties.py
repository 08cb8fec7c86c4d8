"""Random recipes over blocks of a norm's result give the interpreter's bytes under any schedule."""

import os
import random

import pytest
import torch

import normc as nc
from normc.errors import BadValue
from tests.cases.test_quantization import assert_same
from tests.random_quantized import random_recipe
from tests.support import randn

SEEDS = range(int(os.environ.get("NORMC_FIRST_SEED", 0)), int(os.environ.get("NORMC_SEEDS", 16)))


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
