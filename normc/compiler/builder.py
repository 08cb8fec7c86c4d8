"""A program's variants on one target: found by layouts and guards, or else planned and built."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from normc.compiler.problem import Problem
from normc.compiler.targets import Toolchain
from normc.compiler.variant import Variant
from normc.ir.program import Program
from normc.runtime import forking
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

    def build(self, problem: Problem, schedule: Schedules) -> Built:
        variant, device = self.plan(problem, schedule), self.toolchain.limits(problem.ordinal)
        backend = self.toolchain.backend(device, problem.ordinal)
        return Built(variant, build_all(backend.build, variant.codes), device, schedule)

    def plan(self, problem: Problem, schedule: Schedules) -> Variant:
        device = self.toolchain.limits(problem.ordinal)
        return self.toolchain.make_variant(
            self.program, problem.layouts, problem.values, device, schedule, self.batch_invariant
        )


Tuner = Callable[[Builder, Problem, Schedules], Schedules]
