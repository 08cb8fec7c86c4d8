"""The geometries worth considering for a kernel, within a schedule's directives."""

from __future__ import annotations

import math
from collections.abc import Iterator

from normc.passes.task import extent
from normc.schedules.expr import ceil
from normc.schedules.fitting import Wanted, fitted
from normc.schedules.geometry import WARP, Demand, Geometry

_ROW_LANES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024)
_COLUMN_LANES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_ROW_UNITS = (1, 2, 4, 8, 16, 32, 64, 128, 256)  # in a tile
_COLUMN_UNITS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 64, 128, 256)
_MOST_WASTE = 1.3  # the tiles' rows over those that there are
_SAMPLING = 5

Block = tuple[int, int, int]  # threads, rows, lanes
Meeting = tuple[str, int, bool]  # `Geometry`'s meet, parts and fixed


def candidates(demand: Demand, wanted: Wanted, first: bool) -> Iterator[Geometry | str]:
    """A `first` sample of the geometries, or the rest. For an illegal one, the limit it breaks."""
    for number, block in enumerate(dict.fromkeys(_blocks(demand, wanted))):
        if (number % _SAMPLING == 0) != first:
            continue
        walks = [block] if isinstance(block, str) else _walks(demand, wanted, block)
        for g in dict.fromkeys(walks):
            yield g if isinstance(g, str) else fitted(demand, wanted, g)


def _blocks(demand: Demand, wanted: Wanted) -> Iterator[Block | str]:
    vectors, limit = demand.vectors, demand.device.max_threads
    width = vectors.width if demand.column else 1  # the rows that one thread covers
    unit = math.lcm(int(extent(vectors.work.roles.unit)), width)  # type: ignore[arg-type]
    threads, asked = wanted.get("threads"), wanted.get("rows")
    fewest = 2 * vectors.width - 2 if vectors.ragged else width
    if asked and asked % unit:
        yield f"a block must take its rows in multiples of {unit}"
        return
    if threads and threads > limit:
        yield f"a block has at most {limit} threads"
        return
    units, counts = (_COLUMN_UNITS, _COLUMN_LANES) if demand.column else (_ROW_UNITS, _ROW_LANES)
    for rows in [asked] if asked else [unit * count for count in units]:
        if not asked and rows > unit and ceil(demand.rows, rows) * rows / demand.rows > _MOST_WASTE:
            continue
        across = rows // width
        choices = [n for n in counts if fewest <= n and n * across <= (threads or limit)]
        if threads and demand.column:
            choices = [threads // across] if choices else []
        elif threads:
            choices = [*range(WARP, threads // across + 1, WARP)][-1:] or choices[-1:]
        if not choices:
            yield f"{rows} rows need {across * fewest} threads, and a block has {threads or limit}"
        no_choice = threads or asked or len(choices) == 1
        for lanes in choices:
            total = threads or ceil(lanes * across, WARP) * WARP
            if no_choice or _sensible(demand, total, rows > unit, lanes, choices[0]):
                yield total, rows, lanes


def _sensible(demand: Demand, threads: int, stacked: bool, lanes: int, fewest: int) -> bool:
    """`stacked` is whether the block takes more rows than it must."""
    if lanes > fewest and lanes >= 2 * demand.positions:
        return False
    if stacked and not demand.column:
        return 64 <= threads <= (512 if demand.sweep else 256)
    return threads >= 64 or not stacked


def _walks(demand: Demand, wanted: Wanted, block: Block) -> Iterator[Geometry | str]:
    """The ways for such blocks to share a row and hold it."""
    needed = ceil(demand.positions, block[2])  # vectors for each thread, if one block takes the row
    hold, split = wanted.get("hold"), wanted.get("split")
    ways = [name for name in ("cluster", "gang", "split") if wanted.get(name, 1) > 1]
    if not any(demand.totals) and not demand.sweep:
        for items in (2, 4, 8, 16, 32):
            yield _shaped(demand, wanted, block, "memory", ("never", ceil(needed, items), False))
    elif len(ways) > 1:
        yield "the parts of a row meet in one way: a cluster, a gang or a split"
    elif not demand.vectors.work.roles.split:
        for meeting in [] if ways == ["split"] else _meetings(demand, wanted, block[0], needed):
            for place in [hold] if hold else _places(demand, meeting[0]):
                yield from _lifetimes(
                    demand, wanted, _shaped(demand, wanted, block, place, meeting)
                )
    elif hold not in (None, "memory"):
        yield from ['a split plan reads its data again, which is hold("memory")'] * (
            ways == ["split"]
        )
    elif ways in ([], ["split"]) and split != 1:
        for unroll in (4, 8):
            yield _shaped(
                demand, wanted, block, "memory", ("split", split or 1, bool(split)), unroll
            )


def _meetings(demand: Demand, wanted: Wanted, threads: int, needed: int) -> list[Meeting]:
    """The ways for a row's parts to meet within one kernel."""
    cluster, gang, device = wanted.get("cluster"), wanted.get("gang"), demand.device
    for meet, parts in (("cluster", cluster), ("gang", gang)):
        if parts and parts > 1:
            return [(meet, parts, True)]
    meetings = [("never", 1, True)]
    if cluster:
        return meetings
    sizes = (2, 3, 4, 6, 8) if not demand.sweep else (2, 4, 8)
    meetings += [("cluster", n, True) for n in sizes if n <= min(needed, device.max_cluster)]
    # A column's gang would take too few channels at a time to use the bus well.
    suits_gang = len(demand.totals) > 1 and threads >= 128 and not demand.column
    if suits_gang and not demand.sweep and not gang:
        counts = (4, 8, 12, 16, 24, 32)
        meetings += [("gang", ceil(needed, n), False) for n in counts if n < needed <= 1024 * n]
    return meetings


def _places(demand: Demand, meet: str) -> list[str]:
    """Where it makes sense to hold the data."""
    holds = not demand.streams
    worth = {
        "registers": holds,
        "shared": holds and demand.held_bytes > 0,
        "memory": not demand.sweep and meet != "gang",
    }
    return [place for place in worth if worth[place]]


def _shaped(
    demand: Demand,
    wanted: Wanted,
    block: Block,
    hold: str,
    meeting: Meeting,
    usual: int | None = None,
) -> Geometry:
    """`usual` is the unroll to take unless another is called for."""
    vectors, (meet, parts, fixed) = demand.vectors, meeting
    items = ceil(ceil(demand.positions, block[2]), parts)
    if vectors.transposes:
        unroll = vectors.width
    elif hold == "registers" or demand.sweep:
        unroll = max(items, wanted.get("unroll", 1))
    elif given := wanted.get("unroll", usual):
        unroll = given
    else:
        unroll = items if items <= 6 else next((n for n in (4, 5, 3, 6) if items % n == 0), 4)
    loops = not demand.bounded and not demand.static and any(demand.totals)
    # A shorter row takes fewer blocks, so that one kernel serves many lengths with none idle.
    shrinks = meet == "cluster" and hold != "memory" and not (demand.static or "cluster" in wanted)
    return Geometry(
        *block,
        unroll,
        max(ceil(items, unroll), 1 + loops),
        hold,
        meet,
        parts,
        fixed and not shrinks,
        prefetch=ceil(unroll, 2) * demand.sweep,
        boundary=vectors.width if vectors.anchor else 1,
    )


def _lifetimes(demand: Demand, wanted: Wanted, g: Geometry) -> list[Geometry | str]:
    """`g` with blocks that take one tile each, or tile after tile."""
    if demand.sweep:
        return [g]
    if g.meet == "gang":
        return ["a gang's blocks take one tile each" if wanted.get("persistent") else g]
    if g.hold != "shared":
        return [
            'only hold("shared") can fetch the next tile ahead' if wanted.get("persistent") else g
        ]
    if "persistent" in wanted:
        return [g._replace(persistent=wanted["persistent"])]
    # Larger clusters do not tile the processors, so no grid of them is just one wave.
    many_tiles = demand.outer * demand.rows >= g.rows * demand.device.processors
    return [g, g._replace(persistent=True)] if g.parts <= 2 and many_tiles else [g]
