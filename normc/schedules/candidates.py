"""The geometries worth considering for a kernel, within a schedule's directives.

Wherever a geometry is expected, a str says which limit ruled one out, for the error message.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from normc.ir.sizes import ceil_div
from normc.passes.access import extent
from normc.schedules.geometry import WARP, Geometry, Wanted
from normc.schedules.occupancy import fitted
from normc.schedules.schedule import OPERAND
from normc.schedules.templates.base import Template

_MOST_WASTE = 1.3  # the tiles' rows over those that there are
_SAMPLING = 5
_MOST_GANG = 1024
_WINDOW_CHUNK = 16 << 10  # bytes; small chunks let work start soon after the first load


class _Block(NamedTuple):
    threads: int
    rows: int
    lanes: int


class _Sharing(NamedTuple):
    """How blocks share a row, as in `Geometry`."""

    merge_via: str
    parts: int
    fixed: bool


def candidates(template: Template, wanted: Wanted, first: bool) -> Iterator[Geometry | str]:
    """A `first` sample of the geometries, or the rest."""
    for number, block in enumerate(dict.fromkeys(_blocks(template, wanted))):
        if (number % _SAMPLING == 0) != first:
            continue
        found = [block] if isinstance(block, str) else _geometries(template, wanted, block)
        for g in dict.fromkeys(found):
            yield g if isinstance(g, str) else fitted(template, wanted, g)


def _blocks(template: Template, wanted: Wanted) -> Iterator[_Block | str]:
    vectors, limit, width = template.vectors, template.device.max_threads, template.thread_rows
    unit = math.lcm(int(extent(template.work.mapping.unit)), width)  # type: ignore[arg-type]
    threads, asked, exact = wanted.get("threads"), wanted.get("rows"), wanted.get("lanes")
    fewest = 2 * vectors.width - 2 if vectors.ragged else width
    if asked and asked % unit:
        yield f"a block must take its rows in multiples of {unit}"
        return
    if threads and threads > limit:
        yield f"a block has at most {limit} threads"
        return
    if exact and exact < fewest:
        yield f"a row needs at least {fewest} lanes"
        return
    if exact and exact not in template.LANES and exact != template.lanes_within(exact):
        yield "a row's lanes must be a power of two, or whole warps"
        return
    for rows in [asked] if asked else [unit * count for count in template.TILE_UNITS]:
        waste = ceil_div(template.rows, rows) * rows / template.rows
        if not asked and rows > unit and waste > _MOST_WASTE:
            continue
        across = rows // width
        usual = [exact] if exact else template.LANES
        choices = [n for n in usual if fewest <= n and n * across <= (threads or limit)]
        if not choices and (asked or rows == unit):  # no one has asked for the larger tiles
            needed = across * (exact or fewest)
            yield f"{rows} rows need {needed} threads, and a block has {threads or limit}"
        elif choices and threads and not exact:
            choices = [template.lanes_within(threads // across) or choices[-1]]
        no_choice = threads or asked or (len(choices) == 1 and not exact)
        for lanes in choices:
            total = threads or ceil_div(lanes * across, WARP) * WARP
            idle = lanes > choices[0] and lanes >= 2 * template.positions
            sized_well = rows == unit or 64 <= total <= template.MOST_STACKED_THREADS
            if no_choice or (sized_well and not idle):
                yield _Block(total, rows, lanes)


def _geometries(template: Template, wanted: Wanted, block: _Block) -> Iterator[Geometry | str]:
    """The ways for such blocks to share a row and hold it."""
    needed = ceil_div(template.positions, block.lanes)  # per thread, if one block takes the row
    hold, split = wanted.get("hold"), wanted.get("split")
    ways = [name for name in ("cluster", "gang", "split") if wanted.get(name, 1) > 1]
    if not any(template.aggregates) and not template.work.column_sums:
        for vectors in (2, 4, 8, 16, 32):
            sharing = _Sharing("none", ceil_div(needed, vectors), False)
            yield _shaped(template, wanted, block, "memory", sharing)
    elif len(ways) > 1:
        yield "the parts of a row merge in one way: a cluster, a gang or a split"
    elif not template.work.mapping.split:
        for sharing in [] if ways == ["split"] else _sharings(template, wanted, block, needed):
            # A gang is there to keep a long row on the chip.
            usual = [p for p in template.holds() if p != "memory" or sharing.merge_via != "gang"]
            for place in [hold] if hold else usual:
                g = _shaped(template, wanted, block, place, sharing)
                yield from template.variations(g, wanted)
    elif not set(_placed(template, wanted, hold or "memory")) <= {"memory"}:
        if ways == ["split"]:
            yield 'a split plan reads its data again, which is hold("memory")'
    elif ways in ([], ["split"]) and split != 1:
        for unroll in (4, 8):
            sharing = _Sharing("split", split or 1, bool(split))
            yield _shaped(template, wanted, block, "memory", sharing, unroll)


def _sharings(template: Template, wanted: Wanted, block: _Block, needed: int) -> list[_Sharing]:
    """The ways for a row's parts to merge within one kernel."""
    for way in ("cluster", "gang"):
        if wanted.get(way, 1) > 1:
            return [_Sharing(way, wanted[way], True)]
    found = [_Sharing("none", 1, True)]
    if "cluster" in wanted:
        return found
    most = min(needed, template.device.max_cluster)
    found += [_Sharing("cluster", n, True) for n in template.CLUSTER_SIZES if n <= most]
    if "gang" not in wanted and not template.streams and block.threads >= 128:
        counts = (n for n in template.GANG_VECTORS if n < needed <= _MOST_GANG * n)
        found += [_Sharing("gang", ceil_div(needed, n), False) for n in counts]
        # One wave: each SM has one block, and keeps what it can of its part.
        parts = template.device.sms // (template.outer * ceil_div(template.rows, block.rows))
        g = Geometry(*block, 1, 1, "shared", "gang", parts, False)
        if parts > 1 and template.fills_sm(g, ceil_div(needed, parts)):
            found.append(_Sharing("gang", parts, False))
    return found


def _shaped(
    template: Template,
    wanted: Wanted,
    block: _Block,
    hold: str,
    sharing: _Sharing,
    usual: int | None = None,
) -> Geometry:
    """`usual` is the unroll to take unless another is called for."""
    merge_via, parts, fixed = sharing
    places = (
        _placed(template, wanted, hold)
        if any(template.aggregates) or template.work.column_sums
        else (hold,)
    )
    hold = next(place for place in ("shared", "registers", "memory") if place in places)
    g = Geometry(*block, 1, 1, hold, *sharing, places=places if len(set(places)) > 1 else ())
    vectors = ceil_div(ceil_div(template.positions, block.lanes), parts)
    if template.vectors.transposes:
        unroll = template.vectors.width
    elif template.unrolls_fully(g):
        unroll = max(vectors, wanted.get("unroll", 1))
    elif given := wanted.get("unroll", usual):
        unroll = given
    elif template.fills_sm(g, vectors):
        unroll = min(max(_WINDOW_CHUNK // (g.threads * template.held_bytes), 1), 4)
    else:
        unroll = vectors if vectors <= 6 else next((n for n in (4, 5, 3, 6) if vectors % n == 0), 4)
    loops = not template.bounded and not template.static and any(template.aggregates)
    chunks = max(ceil_div(vectors, unroll), 1 + loops)
    # A shorter row takes fewer blocks, so that one kernel serves many lengths with none idle.
    if merge_via == "cluster" and hold != "memory" and not template.static:
        fixed = "cluster" in wanted
    return g._replace(unroll=unroll, chunks=chunks, fixed=fixed)


def _placed(template: Template, wanted: Wanted, hold: str) -> tuple[str, ...]:
    """Where each full-size operand waits, if `hold` is for those with no place of their own."""
    names = (OPERAND + load.operand for load in template.vectors.full)
    return tuple(wanted.get(name, hold) for name in names) or (hold,)
