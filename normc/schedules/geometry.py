"""A kernel's shape on the GPU, and the shared memory, registers and blocks that it takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from normc.ir import sizes
from normc.ir.dtypes import FLOAT64
from normc.ir.sizes import Dim
from normc.passes.task import Term, extent
from normc.schedules.device import Device
from normc.schedules.expr import Expr, ceil, ceil_div, floor_div, maximum, minimum, mul
from normc.schedules.facts import HUGE, Facts
from normc.schedules.roles import MOST_COLLECTED
from normc.schedules.vectors import Vectors

WARP = 32
MAX_REGISTERS = 255
SPARE_REGISTERS = (0, 0, 8, 24, 56, 120)  # added to the estimate after so many plans have spilled
_TYPICAL_ELEMENTS, _TYPICAL_PARTS = 1 << 24, 256
_LARGEST_GROUP = 1 << 20  # of rows that collect together, so that an index past them stays narrow


class Geometry(NamedTuple):
    """`lanes` threads in each of `parts` blocks walk a row, in `batches` of `unroll` vectors.

    The parts `meet` in a "cluster", in a "gang", in a later kernel ("split"), or "never", which
    covers one block to a row and kernels that reduce nothing.
    """

    threads: int
    rows: int
    lanes: int
    unroll: int
    batches: int  # at most; a kernel that loops takes any number
    hold: str
    meet: str
    parts: int  # at most, unless `fixed`
    fixed: bool  # the number of parts does not follow the sizes
    early: bool = False  # weights are fetched with the data, not where they are used
    resident: int = 1
    persistent: bool = False  # the grid is one resident wave, whose blocks take tile after tile
    borrows: bool = False  # a column's threads exchange totals in the place of the held data
    prefetch: int = 0  # the vectors of each operand that a thread asks the L2 for ahead of time
    boundary: int = 1  # a ragged row's vectors start at a multiple of this many elements


class Collecting(NamedTuple):
    """A tile touches `groups` of `size` rows, for each of which a `team` merges up to `parts`."""

    groups: int
    size: int
    team: int
    parts: int


def team_of(threads: int) -> int:
    """The most of these threads that can merge totals by shuffles."""
    return min(WARP, 1 << threads.bit_length() - 1)


def totals_bytes(reductions: Sequence[Term]) -> int:
    """The size of a struct of these reductions' results. A merge has an operand for each word."""
    word = 8 if any(term.type is FLOAT64 for term in reductions) else 4
    return word * sum(3 if term.op == "moments" else len(term.args) for term in reductions)


@dataclass(frozen=True)
class Demand:
    """What a kernel asks of the GPU, whatever its geometry. Symbolic sizes count as their class."""

    vectors: Vectors
    device: Device
    outer: int
    rows: int
    length: int  # of a row, in elements
    spilled: frozenset[Geometry]  # those that have been built, and found to
    bounded: bool = True  # no call's sizes are larger than these

    @staticmethod
    def of(vectors: Vectors, facts: Facts, device: Device, spilled: frozenset[Geometry]) -> Demand:
        return Demand(vectors, device, 0, 0, 0, spilled).rounded(facts, 2)

    @property
    def elements(self) -> int:
        return self.outer * self.rows * self.length

    @property
    def spaces(self) -> list[Dim]:
        roles = self.vectors.work.roles
        return [extent(axes) for axes in (roles.outer, roles.rows, roles.along)]

    def rounded(self, facts: Facts, base: int) -> Demand:
        """Only the symbols are rounded, so that all the multiples of one size share its classes."""

        def top(size: Dim) -> int:
            symbols = sizes.product(map(sizes.symbol, sizes.symbols(size)))
            return min(math.ceil(sizes.factor(size) * facts.bound(symbols, base)), HUGE)

        outer, rows, length = map(top, self.spaces)
        return replace(self, outer=outer, rows=rows, length=length)

    def thinned(self, elements: int) -> Demand:
        """With only so many elements, taken from its outermost symbolic spaces."""
        counts = [self.outer, self.rows, self.length]
        for i, space in enumerate(self.spaces):
            share = ceil(counts[i] * elements, math.prod(counts))
            counts[i] = max(share, math.ceil(sizes.factor(space)))
        return replace(self, outer=counts[0], rows=counts[1], length=counts[2])

    def typical(self, facts: Facts) -> Demand:
        """For a kernel that serves every size, as if its innermost symbolic space were large."""
        counts = [math.ceil(sizes.factor(space)) for space in self.spaces]
        inner = max(i for i, space in enumerate(self.spaces) if not isinstance(space, int))
        domain = self.vectors.work.roles.domain
        partials = [facts.eventual(axis.size) for axis in domain if axis.partial]
        # A count of parts that falls as the batch grows comes to 1, which tells nothing.
        parts = min(n for n in (*partials, _TYPICAL_PARTS) if n > 1)
        counts[inner] *= parts if partials else max(_TYPICAL_ELEMENTS // math.prod(counts), 1)
        return replace(self, outer=counts[0], rows=counts[1], length=counts[2], bounded=False)

    @cached_property
    def column(self) -> bool:
        return self.vectors.work.roles.template == "column"

    @cached_property
    def sweep(self) -> bool:
        return self.vectors.work.roles.sweep

    @cached_property
    def streams(self) -> bool:
        """Whether it keeps nothing from one vector to the next but totals."""
        return len(self.totals) == 1 and not self.sweep

    @cached_property
    def static(self) -> bool:
        return isinstance(extent(self.vectors.work.roles.along), int)

    @cached_property
    def positions(self) -> int:
        """The vectors that lie along one row."""
        return self.length if self.column else max(self.length // self.vectors.width, 1)

    @cached_property
    def totals(self) -> list[int]:
        return [totals_bytes(walk.reductions) for walk in self.vectors.work.passes]

    @cached_property
    def folds(self) -> list[int]:
        return [totals_bytes(terms) for terms in self.vectors.work.folds.values()]

    @cached_property
    def collected(self) -> int:
        return totals_bytes(self.vectors.work.collects)

    @cached_property
    def spread(self) -> list[int]:
        return [term.type.itemsize for terms in self.vectors.spread for term in terms]

    @cached_property
    def swept(self) -> list[int]:
        return [t.type.itemsize for walk in self.vectors.work.passes for t in walk.sweeps]

    @cached_property
    def held_bytes(self) -> int:
        """One vector of each operand that is held."""
        return self.vectors.bytes_of(self.vectors.heavy)

    @cached_property
    def held_words(self) -> int:
        return sum(max(self.vectors.bytes_of([term]) // 4, 1) for term in self.vectors.heavy)

    @cached_property
    def weight_words(self) -> int:
        return sum(max(self.vectors.bytes_of([t]) // 4, 1) for t in self.vectors.shared_by_rows)

    @cached_property
    def working_words(self) -> int:
        """Registers for indices, the values of a row or channel, and one vector's arithmetic."""
        vectors, width = self.vectors, self.vectors.width
        work, spread = vectors.work, {term for terms in vectors.spread for term in terms}
        scale = 2 if any(term.type is FLOAT64 for term in work.task.terms) else 1
        words = 0
        for walk, totals in zip(work.passes, self.totals, strict=True):
            constants = sum(width if t in spread else t.op != "const" for t in walk.constants)
            sums = totals // 4 * (width if self.column else 1)
            results = (len(walk.stores) + 1) * width * (width // 2 if vectors.transposes else 1)
            arithmetic = min(len(walk.terms), 24) + results // 2
            words = max(words, sums + scale * (constants + arithmetic))
        awkward = sum(kind in ("shifted", "strided") for kind in vectors.kinds.values())
        edges = len(work.streamed) + len(self.swept) + 4 if vectors.ragged else 0
        return 14 + words + self.weight_words + 4 * awkward + edges + 8 * self.sweep

    def team(self, g: Geometry) -> int:
        """The neighbouring threads that work out one row's scalars together."""
        return team_of(g.threads // g.rows) if self.column else min(WARP, g.lanes)

    @cached_property
    def _alike(self) -> int:
        """How many neighbouring rows collect the same partial results."""
        work, size = self.vectors.work, 1
        for axis in reversed(work.roles.rows):
            varies = any(axis in term.axes for term in work.collects)
            if varies or not isinstance(axis.size, int) or size * axis.size > _LARGEST_GROUP:
                break
            size *= axis.size
        return size

    def collecting(self, g: Geometry) -> Collecting:
        size, parts = self._alike, self.vectors.work.collects[0].attr.axis.size
        groups = ceil(g.rows + size - math.gcd(g.rows, size), size)
        team = team_of(g.threads // groups) if size > 1 else self.team(g)
        return Collecting(groups, size, team, parts if isinstance(parts, int) else MOST_COLLECTED)

    @cached_property
    def _flush_values(self) -> list[int]:
        """For each pass, the most values that a running sum takes, or 0 if it has none."""
        ops = ({term.op for term in walk.reductions} for walk in self.vectors.work.passes)
        return [64 if "moments" in kinds else 512 * bool(kinds) for kinds in ops]

    def flush_period(self, g: Geometry, number: int) -> int:
        """After how many batches a thread's running sums go into its totals; 0 for only at the end.

        This bounds how far the sums can drift, and how far the values can be from their pivot.
        """
        values = self._flush_values[number]
        period = max(values // (g.unroll * (1 if self.column else self.vectors.width)), 1)
        period = 1 << period.bit_length() - 1
        unbounded = not self.bounded and not self.static
        return period if values and (unbounded or g.batches > period) else 0

    def registers(self, g: Geometry) -> int:
        """An estimate, which decides how many blocks the compiler is told to leave room for."""
        vectors = self.vectors
        in_flight = 1 if g.hold == "shared" and not vectors.transposes else g.unroll
        words = self.working_words + in_flight * self.held_words
        words += g.unroll * (sum(self.swept) // 4 * vectors.width + g.early * self.weight_words)
        words += 12 * (self.column and g.hold == "registers") + g.unroll * (vectors.width == 1)
        if self.column and any(self.flush_period(g, i) for i in range(len(self.totals))):
            words += max(self.totals) // 4 * vectors.width
        words += 8 * (g.persistent or g.meet == "gang")  # for the loop over tiles or tickets
        return words + 4 * (not self.static) + SPARE_REGISTERS[len(self.spilled)]

    def _exchange(self, g: Geometry) -> int:
        return self.vectors.width * (g.threads + 4) * max(self.totals)

    def can_borrow(self, g: Geometry) -> bool:
        once = self.column and len(self.totals) == 2 and not self.totals[1]
        return once and self.batch_bytes(g) * g.batches >= self._exchange(g)

    @cached_property
    def _row_tables(self) -> dict[str, int]:
        """The tables with an entry for each row of a tile, and an entry's bytes."""
        folds = {f"fold{i}": 2 * size for i, size in enumerate(self.folds)}
        return folds | {f"spread{i}": size for i, size in enumerate(self.spread)}

    def tables(self, g: Geometry) -> dict[str, int]:
        """The bytes of each table in shared memory. Held data comes after them."""
        turns = 2 if self.sweep or g.persistent else 1  # a loop alternates between two copies
        sizes = {}
        if self.column and not g.borrows:
            sizes["exchange"] = self._exchange(g)
        if g.meet == "cluster":
            sizes["signals"] = 16 * len(self.totals)
        if g.meet == "gang":
            sizes["tickets"] = 32
        for i, size in enumerate(self.totals):
            if not self.column and g.lanes > WARP:
                sizes[f"warps{i}"] = turns * g.threads // WARP * size
            if g.meet == "cluster":
                sizes[f"mailbox{i}"] = turns * g.parts * ceil(g.rows * size, 16) * 16
        if self.collected and (shape := self.collecting(g)).size > 1:
            sizes["collected"] = shape.groups * self.collected
        for name, size in self._row_tables.items():
            sizes[name] = g.rows * size
        return {name: ceil(size, 16) * 16 for name, size in sizes.items() if size}

    def gathers(self, g: Geometry) -> bool:
        """Whether a sweep's sums leave through shared memory, where the data was held."""
        return self.sweep and (g.rows > 1 or (self.vectors.ragged and g.meet == "never"))

    def batch_bytes(self, g: Geometry) -> int:
        return self.held_bytes * g.unroll * g.threads if g.hold == "shared" else 0

    def shared(self, g: Geometry, batches: Expr | None = None) -> tuple[int, Expr]:
        """The bytes of the tables, and of what follows them."""
        held = mul(self.batch_bytes(g), 2 if self.sweep else batches or g.batches)
        if g.borrows and not self.static:
            held = maximum(held, self._exchange(g))
        if self.gathers(g):
            span = (g.lanes * g.unroll + 2 * self.vectors.ragged) * self.vectors.width
            held = maximum(held, g.rows * span * max(self.swept))
        return sum(self.tables(g).values()), held

    def capacity(self, g: Geometry) -> int:
        """The blocks that the GPU runs at once. Large clusters do not tile its processors."""
        slots = self.device.processors * g.resident
        if g.meet == "cluster" and g.parts > 2:
            return max(int(0.92 * slots) - self.device.processors // 16, 1)
        return slots

    def launched(self, g: Geometry) -> Geometry:
        """`g` with the parts and batches that these sizes give it."""
        parts, _, _ = self.grid(g, self.outer, self.rows, self.positions)
        assert isinstance(parts, int)
        return g._replace(parts=parts, batches=ceil(self.positions, g.lanes * g.unroll * parts))

    def grid(
        self, g: Geometry, outer: Expr, rows: Expr, positions: Expr
    ) -> tuple[Expr, Expr, Expr]:
        """The parts of a row, the workers that share a sweep, and the sets of parts launched."""
        tiles, capacity = ceil_div(rows, g.rows), self.capacity(g)
        jobs = mul(outer, tiles)
        parts: Expr = g.parts
        if not g.fixed:
            step = g.lanes * g.unroll
            batches: Expr = 1 if g.meet == "split" else g.batches
            if g.meet == "cluster" and g.batches > 1:
                # A shorter row first takes less shared memory, so that more blocks are resident.
                batches = maximum(ceil_div(positions, step * g.parts), 1)
            most = ceil_div(positions, mul(step, batches))
            most = minimum(most, MOST_COLLECTED) if self.vectors.work.roles.collected else most
            parts = maximum(
                minimum(most, floor_div(capacity, jobs)) if g.meet == "split" else most, 1
            )
        if self.sweep:
            # A thread's ragged rows all start alike if they are a multiple of the boundary apart.
            unit = g.boundary // min(g.rows & -g.rows, g.boundary)
            wave = mul(maximum(floor_div(capacity, mul(outer, parts, unit)), 1), unit)
            workers = minimum(tiles, wave)
            return parts, workers, mul(outer, workers)
        if g.persistent:
            return parts, 1, minimum(jobs, maximum(floor_div(capacity, parts), 1))
        return parts, 1, jobs
