"""The CPU table: normc beside PyTorch eager, torch.compile and a plain copy, taking turns."""

import argparse
import ctypes
import itertools
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch._inductor.config
import torch.nn.functional as F

import normc as nc

CONTENDERS = ("normc", "backend", "eager", "compile", "copy")
ROUNDS = 20
CALLS_PER_TURN = 4  # after one more, which brings the contender's own data back into the caches

Calls = dict[str, Callable[[], object]]


def group(ops: ModuleType, x: Any, weight: Any, bias: Any) -> Any:
    return ops.group_norm(x, 32, weight, bias)


def group_silu(ops: ModuleType, x: Any, weight: Any, bias: Any) -> Any:
    return ops.silu(ops.group_norm(x, 32, weight, bias))


def layer(ops: ModuleType, x: Any, weight: Any, bias: Any) -> Any:
    return ops.layer_norm(x, *[weight.shape] * (ops is not nc), weight, bias)


def add_rms(ops: ModuleType, x: Any, residual: Any, weight: Any) -> Any:
    h = x + residual
    return ops.rms_norm(h, *[weight.shape] * (ops is not nc), weight, eps=1e-6), h


def channel_rms_silu(ops: ModuleType, x: Any, weight: Any, bias: Any) -> Any:
    y = x * (x.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt()
    return ops.silu(y * weight.view(-1, 1, 1, 1) + bias.view(-1, 1, 1, 1))


def rms_rope(ops: ModuleType, x: Any, cos: Any, sin: Any) -> Any:
    y = ops.rms_norm(x, *[x.shape[-1:]] * (ops is not nc), eps=1e-6)
    first, second = y.chunk(2, -1)
    return y * cos + (nc.concatenate if ops is nc else torch.cat)([-second, first], -1) * sin


@dataclass(frozen=True)
class Row:
    function: Callable[..., Any]
    shape: tuple[int, ...]
    layout: str
    dtype: str
    mode: str

    def __str__(self) -> str:
        shape = "×".join(map(str, self.shape))
        return " ".join([self.function.__name__, shape, self.layout, self.dtype, self.mode])

    def operands(self) -> list[torch.Tensor]:
        """Group norms have float32 parameters, and the others have their input's dtype."""
        dtype, image = getattr(torch, self.dtype), len(self.shape) == 4
        order = torch.channels_last if self.layout == "last" else torch.contiguous_format
        count = 2 if self.function is add_rms else 1
        full = [torch.randn(self.shape).to(dtype, memory_format=order) for _ in range(count)]
        size = (self.shape[0], 1, self.shape[2]) if self.function is rms_rope else self.shape[1]
        small = [torch.randn(size) for _ in range(3 - count)]
        found = full + [p if image else p.to(dtype) for p in small]
        return [x.requires_grad_(self.mode == "train") for x in found]

    @property
    def copies(self) -> float:
        """The full-size reads and writes that cannot be avoided, in pairs."""
        forward, backward = (4, 4) if self.function is add_rms else (2, 3)
        return (forward + backward * (self.mode == "train")) / 2


def rows() -> Iterator[Row]:
    dtypes, modes = ("float32", "bfloat16"), ("forward", "train")
    images, layouts = ((10, 128, 20, 20), (10, 128, 50, 50)), ("contiguous", "last")
    for rest in itertools.product(images, layouts, dtypes, modes):
        yield Row(group, *rest)
    for rest in itertools.product(images[1:], layouts, dtypes, modes):
        yield Row(group_silu, *rest)
    for function, shape in ((layer, (4096, 768)), (add_rms, (512, 4096))):
        for dtype, mode in itertools.product(dtypes, modes):
            yield Row(function, shape, "contiguous", dtype, mode)
    for dtype, mode in itertools.product(dtypes, modes):
        yield Row(channel_rms_silu, (1, 128, 8, 64, 64), "contiguous", dtype, mode)
    for dtype in dtypes:
        yield Row(rms_rope, (2048, 16, 128), "contiguous", dtype, "forward")


def steps(row: Row, names: Sequence[str]) -> Calls:
    """A call of each contender. normc's results are first checked against float64."""
    operands = row.operands()
    gradients = [torch.randn_like(operands[0]) for _ in range(1 + (row.function is add_rms))]

    def step(function: Callable[..., Any], given: Sequence[Any]) -> Callable[[], Any]:
        if row.mode == "forward":
            return lambda: function(*given)
        return lambda: torch.autograd.grad(function(*given), given, gradients)

    def eager(a: Any, b: Any, c: Any) -> Any:
        return row.function(F, a, b, c)

    eager.__code__ = eager.__code__.replace()  # Dynamo keeps its guards with the code object
    functions: dict[str, Callable[..., Any]] = {
        "normc": nc.jit(lambda a, b, c: row.function(nc, a, b, c), target="cpu"),
        "backend": torch.compile(eager, dynamic=False, fullgraph=True, backend="normc"),
        "eager": eager,
        "compile": torch.compile(eager, dynamic=False, fullgraph=True),
    }
    found = {name: step(functions[name], operands) for name in names if name != "copy"}
    exact = step(eager, [x.double() for x in operands])()
    for name in {"normc", "backend"}.intersection(names):
        for got, wanted in zip(found[name](), exact, strict=True):
            if (got - wanted).norm() > (1e-5 if row.dtype == "float32" else 1e-2) * wanted.norm():
                sys.exit(f"{row}: the result of {name} is wrong")
    return found | {"copy": operands[0].detach().clone}


def measure(table: dict[Row, Calls], seconds: float) -> dict[Row, dict[str, float]]:
    """Microseconds: the first decile, since other work on the machine only ever adds time.

    Each row's seconds are spread over the whole run, so that no busy spell has one to itself.
    """
    times = {row: {name: list[float]() for name in calls} for row, calls in table.items()}
    for _, (row, calls) in itertools.product(range(ROUNDS), table.items()):
        deadline = time.perf_counter() + seconds / ROUNDS
        while time.perf_counter() < deadline:
            for name, call in calls.items():
                call()
                for _ in range(CALLS_PER_TURN):
                    start = time.perf_counter()
                    call()
                    times[row][name].append(1e6 * (time.perf_counter() - start))
    return {
        row: {name: statistics.quantiles(found, n=10)[0] for name, found in own.items()}
        for row, own in times.items()
    }


def keep_freed_memory() -> None:
    """Else glibc returns large blocks to the system, and page faults swamp every contender."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def use_avx2() -> None:
    """Inductor has read CXX already, and could not take a command with flags."""
    os.environ["CXX"] = f"{os.environ.get('CXX') or 'g++'} -mno-avx512f"
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return name[1] if name else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the rows' names")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, torch.get_num_threads()])
    parser.add_argument("--seconds", type=float, default=3.0, help="for each row")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--avx2", action="store_true", help="every contender does without AVX-512")
    options = parser.parse_args()
    names = [n for n in CONTENDERS if n not in ("backend", "compile") or not options.no_compile]
    if options.avx2:
        use_avx2()
    keep_freed_memory()
    for threads in dict.fromkeys(options.threads):
        torch.set_num_threads(threads)
        machine = f"{processor()} with {torch.backends.cpu.get_cpu_capability()}"
        print(f"\n{machine}, torch {torch.__version__}, {threads} thread(s), microseconds\n")
        print(f"| row | {' | '.join(names)} | eager ÷ normc | normc ÷ copy |")
        print("|---" + "|--:" * (len(names) + 2) + "|")
        ratios = []
        table = {row: steps(row, names) for row in rows() if re.search(options.only, str(row))}
        for row, times in measure(table, options.seconds).items():
            times["copy"] *= row.copies
            ours, figures = times["normc"], " | ".join(f"{times[name]:.0f}" for name in names)
            gain, floor = times["eager"] / ours, ours / times["copy"]
            print(f"| {row} | {figures} | {gain:.2f} | {floor:.2f} |", flush=True)
            if row.function is group:
                ratios.append((gain, floor, ours > min(times["eager"], times.get("compile", ours))))
        if ratios:
            gains, floors, behind = zip(*ratios, strict=True)
            print(
                f"\nGroup norm rows: {statistics.geometric_mean(gains):.2f} times as fast as eager "
                f"and {statistics.geometric_mean(floors):.2f} times the copy in geometric mean; "
                f"{sum(floor > 2 for floor in floors)} of {len(floors)} over twice the copy; "
                f"{sum(behind)} behind a peer."
            )


if __name__ == "__main__":
    main()
