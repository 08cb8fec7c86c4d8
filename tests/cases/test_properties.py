"""Random graphs, layouts and dtypes give the interpreter's results on every target."""

import numpy as np
import pytest

from normc.ir.graph import finish
from normc.ir.ops import BITWISE, OPS
from normc.ir.program import LEAVES
from normc.ir.structural import STRUCTURAL
from tests import random_quantized
from tests.random_graphs import INDEXING, MASKING, Case, check

SEEDS = [*range(60), *range(INDEXING, INDEXING + 30), *range(MASKING, MASKING + 8)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_case_matches_the_interpreter(seed, target):
    try:
        check(seed, target)
    except Exception:
        print(Case(seed))
        raise


@pytest.mark.parametrize("seed", range(6))
def test_a_random_case_that_ends_by_quantizing_matches_the_interpreter(seed, target):
    random_quantized.check(random_quantized.QUANTIZING + seed, target)


def test_totals_that_only_a_helper_constructs_compile(target):
    # NVRTC 13.0 leaves out an implicit constructor that only another implicit one calls.
    check(300041, target, scale=30)


def test_a_seed_always_draws_the_same_case():
    first, second = Case(5), Case(5)
    assert str(first) == str(second)
    for a, b in zip(first.arrays(), second.arrays(), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def test_random_graphs_use_every_kind_of_node():
    graphs = (
        Case(seed, scale=0.1, mode="vjp").graph
        for seed in (*range(400), *range(INDEXING, INDEXING + 300), *range(MASKING, MASKING + 20))
    )
    seen = {node.op for graph in graphs for node in finish(graph).nodes}
    # These are exact, so test_block_properties.py and test_encodings.py compare their bytes.
    exact = {*BITWISE, "bitcast", "crop", *(name for name, op in OPS.items() if op.encodes)}
    users = {"custom_gradient", "placeholder", *(name for name, op in OPS.items() if op.definition)}
    # These have random cases of their own, with the tests of indices and of sharding.
    apart = {"scatter", "all_to_all"}
    assert seen == {*OPS, *LEAVES, *STRUCTURAL} - exact - users - apart


def test_the_bounds_would_catch_an_error_of_two_percent():
    caught = []
    for seed in range(60):
        for ball in Case(seed).bounds():
            matters = np.isfinite(ball.centre) & (ball.centre != 0)
            if matters.any():
                caught.append(ball.excludes(ball.centre * 1.02)[matters].any())
    assert np.mean(caught) > 0.9
