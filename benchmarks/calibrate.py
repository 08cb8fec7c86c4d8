"""Refits the planner's machine model: `collect` times many geometries on a GPU, `fit` needs none.

The fit moves the present constants by least squares on the logarithms of the times, and then also
on the regret: how much slower the geometry that the model picks is than the best one timed.
"""

import argparse
import json
import math
import os
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import graph
from benchmarks.workloads import BY_NAME
from normc.compiler.assembly import regions
from normc.compiler.builder import Builder
from normc.compiler.problem import Problem, from_hints, from_strides
from normc.compiler.targets import TARGETS
from normc.ir.graph import finish
from normc.ir.layout import memory_order
from normc.ir.program import Program
from normc.passes.partition import partition
from normc.schedules.choice import Chooser
from normc.schedules.machine import PERSISTENT, USUAL, Machine, Profile, duration
from normc.schedules.shape_env import ShapeEnv
from normc.tools import timing

Record = dict[str, Any]
EXPLORATION = 0.15  # the model's guesses are blurred this much, so that its mistakes get timed too
LAUNCH_US = 0.5  # in every timing, and in no estimate
PRIOR = 0.3  # the pull of a constant's present value


def problems(name: str) -> Iterator[tuple[str, Program, Problem]]:
    """A workload's forward and, if it trains, the backward that autograd would run."""
    workload = BY_NAME[name]
    program = finish(graph(workload.job))
    forward = from_hints(program, {})
    yield f"{name} forward", program, forward._replace(ordinal=0)
    if workload.train:
        needed = [i for i, operand in enumerate(workload.job.operands) if operand.trained]
        parts, used = partition(program, needed), range(len(program.outputs))
        strides = from_hints(parts.forward, {}).strides
        orders = [memory_order(program.inputs[i].shape, strides[i]) for i in needed]
        backward = parts.backward(used, orders).program
        given = [strides[i] for i in (*parts.saved, *(len(program.inputs) + i for i in used))]
        yield (
            f"{name} backward",
            backward,
            from_strides(backward, {}, dict(enumerate(given)), (), {}, 0),
        )


def collect(name: str, count: int) -> Iterator[Record]:
    toolchain, rng = TARGETS["cuda"].toolchain, random.Random(name)
    device = replace(toolchain.limits(0), checks_spills=False)
    toolchain = replace(toolchain, limits=lambda _: device)
    for label, program, problem in problems(name):
        env = ShapeEnv({})
        _, (task,) = regions(program, problem.layouts, env, reorder=True)
        # Of the options that one schedule stands for, it gives the first.
        options = {o.schedule: o for o in Chooser(env, device, False).ranked(task, {}, 2)[::-1]}
        blurred = {s: o.time * math.exp(rng.gauss(0, EXPLORATION)) for s, o in options.items()}
        chosen = sorted(blurred, key=blurred.get)[:count]
        build = partial(Builder(program, toolchain, False).build, problem)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            builder = list(pool.map(build, chosen))
        with timing.bench(program, problem, device) as bench:
            for schedule, built in zip(chosen, builder, strict=True):
                if not built.binaries[0].spills:  # the planner would not have kept it
                    _, _, estimate, geometry = options[schedule]
                    profile, us = estimate.profile(geometry)._asdict(), bench.timer(built)(5)
                    yield {
                        "problem": label,
                        "schedule": str(schedule),
                        "us": us,
                        "profile": profile,
                    }


def fit(
    records: Sequence[Record], steps: int = 60, *, persistent: bool = False
) -> tuple[Machine, float, float]:
    """The new constants of `USUAL` or `PERSISTENT`, and the mean regret before and after."""
    machine, other = (PERSISTENT, USUAL) if persistent else (USUAL, PERSISTENT)
    profiles = Profile(*np.array([Profile(**record["profile"]) for record in records], float).T)
    times = np.array([record["us"] for record in records])
    _, groups = np.unique([record["problem"] for record in records], return_inverse=True)

    def least(values: np.ndarray) -> np.ndarray:
        return np.array([values[groups == g].min() for g in range(groups.max() + 1)])[groups]

    def estimates(x: np.ndarray) -> np.ndarray:
        own = duration(profiles, Machine(*np.exp(x)))
        return np.where(profiles.persistent == persistent, own, unchanged) + LAUNCH_US

    def regrets(x: np.ndarray, softness: float) -> np.ndarray:
        guesses = estimates(x)
        odds = (least(guesses) / guesses) ** (1 / softness)
        return np.bincount(groups, odds * np.log(slowness)) / np.bincount(groups, odds)

    def residuals(x: np.ndarray) -> np.ndarray:
        errors = np.log(estimates(x) / times) / (4 * slowness - 3)  # the fast ones matter most
        robust = errors / (1 + (errors / 0.04) ** 2) ** 0.25
        return np.concatenate([robust, 2 * np.sqrt(regrets(x, 0.02) + 1e-4), PRIOR * (x - start)])

    slowness, unchanged = times / least(times), duration(profiles, other)
    start = np.log(np.array(machine))
    x, damping, unit = start, 1.0, np.eye(len(start))
    for _ in range(steps):  # Levenberg-Marquardt
        now = residuals(x)
        slopes = np.stack([(residuals(x + 1e-4 * row) - now) / 1e-4 for row in unit], axis=1)
        trial = x - np.linalg.solve(slopes.T @ slopes + damping * unit, slopes.T @ now)
        better = np.sum(residuals(trial) ** 2) < now @ now
        x, damping = (trial, damping / 3) if better else (x, damping * 4)
    before, after = (math.expm1(regrets(point, 1e-4).mean()) for point in (start, x))
    return Machine(*(float(f"{value:.3g}") for value in np.exp(x))), before, after


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibrate", description=__doc__)
    parser.add_argument("action", choices=("collect", "fit"))
    parser.add_argument("file", type=Path, help="a timing a line; collect adds to it")
    parser.add_argument("--only", nargs="+", choices=BY_NAME, default=BY_NAME, metavar="WORKLOAD")
    parser.add_argument("--count", type=int, default=40, help="geometries for each problem")
    options = parser.parse_args(argv)
    if options.action == "collect":
        with options.file.open("a") as lines:
            for name in options.only:
                lines.writelines(json.dumps(r) + "\n" for r in collect(name, options.count))
    else:
        records = list(map(json.loads, options.file.read_text().splitlines()))
        for name in ("USUAL", "PERSISTENT"):
            machine, before, after = fit(records, persistent=name == "PERSISTENT")
            print(f"{name} = {machine}\nMean regret: {before:.1%} before, {after:.1%} after")


if __name__ == "__main__":
    main()
