"""Times whole models on a GPU: eager, plain torch.compile and the normc backend, in each layout.

Compiling takes minutes and timing seconds, so cases compile side by side in workers. This process
grants them the GPU: for their first steps as memory allows, and then, for timing, to one at a
time while the others stand still. A model's workers take turns at their rounds, so that a slow
spell of the host hits all alike. Each also says how long its first compile took, which means
something only if Inductor's and normc's caches were empty.
"""

import argparse
import contextlib
import fnmatch
import json
import multiprocessing
import os
import signal
import statistics
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

import normc.torch
from benchmarks import model_steps
from benchmarks.model_steps import LAYOUTS, MODELS

CONTENDERS = ("eager", "compile", "normc")
# One worker's contenders. Eager shares one, since each holds a CUDA context and a model.
TEAMS = (("compile",), ("eager", "normc"))
LEAST_COMPILE_THREADS = 4
FIRST_STEP_GIGABYTES = 40  # the other half of an 80 GB card holds contexts and weights
TURN_SECONDS = 2.5  # about what timing one worker takes, and as much again to profile it
LONGEST_TURN_SECONDS = 30
ROUND_SECONDS = 0.08
TOP_KERNELS = 16


@dataclass
class Row:
    model: str
    layout: str
    contender: str
    ms: float | None = None
    host_ms: float | None = None  # to launch a step; where it nears `ms`, the GPU is kept waiting
    peak_gb: float | None = None
    loss: float | None = None  # contenders have the same weights and inputs, so these should agree
    ready_s: float | None = None  # to compile and take the first step, beside other workers
    norms: str = ""
    kernels: list[tuple[float, int, str]] = field(default_factory=list)  # ms, launches, name
    failure: str = ""

    def __str__(self) -> str:
        case = f"{self.model:12} {self.layout:14} {self.contender:8}"
        if self.ms is None:
            return f"{case} FAILED: {self.failure.strip().splitlines()[-1][:200]}"
        return (
            f"{case} {self.ms:8.2f} ms  host {self.host_ms:7.2f} ms  {self.peak_gb:5.2f} GB"
            f"  loss {self.loss:<9.4g} {self.norms}"
        )


@dataclass
class Worker:
    """It sends rows, and "compiled", "warm" or "resting" when it waits for leave to go on."""

    process: Any
    pipe: Connection
    rows: list[Row]  # those that it still owes
    state: str = "compiling"


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a case failed. A missed target is only reported."""
    options = _parse(argv)
    end = time.monotonic() + options.deadline
    teams = [
        [Row(model, layout, contender) for contender in team]
        for model, spec in MODELS.items()
        for layout in spec.layouts
        for team in TEAMS
        if any(fnmatch.fnmatch(f"{model}/{layout}/{team[-1]}", f"{p}*") for p in options.only)
    ]
    if not teams:
        sys.exit(f"--only: nothing matches. The models are {', '.join(MODELS)}.")
    # Each would take every core.
    threads = max((os.cpu_count() or 1) // len(teams), LEAST_COMPILE_THREADS)
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS=str(threads), OMP_NUM_THREADS="1")
    workers = [_start(team, options) for team in teams]
    rows, machine = [], {"torch": torch.__version__}

    def save() -> None:
        if options.json:
            options.json.write_text(json.dumps({**machine, "rows": [*map(asdict, rows)]}, indent=1))

    for row in _schedule(workers, end, TURN_SECONDS * (1 + options.profile), machine):
        rows.append(row)
        print(row, flush=True)
        save()
    save()
    for row in rows if options.profile else ():
        top = row.kernels[:TOP_KERNELS]  # the JSON has them all
        print(f"\n{row}", *(f"{t:9.3f} ms {n:4}  {name[:110]}" for t, n, name in top), sep="\n")
    print(f"\n{machine}\n{summary(rows)}")
    return int(any(row.failure for row in rows))


def summary(rows: Sequence[Row]) -> str:
    """A Markdown table with each contender in its best layout."""
    lines = ["| Model | Eager | torch.compile | normc | Speed-up | Target |", "|---" * 6 + "|"]
    for model in dict.fromkeys(row.model for row in rows):
        best = {}
        for row in sorted((r for r in rows if r.model == model and r.ms), key=lambda r: -r.ms):
            best[row.contender] = row
        timed = [best.get(contender) for contender in CONTENDERS]
        cells = [f"{r.ms:.1f} ms, {r.peak_gb:.1f} GB ({r.layout})" if r else "-" for r in timed]
        verdict, target = "- | -", MODELS[model].target
        if timed[1] and timed[2]:
            ratio = timed[1].ms / timed[2].ms
            verdict = f"{ratio:.2f} | {target} {'met' if ratio >= target else 'MISSED'}"
        lines.append(f"| {model} | {' | '.join(cells)} | {verdict} |")
    return "\n".join(lines)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    cases = f"MODEL[/LAYOUT[/compile|normc]] of {[*MODELS]} and {LAYOUTS}, with * for any"
    add("--only", nargs="+", default=["*"], help=cases)
    add("--deadline", type=float, default=1800, help="seconds; what is not timed by then is lost")
    add("--json", type=Path, help="write the rows here, each as soon as it is ready")
    add("--profile", action="store_true", help="also list each case's slowest kernels")
    add("--rounds", type=int, default=5, help="the median counts; a busy host needs more")
    add("--smoke", action="store_true", help="tiny models on the CPU, to see that this runs")
    return parser.parse_args(argv)


def _start(rows: list[Row], options: argparse.Namespace) -> Worker:
    context = multiprocessing.get_context("spawn")  # importing a model library can start CUDA
    ours, theirs = context.Pipe()
    process = context.Process(target=_work, args=(rows, options, theirs), daemon=True)
    process.start()
    theirs.close()
    return Worker(process, ours, rows)


def _schedule(
    workers: list[Worker], end: float, turn: float, machine: dict[str, str]
) -> Iterator[Row]:
    """Every row. Timing waits for all to be warm, for as long as the deadline allows."""
    try:
        while workers and time.monotonic() < end:
            for worker in workers:
                held = (w for w in workers if w is worker or w.state == "warming")
                needed = sum(MODELS[w.rows[0].model].gigabytes for w in held)
                if worker.state == "compiled" and needed <= FIRST_STEP_GIGABYTES:
                    worker.state = "warming"
                    _let_go(worker)
            warm = [worker for worker in workers if worker.state == "warm"]
            late = time.monotonic() + turn * len(workers) > end
            if warm and (late or len(warm) == len(workers)):
                rivals = [w for w in warm if w.rows[0].model == warm[0].rows[0].model]
                workers = [worker for worker in workers if worker not in rivals]
                yield from _turns(rivals, workers, end, machine)
            ready = wait([worker.pipe for worker in workers], 0.02)
            for worker in [worker for worker in workers if worker.pipe in ready]:
                worker.state = _receive(worker, 0)
                if worker.state is None:
                    workers.remove(worker)
                    yield from _dismiss(worker, "the process died")
        while workers:
            worker = workers.pop()
            yield from _dismiss(worker, f"still {worker.state} at the deadline")
    finally:
        for worker in workers:
            worker.process.kill()


def _turns(
    rivals: list[Worker], others: list[Worker], end: float, machine: dict[str, str]
) -> Iterator[Row]:
    # Those still compiling would take the host from them, and those warming the GPU.
    busy = [other.process.pid for other in others if other.state in ("compiling", "warming")]
    for pid in busy:
        os.kill(pid, signal.SIGSTOP)
    queue = deque((worker, {row.contender: row for row in worker.rows}) for worker in rivals)
    while queue:
        worker, rows = queue.popleft()
        _let_go(worker)
        limit = min(end, time.monotonic() + LONGEST_TURN_SECONDS)
        while (message := _receive(worker, limit - time.monotonic())) not in (None, "resting"):
            machine["card"], news = message
            vars(row := rows[news.contender]).update(vars(news))  # a profile follows the timing
            if row in worker.rows:
                worker.rows.remove(row)
                yield row
        if message:
            queue.append((worker, rows))
        else:
            yield from _dismiss(worker, "it died or ran out of time while being timed")
    for pid in busy:
        os.kill(pid, signal.SIGCONT)


def _let_go(worker: Worker) -> None:
    with contextlib.suppress(OSError):  # the next read finds that it has died
        worker.pipe.send(None)


def _receive(worker: Worker, timeout: float) -> Any:
    try:
        return worker.pipe.recv() if worker.pipe.poll(max(timeout, 0)) else None
    except (EOFError, OSError):
        return None


def _dismiss(worker: Worker, reason: str) -> Iterator[Row]:
    worker.process.kill()
    worker.process.join(5)
    for row in worker.rows:
        row.failure = reason
        yield row


def _work(rows: list[Row], options: argparse.Namespace, pipe: Connection) -> None:
    start, row = time.monotonic(), rows[-1]
    gpu: Any = None if options.smoke else torch.cuda
    model, inputs = model_steps.build(row.model, row.layout, "cuda" if gpu else "cpu", not gpu)

    def say(news: str) -> None:
        seconds = time.monotonic() - start
        print(f"{seconds:5.0f} s  {row.model}/{row.layout}/{row.contender}: {news}", flush=True)

    def pause(state: str) -> float:
        began = time.monotonic()
        pipe.send(state)
        pipe.recv()
        return time.monotonic() - began

    waits: list[float] = []

    def backend(module: torch.fx.GraphModule, *args: Any) -> Any:
        say(f"traced a graph of {len(module.graph.nodes)} nodes")
        compiled = torch._dynamo.lookup_backend(name)(module, *args)
        say("compiled it")
        if not waits:  # a model may compile several graphs
            waits.append(pause("compiled"))
        return compiled

    name = "normc" if row.contender == "normc" else "inductor"
    models = {"eager": model, row.contender: torch.compile(model, backend=backend)}
    runs = {key: partial(model_steps.step, row.model, m, inputs) for key, m in models.items()}
    # Otherwise it would hold its activations while it compiles the backward.
    eagerly = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
    with _recording_failure(row), eagerly:
        say("built the model")
        began = time.monotonic()
        runs[row.contender]().item()
        row.ready_s = time.monotonic() - began - sum(waits)
        say(f"the first step took {row.ready_s:.1f} s with its compiles")
        if name == "normc":
            say(f"Inductor's workers left it {normc.cache_info().compiles} kernels to compile")
        runs[row.contender]().item()
    row.norms = str(normc.torch.report()).splitlines()[0] if name == "normc" else ""
    if gpu:
        model.zero_grad()
        gpu.empty_cache()
    card = gpu.get_device_name() if gpu else "CPU"
    pause("warm")
    # The profiler comes last, since launches stay slower once it has run.
    timed = partial(_time, rounds=options.rounds, rest=partial(pause, "resting"))
    for measure in (timed, _profile) if options.profile else (timed,):
        for row in reversed(rows):  # the compiled ones first, so that their rounds alternate
            if not row.failure:
                with _recording_failure(row):
                    measure(row, runs[row.contender], gpu)
            pipe.send((card, row))
    pipe.send(None)


@contextlib.contextmanager
def _recording_failure(row: Row) -> Iterator[None]:
    try:
        yield
    except Exception:
        row.failure = traceback.format_exc()
        print(f"{row.model}/{row.layout}/{row.contender}: {row.failure[-2000:]}", flush=True)


def _time(
    row: Row, run: Callable[[], torch.Tensor], gpu: Any, rounds: int, rest: Callable[[], object]
) -> None:
    def steps(count: int) -> tuple[float, float]:
        rest()
        start = time.perf_counter()
        for _ in range(count):
            loss = run()
        launched = time.perf_counter()
        row.loss = loss.item()
        return (time.perf_counter() - start) / count, (launched - start) / count

    steps(1)
    if gpu:
        gpu.reset_peak_memory_stats()
    seconds, host = steps(1)
    count = int(ROUND_SECONDS / seconds) + 1
    row.ms = 1e3 * statistics.median(steps(count)[0] for _ in range(rounds))
    row.host_ms, row.peak_gb = 1e3 * host, gpu.max_memory_allocated() / 1e9 if gpu else 0.0


def _profile(row: Row, run: Callable[[], torch.Tensor], gpu: Any) -> None:
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CUDA if gpu else kinds.CPU]) as profile:
        run().item()
    events = [
        ((e.self_device_time_total if gpu else e.self_cpu_time_total) / 1e3, e.count, e.key)
        for e in profile.key_averages()
    ]
    events = sorted((event for event in events if event[0]), reverse=True)
    total = (sum(event[0] for event in events), sum(event[1] for event in events), "all")
    row.kernels = [total, *events]


if __name__ == "__main__":
    sys.exit(main())
