"""Small functions with every kind of op between them, each beside the same in plain PyTorch."""

from typing import NamedTuple

import torch
from torch.nn import functional as F

import normc as nc
from tests.conftest import HAS_GPU
from tests.support import randn

TARGET = "cuda" if HAS_GPU else "numpy"


class Twin(NamedTuple):
    body: object
    plain: object
    shapes: tuple  # the first is the input's, whose axes 0 and 1 are never normalized

    def jitted(self, **options):
        return nc.jit(self.body, **{"target": TARGET, **options})

    def operands(self, device, seed=0):
        shapes = enumerate(self.shapes, 10 * seed)
        return [randn(*shape, dtype=torch.float64, device=device, seed=i) for i, shape in shapes]


def _rms(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def _layer(x, weight):
    """torch's own op has wrong second derivatives in forward mode."""
    return _rms(x - x.mean(-1, keepdim=True), weight, 1e-5)


def _rope(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _add_rms(x, residual, weight):
    h = x + residual
    return h, nc.rms_norm(h, weight)


def _heads(x, weight, cos, sin):
    heads = nc.rms_norm(x.unflatten(-1, (-1, 4)), weight).transpose(1, 2)
    return nc.rope(heads, cos, sin)


TWINS = {
    "layer": Twin(
        lambda x, w, b: nc.silu(nc.layer_norm(x, w, b)),
        lambda x, w, b: F.silu(_layer(x, w) + b),
        ((4, 6, 8), (8,), (8,)),
    ),
    "add": Twin(_add_rms, lambda x, r, w: (x + r, _rms(x + r, w)), ((4, 6, 8), (4, 6, 8), (8,))),
    "rope": Twin(
        _heads,
        lambda x, w, *angles: _rope(_rms(x.unflatten(-1, (-1, 4)), w).transpose(1, 2), *angles),
        ((4, 6, 8), (4,), (6, 2), (6, 2)),
    ),
    "joined": Twin(
        lambda x, y: nc.l2_norm(
            nc.pad(nc.concatenate([x, y], -1)[..., ::-2], [(0, 0)] * 2 + [(1, 0)])
        ),
        lambda x, y: F.normalize(F.pad(torch.cat([x, y], -1).flip(-1)[..., ::2], (1, 0)), dim=-1),
        ((4, 6, 8), (4, 6, 2)),
    ),
    "rows": Twin(
        lambda x, w: nc.layer_norm(x.reshape(-1, 8), w).reshape(x.shape) - x.amax(-1, keepdim=True),
        lambda x, w: _layer(x, w) - x.amax(-1, keepdim=True),
        ((4, 6, 8), (8,)),
    ),
}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = lambda *operands: function(*operands)

    def forward(self, *operands):
        return self.function(*operands)
