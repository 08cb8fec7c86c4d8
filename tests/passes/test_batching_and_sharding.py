"""A batched program, or one rank's, gives its part of what the whole program does."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest

from normc.api.binding import bind_sizes
from normc.ir.interpreter import interpret
from normc.passes.batching import batched
from normc.passes.sharding import Share, localized
from tests.random_graphs import INDEXING, Case

COUNT = int(os.environ.get("NORMC_SEEDS", "60"))
SEEDS = [*range(COUNT), *range(INDEXING, INDEXING + COUNT)]


def drawn(seed):
    case = Case(seed, scale=0.05, mode=("forward", "vjp")[seed % 2])
    return replace(case.program, updates=()), case.arrays(), case.values


def assert_same(ours, theirs):
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=1e-12, atol=0)


def check_batched(seed):
    program, given, values = drawn(seed)
    rng = random.Random(seed)
    arrays = [i for i, x in enumerate(given) if not isinstance(x, float)]
    mapped = rng.sample(arrays, rng.randint(1, len(arrays)))
    if not (found := batched(program, mapped)):
        return False
    other = [np.flip(x) if i in mapped else x for i, x in enumerate(given)]
    both = [np.stack([x, other[i]]) if i in mapped else x for i, x in enumerate(given)]
    results, _ = interpret(found[0], both, {**values, "batch": 2})
    for i, sample in enumerate((given, other)):
        expected, _ = interpret(program, sample, values)
        for y, has_axis, theirs in zip(results, found[1], expected, strict=True):
            assert_same(y[i] if has_axis else y, theirs)
    return True


def check_sharded(seed):
    program, given, values = drawn(seed)
    expected, checked = interpret(program, given, values)[0], False
    for place, x in enumerate(given):
        for axis, size in enumerate(np.shape(x)):
            ranks = next((n for n in range(2, size + 1) if size % n == 0), 0)
            rank = seed % max(ranks, 1)
            found = ranks and localized(program, {place: axis}, Share(rank, 1, ranks), values)
            if found:
                local = [*given[:place], np.split(x, ranks, axis)[rank], *given[place + 1 :]]
                shapes = [y.shape for y in local if not isinstance(y, float)]
                results, _ = interpret(found.program, local, bind_sizes(found.program, shapes))
                for y, along, whole in zip(results, found.axes, expected, strict=True):
                    assert_same(y, np.split(whole, ranks, along)[rank])
                checked = True
    return checked


@pytest.mark.parametrize(("check", "share"), [(check_batched, 0.8), (check_sharded, 0.2)])
def test_random_programs(check, share):
    passed = []
    for seed in SEEDS:
        print(f"seed {seed}")
        passed.append(check(seed))
    assert np.mean(passed) > share
