"""A program's variants on one target: found by layouts and guards, or else planned and built."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from normc.errors import BadType, BadValue
from normc.ir.program import Program
from normc.problem import Problem
from normc.runtime.launch import Binary
from normc.schedules.device import Device
from normc.schedules.layouts import Layout
from normc.schedules.schedule import Schedule
from normc.targets import Toolchain, check_target
from normc.variant import Variant

Schedules = Schedule | tuple[Schedule, ...]


@dataclass(frozen=True)
class Options:
    """The keywords of `compile` that decide what is built."""

    target: str | None
    schedule: Schedules
    tune: bool
    batch_invariant: bool


def check_options(
    target: str | None, schedule: object, tune: bool, batch_invariant: bool
) -> Options:
    if target is not None:
        check_target(target)
    for name, flag in (("tune", tune), ("batch_invariant", batch_invariant)):
        if not isinstance(flag, bool):
            raise BadType(f"{name}: got {flag!r}, expected True or False")
    if isinstance(schedule, list | tuple) and all(isinstance(s, Schedule) for s in schedule):
        return Options(target, tuple(schedule), tune, batch_invariant)
    if schedule is None or isinstance(schedule, Schedule):
        return Options(target, schedule or Schedule(), tune, batch_invariant)
    raise BadType(f"schedule: got {schedule!r}, expected a normc.Schedule or a list of them")


class Built(NamedTuple):
    variant: Variant
    binaries: tuple[Binary, ...]  # one for each step
    device: Device


class Variants:
    def __init__(self, program: Program, toolchain: Toolchain, batch_invariant: bool) -> None:
        self._program, self._toolchain, self._batch_invariant = program, toolchain, batch_invariant
        self._built: dict[tuple[Device, tuple[Layout, ...]], list[Built]] = {}
        self._lock = threading.RLock()

    def find(self, problem: Problem, schedule: Callable[[], Schedules]) -> Built:
        """The first variant that fits. `schedule` is asked only if there is none yet."""
        device = self._toolchain.limits(problem.ordinal)
        with self._lock:
            known = self._built.setdefault((device, problem.layouts), [])
            for built in known:
                if built.variant.accepts(problem.values):
                    return built
            known.append(self.build(problem, schedule()))
            return known[-1]

    def build(self, problem: Problem, schedule: Schedules) -> Built:
        from concurrent.futures import ThreadPoolExecutor

        toolchain, device = self._toolchain, self._toolchain.limits(problem.ordinal)
        variant = toolchain.make_variant(
            self._program, problem.layouts, problem.values, device, schedule, self._batch_invariant
        )
        build = toolchain.backend(device, problem.ordinal).build
        codes = [step.code for step in variant.steps]
        if len(codes) <= 1:
            return Built(variant, tuple(map(build, codes)), device)
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # the compilers run without the GIL
            return Built(variant, tuple(pool.map(build, codes)), device)


def check_batch_invariant(program: Program) -> None:
    for node in program.nodes:
        if node.op == "normalize" and 0 in node.attr and len(node.attr) < len(node.shape):
            raise BadValue(
                f"batch_invariant: got a norm over the axes {node.attr}, whose batch statistics "
                "depend on every sample; expected none over axis 0 (use training=False)"
            )
