"""From a program and its arrays' layouts to a variant of CUDA kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from normc.assembly import NARROW_OFFSETS, Assembly, Values, regions
from normc.codegen.cuda import COUNTER_WORDS, Setting, gang_words, kernel_source, with_helpers
from normc.errors import BadValue
from normc.ir.dtypes import FLOAT32
from normc.ir.program import Program
from normc.passes.contraction import may_contract
from normc.passes.task import Access, Buffer, Task
from normc.runtime import nvrtc
from normc.runtime.launch import Code
from normc.schedules import planner
from normc.schedules.choice import Chooser, Kernel
from normc.schedules.device import Device
from normc.schedules.expr import Expr, add, mul
from normc.schedules.facts import Facts
from normc.schedules.geometry import SPARE_REGISTERS, Geometry
from normc.schedules.layouts import Layout
from normc.schedules.schedule import Schedule, Schedules
from normc.variant import Variant
from normc.variants import build_all

OVERLAP_CAPABILITY = 90  # programmatic dependent launch came with Hopper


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
    spilled: set[tuple[planner.Turn, Geometry]] = set()

    def draft() -> tuple[Variant, list[tuple[planner.Turn, Geometry]]]:
        facts = Facts(values)
        buffers, tasks = regions(program, layouts, facts, reorder=not batch_invariant)
        chooser, schedules = Chooser(facts, device, batch_invariant), _each(schedule, tasks)

        def choose(task: Task, turn: planner.Turn) -> Kernel:
            wary = replace(chooser, spilled=frozenset(g for when, g in spilled if when == turn))
            return wary.choose(task, schedules[turn.region], binding=turn.position == 0)

        planned = list(planner.plan(tasks, buffers[: len(program.arrays)], choose))
        variant = _generate(program, layouts, buffers, planned, chooser)
        return variant, [(turn, kernel.geometry) for turn, kernel in planned]

    variant, chosen = draft()
    build = partial(nvrtc.build, chip=device.chip, ahead=True)
    for _ in range(len(SPARE_REGISTERS) - 1 if device.checks_spills else 0):
        binaries = build_all(build, variant.codes)
        spilling = {key for key, binary in zip(chosen, binaries, strict=True) if binary.spills}
        if spilling <= spilled:
            break
        spilled |= spilling
        variant, chosen = draft()
    return variant


def _generate(
    program: Program,
    layouts: Sequence[Layout],
    buffers: Sequence[Buffer],
    planned: Sequence[tuple[planner.Turn, Kernel]],
    chooser: Chooser,
) -> Variant:
    facts, device = chooser.facts, chooser.device
    assembly = Assembly(program, facts, buffers, [(turn, k.work) for turn, k in planned])
    overlaps = [*_overlaps([kernel for _, kernel in planned], device), False]
    contract = may_contract(program, chooser.batch_invariant)

    steps, texts = [], []
    for i, (turn, kernel) in enumerate(planned):
        g = kernel.geometry
        once = g.batches == 1 and g.meet != "split"
        batches = 1 if once else facts.define("batch count", kernel.batches)
        gang = _gang_buffers(kernel, facts) if g.meet == "gang" else ()
        # A schedule may ask for far more parts than a row can fill.
        overshoot = g.fixed * g.parts * g.lanes * g.unroll * kernel.vectors.width
        blocks, shared = mul(kernel.sets, kernel.parts), add(*kernel.demand.shared(g, batches))
        setting = Setting(
            assembly.name(i),
            f"{assembly.summary(i)}\n{kernel.schedule}\n{_launch_shape(g, blocks, shared)}",
            assembly.wide(i)
            or overshoot >= NARROW_OFFSETS
            or not all(facts.at_most(buffer.count, NARROW_OFFSETS) for buffer in gang),
            assembly.unstable | {*gang, *(buffers if i == 0 and overlaps[i] else ())},
            overlaps[i],
            i == 0,
            assembly.written_before(i) if overlaps[i] else (),
            overlaps[i + 1],
            turn.position > 0 and assembly.role(i) == "map",
            batches,
            gang,
        )
        text, params, arguments = kernel_source(kernel, setting)
        texts.append(text)
        steps.append(
            assembly.step(
                i,
                Code(setting.name, with_helpers([text]), params, contract),
                arguments,
                blocks=blocks,
                threads=g.threads,
                shared=shared,
                cluster=kernel.parts if g.meet == "cluster" else 1,
                gang=kernel.parts if gang else 1,
                overlap=overlaps[i],
                clear=gang[0] if gang else None,
                rereads=_rereads(kernel),
                schedule=kernel.schedule,
            )
        )
    return assembly.variant(layouts, steps, with_helpers(texts))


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
    facts = Facts(values)
    _, tasks = regions(program, layouts, facts, reorder=not batch_invariant)
    chooser = Chooser(facts, device, batch_invariant)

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


def _overlaps(kernels: Sequence[Kernel], device: Device) -> list[bool]:
    """Whether each may start before the previous one ends, which for the first is the caller's."""
    # A gang follows the clearing of its counters, and is best left all of the GPU.
    alone = [k.geometry.meet == "gang" or device.capability < OVERLAP_CAPABILITY for k in kernels]
    # The caller's kernel may write any array, so one that overlaps it does without __restrict__.
    # That would hold up the loads of weights between stores.
    before = [k.loads_late for k in kernels[:1]] + alone[:-1]
    return [not (previous or own) for previous, own in zip(before, alone, strict=True)]


def _gang_buffers(kernel: Kernel, facts: Facts) -> tuple[Buffer, ...]:
    words = {
        "counters": mul(add(kernel.sets, 1), COUNTER_WORDS),
        "partials": mul(kernel.sets, gang_words(kernel)),
        "gaps": mul(kernel.sets, kernel.parts),
    }
    return tuple(Buffer(name, FLOAT32, count=facts.define(name, n)) for name, n in words.items())


def _rereads(kernel: Kernel) -> list[Access]:
    """The full-size loads that a later pass makes again."""
    heavy = kernel.vectors.heavy if kernel.geometry.hold == "memory" else []
    walks = kernel.work.passes
    return [t.attr for t in heavy for _ in range(sum(t in walk.terms for walk in walks) - 1)]


def _launch_shape(g: Geometry, blocks: Expr, shared: Expr) -> str:
    text = f"{blocks if isinstance(blocks, int) else 'Any number of'} blocks of {g.threads} threads"
    clusters = f" in clusters of {'' if g.fixed else 'up to '}{g.parts}"
    text += {"cluster": clusters, "gang": ", which take their parts by ticket"}.get(g.meet, "")
    return text + f", {shared} bytes of shared memory each" * (
        isinstance(shared, int) and shared > 0
    )
