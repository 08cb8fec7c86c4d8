"""Turns a planned kernel into CUDA C."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from normc.codegen import helpers
from normc.codegen.names import Names
from normc.codegen.render import render
from normc.codegen.signature import Argument, Signature, grouped
from normc.codegen.slots import Slots
from normc.ir.dtypes import FLOAT64
from normc.ir.sizes import Dim, divide
from normc.passes.task import Buffer, Term, extent
from normc.schedules.choice import Kernel
from normc.schedules.cost import stagger
from normc.schedules.expr import Expr, ceil, ceil_div, mul

_HEADERS = ("ptx.cuh", "math.cuh", "formats.cuh", "memory.cuh", "reduce.cuh")
COUNTER_WORDS = 32  # as `Gang::LINE`: each counter has a cache line to itself


@dataclass(frozen=True)
class Setting:
    """What a kernel's source depends on, beyond its own plan."""

    name: str
    comment: str
    wide: bool  # offsets need 64 bits
    unstable: Collection[Buffer]  # may be written while it runs, and read too
    overlaps: bool  # may start before the previous kernel ends
    first: bool  # so the previous kernel is the caller's
    pending: Collection[Buffer]  # what the plan's earlier kernels may still be writing
    releases: bool  # the next one may
    backwards: bool
    batches: Dim
    gang: tuple[Buffer, ...]  # the memory that `Gang` takes, if it has one


def _wrapped(line: str) -> list[str]:
    """A schedule stays on one line, so that it can be pasted."""
    return textwrap.wrap(line, 97, break_long_words=False)


def _mail_words(kernel: Kernel) -> int:
    """The room for one row's totals of any pass. Doubles need every mailbox on an even word."""
    words = max(kernel.demand.totals) // 4
    doubles = any(t.type is FLOAT64 for walk in kernel.work.passes for t in walk.reductions)
    return words + words % 2 * doubles


def gang_words(kernel: Kernel) -> Expr:
    """The room for the partial results of one set of blocks."""
    reductions = sum(map(bool, kernel.demand.totals))
    return mul(reductions, kernel.geometry.rows, kernel.parts, _mail_words(kernel))


def _wait(kernel: Kernel, fresh: Collection[Term]) -> str:
    """How far it can get while the previous kernel runs."""
    if kernel.work.roles.sweep or kernel.geometry.persistent:
        return "nowhere"
    if any(map(kernel.work.varies, fresh)):
        return "placed"
    return "fetched" if fresh else "reduced"


def kernel_source(kernel: Kernel, setting: Setting) -> tuple[str, str, tuple[Argument, ...]]:
    """The kernel's text without its helpers, its `Code.params`, and its arguments."""
    work, vectors, g = kernel.work, kernel.vectors, kernel.geometry
    roles, column = work.roles, kernel.demand.column
    written = {store.access.buffer for store in work.task.stores} | {*setting.gang}
    signature = Signature(Names(), setting.wide, written, setting.unstable)

    rows, length = extent(roles.rows), extent(roles.along)
    looped = setting.batches != 1
    hold = "registers" if g.hold == "memory" and not looped and len(work.passes) == 1 else g.hold
    spare_rows = g.rows > 1 and divide(rows, g.rows) is None
    spare_threads = spare_rows or g.threads * (vectors.width if column else 1) > g.rows * g.lanes
    covered = mul(kernel.parts, setting.batches, g.lanes * g.unroll, 1 if column else vectors.width)
    # One test for all of a thread's vectors lets the compiler interleave their arithmetic.
    place = "start" if vectors.transposes or kernel.even else "at"
    along = "at + VECTOR <= length" if vectors.ragged else f"{place} < length" * (covered != length)
    inside = " && ".join(["live"] * spare_threads + [along] * bool(along))
    fresh = {t for t in work.task.terms if t.op == "load" and t.attr.buffer in setting.pending}
    slots, size = Slots(kernel, signature, bool(inside), fresh), signature.size
    gang = None
    if setting.gang:
        counters, partials, gaps = map(signature.pointer, setting.gang)
        gang = {
            "pointers": f"(unsigned*){counters}, (unsigned*){partials}, (int*){gaps}",
            "words": f"ROWS * int(parts) * {_mail_words(kernel)}",
        }
    anchored = "(worker * ROWS + slot)" if roles.sweep else "row"
    tiles_first = column and g.meet in ("never", "split") and kernel.parts != 1
    tiles = ceil_div(rows, g.rows) if (tiles_first or roles.outer) and not roles.sweep else 1
    context = {
        "name": setting.name,
        "comment": [part for line in setting.comment.splitlines() for part in _wrapped(line)],
        "slots": slots,
        "g": g,
        "team": kernel.demand.team(g),
        "column": column,
        "sweep": roles.sweep,
        "width": vectors.width,
        "index_type": signature.index_type,
        "rows": size(rows),
        "length": size(length),
        "parts": size(kernel.parts),
        "workers": size(kernel.workers),
        "batches": size(setting.batches),
        "jobs": f"{grouped(size(extent(roles.outer)))} * tiles" if roles.outer else "tiles",
        "loops": roles.sweep or g.persistent,
        "rolls": g.persistent and hold == "shared",
        "mailbox_chunks": [g.parts * ceil(g.rows * size, 16) for size in kernel.demand.totals],
        "gathers": kernel.demand.gathers(g),
        "stagger": stagger(kernel.demand, g),
        "in_place": any(buffer.alias for buffer in written),
        "borrows": g.borrows,
        "many_outer": bool(roles.outer),
        "tiles_first": tiles_first,
        "by_tiles": signature.divisor(tiles, "tiles"),
        "by_parts": signature.divisor(kernel.parts, "parts"),
        "by_workers": signature.divisor(kernel.workers, size(kernel.workers)),
        "looped": looped,
        "hold": hold,
        "held_bytes": kernel.demand.held_bytes,
        "spare_rows": spare_rows,
        "spare_threads": spare_threads,
        "along": along,
        "inside": inside,
        "crowded": not kernel.demand.static and (g.unroll > 8 or vectors.transposes),
        "divides": not kernel.demand.static
        and any(len(t.attr.runs(roles.along)) > 1 for t in vectors.heavy),
        "ragged": vectors.ragged,
        "anchor": vectors.anchor and slots.addresses.of_row(vectors.anchor, anchored),
        "transposes": vectors.transposes,
        "packs": g.unroll > 1 and not vectors.transposes,
        "grouping": slots.grouping() if work.folds else None,
        "gang": gang,
        "releases": setting.releases,
        "waits": setting.overlaps and ("first" if setting.first else _wait(kernel, fresh)),
        "backwards": setting.backwards,
    }
    context["divisors"] = signature.divisors
    declarations, codes, arguments = zip(*signature.parameters(), strict=True)
    text = render(f"{roles.template}.cu.j2", {**context, "parameters": declarations})
    return text, "".join(codes), arguments


def with_helpers(kernels: Sequence[str]) -> str:
    """A file that compiles alone."""
    found = helpers.needed("".join(kernels), _HEADERS)
    ptx = "\n\n".join(helper.text for helper in found if helper.header == "ptx.cuh")
    rest = [helper.text + "\n" for helper in found if helper.header != "ptx.cuh"]
    quiet = (
        "#pragma nv_diag_suppress 177, 550  // not every kernel uses every name that it declares\n"
    )
    return "\n".join(
        [quiet, *[f"#ifndef NORMC_EMULATOR\n{ptx}\n#endif\n"] * bool(ptx), *rest, *kernels]
    )
