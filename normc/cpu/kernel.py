"""A planned CPU kernel: how its work is cut into jobs, and how each of its passes loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from normc.ir.sizes import Dim, Expr, ceil_div, minimum, mul
from normc.passes.access import Access, Affine, Axis, extent
from normc.passes.task import Term
from normc.schedules.mapping import Axes
from normc.schedules.work import Pass, Work

_SHARE = 1 << 15  # the fewest elements that are worth a thread
_AHEAD = 2048  # the elements by which prefetches lead along a row
_PERIODS = (2, 4)  # these divide every vector's width
_ENDLESS = 1 << 20  # a chunk that seldom interrupts a row


@dataclass(frozen=True)
class Prefetch:
    access: Access
    ahead: Dim | None  # in elements; None takes the next chunk in memory's order


@dataclass(frozen=True)
class Loop:
    """How one pass runs along a row: line after line, and each line chunk by chunk."""

    lines: Axes  # those that count the lines
    line: Axes  # those within one
    lanes: Axes  # those that a vector runs over
    chunk: int  # in steps, each of which takes a vector
    ragged: bool  # a line may end within a vector
    prefetches: tuple[Prefetch, ...]


@dataclass(frozen=True)
class CpuKernel:
    """A job is one outer index, a `band` of rows and a `span` along them. It goes tile by tile."""

    work: Work
    width: int
    tile: int
    band: int
    span: Dim
    parts: Dim
    chunk: int  # the values that a lane adds up before it flushes them into its result
    large: bool  # worth prefetches and unrolling
    pinned_line: Axes  # of the passes that reduce, unless it is empty

    @property
    def template_name(self) -> str:
        return "column" if self.work.mapping.vectors_across else "row"

    def reads_ahead(self, load: Term) -> bool:
        return False  # each pass reads from memory

    @property
    def shares(self) -> Expr:
        """The most threads that it can keep busy."""
        mapping = self.work.mapping
        jobs = mul(extent(mapping.outer), ceil_div(extent(mapping.rows), self.band), self.parts)
        return minimum(jobs, ceil_div(extent(mapping.domain), _SHARE))

    @property
    def has_spare_rows(self) -> bool:
        """Whether the last tile may be short."""
        return not _divides(self.tile, extent(self.work.mapping.rows))

    @property
    def has_spare_lanes(self) -> bool:
        """Whether a tile's rows may end within a vector."""
        rows = extent(self.work.mapping.rows)
        return not (_divides(self.width, rows) and _divides(self.width, self.tile))

    @property
    def loops(self) -> list[Loop]:
        """One for each pass. The CPU's own prefetcher loses track between passes and in columns."""
        plan = self._column_loop if self.work.mapping.vectors_across else self._row_loop
        loops: list[Loop] = []
        for each in self.work.passes:
            loops.append(plan(each, loops))
        return loops

    def _row_loop(self, each: Pass, earlier: Sequence[Loop]) -> Loop:
        along = self.work.mapping.along
        line = (self.pinned_line if each.reductions else ()) or longest_line(each, along)
        cached = {prefetch.access for loop in earlier for prefetch in loop.prefetches}
        wanted = self._streams(each, line) if self.large else []
        return Loop(
            lines=along[: len(along) - len(line)],
            line=line,
            lanes=line,
            # With nothing to add up, the order closest to memory's is best.
            chunk=self.chunk if each.reductions else _ENDLESS,
            ragged=not _divides(self.width, extent(line)),
            prefetches=tuple(Prefetch(a, _AHEAD) for a in wanted if a not in cached),
        )

    def _column_loop(self, each: Pass, earlier: Sequence[Loop]) -> Loop:
        mapping, prefetches = self.work.mapping, []
        chunk = self.chunk if each.reductions else self.chunk // 2
        for access in self._streams(each, mapping.rows):
            stride = access.stride(mapping.along[-1])
            prefetches.append(Prefetch(access, None if stride == self.tile else chunk * stride))
        return Loop((), mapping.along, mapping.rows, chunk, False, tuple(prefetches))

    def _streams(self, each: Pass, lanes: Axes) -> list[Access]:
        """The full-size operands of a pass that it moves as whole vectors."""
        domain = self.work.mapping.domain
        full = (a for a in dict.fromkeys(each.accesses) if a.axes == domain and not a.lookup)
        return [access for access in full if is_dense(access, lanes)]


def longest_line(each: Pass, along: Axes) -> Axes:
    """The innermost of `along`, as far out as every operand of a pass steps evenly or repeats."""
    suffixes = (along[k:] for k in range(len(along) + 1))
    return next(
        s for s in suffixes if all(len(a.runs(s)) <= 1 or repeats(a, s) for a in each.affines)
    )


def repeats(affine: Affine, line: Sequence[Axis]) -> bool:
    """Whether its lanes lie alike in every vector of a line, as when neighbours swap places."""
    runs = affine.runs(line)
    return len(runs) == 2 and runs[1][0] in _PERIODS


def is_dense(access: Access, space: Sequence[Axis]) -> bool:
    looked_up = access.lookup and not access.lookup.index.axes.isdisjoint(space)
    return not looked_up and not access.tiling and access.runs(space) == [(extent(space), 1)]


def _divides(divisor: int, size: Dim) -> bool:
    return isinstance(size, int) and size % divisor == 0
