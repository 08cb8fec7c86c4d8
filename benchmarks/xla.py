"""normc beside XLA's own kernels, both under `jax.jit`, forward and with all the gradients."""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import normc as nc

GROUPS = 32
COLD_BYTES = 2**28  # a call takes this much input, which is several times any L2
FEWEST_SETS, MOST_SETS = 2, 24
CALLS, ROUNDS = 20, 7


def group_silu(x: Any, weight: Any, bias: Any) -> Any:
    return nc.silu(nc.group_norm(x, GROUPS, weight, bias, channel_axis=-1))


def xla_group_silu(x: Any, weight: Any, bias: Any) -> Any:
    """With Flax's formula, whose variance is less exact than normc's but needs only one pass."""
    samples, channels = x.shape[0], x.shape[-1]
    grouped = x.astype("float32").reshape(samples, -1, GROUPS, channels // GROUPS)
    mean, square = grouped.mean((1, 3)), jnp.square(grouped).mean((1, 3))
    rstd = jax.lax.rsqrt(jnp.maximum(square - mean * mean, 0) + 1e-5)
    mean, rstd = (jnp.repeat(s, channels // GROUPS, 1)[:, None, None] for s in (mean, rstd))
    return jax.nn.silu((x - mean) * (rstd * weight) + bias).astype(x.dtype)


def add_rms(x: Any, residual: Any, weight: Any) -> Any:
    h = x + residual
    return nc.rms_norm(h, weight, eps=1e-6), h


def xla_add_rms(x: Any, residual: Any, weight: Any) -> Any:
    h = x + residual
    wide = h.astype("float32")
    rstd = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)
    return (wide * rstd * weight).astype(x.dtype), h


class Job(NamedTuple):
    name: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    full_size: int  # how many of the three arguments are; the others have one value a channel


GROUP = Job("group norm + SiLU", group_silu, xla_group_silu, 1)
RMS = Job("add + RMS norm", add_rms, xla_add_rms, 2)
CASES = (
    (GROUP, (32, 32, 32, 640)),
    (GROUP, (1, 1024, 1024, 128)),
    (GROUP, (2, 64, 64, 320)),
    (RMS, (8192, 8192)),
    (RMS, (16384, 1024)),
    (RMS, (32, 4096)),
)
SMOKE = ((GROUP, (2, 4, 4, 64)), (RMS, (4, 64)))


def input_sets(job: Job, shape: tuple[int, ...], count: int) -> list[Any]:
    """For each set, the arguments and the gradients of the results, in bfloat16."""
    keys = iter(range(5 * count))

    def normal(shape: tuple[int, ...]) -> Any:
        return jax.random.normal(jax.random.key(next(keys)), shape, "bfloat16")

    shapes = [shape if i < job.full_size else shape[-1:] for i in range(3)]
    sets = [[*map(normal, shapes)] for _ in range(count)]
    results = jax.eval_shape(job.theirs, *sets[0])
    return [(given, jax.tree.map(lambda y: normal(y.shape), results)) for given in sets]


def compiled(job: Job, function: Callable[..., Any], sets: list[Any]) -> Any:
    @jax.jit
    def step(arguments: Sequence[Any], gradients: Any) -> Any:
        if gradients is None:
            return function(*arguments)
        results, pull = jax.vjp(function, *arguments)
        # As in a model, backward comes after forward, and XLA chooses what to keep for it.
        results, gradients = jax.lax.optimization_barrier((results, gradients))
        # x and a residual have one gradient, which would be copied to be returned twice.
        return results, pull(gradients)[job.full_size - 1 :]

    def in_turn(sets: list[Any]) -> list[Any]:
        """The barriers keep XLA from merging the sets' kernels."""
        results = [step(*sets[0])]
        for each in sets[1:]:
            results[-1], each = jax.lax.optimization_barrier((results[-1], each))
            results.append(step(*each))
        return results

    return jax.jit(in_turn).lower(sets).compile()


def microseconds(steps: Sequence[Any], sets: list[Any], calls: int) -> list[float]:
    """Of each step on one set. Calls are queued back to back, and the steps take turns."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(ROUNDS + 1):
        for step, own in zip(steps, times, strict=True):
            start = time.perf_counter()
            for _ in range(calls - 1):
                step(sets)
            jax.block_until_ready(step(sets))
            own.append((time.perf_counter() - start) * 1e6 / calls / len(sets))
    return [statistics.median(own[1:]) for own in times]


def difference(steps: Sequence[Any], sets: list[Any]) -> float:
    """The largest relative L2 difference between the two steps' results."""
    ours, theirs = (jax.tree.leaves(step(sets)[-1]) for step in steps)
    return max(float(_relative(a, b)) for a, b in zip(ours, theirs, strict=True))


@jax.jit
def _relative(a: Any, b: Any) -> Any:
    a, b = a.astype("float32").ravel(), b.astype("float32").ravel()
    return jnp.linalg.norm(a - b) / jnp.linalg.norm(b)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.xla", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="on any device, with tiny arrays")
    parser.add_argument("--only", default="", help="the jobs whose names have this text")
    smoke = (options := parser.parse_args(argv)).smoke
    if not smoke and jax.default_backend() != "gpu":
        parser.error("JAX found no GPU; --smoke runs on the CPU")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print("| Job | Shape | Mode | normc, µs | XLA, µs | Speedup | Difference |")
    print("|---|---|---|--:|--:|--:|--:|")
    for job, shape in SMOKE if smoke else CASES:
        if options.only not in job.name:
            continue
        count = math.ceil(COLD_BYTES / (2 * job.full_size * math.prod(shape)))
        sets = input_sets(job, shape, 2 if smoke else min(max(count, FEWEST_SETS), MOST_SETS))
        for mode in ("forward", "training"):
            given = sets if mode == "training" else [(arguments, None) for arguments, _ in sets]
            steps = [compiled(job, f, given) for f in (nc.jit(job.ours), job.theirs)]
            ours, theirs = microseconds(steps, given, 1 if smoke else CALLS)
            figures = f"{ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}"
            row = (
                f"{job.name} | {list(shape)} | {mode} | {figures} | {difference(steps, given):.1e}"
            )
            print(f"| {row} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
