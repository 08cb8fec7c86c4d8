"""What the cost model counts for a kernel."""

import pytest

import normc as nc
from benchmarks.kernel_timings import first_task
from normc.compiler.problem import from_hints
from normc.ir.graph import finish
from normc.schedules.choice import Chooser
from normc.schedules.device import chip
from normc.schedules.shape_env import ShapeEnv

ROW = {"template": "row", "threads": 128, "rows": 8, "vectorize": 4, "hold": "registers"}


def best(graph, **wanted):
    program = finish(graph)
    task = first_task(program, from_hints(program, {}))
    return Chooser(ShapeEnv({}), chip("sm_90"), False).ranked(task, wanted)[0]


def profile(option):
    return option.estimate.profile(option.geometry)


def rows(body, dtype="float32"):
    g = nc.Graph()
    g.output(body(g, nc.rms_norm(g.input("x", (4096, 128), dtype))))
    return best(g, **ROW)


def test_only_arithmetic_on_float64_elements_takes_twice_the_registers():
    def words(option):
        return option.estimate.template._working_words

    plain = words(rows(lambda g, y: y * g.input("scale", (), "float32")))
    scalar = words(rows(lambda g, y: y * g.input("scale", (), "float64").astype("float32")))
    wide = words(rows(lambda g, y: y * g.input("scale", (), "float64"), "float64"))
    assert scalar == plain < wide


def test_the_other_element_of_a_pair_is_no_memory_traffic():
    def rotated(g, y):
        return nc.rope(y, *(g.input(name, (4096, 64), "float32") for name in ("cos", "sin")))

    assert profile(rows(rotated)).bytes == 2 * 4096 * 128 * 4


def test_each_chunk_waits_for_its_mask():
    def waits(masked):
        g = nc.Graph()
        x = g.input("x", (8, 64, 64, 64), "bfloat16", layout="channels_last")
        mask = g.input("mask", (8, 1, 64, 64), "bool") if masked else None
        g.output(nc.group_norm(x, 8, mask=mask))
        option = best(g, template="column", hold="memory", threads=128, rows=64, split=4)
        return profile(option).cache_trips / option.geometry.chunks

    assert (waits(False), waits(True)) == (0, 1)


def test_a_table_that_few_rows_share_is_a_wait_for_memory_behind_a_barrier():
    def waits(shape, hold):
        g = nc.Graph()
        y = nc.rms_norm(g.input("x", (4096, 8, 128), "float32"))
        g.output(y * g.input("weight", shape, "float32"))
        counted = profile(best(g, **{**ROW, "rows": 4, "hold": hold}))
        return counted.trips, counted.cache_trips

    assert waits((128,), "registers") == waits((128,), "shared") == (1, 1)
    assert waits((4096, 1, 128), "registers") == (1, 0)
    assert waits((4096, 1, 128), "shared") == (2, 0)


@pytest.mark.parametrize("norms", [1, 3])
def test_costly_arithmetic_is_no_cheaper_in_a_later_kernel(norms):
    g = nc.Graph()
    y, weight = g.input("x", (16384, 4096), "bfloat16"), g.input("weight", (4096,), "bfloat16")
    for _ in range(norms):
        y = nc.gelu(nc.layer_norm(nc.gelu(y))) * weight
    g.output(y)
    assert best(g).estimate.later_kernels == 0
