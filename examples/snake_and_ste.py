"""Extend normc with an op, Snake, and a custom gradient, a straight-through estimator."""

import numpy as np
import torch
import torch.nn.functional as F

import normc as nc


def snake_gradient(g, y, x, alpha):
    wave = nc.sin(2 * alpha * x)
    return g * (1 + wave), g * (x * wave - (y - x)) / alpha


snake = nc.define_op(
    "snake",
    numpy=lambda x, alpha: x + np.sin(alpha * x) ** 2 / alpha,
    c="x + sin(alpha * x) * sin(alpha * x) / alpha",
    gradient=snake_gradient,
)


@nc.custom_gradient(lambda g, y, x: g)
def round_through(x):
    """Rounds, but passes the gradient on as if it did not."""
    return nc.round(x)


@nc.jit
def fused(x, weight, alpha):
    return round_through(snake(nc.rms_norm(x, weight), alpha) * 8) / 8


def eager(x, weight, alpha):
    h = F.rms_norm(x, x.shape[-1:], weight, eps=1e-6)
    h = (h + torch.sin(alpha * h) ** 2 / alpha) * 8
    return (h + (h.round() - h).detach()) / 8


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
# In float64, so that no value lies near enough to a tie to round the other way.
x, dy = torch.randn(2, 32, 256, dtype=torch.float64).to(device)
weight, alpha = torch.rand(2, 256, dtype=torch.float64).to(device) + 0.5
inputs = [each.clone().requires_grad_() for each in (x, weight, alpha)]

ours, theirs = fused(*inputs), eager(*inputs)
torch.testing.assert_close(ours, theirs)
torch.testing.assert_close(
    torch.autograd.grad(ours, inputs, dy), torch.autograd.grad(theirs, inputs, dy)
)
print(fused.compiled(x, weight, alpha).explain())
print(f"The result and its three gradients match eager's on {device}.")
