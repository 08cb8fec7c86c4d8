"""From a program and its arrays' layouts to a variant of CUDA kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from normc.codegen.cuda import Setting, launch_source, with_helpers
from normc.compiler.assembly import NARROW_OFFSETS, Assembly, Values, regions, zero_symbols
from normc.compiler.nests import nest
from normc.compiler.variant import Variant
from normc.errors import BadValue
from normc.ir.program import Program
from normc.ir.sizes import add, maximum, zeroed
from normc.passes.access import Buffer
from normc.passes.contraction import may_contract
from normc.passes.task import Task
from normc.runtime import nvrtc
from normc.runtime.launch import Code, build_all
from normc.schedules import launches, planner, scopes
from normc.schedules.choice import Chooser
from normc.schedules.dependent_launch import early_starters, wait_point
from normc.schedules.device import Device
from normc.schedules.geometry import Geometry
from normc.schedules.kernel import Kernel
from normc.schedules.layouts import Layout
from normc.schedules.schedule import (
    Schedule,
    Schedules,
    choices,
    cuts,
    for_backward,
    general,
    numbered,
    scheduled,
    with_backward,
)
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
        buffers, tasks, schedules = _scheduled(program, layouts, env, schedule, batch_invariant)
        chooser = Chooser(env, device, batch_invariant)

        planned: list[tuple[planner.Position, Kernel]] = []

        def choose(task: Task, position: planner.Position) -> Kernel:
            wary = replace(chooser, spilled=frozenset(g for when, g in spilled if when == position))
            own = scopes.request(schedules[position.region], position.index, task)
            joining = launches.suiting(planned[-1][1], task, own) if planned else None
            try:
                return wary.choose(task, joining or own)
            except BadValue as error:
                if len(tasks) == 1 and not position.index:
                    raise
                where = f"kernel {position.index} of region {position.region}"
                raise BadValue(f"{error} (in {where})") from None

        for each in planner.plan(tasks, buffers[: len(program.arrays)], choose):
            planned.append(each)  # one at a time, since `choose` reads the list
        scopes.check_reached(schedules, planned)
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
            backwards=position.index > 0 and not position.copies and assembly.role(i) == "map",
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
                reread_bytes=add(*(kernel.reread_bytes for kernel in kernels)),
                schedule=first.schedule,
                nests=tuple(nest(*planned[i], env) for i in group),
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
    _, tasks, schedules = _scheduled(program, layouts, env, schedule, batch_invariant)
    chooser = Chooser(env, device, batch_invariant)

    def listed(task: Task, own: Schedule) -> list[Schedule]:
        request = scopes.request(own, 0, task)
        default = chooser.choose(task, request).schedule
        found = chooser.alternatives(task, request.binding, count)
        return [own, *(scheduled(own, **choices(s)) for s in found if s != default)][:count]

    return [listed(*pair) for pair in zip(tasks, schedules, strict=True)]


def candidates(
    program: Program,
    layouts: Sequence[Layout],
    values: Values,
    device: Device,
    schedule: Schedules,
    batch_invariant: bool,
) -> list[tuple[Schedules, float]]:
    """Each way to decide one region's first kernel within `schedule`, and a call's microseconds."""
    env = ShapeEnv(values)
    _, tasks, schedules = _scheduled(program, layouts, env, schedule, batch_invariant)
    chooser = Chooser(env, device, batch_invariant)

    def rated(task: Task, own: Schedule) -> dict[Schedule, float]:
        request = scopes.request(own, 0, task)
        mapping, times = chooser.choose(task, request).work.mapping, dict[Schedule, float]()
        for option in chooser.ranked(task, request.binding, margin=math.inf):
            # Another mapping would leave other later kernels than those that the schedule names.
            if not any(numbered(own)) or option.estimate.template.work.mapping == mapping:
                times.setdefault(own.kernel(0, option.exact), float(option.time))
        return times

    each = [rated(*pair) for pair in zip(tasks, schedules, strict=True)]
    best = [next(iter(times)) for times in each]
    least = sum(min(times.values()) for times in each)
    found: dict[Schedules, float] = {}
    for region, times in enumerate(each):
        for own, time in times.items():
            whole = (*best[:region], own, *best[region + 1 :]) if tasks[1:] else own
            total = least + (time - times[best[region]])
            found.setdefault(with_backward(whole, for_backward(schedule)), total)
    return sorted(found.items(), key=lambda pair: pair[1])


def _scheduled(
    program: Program,
    layouts: Sequence[Layout],
    env: ShapeEnv,
    schedule: Schedules,
    batch_invariant: bool,
) -> tuple[list[Buffer], list[Task], Sequence[Schedule]]:
    """The call's buffers, its regions, and the schedule of each."""
    buffers, tasks = regions(program, layouts, env, not batch_invariant, cuts(schedule))
    zeros = zero_symbols(program, env)
    if any(0 in zeroed(node.shape, zeros) for node in program.nodes if node.op == "input"):
        schedule = general(schedule)  # an empty call has other regions and kernels
    return buffers, tasks, scopes.by_region(schedule, len(tasks))
