"""A diffusion U-Net's GroupNorm + SiLU, channels-last, compiled for any batch and image size."""

import numpy as np

import normc as nc

CHANNELS, GROUPS = 320, 32

graph = nc.Graph()
x = graph.input("x", ("batch", CHANNELS, "h", "w"), "float16", layout="channels_last")
weight = graph.input("weight", (CHANNELS,), "float32")
bias = graph.input("bias", (CHANNELS,), "float32")
graph.output(nc.silu(nc.group_norm(x, GROUPS, weight, bias)))
fn = nc.compile(graph)


def reference(image: np.ndarray, scale: np.ndarray, shift: np.ndarray) -> np.ndarray:
    groups = image.astype(np.float64).reshape(len(image), GROUPS, -1)
    normed = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    y = normed.reshape(image.shape) * scale[:, None, None] + shift[:, None, None]
    return y / (1 + np.exp(-y))


random = np.random.default_rng(0)
scale, shift = random.standard_normal((2, CHANNELS), np.float32)
before = nc.cache_info()
for h, w in [(24, 24), (24, 32), (32, 24), (25, 31), (27, 29), (32, 32)]:
    pixels = random.standard_normal((2, h, w, CHANNELS), np.float32).astype(np.float16)
    image = pixels.transpose(0, 3, 1, 2)  # NCHW in shape, NHWC in memory
    y = fn(image, scale, shift)
    assert y.strides == image.strides
    np.testing.assert_allclose(y, reference(image, scale, shift), rtol=1e-3, atol=1e-5)
    compiles = nc.cache_info().compiles - before.compiles
    print(f"{h} x {w} is right on {fn.target}; compiles so far: {compiles}")
