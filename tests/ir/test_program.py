"""Finished programs: what they hold, how they print, and what the checker refuses."""

import pickle
from dataclasses import replace

import pytest

import normc as nc
from normc.ir.dtypes import FLOAT16, FLOAT32
from normc.ir.graph import MAX_NODES, finish
from normc.ir.program import Node, Output, Program
from normc.ir.serialization import from_plain, to_plain
from normc.ir.verify import verify


def add_norm():
    g = nc.Graph()
    h = g.input("x", ("n", 8), "float16") + g.input("a*/b", (8,), "float16") * g.scalar("scale")
    g.output(nc.rms_norm(h), h)
    return g


def test_a_graph_prints_with_its_rounding_explicit():
    assert str(add_norm()).splitlines() == [
        "graph(x: float16[n, 8], 'a*/b': float16[8], scale: float):",
        "  %0 = mul('a*/b', scale): float16[8]",
        "  %1 = add(x, %0): float16[n, 8]",
        "  %2 = cast(%1): float16[n, 8]",
        "  %3 = retype(%2): float32[n, 8]",
        "  %4 = square(%3): float32[n, 8]",
        "  %ms5 = mean(%4, (1,)): float32[n, 1]",
        "  %6 = add(%ms5, 1e-06): float32[n, 1]",
        "  %rstd7 = inverse_std(%6): float32[n, 1]",
        "  %xhat8 = normalize(%3, %rstd7, (1,)): float32[n, 8]",
        "  %9 = retype(%xhat8): float16[n, 8]",
        "  %10 = cast(%9): float16[n, 8]",
        "  return %10, %2",
    ]


def test_an_int_prints_in_full():
    g = nc.Graph()
    g.output(g.input("x", (), "float32") / 16777217)
    assert "div(x, 16777217)" in str(g)


def test_a_program_keeps_live_nodes_and_ignores_later_changes():
    g = nc.Graph()
    x = g.input("x", (4,), "float32")
    dead = nc.exp(x)
    g.output(nc.relu(x))
    program = finish(g)
    g.output(dead)
    assert [node.op for node in program.nodes] == ["input", "relu"]
    assert len(program.outputs) == 1


def test_floats_are_arguments_and_ints_are_literals():
    g = nc.Graph()
    g.output(nc.rms_norm(g.input("x", (4,), "float32") * 3 + 0.5, eps=0) * g.scalar("s"))
    assert [node.attr for node in finish(g).floats] == [None, 0.5, 0.0]


@pytest.mark.parametrize("depth", [0, MAX_NODES - 1])
def test_a_program_pickles_however_deep_it_is(depth):
    g = nc.Graph()
    x = g.input("x", ("n",), "float32")
    for _ in range(depth):
        x = -x
    g.output(x)
    copy = pickle.loads(pickle.dumps(finish(g)))
    verify(copy)
    assert str(copy) == str(g)
    assert copy.inputs[0].dtype is FLOAT32


X = Node("input", (), (2, 3), FLOAT32, name="x")


@pytest.mark.parametrize(
    "node",
    [
        Node("neg", (replace(X, name="stranger"),), (2, 3), FLOAT32),
        Node("add", (X,), (2, 3), FLOAT32),
        Node("neg", (X,), (2, 4), FLOAT32),
        Node("neg", (X,), (3,), FLOAT32),
        Node("sum", (X,), (2, 1), FLOAT32, (0,)),
        Node("reshape", (X,), (5,), FLOAT32),
        Node("permute", (X,), (2, 3), FLOAT32, (1, 0)),
        Node("slice", (X,), (2,), FLOAT32, ((0, 1),)),
        Node("retype", (X,), (2, 3), FLOAT16),  # an output that is not rounded
    ],
    ids=repr,
)
def test_the_checker_refuses_broken_programs(node):
    with pytest.raises(nc.NormcError, match="invalid graph"):
        verify(Program((X,), (X, node), (Output(node),)))


def test_what_a_negative_index_does_keeps_its_stored_spelling():
    g = nc.Graph()
    table, index = g.input("table", (4, 8), "float32"), g.input("index", (2,), "int64")
    nc.scatter(g.input("cache", (4, 8), "float32"), index, table[index])
    plain = to_plain(finish(g))
    stored = {node[0]: node[4] for node in plain["nodes"]}
    read = {node.op: node.attr for node in from_plain(plain).nodes}
    assert (stored["gather"], stored["scatter"]) == (None, None)
    assert (read["gather"], read["scatter"]) == ("wraps", "skips")
