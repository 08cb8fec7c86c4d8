"""Chooses a task's next CPU kernel. The thread count plays no part, so it cannot change bits."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from normc.cpu.kernel import CpuKernel, is_dense, longest_line
from normc.ir.sizes import ceil_div
from normc.passes.access import Axis, extent
from normc.passes.picks import without_picks
from normc.passes.task import Task
from normc.schedules.invariance import order_of
from normc.schedules.mapping import AxisMapping, mappings
from normc.schedules.shape_env import ShapeEnv
from normc.schedules.work import Pass, Work, assign_work

# In elements.
_ROW_TILE = 1 << 12  # stays in the L1 between passes
_COLUMN_TILE = 1 << 16  # stays in the L2
_PART = 1 << 16  # of a row that is split
_LARGEST_JOB = 1 << 20  # past this nothing stays in a core's cache, so a split costs nothing

_MAX_TILE_ROWS = 1024  # their tables are on the stack
_INVARIANT_TILE = 128  # stands in for a column's tile, where that must not decide bits
_FEWEST_JOBS = 8
# In vector operations.
_MEMORY_COST, _LANE_COST, _LINE_COST, _REDUCTION_COST, _LAUNCH_COST = 4, 4, 16, 40, 4000


@dataclass(frozen=True)
class CpuChooser:
    env: ShapeEnv
    width: int  # lanes in a vector
    batch_invariant: bool

    def choose(self, task: Task) -> CpuKernel:
        task = without_picks(task)
        order = order_of(task, self.env) if self.batch_invariant and task.reduces else None
        ways = [(order.task, r) for r in order.mappings()] if order else mappings(task, self.env)
        assigned = ((staged, assign_work(staged, mapping)) for staged, mapping in ways)
        found = [(staged, work) for staged, work in assigned if self._is_viable(work)]
        rank = self._is_split_wrongly if order else self._cost
        staged, work = min(found, key=lambda option: rank(option[1]))
        mapping, (tile, band, span) = work.mapping, self._geometry(work)
        length = extent(mapping.along)
        parts = self.env.define("parts", ceil_div(length, span)) if span else 1
        bands = self.env.define("bands", ceil_div(extent(mapping.rows), band))
        work = assign_work(staged, mapping, bands if mapping.sums_rows else parts)
        # A column's chunk and the prefetched next one share the L1. The chunk decides bits.
        chunk = min(max(_power_below(_ROW_TILE // 2 // self._across(tile)), 8), 32)
        chunk = chunk if mapping.vectors_across else 32
        large = not self.env.at_most(extent(mapping.domain), _LARGEST_JOB)
        pinned = order.line() if order else ()
        return CpuKernel(work, self.width, tile, band, span or length, parts, chunk, large, pinned)

    def _across(self, tile: int) -> int:
        """A column's tile, for the choices that decide bits."""
        return _INVARIANT_TILE if self.batch_invariant else tile

    def _count(self, axes: Iterable[Axis]) -> int:
        """Symbolic sizes are rounded up coarsely, so that few variants serve them all."""
        return self.env.bound(extent(axes), base=4)

    def _is_viable(self, work: Work) -> bool:
        return not work.idle and self._count(work.mapping.unit) <= _MAX_TILE_ROWS

    def _geometry(self, work: Work) -> tuple[int, int, int]:
        """The rows of a tile and of a band, and the span of a part: 0 for the whole row."""
        mapping = work.mapping
        rows, length, unit = map(self._count, (mapping.rows, mapping.along, mapping.unit))
        if not mapping.vectors_across:
            tile = unit * _power_below(min(_ROW_TILE // length, 4 * self.width) // unit)
        else:
            whole = math.lcm(unit, self.width)
            unit = whole if whole <= _MAX_TILE_ROWS else unit
            wanted = min(max(_COLUMN_TILE // length, 8 * self.width), _MAX_TILE_ROWS)
            tile = rows if rows <= _MAX_TILE_ROWS else unit * _power_below(wanted // unit)
        tile = min(tile, rows)
        # A band's sums over its rows are one chain, and one more partial result to merge.
        band = max(tile, min(max(_power_below(rows // 32), 16), 256)) if mapping.sums_rows else tile
        band = math.ceil(band / tile) * tile
        if not mapping.split and work.task.reduces:
            return tile, band, 0
        across = self._across(tile) if mapping.vectors_across else 1
        span = max(_power_below(_PART // across), 256)
        return tile, band, span if mapping.split or length > span else 0

    def _row_cost(self, each: Pass, mapping: AxisMapping, tile: int) -> float:
        """Of one pass along one row."""
        column = mapping.vectors_across
        space = mapping.rows if column else longest_line(each, mapping.along)
        run = tile if column else self._count(space)
        moved = [a for a in each.accesses if column or not a.axes.isdisjoint(space)]
        strided = sum(not (is_dense(a, space) or a.axes.isdisjoint(space)) for a in moved)
        step = sum(column or not term.axes.isdisjoint(space) for term in each.terms)
        step += _MEMORY_COST * len(moved) + _LANE_COST * strided * min(run, self.width)
        runs, vectors = self._count(mapping.along) / run, math.ceil(run / self.width)
        return runs * (vectors * step + _LINE_COST * (not column))

    def _cost(self, work: Work) -> float:
        mapping, width = work.mapping, self.width
        outer, rows, length = map(self._count, (mapping.outer, mapping.rows, mapping.along))
        tile, band, span = self._geometry(work)
        parts, bands = math.ceil(length / (span or length)), math.ceil(rows / band)
        if mapping.split and parts == 1:
            return math.inf
        cost = outer * rows * sum(self._row_cost(each, mapping, tile) for each in work.passes)
        reductions = sum(len(each.reductions) for each in work.passes)
        in_groups: float = sum(map(len, work.group_reductions.values()))
        in_groups *= 1 + width / self._count(mapping.group)
        reductions *= width if not mapping.vectors_across else 1
        cost += outer * rows * parts * (reductions + in_groups) * _REDUCTION_COST / width
        elements = outer * rows * length
        wanted = max(min(elements / _PART, _FEWEST_JOBS), elements / _LARGEST_JOB)
        cost *= max(wanted / (outer * bands * parts), 1)
        # What is left for later kernels: each small value goes through memory lane by lane.
        for term in work.rest.terms:
            count = self._count(term.axes - {work.part})
            count *= (bands if mapping.sums_rows else parts) if work.part in term.axes else 1
            sent = term.op == "load" and term.attr.buffer.slot is None and not mapping.sums_rows
            cost += count * (
                _LANE_COST if sent else (1 + 3 * _MEMORY_COST * (term.op == "load")) / width
            )
        for store in work.rest.stores:
            cost += self._count(store.access.axes) * _MEMORY_COST / width
        return cost + _LAUNCH_COST * (bool(work.rest.stores) + work.rest.reduces)

    def _is_split_wrongly(self, work: Work) -> bool:
        """Going by the length of a row, which does not change with the batch."""
        mapping = work.mapping
        longest = _LARGEST_JOB if not mapping.vectors_across else _LARGEST_JOB // _INVARIANT_TILE
        return mapping.split == self.env.at_most(extent(mapping.along), longest)


def _power_below(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)
