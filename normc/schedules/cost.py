"""Counts what a candidate kernel would do, so that the machine model can rank it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from normc.ir.ops import OPS
from normc.passes.task import REDUCTIONS, Access, Axis, Term, extent
from normc.schedules.geometry import MAX_REGISTERS, WARP, Demand, Geometry
from normc.schedules.machine import Profile
from normc.schedules.roles import feeds_back, memory_order, operand_axes

SECTOR, LINE = 32, 128  # bytes
_L1_EXTRA = 28 << 10  # the L1 has this much, and whatever shared memory leaves
_CACHED_INSTRUCTIONS = 600  # longer stretches of code begin to miss the instruction cache
_L2_SHARE = 0.4  # what is cached in one half of the L2 is often copied to the other

_COLLECTING = 0.5  # of the time of the combine kernel that it saves
_STAGGER_CYCLES = 0.095  # for a byte at one processor's share of the bandwidth, with some to spare

_INSTRUCTIONS = {
    "load": 1, "cast": 2, "quotient": 5, "div": 9, "square": 1, "relu": 1, "abs": 0, "neg": 0,
    "leaky_relu": 2, "sigmoid": 4, "silu": 5, "rsqrt": 3, "minimum": 1, "maximum": 1, "exp": 8,
    "at_most": 1, "at_least": 1, "round": 2, "moments": 3, "merge": 12, "sum": 0.5, "max": 1,
    "prescale": 5,
}  # fmt: skip


def _instructions(term: Term) -> float:
    cheap = term.op in OPS and "(" not in OPS[term.op].c
    return _INSTRUCTIONS.get(term.op, 0.8 if cheap else 16)


def _special(term: Term) -> int:
    """Its uses of the special function unit."""
    return 2 if term.op in ("sigmoid", "silu") or _instructions(term) > 8 else 0


@dataclass(frozen=True)
class Estimate:
    demand: Demand
    later_bytes: float  # what the kernels after this one will move
    later_instructions: float
    later_kernels: int
    later_walks: int  # those of them that walk as much as this one
    later_transposes: bool  # their full-size operands differ in their innermost axis
    scale: float = 1  # of its times, to compare them with those of a walk in a smaller size class

    def count(self, axes: frozenset[Axis]) -> float:
        """The elements over some of the kernel's axes."""
        demand, roles = self.demand, self.demand.vectors.work.roles
        total = 1.0
        spaces = (
            (roles.outer, demand.outer),
            (roles.rows, demand.rows),
            (roles.along, demand.length),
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
        vectors = self.demand.vectors
        return [access for access in vectors.kinds if access.axes == vectors.work.roles.domain]

    @cached_property
    def element_bytes(self) -> int:
        return sum(access.buffer.dtype.itemsize for access in self.full)

    @cached_property
    def weight_bytes(self) -> int:
        """For each vector. A weight that is the same all over it is too little to count."""
        vectors = self.demand.vectors
        return vectors.bytes_of([t for t in vectors.shared_by_rows if vectors.loaded(t) > 1])

    @cached_property
    def side_bytes(self) -> tuple[float, float]:
        """Stores that are not full-size: those made once, and those made by every part."""
        work, once, each = self.demand.vectors.work, 0.0, 0.0
        for store in work.task.stores:
            size = self.count(store.access.axes) * store.access.buffer.dtype.itemsize
            each += size * (work.part in store.access.axes)
            once += size * (store.access.axes < work.roles.domain)
        return once, each

    @cached_property
    def per_vector(self) -> tuple[float, float, float]:
        """The instructions of all passes, those of one fetch, and the special functions."""
        vectors = self.demand.vectors
        width, roles = vectors.width, vectors.work.roles
        divide = 5 if self.demand.static else 16

        def fetch(access: Access, storing: bool = False) -> float:
            kind, each = vectors.kinds[access], len(access.runs(roles.vector)) - 1
            index = 2 + divide * max(len(access.runs(roles.along)) - 1, 0)
            if kind == "strided" or (kind == "shifted" and storing):
                return index + width * (4 + divide * max(each, 0) * (not self.demand.column))
            return index + (22 if kind == "shifted" else 1)

        total = special = 0.0
        for walk in vectors.work.passes:
            terms = (*walk.terms, *walk.reductions, *walk.sweeps)
            total += 2 + width * (sum(map(_instructions, terms)) + len(walk.stores))
            total += sum(
                fetch(t.attr) for t in walk.terms if t.op == "load" and t not in vectors.heavy
            )
            total += sum(fetch(store.access, True) for store in walk.stores)
            special += width * sum(map(_special, terms))
        return total, sum(fetch(term.attr) for term in vectors.heavy), special

    @cached_property
    def stretches(self) -> list[tuple[int, str, int, bool]]:
        """For each full-size operand: itemsize, contiguous space, its length, and if vectored."""
        vectors, roles = self.demand.vectors, self.demand.vectors.work.roles
        found = []
        for access in self.full:
            way, run = "neither", 1
            for name, space in (("rows", roles.rows), ("along", roles.along)):
                size, stride = (access.runs(space) or [(1, 0)])[-1]
                if stride == 1:
                    way, run = name, size if isinstance(size, int) else 1024
            found.append(
                (access.buffer.dtype.itemsize, way, run, vectors.kinds[access] != "strided")
            )
        return found

    @cached_property
    def accesses(self) -> int:
        """The instructions that move one vector of each full-size operand."""
        vectors = self.demand.vectors
        stored = {store.access for store in vectors.work.task.stores}
        kinds = ((vectors.kinds[access], access in stored) for access in self.full)
        return sum(
            vectors.width if kind in ("strided", "shifted" * store) else 1 for kind, store in kinds
        )

    @cached_property
    def direct(self) -> bool:
        """Whether what it holds can be copied straight to shared memory, all batches at once."""
        vectors = self.demand.vectors
        return all(
            vectors.kinds[t.attr] == "aligned" and vectors.bytes_of([t]) >= 4 for t in vectors.heavy
        )

    def _contiguity(self, g: Geometry, together: float) -> tuple[float, float, float, float]:
        """The profile's pieces, straddles and strips, and the lines for a vector of each."""
        demand, width = self.demand, self.demand.vectors.width
        across = g.rows // width if demand.column else g.rows
        walkers = max(WARP // across, 1) if demand.column else min(g.lanes, WARP)
        pieces = straddles = strips = lines = 0.0
        for itemsize, way, run, vectored in self.stretches:
            # A block takes `tile` contiguous elements, and one instruction of a warp `warp`.
            tile = warp = 1
            if way == "rows":
                tile = 4096 if g.rows >= demand.rows == run else min(g.rows, run)
                warp = min(tile, WARP * width if demand.column else WARP // walkers)
            elif way == "along":
                whole = run == demand.length and g.parts == 1
                tile = (
                    4096
                    if whole
                    else min(run, g.lanes * g.unroll * (1 if demand.column else width))
                )
                warp = min(walkers * (width if vectored or not demand.column else 1), run)
            # Where a row is made of short runs, the next row's often lie beside them.
            beside = g.rows if way == "along" and run < demand.length else 1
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
                1 if vectored or demand.column else width
            )
        total = max(self.element_bytes, 1)
        return pieces / total, straddles / total, strips / total, lines

    def _merges(self, g: Geometry) -> float:
        """The words of totals that a thread merges in a turn."""
        demand, width = self.demand, self.demand.vectors.width
        team = demand.team(g)
        words = float(len(demand.spread) + sum(demand.folds))
        for size in filter(None, demand.totals):
            merges = math.log2(team) + (g.lanes / team + width if demand.column else 0)
            if not demand.column and g.lanes > WARP:
                merges += 1 + math.ceil(math.log2(g.lanes / WARP))
            if g.meet in ("cluster", "gang"):
                merges += math.ceil(g.parts / team) + math.log2(min(team, g.parts))
            words += merges * size / 4
        return words

    def _collects(self, g: Geometry) -> tuple[float, float]:
        """A thread's loads of partial results, and the cache lines that a warp's take."""
        if not self.demand.collected:
            return 0, 0
        groups, _, team, parts = self.demand.collecting(g)
        loads = math.ceil(parts / team) * self.demand.collected / 4
        return loads, loads * min(WARP // team, groups)

    @cached_property
    def collecting(self) -> float:
        """The instructions that each part of a row adds to the map that will collect them."""
        roles = self.demand.vectors.work.roles
        if not roles.collected:
            return 0
        runs = [run for _, way, run, _ in self.stretches if way == "along"]
        neighbours = self.count(roles.fold) if roles.fold else max(runs, default=1)
        return self.demand.elements / neighbours

    def profile(self, g: Geometry) -> Profile:
        demand, vectors = self.demand, self.demand.vectors
        device, width, passes = demand.device, vectors.width, len(demand.totals)
        elements = float(demand.outer) * demand.rows * demand.length
        jobs, capacity = demand.outer * math.ceil(demand.rows / g.rows), demand.capacity(g)
        _, workers, sets = demand.grid(g, demand.outer, demand.rows, demand.positions)
        assert isinstance(workers, int) and isinstance(sets, int)
        if g.meet == "gang":  # only whole gangs make progress, and each makes way for another
            sets = min(sets, max(capacity // g.parts, 1))
        blocks, each = sets * g.parts, math.ceil(jobs / sets)
        starts, waves = math.ceil(blocks * g.resident / capacity), blocks / capacity
        resident = min(starts, g.resident)

        items = min(g.unroll * g.batches, math.ceil(demand.positions / g.lanes))
        arithmetic, fetch, special = self.per_vector
        fetches = passes if g.hold == "memory" else 1
        pieces, straddles, strips, lines = self._contiguity(
            g, max(min(blocks, capacity) / g.parts, 1)
        )
        share, held = elements / (jobs * g.parts), demand.held_bytes / width
        once, by_each = self.side_bytes
        weights = self.weight_bytes * g.lanes * items
        l1 = _L1_EXTRA + device.shared_per_processor - resident * sum(demand.shared(g))  # type: ignore[arg-type]
        meetings = sum(map(bool, demand.totals))
        cached = self._cached(min(blocks, capacity) * share * held)
        batches = g.batches if g.hold == "memory" or not self.direct else 1
        ring = demand.sweep and g.hold == "shared"
        sweeping = demand.sweep and not self.later_walks
        collects, collected_lines = self._collects(g)
        later_instructions = self.later_instructions + self.collecting * g.parts
        return Profile(
            processors=device.processors,
            turns=each * starts,
            rounds=each * (math.ceil(waves) + max(waves, 1)) / 2,
            starts=starts,
            slack=(waves > 1 and g.hold != "memory") * (1 - waves / math.ceil(waves)),
            sparse=math.log(max(device.processors / blocks, 1)),
            lone=g.resident == 1 and not ring,
            spillover=g.meet == "cluster" and g.parts > 2 and 1 < waves < 2,
            warps=math.ceil(resident * g.threads / WARP / 4) * 4 / resident,
            resident_warps=resident * g.threads / WARP,
            bytes=elements * self.element_bytes,
            reread=elements * held * (fetches - 1),
            cached=cached,
            side=2 * once
            + 2 * by_each * (workers * (1 + vectors.ragged) if demand.sweep else g.parts),
            turn_bytes=share * (self.element_bytes + held * (fetches - 1)),
            refetched=0
            if g.early and demand.sweep
            else weights * min(2 * weights * g.parts / l1, 1),
            pieces=pieces,
            straddles=straddles,
            strips=strips,
            instructions=items * (arithmetic + fetch * fetches)
            + vectors.ragged * (arithmetic / width + 40)
            + 3 * collects,
            merges=self._merges(g),
            special=items * special,
            accesses=items * self.accesses * (fetches + 1) / 2 + collects,
            lines=items * (lines * (fetches + 1) / 2 + weights / (g.lanes * items) / 4)
            + collected_lines,
            staged=items * (g.hold == "shared") * (passes + 1) * demand.held_bytes / 16,
            thin=g.hold == "registers"
            and demand.column
            and demand.held_bytes < 16 * len(vectors.heavy),
            narrow=g.hold == "shared" and demand.held_bytes < 16 * len(vectors.heavy),
            held=g.hold == "registers" and g.unroll * demand.held_words / 64,
            uneven=demand.column and demand.rows % g.rows > 0,
            unringed=demand.sweep and not ring,
            gang_blocks=(g.meet == "gang") * g.parts,
            trips=batches * (1 + (fetches - 1) * (1 - cached)),
            cached_trips=batches * (fetches - 1) * cached
            + (bool(demand.spread) and batches > 1)
            + (bool(weights) and not g.early) * g.batches,
            staggered=stagger(demand, g) is not None,
            fragile=demand.sweep and g.meet == "cluster",
            code=max(g.unroll * (arithmetic + fetch) / _CACHED_INSTRUCTIONS - 1, 0),
            clusters=meetings * (g.meet == "cluster"),
            cluster_size=math.log2(g.parts) * (g.meet == "cluster"),
            gangs=meetings * (g.meet == "gang"),
            gathers=(g.meet == "gang") * math.ceil(g.parts / 4 / demand.team(g)),
            mail=(g.meet == "gang") * g.rows * g.parts * sum(demand.totals),
            ring=ring,
            prefetches=demand.sweep * g.prefetch / items,
            rolls=g.persistent and g.hold == "shared" and each > 1,
            shelved=g.hold == "shared",
            transposes=vectors.transposes,
            load=resident * share * held / batches * (1 + ring),
            spills=g in demand.spilled
            or demand.registers(g) > min(65536 // (g.threads * g.resident), MAX_REGISTERS),
            later_bytes=self.later_bytes,
            later_instructions=later_instructions / WARP / device.processors,
            later_cached=self._cached(elements * self.element_bytes),
            later_kernels=self.later_kernels + _COLLECTING * vectors.work.roles.collected,
            later_walks=self.later_walks,
            later_transposes=self.later_transposes,
            sweeping=sweeping,
            single=sweeping and g.rows == 1,
            lopsided=sweeping and g.threads % (4 * WARP) > 0,
        )

    def _cached(self, size: float) -> float:
        return 1 / (1 + (size / (_L2_SHARE * self.demand.device.l2_bytes)) ** 2)


def stagger(demand: Demand, g: Geometry) -> tuple[int, float] | None:
    """The sets of blocks in the first wave, and the cycles by which each trails the one before.

    It pays when large tiles take a few waves. A set waits about as long as those before it need
    the memory for, so the cycles are for each element of a row's length.
    """
    sets, jobs = demand.capacity(g) // g.parts, demand.outer * math.ceil(demand.rows / g.rows)
    holds = g.hold != "memory" and not demand.streams and not demand.sweep
    if not holds or not (demand.column or g.meet == "gang") or jobs < 1.5 * sets:
        return None
    size = g.rows * demand.held_bytes / demand.vectors.width
    return sets, size * _STAGGER_CYCLES / demand.device.processors


def estimate(demand: Demand) -> Estimate:
    """Takes stock of what the kernel leaves: each further walk over its domain is another read."""
    work, blank = demand.vectors.work, Estimate(demand, 0, 0, 0, 0, False)
    rest, domain = work.rest, work.roles.domain
    walks = {(operand_axes(t), t.attr) for t in rest.terms if t.op in REDUCTIONS}
    stores = [store.access for store in rest.stores if store.access.axes >= domain]
    again = sum(axes >= domain for axes, _ in walks)
    reads = again + bool(stores)
    loads = [access for access in rest.loads if access.axes >= domain]
    moved = sum(access.buffer.dtype.itemsize for access in loads * reads + stores)
    innermost = {memory_order(domain, [access])[-1:] for access in loads + stores}
    # A reduction within another's domain comes along with it, if it is of use to that kernel.
    domains = {axes for axes, _ in walks}
    inner = [
        t for t in rest.terms if t.op in REDUCTIONS and any(operand_axes(t) < d for d in domains)
    ]
    kernels = len(walks - {(operand_axes(term), term.attr) for term in inner}) + again
    kernels += any(not feeds_back(rest, term) for term in inner)
    kernels += any(not any(s.access.axes <= d for d in domains) for s in rest.stores)
    arithmetic = reads * sum(_instructions(term) for term in rest.terms if term.axes >= domain)
    count = blank.count(domain)
    return Estimate(demand, moved * count, arithmetic * count, kernels, reads, len(innermost) > 1)
