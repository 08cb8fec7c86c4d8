"""From a program and its arrays' layouts to a variant of CUDA kernels."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce

from normc.codegen.cuda import Setting, launch_source, with_helpers
from normc.compiler.assembly import NARROW_OFFSETS, Assembly, Values, regions
from normc.compiler.variant import Variant
from normc.errors import BadValue
from normc.ir.program import Program
from normc.ir.sizes import maximum
from normc.passes.access import Buffer
from normc.passes.contraction import may_contract
from normc.passes.task import Task
from normc.runtime import nvrtc
from normc.runtime.launch import Code, build_all
from normc.schedules import launches, planner
from normc.schedules.choice import Chooser
from normc.schedules.dependent_launch import early_starters, wait_point
from normc.schedules.device import Device
from normc.schedules.geometry import Geometry
from normc.schedules.kernel import Kernel
from normc.schedules.layouts import Layout
from normc.schedules.schedule import Schedule, Schedules
from normc.schedules.shape_env import ShapeEnv
from normc.schedules.templates.base import SPARE_REGISTERS


def make_variant(
    program: Program,
    layouts: Sequence[Layout],
    values: Values,
    device: Device,
    schedule: Schedules,
    batch_invariant: bool,
) -> Variant:
    """Without `values`, the variant takes any sizes that are at least 1.

    Registers are only estimated, so a kernel that turns out to spill is planned again.
    """
    spilled: set[tuple[planner.Position, Geometry]] = set()

    def draft() -> tuple[Variant, list[list[tuple[planner.Position, Geometry]]]]:
        env = ShapeEnv(values)
        buffers, tasks = regions(program, layouts, env, reorder=not batch_invariant)
        chooser, schedules = Chooser(env, device, batch_invariant), _each(schedule, tasks)

        planned: list[tuple[planner.Position, Kernel]] = []

        def choose(task: Task, position: planner.Position) -> Kernel:
            wary = replace(chooser, spilled=frozenset(g for when, g in spilled if when == position))
            own, binding = schedules[position.region], position.index == 0
            if planned and (wanted := launches.suiting(planned[-1][1], task, own)):
                with suppress(BadValue):
                    return wary.choose(task, wanted, binding)
            return wary.choose(task, own, binding)

        for each in planner.plan(tasks, buffers[: len(program.arrays)], choose):
            planned.append(each)  # one at a time, since `choose` reads the list
        groups = launches.grouped([kernel for _, kernel in planned])
        variant = _generate(program, layouts, buffers, planned, groups, chooser)
        keys = [(position, kernel.geometry) for position, kernel in planned]
        return variant, [keys[group.start : group.stop] for group in groups]

    variant, chosen = draft()
    build = partial(nvrtc.build, chip=device.chip, ahead=True)
    for _ in range(len(SPARE_REGISTERS) - 1 if device.checks_spills else 0):
        binaries = build_all(build, variant.codes)
        pairs = zip(chosen, binaries, strict=True)
        spilling = {key for keys, binary in pairs if binary.spills for key in keys}
        if spilling <= spilled:
            break
        spilled |= spilling
        variant, chosen = draft()
    return variant


def _generate(
    program: Program,
    layouts: Sequence[Layout],
    buffers: Sequence[Buffer],
    planned: Sequence[tuple[planner.Position, Kernel]],
    groups: Sequence[range],
    chooser: Chooser,
) -> Variant:
    env, device = chooser.env, chooser.device
    assembly = Assembly(program, env, buffers, planned)
    members = [[planned[i][1] for i in group] for group in groups]
    starts_early = [*early_starters(members, device), False]
    contract = may_contract(program, chooser.batch_invariant)

    def setting(i: int, launch: int) -> Setting:
        position, kernel = planned[i]
        unstable, pending, waits_before = {*assembly.unstable, *kernel.gang}, [], None
        if starts_early[launch] and launch == 0:
            unstable, waits_before = unstable | {*buffers}, "anything"
        elif starts_early[launch]:
            written, terms = assembly.written_before(i), kernel.work.task.terms
            pending = [term for term in terms if term.op == "load" and term.attr.buffer in written]
            waits_before = wait_point(kernel, pending, written)
        return Setting(
            name=assembly.name(i),
            summary=assembly.summary(i),
            wide=assembly.wide(i) or _reaches_far(kernel, env),
            unstable=unstable,
            waits_before=waits_before,
            pending=pending,
            releases=starts_early[launch + 1],
            backwards=position.index > 0 and assembly.role(i) == "map",
        )

    steps, texts = [], []
    for launch, (group, kernels) in enumerate(zip(groups, members, strict=True)):
        first, settings = kernels[0], [setting(i, launch) for i in group]
        counts = [env.define("blocks", kernel.blocks) for kernel in kernels if kernels[1:]]
        text, params, arguments = launch_source(kernels, settings, counts)
        texts.append(text)
        steps.append(
            assembly.step(
                group,
                Code(settings[0].name, with_helpers([text]), params, contract),
                arguments,
                blocks=launches.blocks(kernels),
                threads=first.geometry.threads,
                shared=reduce(maximum, (kernel.shared_bytes for kernel in kernels)),
                cluster=first.parts if first.geometry.merge_via == "cluster" else 1,
                gang=first.parts if first.gang else 1,
                dependent_launch=starts_early[launch],
                clear=first.gang[0] if first.gang else None,
                rereads=[access for kernel in kernels for access in kernel.rereads],
                schedule=first.schedule,
            )
        )
    return assembly.variant(layouts, steps, with_helpers(texts))


def _reaches_far(kernel: Kernel, env: ShapeEnv) -> bool:
    """Whether its own indices need 64 bits, whatever its operands' do."""
    counts = [kernel.overshoot, *(buffer.count for buffer in kernel.gang)]
    return not all(env.at_most(count, NARROW_OFFSETS - 1) for count in counts)


def alternatives(
    program: Program,
    layouts: Sequence[Layout],
    values: Values,
    device: Device,
    schedule: Schedules,
    batch_invariant: bool,
    count: int,
) -> list[list[Schedule]]:
    """For each region, up to `count` schedules to try within `schedule`, the default first."""
    env = ShapeEnv(values)
    _, tasks = regions(program, layouts, env, reorder=not batch_invariant)
    chooser = Chooser(env, device, batch_invariant)

    def listed(task: Task, own: Schedule) -> list[Schedule]:
        default = chooser.choose(task, own, binding=True).schedule
        others = chooser.alternatives(task, own, count)
        return [own, *(other for other in others if other != default)][:count]

    return [listed(*pair) for pair in zip(tasks, _each(schedule, tasks), strict=True)]


def _each(schedule: Schedules, tasks: Sequence[Task]) -> Sequence[Schedule]:
    if isinstance(schedule, Schedule):
        return [schedule] * len(tasks)
    if tasks and len(schedule) != len(tasks):
        raise BadValue(
            f"schedule: got a list of {len(schedule)}, expected one for each of the graph's "
            f"{len(tasks)} fused region(s)"
        )
    return schedule
