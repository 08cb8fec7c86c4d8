"""`Value.named` changes what things are called, and nothing else."""

import re

import numpy as np
import pytest

import normc as nc
from normc.compiler.assembly import lowered
from normc.compiler.plan_cache import fingerprint
from normc.ir.graph import finish
from normc.passes.partition import partition
from normc.passes.simplify import hoist
from normc.schedules.layouts import dense
from normc.schedules.shape_env import ShapeEnv


def add_norm(first="h", second="y", dtype="float16"):
    g = nc.Graph()
    x, residual = g.input("x", (4, 64), dtype), g.input("residual", (4, 64), dtype)
    h = (x + residual).named(first) if first else x + residual
    y = nc.rms_norm(h, g.input("weight", (64,), dtype))
    g.output(y.named(second) if second else y, h)
    return g


def task_of(graph):
    program = finish(graph)
    return lowered(program, [dense(node.shape) for node in program.buffers], ShapeEnv(None))[1]


@pytest.mark.parametrize("target", ["emulator", "cpu"])
def test_names_reach_the_source_and_explain(target):
    function = nc.compile(add_norm(), target=target)
    assert re.search(r"const \w+ h = ", function.source)
    assert re.search(r"\* (__restrict\w* )?y\b", function.source)
    assert "h_out" in function.source and "out0" not in function.source
    assert re.search(r"computes +h, y", function.explain())


def test_the_name_is_on_the_rounded_value():
    graph = add_norm()
    assert "%h = cast(" in str(graph) and "return %y, %h" in str(graph)
    named = [(t.given_name, t.op) for t in hoist(task_of(graph)).terms if t.given_name]
    assert named == [("h", "cast")]


@pytest.mark.parametrize("names", [("x", "x"), ("float", "*/ é\n#error {0}")])
def test_any_text_is_a_name_and_changes_no_result(names):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=s).astype(np.float16) for s in ((4, 64), (4, 64), (64,))]
    plain, named = (nc.compile(add_norm(*n), target="emulator") for n in (("", ""), names))
    assert [k.schedule for k in named.kernels] == [k.schedule for k in plain.kernels]
    np.testing.assert_array_equal(named(*arrays), plain(*arrays))
    assert len(str(add_norm(*names)).splitlines()) == len(str(add_norm("", "")).splitlines())


def test_a_name_that_is_no_text_or_is_empty_is_refused():
    x = nc.Graph().input("x", (4,), "float32")
    with pytest.raises(TypeError, match="named: got int, expected a str"):
        x.named(3)
    with pytest.raises(ValueError, match="named: got an empty str"):
        x.named("")


def test_an_input_keeps_its_name_except_as_an_output():
    g = nc.Graph()
    g.output(g.input("x", (4,), "float32").named("copy"), (g.scalar("s") * 2).named("twice"))
    program = finish(g)
    assert [node.name for node in program.inputs] == ["x", "s"]
    assert [output.name for output in program.outputs] == ["copy", "twice"]


def test_names_key_the_plan_cache():
    names = [("", ""), ("h", ""), ("g", ""), ("h", "y")]
    assert len({fingerprint(finish(add_norm(*n))) for n in names}) == len(names)


def test_gradients_and_saved_values_are_named_after_what_they_are():
    outputs = finish(nc.vjp(add_norm())).outputs
    assert [o.name for o in outputs] == ["grad_x", "grad_residual", "grad_weight"]
    parts = partition(finish(add_norm()), [0, 2])
    assert [o.name for o in parts.forward.outputs] == ["y", "h", "rstd"]
    backward = parts.backward([0]).program
    assert [node.name for node in backward.inputs] == ["weight", "h", "rstd", "grad_0"]
    assert [o.name for o in backward.outputs] == ["grad_x", "grad_weight"]


def test_a_gradient_is_not_named_as_an_input_is():
    g = nc.Graph()
    g.output(nc.exp(g.input("0", (4,), "float32")))
    assert [output.name for output in finish(nc.vjp(g)).outputs] == ["grad_0_"]


def test_a_task_prints_as_formulas():
    assert str(task_of(add_norm())).splitlines() == [
        "task(i0 < 4, i1 < 64):",
        "  h(i0, i1) = float16(x[64*i0 + i1] + residual[64*i0 + i1])",
        "  total(i0) = sum(square(h(i0, i1)) for i1)",
        "  ms(i0) = total(i0) / 64",
        "  rstd(i0) = inverse_std(ms(i0) + eps)",
        "  xhat(i0, i1) = h(i0, i1) * rstd(i0)",
        "  y[64*i0 + i1] <- float16(xhat(i0, i1) * weight[i1])",
        "  h_out[64*i0 + i1] <- h(i0, i1)",
    ]
