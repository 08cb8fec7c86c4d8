"""The `normc` command."""

from __future__ import annotations

import argparse
import functools
import inspect
import os
import platform
import re
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from normc.aot.exporting import DEFAULT_SPREAD, DEFAULT_TARGETS, export
from normc.api.function import Function, compile, vjp
from normc.api.version import VERSION
from normc.compiler.targets import TARGETS
from normc.errors import BadType, BadValue, NormcError
from normc.ir.graph import Graph
from normc.runtime import cache, driver, hostcc, nvrtc, nvrtc_library
from normc.schedules.schedule import Schedule, Schedules, listed
from normc.schedules.text import parse

_CODE = re.compile(r"[\s(\[]*(\w+\.)?Schedule\(")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return options.run(options) or 0
    except NormcError as error:
        print(f"normc: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="normc", description="A tensor compiler that fuses a norm with its neighbours."
    )
    parser.add_argument("--version", action="version", version=f"normc {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[Any], int | None], text: str) -> Callable[..., Any]:
        subparser = commands.add_parser(name, help=text, description=text)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    emit = command("emit", _emit, "print a graph's generated source")
    explain = command("explain", _explain, "say what fused, and what each kernel costs")
    export = command("export", _export, "write cubins, a C launcher and a manifest to a folder")
    for add in (emit, explain, export):
        add("graph", metavar="FILE:NAME", help="a Graph, a compiled form, or what returns one")
        repeated = functools.partial(add, action="append", default=[])
        repeated("--sizes", type=_sizes, metavar="NAME=N,...", help="the symbols' values")
        repeated("--schedule", help="its code, or a file with that or JSON; once for each region")
        add("--backward", action="store_true", help="take normc.vjp of the graph")
        add("--batch-invariant", action="store_true", help="keep each sample's bits fixed")
        add("--tune", action="store_true", help="time schedules on the GPU, and take the fastest")
    for add in (emit, explain):
        add("--target", help="by default the GPU if there is one, and otherwise sm_90")
    emit("--ptx", action="store_true", help="print the PTX instead")
    explain("--measure", action="store_true", help="also time it on the GPU")
    explain("--autograd", action="store_true", help="cover a training step's kernels")
    explain("--dot", action="store_true", help="print the graph as Graphviz source instead")
    export("folder")
    chips = ", ".join(DEFAULT_TARGETS)
    export("--target", action="append", help=f"once for each chip; by default {chips}")
    export("--spread", type=int, default=DEFAULT_SPREAD, metavar="N", help="size classes to add")
    export("--row-stride", action="append", metavar="INPUT", help="its rows may have gaps")
    command("info", _info, "show the GPU, driver, NVRTC and cache, and what is wrong")
    add = command("cache", _clear, "clear: forget compiled kernels and tuning")
    add("action", choices=["clear"])
    return parser


def _sizes(text: str) -> dict[str, int]:
    pairs = [part.rpartition("=") for part in text.split(",")]
    sizes = {name.strip(): int(n) for name, _, n in pairs if name and n.strip().isdecimal()}
    if len(sizes) < len(pairs):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected each name once, as in n=2,h=64")
    return sizes


@contextmanager
def _as_script(file: str) -> Iterator[None]:
    """Give `file` the imports and arguments of `python file`. The command keeps its own."""
    path, argv, folder = sys.path, sys.argv, os.getcwd()
    sys.path, sys.argv = [str(Path(file).resolve().parent), *path], [file]
    try:
        yield
    finally:
        sys.path, sys.argv = path, argv
        os.chdir(folder)


def _graph(options: Any) -> Graph | Function:
    file, _, name = options.graph.rpartition(":")
    if not file or not name:
        raise BadValue(f"graph: got {options.graph!r}, expected FILE:NAME, as in model.py:graph")
    if not Path(file).is_file():
        raise BadValue(f"graph: there is no file {file}")
    with _as_script(file):
        names = runpy.run_path(file)
        if name not in names:
            graphs = ", ".join(key for key, x in names.items() if isinstance(x, Graph | Function))
            raise BadValue(f"graph: {file} has no {name!r}" + (graphs and f"; it has {graphs}"))
        graph = names[name]
        if inspect.isfunction(graph):
            parameters = inspect.signature(graph).parameters.values()
            graph = graph() if all(p.default is not p.empty for p in parameters) else graph
    if not isinstance(graph, Graph | Function):
        raise BadType(
            f"graph: got {type(graph).__name__} from {options.graph}, expected a normc.Graph, a "
            "jit function's .compiled(*arguments), or a function of no arguments that returns one"
        )
    return vjp(graph) if options.backward else graph


def _schedule(given: str) -> Schedules:
    if _CODE.match(given):
        return parse(given)
    try:
        data = Path(given).read_bytes()
        text = data.decode("utf-8-sig", "replace")
        return parse(text) if _CODE.match(text) else Schedule.from_json(data)
    except (OSError, NormcError) as error:
        raise BadValue(f"{given}: {getattr(error, 'strerror', error)}") from None


def _keywords(options: Any) -> dict[str, Any]:
    given = [*map(_schedule, options.schedule)]
    schedule = given[0] if len(given) == 1 else [s for each in given for s in listed(each)] or None
    return {"schedule": schedule, "tune": options.tune, "batch_invariant": options.batch_invariant}


def _compiled(options: Any) -> Function:
    needs_gpu = options.tune or getattr(options, "measure", False)
    target = options.target or ("cuda" if needs_gpu or driver.has_gpu() else "sm_90")
    if options.tune and target in TARGETS and not TARGETS[target].on_gpu:
        raise BadValue(f"--tune: got the target {target!r}, expected cuda or a chip")
    sizes = {name: n for given in options.sizes for name, n in given.items()}
    if len(sizes) < sum(map(len, options.sizes)):
        raise BadValue("--sizes: got a name twice, expected each once; only export takes several")
    keywords = {"target": target, "sizes": sizes or None, **_keywords(options)}
    return compile(_graph(options), **keywords)


def _emit(options: Any) -> None:
    function = _compiled(options)
    if options.ptx and not TARGETS[function.target].on_gpu:
        raise BadValue(f"--ptx: got the target {function.target!r}, expected cuda or a chip")
    print("\n".join(k.ptx for k in function.kernels) if options.ptx else function.source)


def _explain(options: Any) -> None:
    if options.dot and options.measure:
        raise BadValue("--measure: got it with --dot, which shows no time; expected one of the two")
    function = _compiled(options)
    keywords = {"measure": options.measure, "backward": options.autograd}
    print(function.dot() if options.dot else function.explain(**keywords))


def _export(options: Any) -> None:
    keywords = {"sizes": options.sizes, "spread": options.spread, **_keywords(options)}
    keywords |= {"targets": options.target or DEFAULT_TARGETS, "row_strides": options.row_stride}
    print(export(_graph(options), options.folder, **keywords))


def _clear(options: Any) -> None:
    cache.clear()
    print(f"cleared {cache.directory()}")


def _info(options: Any) -> int:
    """Having no GPU is not a fault, since normc builds and runs without one."""
    print(f"{'normc':<10}{VERSION}, on Python {platform.python_version()}")
    parts = {"GPU": _gpus, "NVRTC": nvrtc.version, "C++": hostcc.identity, "cache": _cache}
    status = 0
    for title, describe in parts.items():
        try:
            text = describe()
        except NormcError as error:
            text = str(error)
            status |= title != "C++" and not isinstance(error, driver.NoGpu)
        print(f"{title:<10}{text}")
    return status


def _gpus() -> str:
    count, version = driver.call("cuDeviceGetCount"), driver.version()
    toolchain = TARGETS["cuda"].toolchain
    assert version and toolchain
    nvrtc_library.check_driver()
    lines = [f"driver for CUDA {driver.dotted(version)}"]
    for ordinal in range(count):
        card = toolchain.limits(ordinal)
        limits = f"{card.chip}, {card.sms} SMs, {card.l2_bytes >> 20} MiB of L2"
        limits += f", clusters of {card.max_cluster}" * (card.max_cluster > 1)
        lines.append(f"cuda:{ordinal} is {driver.gpu(ordinal).name}: {limits}")
    return f"\n{'':<10}".join(lines)


def _cache() -> str:
    sizes = cache.entry_sizes()
    return f"{cache.directory()}: {len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB"
