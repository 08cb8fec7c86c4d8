"""`vjp` gives torch's gradients, as a graph with the documented inputs, dtypes and layouts."""

from math import nan

import pytest
import torch

import normc as nc
from normc.ir.graph import MAX_NODES, finish
from tests import support
from tests.ir.expressions import EXPRESSIONS, run, trace
from tests.support import assert_same_bits, channels_last, randn


def pull(function, inputs, gradients, **keywords):
    backward = nc.compile(nc.vjp(trace(function, *inputs), **keywords), target="numpy")
    results = backward(*inputs, *gradients)
    return results if isinstance(results, tuple) else (results,)


def names(graph):
    program = finish(graph)
    return [node.name for node in program.inputs], [output.order for output in program.outputs]


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_gradients_match_torch(name):
    ours, theirs, inputs = EXPRESSIONS[name]
    dy = randn(*theirs(*inputs).shape, dtype=torch.float64, seed=9)
    expected = support.gradients(theirs, inputs, dy)
    torch.testing.assert_close(pull(ours, inputs, [dy]), expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    "name", ["abs", "relu", "leaky_relu", "elu", "clip", "round", "power 0", "power 2", "softplus"]
)
def test_gradients_at_corners_match_torch(name):
    ours, theirs, _ = EXPRESSIONS[name]
    x = torch.tensor([-1000, -0.5, 0, 1, 20, 1000], dtype=torch.float64)
    dy = torch.ones_like(x)
    torch.testing.assert_close(pull(ours, [x], [dy]), support.gradients(theirs, [x], dy))


@pytest.mark.parametrize("name", ["minimum", "maximum", "clip below", "clip above", "pow"])
def test_gradients_at_ties_match_torch(name):
    ours, theirs, _ = EXPRESSIONS[name]
    inputs = list(torch.tensor([[0, 1, 2, 0], [0, 1, 1, 2]], dtype=torch.float64))
    dy = torch.ones_like(inputs[0])
    torch.testing.assert_close(pull(ours, inputs, [dy]), support.gradients(theirs, inputs, dy))


def test_max_splits_ties_evenly_and_passes_on_nan():
    x, dy = torch.tensor([[3, 1, 3], [1, nan, 2]]).double(), torch.ones(2).double()
    expected = support.gradients(lambda x: x.amax(1), [x], dy)
    torch.testing.assert_close(pull(lambda x: nc.max(x, 1), [x], [dy]), expected, equal_nan=True)


def tracked():
    g = nc.Graph()
    x, _, _ = g.input("x", ("n", 4), "float16"), g.scalar("s"), g.input("mask", (4,), "bool")
    w, mean, var = (g.input(name, (4,), "float32") for name in ("w", "mean", "var"))
    y = nc.batch_norm(x, w, running_mean=mean, running_var=var)
    g.output(y, y > 0, y.astype("int8"), y * 2)
    return g


def test_the_signature_is_the_inputs_then_a_gradient_for_each_float_output():
    inputs, outputs = names(nc.vjp(tracked()))
    assert inputs == ["x", "s", "mask", "w", "mean", "var", "grad_0", "grad_3"]
    assert outputs == ["x", "w"]


def test_updates_are_dropped_and_checks_kept():
    program = finish(nc.vjp(tracked()))
    assert not program.updates
    with pytest.raises(ValueError, match="more than 1 value"):
        program.check_sizes({"n": 1})


def test_the_graph_itself_is_unchanged():
    g = tracked()
    nc.vjp(g)
    assert str(g) == str(tracked())


def test_wrt_picks_by_name_in_the_order_given():
    assert names(nc.vjp(tracked(), wrt=["var", "w", "x"]))[1] == ["var", "w", "x"]
    assert names(nc.vjp(tracked(), wrt="mean"))[1] == ["mean"]


@pytest.mark.parametrize("wrt", [["y"], ["s"], ["mask"], ["x", "x"], []])
def test_a_bad_wrt_lists_the_choices(wrt):
    with pytest.raises(ValueError, match=r"wrt: got .* 'x', 'w', 'mean', 'var'"):
        nc.vjp(tracked(), wrt=wrt)


@pytest.mark.parametrize("wrt", [0, [0], {"x"}])
def test_wrt_takes_only_names(wrt):
    with pytest.raises(TypeError, match="wrt: got"):
        nc.vjp(tracked(), wrt=wrt)


def test_a_graph_whose_only_floats_are_running_statistics_needs_wrt():
    g = nc.Graph()
    mean, var = (g.input(name, (4,), "float32") for name in ("mean", "var"))
    x = g.input("x", (3, 4), "int8").astype("float32")
    g.output(nc.batch_norm(x, running_mean=mean, running_var=var))
    with pytest.raises(ValueError, match="only float inputs are running statistics"):
        nc.vjp(g)
    assert names(nc.vjp(g, wrt="mean"))[1] == ["mean"]


def test_a_graph_without_float_arrays_is_refused():
    with pytest.raises(ValueError, match="no float array inputs"):
        nc.vjp(trace(lambda a: ~a, torch.ones(2, dtype=torch.bool)))


def test_a_gradient_graph_can_be_differentiated_again():
    x, dy, seed = (randn(3, 5, dtype=torch.float64, seed=i) for i in range(3))
    second = nc.vjp(nc.vjp(trace(nc.layer_norm, x)))
    assert names(second) == (["a", "grad_0", "grad_0_"], ["a", "grad_0"])

    def first(x, dy):
        return torch.autograd.grad(support.layer_norm(x), x, dy, create_graph=True)

    got = nc.compile(second, target="numpy")(x, dy, seed)
    torch.testing.assert_close(got, support.gradients(first, [x, dy], seed))


def test_each_gradient_has_its_inputs_dtype_and_layout():
    a, b = channels_last(randn(2, 4, 3).half()), randn(2, 4, 3)
    dy = randn(3, 4, 2).permute(2, 1, 0)
    for x, dx in zip((a, b), pull(lambda a, b: a * b, [a, b], [dy]), strict=True):
        assert (dx.dtype, dx.stride()) == (x.dtype, x.stride())


def test_inputs_that_nothing_depends_on_get_zeros():
    inputs = [randn(3), randn(2, 2).half(), randn(3, seed=1)]
    _, unused, compared = pull(lambda a, b, c: a * (c > 0), inputs, [torch.ones(3)])
    assert_same_bits(unused, torch.zeros(2, 2).half())
    assert_same_bits(compared, torch.zeros(3))


@pytest.mark.parametrize("norm", [nc.layer_norm, nc.batch_norm])
def test_an_empty_batch_gives_zero_parameter_gradients(norm):
    x = torch.empty(0, 4)
    dx, dw, db = pull(norm, [x, randn(4), randn(4)], [x])
    assert (dx.shape, dw.tolist(), db.tolist()) == (x.shape, [0] * 4, [0] * 4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_a_float_cast_passes_its_gradient_on_unrounded(dtype):
    x, dy = torch.ones(2).double(), torch.tensor([1 / 3, 1e6], dtype=torch.float64)
    assert_same_bits(pull(lambda x: x.astype(dtype).astype("float64"), [x], [dy])[0], dy)


def test_a_float8_gradient_is_widened_before_it_is_used():
    dy = torch.tensor([448.0, 1.125]).to(torch.float8_e4m3fn)
    (dx,) = pull(lambda x: (x * 33).astype("float8_e4m3fn"), [torch.ones(2)], [dy])
    assert dx.tolist() == [448 * 33, 1.125 * 33]


def test_narrow_operands_of_a_float64_op_are_differentiated_in_float64():
    a, b, dy = torch.tensor([3.0]), torch.tensor([0.5]).double(), torch.ones(1).double()
    expected = support.gradients(torch.pow, [a, b], dy)[1]
    support.assert_accurate(pull(lambda a, b: a**b, [a, b], [dy])[1], expected)


def test_rounding_one_gradient_leaves_the_others_exact():
    x, r, dy = (randn(64, 32, dtype=torch.bfloat16, seed=i) for i in range(3))
    inputs = [x, r, randn(32)]

    def function(m):
        return lambda x, r, b: m.rms_norm(x + r + b)

    dy = dy.to(run(function(nc), *inputs).dtype)
    expected = support.gradients(function(support), inputs, dy)
    for got, exact in zip(pull(function(nc), inputs, [dy]), expected, strict=True):
        support.assert_accurate(got, exact)


def test_rules_add_no_kernel_arguments():
    for ours, _, inputs in EXPRESSIONS.values():
        graph = trace(ours, *inputs)
        forward, backward = ([n.attr for n in finish(g).floats] for g in (graph, nc.vjp(graph)))
        assert set(backward) <= set(forward)


def test_the_largest_graph_can_be_differentiated():
    def chain(x):
        for _ in range(MAX_NODES - 1):
            x = -x
        return x

    assert pull(chain, [torch.ones(1)], [torch.ones(1)])[0] == -1
