"""What every template must say, and the resources that all templates count in the same way."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from normc.ir.dtypes import FLOAT64
from normc.ir.sizes import Expr, ceil_div, floor_div, maximum, minimum, mul
from normc.passes.access import extent
from normc.passes.task import Term
from normc.schedules.device import Device
from normc.schedules.geometry import (
    Geometry,
    Grid,
    InlineMerge,
    Table,
    Wanted,
    aggregate_bytes,
    numbered,
    team_of,
)
from normc.schedules.mapping import MOST_INLINE_PARTS, AxisMapping
from normc.schedules.vectors import Vectors
from normc.schedules.work import Work

SPARE_REGISTERS = (0, 0, 8, 24, 56, 120)  # added to the estimate after so many plans have spilled
_HELD_ALIGNMENT = 128  # as in shared.cu.j2: copies are slower if they straddle a line
_MAX_UNROLL = 64
# SMs come in groups (GPCs) of about this many. Some have fewer, which leaves clusters this share.
_GPC, _WHOLE_GPCS = 16, 0.91
_LARGEST_GROUP = 1 << 20  # of rows that merge together, so that an index past them stays narrow


@dataclass(frozen=True)
class Template(ABC):
    """A way to spread work over a block's threads. An instance applies it to one kernel's work.

    `outer`, `rows` and `length` are the mapping's extents; a symbolic one counts as its size class.
    A subclass's source is `codegen/templates/NAME.cu.j2`.
    """

    vectors: Vectors
    device: Device
    spilled: frozenset[Geometry]  # those that have been built, and found to spill
    outer: int = 0
    rows: int = 0
    length: int = 0
    bounded: bool = True  # no call's sizes are larger than these

    NAME: ClassVar[str]  # in the `template` directive, which also admits its subclasses
    VECTORS_ACROSS: ClassVar[bool]  # as in `AxisMapping`
    LANES: ClassVar[Sequence[int]]  # the threads along a row that are worth trying
    TILE_UNITS: ClassVar[Sequence[int]]  # the rows of a tile, in multiples of the fewest possible
    MOST_STACKED_THREADS: ClassVar[int]  # in a block that takes more rows than it must
    CLUSTER_SIZES: ClassVar[Sequence[int]] = (2, 3, 4, 6, 8)
    GANG_VECTORS: ClassVar[Sequence[int]] = ()  # that a thread holds, for each gang worth trying

    # When it applies

    @classmethod
    def applies(cls, mapping: AxisMapping) -> bool:
        return mapping.vectors_across == cls.VECTORS_ACROSS and not mapping.sums_rows

    @classmethod
    def answers_to(cls, name: str) -> bool:
        return any(vars(base).get("NAME") == name for base in cls.__mro__)

    # How threads are placed

    @cached_property
    def thread_rows(self) -> int:
        """The rows that one thread's vector covers."""
        return self.vectors.width if self.VECTORS_ACROSS else 1

    @cached_property
    def step(self) -> int:
        """The elements along a row that one vector covers."""
        return self.vectors.width // self.thread_rows

    def span(self, g: Geometry) -> int:
        """The elements along a row that a block covers in one chunk."""
        return g.lanes * g.unroll * self.step

    @abstractmethod
    def lanes_within(self, most: int) -> int | None:
        """The lanes to use when a row has `most` threads to itself; None for the usual ones."""

    @abstractmethod
    def team(self, g: Geometry) -> int:
        """The neighbouring threads that work out one row's scalars together."""

    @abstractmethod
    def warp_shape(self, g: Geometry) -> tuple[int, int]:
        """The rows that one instruction of a warp covers, and its threads along each."""

    # Its geometries

    def holds(self) -> list[str]:
        """Where it makes sense to hold the data."""
        on_chip = ["registers", "shared"] if self.held_bytes else ["registers"]
        return ["memory"] if self.streams else [*on_chip, "memory"]

    def places(self, g: Geometry) -> dict[Term, str]:
        """Where each full-size operand waits."""
        full = self.vectors.full
        return dict(zip(full, g.places or [g.hold] * len(full), strict=True))

    def bytes_in(self, g: Geometry, place: str) -> int:
        """Of one vector of each operand that waits there."""
        if not g.places:
            return self.held_bytes * (g.hold == place)
        return self.vectors.bytes_of([t for t, at in self.places(g).items() if at == place])

    def words_in(self, g: Geometry, place: str) -> int:
        """The registers that those vectors take."""
        if not g.places:
            return self.held_words * (g.hold == place)
        loads = (term for term, at in self.places(g).items() if at == place)
        return sum(max(self.vectors.bytes_of([term]) // 4, 1) for term in loads)

    def unrolls_fully(self, g: Geometry) -> bool:
        """Whether registers keep something for each of a thread's vectors."""
        return g.hold == "registers" or "registers" in g.places

    def variations(self, g: Geometry, wanted: Wanted) -> list[Geometry | str]:
        """`g` with blocks that take one tile each, or tile after tile. A str is a broken limit."""
        if g.merge_via == "gang" or g.hold != "shared":
            limit = 'only hold("shared"), without a gang, can fetch the next tile ahead'
            return [limit if wanted.get("persistent") else g]
        if "persistent" in wanted:
            return [g._replace(persistent=wanted["persistent"])]
        # Larger clusters do not tile the SMs, so no grid of them is just one wave.
        many_tiles = self.outer * self.rows >= g.rows * self.device.sms
        return [g, g._replace(persistent=True)] if g.parts <= 2 and many_tiles else [g]

    def fills_sm(self, g: Geometry, vectors: int) -> bool:
        """Whether a block whose threads hold so many vectors has an SM to itself, and a window."""
        large = vectors * g.threads * self.held_bytes > self.device.shared_per_block // 2
        plain = g.hold == "shared" and not g.places and not g.persistent
        return large and plain and self.reduces_once and self.copies_directly

    def leaner(self, g: Geometry) -> Geometry | None:
        """A form of `g` that takes less shared memory, if that lets more blocks be resident."""
        return None

    def broken_limit(self, g: Geometry) -> str | None:
        device = self.device
        if g.merge_via == "cluster" and g.parts > device.max_cluster:
            return f"{device.chip} has clusters of at most {device.max_cluster} block(s)"
        if g.merge_via == "gang" and not any(self.aggregates):
            return "a gang merges sums along a row, and this kernel has none"
        if g.lanes * self.step < (size := max(self.vectors.segment_sizes.values(), default=0)):
            return f"a maximum over {size} elements needs {size // self.step} lanes along a row"
        if not self.unrolls_fully(g):
            return None
        words = g.unroll * g.chunks * self.kept_words(g)
        if words > device.held_words or g.chunks > 1 or g.unroll > _MAX_UNROLL:
            return (
                f"a thread would keep {words} registers of data; the limit is {device.held_words}"
            )
        return None

    # The work, counted

    @cached_property
    def work(self) -> Work:
        return self.vectors.work

    @property
    def elements(self) -> int:
        return self.outer * self.rows * self.length

    @cached_property
    def positions(self) -> int:
        """The vectors that lie along one row."""
        return max(self.length // self.step, 1)

    @cached_property
    def static(self) -> bool:
        return isinstance(extent(self.work.mapping.along), int)

    @cached_property
    def streams(self) -> bool:
        """Whether it keeps nothing from one vector to the next but running reductions."""
        return len(self.work.passes) == 1 and not self.work.column_sums

    @cached_property
    def reduces_once(self) -> bool:
        """Whether it has one pass that reduces along the rows, and then one that does not."""
        return [*map(bool, self.aggregates)] == [True, False]

    @cached_property
    def copies_directly(self) -> bool:
        """Whether what it holds can go to shared memory without passing through registers."""
        vectors = self.vectors
        return all(
            vectors.kinds[t.attr] == "aligned" and vectors.bytes_of([t]) >= 4 for t in vectors.full
        )

    @cached_property
    def aggregates(self) -> list[int]:
        """For each pass, the bytes of a row's results."""
        return [aggregate_bytes(each.reductions) for each in self.work.passes]

    @cached_property
    def broadcasts(self) -> list[list[Term]]:
        """For each pass, the rows' scalars that reach its threads through shared memory."""
        return [[] for _ in self.work.passes]

    @cached_property
    def held_bytes(self) -> int:
        """One vector of each operand that is held."""
        return self.vectors.bytes_of(self.vectors.full)

    @cached_property
    def held_words(self) -> int:
        return sum(max(self.vectors.bytes_of([term]) // 4, 1) for term in self.vectors.full)

    @cached_property
    def weight_words(self) -> int:
        return sum(max(self.vectors.bytes_of([term]) // 4, 1) for term in self.vectors.weights)

    @cached_property
    def _rows_alike(self) -> int:
        """How many neighbouring rows merge the same partial results inline."""
        size = 1
        for axis in reversed(self.work.mapping.rows):
            varies = any(axis in term.axes for term in self.work.inline_reductions)
            if varies or not isinstance(axis.size, int) or size * axis.size > _LARGEST_GROUP:
                break
            size *= axis.size
        return size

    def inline_merge(self, g: Geometry) -> InlineMerge:
        size, parts = self._rows_alike, self.work.inline_reductions[0].attr.axis.size
        groups = ceil_div(g.rows + size - math.gcd(g.rows, size), size)
        team = team_of(g.threads // groups) if size > 1 else self.team(g)
        return InlineMerge(
            groups, size, team, parts if isinstance(parts, int) else MOST_INLINE_PARTS
        )

    @cached_property
    def _longest_runs(self) -> list[int]:
        """For each pass, the most values that a running sum takes, or 0 if it has none."""
        ops = ({term.op for term in each.reductions} for each in self.work.passes)
        return [64 if "moments" in kinds else 512 * bool(kinds) for kinds in ops]

    def flush_period(self, g: Geometry, number: int) -> int:
        """After how many chunks a thread's running sums go into its aggregate; 0 for at the end.

        This bounds how far the sums can drift, and how far the values can be from their pivot.
        """
        values = self._longest_runs[number]
        period = max(values // (g.unroll * self.step), 1)
        period = 1 << period.bit_length() - 1
        unbounded = not self.bounded and not self.static
        return period if values and (unbounded or g.chunks > period) else 0

    # Registers

    def kept_words(self, g: Geometry) -> int:
        """The registers that each vector takes for the whole of a row."""
        return self.words_in(g, "registers")

    @cached_property
    def _working_words(self) -> int:
        """Registers for indices, the scalars of a row, and one vector's arithmetic."""
        vectors, width, work = self.vectors, self.vectors.width, self.work
        broadcast = {term for terms in self.broadcasts for term in terms}
        # Python's numbers are float64 too, but the arithmetic on elements does not follow them.
        scale = 2 if any(term.type is FLOAT64 and term.axes for term in work.task.terms) else 1
        words = 0
        for each, aggregate in zip(work.passes, self.aggregates, strict=True):
            constants = sum(width if t in broadcast else t.op != "const" for t in each.constants)
            sums = aggregate // 4 * self.thread_rows
            results = (len(each.stores) + 1) * width * (width // 2 if vectors.transposes else 1)
            arithmetic = min(len(each.terms), 24) + results // 2
            words = max(words, sums + scale * (constants + arithmetic))
        awkward = sum(kind in ("shifted", "strided") for kind in vectors.kinds.values())
        edges = len(work.streamed) + len(work.column_sums) + 4 if vectors.ragged else 0
        return 14 + words + self.weight_words + 4 * awkward + edges

    def registers(self, g: Geometry) -> int:
        """An estimate, which decides how many blocks the compiler is told to leave room for."""
        singly = 0 if self.vectors.transposes else self.words_in(g, "shared")
        words = self._working_words + singly + g.unroll * (self.held_words - singly)
        words += g.unroll * (g.preloads * self.weight_words + (self.vectors.width == 1))
        words += 8 * (g.persistent or g.merge_via == "gang")  # for the loop over tiles or tickets
        return words + 4 * (not self.static) + SPARE_REGISTERS[len(self.spilled)]

    # Shared memory

    @abstractmethod
    def block_tables(self, g: Geometry) -> list[Table]:
        """What its all-reduce within a block takes."""

    def tables(self, g: Geometry) -> list[Table]:
        """All that is in shared memory ahead of the held data. Each starts at 16 bytes."""
        work, tables = self.work, self.block_tables(g)
        if g.merge_via == "cluster":
            copies = 1 + g.persistent  # a loop over tiles alternates between two
            tables.append(Table("barriers", "unsigned long long", 2 * len(work.passes), 8))
            tables += [
                Table(
                    numbered("peers", i),
                    "Words<16>",
                    copies * g.parts * ceil_div(g.rows * n, 16),
                    16,
                )
                for i, n in enumerate(self.aggregates)
                if n
            ]
        if g.merge_via == "gang":
            tables.append(Table("tickets", "Tickets<Index>", 1, 32))
        if (terms := work.inline_reductions) and (merge := self.inline_merge(g)).size > 1:
            tables.append(Table("merged", terms, merge.groups, aggregate_bytes(terms)))
        for i, terms in enumerate(work.group_reductions.values()):
            tables.append(Table(numbered("groups", i), terms, 2 * g.rows, aggregate_bytes(terms)))
        for i, term in enumerate(term for terms in self.broadcasts for term in terms):
            tables.append(Table(numbered("scalars", i), term, g.rows, term.type.itemsize))
        return tables

    def pipelined(self, g: Geometry) -> bool:
        """Whether the next tile has shared memory of its own, and arrives during this one."""
        return False

    def chunk_bytes(self, g: Geometry) -> int:
        """The shared memory that one chunk of each of a block's threads takes."""
        return self.bytes_in(g, "shared") * g.unroll * g.threads

    def held_memory(self, g: Geometry, chunks: Expr) -> Expr:
        """The bytes that follow the tables."""
        return mul(self.chunk_bytes(g), chunks)

    def shared_bytes(self, g: Geometry, chunks: Expr | None = None) -> tuple[int, Expr]:
        """Of the tables, and of what follows them."""
        tables = sum(ceil_div(table.length * table.itemsize, 16) * 16 for table in self.tables(g))
        if g.hold == "shared":
            tables = ceil_div(tables, _HELD_ALIGNMENT) * _HELD_ALIGNMENT
        return tables, self.held_memory(g, g.window or chunks or g.chunks)

    # The grid

    def capacity(self, g: Geometry) -> int:
        """The blocks that the GPU runs at once. A cluster must lie within one group of SMs."""
        sms = self.device.sms
        if g.merge_via != "cluster" or g.parts <= 2:
            return sms * g.resident
        group = min(sms, _GPC)
        clusters = int(_WHOLE_GPCS * sms / group * (group * g.resident // g.parts))
        return max((clusters - 1) * g.parts, 1)  # cards differ, and a second wave costs dearly

    def parts(self, g: Geometry, jobs: Expr, positions: Expr) -> Expr:
        """The blocks that share a row of so many vectors, if there are `jobs` tiles in all."""
        if g.fixed:
            return g.parts
        vectors = g.lanes * g.unroll
        one_wave = g.merge_via == "split" or (g.merge_via == "gang" and g.window)
        chunks: Expr = 1 if one_wave else g.chunks
        if g.merge_via == "cluster" and g.chunks > 1:
            # A shorter row first takes less shared memory, so that more blocks are resident.
            chunks = maximum(ceil_div(positions, vectors * g.parts), 1)
        most = ceil_div(positions, mul(vectors, chunks))
        if self.work.mapping.merges_inline:
            most = minimum(most, MOST_INLINE_PARTS)
        if one_wave:
            most = minimum(most, floor_div(self.capacity(g), jobs))
        return maximum(most, 1)

    def grid(self, g: Geometry, outer: Expr, rows: Expr, positions: Expr) -> Grid:
        jobs = mul(outer, ceil_div(rows, g.rows))
        parts = self.parts(g, jobs, positions)
        if g.persistent:
            return Grid(parts, minimum(jobs, maximum(floor_div(self.capacity(g), parts), 1)))
        return Grid(parts, jobs)

    def launched(self, g: Geometry) -> Geometry:
        """`g` with the parts and chunks that these sizes give it."""
        parts = self.parts(g, self.outer * ceil_div(self.rows, g.rows), self.positions)
        assert isinstance(parts, int)
        return g._replace(parts=parts, chunks=ceil_div(self.positions, g.lanes * g.unroll * parts))

    # Its cost

    @abstractmethod
    def block_merges(self, g: Geometry) -> float:
        """The merges that a thread makes in a block's all-reduce, besides its team's shuffles."""

    def block_accesses(self) -> float:
        """Its loads and stores of shared memory in those all-reduces, if they are many."""
        return 0

    def has_large_tiles(self, g: Geometry) -> bool:
        return g.merge_via == "gang"

    def staggers(self, g: Geometry) -> bool:
        """Whether blocks start one after another, which pays when large tiles take a few waves."""
        waves = self.outer * ceil_div(self.rows, g.rows) / max(self.capacity(g) // g.parts, 1)
        return g.hold != "memory" and not self.streams and waves >= 1.5 and self.has_large_tiles(g)
