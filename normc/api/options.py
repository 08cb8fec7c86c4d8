"""The keywords that `compile`, `jit` and `export` share, and their checks."""

from __future__ import annotations

from dataclasses import dataclass, replace

from normc.api.binding import check_determined
from normc.compiler.targets import check_target
from normc.errors import BadValue
from normc.ir.program import Program
from normc.ir.symbolic import as_bool
from normc.schedules.layouts import dense
from normc.schedules.schedule import Schedule, Schedules, as_schedules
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
    checked = Schedule() if schedule is None else as_schedules(schedule, "schedule")
    return Options(target, checked, tune, batch_invariant)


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
