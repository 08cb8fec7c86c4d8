"""A batched program, or one rank's, gives its part of what the whole program does."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest

from normc.api.binding import bind_sizes
from normc.ir.interpreter import interpret
from normc.ir.ranks import Ranks
from normc.passes.batching import batched
from normc.passes.sharding import Share, localized
from normc.passes.stages import staged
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


def run_together(programs, arguments):
    """Each rank's outputs, with the ranks going through their stages in step."""
    plans, arrays = [*map(staged, programs)], [[] for _ in programs]
    for stages in zip(*(plan.stages for plan in plans), strict=True):
        for stage, given, own in zip(stages, arguments, arrays, strict=True):
            given = [*given, *(own[i] for i in stage.reads)]
            sizes = bind_sizes(stage.program, [x.shape for x in given if not isinstance(x, float)])
            own += interpret(stage.program, given, sizes)[0]
        messages = [own[-1] for own in arrays]
        for rank, own in enumerate(arrays if stages[0].ranks else ()):
            own[-1] = np.stack([each if each.ndim == 1 else each[rank] for each in messages])
    return [[own[i] for i in plan.outputs] for plan, own in zip(plans, arrays, strict=True)]


def check_sharded(seed):
    case = Case(seed, scale=0.05, mode=("forward", "vjp")[seed % 2])
    program, given, values = drawn(seed)
    expected, checked = interpret(program, given, values)[0], False
    for place, x in enumerate(given):
        for axis, size in enumerate(np.shape(x)):
            count = next((n for n in range(2, min(size, 5) + 1) if size % n == 0), 0)
            shares, ranks = [Share(rank, 1, count) for rank in range(count)], Ranks("all", count)
            found = [localized(program, {place: axis}, share, values, ranks) for share in shares]
            if not found or not found[0]:
                continue
            local = [[*given[:place], own, *given[place + 1 :]] for own in np.split(x, count, axis)]
            results = zip(*run_together([each.program for each in found], local), strict=True)
            pairs = zip(results, found[0].axes, expected, case.bounds(), strict=False)
            for parts, along, whole, ball in pairs:
                for y in parts if along is None else [np.concatenate(parts, along)]:
                    if found[0].program.crosses_ranks:  # it sums in another order
                        assert y.shape == whole.shape and not ball.excludes(y.astype(float)).any()
                    else:
                        assert_same(y, whole)
            checked = True
    return checked


@pytest.mark.parametrize(("check", "share"), [(check_batched, 0.8), (check_sharded, 0.5)])
def test_random_programs(check, share):
    passed = []
    for seed in SEEDS:
        print(f"seed {seed}")
        passed.append(check(seed))
    assert np.mean(passed) > share
