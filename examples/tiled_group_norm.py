"""A VAE's GroupNorm + SiLU, tile by tile, with the statistics of the whole image and so no seams.

The image and the result stay in files. Memory holds one tile at a time.
"""

import functools
import itertools
import tempfile
import tracemalloc

import numpy as np

import normc as nc

SHAPE, GROUPS, TILE = (1, 32, 300, 400), 8, 128


@nc.jit
def measure(tile):
    return nc.group_moments(tile, GROUPS)


@nc.jit
def merge(a, b):
    return nc.merge_moments(a, b)


@nc.jit
def apply(tile, weight, bias, moments):
    return nc.silu(nc.group_norm(tile, GROUPS, weight, bias, moments=moments))


def tiled(image: np.ndarray, weight: np.ndarray, bias: np.ndarray, result: np.ndarray) -> None:
    corners = itertools.product(range(0, SHAPE[2], TILE), range(0, SHAPE[3], TILE))
    tiles = [np.s_[:, :, top : top + TILE, left : left + TILE] for top, left in corners]
    moments = functools.reduce(merge, (measure(np.array(image[tile])) for tile in tiles))
    for tile in tiles:
        result[tile] = apply(np.array(image[tile]), weight, bias, moments)


random = np.random.default_rng(0)
weight, bias = random.standard_normal((2, SHAPE[1]), np.float32)
with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as destination:
    image, result = (np.memmap(f, np.float32, "w+", shape=SHAPE) for f in (source, destination))
    # It brightens from left to right, so no tile's own mean is the image's.
    image[:] = random.standard_normal(SHAPE, np.float32) + np.linspace(0, 10, SHAPE[3])

    tiled(image, weight, bias, result)  # compiles
    tracemalloc.start()
    tiled(image, weight, bias, result)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    whole = apply(np.array(image), weight, bias, None)
    np.testing.assert_allclose(result, whole, rtol=1e-5, atol=1e-5)
    tile_bytes = SHAPE[1] * TILE * TILE * image.itemsize
    assert peak < 4 * tile_bytes
    print(f"The tiles match the whole image. The most memory in use: {peak / tile_bytes:.1f} tiles")
