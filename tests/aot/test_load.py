"""`load` reads format 1 for good, runs it without a compiler, and refuses what is not intact."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch

import normc as nc
from normc.aot import manifest
from normc.errors import BackendError, BadValue
from normc.runtime import nvrtc_library
from tests.aot.c_launcher import FORMAT_1
from tests.runtime.fake_driver import fake  # noqa: F401


def arguments(n, c):
    x = np.ones((n, 4, c), np.float16).transpose(0, 2, 1)
    return [x, 0.5, np.ones(c, np.float32), np.ones(c, np.float32)]


@pytest.fixture
def gpu(fake, monkeypatch):  # noqa: F811
    monkeypatch.setattr(nvrtc_library, "load", None)
    fake.params |= {"first": "PPifd", "second": "PPq"}
    fake.attributes["MULTIPROCESSOR_COUNT"] = 132
    return fake


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "copy")


def rewrite(folder, change):
    """Change the manifest, and keep its checksum right."""
    fields = manifest.parse(folder)
    change(fields)
    (folder / manifest.NAME).write_text(
        json.dumps(fields | {"checksum": manifest._checksum(fields)})
    )


def test_format_1_keeps_its_meaning(gpu):
    y = nc.load(FORMAT_1)(*arguments(16, 6))
    assert (y.shape, y.dtype, y.strides) == ((16, 6, 4), np.float16, (48, 2, 12))
    first, second = gpu.launches
    assert (first.name, first.grid, first.block) == ("first", (32, 1, 1), (128, 1, 1))
    assert first.args[2:] == [96, 0.5, 1e-5] and first.attributes.keys() == {"COOPERATIVE"}
    assert (second.grid, second.args[2]) == ((2, 1, 1), 3)
    assert second.attributes.keys() == {"PROGRAMMATIC_STREAM_SERIALIZATION"}
    workspace = first.args[1] - 256
    assert second.args[0] == workspace + 128
    assert [call[:3] for call in gpu.calls("cuMemsetD32Async")] == [(workspace + 128, 0, 16)]


def test_format_1_is_what_is_written():
    files = manifest.write(manifest.read(FORMAT_1), {})
    assert files == {name: (FORMAT_1 / name).read_bytes() for name in files}


def test_a_smaller_card_skips_cooperative_launches(gpu):
    gpu.attributes["MULTIPROCESSOR_COUNT"] = 114
    nc.load(FORMAT_1)(*arguments(16, 6))
    assert (gpu.launches[0].grid, gpu.launches[0].attributes) == ((8, 1, 1), {})


def test_another_chip_is_named(gpu):
    gpu.attributes["COMPUTE_CAPABILITY_MAJOR"] = 8
    with pytest.raises(BackendError, match="is for sm_90, and the GPU is sm_80"):
        nc.load(FORMAT_1)(*arguments(16, 6))


def test_calls_that_it_was_not_built_for_are_refused(gpu):
    fn, (x, *rest) = nc.load(FORMAT_1), arguments(2, 6)
    with pytest.raises(BadValue, match=r"x: got the strides \(24, 4, 1\), expected \(24, 1, 6\)"):
        fn(np.ascontiguousarray(x), *rest)
    with pytest.raises(BadValue, match="c = 7"):
        fn(*arguments(2, 7))
    with pytest.raises(BadValue, match="works in place only where"):
        fn(x := nc.to_device(x), *rest, out=x)
    with pytest.raises(BadValue, match="has no backward"):
        fn(torch.ones(2, 6, 4, requires_grad=True), *rest)
    assert not gpu.launches


def test_it_can_be_looked_at_and_pickled_without_a_gpu(fake):  # noqa: F811
    fake.failures["cuInit"] = "NO_DEVICE"
    fn = pickle.loads(pickle.dumps(nc.load(FORMAT_1)))
    assert [(k.name, k.registers, k.spills) for k in fn.kernels] == [
        ("first", 32, 0),
        ("second", 16, 8),
    ]
    assert fn.kernels[0].schedule == nc.Schedule().hold("shared")
    assert "stand-in" in fn.source and "gangs of 8" in fn.explain() and "format_1" in repr(fn)


def test_explain_counts_the_inputs_of_an_export(tmp_path):
    g = nc.Graph()
    g.output(nc.rms_norm(g.input("x", (64, 64), "float32")))
    nc.export(g, tmp_path / "rms", targets=["sm_90"])
    assert "inputs and outputs are 32.8 kB" in nc.load(tmp_path / "rms").explain()


@pytest.mark.parametrize(("template", "version"), [("row", 1), ("persistent", 2)])
def test_an_export_takes_the_lowest_version_that_holds_its_schedules(tmp_path, template, version):
    g = nc.Graph()
    g.output(nc.rms_norm(g.input("x", (256, 64), "float32"), g.input("w", (64,), "float32")))
    schedule = nc.Schedule().template(template)
    graph = nc.vjp(g) if template == "persistent" else g
    nc.export(graph, tmp_path / "rms", targets=["sm_90"], schedule=schedule)
    assert manifest.parse(tmp_path / "rms")["version"] == version
    assert f'template("{template}")' in repr(nc.load(tmp_path / "rms").kernels[0].schedule)


def test_line_endings_and_spacing_do_not_matter(folder):
    path = folder / manifest.NAME
    text = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    for source in folder.rglob("*.cu"):
        source.write_text(source.read_text(), newline="\r\n")
    assert manifest.read(folder).builds == manifest.read(FORMAT_1).builds


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("manifest.json", None, "is not a normc export: manifest.json: No such file"),
        ("manifest.json", lambda data: data[:99], "is damaged: manifest.json is not JSON"),
        ("manifest.json", lambda data: b"[]", "is not a normc export"),
        ("manifest.json", lambda data: data.replace(b"128", b"129"), "match its checksum"),
        (
            "manifest.json",
            lambda data: data.replace(b'n": 1', b'n": 5'),
            "version 5.*upgrade normc",
        ),
        ("sm_90/0_first.cubin", None, "is damaged: sm_90/0_first.cubin: No such file"),
        ("sm_90/0_first.cubin", lambda data: data[:-1], "0_first.cubin does not match"),
        ("sm_90/1_second.cu", lambda data: b"", "1_second.cu does not match"),
    ],
)
def test_damage_is_refused_by_name(folder, name, change, message):
    path = folder / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(BadValue, match=message) as caught:
        nc.load(folder)
    assert str(folder) in str(caught.value)


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields.pop("outputs"),
        lambda fields: fields.update(version=0),
        lambda fields: fields.update(targets=[]),
        lambda fields: fields["files"].update({"../outside.cubin": ""}),
        lambda fields: fields["targets"][0]["variants"][0].update(scratch={"pow": [2, 3]}),
    ],
)
def test_a_manifest_that_another_tool_got_wrong_is_refused(folder, change):
    rewrite(folder, change)
    with pytest.raises(BadValue, match=r"is damaged: manifest\.json"):
        nc.load(folder)
