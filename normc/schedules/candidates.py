"""The geometries worth considering for a kernel, within a schedule's directives."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from normc.passes.task import extent
from normc.schedules.geometry import MAX_REGISTERS, WARP, Demand, Geometry

Wanted = Mapping[str, Any]  # a schedule's directives

_LANES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024)
_MULTIPLES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 64, 128, 256)
# As measured on Hopper: no more clustered blocks share a processor, and larger gangs meet slowly.
_MAX_RESIDENT = {"cluster": 8, "gang": 3}
_MAX_UNROLL, _MAX_SHIFTED = 16, 8
_SAMPLING = 5


def _ceil(top: int, bottom: int) -> int:
    return -(-top // bottom)


def candidates(demand: Demand, wanted: Wanted, first: bool) -> Iterator[Geometry | str]:
    """A `first` sample of the geometries, or the rest. For an illegal one, the limit it breaks."""
    for number, block in enumerate(dict.fromkeys(_blocks(demand, wanted))):
        if (number % _SAMPLING == 0) != first:
            continue
        if isinstance(block, str):
            yield block
            continue
        for geometry in dict.fromkeys(_walks(demand, wanted, *block)):
            if isinstance(geometry, str):
                yield geometry
                continue
            g = _fitted(demand, wanted, geometry)
            while (
                isinstance(g, Geometry)
                and g in demand.spilled
                and g.resident > wanted.get("resident", 1)
            ):
                g = _fitted(demand, {**wanted, "resident": g.resident - 1}, geometry)
            yield g


def _blocks(demand: Demand, wanted: Wanted) -> Iterator[tuple[int, int, int] | str]:
    """Each (threads, rows, lanes)."""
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
    for rows in [asked] if asked else [unit * m for m in _MULTIPLES]:
        waste = _ceil(demand.rows, rows) * rows / demand.rows
        if (
            not asked
            and rows > unit
            and (waste > 1.3 or (not demand.column and rows // unit & rows // unit - 1))
        ):
            continue
        across = rows // width
        choices = [n for n in _LANES if fewest <= n and n * across <= (threads or limit)]
        choices = [
            n for n in choices if (n % 5 if demand.column else n % WARP == 0 or WARP % n == 0)
        ]
        if demand.column:
            choices = [threads // across] if threads and choices else choices
        elif threads:
            choices = [n for n in range(WARP, threads // across + 1, WARP)][-1:] or choices[-1:]
        if not choices:
            yield f"{rows} rows need {across * fewest} threads, and a block has {threads or limit}"
        for lanes in choices:
            total = threads or _ceil(lanes * across, WARP) * WARP
            if (
                threads
                or asked
                or lanes == choices[0] == choices[-1]
                or _sensible(demand, total, rows > unit, lanes, choices[0])
            ):
                yield total, rows, lanes


def _sensible(demand: Demand, threads: int, stacked: bool, lanes: int, fewest: int) -> bool:
    if lanes > fewest and lanes >= 2 * demand.positions:
        return False
    if not demand.static and demand.positions > 256:  # few choices, so that sizes share kernels
        return (
            not stacked
            if threads > 512
            else 128 <= threads <= 320 or (lanes == fewest and not stacked)
        )
    if stacked and not demand.column:
        return 64 <= threads <= (512 if demand.sweep else 256)
    return threads >= 64 or not stacked


def _walks(
    demand: Demand, wanted: Wanted, threads: int, rows: int, lanes: int
) -> Iterator[Geometry | str]:
    vectors, device = demand.vectors, demand.device
    roles, passes = vectors.work.roles, len(vectors.work.passes)
    needed = _ceil(demand.positions, lanes)  # vectors for each thread, if one block takes the row
    forced = vectors.width if vectors.transposes else wanted.get("unroll")

    def shaped(
        hold: str, meet: str, parts: int, fixed: bool, unroll: int | None = None
    ) -> Geometry:
        items = _ceil(needed, parts)
        if hold == "registers" or roles.sweep:
            unroll = forced if vectors.transposes else max(items, forced or 1)
        elif not (unroll := forced or unroll):
            fitting = (n for n in (4, 5, 3, 6) if items % n == 0)
            few = demand.static or demand.positions <= 256
            unroll = 4 if not few else items if items <= 6 else next(fitting, 4)
        assert unroll is not None
        loops = not demand.bounded and not demand.static and any(demand.totals)
        batches = max(_ceil(items, unroll), 1 + loops)
        boundary = vectors.width if vectors.anchor else 1
        return Geometry(
            threads,
            rows,
            lanes,
            unroll,
            batches,
            hold,
            meet,
            parts,
            fixed,
            persistent=meet == "gang" and not roles.sweep,
            prefetch=_ceil(unroll, 2) * roles.sweep,
            boundary=boundary,
        )

    if not any(demand.totals) and not roles.sweep:
        for items in (2, 4, 8, 16, 32) if demand.static else (8 if demand.column else 4,):
            yield shaped(
                "memory", "never", _ceil(needed, items), False, None if demand.static else 4
            )
        return
    hold, cluster, gang, split = (wanted.get(k) for k in ("hold", "cluster", "gang", "split"))
    if sum((n or 1) > 1 for n in (cluster, gang, split)) > 1:
        yield "the parts of a row meet in one way: a cluster, a gang or a split"
    elif roles.split:
        if hold not in (None, "memory") and (split or 1) > 1:
            yield 'a split plan reads its data again, which is hold("memory")'
        elif hold in (None, "memory") and (cluster or 1) == 1 == (gang or 1) and split != 1:
            for unroll in (4, 8) if demand.static else (4,):
                yield shaped("memory", "split", split or 1, bool(split), unroll)
    elif (split or 1) == 1:
        meetings = [("never", 1, True)] if (cluster or 1) == 1 == (gang or 1) else []
        if (gang or 1) == 1:
            sizes = (
                [cluster]
                if cluster
                else [
                    n
                    for n in ((2, 3, 4, 6, 8) if demand.static and not roles.sweep else (2, 4, 8))
                    if n <= min(needed, device.max_cluster)
                ]
            )
            meetings += [("cluster", n, True) for n in sizes if n > 1]
        if gang:
            meetings += [("gang", gang, True)] * (gang > 1)
        elif (
            not cluster
            and passes > 1
            and threads >= 128
            and device.cooperative
            and not demand.column
        ):
            # A column's gang would take too few channels at a time to use the bus well.
            counts = (1, 2, 3, 4) if roles.sweep else (4, 8, 12, 16, 24, 32)
            meetings += [
                ("gang", _ceil(needed, n), False) for n in counts if n < needed <= 1024 * n
            ]
        for meeting in meetings:
            for place in [hold] if hold else ("registers", "shared", "memory"):
                if hold or _worth_holding(demand, place, meeting[0], passes):
                    g = shaped(place, *meeting)
                    if place != "shared" or roles.sweep or g.persistent:
                        refused = wanted.get("persistent") and not (roles.sweep or g.persistent)
                        yield 'only hold("shared") can fetch the next tile ahead' if refused else g
                        continue
                    # Larger clusters do not tile the processors, so no grid is just one wave.
                    ways = (
                        [wanted["persistent"]]
                        if "persistent" in wanted
                        else [False, True][: 1 + (g.parts <= 2)]
                    )
                    yield from (g._replace(persistent=way) for way in ways)


def _worth_holding(demand: Demand, place: str, meet: str, passes: int) -> bool:
    if place == "memory":
        return not demand.sweep and meet != "gang"
    if place == "registers":
        return (passes > 1 or demand.sweep) and (
            demand.static or demand.positions <= 256 or demand.sweep
        )
    return (passes > 1 or demand.sweep) and demand.held_bytes > 0


def _fitted(demand: Demand, wanted: Wanted, g: Geometry) -> Geometry | str:
    """`g` with as many resident blocks as fit, or the limit that it breaks."""
    device, width = demand.device, demand.vectors.width
    if g.meet == "cluster" and g.parts > device.max_cluster:
        return f"{device.chip} has clusters of at most {device.max_cluster} block(s)"
    if g.hold == "registers" or demand.sweep:
        data = (
            g.unroll
            * g.batches
            * max(demand.held_words * (g.hold == "registers"), sum(demand.swept) // 4 * width)
        )
        if data > device.held_words or g.batches > 1 or g.unroll > 4 * _MAX_UNROLL:
            return f"a thread would keep {data} registers of data; the limit is {device.held_words}"
    few_lanes = (
        not demand.column
        and g.lanes < 128
        and g.unroll * g.batches > _MAX_SHIFTED
        and not demand.streams
    )
    if few_lanes and not wanted and "shifted" in demand.vectors.kinds.values() and demand.static:
        return ""  # shifting so many vectors in one thread is slower than the model expects
    if demand.sweep and g.parts > 1 and g.rows > 1:
        return "a block that sums over rows takes either several rows or part of one"
    if (
        g.persistent
        and g.meet != "gang"
        and "persistent" not in wanted
        and demand.outer * demand.rows < g.rows * device.processors
    ):
        return ""  # too few tiles for a block to take several
    if demand.can_borrow(g) and not g.borrows:
        plain, borrowing = (_sized(demand, wanted, x) for x in (g, g._replace(borrows=True)))
        if isinstance(plain, str) or (
            isinstance(borrowing, Geometry) and borrowing.resident > plain.resident
        ):
            return borrowing
        return plain
    return _sized(demand, wanted, g)


def _sized(demand: Demand, wanted: Wanted, g: Geometry) -> Geometry | str:
    device = demand.device
    tables, held = demand.shared(g)
    assert isinstance(held, int)
    if tables + held > device.shared_per_block:
        limit = f"{device.chip} gives {device.shared_per_block}"
        return f"a block would need {tables + held} bytes of shared memory, and {limit}"
    room = min(
        _MAX_RESIDENT.get(g.meet, 32 if device.threads_per_processor == 2048 else 16),
        device.threads_per_processor // g.threads,
        device.shared_per_processor // (_ceil(tables + held, 128) * 128 + 1024),
    )
    if wanted.get("resident", 1) > room:
        return f"threads and shared memory leave room for {room} such block(s) on a processor"

    def resident(g: Geometry) -> int:
        registers = min(_ceil(demand.registers(g), 8) * 8, MAX_REGISTERS + 1)
        return wanted.get("resident") or max(
            min(room, 512 // registers * 4 // (g.threads // WARP)), 1
        )

    g = g._replace(resident=resident(g))
    if demand.weight_words and (g.hold == "registers" or demand.sweep):
        early = g._replace(early=True)
        early = early._replace(resident=resident(early))
        one_wave = demand.outer * _ceil(demand.rows, g.rows) * g.parts <= demand.capacity(early)
        roomy = (
            demand.registers(early) * g.threads * early.resident <= 65536
            and demand.registers(early) < 200
        )
        g = early if roomy and (one_wave or demand.sweep) else g
    parts, _, sets = demand.grid(g, demand.outer, demand.rows, demand.positions)
    assert isinstance(parts, int) and isinstance(sets, int)
    if g.meet == "gang" and not 0 < sets * parts <= demand.capacity(g):
        return f"a gang must be resident all at once, and {demand.capacity(g)} such blocks are"
    if g.meet == "split" and parts == 1:
        return ""  # the rows are too short or too many to split
    if g.meet == "split":
        g = g._replace(batches=_ceil(demand.positions, g.lanes * g.unroll * parts))
    return g._replace(parts=parts)
