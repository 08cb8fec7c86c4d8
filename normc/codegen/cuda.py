"""Turns a planned kernel into CUDA C."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest
from pathlib import Path

from normc.codegen import helpers, user_ops
from normc.codegen.body import Body
from normc.codegen.names import Names
from normc.codegen.render import fragment, render
from normc.codegen.signature import Argument, Signature, added, grouped
from normc.ir.sizes import Dim, ceil_div, maximum
from normc.passes.access import Buffer, extent
from normc.passes.task import Term
from normc.schedules import launches
from normc.schedules.kernel import Kernel, gang_words

_FOLDER = Path(__file__).parent
_DIALECT = user_ops.Dialect("__device__ __forceinline__", "T({})", "{}({})".format)
_HEADERS = [
    _FOLDER / "include" / f"{name}.cuh"
    for name in ("ptx", "math", "formats", "memory", "indices", "reduce", "gang")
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


def launch_source(
    kernels: Sequence[Kernel], settings: Sequence[Setting], counts: Sequence[Dim]
) -> tuple[str, str, tuple[Argument, ...]]:
    """The text of one launch without its helpers, its `Code.params`, and its arguments.

    If it holds several kernels, each takes the next of `counts` blocks.
    """
    stores = (store for kernel in kernels for store in kernel.work.task.stores)
    written = {store.access.buffer for store in stores} | {*kernels[0].gang}
    wide, unstable = any(s.wide for s in settings), {b for s in settings for b in s.unstable}
    signature = Signature(Names(_FOLDER), wide, written, unstable)
    bodies, before = list[dict[str, str]](), "0"
    for kernel, setting, count in zip_longest(kernels, settings, counts):
        index, blocks = "blockIdx.x", "gridDim.x"
        if count is not None:
            index = grouped(added("Index(blockIdx.x)", f"-{grouped(before)}" if bodies else "0"))
            blocks = grouped(signature.size(count))
        text = _body(kernel, setting, signature, index, blocks)
        summary = f"{setting.summary}\n{kernel.schedule}"
        bodies.append({"text": text, "summary": summary, "test": f"within({index}, {blocks})"})
        before = added(before, blocks)
    declarations, codes, arguments = zip(*signature.parameters(), strict=True)
    heading = "Kernels that share a launch." if counts else bodies[0]["summary"]
    context = {
        "comment": f"{heading}\n{_how_to_launch(kernels)}",
        "name": settings[0].name,
        "threads": kernels[0].geometry.threads,
        "resident": min(kernel.geometry.resident for kernel in kernels),
        "parameters": declarations,
        "index_type": signature.index_type,
        "bodies": bodies,
    }
    return render(_FOLDER / "templates" / "launch.cu.j2", context), "".join(codes), arguments


def _body(
    kernel: Kernel, setting: Setting, signature: Signature, block_index: str, block_count: str
) -> str:
    g, mapping, vectors = kernel.geometry, kernel.work.mapping, kernel.vectors
    signature.forget_divisors()

    # One test for all of a thread's vectors lets the compiler interleave their arithmetic.
    place = "start" if vectors.transposes or kernel.even else "at"
    in_row = f"{place} < length" if kernel.passes_row_end else ""
    in_row = "at + VECTOR <= length" if vectors.ragged else in_row
    has_spare_threads = kernel.has_spare_rows or kernel.has_spare_lanes
    in_bounds = " && ".join(filter(None, ["live" * has_spare_threads, in_row]))

    body, size = Body(kernel, signature, bool(in_bounds), setting.pending), signature.size
    rows = extent(mapping.rows)
    divides_by_tiles = (kernel.tiles_first or mapping.outer) and not (
        mapping.sums_rows and g.persistent
    )
    context = {
        "setting": setting,
        "block_index": block_index,
        "block_count": block_count,
        "kernel": kernel,
        "template": kernel.template,
        "g": g,
        "body": body,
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
        "in_place": any(map(kernel.work.overwritten_by, kernel.work.passes[-1].stores)),
        "looped": kernel.chunks != 1,
        "ragged": vectors.ragged,
        "transposes": vectors.transposes,
    }
    return fragment(_FOLDER / "templates" / f"{kernel.template.NAME}.cu.j2", context)


def _how_to_launch(kernels: Sequence[Kernel]) -> str:
    kernel, g, blocks = kernels[0], kernels[0].geometry, launches.blocks(kernels)
    shared = reduce(maximum, (k.shared_bytes for k in kernels))
    launch = f"{blocks if isinstance(blocks, int) else 'any number of'} blocks"
    launch = f"Launch {launch} of {g.threads} threads"
    if g.merge_via == "cluster":
        launch += f" in clusters of {'' if g.fixed else 'up to '}{g.parts}"
    if isinstance(shared, int) and shared:
        launch += f", with {shared} bytes of dynamic shared memory each"
    if kernel.gang:
        launch += ", after setting the counters to zero"
    return f"{launch}."


def with_helpers(kernels: Sequence[str]) -> str:
    """A file that compiles alone: declarations, the kernels, and then the helpers."""
    source = "\n".join([*user_ops.definitions(kernels, _DIALECT), *kernels])
    declarations, definitions = helpers.declared_ahead(source, helpers.needed(source, _HEADERS))
    ptx = "\n\n".join(helper.text for helper in definitions if helper.header == _HEADERS[0])
    rest = [helper.text for helper in definitions if helper.header != _HEADERS[0]]
    guarded = [f"#ifndef NORMC_EMULATOR\n{ptx}\n#endif"] if ptx else []
    return helpers.arranged(declarations, source, guarded + rest)
