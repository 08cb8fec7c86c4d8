"""`explain` and `dot` say what each kernel does and costs."""

import math
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch

import normc as nc
from normc.api import explain
from normc.compiler.builder import Builder
from normc.compiler.plan_cache import fingerprint
from normc.errors import BadValue
from normc.runtime import cache, nvrtc
from normc.runtime.launch import Binary
from normc.schedules.text import parse
from normc.torch import stored
from tests import random_graphs, support
from tests.schedules.plans import PLANS


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    """Plans for a chip without the time that NVRTC takes, in a cache of their own."""
    monkeypatch.setenv("NORMC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_memory", {})
    monkeypatch.setattr(nvrtc, "build", lambda code, chip, **_: Binary(code, b"", 8, 0))


@pytest.fixture
def explained(monkeypatch):
    """The steps of each pass that the latest `explain` has described."""
    steps, original = [], explain.explain

    def spy(passes, measure):
        steps[:] = [each.built.variant.steps for each in passes]
        return original(passes, measure)

    monkeypatch.setattr(explain, "explain", spy)
    return steps


def launches(passes):
    return [[(s.code, s.args, s.blocks, s.shared) for s in steps] for steps in passes]


def printed_schedule(text):
    return text.partition("The schedule that gives these kernels:\n")[2].partition("\n\n")[0]


def two_regions(name="x"):
    g = nc.Graph()
    x, w = g.input(name, ("n", 1000), "float16"), g.input("w", (1000,), "float32")
    g.output(nc.silu(nc.rms_norm(x, w)), nc.tanh(g.input("other", (16,), "float32")) * 3)
    return g


def test_each_kernel_is_described():
    fn = nc.compile(two_regions(), target="sm_90", sizes={"n": 500})
    summary, norm, other, _, _, total = fn.explain().split("\n\n")
    assert summary == "2 kernels in 2 fused regions, for n = 500"
    for kernel, text in zip(fn.kernels, (norm, other), strict=True):
        assert text.startswith(kernel.name) and repr(kernel.schedule) in text
        assert f"{kernel.registers} registers, 0 bytes of spills" in text
        assert re.search(r"\d+ blocks? of \d+ threads", text)
    assert "normalize" in norm and "silu" in norm and "tanh" in other and "tanh" not in norm
    assert "moves     2.0 MB" in norm and "inputs and outputs are 2.0 MB" in total


def test_it_says_why_a_region_is_several_kernels():
    g = nc.Graph()
    g.output(nc.layer_norm(g.input("x", (2, 4096), "float32")))
    text = nc.compile(g, target="emulator", schedule=nc.Schedule().split(4)).explain()
    assert "Not fused further:" in text and "of workspace" in text and "registers," not in text


@pytest.mark.usefixtures("unbuilt")
@pytest.mark.parametrize("name", [*PLANS][::2])
def test_a_loop_nest_covers_its_axes_with_the_blocks_and_threads_that_are_launched(name):
    plan = PLANS[name]
    fn = nc.jit(plan.body, target="sm_90", schedule=plan.schedule).compiled(*plan.operands())
    *parts, schedule = fn.explain(backward=True).split("\n\n")
    sections = [text for text in parts if " loops " in text]
    assert len(sections) == schedule.count(".kernel(") > 1
    for text in sections:
        loops = [(a, int(n), on) for a, n, on in re.findall(r"for (.+) in (\d+): +(.+)", text)]

        def product(axes, places="", loops=loops):
            return math.prod(n for a, n, on in loops if re.match(axes, a) and re.match(places, on))

        blocks, threads = map(int, re.search(r"(\d+) blocks? of (\d+) threads", text).groups())
        assert product("", "grid|cluster") == blocks and product("", "warps|lanes") <= threads
        assert ("clusters of" in text) == (product("", "cluster") > 1)
        sizes = dict(re.findall(r"(\w+) = ([\d x]+)", text))
        extents = {axis: math.prod(map(int, size.split(" x "))) for axis, size in sizes.items()}
        assert product("outer|rows") >= extents.get("outer", 1) * extents.get("rows", 1)
        assert product("along") > extents["along"] - 16  # a ragged row's ends are apart


@pytest.mark.usefixtures("unbuilt")
@pytest.mark.parametrize("seed", [0, 1, 3, 4, 6, *(random_graphs.INDEXING + i for i in range(5))])
def test_the_printed_schedule_gives_every_kernel_again(seed, explained):
    case = random_graphs.Case(seed, scale=1 + seed % 4 * 20, mode="forward")

    def described(schedule):
        fn = nc.compile(case.graph, target="sm_90", sizes=case.values, schedule=schedule)
        return fn.explain(backward=seed % 3 > 0), launches(explained)

    text, kernels = described(None)
    if code := printed_schedule(text):
        assert parse(code) == parse(repr(pasted := eval(code, {"Schedule": nc.Schedule})))
        assert described(pasted) == (text, kernels)
        assert ".kernel(" in code
    else:
        assert not kernels[0]


def _written(x, w):
    x += w[:, None, None]
    return nc.group_norm(x, 2, w)


@pytest.mark.parametrize("body", [lambda x, w: nc.group_norm(x * 0.5, 2, w), _written])
def test_backward_has_the_kernels_that_autograd_runs(body, explained, monkeypatch):
    x = support.channels_last(support.randn(3, 8, 4, 6)).requires_grad_().clone()
    w = support.randn(8).requires_grad_()
    fn = nc.jit(body, target="emulator")
    text = fn.compiled(x, w).explain()
    assert "Backward: " in text and "Backward: " not in fn.compiled(x, w).explain(backward=False)
    only_x = fn.compiled(x.detach(), w.detach()).explain(backward=["x"])
    assert only_x == fn.compiled(x, w.detach()).explain() != text
    fn.compiled(x, w).explain()

    ran, find = [], Builder.find

    def spy(*args):
        ran.append((built := find(*args)).variant.steps)
        return built

    monkeypatch.setattr(Builder, "find", spy)
    y = nc.jit(body, target="emulator", schedule=parse(printed_schedule(text)))(x, w)
    results = [y, x] if body is _written else [y]
    torch.autograd.backward(results, [torch.ones_like(result) for result in results])
    assert launches(ran) == launches(explained)
    with pytest.raises(BadValue, match=r"backward: got \['y'\], expected .* \['x', 'w'\]"):
        fn.compiled(x, w).explain(backward=["y"])


@pytest.mark.usefixtures("unbuilt")
def test_a_cut_names_its_line_which_nothing_else_holds(monkeypatch):
    def graph(first):
        g = nc.Graph()
        x = g.input("x", (24, 64), "float32")
        if first:
            y, line = nc.exp(x), sys._getframe().f_lineno
        else:
            y, line = nc.exp(x), sys._getframe().f_lineno
        g.output(nc.rms_norm(nc.rms_norm(x).reshape(64, 24)), y[g.input("i", (3,), "int32")])
        return g, line

    monkeypatch.chdir(Path(__file__).parent)
    for g, line in map(graph, (True, False)):  # the second finds the first's plan in the cache
        fn = nc.compile(g, target="sm_90")
        text = fn.explain(backward=True)
        assert f"the exp at test_explain.py:{line} goes through memory" in text and "%" not in text
        assert text.count(" at test_explain.py:") == 2 * text.count("goes through memory")
        assert b"test_explain" not in pickle.dumps(fn) and "test_explain" not in fn.source
    a, b = (nc.compile(graph(first)[0], target="sm_90") for first in (True, False))
    assert fingerprint(a.program) == fingerprint(b.program) and stored.text_of(a) == stored.text_of(
        b
    )


def test_the_drawing_boxes_the_regions():
    source = nc.compile(two_regions(), target="sm_90", sizes={"n": 500}).dot()
    norm, other = re.findall(r"subgraph cluster_\d+ \{(.*?)\}", source, re.S)
    assert "silu" in norm and "tanh" in other and "mul 3" in other
    declared = set(re.findall(r"(\w+) \[label", source))
    assert declared == {name for edge in re.findall(r"(\w+) -> (\w+)", source) for name in edge}


def test_names_stay_text_in_the_drawing():
    source = nc.compile(two_regions('a"]; evil [\n\\'), target="numpy").dot()
    assert "evil" in source and "subgraph" not in source
    assert "evil" not in re.sub(r'"(\\.|[^"\\\n])*"', "", source)


def test_meta_tensors_stand_for_real_ones(unbuilt):
    function = nc.jit(lambda x, w: nc.rms_norm(x, w), target="sm_90")
    real, meta = (
        function.compiled(torch.empty(8, 96, device=d)[:, :64], torch.empty(64, device=d)).explain()
        for d in ("cpu", "meta")
    )
    assert meta == real and "for x with strides (96, 1)\n" in real


def test_a_jit_function_says_where_its_kernels_are():
    class Layer:
        forward = nc.jit(lambda self, x: nc.rms_norm(x))

    for function in (Layer.forward, Layer().forward):
        for name in ("explain", "source", "kernels"):
            with pytest.raises(AttributeError, match=r"\.compiled\(\*arguments\)"):
                getattr(function, name)
