"""Exports that the first release wrote still load, launch as they did, and give right results.

Each is an RMS norm for sm_90, and its manifest shows the graph. They hold plans that `export` does
not make: partial sums kept in the end of dx, and a gang as a cooperative launch. So they cannot be
made again, and must stay as they are.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

import normc as nc
from normc.aot import manifest
from normc.runtime import nvrtc_library
from tests import support
from tests.runtime.fake_driver import fake  # noqa: F401

STORED = Path(__file__).with_name("fixtures") / "exported_1"
SHAPES = {"rms_backward": [(4096, 256), (256,), (4096, 256)], "rms_gang": [(4, 8192), (8192,)]}

# As that release launched them: name, blocks, threads, shared bytes, attributes and arguments. An
# argument is a float, or an allocation and an offset. Those count inputs, outputs, then workspace.
EPS, EARLY = float(np.float32(1e-6)), ["PROGRAMMATIC_STREAM_SERIALIZATION"]
X, W, DY, DX, DW, END_OF_DX = (0, 0), (1, 0), (2, 0), (3, 0), (4, 0), (3, 3653632)
LAUNCHES = {
    "rms_backward": [
        ("graph_backward_row0", 528, 256, 16512, EARLY, [X, W, DY, DX, END_OF_DX, EPS]),
        ("graph_backward_combine1", 32, 384, 6208, EARLY, [DW, END_OF_DX]),
        ("graph_backward_row2", 528, 64, 32, EARLY, [X, W, DY, DX, EPS]),
    ],
    "rms_gang": [
        ("clear", (3, 0), 512),
        ("graph_row", 16, 512, 128, ["COOPERATIVE"], [X, W, (2, 0), (3, 0), (3, 512), EPS]),
    ],
}


def launched(fake, name):  # noqa: F811
    fake.attributes["MULTIPROCESSOR_COUNT"] = 132
    bundle = manifest.read(STORED / name)
    for code in bundle.builds[0].binaries:
        fake.params[code.name] = code.params
    inputs = [nc.to_device(np.ones(shape, np.float32)) for shape in SHAPES[name]]
    allocations = {}
    fake.on_launch = lambda: allocations.update(fake.memory)
    nc.load(STORED / name)(*inputs)

    def place(value):
        for number, (start, (memory, _)) in enumerate(allocations.items()):
            if start <= value < start + len(memory):
                padding = -start % 256 if number == len(bundle.signature.buffers) else 0
                return number, value - start - padding
        return value

    clears = [
        ("clear", place(start), 4 * words) for start, _, words, _ in fake.calls("cuMemsetD32Async")
    ]
    return clears + [
        (x.name, x.grid[0], x.block[0], x.shared, sorted(x.attributes), list(map(place, x.args)))
        for x in fake.launches
    ]


@pytest.mark.parametrize("name", SHAPES)
def test_it_launches_as_it_did(name, fake, monkeypatch):  # noqa: F811
    monkeypatch.setattr(nvrtc_library, "load", None)
    assert launched(fake, name) == LAUNCHES[name]


@pytest.mark.parametrize("name", SHAPES)
def test_every_file_is_intact(name):
    for file, digest in manifest.parse(STORED / name)["files"].items():
        assert manifest.digest(file, (STORED / name / file).read_bytes()) == digest


def operands(name):
    card = torch.cuda.get_device_properties(0)
    if (card.major, card.minor) != (9, 0) or card.multi_processor_count < 132:
        pytest.skip("was exported for an sm_90 card of 132 SMs")
    return [support.randn(*shape, device="cuda", seed=i) for i, shape in enumerate(SHAPES[name])]


@pytest.mark.gpu
def test_partial_sums_in_the_end_of_dx_give_right_gradients():
    x, weight, dy = operands("rms_backward")
    results = nc.load(STORED / "rms_backward")(x, weight, dy)
    expected = support.gradients(support.rms_norm, (x, weight), dy)
    for got, exact in zip(results, expected, strict=True):
        support.assert_accurate(got, exact)


@pytest.mark.gpu
def test_a_cooperative_gang_gives_right_results_each_time():
    (x, weight), fn = operands("rms_gang"), nc.load(STORED / "rms_gang")
    for shifted in (x, x + 1):
        support.assert_accurate(fn(shifted, weight), support.rms_norm(shifted, weight))
