"""Directives that name something: a value, an operand, a kernel or the backward pass."""

import pickle

import numpy as np
import pytest
import torch

import normc as nc
from normc.aot import manifest
from normc.errors import BadType, BadValue
from normc.torch import stored
from tests import support
from tests.schedules.plans import COLUMN, ROW, S


def added(rows=6, returned=True):
    g = nc.Graph()
    x, r = (g.input(name, (rows, 512), "float32") for name in "xr")
    h = (x + r).named("h")
    g.output(nc.layer_norm(h, g.input("w", (512,), "float32")), *[h] * returned)
    return g


def arrays(rows=6):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in ((rows, 512), (rows, 512), 512)]


def check(graph, schedule, target="emulator"):
    fn = nc.compile(graph, target=target, schedule=schedule)
    expected = nc.compile(graph, target="numpy")(*arrays())
    np.testing.assert_allclose(fn(*arrays()), expected, rtol=1e-4, atol=1e-5)
    return fn


def threads(fn):
    return [step.threads for step in fn._shown()[0].variant.steps]


@pytest.mark.usefixtures("limit")
@pytest.mark.parametrize("returned", [False, True])
def test_a_cut_starts_a_region_and_reads_an_output_where_there_is_one(returned, target):
    fn = check(added(returned=returned), [S.cut("h").threads(64), S.threads(96)], target)
    assert threads(fn) == [64, 96] and "the schedule cuts there" in fn.explain()
    assert ("workspace" in fn.explain()) != returned and "shares no" not in fn.explain()


def test_a_cut_does_not_round_and_keeps_the_layout():
    def body(x):
        return nc.group_norm((x * 1.001).named("h"), 2)[:, 1:] - x[:, :3]

    x = support.channels_last(support.randn(2, 4, 8, 8, dtype=torch.bfloat16))
    whole, cut = (nc.jit(body, target="emulator", schedule=s) for s in (None, S.cut("h")))
    assert "h: float32" in cut.compiled(x).source
    torch.testing.assert_close(cut(x), whole(x), rtol=2**-7, atol=1e-5)


def test_each_kernel_of_a_region_takes_its_own_directives():
    schedule = S.threads(64).split(2).combine(True).kernel(1, S.threads(96))
    assert threads(check(added(), schedule)) == [64, 96, 64]
    assert len(check(added(), S.threads(32).split(2).combine(False)).kernels) == 2
    assert threads(check(added(), S.threads(64).kernel(0, S.threads(32)).split(1))) == [32]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (S.cut("y"), r"cut\('y'\) cannot work here: .* are \['h'\]"),
        (S.split(1).kernel(1, S.threads(64)), r"kernel\(1, ...\) .* has 1 kernel"),
        (S.hold("shared", "y"), r"can hold are \['r', 'x'\]"),
        (S.hold("shared", "w"), r"only its full-size operands \['r', 'x'\] are held"),
        (S.hold("shared", "x").split(2), r'hold\("memory", "x"\) would'),
        (S.template("row").lanes(24), "a power of two, or whole warps"),
    ],
)
def test_a_name_that_reaches_nothing_is_refused(schedule, message):
    with pytest.raises(BadValue, match=message):
        nc.compile(added(), target="emulator", schedule=schedule)


def test_bad_arguments_are_named():
    with pytest.raises(BadValue, match="kernel: got the index -1"):
        S.kernel(-1, S)
    with pytest.raises(BadType, match="backward: got 3"):
        S.backward(3)
    with pytest.raises(BadValue, match="several backward schedules"):
        nc.jit(abs, schedule=[S.backward(S), S.backward(S.rows(1))])


def test_an_empty_call_needs_none_of_the_kernels_that_are_named():
    schedule = S.cut("h").kernel(1, S.threads(64)).hold("shared", "h")
    fn = nc.compile(nc.vjp(added("n")), target="emulator", schedule=schedule)
    x, r, w = arrays(0)
    assert not fn(x, r, w, x, x)[2].any()


def _layer(library, x, r, w):
    return library.layer_norm(x + r, w)


def _group(library, x, r, w):
    return library.group_norm(x + r, 4, w)


ROWS, ODD, IMAGES = (21, 1024), (21, 1003), (5, 40, 16, 24)
MIXED = {
    "registers": (_layer, ROWS, ROW.threads(64).hold("registers").hold("shared", "x")),
    "reread": (_layer, ODD, ROW.threads(64).hold("registers", "x").hold("memory", "r")),
    "chunks": (_layer, ODD, ROW.threads(32).unroll(1).hold("memory").hold("shared", "x")),
    "cluster": (_layer, ROWS, ROW.threads(32).cluster(2).hold("shared").hold("registers", "r")),
    "gang": (_layer, ROWS, ROW.threads(32).gang(2).hold("shared").hold("memory", "r")),
    "loop": (_layer, ODD, ROW.hold("shared").hold("registers", "r").persistent(True)),
    "column": (_group, IMAGES, COLUMN.rows(40).hold("shared").hold("registers", "r")),
    "turned": (_group, IMAGES, COLUMN.rows(40).hold("shared").hold("memory", "r")),
}


@pytest.mark.usefixtures("limit")
@pytest.mark.parametrize("name", MIXED)
def test_operands_wait_in_different_places_forward_and_backward(name, target, device):
    norm, shape, schedule = MIXED[name]
    x, r, dy = support.randn(3, *shape, dtype=torch.bfloat16, device=device)
    if norm is _group:
        x, r = support.channels_last(x), r if name == "turned" else support.channels_last(r)
    operands = [t.requires_grad_() for t in (x, r, 1 + support.randn(shape[1], device=device) / 4)]
    both = schedule if name == "gang" else schedule.backward(schedule.hold("shared", "grad_0"))
    fn = nc.jit(lambda x, r, w: norm(nc, x, r, w), target=target, schedule=both)
    source = fn.compiled(*operands).source
    assert ("x_data[THREADS]" in source) == (name != "reread") and "r_data[THREADS]" not in source

    def reference(x, r, w):
        return norm(support, x.double(), r, w)

    support.assert_matches(y := fn(*operands), reference(*operands))
    exact = support.gradients(reference, operands, dy)
    for gradient, expected in zip(torch.autograd.grad(y, operands, dy), exact, strict=True):
        support.assert_accurate(gradient, expected)


def test_backward_takes_its_own_schedule_or_the_directives_that_name_nothing():
    def backward_of(schedule):
        fn = nc.compile(added(), target="emulator", schedule=schedule)
        y, h = fn(*(torch.from_numpy(x).requires_grad_() for x in arrays()))
        (y + h).sum().backward()
        (step,) = (step for step in fn.derived.values() if hasattr(step, "backwards"))
        (backward,) = step.backwards.values()
        return backward.function

    named = S.threads(96).cut("h").hold("shared", "h").kernel(0, S.threads(64))
    assert backward_of(named).options.schedule == S.threads(96)
    own = S.template("persistent").threads(64).kernel(1, S.threads(32))
    assert threads(backward_of([S.backward(own)])) == [64, 32]


@pytest.mark.parametrize("own", [S, S.threads(64), S.cut("h"), S.split(2).kernel(1, S.threads(64))])
def test_candidates_are_legal_and_the_best_is_the_planners_choice(own):
    fn = nc.compile(added(), target="emulator", schedule=own)
    found = fn.candidates()
    times = [each.estimated_us for each in found]
    assert len({each.schedule for each in found}) == len(found) > 3
    assert times == sorted(times) and times[0] > 0
    problem = fn._problem()
    first, *others = (fn._builder.plan(problem, c.schedule) for c in found[:: len(found) // 4])
    assert first.source == fn.source and len({fn.source, *(v.source for v in others)}) > 3
    assert nc.jit(abs, tune=found[:2]).options.tune == (found[0].schedule, found[1].schedule)
    assert nc.compile(added(), target="numpy").candidates() == []


def test_it_is_stored_wherever_a_schedule_is(tmp_path):
    schedule = S.hold("shared").hold("registers", "r").backward([S.cut("h")])
    fn = nc.compile(added(), target="emulator", schedule=schedule)
    assert pickle.loads(pickle.dumps(fn)).options == fn.options
    assert stored.function_of(stored.text_of(fn), False).options == fn.options
    folder = nc.export(added(), tmp_path / "mixed", targets=["sm_90"], schedule=schedule)
    assert manifest.parse(folder)["version"] == 4
    assert 'hold("registers", "r")' in repr(nc.load(folder).kernels[0].schedule)
