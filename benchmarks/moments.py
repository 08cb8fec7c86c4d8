"""Times statistics over a mask, over ranks and over tiles, each beside plain PyTorch.

    python -m benchmarks.moments [--compile] [WORD ...]

The ranks' rows are one rank's work, with NCCL's collective in a group of one: no network is timed.
"""

import argparse
import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, distributed
from torch.distributed.nn.functional import all_reduce

import normc as nc
from benchmarks import processes, timing
from benchmarks.inputs import FEWEST_SETS, ROTATED_BYTES, InputSet, step
from tests.support import channels_last

EPS, GROUPS, TILE = 1e-5, 32, 512
TIMEOUT = 300


class Row(NamedTuple):
    over: str  # "mask", "ranks" or "tiles"
    norm: str
    shape: tuple[int, ...]
    last: bool = False  # channels-last

    def __str__(self) -> str:
        sizes = "×".join(map(str, self.shape))
        return f"{self.over}: {self.norm} norm, {sizes}{', channels-last' * self.last}"

    @property
    def channel_axis(self) -> int:
        return len(self.shape) - 1 if self.norm in ("layer", "rms") else 1

    @property
    def modes(self) -> tuple[str, ...]:
        return ("forward",) if self.over == "tiles" else ("forward", "train")


ROWS = (
    Row("mask", "batch", (64, 512, 1024)),
    Row("mask", "batch", (64, 512, 1024), last=True),
    Row("mask", "instance", (32, 512, 2048)),
    Row("mask", "group", (16, 512, 4096)),
    Row("mask", "group", (8, 320, 128, 128), last=True),
    Row("mask", "layer", (32, 1024, 1024)),
    Row("mask", "rms", (8, 1024, 4096)),
    Row("ranks", "group", (1, 256, 8, 128, 256)),
    Row("ranks", "batch", (32, 256, 56, 56), last=True),
    Row("ranks", "rms", (1, 32768, 1280)),
    Row("tiles", "group", (1, 128, 2048, 2048)),
)


def ours(row: Row, x: Any, weight: Any, bias: Any, **keywords: Any) -> Any:
    if row.norm == "group":
        return nc.group_norm(x, GROUPS, weight, bias, eps=EPS, **keywords)
    parameters = (weight,) if row.norm == "rms" else (weight, bias)
    return getattr(nc, f"{row.norm}_norm")(x, *parameters, eps=EPS, **keywords)


def _rows(row: Row, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """A view of `x`, and the axes of it that are normalized."""
    if row.norm == "group":
        return x.unflatten(1, (math.gcd(GROUPS, x.shape[1]), -1)), tuple(range(2, x.ndim + 1))
    rest = tuple(range(2, x.ndim))
    return x, {"batch": (0, *rest), "instance": rest}.get(row.norm, (-1,))


def _affine(row: Row, xhat: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    shape = (-1, *[1] * (x.ndim - 1 - row.channel_axis))
    y = xhat.reshape(x.shape) * weight.view(shape)
    return y if row.norm == "rms" else y + bias.view(shape)


def torch_masked(row: Row, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    if row.norm in ("layer", "rms"):  # whole rows are masked, so torch's own norm serves
        parameters = (weight,) if row.norm == "rms" else (weight, bias)
        y = getattr(F, f"{row.norm}_norm")(x.where(mask, 0), weight.shape, *parameters, eps=EPS)
        return y.where(mask, 0)
    (wide, axes), (true, _) = _rows(row, x.float()), _rows(row, mask)
    count = true.expand_as(wide).sum(axes, keepdim=True).clamp(min=1)
    centered = (wide - wide.where(true, 0).sum(axes, keepdim=True) / count).where(true, 0)
    xhat = centered * (centered.square().sum(axes, keepdim=True) / count + EPS).rsqrt()
    return _affine(row, xhat, x, weight, bias).where(mask, 0).to(x.dtype)


def torch_ranks(row: Row, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    """One all-reduce of sums and sums of squares, which is the cheapest way, if not exact."""
    (wide, axes), ranks = _rows(row, x.float()), distributed.get_world_size()
    sums = [wide.square()] if row.norm == "rms" else [wide.square(), wide]
    squares, *mean = all_reduce(torch.stack([v.mean(axes, keepdim=True) for v in sums])) / ranks
    centered, var = (wide - mean[0], squares - mean[0].square()) if mean else (wide, squares)
    return _affine(row, centered * (var + EPS).rsqrt(), x, weight, bias).to(x.dtype)


def _tiles(x: Tensor) -> Iterator[Tensor]:
    return (tile for band in x.split(TILE, 2) for tile in band.split(TILE, 3))


def torch_tiles(row: Row, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    """The tiles are of one size, which makes their merge short."""
    y = torch.empty_like(x)
    parts = [torch.var_mean(*_rows(row, t.float()), correction=0, keepdim=True) for t in _tiles(x)]
    variances, means = map(torch.stack, zip(*parts, strict=True))
    mean, rstd = means.mean(0), (variances.mean(0) + means.var(0, correction=0) + EPS).rsqrt()
    for tile, out in zip(_tiles(x), _tiles(y), strict=True):
        out.copy_(_affine(row, (_rows(row, tile)[0] - mean) * rstd, tile, weight, bias))
    return y


def normc_tiles(row: Row) -> Callable[..., Tensor]:
    measure = nc.jit(lambda x: nc.group_moments(x, GROUPS))
    merge = nc.jit(lambda parts: nc.merge_moments(*parts))
    apply = nc.jit(lambda x, weight, bias, moments: ours(row, x, weight, bias, moments=moments))

    def run(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
        y, moments = torch.empty_like(x), merge([*map(measure, _tiles(x))])
        for tile, out in zip(_tiles(x), _tiles(y), strict=True):
            apply(tile, weight, bias, moments, out=out)
        return y

    return run


def contenders(row: Row, compiled: bool) -> dict[str, Callable[..., Tensor]]:
    """The one called "plain" is normc's norm of the same array, with no mask, ranks or tiles."""
    group = distributed.group.WORLD  # None unless this process has joined one
    normc = {
        "mask": nc.jit(lambda x, w, b, mask: ours(row, x, w, b, mask=mask)),
        "ranks": nc.jit(lambda x, w, b, mask: ours(row, x, w, b, process_group=group)),
        "tiles": normc_tiles(row),
    }
    by_torch = {"mask": torch_masked, "ranks": torch_ranks, "tiles": torch_tiles}
    eager = functools.partial(by_torch[row.over], row)
    found = {"plain": nc.jit(lambda x, w, b, mask: ours(row, x, w, b)), "normc": normc[row.over]}
    found["eager"] = eager
    if compiled and row.over == "mask":
        found["compiled"] = torch.compile(eager, dynamic=False)
    return found


def draw(row: Row) -> InputSet:
    """bfloat16. Each sample keeps from a half to all of the length of each axis of the mask."""
    x, dy = torch.randn(2, *row.shape, dtype=torch.bfloat16, device="cuda")
    x, dy = (channels_last(t) if row.last else t for t in (x, dy))
    weight, bias = torch.randn(2, row.shape[row.channel_axis], dtype=x.dtype, device="cuda")
    mask = torch.ones([1] * x.ndim, dtype=torch.bool, device="cuda")
    for axis in {*range(1, x.ndim)} - {row.channel_axis}:
        size = x.shape[axis]
        lengths = torch.randint(size // 2, size + 1, (len(x), *[1] * (x.ndim - 1)), device="cuda")
        mask = mask & (
            torch.arange(size, device="cuda").view(-1, *[1] * (x.ndim - 1 - axis)) < lengths
        )
    return InputSet((x, weight, bias, mask), (True, True, row.norm != "rms", False), (dy,))


def _join(folder: str) -> None:
    if not distributed.is_initialized():
        store = tempfile.mkdtemp(dir=folder) + "/store"
        device = torch.device("cuda", 0)
        distributed.init_process_group("nccl", f"file://{store}", None, 1, 0, device_id=device)


def warm(row: Row, mode: str, name: str, folder: str) -> None:
    """Runs a contender once, so that what it compiles lands in its disk cache."""
    if row.over == "ranks":
        _join(folder)
    if function := contenders(row, name == "compiled").get(name):
        step(function, mode, draw(row))
    torch.cuda.synchronize()


def measure(row: Row, mode: str, compiled: bool, folder: str) -> str:
    """A line of the table."""
    if row.over == "ranks":
        _join(folder)
    torch.manual_seed(0)
    if compiled:
        torch.compiler.reset()
    count = max(ROTATED_BYTES // (2 * math.prod(row.shape)), FEWEST_SETS)
    sets, functions = [draw(row) for _ in range(count)], contenders(row, compiled)
    results = (step(functions[name], mode, sets[0])[:2] for name in ("normc", "eager"))
    for found, expected in zip(*results, strict=True):
        error = (found.float() - expected.float()).norm() / expected.float().norm()
        assert error < 0.01, f"{row}: normc and eager differ by {error:.3g}"
    runs = {name: functools.partial(step, function, mode) for name, function in functions.items()}
    us = {name: timing.device_time(run, sets) for name, run in runs.items()}
    cells = [
        f"{us[name]:.1f}" if name in us else "" for name in ("plain", "normc", "eager", "compiled")
    ]
    cells.insert(2, f"{us['normc'] / us['plain']:.2f}")
    return f"| {row} | {mode} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.moments", description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the rows whose names have all of these")
    parser.add_argument("--compile", action="store_true", help="time torch.compile on masks too")
    given = parser.parse_args()
    rows = [row for row in ROWS if all(word in str(row) for word in given.words)]
    if not rows:
        parser.error(f"no row has the words {given.words}")
    jobs = [(row, mode) for row in rows for mode in row.modes]
    names = ("plain", "normc", *["compiled"] * given.compile)
    with tempfile.TemporaryDirectory() as folder:
        warming = [functools.partial(warm, *job, name, folder) for name in names for job in jobs]
        if not processes.run_together(warming, 12, TIMEOUT):
            parser.exit(1, "nothing ran: this benchmark needs an NVIDIA GPU\n")
        calls: list[Any] = [timing.warm_up, torch.cuda.get_device_name]
        calls += [functools.partial(measure, *job, given.compile, folder) for job in jobs]
        lines = processes.run_in_turn(calls, timing.gpu_works, TIMEOUT)
        next(lines)
        print(f"{next(lines)}, torch {torch.__version__}, bfloat16, µs\n")
        print("| Job | Mode | Plain norm | normc | Ratio | Eager | torch.compile |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for line in lines:
            print(line, flush=True)


if __name__ == "__main__":
    main()
