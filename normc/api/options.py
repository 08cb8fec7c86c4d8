"""The keywords that `compile`, `jit` and `export` share, and their checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from normc.api import hooks
from normc.api.binding import check_determined
from normc.compiler.builder import Tuner
from normc.compiler.targets import check_target
from normc.errors import BadType, BadValue
from normc.ir.program import Program
from normc.ir.structural.statistics import normalized_axes
from normc.ir.symbolic import as_bool
from normc.schedules.layouts import dense
from normc.schedules.schedule import Schedule, Schedules, as_schedules
from normc.schedules.shape_env import ShapeEnv


@dataclass(frozen=True)
class Candidate:
    """A schedule that would work, and the time that the planner expects a call to take with it."""

    schedule: Schedules
    estimated_us: float


Tune = bool | Sequence[Schedule | Sequence[Schedule] | Candidate]


@dataclass(frozen=True)
class Options:
    """The keywords of `compile` that decide what is built."""

    target: str | None
    schedule: Schedules
    tune: bool | tuple[Schedules, ...]
    batch_invariant: bool


def check_options(
    target: str | None, schedule: object, tune: object, batch_invariant: bool
) -> Options:
    if target is not None:
        check_target(target)
    tune, batch_invariant = _check_tune(tune), as_bool(batch_invariant, "batch_invariant")
    if tune and target == "emulator":
        raise BadValue("tune: got the target 'emulator', whose times say nothing; expected a GPU")
    checked = Schedule() if schedule is None else as_schedules(schedule, "schedule")
    return Options(target, checked, tune, batch_invariant)


def _check_tune(tune: object) -> bool | tuple[Schedules, ...]:
    if isinstance(tune, Schedule | Candidate):
        raise BadType(f"tune: got {tune!r}, expected True, False or a list of schedules to try")
    if not isinstance(tune, list | tuple):
        return as_bool(tune, "tune")
    if not tune:
        raise BadValue("tune: got an empty list, expected at least one schedule to try")
    given = (each.schedule if isinstance(each, Candidate) else each for each in tune)
    return tuple(as_schedules(each, "tune") for each in given)


def narrowed(options: Options, part: Callable[[Schedules], Schedules]) -> Options:
    """`options` with that `part` of each of its schedules."""
    tune = tuple(map(part, options.tune)) if isinstance(options.tune, tuple) else options.tune
    return replace(options, schedule=part(options.schedule), tune=tune)


def tuner(options: Options) -> Tuner | None:
    if isinstance(options.tune, tuple):
        return partial(hooks.tuner(), among=options.tune)
    return hooks.tuner() if options.tune else None


def check_program(program: Program, options: Options) -> Options:
    """`options`, with what `program` itself asks for."""
    check_determined(program)
    options = replace(options, batch_invariant=options.batch_invariant or program.batch_invariant)
    if options.batch_invariant and isinstance(options.tune, tuple):
        raise BadValue(
            "tune: got a list with batch_invariant, where each batch size could get another "
            "winner and so other bits; expected True, which tries only what keeps them"
        )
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
    norms = [(normalized_axes(node), len(node.shape)) for node in program.nodes if node.op != "sum"]
    if any(0 in axes and len(axes) < rank for axes, rank in norms):
        return True
    if program.crosses_ranks:  # each of its stages is asked in turn
        return False
    _, task = lowered(program, [dense(node.shape) for node in program.buffers], ShapeEnv(None))
    return bool(task.stores) and mixes_samples(task)
