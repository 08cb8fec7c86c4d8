"""Times the planner's candidates on random jobs, for `benchmarks.calibrate`. It needs a GPU.

For each job it times what the tuner would try, and other candidates drawn at random, also for the
later kernels of the default plan. It prints how much slower the planner's choice is than the
tuner's best, so on new seeds it judges the model. It also times each job with symbolic sizes.
"""

import argparse
import gzip
import json
import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.processes import FORK
from benchmarks.random_jobs import draw
from normc.compiler.assembly import regions
from normc.compiler.builder import Builder, Built
from normc.compiler.problem import Problem
from normc.compiler.targets import TARGETS
from normc.ir.program import Program
from normc.passes.task import Task
from normc.schedules.choice import Chooser, Option
from normc.schedules.device import Device
from normc.schedules.kernel import planned_kernel
from normc.schedules.schedule import Schedule, choices
from normc.schedules.shape_env import ShapeEnv
from normc.tools import timing, tuner

Described = tuple[dict[str, Any], int, int, int]
BLUR = 0.2  # of the logarithms of the model's estimates, so that its mistakes get timed too


class Group(NamedTuple):
    """Plans that differ in one kernel. The first is the planner's, and `tuned` are the tuner's."""

    earlier: list[Described]  # the kernels before it
    kernels: list[Described]
    built: list[Built]
    tuned: int


class Plans(NamedTuple):
    seed: int
    default: Built
    symbolic: Built  # the default for a batch, rows and images of any size
    groups: list[Group]  # one for each of the default's kernels


def described(option: Option) -> Described:
    """Its directives, and the extents that tell its mapping from others."""
    template = option.estimate.template
    return dict(choices(option.exact)), template.outer, template.rows, template.length


def first_task(program: Program, problem: Problem) -> Task:
    return regions(program, problem.layouts, ShapeEnv({}), reorder=True)[1][0]


def rest(option: Option) -> Task:
    """What it leaves to later kernels."""
    posed = (option.task, option.estimate.template, option.geometry, option.exact, option.exact)
    return planned_kernel(*posed, ShapeEnv({})).work.rest


def plans(seed: int, device: Device, tuned: int, drawn: int) -> Plans:
    toolchain = replace(TARGETS["cuda"].toolchain, limits=lambda _: device)
    program, problem = draw(seed).posed(symbolic=True)
    symbolic = Builder(program, toolchain, False).build(problem, Schedule())
    (program, problem), rng = draw(seed).posed(), random.Random(seed)
    builder = Builder(program, toolchain, False)
    chooser, task = Chooser(ShapeEnv({}), device, False), first_task(program, problem)
    found, earlier, schedule = list[Group](), list[Described](), Schedule()
    while task.stores:
        # Of the options that one schedule stands for, it gives the first.
        usual = {option.schedule: option for option in chooser.ranked(task, {}, margin=2)[::-1]}
        listed = [usual[each] for each in chooser.alternatives(task, {}, 1 if earlier else tuned)]
        blurred = sorted(usual.values(), key=lambda o: o.time * math.exp(rng.gauss(0, BLUR)))
        others = [option for option in blurred if not any(option is each for each in listed)]
        options = listed + others[: drawn // 3 if earlier else drawn]
        built = [builder.build(problem, schedule.kernel(len(earlier), o.exact)) for o in options]
        found.append(Group(earlier, [*map(described, options)], built, len(listed)))
        schedule = schedule.kernel(len(earlier), options[0].exact)
        earlier, task = [*earlier, described(options[0])], rest(options[0])
    return Plans(seed, builder.build(problem, Schedule()), symbolic, found)


def timed(given: Plans) -> dict[str, Any]:
    """A line of the file. Each plan must give the default's result."""
    case, default, lines = draw(given.seed), given.default, []
    with timing.bench(*case.posed(symbolic=True), default.device) as bench:
        symbolic = bench.timer(given.symbolic)(15)
    with timing.bench(*case.posed(), default.device) as bench:
        expected = bench.results(default)
        for number, group in enumerate(given.groups):
            timers = []
            for built in group.built:
                if not all(map(tuner.agree, bench.results(built), expected)):
                    raise RuntimeError(f"{built.schedule} gives a wrong result for {case}")
                timers.append(bench.timer(built))
            times = [round(timer(5), 2) for timer in timers]
            if not number:  # as the tuner does, so that the best is not merely the luckiest
                best = sorted(range(group.tuned), key=times.__getitem__)[:3]
                planned, *rivals = timing.in_turn(
                    [bench.timer(default), *(timers[i] for i in best)]
                )
            kept = zip(group.kernels, times, group.built, strict=True)
            # The planner replaces a kernel that spills.
            rows = [[*k, us] for k, us, built in kept if not any(b.spills for b in built.binaries)]
            lines.append({"earlier": group.earlier, "timings": rows})
    return {
        "device": asdict(default.device),
        "case": case,
        "planned": round(planned, 2),
        "tuned": round(min(planned, *rivals), 2),
        "symbolic": round(symbolic, 2),
        "groups": lines,
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.kernel_timings", description=__doc__)
    parser.add_argument("file", type=Path, help="gzipped JSON, a job a line; it is added to")
    parser.add_argument("--seeds", type=int, nargs=2, required=True, metavar=("FIRST", "END"))
    parser.add_argument("--tuned", type=int, default=tuner.CANDIDATES, help="of the tuner's list")
    parser.add_argument("--drawn", type=int, default=0, help="other candidates for each job")
    options = parser.parse_args(argv)
    lines = []
    with FORK.Pool() as pool:  # before CUDA starts
        device = TARGETS["cuda"].toolchain.limits(0)
        build = partial(plans, device=device, tuned=options.tuned, drawn=options.drawn)
        for each in pool.imap_unordered(build, range(*options.seeds)):
            lines.append(timed(each))
            with gzip.open(options.file, "at") as file:
                print(json.dumps(lines[-1], separators=(",", ":")), file=file)
    print(summary(lines))


def summary(lines: Sequence[dict[str, Any]]) -> str:
    def slower(own: str, other: str) -> str:
        extra = [line[own] / line[other] - 1 for line in lines]
        over = f"{sum(each > 0.1 for each in extra)} of {len(lines)} over 10%"
        return f"{statistics.fmean(extra):.1%} on average; {over}; {max(extra):.0%} at worst"

    return (
        f"The planner's choice, slower than the tuner's best by {slower('planned', 'tuned')}\n"
        f"Symbolic sizes, slower than fixed ones by {slower('symbolic', 'planned')}"
    )


if __name__ == "__main__":
    main()
