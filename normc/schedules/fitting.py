"""Fits a geometry to the device: its limits, and how many blocks are resident."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from normc.schedules.expr import ceil
from normc.schedules.geometry import MAX_REGISTERS, WARP, Demand, Geometry
from normc.schedules.roles import MOST_COLLECTED

Wanted = Mapping[str, Any]  # a schedule's directives

# As measured on Hopper: no more clustered blocks share a processor, and larger gangs meet slowly.
_MAX_RESIDENT = {"cluster": 8, "gang": 3}
_MAX_UNROLL = 64
_REGISTERS = 1 << 16  # of a processor, in four equal files


def fitted(demand: Demand, wanted: Wanted, g: Geometry) -> Geometry | str:
    """`g` with as many resident blocks as fit, or the limit that it breaks, if it has a name."""
    if limit := _broken_limit(demand, g):
        return limit
    found = _sized(demand, wanted, g)
    if demand.can_borrow(g):
        lean = _sized(demand, wanted, g._replace(borrows=True))
        if isinstance(found, str) or (
            isinstance(lean, Geometry) and lean.resident > found.resident
        ):
            found = lean
    if found in demand.spilled and isinstance(found, Geometry) and "resident" not in wanted:
        return _roomier(demand, wanted, g, found)
    return found


def _roomier(demand: Demand, wanted: Wanted, g: Geometry, found: Geometry) -> Geometry | str:
    """With fewer resident blocks than have spilled, so that each thread has more registers."""
    fewer: Geometry | str = found
    while isinstance(fewer, Geometry) and fewer in demand.spilled and fewer.resident > 1:
        fewer = fitted(demand, {**wanted, "resident": fewer.resident - 1}, g)
    return fewer


def _broken_limit(demand: Demand, g: Geometry) -> str:
    device = demand.device
    if g.meet == "cluster" and g.parts > device.max_cluster:
        return f"{device.chip} has clusters of at most {device.max_cluster} block(s)"
    if g.hold == "registers" or demand.sweep:
        sums = sum(demand.swept) // 4 * demand.vectors.width
        data = g.unroll * g.batches * max(demand.held_words * (g.hold == "registers"), sums)
        if data > device.held_words or g.batches > 1 or g.unroll > _MAX_UNROLL:
            return f"a thread would keep {data} registers of data; the limit is {device.held_words}"
    if demand.sweep and g.meet == "gang":
        return "a block that sums over rows keeps to one part of them, and a gang's blocks do not"
    if demand.sweep and g.parts > 1 and g.rows > 1:
        return "a block that sums over rows takes either several rows or part of one"
    return ""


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
        device.shared_per_processor // (ceil(tables + held, 128) * 128 + 1024),
    )
    if wanted.get("resident", 1) > room:
        return f"threads and shared memory leave room for {room} such block(s) on a processor"

    def settled(g: Geometry) -> Geometry:
        registers = min(ceil(demand.registers(g), 8) * 8, MAX_REGISTERS + 1)
        warps = _REGISTERS // 4 // (registers * WARP) * 4
        most = max(min(room, warps // (g.threads // WARP)), 1)
        return g._replace(resident=wanted.get("resident", most))

    g = settled(g)
    if demand.weight_words and (g.hold == "registers" or demand.sweep):
        early = settled(g._replace(early=True))
        registers = demand.registers(early)
        roomy = registers < 200 and registers * g.threads * early.resident <= _REGISTERS
        one_wave = demand.outer * ceil(demand.rows, g.rows) * g.parts <= demand.capacity(early)
        g = early if roomy and (one_wave or demand.sweep) else g
    parts, _, _ = demand.grid(g, demand.outer, demand.rows, demand.positions)
    assert isinstance(parts, int)
    if g.meet == "gang" and parts > demand.capacity(g):
        return (
            f"a gang is fast only if the GPU can hold it, and it holds {demand.capacity(g)} blocks"
        )
    if g.meet == "split" and parts == 1:
        return ""  # the rows are too short or too many to split
    if demand.vectors.work.roles.collected and parts > MOST_COLLECTED:
        return ""  # the plan with a combine kernel takes that many
    if g.meet == "split":
        g = g._replace(batches=ceil(demand.positions, g.lanes * g.unroll * parts))
    return g._replace(parts=parts)
