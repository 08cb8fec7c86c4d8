"""The persistent template: the row template in a loop over tiles, with sums over the rows.

One wave of blocks takes all the rows. Each thread keeps to its own places along them, so it can
sum those over the rows in registers. That gives a row norm's dx and dweight from one read.
"""

from __future__ import annotations

from functools import cached_property

from normc.ir.sizes import Expr, ceil_div, floor_div, maximum, minimum, mul
from normc.schedules.geometry import Geometry, Grid, Wanted
from normc.schedules.mapping import AxisMapping
from normc.schedules.templates.row import Row

_STAGES = 2  # of the pipeline in shared memory: this tile and the next


class Persistent(Row):
    NAME = "persistent"
    MOST_STACKED_THREADS = 512
    CLUSTER_SIZES = (2, 4, 8)
    GANG_VECTORS = ()

    @classmethod
    def applies(cls, mapping: AxisMapping) -> bool:
        return mapping.sums_rows and not mapping.vectors_across

    def holds(self) -> list[str]:
        return [place for place in super().holds() if place != "memory"]

    def unrolls_fully(self, g: Geometry) -> bool:
        return True

    def variations(self, g: Geometry, wanted: Wanted) -> list[Geometry | str]:
        return [g._replace(persistent=True)]

    def broken_limit(self, g: Geometry) -> str | None:
        if limit := super().broken_limit(g):
            return limit
        if g.merge_via == "gang":
            return "a block that sums over rows keeps to one part of them, and a gang's do not"
        if g.parts > 1 and g.rows > 1:
            return "a block that sums over rows takes either several rows or part of one"
        return None

    @cached_property
    def _sum_sizes(self) -> list[int]:
        return [term.type.itemsize for term in self.work.column_sums]

    @cached_property
    def _sum_words(self) -> int:
        return sum(self._sum_sizes) // 4 * self.vectors.width

    def kept_words(self, g: Geometry) -> int:
        return max(super().kept_words(g), self._sum_words)

    def registers(self, g: Geometry) -> int:
        return super().registers(g) + g.unroll * self._sum_words

    def prefetches(self, g: Geometry) -> int:
        """The vectors of each operand of a later tile that a thread asks the L2 for."""
        return ceil_div(g.unroll, 2)

    def gathered_bytes(self, g: Geometry) -> int:
        """The shared memory through which the sums leave, or 0 if threads store their own."""
        ragged = self.vectors.ragged
        if g.rows == 1 and not (ragged and g.merge_via == "none"):
            return 0
        return g.rows * (self.span(g) + 2 * ragged * self.step) * max(self._sum_sizes)

    def pipelined(self, g: Geometry) -> bool:
        return g.hold == "shared"

    def held_memory(self, g: Geometry, chunks: Expr) -> Expr:
        return maximum(super().held_memory(g, _STAGES), self.gathered_bytes(g))

    def grid(self, g: Geometry, outer: Expr, rows: Expr, positions: Expr) -> Grid:
        tiles, boundary = ceil_div(rows, g.rows), self.vectors.boundary
        parts = self.parts(g, mul(outer, tiles), positions)
        # A thread's ragged rows all start alike if they are a multiple of the boundary apart.
        unit = boundary // min(g.rows & -g.rows, boundary)
        wave = mul(maximum(floor_div(self.capacity(g), mul(outer, parts, unit)), 1), unit)
        workers = minimum(tiles, wave)
        return Grid(parts, mul(outer, workers), workers)
