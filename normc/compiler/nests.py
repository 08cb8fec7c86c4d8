"""A planned kernel as a loop nest: how each axis is dealt out to the hardware."""

from __future__ import annotations

from collections.abc import Iterator

from normc.compiler.variant import Loop, Nest
from normc.ir.sizes import ceil_div, mul
from normc.passes.access import extent
from normc.schedules.geometry import WARP
from normc.schedules.kernel import Kernel
from normc.schedules.planner import Position
from normc.schedules.shape_env import ShapeEnv

_SHARING = {"cluster": "cluster", "gang": "grid, as a gang", "split": "grid, as a split"}


def nest(position: Position, kernel: Kernel, env: ShapeEnv) -> Nest:
    mapping = kernel.work.mapping
    spaces = {"outer": mapping.outer, "rows": mapping.rows, "along": mapping.along}
    axes = ((name, tuple(env.expanded(a.size) for a in own)) for name, own in spaces.items() if own)
    loops = (*_blocks(kernel), *_threads(kernel), *_within_thread(kernel))
    expanded = tuple(loop._replace(extent=env.expanded(loop.extent)) for loop in loops)
    return Nest(position.region, position.index, kernel.exact, tuple(axes), expanded)


def _blocks(kernel: Kernel) -> Iterator[Loop]:
    g, mapping = kernel.geometry, kernel.work.mapping
    outer, tiles = extent(mapping.outer), ceil_div(extent(mapping.rows), g.rows)
    parts = Loop("along", kernel.parts, _SHARING.get(g.merge_via, "grid"))
    if not g.persistent:
        yield from (Loop("outer", outer, "grid"), Loop("rows", tiles, "grid"), parts)
    elif mapping.sums_rows:
        yield from (Loop("outer", outer, "grid"), Loop("rows", kernel.workers, "grid"), parts)
        yield Loop("rows", ceil_div(tiles, kernel.workers), "serial")
    else:
        axis = "outer, rows" if mapping.outer else "rows"
        yield from (Loop(axis, kernel.sets, "grid"), parts)
        yield Loop(axis, ceil_div(mul(outer, tiles), kernel.sets), "serial")


def _threads(kernel: Kernel) -> Iterator[Loop]:
    """Neighbouring threads take neighbouring vectors, so the vectors' axis is the inner one."""
    g = kernel.geometry
    axes = [("rows", g.rows // kernel.template.thread_rows), ("along", g.lanes)]
    (outer, many), (inner, few) = axes[::-1] if kernel.work.mapping.vectors_across else axes
    if few % WARP == 0:
        yield from (Loop(outer, many, "warps"), Loop(inner, few // WARP, "warps"))
        yield Loop(inner, WARP, "lanes")
    elif WARP % few == 0:
        yield Loop(outer, ceil_div(many * few, WARP), "warps")
        yield from (Loop(outer, min(many, WARP // few), "lanes"), Loop(inner, few, "lanes"))
    else:
        yield from (Loop(outer, many, "warps and lanes"), Loop(inner, few, "warps and lanes"))


def _within_thread(kernel: Kernel) -> Iterator[Loop]:
    yield Loop("pass", len(kernel.work.passes), "serial")
    yield Loop("along", kernel.chunks, "serial")
    yield Loop("along", kernel.geometry.unroll, "serial, unrolled")
    across = kernel.work.mapping.vectors_across
    yield Loop("rows" if across else "along", kernel.vectors.width, "vector")
