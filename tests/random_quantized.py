"""Random graphs that end by quantizing, whose codes and scales must be right to the byte.

Error bounds cannot hold a code, which a tiny error may change. So the value that is quantized is a
result too. It is held to its bounds, and the rest to what the interpreter makes of its very bits.
"""

import numpy as np
import torch

import normc as nc
from normc.ir.graph import finish
from normc.ir.quantization import FORMATS, ROUNDINGS
from normc.ir.scale_layouts import NAMES
from tests import random_graphs
from tests.error_bounds import bounds

QUANTIZING = 2_000_000  # the first seed
BLOCK = 128  # every recipe's block divides it


def random_recipe(rng):
    """Every step is exact, so the results follow from `y`'s bits alone."""
    block, few = rng.choice((2, 4, 8, 16, 32, 128)), rng.choice((2, 4, 8))
    format, layout = rng.choice(list(FORMATS)), rng.choice(NAMES)

    def blocks(y):
        return y.float().unflatten(-1, (-1, block))

    def packed(y):
        codes = (blocks(y) - blocks(y).amin(-1, keepdim=True)).clip(max=3).to(torch.int32)
        parts = [codes.flatten(-2)[..., k::few] << 2 * k for k in range(few)]
        return (sum(parts[1:], parts[0]),)

    option = {"tensor_scale": 0.3} if format == "nvfp4" else {"scale_rounding": ROUNDINGS[few > 2]}
    recipes = [
        lambda y: nc.quantize(y, format, scale_layout=layout),
        lambda y: nc.quantize(y, format, scale_layout=layout, **option),
        lambda y: (*nc.quantize(y, format, scale_layout=layout), abs(y).max()),
        lambda y: (nc.dequantize(*nc.quantize(y, format), format),),
        lambda y: (blocks(y).amax(-1), blocks(y).amin(-1)),
        lambda y: (blocks(y).amax(-1).mT.contiguous(), y.amax(-1)),
        lambda y: ((blocks(y) - blocks(y).amax(-1, keepdim=True)).amin((-1, -2)),),
        # The maximum of 0 and -0 may be either, and fp4 has a code for each.
        lambda y: ((nc.maximum(y[..., ::2], y[..., 1::2]) - 1).astype("float4_e2m1fn_x2"),),
        lambda y: (blocks(y)[..., -1], nc.pad(y[..., 1::few], 1)),
        packed,
    ]
    return rng.choice(recipes)


class Builder(random_graphs.MaskingBuilder):
    def main_shape(self, scale):
        *lead, width = super().main_shape(scale / 4)
        width = self.rng.choice((1, 1, 2, 5)) * BLOCK if self.chance(0.8) else width
        return (*lead, width)

    def finish(self, x):
        width = x._node.shape[-1]
        fits = isinstance(width, int) and self.count(*x._node.shape) > 0 and x.ndim < 7
        if fits and width % BLOCK:
            x = nc.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -width % BLOCK)], 0.5)
        y = x.astype(self.rng.choice(random_graphs.FLOATS[:3]))
        y = y[None] if y.ndim == 1 else y
        self.graph.output(y)
        self.unquantized = finish(self.graph)
        self.recipe = random_recipe(self.rng) if fits else None
        if self.recipe:
            self.graph.output(*self.recipe(y))


class Case(random_graphs.Case):
    """It has only a forward pass, whatever `mode` says."""

    OUT_ODDS = 0.8

    def __init__(self, seed, scale=1.0, mode=None):
        super().__init__(seed, scale, "forward")

    def build(self, seed, rng, scale):
        self.builder = Builder(rng, scale)
        return self.builder

    def bounds(self):
        return bounds(self.builder.unquantized, self.arrays(), self.values)


def _numbers(array):
    """As a NumPy array, in which an element of one byte is its code."""
    if isinstance(array, torch.Tensor):
        return (array.view(torch.uint8) if array.itemsize == 1 else array.double()).cpu().numpy()
    return array.view(np.uint8) if array.itemsize == 1 else array.astype(np.float64)


def _loops(function):
    """The loop nests of the one call that `function` has had."""
    built = [*function._builder._built.values()][-1][-1]
    return sum(len(step.nests) or 1 for step in built.variant.steps)


def _assert_same(got, want, in_one_loop):
    """Another loop may work the value out again, summing in another order, so a few codes flip."""
    got, want = _numbers(got), _numbers(want)
    assert got.shape == want.shape
    if in_one_loop:
        np.testing.assert_array_equal(got, want)
    else:
        noise = 1e-5 * np.abs(want[np.isfinite(want)]).max(initial=0)
        differing = ~np.isclose(got, want, rtol=0, atol=noise, equal_nan=True)
        assert differing.sum() <= 1 + differing.size // 200, f"{differing.sum()} elements differ"


def check(seed, target, scale=1.0, mode=None, **options):
    case = Case(seed, scale)
    expected, actual = case.run("numpy"), case.run(target, **options)
    exact = slice(len(case.builder.unquantized.outputs), len(case.program.outputs))
    y, found = actual[exact.start - 1], actual[exact]
    del expected[exact], actual[exact]
    random_graphs.compare(target, actual, expected, case.bounds())
    if case.builder.recipe:
        in_one_loop = target == "numpy" or _loops(case.function) < 2
        y = y.cpu() if isinstance(y, torch.Tensor) else y
        wanted = nc.jit(case.builder.recipe, target="numpy")(y)
        for got, want, output in zip(found, wanted, case.program.outputs[exact], strict=True):
            got = got if output.rows is None else got[: len(want)]  # `out=` has the padding too
            _assert_same(got, want, in_one_loop)
