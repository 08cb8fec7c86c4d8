"""The row template: neighbouring threads share a row, and load vectors along it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from normc.schedules.geometry import WARP, Geometry, Table, numbered
from normc.schedules.templates.base import Template


class Row(Template):
    NAME = "row"
    VECTORS_ACROSS = False
    LANES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024)
    TILE_UNITS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
    MOST_STACKED_THREADS = 256
    GANG_VECTORS: ClassVar[Sequence[int]] = (4, 8, 12, 16, 24, 32)

    def lanes_within(self, most: int) -> int | None:
        return most // WARP * WARP or None  # whole warps, or else a power of two

    def team(self, g: Geometry) -> int:
        return min(WARP, g.lanes)

    def warp_shape(self, g: Geometry) -> tuple[int, int]:
        return WARP // self.team(g), self.team(g)

    def block_tables(self, g: Geometry) -> list[Table]:
        """A place for each warp's results. A loop over tiles alternates between two copies."""
        warps = (1 + g.persistent) * g.threads // WARP
        return [
            Table(numbered("warps", i), self.work.passes[i].reductions, warps, size)
            for i, size in enumerate(self.aggregates)
            if size and g.lanes > WARP
        ]

    def block_merges(self, g: Geometry) -> float:
        return 1 + math.ceil(math.log2(g.lanes / WARP)) if g.lanes > WARP else 0
