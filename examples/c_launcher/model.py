"""A channels-last GroupNorm + SiLU to export. Run as a script, it prints what main.c prints.

From the repository's root, on a machine with a GPU:

    normc export examples/c_launcher/model.py:graph build/gn --target cuda --spread 0 \\
        --sizes batch=2,h=32,w=32 --sizes batch=2,h=64,w=64 --sizes batch=2,h=96,w=72
    gcc -O2 -I build/gn -I /usr/local/cuda/include examples/c_launcher/main.c build/gn/nc_gn.c \\
        -lcuda -o build/gn_example
    diff <(build/gn_example) <(python examples/c_launcher/model.py)
"""

import zlib
from collections.abc import Callable

import numpy as np

import normc as nc

BATCH, CHANNELS = 2, 320
IMAGES = ((32, 32), (64, 64), (96, 72))

graph = nc.Graph()
x = graph.input("x", ("batch", CHANNELS, "h", "w"), "float16", layout="channels_last")
weight = graph.input("weight", (CHANNELS,), "float32")
bias = graph.input("bias", (CHANNELS,), "float32")
graph.output(nc.silu(nc.group_norm(x, 32, weight, bias)))


def image(h: int, w: int) -> np.ndarray:
    """Values of either sign between 1/4 and 4, made as bits so that C can make the same."""
    mixed = np.arange(BATCH * h * w * CHANNELS, dtype=np.uint32) * np.uint32(2654435761) >> 16
    bits = (mixed & 0x8000) | (0x3400 + (mixed & 0xFFF))
    return bits.astype(np.uint16).view(np.float16).reshape(BATCH, h, w, -1).transpose(0, 3, 1, 2)


def report(function: Callable[..., np.ndarray]) -> str:
    ramp = np.arange(CHANNELS, dtype=np.float32) / 256
    lines = []
    for h, w in IMAGES:
        y = function(image(h, w), 0.5 + ramp, ramp - 0.5)
        lines.append(f"{h} x {w}: CRC-32 {zlib.crc32(y.transpose(0, 2, 3, 1).tobytes()):08x}")
    return "\n".join(lines)


if __name__ == "__main__":
    print(report(nc.compile(graph, target="cuda")))
