"""Fits the planner's machine model to the timings in `benchmarks/timings`. It needs no GPU.

It prints the constants for `normc/schedules/machine.py`. The fit is by least squares, on the
logarithms of the times and on the regret: how much slower the kernel that the model picks is than
the best one timed.
"""

import argparse
import gzip
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.kernel_timings import Described, described, first_task, rest
from benchmarks.random_jobs import Case
from normc.schedules.choice import Chooser, Option, tried
from normc.schedules.device import Device
from normc.schedules.machine import FITTED, Machine, Profile, duration
from normc.schedules.shape_env import ShapeEnv

FOLDER = Path(__file__).parent / "timings"
NOISE = 0.04  # errors beyond this share of a time count for less
SOFTNESS = 0.02  # estimates this close are nearly as likely to be picked
SHARED = 0.6  # of an error that a whole group has, this much is forgiven: it changes no choice
PRIOR = 0.1  # the pull of a constant's present value


class Group(NamedTuple):
    """The timings of plans that differ in one kernel."""

    profiles: list[Profile]
    times: list[float]
    first: bool  # the times of a later kernel include the earlier ones, and its profiles do not


def groups(line: dict[str, Any]) -> Iterator[Group]:
    """It leaves out the kernels that the planner no longer offers."""
    chooser = Chooser(ShapeEnv({}), Device(**line["device"]), False)
    task, models = first_task(*Case(*line["case"]).posed()), list[Any]()

    def option(kernel: Described) -> Option | None:
        wanted = kernel[0]
        kind = wanted["template"], wanted["vectorize"]
        found = (
            each
            for staged, model in models
            if (model.template.NAME, model.template.vectors.width) == kind
            for first in (True, False)
            for each in tried(staged, model, wanted, first)
            if isinstance(each, Option) and described(each)[1:] == tuple(kernel[1:4])
        )
        return min(found, key=lambda each: each.time, default=None)

    for group in line["groups"]:
        if group["earlier"]:
            if not (before := option(group["earlier"][-1])):
                return
            task = rest(before)
        models = [model for model in chooser.models(task, {})[0] if not isinstance(model, str)]
        timed = [(found, row[-1]) for row in group["timings"] if (found := option(row))]
        if timed:
            profiles = [found.estimate.profile(found.geometry) for found, _ in timed]
            yield Group(profiles, [us for _, us in timed], not group["earlier"])


class Fit:
    def __init__(self, given: Iterable[Group]) -> None:
        every = list(given)
        sizes = [len(group.times) for group in every]
        self.first = np.array([group.first for group in every])
        self._group, self._starts = np.repeat(range(len(every)), sizes), np.cumsum([0, *sizes[:-1]])
        self._profiles = Profile(*np.array([p for g in every for p in g.profiles], float).T)
        self._times = np.array([us for group in every for us in group.times])
        self._slowness = self._times / self._least(self._times)
        self._weights = 1 / (4 * self._slowness - 3)  # the fast ones matter most

    def _least(self, values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(values, self._starts)[self._group]

    def _means(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self._group, weights * values) / np.bincount(self._group, weights)

    def estimates(self, machine: Machine) -> np.ndarray:
        own = np.asarray(duration(self._profiles, machine))
        earlier = self._means(self._times - own, self._weights) * ~self.first
        return np.maximum(own + earlier[self._group], 0.1)

    def regrets(self, estimates: np.ndarray, softness: float = 1e-4) -> np.ndarray:
        odds = (self._least(estimates) / estimates) ** (1 / softness)
        return self._means(np.log(self._slowness), odds)

    def residuals(self, machine: Machine) -> np.ndarray:
        estimates = self.estimates(machine)
        errors = np.log(estimates / self._times)
        errors -= SHARED * self._means(errors, self._weights)[self._group]
        errors *= self._weights
        robust = errors / (1 + (errors / NOISE) ** 2) ** 0.25
        return np.concatenate([robust, np.sqrt(self.regrets(estimates, SOFTNESS) + 1e-4)])

    def machine(self, start: Machine = FITTED, steps: int = 60) -> Machine:
        """By Levenberg and Marquardt's method, on the constants' logarithms."""

        def residuals(x: np.ndarray) -> np.ndarray:
            return np.concatenate([self.residuals(Machine(*(start * np.exp(x)))), PRIOR * x])

        x, damping, unit = np.zeros(len(start)), 1.0, np.eye(len(start))
        for _ in range(steps):
            now = residuals(x)
            slopes = np.stack([(residuals(x + 1e-4 * row) - now) / 1e-4 for row in unit], axis=1)
            trial = x - np.linalg.solve(slopes.T @ slopes + damping * unit, slopes.T @ now)
            better = np.sum(residuals(trial) ** 2) < now @ now
            x, damping = (trial, damping / 3) if better else (x, damping * 4)
        return Machine(*(float(f"{value:.3g}") for value in start * np.exp(x)))


def read(file: Path) -> list[Group]:
    with gzip.open(file, "rt") as lines:
        return [group for line in lines for group in groups(json.loads(line))]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibrate", description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="from benchmarks.kernel_timings")
    files = parser.parse_args(argv).files or sorted(FOLDER.glob("*.jsonl.gz"))
    timed = {file: read(file) for file in files}
    machine = Fit(group for each in timed.values() for group in each).machine()
    print(machine)
    for file, each in timed.items():
        fit = Fit(each)
        before, after = (
            np.expm1(fit.regrets(fit.estimates(m)))[fit.first].mean() for m in (FITTED, machine)
        )
        print(f"{file.name}: a mean regret of {before:.1%} before, and {after:.1%} after")


if __name__ == "__main__":
    main()
