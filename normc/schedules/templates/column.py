"""The column template: a thread keeps one vector of neighbouring rows, as suits channels-last."""

from __future__ import annotations

from functools import cached_property

from normc.ir.sizes import Expr, ceil_div, maximum
from normc.passes.task import Term
from normc.schedules.geometry import WARP, Geometry, Grid, Table, Wanted, team_of
from normc.schedules.mapping import AxisMapping
from normc.schedules.templates.base import Template


class Column(Template):
    """Its gangs are one wave. Smaller ones would take too few channels to use the bus well."""

    NAME = "column"
    VECTORS_ACROSS = True
    LANES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
    TILE_UNITS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 64, 128, 256)
    MOST_STACKED_THREADS = 1024

    @classmethod
    def applies(cls, mapping: AxisMapping) -> bool:
        return mapping.vectors_across

    def variations(self, g: Geometry, wanted: Wanted) -> list[Geometry | str]:
        return [g] if self.work.column_sums else super().variations(g, wanted)

    def broken_limit(self, g: Geometry) -> str | None:
        if self.work.column_sums and WARP % (g.rows // self.vectors.width):
            return "the threads across a tile sum over its rows by shuffles, so must divide a warp"
        return super().broken_limit(g)

    def grid(self, g: Geometry, outer: Expr, rows: Expr, positions: Expr) -> Grid:
        grid = super().grid(g, outer, rows, positions)
        return grid._replace(workers=ceil_div(rows, g.rows)) if self.work.column_sums else grid

    def lanes_within(self, most: int) -> int | None:
        return most

    def team(self, g: Geometry) -> int:
        return team_of(g.threads // g.rows)

    def warp_shape(self, g: Geometry) -> tuple[int, int]:
        width = self.vectors.width
        return WARP * width, max(WARP // (g.rows // width), 1)

    @cached_property
    def broadcasts(self) -> list[list[Term]]:
        """One team works out each row's scalars, and every thread needs those of several rows."""
        work, seen, result = self.work, set[Term](), []
        rows = {*work.mapping.rows}
        for each in work.passes:
            own = (t for t in each.constants if work.levels[t] > (0, 0) or t.axes & rows)
            result.append([term for term in own if term not in seen])
            seen.update(result[-1])
        return result

    def registers(self, g: Geometry) -> int:
        words = super().registers(g) + 12 * (g.hold == "registers")
        words += g.unroll * len(self.work.column_sums)
        if any(self.flush_period(g, i) for i in range(len(self.aggregates))):
            words += max(self.aggregates) // 4 * self.vectors.width
        return words

    def _exchange(self, g: Geometry) -> Table:
        """Every thread's results for each of its rows, padded against bank conflicts."""
        size = max(self.aggregates)
        widest = self.work.passes[self.aggregates.index(size)].reductions
        return Table("exchange", widest, self.vectors.width * (g.threads + 4), size)

    def _exchange_bytes(self, g: Geometry) -> int:
        table = self._exchange(g)
        return table.length * table.itemsize

    def block_tables(self, g: Geometry) -> list[Table]:
        return [self._exchange(g)] if any(self.aggregates) and not g.reuses_held else []

    def leaner(self, g: Geometry) -> Geometry | None:
        held = super().held_memory(g, g.chunks)
        assert isinstance(held, int)
        fits = self.reduces_once and not g.places and held >= self._exchange_bytes(g)
        return g._replace(reuses_held=True) if fits else None

    def held_memory(self, g: Geometry, chunks: Expr) -> Expr:
        held = super().held_memory(g, chunks)
        return maximum(held, self._exchange_bytes(g)) if g.reuses_held else held

    def block_merges(self, g: Geometry) -> float:
        return g.lanes / self.team(g) + self.vectors.width

    def has_large_tiles(self, g: Geometry) -> bool:
        return True

    def block_accesses(self) -> float:
        return 3 * self.vectors.width * sum(self.aggregates) / 4
