"""Counts what a candidate kernel would do, so that the machine model can rank it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from normc.ir.ops import OPS
from normc.passes.access import Access, Axis, extent
from normc.passes.task import REDUCTIONS, Term
from normc.schedules.geometry import MAX_REGISTERS, SM_REGISTERS, WARP, Geometry, aggregate_bytes
from normc.schedules.machine import Profile
from normc.schedules.mapping import feeds_back, memory_order, operand_axes
from normc.schedules.templates.base import Template

SECTOR, LINE = 32, 128  # bytes
_L1_EXTRA = 28 << 10  # the L1 has this much, and whatever shared memory leaves
_CACHED_INSTRUCTIONS = 600  # longer stretches of code begin to miss the instruction cache
_L2_SHARE = 0.4  # what is cached in one half of the L2 is often copied to the other

_PACKED_VECTOR = 8  # elements
_STORE_INSTRUCTIONS = 6  # with its index and its test
_INLINE_MERGE = 0.5  # of the time of the combine kernel that it saves
_STAGGER_CYCLES = 0.095  # for a byte at one SM's share of the bandwidth, with some to spare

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
    later_kernels: int
    later_reads: int  # those of them that read as much as this one
    later_transposes: bool  # their full-size operands differ in their innermost axis
    scale: float = (
        1  # of its times, to compare them with those of a mapping in a smaller size class
    )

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
        return sum(access.buffer.dtype.itemsize for access in self.full)

    @cached_property
    def weight_bytes(self) -> int:
        """For each vector. A weight that is the same all over it is too little to count."""
        vectors = self.template.vectors
        return vectors.bytes_of([t for t in vectors.weights if vectors.loaded(t) > 1])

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
    def accesses(self) -> int:
        """The instructions that move one vector of each full-size operand."""
        vectors = self.template.vectors
        stored = {store.access for store in vectors.work.task.stores}
        kinds = ((vectors.kinds[access], access in stored) for access in self.full)
        return sum(
            vectors.width if kind in ("strided", "shifted" * store) else 1 for kind, store in kinds
        )

    def _contiguity(self, g: Geometry, together: float) -> tuple[float, float, float, float]:
        """The profile's pieces, straddles and strips, and the lines for a vector of each."""
        template, width = self.template, self.template.vectors.width
        warp_rows, warp_lanes = template.warp_shape(g)
        pieces = straddles = strips = lines = 0.0
        for itemsize, way, run, vectored in self.stretches:
            # A block takes `tile` contiguous elements, and one instruction of a warp `warp`.
            tile = warp = 1
            if way == "rows":
                tile = 4096 if g.rows >= template.rows == run else min(g.rows, run)
                warp = min(tile, warp_rows)
            elif way == "along":
                whole = run == template.length and g.parts == 1
                tile = 4096 if whole else min(run, template.span(g))
                warp = min(warp_lanes * (width if vectored else template.step), run)
            # Where a row is made of short runs, the next row's often lie beside them.
            beside = g.rows if way == "along" and run < template.length else 1
            size = tile * itemsize
            pieces += itemsize / size
            straddles += itemsize / size * bool(size % SECTOR)
            strips += (
                itemsize
                / min(size * beside * (1 if way == "neither" else together), 4096)
                * 64
                / min(size * beside * together, 64)
            )
            lines += max(WARP * width / warp, WARP * width * itemsize / LINE) * (
                1 if vectored else template.step
            )
        total = max(self.element_bytes, 1)
        return pieces / total, straddles / total, strips / total, lines

    def _merges(self, g: Geometry) -> float:
        """The words of results that a thread merges for a tile."""
        template, team = self.template, self.template.team(g)
        groups = map(aggregate_bytes, template.work.group_reductions.values())
        words = float(sum(map(len, template.broadcasts)) + sum(groups))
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
        template, vectors = self.template, self.template.vectors
        device, width, passes = template.device, vectors.width, len(template.aggregates)
        elements = float(template.outer) * template.rows * template.length
        jobs, capacity = template.outer * math.ceil(template.rows / g.rows), template.capacity(g)
        _, sets, workers = template.grid(g, template.outer, template.rows, template.positions)
        assert isinstance(workers, int) and isinstance(sets, int)
        if g.merge_via == "gang":  # only whole gangs make progress, and each makes way for another
            sets = min(sets, max(capacity // g.parts, 1))
        blocks, each = sets * g.parts, math.ceil(jobs / sets)
        starts, waves = math.ceil(blocks * g.resident / capacity), blocks / capacity
        resident = min(starts, g.resident)

        items = min(g.unroll * g.chunks, math.ceil(template.positions / g.lanes))
        arithmetic, fetch, special = self.per_vector
        fetches = passes if g.hold == "memory" else 1
        pieces, straddles, strips, lines = self._contiguity(
            g, max(min(blocks, capacity) / g.parts, 1)
        )
        share, held = elements / (jobs * g.parts), template.held_bytes / width
        once, by_each = self.side_bytes
        weights = self.weight_bytes * g.lanes * items
        l1 = _L1_EXTRA + device.shared_per_sm - resident * sum(template.shared_bytes(g))  # type: ignore[arg-type]
        all_reduces = sum(map(bool, template.aggregates))
        cached = self._cached(min(blocks, capacity) * share * held)
        chunks = g.chunks if g.hold == "memory" or not template.copies_directly else 1
        own = template.cost_terms(g, items, last=not self.later_reads)
        pipelined = template.pipelined(g)
        partials = workers * (1 + vectors.ragged) if template.work.column_sums else g.parts
        inline_loads, inline_lines = self._inline_loads(g)
        later_instructions = self.later_instructions + self.merging_inline * g.parts
        common = Profile(
            sms=device.sms,
            tiles=each * starts,
            rounds=each * (math.ceil(waves) + max(waves, 1)) / 2,
            starts=starts,
            slack=(waves > 1 and g.hold != "memory") * (1 - waves / math.ceil(waves)),
            sparse=math.log(max(device.sms / blocks, 1)),
            lone=g.resident == 1 and not pipelined and not g.window,
            spillover=g.merge_via == "cluster" and g.parts > 2 and 1 < waves < 2,
            warps=math.ceil(resident * g.threads / WARP / 4) * 4 / resident,
            resident_warps=resident * g.threads / WARP,
            bytes=elements * self.element_bytes,
            reread=elements * (template.bytes_in(g, "memory") / width) * (passes - 1)
            + bool(g.window) * elements * held * max(1 - g.window / g.chunks, 0),
            cached=0.3 if g.window else cached,
            side=2 * once + 2 * by_each * partials,
            tile_bytes=share * (self.element_bytes + held * (fetches - 1)),
            refetched=0
            if g.preloads and g.persistent
            else weights * min(2 * weights * g.parts / l1, 1),
            pieces=pieces,
            straddles=straddles,
            strips=strips,
            instructions=items * (arithmetic + fetch * fetches)
            + vectors.ragged * (arithmetic / width + 40)
            + 3 * inline_loads,
            merges=self._merges(g),
            special=items * special,
            accesses=items * self.accesses * (fetches + 1) / 2 + inline_loads,
            lines=items * (lines * (fetches + 1) / 2 + weights / (g.lanes * items) / 4)
            + inline_lines,
            staged=items * (g.hold == "shared") * (passes + 1) * template.held_bytes / 16,
            narrow=g.hold == "shared" and template.held_bytes < 16 * len(vectors.full),
            held=g.hold == "registers" and g.unroll * template.held_words / 64,
            gang_blocks=(g.merge_via == "gang") * g.parts,
            trips=chunks * (1 + (fetches - 1) * (1 - cached)),
            cached_trips=chunks * (fetches - 1) * cached
            + (any(template.broadcasts) and chunks > 1)
            + (bool(weights) and not g.preloads) * g.chunks,
            staggered=stagger(template, g) is not None,
            code=max(g.unroll * (arithmetic + fetch) / _CACHED_INSTRUCTIONS - 1, 0),
            clusters=all_reduces * (g.merge_via == "cluster"),
            cluster_size=math.log2(g.parts) * (g.merge_via == "cluster"),
            gangs=all_reduces * (g.merge_via == "gang"),
            gathers=(g.merge_via == "gang") * math.ceil(g.parts / 4 / template.team(g)),
            gang_bytes=(g.merge_via == "gang") * g.rows * g.parts * sum(template.aggregates),
            pipelined=pipelined or bool(g.window),
            refills=g.persistent and g.hold == "shared" and each > 1,
            held_shared=g.hold == "shared",
            transposes=vectors.transposes,
            load=resident * share * held / chunks * (1 + pipelined),
            spills=g in template.spilled
            or template.registers(g) > min(SM_REGISTERS // (g.threads * g.resident), MAX_REGISTERS),
            later_bytes=self.later_bytes,
            later_instructions=later_instructions / WARP / device.sms,
            later_cached=self._cached(elements * self.element_bytes),
            later_kernels=self.later_kernels + _INLINE_MERGE * vectors.work.mapping.merges_inline,
            later_reads=self.later_reads,
            later_transposes=self.later_transposes,
        )
        return common._replace(**own) if own else common

    def _cached(self, size: float) -> float:
        return 1 / (1 + (size / (_L2_SHARE * self.template.device.l2_bytes)) ** 2)


def stagger(template: Template, g: Geometry) -> tuple[int, float] | None:
    """The sets of blocks in the first wave, and the cycles by which each trails the one before.

    It pays when large tiles take a few waves. A set waits about as long as those before it need
    the memory for, so the cycles are for each element of a row's length.
    """
    sets, jobs = template.capacity(g) // g.parts, template.outer * math.ceil(template.rows / g.rows)
    holds = g.hold != "memory" and not template.streams
    if not holds or not template.staggers(g) or jobs < 1.5 * sets:
        return None
    size = g.rows * template.held_bytes / template.vectors.width
    return sets, size * _STAGGER_CYCLES / template.device.sms


def estimate(template: Template) -> Estimate:
    """Takes stock of what the kernel leaves: each further pass over its domain is another read."""
    work, blank = template.work, Estimate(template, 0, 0, 0, 0, False)
    rest, domain = work.rest, work.mapping.domain
    reductions = {(operand_axes(t), t.attr) for t in rest.terms if t.op in REDUCTIONS}
    packs = any(term.op == "pick" for term in rest.terms)
    stores = [store.access for store in rest.stores if store.access.axes >= domain]
    again = sum(axes >= domain for axes, _ in reductions)
    reads = again + (packs or bool(stores))
    loads = [access for access in rest.loads if access.axes >= domain]
    moved = sum(access.buffer.dtype.itemsize for access in loads * reads + stores)
    innermost = {memory_order(domain, [access])[-1:] for access in loads + stores}
    # A reduction within another's domain comes along with it, if it is of use to that kernel.
    domains = {axes for axes, _ in reductions}
    inner = [
        t for t in rest.terms if t.op in REDUCTIONS and any(operand_axes(t) < d for d in domains)
    ]
    kernels = len(reductions - {(operand_axes(term), term.attr) for term in inner}) + again
    kernels += any(not feeds_back(rest, term) for term in inner)
    kernels += any(not any(s.access.axes <= d for d in domains) for s in rest.stores)
    count = blank.count(domain)
    arithmetic = count * sum(_instructions(term) for term in rest.terms if term.axes >= domain)
    total = moved * count
    if packs:
        extra_bytes, extra_instructions = _packing(blank)
        total, arithmetic = total + extra_bytes, arithmetic + extra_instructions
    return Estimate(template, total, reads * arithmetic, kernels, reads, len(innermost) > 1)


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
