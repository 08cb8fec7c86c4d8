"""`compile` and its functions: arguments, sizes, `out=`, overlap, and the choice of variants."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import normc as nc
from normc.api import calls
from normc.compiler import targets
from normc.compiler.variant import Address, Step, Variant
from normc.errors import BadType, BadValue
from normc.ir.sizes import symbol
from normc.runtime.launch import Binary, Code, Scalar
from normc.schedules.device import chip
from normc.schedules.shape_env import ShapeEnv
from tests import support
from tests.support import randn


def scaled_norm():
    g = nc.Graph()
    x, w = g.input("x", ("n", 8), "float32"), g.input("w", (8,), "float32")
    g.output(nc.rms_norm(x, w) * g.scalar("scale"))
    return g


def add_norm():
    g = nc.Graph()
    h = g.input("x", ("n", 8), "float32") + g.input("r", ("n", 8), "float32")
    g.output(nc.rms_norm(h), h)
    return g


def batch_norm():
    g = nc.Graph()
    x = g.input("x", ("n", 4), "float32")
    mean, var = (g.input(name, (4,), "float32") for name in ("mean", "var"))
    g.output(nc.batch_norm(x, running_mean=mean, running_var=var))
    return g


def identity(*shapes):
    g = nc.Graph()
    g.output(*[g.input(f"x{i}", shape, "float32") for i, shape in enumerate(shapes)])
    return g


def test_arguments_go_by_position_or_by_name(target, device):
    fn = nc.compile(scaled_norm(), target=target)
    x, w = randn(5, 8, device=device), randn(8, device=device, seed=1)
    exact = support.rms_norm(x, w)
    support.assert_matches(fn(x, w, 2.0), 2 * exact)
    support.assert_matches(fn(x, w, 0.5), 0.5 * exact)
    support.assert_matches(fn(x, scale=3, w=w), 3 * exact)
    support.assert_matches(fn(x.cpu().numpy(), w, np.float32(2)), 2 * exact)
    assert fn.target == target


X, W = torch.ones(5, 8), torch.ones(8)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((X, W), {}, BadType, "scale: missing; got 2 arguments, expected 3: x, w, scale"),
        ((X, W, 1.0, 1.0), {}, BadType, "got 4, expected 3"),
        ((X, W, 1.0), {"y": 1}, BadType, "y: got an unknown argument"),
        ((X, W, 1.0), {"w": W}, BadType, "w: got it by position and by name"),
        ((X, [1.0] * 8, 1.0), {}, BadType, "w: got list, expected an array"),
        ((X, 1.0, W), {}, BadType, "scale: got Tensor, expected a float"),
        ((X, W.clone().requires_grad_(), W), {}, BadType, "scale: got Tensor, expected a float"),
        ((X, W, 10**400), {}, BadValue, "scale: got a number too large"),
        ((X.long(), W, 1.0), {}, BadType, "x: got dtype int64, expected float32"),
        ((X, W[:7], 1.0), {}, BadValue, r"w: got the shape \(7\), expected \(8\)"),
        ((X[0], W, 1.0), {}, BadValue, r"x: got the shape \(8\), expected \(n, 8\)"),
        ((X, W, 1.0), {"out": X[:4].clone()}, BadValue, r"out: .*\(n, 8\) with n = 5"),
        ((X, W, 1.0), {"out": X.half()}, BadType, "out: got dtype float16, expected float32"),
        ((X, W, 1.0), {"out": (X, X)}, BadValue, "out: got 2 arrays, expected 1"),
        ((X, W, 1.0), {"out": X.clone().requires_grad_()}, BadValue, "out: .*require grad"),
    ],
)
def test_bad_arguments_are_named_after_a_warm_call(args, kwargs, error, message):
    fn = nc.compile(scaled_norm(), target="numpy")
    fn(X, W, 1.0)
    with pytest.raises(error, match=message):
        fn(*args, **kwargs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tpu"}, "target: got 'tpu'"),
        ({"target": 90}, "target: got 90"),
        ({"schedule": {"threads": 64}}, "schedule: got"),
        ({"tune": "yes"}, "tune: got 'yes'"),
        ({"sizes": {"m": 3}}, "sizes: got 'm', expected one of the graph's symbols: n"),
        ({"sizes": {"n": -1}}, "0 or more"),
        ({"sizes": {"n": 2**70}}, r"at most 2\*\*56"),
        ({"sizes": {"n": 1}}, "sizes: .*more than 1 value"),
        ({"sizes": [2]}, "sizes: got list"),
        ({"batch_invariant": True}, "batch_invariant: .*batch statistics"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(nc.NormcError, match=message):
        nc.compile(batch_norm(), **{"target": "numpy", **options})


def test_inputs_may_be_called_self_and_out():
    g = nc.Graph()
    g.output(g.input("self", (2,), "float64") - g.input("out", (2,), "float64"))
    fn, a, b, c = nc.compile(g, target="numpy"), np.full(2, 3.0), np.ones(2), np.zeros(2)
    assert fn(self=a, out=b).tolist() == [2, 2]
    assert fn(a, b, out=c) is c and c.tolist() == [2, 2]


def test_sizes_are_solved_from_products():
    g = nc.Graph()
    (h,) = g.input("rows", ("h",), "float32").shape
    (w,) = nc.Graph().input("columns", ("w",), "float32").shape
    g.output(g.input("flat", (2 * h * w,), "float32").reshape(h, 2, w))
    fn = nc.compile(g, target="numpy")
    assert fn(torch.ones(3), torch.ones(30)).shape == (3, 2, 5)
    with pytest.raises(BadValue, match=r"flat: got the shape \(31\), expected \(2\*h\*w\)"):
        fn(torch.ones(3), torch.ones(31))
    with pytest.raises(BadValue, match="determines the size h, w"):
        nc.compile(identity((h * w,)), target="numpy")
    assert nc.compile(identity((h * h,)), target="numpy")(torch.ones(49)).shape == (49,)


def test_sizes_are_checked_at_the_call():
    with pytest.raises(BadValue, match=r"x1: got the shape \(4\), expected \(n\) with n = 3"):
        nc.compile(identity(("n",), ("n",)), target="numpy")(torch.ones(3), torch.ones(4))
    with pytest.raises(BadValue, match=r"more than 1 value.*x is \(1, 4\)"):
        nc.compile(batch_norm(), target="numpy")(torch.ones(1, 4), torch.ones(4), torch.ones(4))


def test_out_may_give_some_outputs_and_may_be_an_input(target, device):
    fn = nc.compile(add_norm(), target=target)
    x, r = randn(5, 8, device=device), randn(5, 8, device=device, seed=1)
    for out in (r, r, x, torch.empty_like(x), torch.empty_like(x), r):
        total, version = x + r, out._version
        y, h = fn(x, r, out=(None, out))
        assert h is out and out._version > version
        support.assert_same_bits(h, total)
        support.assert_matches(y, support.rms_norm(total))


def test_out_may_interleave_with_an_input(target, device):
    both = randn(5, 16, device=device)
    x = both[:, :8].clone()
    nc.compile(scaled_norm(), target=target)(both[:, :8], W.to(device), 1.0, out=both[:, 8:])
    support.assert_same_bits(both[:, :8], x)
    support.assert_matches(both[:, 8:], support.rms_norm(x))


def test_other_overlap_is_refused():
    fn, memory, r, y = nc.compile(add_norm(), target="numpy"), *torch.ones(3, 9, 8)
    x, r, y = memory[:8], r[:8], y[:8]
    for out in ((y, None), (x, None), (y, y.clone())):
        fn(x, r, out=out)
    for arguments, out, message in [
        ((x, r), (memory[1:], None), r"out\[0\]: .*overlaps x"),
        ((x, r), (x.T, None), r"out\[0\]: .*overlaps x"),
        ((x, r), (y, y), r"overlaps out\[1\]"),
        ((x, x), (x, None), "overlaps r"),
        ((x, r), (y[0].expand(8, 8), None), "elements overlap each other"),
    ]:
        with pytest.raises(BadValue, match=message):
            fn(*arguments, out=out)


def test_running_statistics_are_updated_and_versioned_on_every_call(target, device):
    fn, x = nc.compile(batch_norm(), target=target), randn(6, 4, device=device)
    mean, var = torch.zeros(4, device=device), torch.ones(4, device=device)
    for calls_so_far in (1, 2):
        exact = support.running_statistics(x, mean, var)
        fn(x, mean, var)
        support.assert_matches(torch.stack([mean, var]), torch.stack(exact))
        assert (mean._version, var._version, x._version) == (calls_so_far, calls_so_far, 0)
    for arguments in ((x, mean, mean), (x, x[5], var)):
        with pytest.raises(BadValue, match=r"mean: .*overlaps"):
            fn(*arguments)


def test_functions_pickle_and_copy():
    fn = nc.compile(scaled_norm(), target="numpy")
    y = fn(X, W, 2.0)
    support.assert_same_bits(pickle.loads(pickle.dumps(fn))(X, W, 2.0), y)
    assert copy.deepcopy(fn) is fn


def test_the_interpreter_shows_its_program():
    fn = nc.compile(scaled_norm(), target="numpy")
    assert fn.kernels == () and "normalize" in fn.source and fn.source in fn.explain()


def test_signatures_are_bounded(monkeypatch):
    monkeypatch.setattr(calls, "MAX_SIGNATURES", 4)
    fn = nc.compile(identity(("n",)), target="numpy")
    assert [len(fn(torch.ones(n))) for n in range(10)] == list(range(10))
    assert len(fn._calls) <= 4 and len(fn._warm) <= 4


def test_a_chip_builds_without_a_gpu():
    fn = nc.compile(scaled_norm(), target="sm_80", sizes={"n": 32})
    (kernel,) = fn.kernels
    assert kernel.name in fn.source and kernel.registers > 0 and kernel.spills == 0
    assert ".target sm_80" in kernel.ptx and kernel.name in fn.explain()


@pytest.fixture
def spy(monkeypatch):
    """A "cuda" target on the host that records what it is asked to plan and to run."""
    spy = SimpleNamespace(plans=[], runs=[])

    def make_variant(program, layouts, values, device, schedule, batch_invariant):
        spy.plans.append(SimpleNamespace(layouts=layouts, values=values, schedule=schedule))
        facts = ShapeEnv(values)
        source = f"up to {facts.bound(symbol('n'))}"
        step = Step(Code("k", source, "Pf"), (Address(0), Scalar(0)), symbol("n"), 32)
        return Variant(layouts, tuple(facts.guards), (step, step), 100, source)

    def bind(launches):
        return lambda pointers, floats, stream: spy.runs.append((launches, pointers, floats))

    backend = SimpleNamespace(build=lambda code: Binary(code, b""), bind=bind)
    toolchain = targets.Toolchain(lambda _: chip("sm_90"), lambda *_: backend, make_variant)
    monkeypatch.setitem(targets.TARGETS, "cuda", targets.Target(False, toolchain))
    return spy


def test_cold_and_warm_calls_fill_the_same_slots(spy):
    fn = nc.compile(scaled_norm(), target="cuda")
    for scale in (2.0, 3.0):
        y = fn(X, W, scale)
        launches, pointers, floats = spy.runs.pop()
        assert pointers[:3] == [X.data_ptr(), W.data_ptr(), y.data_ptr()]
        assert len(pointers) == 4 and pointers[3] % 256 == 0
        assert floats == [scale, 1e-6] and launches[0].blocks == 5


def test_variants_are_shared_by_layouts_and_guards(spy):
    fn = nc.compile(scaled_norm(), target="cuda")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: fn(torch.ones(n, 8), W, 1.0), (5, 6, 7, 8)))
    assert len(spy.plans) == 1
    fn(torch.ones(9, 8), W, 1.0)
    for width in (12, 20):
        fn(torch.ones(5, width)[:, :8], W, 1.0)
    fn(X, torch.ones(9)[1:], 1.0)
    fn(x := X.clone(), W, 1.0, out=x)
    _, larger, sliced, unaligned, in_place = spy.plans
    assert larger.values == {"n": 9} and sliced.values == {"n": 5, "stride 0.0": 12}
    assert [layout.aligned for layout in unaligned.layouts] == [True, False, True]
    assert [layout.alias for layout in in_place.layouts] == [None, None, 0]


def test_the_first_variant_is_built_at_once_only_for_known_sizes(spy):
    lazy = nc.compile(scaled_norm(), target="cuda")
    assert not spy.plans
    eager = nc.compile(scaled_norm(), target="cuda", sizes={"n": 5})
    eager(X, W, 1.0)
    assert len(spy.plans) == 1
    assert (eager.source, lazy.source, len(eager.kernels)) == ("up to 8", "up to 64", 2)


def test_layout_hints_pick_the_variant_shown(spy):
    g = nc.Graph()
    g.output(g.input("x", ("n", 3, 5), "float32", layout="channels_last") * 2)
    nc.compile(g, target="cuda", sizes={"n": 2})
    assert [layout.strides for layout in spy.plans[0].layouts] == [(15, 1, 3)] * 2


def test_the_tuner_picks_the_schedule_once_for_each_variant(spy, monkeypatch):
    asked, best = [], nc.Schedule().threads(64)
    tuner = SimpleNamespace(best_schedule=lambda *problem: asked.append(problem) or best)
    monkeypatch.setitem(sys.modules, "normc.tools.tuner", tuner)
    fn = nc.compile(scaled_norm(), target="cuda", tune=True)
    for n in (5, 6):
        fn(torch.ones(n, 8), W, 1.0)
    assert len(asked) == 1 and spy.plans[0].schedule == best


def test_a_list_of_schedules_is_for_the_forward_program_alone():
    one, forward = nc.Schedule().threads(64), scaled_norm()
    backward = nc.compile(nc.vjp(forward), target="numpy").program
    single, listed = (nc.compile(forward, target="numpy", schedule=s) for s in (one, [one]))
    assert single.derive(backward).options.schedule == one
    assert listed.derive(backward).options.schedule == nc.Schedule()
    assert listed.derive(listed.program).options.schedule == (one,)


def test_a_python_bool_is_a_condition(target, device):
    def masked(x, flag):
        return nc.where(flag, x, -x), nc.where(flag & (x > 0), x, 0)

    fn, x = nc.jit(masked, target=target), randn(5, 8, device=device)
    support.assert_matches(torch.stack(fn(x, True)), torch.stack([x, x.relu()]))
    support.assert_matches(torch.stack(fn(x, False)), torch.stack([-x, 0 * x]))
