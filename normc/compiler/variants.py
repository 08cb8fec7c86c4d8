"""A program's variants on one target: found by layouts and guards, or else planned and built."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

from normc.api.binding import check_determined
from normc.api.problem import Problem
from normc.compiler.targets import Toolchain, check_target
from normc.compiler.variant import Variant
from normc.errors import BadType, BadValue
from normc.ir.program import Program
from normc.ir.symbolic import as_bool
from normc.runtime import forking
from normc.runtime.launch import Binary, Code
from normc.schedules.device import Device
from normc.schedules.layouts import Layout, dense
from normc.schedules.schedule import Schedule, Schedules
from normc.schedules.shape_env import ShapeEnv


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
    tune, batch_invariant = as_bool(tune, "tune"), as_bool(batch_invariant, "batch_invariant")
    if tune and target == "emulator":
        raise BadValue("tune: got the target 'emulator', whose times say nothing; expected a GPU")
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
        self.program, self._toolchain, self.batch_invariant = program, toolchain, batch_invariant
        self._built: dict[tuple[Device, tuple[Layout, ...]], list[Built]] = {}
        self._lock = forking.lock()

    def find(self, problem: Problem, schedule: Schedules, tune: Tuner | None = None) -> Built:
        """The first variant that fits. `tune` is asked only if there is none yet."""
        device = self._toolchain.limits(problem.ordinal)
        with self._lock:
            known = self._built.setdefault((device, problem.layouts), [])
            for built in known:
                if built.variant.accepts(problem.values):
                    return built
            best = tune(self, problem, schedule) if tune else schedule
            built = self.build(problem, best)
            if best != schedule:
                # A winner serves only the class that it won in, whatever order sizes come in.
                guards = (*built.variant.guards, *self._plan(problem, schedule).guards)
                built = built._replace(variant=replace(built.variant, guards=guards))
            known.append(built)
            return built

    def build(self, problem: Problem, schedule: Schedules) -> Built:
        variant, device = self._plan(problem, schedule), self._toolchain.limits(problem.ordinal)
        backend = self._toolchain.backend(device, problem.ordinal)
        return Built(variant, build_all(backend.build, variant.codes), device)

    def _plan(self, problem: Problem, schedule: Schedules) -> Variant:
        device = self._toolchain.limits(problem.ordinal)
        return self._toolchain.make_variant(
            self.program, problem.layouts, problem.values, device, schedule, self.batch_invariant
        )


Tuner = Callable[[Variants, Problem, Schedules], Schedules]


def build_all(build: Callable[[Code], Binary], codes: Sequence[Code]) -> tuple[Binary, ...]:
    # Python starts no pool once the main thread has ended, though other threads may go on.
    if len(codes) <= 1 or not threading.main_thread().is_alive():
        return tuple(map(build, codes))
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # the compilers run without the GIL
        return tuple(pool.map(build, codes))


def check_program(program: Program, options: Options) -> Options:
    """`options`, with what `program` itself asks for."""
    check_determined(program)
    options = replace(options, batch_invariant=options.batch_invariant or program.batch_invariant)
    if options.batch_invariant and _has_batch_statistics(program):
        raise BadValue(
            "batch_invariant: got batch statistics, a reduction over axis 0 that each sample's "
            "result depends on; expected none (for a batch norm, use training=False)"
        )
    return options


def _has_batch_statistics(program: Program) -> bool:
    from normc.compiler.assembly import lowered  # the planner is slow to import
    from normc.schedules.invariance import mixes_samples

    # A batch norm is refused in a batch of 1 too, where the batch has no axis to follow.
    norms = (node for node in program.nodes if node.op == "normalize")
    if any(0 in node.attr and len(node.attr) < len(node.shape) for node in norms):
        return True
    _, task = lowered(program, [dense(node.shape) for node in program.buffers], ShapeEnv(None))
    return bool(task.stores) and mixes_samples(task)
