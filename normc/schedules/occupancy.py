"""Fits a geometry to the device: its limits, and how many blocks are resident on an SM."""

from __future__ import annotations

from normc.ir.sizes import ceil_div
from normc.schedules.geometry import MAX_REGISTERS, SM_REGISTERS, WARP, Geometry, Wanted
from normc.schedules.machine import SCHEDULERS
from normc.schedules.mapping import MOST_INLINE_PARTS
from normc.schedules.templates.base import Template

# As measured on Hopper: no more clustered blocks share an SM, and larger gangs merge slowly.
_MAX_RESIDENT = {"cluster": 8, "gang": 3}


def fitted(template: Template, wanted: Wanted, g: Geometry) -> Geometry | str:
    """`g` with as many resident blocks as fit, or the limit that it breaks, if it has a name."""
    if limit := template.broken_limit(g):
        return limit
    found = _sized(template, wanted, g)
    if leaner := template.leaner(g):
        lean = _sized(template, wanted, leaner)
        if isinstance(found, str) or (not isinstance(lean, str) and _room(lean) > _room(found)):
            found = lean
    if "resident" not in wanted:
        # With fewer resident blocks than have spilled, each thread has more registers.
        while isinstance(found, Geometry) and found in template.spilled and found.resident > 1:
            found = fitted(template, {**wanted, "resident": found.resident - 1}, g)
    return found


def _room(g: Geometry) -> tuple[int, int]:
    return g.resident, g.window


def _windowed(template: Template, g: Geometry) -> Geometry:
    """With as many chunks as shared memory takes, if it can work on one and fetch another."""
    spare = template.device.shared_per_block - template.shared_bytes(g)[0]
    window = min(spare // template.chunk_bytes(g), g.chunks)
    return g._replace(window=window) if window > 1 else g


def _sized(template: Template, wanted: Wanted, g: Geometry) -> Geometry | str:
    device = template.device
    if template.fills_sm(g, g.unroll * g.chunks):
        g = _windowed(template, g)
    tables, held = template.shared_bytes(g)
    assert isinstance(held, int)
    if tables + held > device.shared_per_block:
        limit = f"{device.chip} gives {device.shared_per_block}"
        return f"a block would need {tables + held} bytes of shared memory, and {limit}"
    room = min(
        _MAX_RESIDENT.get(g.merge_via, 32 if device.threads_per_sm == 2048 else 16),
        device.threads_per_sm // g.threads,
        device.shared_per_sm // (ceil_div(tables + held, 128) * 128 + 1024),
    )
    if wanted.get("resident", 1) > room:
        return f"threads and shared memory leave room for {room} such block(s) on an SM"

    def settled(g: Geometry) -> Geometry:
        registers = min(ceil_div(template.registers(g), 8) * 8, MAX_REGISTERS + 1)
        # Each scheduler has its own share of the registers.
        warps = SM_REGISTERS // SCHEDULERS // (registers * WARP) * SCHEDULERS
        most = max(min(room, warps // (g.threads // WARP)), 1)
        return g._replace(resident=wanted.get("resident", most))

    g = settled(g)
    if template.weight_words and template.unrolls_fully(g):
        preloading = settled(g._replace(preloads=True))
        g = preloading if _worth_preloading(template, preloading) else g
    launched = template.launched(g)
    if g.merge_via == "gang" and launched.parts > (most := template.capacity(g)):
        return f"a gang is fast only if the GPU can hold it, and it holds {most} blocks"
    if g.merge_via == "gang" and g.window and not g.fixed and launched.parts != g.parts:
        return ""  # a gang with a window is one wave, and another candidate has that many parts
    if g.merge_via == "split" and launched.parts == 1:
        return ""  # the rows are too short or too many to split
    if template.work.mapping.merges_inline and launched.parts > MOST_INLINE_PARTS:
        return ""  # the plan with a combine kernel takes that many
    return launched if g.merge_via == "split" else g._replace(parts=launched.parts)


def _worth_preloading(template: Template, g: Geometry) -> bool:
    """It takes registers, and pays only where no other block could hide the weights' latency."""
    registers = template.registers(g)
    roomy = registers < 200 and registers * g.threads * g.resident <= SM_REGISTERS
    one_wave = template.outer * ceil_div(template.rows, g.rows) * g.parts <= template.capacity(g)
    return roomy and (one_wave or g.persistent)
