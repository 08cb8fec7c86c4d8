"""`export`: plan and compile a graph for some chips, and write the result as a folder."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from normc.aot import manifest
from normc.aot.bundle import Build, Bundle, row_stride, signature
from normc.aot.coverage import Coverage
from normc.aot.folder import as_folder, check_replaceable, publish
from normc.api import binding
from normc.api.function import Function, definition_of
from normc.api.options import Options, Tune, check_options, check_program, tuner
from normc.compiler.builder import Builder
from normc.compiler.problem import from_hints, shape_of
from normc.compiler.targets import TARGETS, Toolchain
from normc.errors import BadType, BadValue
from normc.ir.graph import Graph
from normc.ir.layout import memory_order
from normc.ir.program import Program
from normc.ir.symbolic import as_int
from normc.runtime import driver
from normc.runtime.launch import build_all
from normc.schedules.device import Device
from normc.schedules.schedule import Schedule, Schedules

DEFAULT_TARGETS = ("sm_80", "sm_86", "sm_90")  # sm_89 runs the cubins of sm_86
DEFAULT_SPREAD = 32


def export(
    graph: Graph | Function,
    path: str | os.PathLike[str],
    *,
    targets: Sequence[str] = DEFAULT_TARGETS,
    sizes: Mapping[str, int] | Sequence[Mapping[str, int]] = (),
    spread: int = DEFAULT_SPREAD,
    schedule: Schedule | Sequence[Schedule] | None = None,
    tune: Tune = False,
    batch_invariant: bool = False,
    row_strides: Sequence[str] | None = None,
) -> Path:
    """Write `graph` to the folder `path` as CUDA source, cubins, a C launcher and a manifest.

    `targets` names chips, which need no GPU, or "cuda" for the card that is present. Symbolic sizes
    stay symbolic. Each of `sizes`, and up to `spread` more classes of common sizes, get the kernels
    that `compile` would give them; all other sizes share general ones, which keep to
    `schedule` too. The inputs in `row_strides` may have gaps between the rows of their first axis.
    `tune` times schedules for each of `sizes`, which needs the target's own chip.

    A compiled function brings its layouts and `batch_invariant`, and unless they are given here,
    its schedule, sizes and row strides.
    """
    from normc.aot import launcher  # brings in jinja2, which is slow

    (program, own_schedule, own_sizes, own_strides), folder = definition_of(graph), as_folder(path)
    schedule = own_schedule if schedule is None else schedule
    options = check_program(program, check_options(None, schedule, tune, batch_invariant))
    listed = sizes if isinstance(sizes, list | tuple) else [sizes]
    given = [binding.example_sizes(program, values) for values in listed]
    given = given or ([dict(own_sizes)] if own_sizes else [])
    if (spread := as_int(spread, "spread")) < 0:
        raise BadValue(f"spread: got {spread}, expected 0 or more")
    if options.tune and program.symbols and not given:
        raise BadValue("tune: got no `sizes`, expected those to time the schedules at")
    toolchains = _toolchains(targets)
    strided = _strided_slots(program, own_strides if row_strides is None else row_strides)
    check_replaceable(folder)

    # Sizes of 1 would hide the memory order, so it is taken from typical ones.
    typical = from_hints(program, binding.example_sizes(program, {}))
    pairs = zip(program.buffers, typical.strides, strict=True)
    orders = [memory_order(shape_of(node, typical.values), strides) for node, strides in pairs]
    orders[: len(program.arrays)] = [n.attr or tuple(range(len(n.shape))) for n in program.arrays]
    layouts = list(typical.layouts)
    for slot in strided:
        strides = (row_stride(slot, program.arrays[slot]), *layouts[slot].strides[1:])
        layouts[slot] = replace(layouts[slot], strides=strides)
    builds = []
    for device, toolchain in toolchains.items():
        coverage = Coverage(program, tuple(layouts), device, options, toolchain.make_variant)
        best = partial(_best, Builder(program, toolchain, options.batch_invariant), options)
        variants = coverage.variants(given if program.symbols else [{}], spread, best)
        codes = list(dict.fromkeys(code for variant in variants for code in variant.codes))
        built = build_all(toolchain.backend(device, None).build, codes)
        binaries = dict(zip(codes, built, strict=True))
        builds.append(Build(device.chip, device.sms, tuple(variants), binaries))

    name = launcher.identifier("nc", folder.name)
    bundle = Bundle(name, str(program), signature(program, orders), tuple(builds), strided)
    publish(folder, manifest.write(bundle, launcher.render(bundle)))
    return folder


def _best(builder: Builder, options: Options, values: Mapping[str, int]) -> Schedules:
    tune, problem = tuner(options), from_hints(builder.program, values)
    return tune(builder, problem, options.schedule) if tune else options.schedule


def _strided_slots(program: Program, names: object) -> tuple[int, ...]:
    known = {
        node.name: slot
        for slot, node in enumerate(program.arrays)
        if len(node.shape) > 1 and (not node.attr or node.attr[0] == 0)
    }
    listed = ", ".join(known) or "there are none"
    expected = f"expected a list of inputs that have rows, one after another in memory: {listed}"
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise BadType(f"row_strides: got {names!r}, {expected}")
    if not known.keys() >= {*names}:
        raise BadValue(f"row_strides: got {names!r}, {expected}")
    return tuple(sorted({known[name] for name in names}))


def _toolchains(targets: object) -> dict[Device, Toolchain]:
    gpus = {name: t.toolchain for name, t in TARGETS.items() if t.on_gpu and t.toolchain}
    expected = f"expected a list of one or more of {', '.join(gpus)}"
    if not isinstance(targets, list | tuple) or not all(isinstance(t, str) for t in targets):
        raise BadType(f"targets: got {targets!r}, {expected}")
    if not targets or not gpus.keys() >= set(targets):
        raise BadValue(f"targets: got {targets!r}, {expected}")
    ordinals = {name: driver.current_device() if name == "cuda" else None for name in targets}
    toolchains = {gpus[name].limits(ordinal): gpus[name] for name, ordinal in ordinals.items()}
    if len({device.capability for device in toolchains}) < len(toolchains):
        raise BadValue(
            f'targets: got {targets!r}, expected one for each chip: either "cuda" or its chip, '
            "and a chip with its suffix or without, not both"
        )
    return toolchains
