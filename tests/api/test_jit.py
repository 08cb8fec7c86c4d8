"""`jit`: what is traced, what specializes, and when sizes become symbols."""

import copy
import math
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch

import normc as nc
from normc.api import tracing
from normc.errors import BadType, BadValue
from tests import support
from tests.support import randn

Pair = namedtuple("Pair", "first second")


@nc.jit
def add_norm(x, residual, weight=None, *, eps=1e-6):
    h = x + residual
    return nc.rms_norm(h, weight, eps=eps), h


@pytest.fixture
def traces(monkeypatch):
    """The shape of the first argument in each trace that succeeds."""
    shapes, trace = [], tracing.trace

    def counted(*args):
        program = (result := trace(*args)).program
        shapes.append(tuple(n if isinstance(n, int) else "?" for n in program.inputs[0].shape))
        return result

    monkeypatch.setattr(tracing, "trace", counted)
    return shapes


def test_positions_names_and_defaults(target, device):
    fn = nc.jit(add_norm.__wrapped__, target=target)
    x, r, w = (randn(*s, device=device, seed=i) for i, s in enumerate([(4, 8), (4, 8), (8,)]))
    for _ in ("cold", "warm"):
        support.assert_matches(fn(x, r)[0], support.rms_norm(x + r))
        support.assert_matches(fn(x, r, w)[0], support.rms_norm(x + r, w))
        y, h = fn(eps=0.5, weight=w, residual=r, x=x)
        support.assert_matches(y, support.rms_norm(x + r, w, eps=0.5))
        support.assert_same_bits(h, x + r)


def test_compiled_takes_the_arrays_and_floats_by_their_parameters_names():
    x = np.ones((4, 8), "float32")
    fn = add_norm.compiled(residual=x, x=x)
    assert [node.name for node in fn.program.inputs] == ["x", "residual", "eps"]
    assert (fn.target, fn.program.name) == ("cpu", "add_norm")
    np.testing.assert_array_equal(fn(x, x, 0.0)[0], x)


def test_compiled_shows_the_variant_for_those_arguments():
    fn, x = nc.jit(lambda x: nc.layer_norm(x), target="sm_90"), torch.ones(64, 64)
    dense, transposed = fn.compiled(x), fn.compiled(x.T)
    assert dense.source != transposed.source
    assert dense.source == fn.compiled(x).source


def test_nested_arguments_and_results():
    @nc.jit
    def fn(pair, table, *rest, **named):
        total = pair.first + pair.second[0] * table["gain"] + rest[0] + named["last"]
        return {"total": total, "others": [Pair(-total, None), table["label"]]}

    for make in (np.ones, torch.ones, torch.ones):
        x = make(2)
        result = fn(Pair(x, [2 * x]), {"gain": 3.0, "label": "a"}, 4 * x, last=x)
        assert result["total"].tolist() == [12, 12]
        (pair, label) = result["others"]
        assert (pair.first.tolist(), pair.second, label) == ([-12, -12], None, "a")


def test_names_that_would_clash_stay_apart():
    fn = nc.jit(lambda x, x_0: x[0] - x_0).compiled([np.ones(2)], np.ones(2))
    assert [node.name for node in fn.program.inputs] == ["x_0_", "x_0"]


def test_floats_never_trace_again_and_other_values_do(traces):
    fn = nc.jit(lambda x, p: x * p)
    for p in (1, 1.0, True, 2.5, np.float32(3), 1, np.int64(1), True, 2.5):
        assert fn(torch.ones(1), p).item() == p
    assert len(traces) == 3  # for an int, a float and a bool


def test_dtypes_strings_and_functions_specialize():
    fn = nc.jit(lambda x, act, dtype: act(x).astype(dtype))
    for _ in ("cold", "warm"):
        assert fn(-torch.ones(1), nc.relu, torch.float16).tolist() == [0]
        assert fn(-torch.ones(1), nc.abs, "int8").tolist() == [1]
        assert fn(-torch.ones(1), nc.abs, np.float64).dtype == torch.float64


def test_methods():
    class Scale:
        def __init__(self, gain):
            self.gain = gain

        @nc.jit
        def apply(self, x):
            return x * self.gain

    x = torch.ones(1)
    assert [Scale(gain).apply(x).item() for gain in (2.0, 3.0)] == [2, 3]
    assert Scale(4.0).apply.compiled(x)(x).item() == 4


def test_a_call_on_traced_values_is_inlined():
    g = nc.Graph()
    x = g.input("x", (4, 8), "float32")
    g.output(*add_norm(x, x))
    assert "normalize" in str(g)


def test_out():
    x, r = torch.ones(2, 8), torch.ones(2, 8)
    add_norm(x, r)
    assert add_norm(x, r, out=(None, r))[1] is r and r[0, 0] == 2
    assert nc.jit(lambda x, out: x + out)(x, out=r)[0, 0] == 3


def test_gradients_flow_in_cold_and_warm_calls():
    fn = nc.jit(lambda x, n, gain: x * n * gain)
    x = torch.ones(3, requires_grad=True)
    for _ in ("cold", "warm"):
        assert torch.autograd.grad(fn(x, 2, 3.0).sum(), x)[0].tolist() == [6] * 3
        with torch.no_grad():
            assert not fn(x, 2, 3.0).requires_grad


def test_running_statistics_after_static_arguments():
    @nc.jit
    def fn(training, x, mean, var):
        nc.batch_norm(x, running_mean=mean, running_var=var, training=training, momentum=0.5)

    x, mean, var = torch.full((4, 2), 8.0), torch.zeros(2), torch.ones(2)
    for count, expected in enumerate((4, 6, 7), 1):
        assert fn(True, x, mean, var) is None
        assert (mean[0], mean._version, x._version) == (expected, count, 0)


def test_sizes_that_change_become_symbols_but_0_and_1_do_not(traces):
    fn = nc.jit(lambda x, r, w: nc.rms_norm(x + r, w))
    for shape in [(4, 8), (4, 8), (5, 8), (9, 8), (8, 8), (1, 8), (0, 8), (3, 6), (7, 2)]:
        x = randn(*shape)
        support.assert_matches(fn(x, x, torch.ones(shape[1])), support.rms_norm(2 * x))
    assert traces == [(4, 8), ("?", 8), (1, 8), (0, 8), ("?", "?")]


def test_sizes_that_were_equal_by_chance_come_apart(traces):
    fn = nc.jit(lambda x: nc.sum(x, 0))
    for shape in [(2, 2), (3, 3), (4, 5), (6, 7), (8, 8)]:
        assert fn(torch.ones(shape)).tolist() == [shape[0]] * shape[1]
    assert len(traces) == 3


def test_a_size_that_once_broadcast_can_share_a_symbol_later(traces):
    fn = nc.jit(lambda x, y: x + y)
    for n, m in [(4, 1), (5, 5), (6, 6), (7, 7), (8, 1), (9, 1), (3, 3)]:
        assert fn(torch.ones(n), torch.ones(m)).tolist() == [2] * n
    assert len(traces) == 3


@pytest.mark.parametrize("root", [math.sqrt, np.sqrt, lambda n: n**0.5])
def test_a_size_that_is_needed_as_a_number_stays_static(root, traces):
    fn = nc.jit(lambda x: x * root(x.shape[1]))
    for rows, width in [(2, 4), (3, 9), (5, 16)]:
        assert fn(torch.ones(rows, width))[0, 0] == math.sqrt(width)
    assert [width for _, width in traces] == [4, 9, 16]


def test_only_the_size_that_is_needed_stays_static(traces):
    fn = nc.jit(lambda x: (x[:, 1:], x.shape[1]))
    assert [fn(torch.ones(shape))[1] for shape in [(2, 4), (3, 9), (5, 9)]] == [4, 9, 9]
    assert traces == [(2, 4), ("?", 9)]


def test_a_bad_call_is_reported_with_numbers_and_changes_nothing(traces):
    fn = nc.jit(lambda x, r: x + r)
    for n in (2, 3):
        fn(torch.ones(n), torch.ones(n))
    with pytest.raises(BadValue, match=r"\(4\) and \(5\)"):
        fn(torch.ones(4), torch.ones(5))
    fn(torch.ones(6), torch.ones(6))
    assert traces == [(2,), ("?",)]


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (lambda x, y: x, (), BadType, "missing a required argument: 'y'"),
        (lambda x, y: x, ({1},), BadType, "y: got set"),
        (lambda x, y: x, (np.ones(2, "int16"),), BadType, "'y': got dtype int16"),
        (lambda x, p: x if p > 0.5 else -x, (0.7,), BadType, "where"),
        (lambda x: 3, (), BadValue, "no traced value"),
        (lambda x: (x, np.ones(2)), (), BadType, "returned a ndarray"),
    ],
)
def test_bad_calls(function, arguments, error, message):
    with pytest.raises(error, match=message):
        nc.jit(function)(np.ones(2), *arguments)


def test_bad_options_are_reported_where_the_function_is_defined():
    with pytest.raises(BadValue, match="target"):
        nc.jit(target="tpu")
    with pytest.raises(BadType, match="by keyword"):
        nc.jit("cuda")


def test_jit_functions_pickle_and_copy():
    assert pickle.loads(pickle.dumps(add_norm)) is copy.deepcopy(add_norm) is add_norm
    fn = pickle.loads(pickle.dumps(nc.jit(nc.layer_norm, target="numpy")))
    assert fn.compiled(np.ones(2)).target == "numpy"
