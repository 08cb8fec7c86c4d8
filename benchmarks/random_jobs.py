"""Jobs of random kinds and sizes, on which the planner's model is fitted and judged."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks import jobs, neighbours, quantized
from benchmarks.contenders import graph
from benchmarks.jobs import Job, Operand
from normc.compiler.problem import Problem, from_hints, from_strides
from normc.ir.graph import finish
from normc.ir.layout import memory_order
from normc.ir.program import Program
from normc.passes.partition import partition

FEWEST_BITS, MOST_BITS = 16, 26.5  # the logarithm of a job's elements


class Kind(NamedTuple):
    job: Callable[[Operand], Job]
    weight: float  # how often it is drawn
    on_images: bool = False
    trains: bool = True


KINDS = {
    "layer": Kind(jobs.layer_norm, 3),
    "rms": Kind(jobs.rms_norm, 2),
    "add-rms": Kind(jobs.add_rms_norm, 1.5),
    "adaln": Kind(jobs.adaptive_layer_norm, 1),
    "dropout": Kind(neighbours.dropout_add_layer_norm, 0.5),
    "fp8": Kind(jobs.rms_norm_to_fp8, 0.5, trains=False),
    "mx8": Kind(partial(quantized.add_rms_norm, format="mxfp8"), 0.5, trains=False),
    "nvfp4": Kind(partial(quantized.add_rms_norm, format="nvfp4"), 0.5, trains=False),
    "channels": Kind(jobs.channel_layer_norm, 1.5, True),
    "group": Kind(partial(jobs.group_norm, activation="silu"), 5, True),
    "few-groups": Kind(partial(jobs.group_norm, groups=2), 1, True),
    "instance": Kind(partial(jobs.instance_norm, activation="leaky_relu"), 2.5, True),
    "batch": Kind(partial(jobs.running_batch_norm, activation="relu"), 3, True),
    "frozen": Kind(partial(jobs.running_batch_norm, activation="relu", training=False), 1, True),
    "turned": Kind(lambda x: jobs.turned(jobs.group_norm(x, "silu")), 1.5, True),
}


class Case(NamedTuple):
    """One pass of one job."""

    kind: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    backward: bool

    def posed(self, symbolic: bool = False) -> tuple[Program, Problem]:
        """Its program and arrays. The backward pass is the one that autograd would run."""
        kind, shape = KINDS[self.kind], tuple(self.shape)
        x = (jobs.images if kind.on_images else jobs.rows)(shape, self.dtype)
        job = kind.job(replace(x, layout=self.layout))
        program = finish(graph(job, symbolic=symbolic))
        sizes = {f"n{axis}": shape[axis] for axis in x.varying if symbolic}
        if not self.backward:
            return program, from_hints(program, sizes)._replace(ordinal=0)
        needed = [i for i, operand in enumerate(job.operands) if operand.trained]
        parts, used = partition(program, needed), range(len(program.outputs))
        strides = from_hints(parts.forward, sizes).strides
        orders = [memory_order(job.operands[i].shape, strides[i]) for i in needed]
        backward = parts.backward(used, orders).program
        given = [strides[i] for i in (*parts.saved, *(len(program.inputs) + i for i in used))]
        return backward, from_strides(backward, sizes, dict(enumerate(given)), (), {}, 0)


def draw(seed: int) -> Case:
    rng = random.Random(seed)
    (name,) = rng.choices(list(KINDS), [kind.weight for kind in KINDS.values()])
    kind, elements = KINDS[name], 2 ** rng.triangular(FEWEST_BITS, MOST_BITS, MOST_BITS - 2)

    def near(size: float, unit: int) -> int:
        return max(round(size / unit), 1) * unit

    def between(low: float, high: float, unit: int = 1) -> int:
        return near(math.exp(rng.uniform(math.log(low), math.log(max(high, low)))), unit)

    if kind.on_images:
        unit = 32 if name in ("group", "turned") else rng.choice((8, 32, 64))
        channels = between(24, 2560, unit)
        batch = between(1, min(elements / channels / 49, 256))
        side, unit = max(elements / channels / batch, 16) ** 0.5, rng.choice((1, 2, 8, 8))
        shape: tuple[int, ...] = (batch, channels, near(side * 1.2, unit), near(side / 1.2, unit))
    else:
        unit = rng.choice((1, 8, 64, 128, 256, 256)) if kind.weight >= 1 else 128
        width = between(64 if kind.weight >= 1 else 512, rng.choice((8192, 16384, 1 << 17)), unit)
        batch = between(2, 32) if name == "adaln" else 1
        shape = (batch,) * (batch > 1) + (
            near(elements / width / batch, 2 if kind.trains else 128),
            width,
        )
    dtype = rng.choice(("bfloat16", "float16", "float32")[: 3 if kind.weight >= 1 else 1])
    last = kind.on_images and name != "channels" and rng.random() < 0.6
    layout = "channels_last" if last else "contiguous"
    return Case(name, shape, dtype, layout, kind.trains and rng.random() < 0.5)
