"""A backward step keeps its partial sums in the end of dx, and so needs no scratch memory."""

import random

import pytest
import torch

import normc as nc
from normc.schedules import choice
from normc.schedules.machine import duration
from tests import support

S = nc.Schedule().template("row").vectorize(8)


@pytest.fixture
def lends(limit, monkeypatch):
    """Small shapes take sweeps of a few blocks, and lend them room."""
    limit(processors=2)
    monkeypatch.setattr(choice, "duration", lambda p: duration(p) + 1e3 * p.later_walks)
    monkeypatch.setattr("normc.plans._release", lambda: str(random.random()))


def affine(library, x, weight, bias):
    return library.layer_norm(x) * weight + bias


def backward(shape, parameters, **options):
    g = nc.Graph()
    x = g.input("x", shape, "bfloat16")
    g.output(affine(nc, x, *(g.input(name, parameters, "bfloat16") for name in "wb")))
    return nc.compile(nc.vjp(g), **options)


def operands(shape, parameters, device):
    shapes = (shape, parameters, parameters, shape)
    return [
        support.randn(*s, dtype=torch.bfloat16, device=device, seed=i) for i, s in enumerate(shapes)
    ]


def check(results, given):
    exact = support.gradients(lambda *inputs: affine(support, *inputs), given[:3], given[3])
    for gradient, expected in zip(results, exact, strict=True):
        support.assert_accurate(gradient, expected)


@pytest.mark.parametrize(
    ("shape", "parameters", "schedule"),
    [
        ((120, 256), (256,), S.threads(32).rows(1)),
        ((3, 41, 256), (256,), S.threads(64).rows(2).hold("shared")),
        ((250, 251), (251,), S.threads(32).rows(1)),
        ((2, 100, 256), (2, 1, 256), S.threads(32).rows(1)),
        ((100, 1024), (1024,), S.threads(64).cluster(2)),
    ],
)
def test_gradients_are_right_with_no_scratch(shape, parameters, schedule, lends, target, device):
    function = backward(shape, parameters, target=target, schedule=schedule.resident(1))
    assert "serves as scratch memory" in function.explain()
    assert "of scratch." not in function.explain()
    given = operands(shape, parameters, device)
    check(function(*given), given)


@pytest.mark.parametrize("kind", ["over dy", "with gaps", "unaligned"])
def test_an_output_that_cannot_lend_is_left_alone(kind, lends, target, device):
    shape, schedule = (120, 256), S.threads(32).rows(1).resident(1)
    x, weight, bias, dy = given = operands(shape, (256,), device)
    room = torch.full((121, 264), 7.0, dtype=torch.bfloat16, device=device)
    dy = dy.clone()
    flat = room.flatten()[1 : 1 + x.numel()].view(shape)
    dx = {"over dy": dy, "with gaps": room[:120, :256], "unaligned": flat}[kind]
    out = (dx, torch.empty_like(weight), torch.empty_like(bias))
    backward(shape, (256,), target=target, schedule=schedule)(x, weight, bias, dy, out=out)
    check(out, given)
    dx.fill_(7)
    assert (room == 7).all()


@pytest.mark.parametrize(
    ("shape", "parameters", "calls"),
    [
        (("rows", 256), (256,), [(120, 256), (127, 256), (9, 256), (300, 256)]),
        (("rows", "width"), ("width",), [(250, 251), (250, 249)]),
        (("batch", "rows", 256), ("batch", 1, 256), [(2, 100, 256), (2, 101, 256), (40, 30, 256)]),
    ],
)
def test_symbolic_sizes_need_no_scratch(shape, parameters, calls, lends, target, device):
    sizes = {name: n for name, n in zip(shape, calls[0], strict=True) if isinstance(name, str)}
    schedule = S.threads(32).rows(1).resident(1)
    function = backward(shape, parameters, target=target, schedule=schedule, sizes=sizes)
    assert "of scratch." not in function.explain()
    for call in calls:
        values = dict(zip(shape, call, strict=True))
        given = operands(call, [values.get(size, size) for size in parameters], device)
        check(function(*given), given)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(3, 32, 64), (40, 8, 48), (13, 32, 49)])
def test_a_group_norm_lends_whole_groups(shape, symbolic, lends, target, device):
    g = nc.Graph()
    x = g.input("x", ("n", shape[1], "length") if symbolic else shape, "bfloat16")
    g.output(nc.group_norm(x, 4, *(g.input(name, shape[1:2], "bfloat16") for name in "wb")))
    sizes = {"n": shape[0], "length": shape[2]} if symbolic else None
    function = nc.compile(nc.vjp(g), target=target, schedule=S, sizes=sizes)
    assert "serves as scratch memory" in function.explain()
    assert shape[2] % 8 or "scatter(" not in function.source  # the last rows go in vectors too
    given = operands(shape, shape[1:2], device)
    exact = support.gradients(lambda x, w, b: support.group_norm(x, 4, w, b), given[:3], given[3])
    for gradient, expected in zip(function(*given), exact, strict=True):
        support.assert_accurate(gradient, expected)


def test_batch_invariant_rows_all_come_from_one_kernel(lends, target):
    function = backward((120, 256), (256,), target=target, batch_invariant=True)
    assert "serves as scratch memory" not in function.explain()


@pytest.mark.parametrize("rows", [65536, "rows"])
def test_a_large_layer_norms_backward_needs_no_scratch(rows):
    sizes = {"rows": 65536} if rows == "rows" else None
    function = backward((rows, 2048), (2048,), target="sm_90", sizes=sizes)
    assert "of scratch." not in function.explain()
