"""Counts what a candidate kernel would do, so that the machine model can rank it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from normc.ir.ops import OPS
from normc.passes.access import Access, Axis, distinct, extent
from normc.passes.task import REDUCTIONS, Task, Term, toposort
from normc.schedules.geometry import MAX_REGISTERS, SM_REGISTERS, WARP, Geometry, aggregate_bytes
from normc.schedules.machine import SCHEDULERS, Profile, duration
from normc.schedules.mapping import feeds_back, operand_axes
from normc.schedules.planner import races
from normc.schedules.templates.base import Template

SECTOR, BURST, LINE = 32, 64, 128  # bytes: the least that the L2 and memory move, and a cache line
_L2_SHARE = 0.5  # what is cached in one half of the L2 is often copied to the other
# These rule a kernel out unless a schedule leaves no other, so they need not be exact.
_SPILLING, _ACROSS_GRAIN = 1.5, 1.25

_PACKED_VECTOR = 8  # elements
_STORE_INSTRUCTIONS = 6  # with its index and its test
_INLINE_MERGE = 0.5  # of the launch that it saves

_INSTRUCTIONS = {
    "load": 1, "cast": 2, "quotient": 5, "div": 9, "square": 1, "relu": 1, "abs": 0, "neg": 0,
    "leaky_relu": 2, "sigmoid": 4, "silu": 5, "rsqrt": 3, "minimum": 1, "maximum": 1, "exp": 8,
    "at_most": 1, "at_least": 1, "round": 2, "moments": 3, "merge": 12, "sum": 0.5, "max": 1,
    "prescale": 5, "position": 1, "inside": 0.25, "random": 8, "pick": 0, "bitcast": 0,
    "lshift": 1, "rshift": 1, "e2m1_pair": 8, "e8m0_above": 5, "nan_if_infinite": 0,
}  # fmt: skip


def _instructions(term: Term) -> float:
    cheap = term.op in OPS and "(" not in OPS[term.op].c
    return _INSTRUCTIONS.get(term.op, 0.8 if cheap else 16)


def _special(term: Term) -> int:
    """Its uses of the special function unit."""
    return 2 if term.op in ("sigmoid", "silu") or _instructions(term) > 8 else 0


@dataclass(frozen=True)
class Estimate:
    template: Template
    later_bytes: float  # what the kernels after this one will move
    later_instructions: float
    later_special: float
    later_kernels: int
    later_reads: int  # those of them that read as much as this one
    scale: float = 1  # of its times, to compare them with a mapping's in a smaller size class

    def count(self, axes: frozenset[Axis]) -> float:
        """The elements over some of the kernel's axes."""
        template, mapping = self.template, self.template.work.mapping
        total = 1.0
        spaces = (
            (mapping.outer, template.outer),
            (mapping.rows, template.rows),
            (mapping.along, template.length),
        )
        for space, size in spaces:
            have, lack = (extent(a for a in space if (a in axes) is side) for side in (True, False))
            total *= (
                have
                if isinstance(have, int)
                else size / lack
                if isinstance(lack, int)
                else size**0.5
            )
        return total

    @cached_property
    def full(self) -> list[Access]:
        vectors = self.template.vectors
        return [access for access in vectors.kinds if access.axes == vectors.work.mapping.domain]

    @cached_property
    def element_bytes(self) -> int:
        return sum(access.buffer.dtype.itemsize for access in distinct(self.full))

    @cached_property
    def group_rows(self) -> float:
        return self.count(self.template.work.mapping.group)

    @cached_property
    def weight_bytes(self) -> int:
        """For each vector. A weight that is the same all over it is too little to count."""
        vectors = self.template.vectors
        return vectors.bytes_of([t for t in vectors.weights if vectors.loaded(t) > 1])

    @cached_property
    def table_readers(self) -> float:
        """The fewest rows that share a weight which changes from row to row, as RoPE's do."""
        vectors, along = self.template.vectors, {*self.template.work.mapping.along}
        tables = (t for t in vectors.weights if vectors.loaded(t) > 1 and t.axes - along)
        return min((self.template.elements / self.count(t.axes) for t in tables), default=math.inf)

    def _weight_trips(self, g: Geometry, items: int, rows_at_once: float) -> tuple[float, float]:
        """A thread's waits for weights: those for memory, and those for a cache."""
        if g.preloads or not self.template.vectors.weights:
            return 0, 0
        # A chunk's weights are loaded together if each is one number, as a pixel's mask is.
        trips = items if self.weight_bytes else g.chunks
        # No cache has a table whose readers all run at once. Its first load goes out with the
        # data's, unless a barrier holds it back.
        cold = min(rows_at_once / self.table_readers, 1)
        early = cold > 0 and g.hold != "shared" and not self.template.tables(g)
        return cold * (trips - early), (1 - cold) * trips

    @cached_property
    def side_bytes(self) -> tuple[float, float]:
        """Stores that are not full-size: those made once, and those made by every part."""
        work, once, each = self.template.work, 0.0, 0.0
        for store in work.task.stores:
            size = self.count(store.access.axes) * store.access.buffer.dtype.itemsize
            each += size * (work.part in store.access.axes)
            once += size * (store.access.axes < work.mapping.domain)
        return once, each

    @cached_property
    def copied_bytes(self) -> list[float]:
        """The results that a race sends through the workspace, without and with reading ahead."""
        work = self.template.work
        in_place = [store for store in work.task.stores if work.overwritten_by(store)]
        return [
            sum(
                self.count(store.access.axes) * store.access.buffer.dtype.itemsize
                for store in in_place
                if races(work, store, reads_ahead)
            )
            for reads_ahead in (lambda _: False, lambda _: True)
        ]

    @cached_property
    def per_vector(self) -> tuple[float, float, float]:
        """The instructions of all passes, those of one fetch, and the special functions."""
        vectors = self.template.vectors
        width, mapping = vectors.width, vectors.work.mapping
        divide = 5 if self.template.static else 16

        def fetch(access: Access, storing: bool = False) -> float:
            kind, each = vectors.kinds[access], len(access.runs(mapping.vector)) - 1
            index = 2 + divide * max(len(access.runs(mapping.along)) - 1, 0)
            if storing and (run := mapping.run_of(access) or 1) > 1:
                each = 4 + divide * len(access.tiling)
                return index + (max(width // run, 1) * each if kind == "strided" else 1)
            if kind == "strided" or (kind == "shifted" and storing):
                return index + width * (4 + divide * max(each, 0) * (self.template.step > 1))
            return index + {"shifted": 22, "shuffled": width}.get(kind, 1) + 3 * len(access.bounds)

        total = special = 0.0
        for each_pass in vectors.work.passes:
            terms = (*each_pass.terms, *each_pass.reductions, *each_pass.column_sums)
            once = [term for term in terms if term in vectors.per_vector]
            terms = tuple(term for term in terms if term not in once or term.op == "max")
            total += 2 + width * (sum(map(_instructions, terms)) + len(each_pass.stores))
            total += sum(map(_instructions, once))
            total += sum(
                fetch(t.attr) for t in each_pass.terms if t.op == "load" and t not in vectors.full
            )
            total += sum(fetch(store.access, True) for store in each_pass.stores)
            special += width * sum(map(_special, terms))
        return total, sum(fetch(term.attr) for term in vectors.full), special

    @cached_property
    def stretches(self) -> list[tuple[int, str, int, bool]]:
        """For each full-size operand: itemsize, contiguous space, its length, and if vectored."""
        vectors, mapping = self.template.vectors, self.template.work.mapping
        found = []
        for access in self.full:
            way, run = "neither", 1
            for name, space in (("rows", mapping.rows), ("along", mapping.along)):
                size, stride = (access.runs(space) or [(1, 0)])[-1]
                if vectors.kinds[access] == "shuffled" and space is mapping.vector:
                    size, stride = extent(space), 1
                if stride == 1:
                    way, run = name, size if isinstance(size, int) else 1024
            found.append(
                (access.buffer.dtype.itemsize, way, run, vectors.kinds[access] != "strided")
            )
        return found

    @cached_property
    def across_grain(self) -> bool:
        """Whether its vectors run across the rows, though all its operands lie along them."""
        ways = {way for _, way, _, _ in self.stretches}
        return self.template.VECTORS_ACROSS and ways == {"along"}

    @cached_property
    def accesses(self) -> int:
        """The instructions that move one vector of each full-size operand."""
        vectors = self.template.vectors
        stored = {store.access for store in vectors.work.task.stores}
        kinds = ((vectors.kinds[access], access in stored) for access in self.full)
        return sum(
            vectors.width if kind in ("strided", "shifted" * store) else 1 for kind, store in kinds
        )

    def _contiguity(self, g: Geometry) -> tuple[float, float, float]:
        """An element's share of the pieces and the straddles, and the cache lines of a warp."""
        template, width = self.template, self.template.vectors.width
        warp_rows, warp_lanes = template.warp_shape(g)
        pieces = straddles = lines = 0.0
        for itemsize, way, run, vectored in self.stretches:
            # A block takes `tile` contiguous elements, and one instruction of a warp `warp`.
            tile, warp, whole, piece, pitch = 1, 1, False, 1, 1
            if way == "rows":
                tile, whole = min(g.rows, run), g.rows >= template.rows == run
                warp, piece, pitch = warp_rows if whole else min(tile, warp_rows), tile, run
            elif way == "along":
                tile, whole = min(run, template.span(g)), run == template.length and g.parts == 1
                warp = min(warp_lanes * (width if vectored else template.step), run)
                # Where a row is made of short runs, the next row's often lie beside them.
                piece = pitch = run * g.rows if run < template.length else 0
            if piece and not whole:
                off_lines = piece * itemsize % LINE > 0 or pitch * itemsize % LINE > 0
                pieces += (1 + off_lines) * max(BURST / (piece * itemsize), 1) / piece
            straddles += (not whole and tile * itemsize % SECTOR > 0) / tile
            touched = WARP * width * max(1 / warp, itemsize / LINE)
            lines += touched * (1 if vectored else template.step)
        return pieces, straddles, lines

    def _merges(self, g: Geometry) -> float:
        """The words of results that a thread merges for a tile."""
        template, team = self.template, self.template.team(g)
        groups = map(aggregate_bytes, template.work.group_reductions.values())
        steps = math.ceil(self.group_rows / WARP)  # a warp for each group
        words = float(sum(map(len, template.broadcasts)) + sum(groups) * steps)
        for size in filter(None, template.aggregates):
            merges = math.log2(team) + template.block_merges(g)
            if g.merge_via in ("cluster", "gang"):
                merges += math.ceil(g.parts / team) + math.log2(min(team, g.parts))
            words += merges * size / 4
        return words

    def _inline_loads(self, g: Geometry) -> tuple[float, float]:
        """A thread's loads of partial results, and the cache lines that a warp's take."""
        if not (terms := self.template.work.inline_reductions):
            return 0, 0
        groups, _, team, parts = self.template.inline_merge(g)
        loads = math.ceil(parts / team) * aggregate_bytes(terms) / 4
        return loads, loads * min(WARP // team, groups)

    @cached_property
    def merging_inline(self) -> float:
        """The instructions that each part of a row adds to the map that will merge them."""
        mapping = self.template.work.mapping
        if not mapping.merges_inline:
            return 0
        runs = [run for _, way, run, _ in self.stretches if way == "along"]
        neighbours = self.count(mapping.group) if mapping.group else max(runs, default=1)
        return self.template.elements / neighbours

    def profile(self, g: Geometry) -> Profile:
        template, vectors, device = self.template, self.template.vectors, self.template.device
        jobs, capacity = template.outer * math.ceil(template.rows / g.rows), template.capacity(g)
        _, sets, workers = template.grid(g, template.outer, template.rows, template.positions)
        assert isinstance(workers, int) and isinstance(sets, int)
        gang, inline = g.merge_via == "gang", vectors.work.mapping.merges_inline
        if gang:  # only whole gangs make progress
            capacity = max(capacity // g.parts, 1) * g.parts
        blocks, each = sets * g.parts, math.ceil(jobs / sets)
        starts, waves = math.ceil(blocks * g.resident / capacity), math.ceil(blocks / capacity)
        resident = min(starts, g.resident)

        # A thread has so many vectors of a tile, and a block so many elements.
        items = min(g.unroll * g.chunks, math.ceil(template.positions / g.lanes))
        share, held = template.elements / (jobs * g.parts), template.held_bytes / vectors.width
        passes, streams = len(template.aggregates), g.hold == "memory" or g.window
        again = max(1 - g.window / g.chunks, 0) if g.window else 0
        again += template.bytes_in(g, "memory") / (template.held_bytes or 1) * (passes - 1)
        crowd = (min(blocks, capacity) * share * held / (_L2_SHARE * device.l2_bytes)) ** 2
        fetches = passes if g.hold == "memory" else 1
        trips = (g.chunks if streams or not template.copies_directly else 1) * (1 + again)
        table_trips, cache_trips = self._weight_trips(g, items, capacity * g.rows / g.parts)
        in_flight = resident * share * held / (g.chunks if streams else 1)

        arithmetic, fetch, special = self.per_vector
        pieces, straddles, lines = self._contiguity(g)
        inline_loads, inline_lines = self._inline_loads(g)
        once, by_each = self.side_bytes
        partials = workers * (1 + vectors.ragged) if template.work.column_sums else g.parts
        all_reduces = sum(map(bool, template.aggregates))
        staged = items * (g.hold == "shared") * (passes + 1) * len(vectors.full)
        # Each block gets the results of all its row's parts, in vectors.
        received = g.rows * g.parts * sum(template.aggregates) / 16 / g.threads
        at_once = not streams or g.chunks == passes == 1
        copied = self.copied_bytes[at_once and g.parts == 1]
        # A gang's counters are cleared first, and a race ends with a copy.
        launches = 1 + gang + self.later_kernels + (copied > 0)
        later_instructions = self.later_instructions + self.merging_inline * g.parts
        return Profile(
            bandwidth=device.bandwidth * 1e3,
            clock=device.clock,
            bytes=template.elements * (self.element_bytes + held * again * crowd / (1 + crowd)),
            in_flight=in_flight * g.persistent,
            pieces=template.elements * pieces,
            straddles=template.elements * straddles,
            scattered=2 * (once + by_each * partials),
            starts=starts,
            tiles=each * starts,
            rounds=each * waves,
            phases=each * waves * (g.chunks if streams else 1),
            staggered=template.staggers(g),
            pipelined=template.pipelined(g),
            warps=math.ceil(resident * g.threads / WARP / SCHEDULERS) * SCHEDULERS / resident,
            trips=table_trips + (0 if g.window or template.pipelined(g) else trips),
            cache_trips=cache_trips + gang * received,
            clusters=all_reduces * (g.merge_via == "cluster"),
            gangs=all_reduces * gang,
            instructions=items * (arithmetic + fetch * fetches)
            + vectors.ragged * (arithmetic / vectors.width + 40)
            + 3 * inline_loads,
            special=items * special,
            merges=self._merges(g),
            chunks=g.chunks * passes,
            accesses=items * self.accesses * (fetches + 1) / 2
            + staged
            + template.block_accesses()
            + inline_loads,
            lines=items * (lines * (fetches + 1) / 2 + self.weight_bytes / 4)
            + (g.merge_via == "cluster") * WARP * received
            + inline_lines,
            later_bytes=self.later_bytes + 2 * copied,
            later_instructions=later_instructions / WARP / device.sms,
            later_special=self.later_special / WARP / device.sms,
            later_trips=math.log(1 + partials * (by_each > 0 and not inline), 4),
            launches=launches + _INLINE_MERGE * inline,
        )

    def time(self, g: Geometry) -> float:
        """In microseconds, with the later kernels of its region."""
        template = self.template
        registers = min(SM_REGISTERS // (g.threads * g.resident), MAX_REGISTERS)
        spills = g in template.spilled or template.registers(g) > registers
        slowdown = (_SPILLING if spills else 1) * (_ACROSS_GRAIN if self.across_grain else 1)
        return self.scale * slowdown * duration(self.profile(g))


def estimate(template: Template) -> Estimate:
    """Takes stock of what the kernel leaves: each further pass over its domain is another read."""
    work, blank = template.work, Estimate(template, 0, 0, 0, 0, 0)
    rest, domain = work.rest, work.mapping.domain
    reductions = {(operand_axes(t), t.attr) for t in rest.terms if t.op in REDUCTIONS}
    packs = any(term.op == "pick" for term in rest.terms)
    stores = [store.access for store in rest.stores if store.access.axes >= domain]
    again = sum(axes >= domain for axes, _ in reductions)
    reads = again + (packs or bool(stores))
    loads = [access for access in distinct(rest.loads) if access.axes >= domain]
    moved = sum(access.buffer.dtype.itemsize for access in loads * reads + stores)
    # A reduction within another's domain comes along with it, if it is of use to that kernel.
    domains = {axes for axes, _ in reductions}
    inner = [
        t for t in rest.terms if t.op in REDUCTIONS and any(operand_axes(t) < d for d in domains)
    ]
    kernels = len(reductions - {(operand_axes(term), term.attr) for term in inner}) + again
    kernels += any(not feeds_back(rest, term) for term in inner)
    kernels += any(not any(s.access.axes <= d for d in domains) for s in rest.stores)
    count, evaluated = blank.count(domain), _evaluated(rest, domain)
    total, arithmetic = moved * count, count * sum(map(_instructions, evaluated))
    if packs:
        extra_bytes, extra_instructions = _packing(blank)
        total, arithmetic = total + extra_bytes, arithmetic + reads * extra_instructions
    special = count * sum(map(_special, evaluated))
    return Estimate(template, total, arithmetic, special, kernels, reads)


def _evaluated(rest: Task, domain: frozenset[Axis]) -> list[Term]:
    """The full-size terms of each later pass. A pass works out again all that it needs."""

    def ends_pass(term: Term) -> bool:
        return term.op in REDUCTIONS and operand_axes(term) >= domain

    depths: dict[Term, int] = {}
    roots: dict[int, list[Term]] = {0: [store.term for store in rest.stores]}
    for term in rest.terms:
        depths[term] = max((depths[arg] for arg in term.args), default=0) + ends_pass(term)
        if ends_pass(term):
            roots.setdefault(depths[term], []).extend(term.args)
    return [t for each in roots.values() for t in toposort(each, ends_pass) if t.axes >= domain]


def _packing(blank: Estimate) -> tuple[float, float]:
    """The bytes and instructions of a later pass that packs, apart from those of each element.

    It works on pairs too, and each lane works out and stores its own vector's scale.
    """
    rest, mapping = blank.template.work.rest, blank.template.work.mapping
    vectors = blank.count(mapping.domain) / _PACKED_VECTOR

    def is_partial(axes: frozenset[Axis]) -> bool:
        return not axes >= mapping.domain and not axes.isdisjoint(mapping.along)

    stores = [store.access for store in rest.stores if is_partial(store.access.axes)]
    terms = (term for term in rest.terms if is_partial(term.axes))
    instructions = sum(_instructions(t) * max(blank.count(t.axes), vectors) for t in terms)
    stored = sum(access.buffer.dtype.itemsize * blank.count(access.axes) for access in stores)
    return stored, instructions + _STORE_INSTRUCTIONS * len(stores) * vectors
