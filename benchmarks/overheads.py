"""What normc costs besides its kernels: host time, first calls, import, scratch, compiling."""

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

import normc as nc
from benchmarks import contenders, timing
from benchmarks.inputs import make_sets, step
from benchmarks.measure import describe_machine
from benchmarks.processes import Lost, run_in_turn
from benchmarks.workloads import BY_NAME, MODES, WORKLOADS

SECTION_TIMEOUT = 120


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    target: float | None = None

    def __str__(self) -> str:
        text = f"{self.name:58}{self.value:9.2f} {self.unit:3}"
        if self.target is None:
            return text
        return (
            f"{text} target {self.target:7.2f} {'met' if self.value <= self.target else 'MISSED'}"
        )


def host_time() -> list[Figure]:
    """A warm call on an input so small that the GPU never holds the host up."""
    workload = BY_NAME["hidet-bert"]
    (inputs,) = make_sets(workload, 1)
    x, weight, bias = inputs.operands
    jitted, compiled = nc.jit(workload.job.normc), nc.compile(contenders.graph(workload.job))
    forward = _host_us({
        "F.layer_norm": functools.partial(torch.nn.functional.layer_norm, x, (768,), weight, bias),
        "jit": functools.partial(jitted, x, weight, bias),
        "compiled": functools.partial(compiled, x, weight, bias),
    })  # fmt: skip
    train = _host_us({
        "F.layer_norm": functools.partial(step, workload.job.eager, "train", inputs),
        "jit": functools.partial(step, jitted, "train", inputs),
    })  # fmt: skip
    eager = forward.pop("F.layer_norm")
    return [
        Figure("warm call, F.layer_norm", eager, "us"),
        *(Figure(f"warm call, {name}", us, "us", eager) for name, us in forward.items()),
        *(Figure(f"forward and backward, {name}", us, "us") for name, us in train.items()),
    ]


def first_calls() -> list[Figure]:
    """Each process's first graph also pays for the imports that normc puts off."""
    figures = []
    with tempfile.TemporaryDirectory() as cache:
        for state, target in (("empty cache", 1000), ("disk cache", 50)):
            for name, ms in _in_new_process(_first_call_ms, cache).items():
                figures.append(Figure(f"first call, {state}, {name}", ms, "ms", target))
    return figures


def import_time() -> list[Figure]:
    code = "from time import perf_counter as now; t = now(); import normc; print(now() - t)"
    seconds = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    return [Figure("import normc", 1e3 * statistics.median(seconds), "ms", 300)]


def scratch() -> list[Figure]:
    """Peak memory beyond the results. Training has no target: it holds partial gradients too."""
    figures = []
    for workload in (w for w in WORKLOADS if w.job.x.nbytes > 16e6):
        (inputs,), fn = make_sets(workload, 1), nc.jit(workload.job.normc)
        for mode in (mode for mode in MODES if workload.target(mode)):
            run = functools.partial(step, fn, mode)
            # Two gradients can be one tensor.
            results = sum({result.data_ptr(): result.nbytes for result in run(inputs)}.values())
            share = 100 * (timing.peak_bytes(run, inputs) - results) / workload.job.x.nbytes
            target = 5 if mode == "forward" else None
            figures.append(
                Figure(f"scratch over input, {workload.name} {mode}", share, "%", target)
            )
    return figures


def compile_time() -> list[Figure]:
    """Building for sm_90 with an empty cache, which needs no GPU."""
    with tempfile.TemporaryDirectory() as cache:
        seconds = _in_new_process(_compile_seconds, cache)
    return [Figure(f"compile {name}", value, "s") for name, value in seconds.items()]


SECTIONS = {
    "host": host_time,
    "first": first_calls,
    "import": import_time,
    "scratch": scratch,
    "compile": compile_time,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.overheads", description=__doc__)
    parser.add_argument("--only", default=",".join(SECTIONS), help="some of %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    options = parser.parse_args(argv)
    names = options.only.split(",")
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"--only: {', '.join(sorted(unknown))} is none of {', '.join(SECTIONS)}")

    calls = [describe_machine, *(functools.partial(_run_section, name) for name in names)]
    results = run_in_turn(calls, timing.gpu_works, SECTION_TIMEOUT)
    machine = next(results)
    print(machine, flush=True)
    figures, failed = [], False
    for result, name in zip(results, names, strict=True):
        if isinstance(result, Lost):
            print(f"{name} failed: {result.reason}", flush=True)
            failed = True
            continue
        print(*result, sep="\n", flush=True)
        figures += map(asdict, result)
        if options.json:
            options.json.write_text(json.dumps({**machine, "figures": figures}, indent=1) + "\n")
    return int(failed)


def _run_section(name: str) -> list[Figure] | Lost:
    try:
        return SECTIONS[name]()
    except Exception as error:
        traceback.print_exc()
        return Lost(repr(error))


def _host_us(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The median time of each call. They take turns, so that a noisy spell hits all alike."""
    rounds, repeats = 21, 200
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append((time.perf_counter() - start) / repeats * 1e6)
    return {name: statistics.median(us) for name, us in times.items()}


def _in_new_process(function: Callable[[], Any], cache: str) -> Any:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _use_cache, (cache,)) as pool:
        return pool.submit(function).result()


def _use_cache(folder: str) -> None:
    os.environ["NORMC_CACHE_DIR"] = folder
    # NVRTC would otherwise find its results in the driver's own cache.
    os.environ["CUDA_CACHE_DISABLE"] = "1"


def _first_call_ms() -> dict[str, float]:
    times = {}
    for name in ("hidet-bert", "add-rms", "unet-batch", "vae-nhwc"):
        workload = BY_NAME[name]
        (inputs,) = make_sets(workload, 1)
        # Leaves blocks in torch's allocator, so that allocating the outputs is not what is timed.
        make_sets(workload, 1)
        torch.cuda.synchronize()
        start = time.perf_counter()
        nc.jit(workload.job.normc)(*inputs.operands)
        torch.cuda.synchronize()
        times[name if times else f"{name} (first in process)"] = 1e3 * (time.perf_counter() - start)
    return times


def _compile_seconds() -> dict[str, float]:
    def build(ops: int, ops_per_norm: int) -> float:
        start = time.perf_counter()
        kernels = nc.compile(_chain(ops, ops_per_norm), target="sm_90").kernels
        # Registers are known only once NVRTC has run.
        assert all(kernel.registers for kernel in kernels)
        return time.perf_counter() - start

    build(3, 3)  # loads the compiler
    return {
        **{f"{ops} ops, one of them a norm": build(ops, ops) for ops in (50, 500)},
        **{f"{ops} ops, every tenth a norm": build(ops, 10) for ops in (50, 500)},
    }


def _chain(ops: int, ops_per_norm: int) -> nc.Graph:
    g = nc.Graph()
    y = x = g.input("x", (4096, 1024), "bfloat16")
    weight = g.input("weight", (1024,), "bfloat16")
    steps = (lambda y: y * weight, nc.silu, lambda y: y + x, nc.tanh)
    for i in range(ops):
        y = nc.layer_norm(y) if i % ops_per_norm == ops_per_norm // 2 else steps[i % len(steps)](y)
    g.output(y)
    return g


if __name__ == "__main__":
    sys.exit(main())
