"""One row of the benchmark: a workload in one mode, measured for the floor and each contender."""

import contextlib
import functools
import importlib.metadata
import platform
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks import contenders, timing
from benchmarks.accuracy import Accuracy, check, check_beside
from benchmarks.floors import floor, floor_inputs, floor_steps
from benchmarks.inputs import InputSet, make_sets, step
from benchmarks.workloads import BY_NAME

PACKAGES = (
    "normc",
    "triton",
    "liger_kernel",
    "nvidia-cudnn-frontend",
    "cuda-bindings",
    "nvidia-cuda-nvrtc",
)


@dataclass(frozen=True)
class Kernel:
    name: str
    schedule: str
    registers: int | None
    spills: int | None


@dataclass
class Row:
    """The figures of one workload and mode, by contender. What failed is left out."""

    name: str
    mode: str
    us: dict[str, float] = field(default_factory=dict)  # the floor's too
    peak_bytes: dict[str, int] = field(default_factory=dict)
    accuracy: dict[str, Accuracy] = field(default_factory=dict)
    kernels: dict[str, list[Kernel]] = field(default_factory=dict)  # in mode "forward"
    launches: int | None = None  # normc's, in mode "train"
    failures: dict[str, str] = field(default_factory=dict)


def measure(name: str, mode: str, selected: Sequence[str]) -> Row:
    """Never raises: a failure is printed and recorded, and the row goes on while the GPU works."""
    row = Row(name, mode)
    with _recording_failure(row, "inputs"):
        torch.manual_seed(0)
        sets = make_sets(BY_NAME[name])
        with _recording_failure(row, "floor"):
            row.us["floor"] = floor(BY_NAME[name], mode, sets)
        for contender in selected:
            if row.failures and not timing.gpu_works():
                break
            with _recording_failure(row, contender):
                _measure_contender(row, contender, sets)
    return row


def warm(name: str, mode: str, contender: str) -> None:
    """Runs a contender or the floor once, so that what it compiles lands in its disk cache."""
    workload = BY_NAME[name]
    (inputs,) = make_sets(workload, 1)
    if contender == "floor":
        for run in floor_steps(workload, mode):
            run(floor_inputs(workload, inputs))
    elif (fn := contenders.build(contender, workload.job)) is not None:
        step(fn, mode, inputs)
    torch.cuda.synchronize()


def describe_machine() -> dict[str, Any]:
    """The card, which is None without a GPU, and the versions of what is being timed."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return {"card": card, "versions": versions}


def _measure_contender(row: Row, contender: str, sets: Sequence[InputSet]) -> None:
    workload = BY_NAME[row.name]
    fn = contenders.build(contender, workload.job)
    if fn is None:
        return
    run = functools.partial(step, fn, row.mode)
    if contender == "backend":
        # It draws a seed of its own, so no reference has its mask.
        if all(operand.role != "seed" for operand in workload.job.operands):
            eager = contenders.build("eager", workload.job)
            row.accuracy[contender] = check_beside(workload, fn, eager, row.mode)
    elif contender in contenders.OURS:
        row.accuracy[contender] = check(workload, fn, row.mode)
    row.us[contender] = timing.device_time(run, sets)
    if row.mode == "train":
        row.peak_bytes[contender] = timing.peak_bytes(run, sets[0])
        if contender == "normc":
            row.launches = timing.count_launches(run, sets[0])
    elif contender in ("normc", "tuned"):
        kernels = fn.compiled(*sets[0].operands).kernels
        row.kernels[contender] = [
            Kernel(k.name, str(k.schedule), k.registers, k.spills) for k in kernels
        ]


@contextlib.contextmanager
def _recording_failure(row: Row, part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"{row.name} {row.mode}: {part} failed", file=sys.stderr)
        traceback.print_exc()
        row.failures[part] = f"{type(error).__name__}: {error}"
