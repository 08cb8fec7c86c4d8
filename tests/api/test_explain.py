"""`explain` and `dot` say what each kernel does and costs."""

import re

import normc as nc


def two_regions(name="x"):
    g = nc.Graph()
    x, w = g.input(name, ("n", 1000), "float16"), g.input("w", (1000,), "float32")
    g.output(nc.silu(nc.rms_norm(x, w)), nc.tanh(g.input("other", (16,), "float32")) * 3)
    return g


def test_each_kernel_is_described():
    fn = nc.compile(two_regions(), target="sm_90", sizes={"n": 500})
    summary, norm, other, _, total = fn.explain().split("\n\n")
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
