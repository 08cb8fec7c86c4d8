"""Turns a planned kernel into CUDA C."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from normc.codegen import helpers
from normc.codegen.body import Body
from normc.codegen.names import Names
from normc.codegen.render import render
from normc.codegen.signature import Argument, Signature, grouped
from normc.ir.sizes import ceil_div
from normc.passes.task import Buffer, Term, extent
from normc.schedules.kernel import Kernel, gang_words

_FOLDER = Path(__file__).parent
_HEADERS = [
    _FOLDER / "include" / f"{name}.cuh"
    for name in ("ptx", "math", "formats", "memory", "reduce", "gang")
]


@dataclass(frozen=True)
class Setting:
    """What a kernel's source depends on, beyond its own plan."""

    name: str
    summary: str
    wide: bool  # offsets need 64 bits
    unstable: Collection[Buffer]  # may be written while it runs, and read too
    waits_before: str | None  # "anything", or as `wait_point` gives; None if it starts late
    pending: Collection[Term]  # the loads that must wait
    releases: bool  # the next kernel may start before this one ends
    backwards: bool  # its blocks take the data from the end


def kernel_source(kernel: Kernel, setting: Setting) -> tuple[str, str, tuple[Argument, ...]]:
    """The kernel's text without its helpers, its `Code.params`, and its arguments."""
    g, mapping, vectors = kernel.geometry, kernel.work.mapping, kernel.vectors
    written = {store.access.buffer for store in kernel.work.task.stores} | {*kernel.gang}
    signature = Signature(Names(_FOLDER), setting.wide, written, setting.unstable)

    # One test for all of a thread's vectors lets the compiler interleave their arithmetic.
    place = "start" if vectors.transposes or kernel.even else "at"
    in_row = f"{place} < length" if kernel.passes_row_end else ""
    in_row = "at + VECTOR <= length" if vectors.ragged else in_row
    has_spare_threads = kernel.has_spare_rows or kernel.has_spare_lanes
    in_bounds = " && ".join(filter(None, ["live" * has_spare_threads, in_row]))

    body, size = Body(kernel, signature, bool(in_bounds), setting.pending), signature.size
    rows = extent(mapping.rows)
    divides_by_tiles = (kernel.tiles_first or mapping.outer) and not mapping.sums_rows
    context = {
        "setting": setting,
        "comment": _comment(kernel, setting),
        "kernel": kernel,
        "template": kernel.template,
        "g": g,
        "body": body,
        "index_type": signature.index_type,
        "gang": [signature.pointer(buffer) for buffer in kernel.gang],
        "gang_words": gang_words(kernel.template),
        "rows": size(rows),
        "length": size(extent(mapping.along)),
        "parts": size(kernel.parts),
        "workers": size(kernel.workers),
        "chunks": size(kernel.chunks),
        "jobs": f"{grouped(size(extent(mapping.outer)))} * tiles" if mapping.outer else "tiles",
        "by_tiles": signature.divisor(ceil_div(rows, g.rows) if divides_by_tiles else 1, "tiles"),
        "by_parts": signature.divisor(kernel.parts, "parts"),
        "by_workers": signature.divisor(kernel.workers, size(kernel.workers)),
        "divisors": signature.divisors,
        "has_spare_threads": has_spare_threads,
        "in_row": in_row,
        "in_bounds": in_bounds,
        "in_place": any(buffer.alias for buffer in written),
        "looped": kernel.chunks != 1,
        "ragged": vectors.ragged,
        "transposes": vectors.transposes,
    }
    declarations, codes, arguments = zip(*signature.parameters(), strict=True)
    source = _FOLDER / "templates" / f"{kernel.template.NAME}.cu.j2"
    return render(source, {**context, "parameters": declarations}), "".join(codes), arguments


def _comment(kernel: Kernel, setting: Setting) -> str:
    g, blocks, shared = kernel.geometry, kernel.blocks, kernel.shared_bytes
    launch = f"{blocks if isinstance(blocks, int) else 'any number of'} blocks"
    launch = f"Launch {launch} of {g.threads} threads"
    if g.merge_via == "cluster":
        launch += f" in clusters of {'' if g.fixed else 'up to '}{g.parts}"
    if isinstance(shared, int) and shared:
        launch += f", with {shared} bytes of dynamic shared memory each"
    if kernel.gang:
        launch += ", after setting the counters to zero"
    return f"{setting.summary}\n{kernel.schedule}\n{launch}."


def with_helpers(kernels: Sequence[str]) -> str:
    """A file that compiles alone: declarations, the kernels, and then the helpers."""
    source = "\n".join(kernels)
    declarations, definitions = helpers.declared_ahead(source, helpers.needed(source, _HEADERS))
    ptx = "\n\n".join(helper.text for helper in definitions if helper.header == _HEADERS[0])
    rest = [helper.text for helper in definitions if helper.header != _HEADERS[0]]
    guarded = [f"#ifndef NORMC_EMULATOR\n{ptx}\n#endif"] if ptx else []
    return helpers.arranged(declarations, source, guarded + rest)
