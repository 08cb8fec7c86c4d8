"""Functions in normc and in JAX's own ops, which are their references."""

import jax
import jax.numpy as jnp
import numpy as np

import normc as nc


def normal(*shape, seed=0, dtype="float32"):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def assert_close(actual, expected, tolerance=1e-5):
    """Holds the structure, the dtypes, and each array's relative L2 error."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


def loss(function):
    """A number that depends on each element of each result in a way of its own."""

    def total(*arguments):
        results = enumerate(jax.tree.leaves(function(*arguments)), 7)
        return sum(
            (jnp.sin(y.astype("float32")) * normal(*y.shape, seed=i)).sum() for i, y in results
        )

    return total


@nc.jit
def add_rms(x, residual, weight):
    h = x + residual
    return nc.rms_norm(h, weight, eps=1e-6), h


def plain_add_rms(x, residual, weight, eps=1e-6):
    h = x + residual
    return h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + eps) * weight, h


@nc.jit
def group_silu(x, weight, bias):
    return nc.silu(nc.group_norm(x, 4, weight, bias, channel_axis=-1))


def plain_group_silu(x, weight, bias):
    grouped = x.reshape(x.shape[0], -1, 4, x.shape[-1] // 4)
    centered = grouped - grouped.mean((1, 3), keepdims=True)
    y = centered * jax.lax.rsqrt((centered**2).mean((1, 3), keepdims=True) + 1e-5)
    return jax.nn.silu(y.reshape(x.shape) * weight + bias)


def rows(*leading):
    return normal(*leading, 6, 64), normal(*leading, 6, 64, seed=1), normal(64, seed=2)


def images(*shape):
    return normal(*shape), normal(shape[-1], seed=1), normal(shape[-1], seed=2)
