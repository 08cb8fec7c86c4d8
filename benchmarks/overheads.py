"""What normc costs besides its kernels: host time, first calls, import, workspace, compiling.

Each measurement has a forked process of its own, so this one must never start CUDA or compile.
"""

import argparse
import compileall
import functools
import gc
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

import normc as nc
from benchmarks import contenders, timing
from benchmarks.inputs import make_sets, step
from benchmarks.measure import describe_machine
from benchmarks.processes import FORK, Lost, run_in_turn
from benchmarks.workloads import BY_NAME, MODES, WORKLOADS

TIMEOUT = 120
MOST_PROCESSES = 16  # each holds up to 3 GB on the GPU


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    target: float | None = None

    def __str__(self) -> str:
        text = f"{self.name:62}{self.value:9.2f} {self.unit:3}"
        if self.target is None:
            return text
        return (
            f"{text} target {self.target:7.2f} {'met' if self.value <= self.target else 'MISSED'}"
        )


Measurement = Callable[[], list[Figure]]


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


def first_calls(state: str, target: float, cache: str) -> list[Figure]:
    """In a new interpreter: a forked one would also pay to copy each page that it touches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_first_calls, state, target, cache).result()


def _first_calls(state: str, target: float, cache: str) -> list[Figure]:
    """A process's first graph also pays for the imports that normc puts off."""
    _use_cache(cache)
    figures: list[Figure] = []
    for name in ("hidet-bert", "add-rms", "unet-batch", "vae-nhwc"):
        workload = BY_NAME[name]
        (inputs,) = make_sets(workload, 1)
        # Leaves blocks in torch's allocator, so that allocating the outputs is not what is timed.
        make_sets(workload, 1)
        torch.cuda.synchronize()
        start = time.perf_counter()
        nc.jit(workload.job.normc)(*inputs.operands)
        torch.cuda.synchronize()
        ms, note = 1e3 * (time.perf_counter() - start), "" if figures else " (first in process)"
        figures.append(Figure(f"first call, {state}, {name}{note}", ms, "ms", target))
    return figures


def import_time() -> list[Figure]:
    code = "from time import perf_counter as now; t = now(); import normc; print(now() - t)"
    seconds = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
    return [Figure("import normc", 1e3 * statistics.median(seconds), "ms", 300)]


def workspace(name: str) -> list[Figure]:
    """Peak memory beyond the results. Training has no target: it holds partial gradients too."""
    workload, figures = BY_NAME[name], []
    (inputs,), fn = make_sets(workload, 1), nc.jit(workload.job.normc)
    for mode in (mode for mode in MODES if workload.target(mode)):
        run = functools.partial(step, fn, mode)
        # Two gradients can be one tensor.
        results = sum({result.data_ptr(): result.nbytes for result in run(inputs)}.values())
        gc.collect()  # tensors that it freed during the step would hide the step's own
        share = 100 * (timing.peak_bytes(run, inputs) - results) / workload.job.x.nbytes
        target = 5 if mode == "forward" else None
        figures.append(Figure(f"workspace over input, {name} {mode}", share, "%", target))
    return figures


def compile_time(ops: int, norms: int, cache: str) -> list[Figure]:
    """Building for sm_90, which needs no GPU, in CPU time, which more cores would share."""
    _use_cache(f"{cache}/{ops}-{norms}")
    nc.compile(_chain(3, 3), target="sm_90")  # loads the compiler
    start = time.process_time()
    kernels = nc.compile(_chain(ops, ops // norms), target="sm_90").kernels
    name = f"compile {ops} ops with {norms} norm(s) to {len(kernels)} kernel(s), CPU time"
    return [Figure(name, time.process_time() - start, "s")]


def _sections(cache: str) -> dict[str, list[Measurement]]:
    bind = functools.partial
    chains = ((500, 10), (500, 1), (50, 1))
    return {
        "first": [bind(first_calls, *s, cache) for s in (("empty cache", 1e3), ("disk cache", 50))],
        "host": [host_time],
        "import": [import_time],
        "compile": [bind(compile_time, ops, norms, cache) for ops, norms in chains],
        "workspace": [bind(workspace, w.name) for w in WORKLOADS if w.job.x.nbytes > 16e6],
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.overheads", description=__doc__)
    parser.add_argument("--only", default=",".join(_sections("")), help="some of %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    options = parser.parse_args(argv)
    names = options.only.split(",")
    if unknown := set(names) - set(_sections("")):
        parser.error(f"--only: {', '.join(sorted(unknown))} is none of {', '.join(_sections(''))}")

    compileall.compile_dir(Path(nc.__file__).parent, quiet=2)  # as pip does when it installs
    (machine,) = run_in_turn([describe_machine], lambda: False, TIMEOUT)
    print(machine, flush=True)
    figures, failed = [], False
    for result in _measure(names):
        if isinstance(result, Lost):
            print(f"failed: {result.reason}", flush=True)
            failed = True
            continue
        print(*result, sep="\n", flush=True)
        figures += map(asdict, result)
        if options.json:
            options.json.write_text(json.dumps({**machine, "figures": figures}, indent=1) + "\n")
    return int(failed)


def _measure(names: Sequence[str]) -> Iterator[list[Figure] | Lost]:
    """What reads the wall clock runs alone, and then the rest runs on all cores."""
    with tempfile.TemporaryDirectory() as cache:
        alone: list[Callable[[], list[Figure] | Lost]] = []
        together = alone.copy()
        for name, measurements in _sections(cache).items():
            if name in names:
                group = together if name in ("compile", "workspace") else alone
                group += (functools.partial(_attempt, each) for each in measurements)
        yield from run_in_turn(alone, lambda: False, TIMEOUT)
        with FORK.Pool(min(os.cpu_count() or 1, MOST_PROCESSES), maxtasksperchild=1) as pool:
            for pending in [pool.apply_async(call) for call in together]:
                pending.wait(TIMEOUT)
                yield pending.get() if pending.ready() else Lost(f"no result after {TIMEOUT} s")


def _attempt(measurement: Measurement) -> list[Figure] | Lost:
    try:
        return measurement()
    except Exception as error:
        traceback.print_exc()
        return Lost(f"{measurement}: {error!r}")


def _host_us(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The median time of each call. They take turns, so that a noisy spell hits all alike."""
    rounds, repeats = 15, 100
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append((time.perf_counter() - start) / repeats * 1e6)
    return {name: statistics.median(us) for name, us in times.items()}


def _use_cache(folder: str) -> None:
    os.environ["NORMC_CACHE_DIR"] = folder
    # NVRTC would otherwise find its results in the driver's own cache.
    os.environ["CUDA_CACHE_DISABLE"] = "1"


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
