"""A jit function computes what its body would compute now, and keeps none of its arguments."""

import copy
import enum
import functools
import gc
import inspect
import itertools
import math
import types
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import normc as nc
import normc.torch as nt
from normc.api import tracing
from normc.api.function import Function

GAIN = 2.0
TABLE = {"gain": 2.0, "gains": [2.0]}
config = types.ModuleType("config")
CASES = {}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], tracing.trace
    monkeypatch.setattr(tracing, "trace", lambda *args: made.append(1) or trace(*args))
    return made


def case(make):
    """`make` gives a function that multiplies by a gain, what sets that, and further arguments."""
    CASES[make.__name__] = make
    return make


def setter(holder, name="gain"):
    return functools.partial(setattr, holder, name)


def set_global(gain):
    globals()["GAIN"] = gain


def times_gain(x):
    return x * GAIN


class Settings:
    gain = 1.0

    @property
    def computed(self):
        return self.gain + 0.0

    def scale(self, x):
        return x * self.gain

    __call__ = scale


@case
def a_global():
    return times_gain, set_global


@case
def a_global_of_a_helper():
    return lambda x: sum(times_gain(x) for _ in range(1)), set_global


@case
def a_global_of_a_jit_helper():
    inner = nc.jit(times_gain)
    return lambda x: inner(x), set_global


@case
def a_global_of_an_argument():
    return lambda x, helper: helper(x), set_global, times_gain


@case
def a_global_of_a_named_tuples_method():
    class Pair(namedtuple("Pair", "first second")):
        def scale(self, x):
            return x * GAIN

    return lambda x, pair: pair.scale(x), set_global, Pair(1, 2)


@case
def a_global_of_an_enums_method():
    class Mode(enum.Enum):
        FAST = 1

        def scale(self, x):
            return x * GAIN

    return lambda x, mode: mode.scale(x), set_global, Mode.FAST


@case
def a_cell():
    gain = 0.0

    def change(new):
        nonlocal gain
        gain = new

    return lambda x: x * gain, change


@case
def an_item():
    return lambda x: x * TABLE["gains"][0], lambda gain: TABLE["gains"].__setitem__(0, gain)


@case
def an_item_by_a_method():
    return lambda x: x * TABLE.get("gain"), lambda gain: TABLE.update(gain=gain)


@case
def an_attribute_of_a_module():
    return lambda x: x * config.gain, setter(config)


@case
def an_attribute_through_a_variable():
    def function(x):
        alias = config
        return x * alias.gain

    return function, setter(config)


@case
def an_attribute_of_an_argument():
    settings = Settings()
    return lambda x, settings: x * settings.gain, setter(settings), settings


@case
def a_nested_attribute():
    outer = nn.Module()
    outer.inner = nn.Module()
    return lambda x, outer: x * outer.inner.gain, setter(outer.inner), outer


@case
def an_attribute_inside_a_list():
    settings = Settings()
    return lambda x, many: x * many[0].gain, setter(settings), [settings]


@case
def a_class_attribute():
    cls = type("Derived", (Settings,), {})
    return lambda x, settings: settings.scale(x), setter(cls), cls()


@case
def a_property():
    settings = Settings()
    return lambda x, settings: x * settings.computed, setter(settings), settings


@case
def a_callable_object():
    settings = Settings()
    return settings, setter(settings)


@case
def a_bound_method():
    settings = Settings()
    return settings.scale, setter(settings)


@case
def an_attribute_of_a_function():
    def helper():
        pass

    return lambda x: x * [helper][0].gain, setter(helper)


@case
def an_element_of_an_array():
    array = np.zeros(1)
    return lambda x: x * float(array[0]), array.fill


@case
def an_element_of_a_tensor():
    tensor = torch.zeros(())
    return lambda x: x * tensor.item(), tensor.fill_


@case
def a_rebound_helper():
    def change(gain):
        config.helper = functools.partial(lambda gain, x: x * gain, gain)

    return lambda x: config.helper(x), change


@case
def a_default():
    def function(x, gain=1.0):
        return x * gain

    return function, lambda gain: setattr(function, "__defaults__", (gain,))


@case
def an_item_of_a_default():
    def function(x, gains=[1.0]):  # noqa: B006
        return x * gains[0]

    return function, lambda gain: function.__defaults__[0].__setitem__(0, gain)


@case
def a_keyword_default_of_a_helper():
    def helper(x, *, gain=1.0):
        return x * gain

    return lambda x: helper(x), lambda gain: helper.__kwdefaults__.update(gain=gain)


def compiled_by_torch(function, backend="aot_eager", **options):
    return torch.compile(lambda *args: function(*args), backend=backend, **options)


ROUTES = {
    "torch": lambda fn: fn,
    "numpy": lambda fn: lambda x, *rest: fn(x.detach().numpy(), *rest),
    "dynamo": functools.partial(compiled_by_torch, fullgraph=True),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", CASES)
def test_a_change_is_seen_in(name, route):
    function, change, *rest = CASES[name]()
    fn = ROUTES[route](nc.jit(function))
    for gain in (2.0, 2.0, 3.0, 3.0, 2.0):
        change(gain)
        assert fn(torch.ones(2), *rest).tolist() == [gain] * 2


def test_compiled_is_the_function_for_the_state_at_that_time():
    fn, x, functions = nc.jit(times_gain), torch.ones(2), []
    for gain in (2.0, 3.0):
        set_global(gain)
        functions.append(fn.compiled(x))
    before = nc.cache_info()
    assert [f(x)[0] for f in (*functions, fn)] == [2, 3, 3]
    assert nc.cache_info().compiles == before.compiles


def test_a_float_that_changes_builds_nothing_forward_or_backward(monkeypatch):
    fn, x = nc.jit(times_gain), torch.ones(2, requires_grad=True)
    for gain in range(12):
        set_global(gain + 0.5)
        assert torch.autograd.grad(fn(x).sum(), x)[0].tolist() == [gain + 0.5] * 2
        monkeypatch.setattr(Function, "__init__", None)


@pytest.mark.parametrize("route", ["torch", "numpy"])
def test_a_body_that_changes_what_it_reads_runs_once_in_each_call(route):
    counter, log = itertools.count(1), []
    fn = ROUTES[route](nc.jit(lambda x: x * float(next(counter))))
    assert [fn(torch.ones(2))[0] for _ in range(3)] == [1, 2, 3]
    fn = ROUTES[route](nc.jit(lambda x: log.append(0) or x * float(len(log))))
    assert [fn(torch.ones(2))[0] for _ in range(3)] == [1, 2, 3]


def test_a_body_that_never_repeats_runs_outside_dynamos_graph():
    counter = itertools.count(1)
    fn = compiled_by_torch(nc.jit(lambda x: x * float(next(counter))))
    first, second, third = (fn(torch.ones(2))[0] for _ in range(3))
    assert (second - first, third - second) == (1, 1)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("var", torch.ones(2))

    @nc.jit
    def norm(self, x, mean, var):
        return nc.batch_norm(x, running_mean=mean, running_var=var, training=self.training)

    def forward(self, x):
        return self.norm(x, self.mean, self.var)


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager", "normc"])
def test_a_method_follows_train_and_eval(backend, traces):
    ours, theirs = Norm(), nn.BatchNorm1d(2, affine=False)
    run = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
    for step, training in enumerate([True, False] * 3):
        x = torch.arange(8.0).reshape(4, 2) * step
        ours.train(training), theirs.train(training)
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            torch.testing.assert_close(run(x), theirs(x))
        torch.testing.assert_close(ours.mean, theirs.running_mean)
    assert backend or len(traces) == 2


class Scale(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.weight = gain, nn.Parameter(torch.ones(2))

    @nc.jit
    def forward(self, x):
        return x * self.gain


def test_a_jit_forward_under_torch_compile():
    for gain in (2.0, 3.0):
        fn = torch.compile(Scale(gain), backend="aot_eager", fullgraph=True)
        assert fn(torch.ones(2))[0] == gain
    assert list(inspect.signature(Scale(1.0).forward).parameters) == ["x"]


def test_an_assignment_in_compiled_code_reaches_the_function():
    module, fn = Scale(1.0), nc.jit(lambda x: x * GAIN * TABLE["gain"])

    def assign_global(x):
        global GAIN
        GAIN = 5.0
        return fn(x)

    def assign_item(x):
        TABLE["gain"] = 7.0
        return fn(x)

    def assign_attribute(x):
        module.gain = 3.0
        return module(x)

    for step, expected in [(assign_global, 5), (assign_item, 7), (assign_attribute, 3)]:
        set_global(1.0), TABLE.update(gain=1.0)
        assert torch.compile(step, backend="aot_eager")(torch.ones(2))[0] == expected


def test_an_unrelated_assignment_breaks_no_graph():
    module = Scale(2.0)

    def step(x):
        module.calls = 1
        return module(x)

    assert torch.compile(step, backend="aot_eager", fullgraph=True)(torch.ones(2))[0] == 2


def test_an_argument_that_compiled_code_makes():
    fn = nc.jit(lambda x, helper: helper(x))
    step = torch.compile(lambda x, n: fn(x, lambda y: y * n), backend="aot_eager")
    assert [step(torch.ones(2), n)[0] for n in (2, 3)] == [2, 3]


def test_a_module_is_freed_at_once_and_its_successor_is_traced_afresh():
    gc.disable()
    try:
        for gain in range(2, 8):
            module = Scale(float(gain))
            assert [module(torch.ones(gain))[0] for _ in range(2)] == [gain] * 2
            references = weakref.ref(module), weakref.ref(module.weight)
            del module
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_module_is_freed_after_torch_compile():
    module = Scale(2.0)
    torch.compile(module, backend="aot_eager", fullgraph=True)(torch.ones(2))
    reference = weakref.ref(module)
    del module
    gc.collect()
    assert reference() is None


def test_a_closure_that_is_an_argument_is_freed():
    def closure(module):
        return lambda x: x * module.gain

    fn, module = nc.jit(lambda x, helper: helper(x)), Scale(2.0)
    assert fn(torch.ones(2), closure(module))[0] == 2
    reference = weakref.ref(module)
    del module
    assert reference() is None


class Kind(enum.Enum):
    PLAIN = "plain"


def power(x, n, *, base=1.0):
    return x * power(x, n - 1) if n else base


def test_modules_functions_and_constants_are_traced_once(traces):
    @nc.jit
    def fn(x, kind, pair, settings, dtype=torch.float32):
        if kind is not Kind.PLAIN or not isinstance(pair.first, int):
            raise ValueError(f"got {kind}")
        y = nc.rms_norm(power(x, 2)) * math.sqrt(len(TABLE)) * np.float32(GAIN)
        return (settings.scale(y) / torch.finfo(dtype).max).astype(dtype)

    pair = namedtuple("Pair", "first second")(1, 2.0)
    for _ in range(3):
        fn(torch.ones(2), Kind.PLAIN, pair, Settings())
    assert len(traces) == 1


def test_the_drop_in_modules_are_traced_once(traces, monkeypatch):
    monkeypatch.setattr("normc.torch.small.ENABLED", False)
    modules = nt.LayerNorm(5), nt.RMSNorm(5), nt.GroupNorm(1, 3, activation="elu")
    model = nn.Sequential(*modules, nt.BatchNorm1d(3), nt.InstanceNorm1d(3))
    with torch.no_grad():
        model(torch.ones(2, 3, 5))
        traces.clear()
        model(torch.ones(2, 3, 5))
    assert not traces


def test_normc_and_other_libraries_of_functions_are_traced_once(traces):
    def helper(library, x):
        import math

        return getattr(library, Kind.PLAIN.value.replace("plain", "relu"))(x) * math.sqrt(4)

    fn = nc.jit(lambda x: helper(nc, x) / int(np.prod(x.shape)))
    for _ in range(3):
        assert fn(torch.ones(2)).tolist() == [1, 1]
    assert len(traces) == 1


def test_an_attribute_that_a_helper_gains_is_seen():
    def helper():
        pass

    fn = nc.jit(lambda x: x * getattr(helper, "gain", 1.0))
    assert fn(torch.ones(1)).item() == 1
    helper.gain = 3.0
    assert fn(torch.ones(1)).item() == 3


def test_a_copied_modules_jit_method_reads_the_copy():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fused = nc.jit(self.body)

        def body(self, x):
            return x * (2.0 if self.training else 3.0)

    original = Block()
    copied = copy.deepcopy(original).eval()
    assert [m.fused(torch.ones(1)).item() for m in (original, copied)] == [2, 3]


def test_an_inner_functions_schedule_is_refused():
    inner = nc.jit(lambda x: nc.rms_norm(x), schedule=nc.Schedule().threads(64))
    with pytest.raises(ValueError, match="give it to the function that calls"):
        nc.jit(lambda x: inner(x) + 1)(torch.ones(2, 8))
