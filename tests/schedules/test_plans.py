"""Every kind of kernel gives the right result, and every legal schedule does."""

import random
import re
import subprocess
import sys

import pytest
import torch

import normc as nc
from normc.compiler import cuda as compiler
from normc.errors import BadValue
from normc.schedules import cost
from tests import random_graphs, sanitize, support
from tests.schedules.plans import PLANS, S, check, prefer

SMALL = {"sms": 4, "shared_per_sm": 24 << 10, "max_threads": 128, "held_words": 16}


@pytest.mark.parametrize("name", PLANS)
def test_each_kind_of_kernel_is_right_forward_and_backward(
    name, target, device, limit, monkeypatch
):
    limit(sms=4, l2_bytes=12345)  # so that blocks take several tiles, and no plan is cached
    sources, whole = [], compiler.with_helpers
    prefer(monkeypatch, lambda model, g: not model.later_reads)  # picks Persistent
    monkeypatch.setattr(
        compiler, "with_helpers", lambda texts: sources.extend(texts) or whole(texts)
    )
    monkeypatch.setattr("normc.compiler.plan_cache._release", lambda: str(random.random()))
    monkeypatch.setenv("NORMC_EMULATOR_ORDER", "random")
    check(PLANS[name], target, device)
    assert [mark for mark in PLANS[name].marks if mark not in "".join(sources)] == []


@pytest.mark.parametrize("outlier", [1e3, 1e18])
@pytest.mark.parametrize(
    ("shape", "first", "schedule"),
    [
        ((16, 128), 4, S.threads(32).rows(1)),
        ((16, 2048), 4, S.threads(512).rows(1)),
        ((16, 7680), 128, S.threads(32).rows(1).unroll(1).split(60)),
    ],
    ids=["lanes", "warps", "parts"],
)
def test_an_outlying_pivot_costs_no_accuracy(
    shape, first, schedule, outlier, target, device, limit
):
    x = support.randn(*shape, device=device)
    x[::2, :first] += outlier * (64 / first) ** 0.5
    var = nc.jit(lambda x: x * 0 + nc.var(x, 1, keepdims=True), target=target, schedule=schedule)
    exact = x.double().var(1, correction=0)
    torch.testing.assert_close(var(x)[:, 0].double(), exact, rtol=1e-6, atol=0)


def test_the_sanitizers_find_nothing_in_any_kind_of_kernel():
    result = sanitize.run_snippet("""
import dataclasses
from normc.emulator import target as emulator
from tests.schedules.plans import PLANS, check
small = dataclasses.replace(emulator.EMULATED_DEVICE, sms=4, checks_spills=False)
emulator.EMULATED_DEVICE = small
columns = ("column cluster", "column split", "column merged inline", "transposed")
for name in ("ragged shared", "gang", "persistent", *columns):
    check(PLANS[name], "emulator")
print("clean")
""")
    assert result.stdout.endswith("clean\n"), result.stdout[-3000:]


@pytest.mark.parametrize("seed", range(100, 120))
def test_random_graphs_are_right_on_a_tiny_device(seed, target, limit):
    limit(**SMALL, l2_bytes=1 << 14, max_cluster=(1, 8)[seed % 2])
    random_graphs.check(seed, target, scale=3)


@pytest.mark.parametrize("seed", range(120, 140))
def test_random_graphs_are_right_when_every_map_that_can_merges_inline(
    seed, target, limit, monkeypatch
):
    monkeypatch.setattr(cost, "_INLINE_MERGE", -100)
    limit(**SMALL, l2_bytes=1 << 13)
    random_graphs.check(seed, target, scale=3)


@pytest.mark.parametrize(("height", "calls"), [(23, [23]), ("h", [23, 20, 31])])
def test_a_map_merges_groups_that_straddle_its_tiles(
    height, calls, target, device, limit, monkeypatch
):
    monkeypatch.setattr(cost, "_INLINE_MERGE", -100)
    limit(max_threads=64)
    g = nc.Graph()
    g.output(
        nc.group_norm(g.input("x", (2, 160, height, 13), "float32", layout="channels_last"), 16)
    )
    sizes = {"h": 23} if height == "h" else None
    fn = nc.compile(g, target=target, schedule=S.template("column"), sizes=sizes)
    assert re.search(r"merge_partials<\d+, 10,", fn.source)
    assert int(re.findall(r"ROWS = (\d+)", fn.source)[-1]) % 10
    for h in calls:
        x = support.channels_last(support.randn(2, 160, h, 13, device=device)) + 3
        support.assert_matches(fn(x), support.group_norm(x, 16))


@pytest.mark.parametrize("seed", range(200, 230))
def test_a_random_schedule_is_right_or_is_refused_by_name(seed, target, limit):
    schedule = random_graphs.random_schedule(seed)
    try:
        random_graphs.check(seed, target, schedule=schedule)
    except BadValue as error:
        refusal = r"schedule: .*\w+\(.*\) cannot work here: .+; .+ would( \(in kernel .+\))?"
        assert re.fullmatch(refusal, str(error))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 131072), (8, 320, 64, 64), (2, 64, 256, 256)])
@pytest.mark.parametrize("last", [False, True])
def test_plans_without_clusters_are_right_on_a_gpu(shape, last, target, device, limit):
    limit(max_cluster=1)
    norm = PLANS["registers" if len(shape) == 2 else "groups"]
    check(type(norm)(norm.norm, shape, S, (), last and len(shape) > 2), target, device)


@pytest.mark.parametrize("normalized", [False, True])
def test_a_persistent_column_finishes_one_tiles_sums_before_the_next(
    normalized, target, device, limit
):
    def body(x):
        return nc.sum(nc.relu(nc.normalize(x, 1) if normalized else x), 1)

    limit(sms=2)
    schedule = S.template("column").rows(16).threads(128).hold("shared").persistent(True)
    x = support.randn(40, 64, 16, device=device)
    y = nc.jit(body, target=target, schedule=schedule.resident(1))(x)
    support.assert_accurate(y, (support.normalize(x, 1) if normalized else x).relu().sum(1))


def test_a_persistent_cluster_runs_where_a_wave_has_no_room_for_it(target, device, limit):
    limit(**SMALL)
    schedule = S.hold("shared").persistent(True).cluster(8).resident(1)
    x = support.randn(3, 4096, device=device)
    y = nc.jit(lambda x: nc.layer_norm(x), target=target, schedule=schedule)(x)
    support.assert_matches(y, support.layer_norm(x))


def test_a_gang_merges_results_of_both_precisions(target, device, limit):
    def body(x):
        y = nc.layer_norm(x).astype("float64")
        return (y / nc.max(y, 1, True)).astype("float32")

    x = support.randn(2, 3000, device=device)
    y = nc.jit(body, target=target, schedule=S.threads(32).rows(1).gang(3))(x)
    exact = support.layer_norm(x)
    support.assert_matches(y, exact / exact.amax(1, keepdim=True))


def test_batch_invariant_gradients_take_x_and_dy_in_different_layouts(target, device):
    norm = nc.jit(lambda x: nc.group_norm(x, 4), target=target, batch_invariant=True)
    x, dy = support.randn(2, 3, 32, 16, 24, dtype=torch.bfloat16, device=device)

    def dx(count):
        leaf = support.channels_last(x[:count]).requires_grad_()
        return torch.autograd.grad(norm(leaf), leaf, dy[:count])[0]

    support.assert_accurate(dx(3), *support.gradients(lambda x: support.group_norm(x, 4), [x], dy))
    support.assert_same_bits(dx(1), dx(3)[:1])


def layer_norm_graph(width=4096):
    g = nc.Graph()
    g.output(nc.layer_norm(g.input("x", (64, width), "float16")))
    return g


@pytest.mark.parametrize(
    ("chip", "width", "schedule", "message"),
    [
        ("sm_80", 4096, S.cluster(4), r"cluster\(4\).*clusters of at most 1.*cluster\(1\) would"),
        ("sm_90", 1 << 20, S.hold("registers").cluster(1).gang(1), "registers of data"),
        (
            "sm_86",
            1 << 16,
            S.hold("shared").gang(1).vectorize(1),
            r"hold\(.shared.\).*bytes of shared memory",
        ),
        ("sm_90", 5001, S.hold("registers").threads(32).cluster(1).gang(1), "registers of data"),
        ("sm_90", 4096, S.cluster(2).split(2), "merge in one way"),
        ("sm_90", 4096, S.threads(1024).resident(3), r"resident\(3\).*room for 2"),
    ],
)
def test_an_illegal_schedule_is_refused_before_any_compile(chip, width, schedule, message):
    before = nc.cache_info().compiles
    with pytest.raises(ValueError, match=message):
        nc.compile(layer_norm_graph(width), target=chip, schedule=schedule)
    assert nc.cache_info().compiles == before


def test_a_refused_persistent_schedule_is_offered_its_opposite():
    g = nc.Graph()
    g.output(nc.layer_norm(g.input("x", (1 << 26, 1 << 26), "float16")))
    with pytest.raises(ValueError, match=r"persistent\(False\) would"):
        nc.compile(g, target="sm_80", schedule=S.persistent(True))


def test_parts_far_past_the_end_of_a_row_get_wide_offsets():
    schedule = S.threads(1024).rows(1).vectorize(8).unroll(8).split(65536)
    function = nc.compile(layer_norm_graph(), target="emulator", schedule=schedule)
    assert "using Index = long long;" in function.kernels[0].source


def test_a_list_of_schedules_needs_one_for_each_region():
    with pytest.raises(ValueError, match=r"a list of 2.*1 fused region"):
        nc.compile(layer_norm_graph(), target="emulator", schedule=[S, S])


def test_a_kernels_schedule_gives_that_kernel_again():
    first = nc.compile(layer_norm_graph(), target="emulator")
    again = nc.compile(layer_norm_graph(), target="emulator", schedule=first.kernels[0].schedule)
    assert again.source == first.source


def test_a_thread_can_compile_after_the_main_one_has_ended():
    script = """
import threading
import normc as nc

def work():
    threading.main_thread().join()
    g = nc.Graph()
    g.output(nc.layer_norm(g.input("x", (4, 4096), "float16")))
    print(len(nc.compile(g, target="sm_90", schedule=nc.Schedule().split(2)).kernels) > 1)

threading.Thread(target=work).start()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "True\n", result.stderr


@pytest.mark.parametrize("tokens", [1, 16, 64, 300, 5000])
def test_the_planner_avoids_a_kernel_that_could_not_write_in_place(tokens):
    def rotate(k, cos, sin):
        k[...] = nc.rope(nc.rms_norm(k), cos, sin)

    k, (cos, sin) = torch.empty(tokens, 8, 128).bfloat16(), torch.empty(2, tokens, 1, 64)
    assert len(nc.jit(rotate, target="sm_90").compiled(k, cos, sin).kernels) == 1
