"""What forward saves for backward, and that backward needs nothing else."""

import pytest
import torch

import normc as nc
from normc.ir.dtypes import FLOAT32, FLOAT64
from normc.ir.graph import MAX_NODES, finish
from normc.ir.structural import REDUCTIONS
from normc.passes.partition import partition
from tests.ir.expressions import trace
from tests.random_graphs import Case

X, W = torch.empty(16, 32, 32, dtype=torch.float16), torch.empty(32)


def split(function, *tensors, needed=None):
    return partition(finish(trace(function, *tensors)), needed or range(len(tensors)))


def saved(parts):
    """Inputs and statistics by name, and other outputs by position."""
    inputs, outputs = parts.forward.inputs, parts.forward.outputs
    values = [n.name for n in inputs] + [o.node.name or i for i, o in enumerate(outputs)]
    return [values[i] for i in parts.saved]


def add_norm(x, residual, weight):
    h = x + residual
    return nc.rms_norm(h, weight), h


def test_add_and_norm_saves_the_sum():
    parts = split(add_norm, X, X, W)
    assert saved(parts) == ["c", 1, "rstd"]
    assert len(parts.forward.outputs) == 3


@pytest.mark.parametrize(
    "view",
    [
        lambda h: h.with_layout("channels_last"),
        lambda h: h.permute(2, 0, 1).reshape(32, -1),
    ],
)
def test_the_sum_is_saved_through_views_of_it(view):
    def function(*inputs):
        y, h = add_norm(*inputs)
        return y, view(h)

    assert saved(split(function, X, X, W)) == ["c", 1, "rstd"]


def test_a_sum_that_is_no_output_is_recomputed():
    assert saved(split(lambda *xs: add_norm(*xs)[0], X, X, W)) == ["a", "b", "c", "rstd"]


def test_group_norm_and_silu_save_one_activation():
    parts = split(lambda x, w, b: nc.silu(nc.group_norm(x, 4, w, b)), X, W, W)
    assert saved(parts) == ["a", "b", "c", "mean", "rstd"]
    assert [o.node.type for o in parts.forward.outputs[1:]] == ["float32[16, 4, 1, 1]"] * 2
    backward = parts.backward([0]).program
    assert [node.name for node in backward.inputs] == [*saved(parts), "grad_0"]
    assert not {"var", "inverse_std"} & {node.op for node in backward.nodes}


@pytest.mark.parametrize(
    "function", [nc.layer_norm, nc.tanh, lambda x: nc.sigmoid(x + x[0, 0] * 2)]
)
def test_an_input_is_preferred_to_an_output_of_its_size(function):
    names = saved(split(function, X.float()))
    assert "a" in names and not {0, "xhat"} & set(names)


def test_statistics_written_by_hand_are_saved_unrounded():
    def by_hand(x):
        return (x - nc.mean(x, -1, True)) * nc.rsqrt(nc.var(x, -1, True) + 1e-5)

    parts = split(by_hand, X)
    assert [o.node.type for o in parts.forward.outputs[1:]] == ["float32[16, 32, 1]"] * 2
    assert sum(node.op == "cast" for node in parts.forward.nodes) == 1
    backward = parts.backward([0]).program
    assert {node.op for node in backward.nodes} & set(REDUCTIONS) == {"sum"}


def test_gradients_that_nobody_needs_cost_nothing():
    parts = split(nc.layer_norm, X, W, W, needed=[2])
    assert saved(parts) == []
    backward = parts.backward([0])
    assert backward.gradients == (None, None, 1)
    assert [n.op for n in backward.program.nodes] == ["input", "retype", "sum", "reshape"]


def test_an_unused_output_costs_nothing():
    backward = split(add_norm, X, X, W).backward([1])
    assert not backward.program.outputs
    assert backward.gradients == (3, 3, None)
    assert backward.program.inputs[3].name == "grad_1"


def test_identical_gradients_are_stored_once_if_their_layouts_agree():
    parts = split(add_norm, X, X, W)
    dx, dresidual, _ = parts.backward([0, 1]).gradients
    assert dx == dresidual
    mixed = parts.backward([0, 1], [(0, 2, 1), None, None]).program
    assert [output.order for output in mixed.outputs] == [(0, 2, 1), (0, 1, 2), (0,)]


def test_an_overwritten_statistic_is_saved_as_a_copy():
    def function(x, mean, var):
        return x * var + nc.batch_norm(x, running_mean=mean, running_var=var)

    parts = split(function, X, W, W, needed=[0])
    assert [i for i in parts.saved if i < 3] == [0]
    assert parts.forward.inputs[2] in [output.node for output in parts.forward.outputs]


def test_an_empty_array_carries_a_size_that_backward_cannot_see():
    g = nc.Graph()
    g.output(nc.mean(g.input("x", ("n", "s", 8), "float32"), 1))
    backward = partition(finish(g), [0]).backward([0]).program
    assert [node.type for node in backward.inputs] == ["float32[0, s]", "float32[n, 8]"]


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_any_output_of_a_random_forward_can_take_a_gradient_alone(first):
    for seed in range(first, first + 30):
        program = finish(Case(seed, scale=0.1, mode="forward").forward)
        states = [state for state, _ in program.updates]
        floats = [n for n in program.arrays if n.dtype.is_float and n not in states]
        parts = partition(program, [program.inputs.index(n) for n in floats[seed % 2 :]])
        extra = parts.forward.outputs[len(program.outputs) :]
        assert all(output.node.dtype in (FLOAT32, FLOAT64) for output in extra)
        for used in parts.differentiable:
            backward = parts.backward([used]).program
            lone = {d.symbols for n in backward.arrays for d in n.shape if not isinstance(d, int)}
            assert {(symbol,) for symbol in backward.symbols} <= lone, seed


def test_the_largest_graph_can_be_partitioned():
    def chain(x):
        for _ in range(MAX_NODES - 2):
            x = -x
        return nc.silu(x)

    assert saved(split(chain, W)) == ["a"]
