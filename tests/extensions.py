"""A user's op and custom gradients, each with its twin in plain torch."""

import numpy as np
import torch

import normc as nc


def plain_snake(x, alpha):
    return x + torch.sin(alpha * x) ** 2 / alpha


def snake_gradient(g, y, x, alpha):
    wave = nc.sin(2 * alpha * x)
    return g * (1 + wave), g * (x * wave - (y - x)) / alpha


snake = nc.define_op(
    "snake",
    numpy=lambda x, alpha: x + np.sin(alpha * x) ** 2 / alpha,
    c="x + sin(alpha * x) * sin(alpha * x) / alpha",
    gradient=snake_gradient,
    torch=plain_snake,
)


@nc.custom_gradient(lambda g, y, x, steps: (nc.where(abs(x) < 1, g, 0.0), None))
def rounded(x, steps):
    return nc.round(x * steps) / steps


def plain_rounded(x, steps):
    clipped = x.clamp(-1, 1)
    return ((x * steps).round() / steps).detach() + (clipped - clipped.detach())


@nc.custom_gradient(lambda g, y, x: nc.l2_norm(g))
def unit_gradient(x):
    """Its rule reduces the gradient, and is not linear."""
    return x


def block(x, alpha):
    return snake(nc.rms_norm(x), alpha) * rounded(x, 4)


def plain_block(x, alpha):
    return plain_snake(torch.rms_norm(x, x.shape[-1:], eps=1e-6), alpha) * plain_rounded(x, 4)
