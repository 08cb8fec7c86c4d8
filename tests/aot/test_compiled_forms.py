"""A jit function's compiled form goes wherever a graph does, and outputs keep their names in C."""

import re

import numpy as np
import pytest
import torch

import normc as nc
from normc.aot import manifest
from tests.aot.c_launcher import FORMAT_1, Launcher
from tests.aot.test_export import no_nvrtc, place  # noqa: F401
from tests.support import randn

ONE_CHIP = {"targets": ["sm_90"], "spread": 0}


def fields(folder):
    return re.findall(r"^  CUdeviceptr (out\w*);", next(folder.glob("*.h")).read_text(), re.M)


def norm(x, weight, scale, groups):
    return nc.group_norm(x, groups, weight) * scale


def arguments(batch):
    x = np.random.default_rng(0).standard_normal((batch, 4, 4, 16), np.float32)
    return x.transpose(0, 3, 1, 2), np.arange(16, dtype=np.float32), 0.5, 4


def test_vjp_gives_what_it_gives_for_the_same_graph():
    x, weight, scale, groups = arguments(2)
    graph = nc.Graph()
    inputs = graph.input("x", x.shape, "float32"), graph.input("weight", (16,), "float32")
    graph.output(norm(*inputs, graph.scalar("scale"), groups))
    ours, expected = (
        nc.compile(nc.vjp(source, ["weight", "x"]), target="numpy")(x, weight, scale, np.cos(x))
        for source in (nc.jit(norm, target="numpy").compiled(*arguments(2)), graph)
    )
    for a, b in zip(ours, expected, strict=True):
        np.testing.assert_array_equal(a, b)


def test_an_export_has_its_layouts_sizes_and_schedule(tmp_path):
    function = nc.jit(norm, target="sm_90", schedule=nc.Schedule().threads(96))
    for batch in (2, 500):
        form = function.compiled(*arguments(batch))
    bundle = manifest.read(nc.export(form, tmp_path / "norm", **ONE_CHIP))
    assert [node.name for node in bundle.signature.inputs] == ["x", "weight", "scale"]
    assert [node.attr for node in bundle.signature.buffers] == [(0, 2, 3, 1), (0,), (0, 2, 3, 1)]
    (build,) = bundle.builds
    steps = build.choose({"x_dim0": 500}, build.sms).steps
    assert [step.schedule for step in steps] == [kernel.schedule for kernel in form.kernels]
    assert steps[0].threads == 96
    other = nc.compile(form, target="sm_90", schedule=nc.Schedule().threads(64))
    assert "of 64 threads" in other.explain()


def test_writes_and_batch_invariance_come_along(tmp_path):
    @nc.jit(target="numpy", batch_invariant=True)
    def step(x, residual):
        residual += x
        return nc.rms_norm(residual), residual

    form = step.compiled(*np.ones((2, 4, 64), np.float32))
    assert nc.compile(nc.vjp(form), target="numpy").options.batch_invariant
    folder = nc.export(form, tmp_path / "step", **ONE_CHIP)
    assert fields(folder) == ["out_0"]
    assert re.search("in_residual;.*updated in place", (folder / "nc_step.h").read_text())


def test_a_slice_of_a_wider_array_keeps_its_row_stride(tmp_path, place):  # noqa: F811
    @nc.jit(target="numpy")
    def add(kv, columns):
        return nc.rms_norm(kv) + columns

    def strides(**options):
        folder = nc.export(form, tmp_path / "add", **ONE_CHIP, **options)
        return re.findall(r"stride_\w+", (folder / "nc_add.h").read_text())

    packed, columns = randn(6, 96), randn(64, 6).T
    form = add.compiled(packed[:, 32:], columns)
    assert strides(row_strides=[]) == [] and strides() == ["stride_in_kv"]
    y = nc.load(tmp_path / "add")(packed.to(place)[:, 32:], columns.to(place))
    torch.testing.assert_close(y.cpu(), add(packed[:, 32:], columns))
    with pytest.raises(nc.NormcError, match=r"one after another in memory: kv$"):
        strides(row_strides=["columns"])
    for kv in (packed[:, :64].contiguous(), randn(6, 65)[:, :64], randn(6, 128)[:, ::2]):
        form = add.compiled(kv, columns)
        assert strides() == []


@pytest.mark.gpu
def test_a_loaded_form_gives_the_same_result(tmp_path):
    function = nc.jit(norm, target="cuda")
    folder = nc.export(function.compiled(*arguments(2)), tmp_path / "norm", targets=["cuda"])
    np.testing.assert_array_equal(nc.load(folder)(*arguments(2)[:3]), function(*arguments(2)))


def test_what_has_no_graph_is_refused(tmp_path):
    for take in (nc.vjp, nc.compile, lambda source: nc.export(source, tmp_path / "none")):
        with pytest.raises(nc.NormcError, match=r"got a jit function, .*\.compiled"):
            take(nc.jit(norm))
        with pytest.raises(nc.NormcError, match="holds no graph"):
            take(nc.load(FORMAT_1))
    assert not [*tmp_path.iterdir()]


def test_outputs_are_named_in_the_header(tmp_path):
    graph = nc.Graph()
    x = graph.input("x", (4, 128), "float32")
    names = ["y", None, "0", "y", "a */ b;", "名"]
    graph.output(*((x + i).named(name) if name else x + i for i, name in enumerate(names)))
    graph.output(*nc.quantize(x, "fp8_row"), nc.quantize(-x, "fp8_row")[1].named("scales"))
    folder = nc.export(graph, tmp_path / "named", **ONE_CHIP)
    expected = ["y", "1", "2", "y_3", "a_b", "5", "6", "7", "scales"]
    assert fields(folder) == [f"out_{name}" for name in expected]
    assert Launcher(manifest.read(folder), folder, tmp_path).load() == 0
    backward = nc.export(nc.vjp(graph), tmp_path / "backward", **ONE_CHIP)
    assert fields(backward) == ["out_grad_x"]
