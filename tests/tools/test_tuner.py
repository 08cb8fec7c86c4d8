"""The tuner keeps a schedule only if it is right and clearly faster, and keeps it for good."""

import ctypes
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import normc as nc
from normc.aot import manifest
from normc.compiler import cuda as compiler
from normc.compiler import targets
from normc.compiler.problem import from_hints
from normc.compiler.variant import Address, Step, Variant
from normc.emulator.backend import Emulator
from normc.errors import BadValue
from normc.ir.graph import finish
from normc.ir.sizes import symbol
from normc.runtime import cache, nvrtc
from normc.runtime.launch import Binary, Code
from normc.schedules.schedule import choices
from normc.schedules.shape_env import ShapeEnv
from normc.tools import timing, tuner
from normc.torch import stored
from tests import support
from tests.runtime.fake_driver import FakeDriver, fake  # noqa: F401
from tests.support import randn

DEFAULT = 32


@pytest.fixture(autouse=True)
def untuned(monkeypatch, tmp_path):
    monkeypatch.setenv("NORMC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_memory", {})


@pytest.fixture
def card(fake, monkeypatch):  # noqa: F811
    """The fake driver with CUDA graphs, and a clock that a launch moves by `cost` microseconds."""
    card = SimpleNamespace(driver=fake, cost=lambda _: 1.0, name=b"Fake\0 ", now=0.0, graphs=[])
    fake.attributes["L2_CACHE_SIZE"] = 1 << 14

    def end_capture(self, stream):
        card.graphs.append(self.launches[card.first :])
        return len(card.graphs) - 1

    def replay(self, graph, stream):
        card.now += sum(map(card.cost, card.graphs[graph]))

    def memset(self, start, value, size, stream):
        ctypes.memset(start, value, size)

    functions = {
        "cuDeviceGetName": lambda *_: card.name,
        "cuStreamCreate": lambda *_: 77,
        "cuStreamBeginCapture": lambda self, *_: setattr(card, "first", len(self.launches)),
        "cuStreamEndCapture": end_capture,
        "cuGraphInstantiate": lambda self, graph, flags: graph,
        "cuGraphLaunch": replay,
        "cuEventRecord": lambda self, event, _: self.events.__setitem__(event, card.now),
        "cuMemcpyDtoDAsync": FakeDriver._cuMemcpyHtoDAsync,
        "cuMemsetD8Async": memset,
    }
    for name, function in functions.items():
        monkeypatch.setattr(FakeDriver, f"_{name}", function, raising=False)
    monkeypatch.setattr(
        nvrtc, "build", lambda code, chip, **_: Binary(code, code.source.encode(), 8, 0)
    )
    return card


@pytest.fixture
def toy(card, monkeypatch):
    """A compiler of copies whose block size decides their time, and whether they are right."""
    toy = SimpleNamespace(card=card, times={DEFAULT: 10.0, 64: 12.0, 96: 8.0, 128: 9.0}, wrong=())
    card.cost = lambda launch: toy.times.get(launch.block[0], 4.0)
    card.driver.params |= {"copy": "PPq", "normc_copy": "PPq"}
    launch = FakeDriver._launch

    def make_variant(program, layouts, values, device, schedule, batch_invariant):
        first = schedule[0] if isinstance(schedule, tuple) else schedule
        facts, threads = ShapeEnv(values), choices(first).get("threads", DEFAULT)
        if threads == DEFAULT:
            facts.bound(symbol("n"))
        code, args = Code("copy", str(threads), "PPq"), (Address(0), Address(1), symbol("n"))
        step = Step(code, args, symbol("n"), threads, schedule=first)
        return Variant(layouts, tuple(facts.guards), (step,), 64, code.source)

    def copy(*args):
        status = launch(card.driver, *args)
        last = card.driver.launches[-1]
        source, destination, count = last.args
        ctypes.memmove(destination, source, 4 * (count - (last.block[0] in toy.wrong)))
        return status

    points = card.driver._entry_points
    points[b"cuLaunchKernelEx"] = type(points[b"cuLaunchKernelEx"])(copy)
    cuda = targets.TARGETS["cuda"]
    toolchain = replace(cuda.toolchain, make_variant=make_variant)
    monkeypatch.setitem(targets.TARGETS, "cuda", replace(cuda, toolchain=toolchain))
    named = replace(targets.TARGETS["sm_90"].toolchain, make_variant=make_variant)
    monkeypatch.setitem(targets.TARGETS, "sm_90", replace(cuda, toolchain=named))
    listed = [[nc.Schedule().threads(threads) for threads in toy.times]]
    monkeypatch.setattr(compiler, "alternatives", lambda *_: listed)
    return toy


def copying(**options):
    g = nc.Graph()
    g.output(g.input("x", ("n",), "float32") * 1)
    return nc.compile(g, **{"target": "cuda", "tune": True, **options})


def threads_for(toy, function, n=500):
    x = np.arange(n, dtype=np.float32)
    assert np.array_equal(function(x), x)
    return toy.card.driver.launches[-1].block[0]


def test_the_fastest_wins_and_progress_is_shown(toy, capsys):
    assert threads_for(toy, copying()) == 96
    progress = capsys.readouterr()
    assert "4 schedules" in progress.err and "10.0 -> 8.0 us" in progress.err and not progress.out


def test_a_list_is_all_that_is_tried_and_its_winner_is_kept(toy):
    tries = [nc.Schedule().threads(threads) for threads in (64, 128)]
    assert threads_for(toy, copying(tune=tries)) == 128
    assert threads_for(toy, copying(tune=tries[:1])) == 64
    toy.times[64] = 1.0
    assert threads_for(toy, copying(tune=tries)) == 128
    toy.wrong = (64, 128)
    with pytest.warns(RuntimeWarning), pytest.raises(BadValue, match="none of the 2 schedules"):
        threads_for(toy, copying(tune=tries[::-1]))


def test_a_list_reaches_backward_and_stored_programs_as_a_schedule_does():
    empty = nc.Schedule()
    tries = [empty.threads(64).cut("h"), [empty.rows(2)], empty.backward(empty.rows(4))]
    fn = copying(target="numpy", tune=tries)
    backward = fn.derive(finish(nc.vjp(batch_norm(4, 4))))
    assert backward.options.tune == (empty.threads(64), empty, empty.rows(4))
    assert stored.function_of(stored.text_of(fn), False).options == fn.options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": []}, "an empty list"),
        ({"tune": nc.Schedule()}, "a list of schedules"),
        ({"tune": [64]}, "tune: got 64"),
        ({"tune": [nc.Schedule()], "batch_invariant": True}, "a list with batch_invariant"),
    ],
)
def test_a_bad_list_is_named(options, message):
    with pytest.raises(nc.NormcError, match=message):
        copying(target="numpy", **options)


def test_an_export_is_tuned_at_its_sizes(toy, tmp_path):
    g = nc.Graph()
    g.output(g.input("x", ("n",), "float32") * 1)
    with pytest.raises(BadValue, match="tune: got no `sizes`"):
        nc.export(g, tmp_path / "copy", targets=["sm_90"], tune=True)
    tries = [nc.Schedule().threads(threads) for threads in (64, 128)]
    nc.export(g, tmp_path / "copy", targets=["sm_90"], sizes={"n": 500}, spread=0, tune=tries)
    (build,) = manifest.read(tmp_path / "copy").builds
    assert [build.choose({"n": n}, 132).steps[0].threads for n in (500, 600)] == [128, DEFAULT]


def test_a_chips_name_tunes_on_that_chip(toy):
    assert threads_for(toy, copying(target="sm_90", sizes={"n": 500})) == 96


def test_it_is_refused_where_nothing_can_be_timed(card):
    with pytest.raises(nc.NormcError, match=r"tune: .* built for sm_80, but cuda:0 is sm_90"):
        copying(target="sm_80", sizes={"n": 500})
    with pytest.raises(BadValue, match="tune: got the target 'emulator'"):
        copying(target="emulator")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_a_chip_is_refused_and_the_default_target_runs():
    with pytest.raises(nc.NormcError, match="tune: schedules are timed on the target's own chip"):
        copying(target="sm_90", sizes={"n": 500})
    assert copying(target=None)(np.ones(3, np.float32)).tolist() == [1, 1, 1]


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_it_tries_only_what_keeps_the_users_directives_and_bits(batch_invariant):
    g = nc.Graph()
    g.output(nc.layer_norm(g.input("x", ("n", "d"), "float16")))
    program, own = finish(g), nc.Schedule().cluster(1).resident(2)
    layouts, values, *_ = from_hints(program, {"n": 64, "d": 4096})
    posed = (program, layouts, values, targets.chip("sm_90"), own, batch_invariant)
    (listed,) = compiler.alternatives(*posed, 24)
    assert len(listed) > 2 and all(choices(own).items() <= choices(s).items() for s in listed)
    varied = {name for s in listed for name in choices(s)} - {*choices(own)}
    assert (varied <= {"hold", "persistent"}) == batch_invariant


def test_the_default_stays_unless_another_is_clearly_faster(toy):
    toy.times |= {96: 9.8, 128: 9.9}
    assert threads_for(toy, copying()) == DEFAULT


def test_a_wrong_result_cannot_win(toy):
    toy.wrong = (96,)
    with pytest.warns(RuntimeWarning, match=r"threads\(96\).*not the default's"):
        assert threads_for(toy, copying()) == 128


def test_the_end_of_a_large_result_is_checked(toy, monkeypatch):
    monkeypatch.setattr(timing, "_WINDOW", 4)
    test_a_wrong_result_cannot_win(toy)


def test_the_winner_is_kept_by_card_and_size_class(toy):
    first = copying()
    assert threads_for(toy, first) == 96
    toy.times[64] = 1.0
    cache._memory.clear()  # as in another process
    assert threads_for(toy, copying(), 400) == 96
    assert threads_for(toy, first, 600) == 64
    toy.card.name = b"Another\0"
    assert threads_for(toy, copying()) == 64


def test_it_gives_up_on_time(toy, monkeypatch):
    monkeypatch.setattr(tuner, "TIMING_SECONDS", 0)
    assert threads_for(toy, copying()) == DEFAULT


def test_it_works_in_cold_memory_of_its_own_and_gives_all_back(toy):
    driver, x = toy.card.driver, nc.to_device(np.ones(500, np.float32))
    y = copying()(x)
    *trials, real = driver.launches
    assert all(trial.stream == 77 and real.args[0] not in trial.args for trial in trials)
    sources = {launch.args[0] for launch in toy.card.graphs[0]}
    assert len(sources) * 2 * 2048 >= 3 * driver.attributes["L2_CACHE_SIZE"]
    driver.settle()
    assert driver.memory.keys() == {x._view.pointer, y._view.pointer}
    for made, destroyed in (
        ("cuGraphInstantiate", "cuGraphExecDestroy"),
        ("cuStreamCreate", "cuStreamDestroy"),
    ):
        assert len(driver.calls(made)) == len(driver.calls(destroyed))


def test_explain_measures_against_a_copy(toy):
    text = copying(tune=False).explain(measure=True)
    assert "Takes 10.0 us" in text and "40% of the speed of a copy" in text
    with pytest.raises(BadValue, match="measure: got the target 'numpy'"):
        copying(target="numpy").explain(measure=True)


def paged_cache():
    g = nc.Graph()
    cache, table = g.input("cache", (4096, 64), "float32"), g.input("table", (4, 64), "float32")
    slots, positions = g.input("slots", (2, 3), "int64"), g.input("positions", (6,), "int32")
    shifted = g.input("shifted", (6,), "int64")
    nc.scatter(cache, slots.flatten(), nc.rms_norm(table[positions] + table[shifted + 2]))
    return nc.compile(g, target="cuda")


def test_made_up_indices_are_in_range_and_no_slot_repeats(card):
    function = paged_cache()
    built, problem = function._shown()
    with timing.bench(function.program, problem._replace(ordinal=0), built.device) as bench:
        slots, positions, shifted = (bench._sample(slot)[0].tolist() for slot in (2, 3, 4))
    assert slots == [0, 1, 2, 3, 4, 5] and positions == [0, 1, 2, 3, -1, -1]
    assert {*shifted} <= {0, 1}


def test_the_copy_beside_a_scatter_moves_only_the_rows_that_it_does(card, monkeypatch):
    sizes = []
    monkeypatch.setattr(timing, "beside_copy", lambda *given: sizes.append(given[-1]) or [1, 1])
    assert "inputs and outputs are 2.1 MB" in paged_cache().explain(measure=True)
    assert 6 * 64 * 4 < sizes[0] < 10_000


def batch_norm(rows, channels):
    g = nc.Graph()
    x = g.input("x", (rows, channels), "float16")
    mean, var = (g.input(name, (channels,), "float32") for name in ("mean", "var"))
    g.output(nc.silu(nc.batch_norm(x, running_mean=mean, running_var=var)))
    return g


@pytest.mark.filterwarnings("error")
def test_real_schedules_pass_the_check(card, monkeypatch, capsys):
    class Emulated(Emulator):
        def bind(self, launches):
            return super().bind([replace(x, binary=self.build(x.binary.code)) for x in launches])

    monkeypatch.setattr(timing, "Cuda", lambda *_: Emulated())
    monkeypatch.setattr(tuner, "CANDIDATES", 3)
    monkeypatch.setattr(tuner, "TIMING_SECONDS", 600)
    monkeypatch.setattr(tuner, "COMPILE_SECONDS", 600)
    nc.compile(batch_norm(100, 32), target="cuda", tune=True)
    assert "timed 3 schedules" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_on_a_gpu_it_is_quick_right_and_repeatable(monkeypatch):
    monkeypatch.setattr(tuner, "CANDIDATES", 6)
    graph, x = batch_norm(8192, 256), randn(8192, 256, dtype=torch.float16, device="cuda")
    start, results = time.monotonic(), []
    for _ in range(2):
        mean, var = torch.zeros(256, device="cuda"), torch.ones(256, device="cuda")
        expected = support.running_statistics(x, mean, var)
        function = nc.compile(graph, target="cuda", tune=True)
        results.append(function(x, mean, var))
        for actual, exact in zip((mean, var), expected, strict=True):
            support.assert_accurate(actual, exact)
    assert time.monotonic() - start < 30
    support.assert_same_bits(*results)
    support.assert_matches(results[0], torch.nn.functional.silu(support.batch_norm(x)))
    print(text := function.explain(measure=True))
    assert "of the speed of a copy" in text


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_on_a_gpu_a_chips_name_tunes_and_batch_invariant_bits_stay(monkeypatch, capsys):
    monkeypatch.setattr(tuner, "CANDIDATES", 4)
    monkeypatch.setattr(tuner, "CLEARLY_FASTER", 10.0)  # so that there is always a winner
    chip = "sm_{}{}".format(*torch.cuda.get_device_capability())
    x = randn(2048, 4096, dtype=torch.float16, device="cuda")
    tuned = nc.jit(lambda x: nc.layer_norm(x), target=chip, tune=True, batch_invariant=True)(x)
    assert "timed" in capsys.readouterr().err
    alone = nc.jit(lambda x: nc.layer_norm(x), batch_invariant=True)(x[:1])
    support.assert_same_bits(alone, tuned[:1])


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_on_a_gpu_the_winner_is_one_of_the_listed_candidates():
    graph = batch_norm(8192, 256)
    tries = nc.compile(graph, target="cuda").candidates()[:3]
    sources = {nc.compile(graph, target="cuda", schedule=each.schedule).source for each in tries}
    assert nc.compile(graph, target="cuda", tune=tries).source in sources


def test_the_copy_kernel_compiles():
    assert nvrtc.build(timing._COPY, "sm_80").spills == 0
