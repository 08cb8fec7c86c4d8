"""`tune=True`: time the planner's best guesses on the GPU, and remember the winner."""

from __future__ import annotations

import json
import math
import os
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy

from normc.compiler.builder import Builder, Built
from normc.compiler.problem import Problem
from normc.errors import BackendError, BadValue, NormcError
from normc.runtime import cache, driver, nvrtc_library
from normc.schedules.schedule import Schedule, Schedules, code, listed, overlaid
from normc.tools import timing

CANDIDATES = 24  # for all regions together
COMPILE_SECONDS, TIMING_SECONDS = 15.0, 22.0  # both count from the start
CLEARLY_FASTER = 0.97  # of the default's time; timings differ by less than this from run to run

# Two right plans differ by the order of their sums, and then by a rounding.
_TOLERANCE = {8: 2e-3, 4: 2e-3, 2: 1e-2, 1: 1e-1}  # relative, by the bytes of an element

_Plan = tuple[Schedule, ...]  # one for each region


class _Trial(NamedTuple):
    time: float
    plan: Schedules
    timer: timing.Timer


def best_schedule(
    builder: Builder, problem: Problem, schedule: Schedules, among: Sequence[Schedules] = ()
) -> Schedules:
    """The fastest that keeps to the directives of `schedule`, which is itself the default.

    With `among`, it is the fastest of those, each laid over `schedule`.
    """
    try:
        ordinal = driver.current_device() if problem.ordinal is None else problem.ordinal
        builder.toolchain.limits(ordinal)
    except BackendError as error:
        raise type(error)(f"tune: schedules are timed on the target's own chip: {error}") from None
    problem = problem._replace(ordinal=ordinal)  # the compiling threads have no current GPU
    tries = list(dict.fromkeys(overlaid(schedule, each) for each in among))
    if len(tries) == 1:
        return tries[0]
    default = builder.build(problem, schedule)
    if not default.variant.launches(default.binaries, problem.values):
        return schedule
    # The variant stands for the graph, its layouts, the size class and this release's kernels.
    asked = (default.device, default.variant, schedule, builder.batch_invariant, *tries)
    key = ["tuned", driver.gpu(ordinal).name, nvrtc_library.release(), *map(repr, asked)]
    if (record := cache.recall(key)) is None:
        winner: object = (
            tries.index(_fastest(builder, problem, tries, default))
            if tries
            else [each.to_json() for each in _search(builder, problem, schedule, default)]
        )
        # If another process has finished first, its choice stands, so that both get the same bits.
        record = cache.recall(key) or json.dumps(winner).encode()
        cache.remember(key, record)
    if tries:
        return tries[int(record)]
    return tuple(map(Schedule.from_json, json.loads(record))) or schedule


def _fastest(
    builder: Builder, problem: Problem, tries: Sequence[Schedules], default: Built
) -> Schedules:
    """The user has listed these, so all are timed, however long that takes."""
    _report(f"tuning {builder.program.name}: {len(tries)} schedules")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        futures = {each: pool.submit(builder.build, problem, each) for each in tries}
    with timing.bench(builder.program, problem, default.device) as bench:
        finalists = _trials(bench, futures, bench.results(default), math.inf)[:3]
        if not finalists:
            raise BadValue(f"tune: none of the {len(tries)} schedules works here; see the warnings")
        times = timing.in_turn([trial.timer for trial in finalists])
    winner = finalists[times.index(min(times))].plan
    _report(f"{min(times):.1f} us: {code(winner)}")
    return winner


def _search(builder: Builder, problem: Problem, schedule: Schedules, default: Built) -> _Plan:
    """The winner, or () for the default. Regions are varied one at a time."""
    from normc.compiler.cuda import alternatives

    start, program = time.monotonic(), builder.program
    count = max(CANDIDATES // len({step.region for step in default.variant.steps}), 3)
    posed = (program, problem.layouts, problem.values, default.device)
    choices = alternatives(*posed, schedule, builder.batch_invariant, count)
    base = schedule if isinstance(schedule, tuple) else (schedule,) * len(choices)
    plans: dict[Schedules, int] = {
        (*base[:region], own[rank], *base[region + 1 :]): region
        for rank in range(count)
        for region, own in enumerate(choices)
        if rank < len(own)
    }
    _report(f"tuning {program.name}: {len(plans)} schedules")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        futures = {plan: pool.submit(builder.build, problem, plan) for plan in plans}
        try:
            wait(futures.values(), max(start + COMPILE_SECONDS - time.monotonic(), 0))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    winner = list(base)
    with timing.bench(program, problem, default.device) as bench:
        usual = bench.timer(default)
        trials = _trials(bench, futures, bench.results(default), start + TIMING_SECONDS)
        for region in range(len(base)):
            if finalists := [trial for trial in trials if plans[trial.plan] == region][:3]:
                before, *times = timing.in_turn([usual, *(trial.timer for trial in finalists)])
                if (after := min(times)) < before * CLEARLY_FASTER:
                    winner[region] = listed(finalists[times.index(after)].plan)[region]
                    _report(f"{before:.1f} -> {after:.1f} us, region {region}: {winner[region]}")
    changed = tuple(winner) != base
    kept = "" if changed else "; the default stays"
    _report(f"timed {len(trials)} schedules in {time.monotonic() - start:.1f} s{kept}")
    return tuple(winner) if changed else ()


def _trials(
    bench: timing.Bench,
    futures: Mapping[Schedules, Future[Built]],
    expected: Sequence[Any],
    deadline: float,
) -> list[_Trial]:
    """The plans that give the expected result, the fastest first."""
    trials = []
    for plan, future in futures.items():
        if future.cancelled() or time.monotonic() > deadline:
            continue
        try:
            if all(map(agree, bench.results(future.result()), expected)):
                timer = bench.timer(future.result())
                trials.append(_Trial(timer(5), plan, timer))
                continue
            problem = "its result is not the default's; please report this with the graph"
        except NormcError as error:
            problem = str(error)
        warnings.warn(f"the tuner left out {code(plan)}: {problem}", RuntimeWarning, stacklevel=2)
    return sorted(trials, key=lambda trial: trial.time)


def agree(actual: Any, expected: Any) -> bool:
    tolerance = _TOLERANCE[expected.itemsize]
    actual, expected = actual.astype(numpy.float64), expected.astype(numpy.float64)
    finite = numpy.isfinite(expected)
    if not numpy.array_equal(finite, numpy.isfinite(actual)):
        return False
    actual, expected = actual[finite], expected[finite]
    # The operands are near 1, so that is the scale of a result in which they cancel.
    return bool(numpy.sum((actual - expected) ** 2) <= tolerance**2 * numpy.sum(expected**2 + 1))


def _report(progress: str) -> None:
    print(f"normc: {progress}", file=sys.stderr, flush=True)
