"""Times normc on a GPU beside the copy floor, eager PyTorch, torch.compile, Liger and cuDNN."""

import argparse
import fnmatch
import importlib.util
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks import report
from benchmarks.contenders import OURS, PEERS
from benchmarks.measure import Row, describe_machine, measure, warm
from benchmarks.processes import Lost, run_in_turn, run_together
from benchmarks.timing import gpu_works, warm_up
from benchmarks.workloads import BY_NAME, MODES, NEIGHBOURS, SWEEP, WORKLOADS

# Slowest to compile first. normc is last, since a worker whose kernel faults fails all its later
# tasks. Tuning is left out, since it needs the GPU to itself.
WARMED = ("compile", "liger", "floor", "backend", "normc", "symbolic")
TUNING_SECONDS = 120


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if anything failed or gave a wrong result. A missed target is only reported."""
    options = _parse(argv)
    tasks = [
        (name, mode)
        for name in options.only
        or [w.name for w in (SWEEP if options.sweep else WORKLOADS + NEIGHBOURS)]
        for mode in options.modes
        if BY_NAME[name].target(mode)
    ]
    if not tasks:
        sys.exit("None of these workloads is timed in these modes.")
    selected = _contenders(options)
    # The workers compile side by side already, and each would start a pool of its own.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

    start = time.monotonic()
    if options.workers > 0:
        wanted = [c for c in WARMED if c == "floor" or c in selected]
        calls = [partial(warm, *task, contender) for contender in wanted for task in tasks]
        warmed = run_together(calls, options.workers, options.timeout)
        print(f"Compiled {warmed} of {len(calls)} in {time.monotonic() - start:.0f} s", flush=True)

    calls = [describe_machine, warm_up, *(partial(measure, *task, selected) for task in tasks)]
    results = run_in_turn(calls, gpu_works, options.timeout + TUNING_SECONDS * options.tuned)
    machine = next(results)
    if isinstance(machine, Lost) or not machine["card"]:
        results.close()
        sys.exit("This benchmark needs an NVIDIA GPU and a CUDA build of torch.")
    next(results)
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    print(f"{machine['card']}; {versions}\n{report.header(selected)}", flush=True)

    rows = []
    for result, task in zip(results, tasks, strict=True):
        row = Row(*task, failures={"lost": result.reason}) if isinstance(result, Lost) else result
        rows.append(row)
        print(report.line(row, selected), flush=True)
        if options.json:
            report.write_json(options.json, machine, rows)
    print(f"{report.summary(rows)}\nTook {time.monotonic() - start:.0f} s")
    return int(any(row.failures or report.verdict(row) == "WRONG" for row in rows))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", type=_names(list(BY_NAME)), help="workloads or sweep rows: NAME,NAME; globs too")
    add("--sweep", action="store_true", help="time the sweep instead of the workloads")
    add("--peers", type=_names([*PEERS, "none"]), default=PEERS, help=f"{','.join(PEERS)} or none")
    add("--modes", type=_names(MODES), default=MODES, help="forward,train")
    add("--no-backend", dest="backend", action="store_false", help="leave out backend='normc'")
    add("--tuned", action="store_true", help="also time normc with tune=True")
    add("--symbolic", action="store_true", help="also time normc with symbolic sizes")
    add("--json", type=Path, metavar="FILE", help="write all figures here, after each row")
    workers = min(12, os.cpu_count() or 1)
    add("--workers", type=int, default=workers, help="processes that compile ahead; 0 for none")
    add("--timeout", type=float, default=60, help="seconds after which a row counts as hung")
    return parser.parse_args(argv)


def _names(known: Sequence[str]) -> Callable[[str], list[str]]:
    """A parser for comma-separated globs, each of which must match something."""

    def parse(text: str) -> list[str]:
        names = []
        for pattern in text.split(","):
            if not (matches := fnmatch.filter(known, pattern)):
                raise argparse.ArgumentTypeError(f"{pattern!r} is none of {', '.join(known)}")
            names += matches
        return list(dict.fromkeys(names))

    return parse


def _contenders(options: argparse.Namespace) -> list[str]:
    peers = [peer for peer in PEERS if peer in options.peers]
    for peer, package in (("liger", "liger_kernel"), ("cudnn", "cudnn")):
        if peer in peers and importlib.util.find_spec(package) is None:
            print(f"The peer {peer} is left out: {package} is not installed.", flush=True)
            peers.remove(peer)
    return ["normc", *(extra for extra in OURS[1:] if getattr(options, extra)), *peers]


if __name__ == "__main__":
    sys.exit(main())
