"""A program's variants on one target: found by layouts and guards, or else planned and built."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from normc.compiler.problem import Problem
from normc.compiler.targets import TARGETS, Toolchain
from normc.compiler.variant import Variant
from normc.ir.program import Program
from normc.runtime import cache, forking
from normc.runtime.launch import Binary, build_all
from normc.schedules.device import Device
from normc.schedules.layouts import Layout
from normc.schedules.schedule import Schedule, Schedules


class Built(NamedTuple):
    variant: Variant
    binaries: tuple[Binary, ...]  # one for each step
    device: Device
    schedule: Schedules = Schedule()  # what it was planned with: the user's, or the tuner's


class Builder:
    def __init__(self, program: Program, toolchain: Toolchain, batch_invariant: bool) -> None:
        self.program, self.toolchain, self.batch_invariant = program, toolchain, batch_invariant
        self._built: dict[tuple[Device, tuple[Layout, ...]], list[Built]] = {}
        self._started: list[Problem] = []
        self._lock = forking.lock()

    def find(self, problem: Problem, schedule: Schedules, tune: Tuner | None = None) -> Built:
        """The first variant that fits. `tune` is asked only if there is none yet."""
        device = self.toolchain.limits(problem.ordinal)
        with self._lock:
            known = self._built.setdefault((device, problem.layouts), [])
            for built in known:
                if built.variant.accepts(problem.values):
                    return built
            best = tune(self, problem, schedule) if tune else schedule
            built = self.build(problem, best)
            if best != schedule:
                # A winner serves only the class that it won in, whatever order sizes come in.
                guards = (*built.variant.guards, *self.plan(problem, schedule).guards)
                built = built._replace(variant=replace(built.variant, guards=guards))
            known.append(built)
            return built

    def start(self, target: str, problem: Problem, schedule: Schedules, submit: Submit) -> None:
        """Have a process pool build the variant, so that `find` has it ready.

        Nothing waits for the pool. If it is late or fails, `find` builds the variant as it would
        have anyway, and raises any error.
        """
        device = self.toolchain.limits(problem.ordinal)
        known = self._built.setdefault((device, problem.layouts), [])
        with self._lock:
            if problem in self._started or any(b.variant.accepts(problem.values) for b in known):
                return
            self._started.append(problem)

        def keep(job: Future[Built]) -> None:
            if not job.cancelled() and not job.exception():
                known.append(job.result())

        given = self.program, target, self.batch_invariant, device, problem, schedule
        submit(_build_in_worker, cache.directory(), *given).add_done_callback(keep)

    def build(self, problem: Problem, schedule: Schedules) -> Built:
        variant, device = self.plan(problem, schedule), self.toolchain.limits(problem.ordinal)
        backend = self.toolchain.backend(device, problem.ordinal)
        return Built(variant, build_all(backend.build, variant.codes), device, schedule)

    def plan(self, problem: Problem, schedule: Schedules) -> Variant:
        device = self.toolchain.limits(problem.ordinal)
        return self.toolchain.make_variant(
            self.program, problem.layouts, problem.values, device, schedule, self.batch_invariant
        )


def _build_in_worker(
    folder: Path,
    program: Program,
    target: str,
    batch_invariant: bool,
    device: Device,
    problem: Problem,
    schedule: Schedules,
) -> Built:
    """It asks nothing of the GPU, and uses the cache of the process that sent it."""
    os.environ["NORMC_CACHE_DIR"] = str(folder)
    toolchain = TARGETS[target].toolchain
    assert toolchain
    offline = replace(toolchain, limits=lambda ordinal: device)
    return Builder(program, offline, batch_invariant).build(problem, schedule)


Submit = Callable[..., Future[Built]]  # an executor's
Tuner = Callable[[Builder, Problem, Schedules], Schedules]
