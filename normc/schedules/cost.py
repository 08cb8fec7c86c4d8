"""Estimates how long a kernel takes, in microseconds, to rank the candidates for it.

The constants were fitted to timings of many shapes and geometries on Hopper. They scale with the
number of processors, and only the ranking matters.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from normc.ir.ops import OPS
from normc.passes.task import REDUCTIONS, Access, Axis, Term, extent
from normc.schedules.geometry import MAX_REGISTERS, WARP, Demand, Geometry
from normc.schedules.roles import feeds_back, operand_axes


@dataclass(frozen=True)
class Machine:
    bandwidth: float = 29e3  # bytes a microsecond from memory, for each processor
    burst: float = 70e3  # what one processor can draw when the others leave it room
    issue: float = 5000  # warp instructions a microsecond on one processor
    step: float = 0.0012  # one instruction of a thread that runs alone
    trip: float = 0.8  # a wait for memory
    cached_trip: float = 0.35  # a wait for the L2
    prefetched: float = 0.1  # what is left of a trip that began a row earlier
    barrier: float = 0.08
    cluster: float = 0.6
    gang: float = 2.0
    cooperative: float = 3.0  # clearing the counters, and the slower launch
    launch: float = 1.6  # a further kernel
    block: float = 0.03  # a processor's time to start a block
    segment: float = 10  # bytes of bus time that each contiguous piece wastes
    straddle: float = 16  # and more if it is no multiple of a sector
    reread: float = 0.35  # the price of a byte that is still in the L2
    streaming: float = 1.1  # a later kernel's time over that of its bytes
    staging: float = 1.0  # instructions an element for going through shared memory
    setup: float = 50  # a thread's instructions for each tile
    tail: float = 0.3  # the share of a block's life in which the GPU fills or drains
    sharpness: float = 3.0  # how well memory, arithmetic and waiting overlap


MACHINE = Machine()

_INSTRUCTIONS = {
    "load": 1, "cast": 2, "quotient": 5, "div": 9, "square": 1, "relu": 1, "abs": 0, "neg": 0,
    "leaky_relu": 2, "sigmoid": 6, "silu": 7, "rsqrt": 3, "minimum": 1, "maximum": 1,
    "at_most": 1, "at_least": 1, "round": 2, "moments": 3, "merge": 12, "sum": 0.5, "max": 1,
}  # fmt: skip


def _instructions(term: Term) -> float:
    cheap = term.op in OPS and "(" not in OPS[term.op].c
    return _INSTRUCTIONS.get(term.op, 0.8 if cheap else 16)


@dataclass(frozen=True)
class Estimate:
    demand: Demand
    later_bytes: float  # what the kernels after this one will move
    later_kernels: int

    def count(self, axes: frozenset[Axis]) -> float:
        """The elements over some of the kernel's axes."""
        demand, roles = self.demand, self.demand.vectors.work.roles
        total = 1.0
        spaces = (roles.outer, demand.outer), (roles.rows, demand.rows), (roles.along, demand.length)
        for space, size in spaces:
            have, lack = (extent(a for a in space if (a in axes) is side) for side in (True, False))
            total *= have if isinstance(have, int) else size / lack if isinstance(lack, int) else size**0.5
        return total

    @cached_property
    def full(self) -> list[Access]:
        vectors = self.demand.vectors
        return [access for access in vectors.kinds if access.axes == vectors.work.roles.domain]

    @cached_property
    def element_bytes(self) -> int:
        return sum(access.buffer.dtype.itemsize for access in self.full)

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
    def item_instructions(self) -> tuple[float, float]:
        """For one vector in all passes: the arithmetic, and each fetch of the held operands."""
        vectors = self.demand.vectors
        width, roles = vectors.width, vectors.work.roles
        divide = 5 if self.demand.static else 25

        def fetch(access: Access, storing: bool = False) -> float:
            kind, each = vectors.kinds[access], len(access.runs(roles.vector)) - 1
            index = 2 + divide * max(len(access.runs(roles.along)) - 1, 0) / (1 if kind == "broadcast" else 2)
            if kind == "strided" or (kind == "shifted" and storing):
                return index + width * (4 + divide * max(each, 0) * (not self.demand.column))
            return index + (22 if kind == "shifted" else 1)

        total = 0.0
        for walk in vectors.work.passes:
            terms = (*walk.terms, *walk.reductions, *walk.sweeps)
            total += 2 + width * (sum(map(_instructions, terms)) + len(walk.stores))
            total += sum(fetch(t.attr) for t in walk.terms if t.op == "load" and t not in vectors.heavy)
            total += sum(fetch(store.access, True) for store in walk.stores)
        return total, sum(fetch(term.attr) for term in vectors.heavy)

    @cached_property
    def pieces(self) -> list[tuple[int, str, float]]:
        """For each full-size operand: its itemsize, the way it is contiguous, and for how long."""
        vectors, roles = self.demand.vectors, self.demand.vectors.work.roles
        found = []
        for access in self.full:
            way, run = "neither", 1.0
            for name, space in (("rows", roles.rows), ("along", roles.along)):
                size, stride = (access.runs(space) or [(1, 0)])[-1]
                if stride == 1:
                    way, run = name, size if isinstance(size, int) else 1024
            if way != ("rows" if self.demand.column else "along") and vectors.kinds[access] != "transposed":
                way = "against " + way
            found.append((access.buffer.dtype.itemsize, way, run))
        return found

    def waste(self, g: Geometry, m: Machine) -> tuple[float, float]:
        """Bus time over that of the useful bytes, and the cache lines that a warp's access takes."""
        demand, width = self.demand, self.demand.vectors.width
        bus = lines = 0.0
        across = g.rows // width if demand.column else g.rows
        for itemsize, way, run in self.pieces:
            # `tile` is the contiguous stretch that a block takes, and `warp` one instruction's.
            if way == "rows":
                whole = g.rows >= demand.rows == run
                tile, warp = (4096, WARP * width) if whole else (min(g.rows, run),) * 2
            elif way == "along":
                walkers = max(WARP // across, 1) if demand.column else min(g.lanes, WARP)
                tile = 4096 if run == demand.length and g.parts == 1 else min(run, g.lanes * g.unroll * width)
                warp = min(walkers * width, run)
            else:
                tile, warp = 1 if way == "against neither" else min(run, g.rows if "rows" in way else run), 1 / width
            size = tile * itemsize
            bus += itemsize * max(1 + (m.segment + m.straddle * bool(size % 32)) / size, 32 / size)
            lines += max(WARP * width / warp, WARP * width * itemsize / 128)
        return bus / max(self.element_bytes, 1), lines

    def time(self, g: Geometry, m: Machine = MACHINE) -> float:
        demand, vectors = self.demand, self.demand.vectors
        device, width, passes = demand.device, vectors.width, len(demand.totals)
        bandwidth, warps = m.bandwidth * device.processors, g.threads / WARP
        elements = float(demand.outer) * demand.rows * demand.length
        jobs = demand.outer * math.ceil(demand.rows / g.rows)
        _, workers, sets = demand.grid(g, demand.outer, demand.rows, demand.positions)
        assert isinstance(workers, int) and isinstance(sets, int)
        if demand.sweep or g.meet == "gang":
            rounds = math.ceil(jobs / sets) * math.ceil(sets * g.parts / demand.capacity(g))
            per_processor = math.ceil(jobs / sets) * math.ceil(sets * g.parts / device.processors)
        else:
            waves = jobs * g.parts / demand.capacity(g)
            rounds = (math.ceil(waves) + max(waves, 1)) / 2  # type: ignore[assignment]
            per_processor = math.ceil(jobs * g.parts * g.resident / demand.capacity(g))

        items = min(g.unroll * g.batches, math.ceil(demand.positions / g.lanes))
        arithmetic, fetch = self.item_instructions
        fetches = passes if g.hold == "memory" else 1
        staged = (g.hold == "shared") * passes * len(vectors.heavy) * width * m.staging / 4
        meeting, waits = self._reductions(g, m)
        edges = vectors.ragged * (arithmetic / width + 40)
        instructions = items * (arithmetic + fetch * fetches + staged) + m.setup + meeting + edges

        bus, lines = self.waste(g, m)
        share = elements / (jobs * g.parts)
        again = (fetches - 1) * demand.held_bytes / width
        active = min(jobs * g.parts, demand.capacity(g)) * share * demand.held_bytes / width
        cached = 1 / (1 + (active / (0.4 * device.l2_bytes)) ** 2)
        once, each = self.side_bytes
        side = 2 * once + 2 * each * (workers if demand.sweep else g.parts)
        mail = (g.meet == "gang") * g.rows * g.parts * sum(demand.totals)
        traffic = elements * bus * (self.element_bytes + again * (1 - cached * (1 - m.reread)))
        block_bytes = share * (self.element_bytes + again) + mail

        trips = m.trip * (m.prefetched if demand.sweep and g.hold == "shared" else 1)
        if g.hold == "memory":
            trips = g.batches * (m.trip + (passes - 1) * (m.trip + cached * (m.cached_trip - m.trip)))
            trips += m.cached_trip * bool(demand.spread)
        trips += m.cached_trip * (bool(demand.weight_words) and not g.early)
        life = trips + waits + instructions * m.step + block_bytes / m.burst
        limits = (
            (traffic + side) / bandwidth,
            per_processor * (warps * max(instructions, items * lines * fetches * 4) / m.issue),
            per_processor * max(block_bytes / m.burst, m.block),
            rounds * life,
        )
        time = sum(limit**m.sharpness for limit in limits) ** (1 / m.sharpness) + m.tail * life
        time += m.cooperative * (g.meet == "gang")
        if demand.registers(g) > min(65536 // (g.threads * g.resident), MAX_REGISTERS):
            time *= 2  # it would spill

        warm = 1 / (1 + (elements * self.element_bytes / (0.4 * device.l2_bytes)) ** 2)
        later = self.later_bytes * m.streaming * (1 - warm * (1 - m.reread) / 2) / bandwidth
        return float(time + later + self.later_kernels * m.launch)

    def _reductions(self, g: Geometry, m: Machine) -> tuple[float, float]:
        """A thread's instructions, and its waits, in bringing a tile's results together."""
        demand, width = self.demand, self.demand.vectors.width
        team = g.team if demand.column else min(g.lanes, WARP)
        instructions, waits = 4.0 * len(demand.spread), m.barrier * bool(demand.spread)
        for size in filter(None, demand.totals):
            merges = math.log2(team) + (g.lanes / team + width if demand.column else 0)
            if not demand.column and g.lanes > WARP:
                merges += 1 + math.ceil(math.log2(g.lanes / WARP))
            waits += m.barrier * (2 * demand.column + (g.lanes > WARP))
            if g.meet in ("cluster", "gang"):
                merges += math.ceil(g.parts / team) + math.log2(team)
                waits += m.cluster if g.meet == "cluster" else m.gang + m.cached_trip * g.parts / team / 4
            instructions += merges * (size + 2) + 20
        for size in demand.folds:
            instructions += 5 * (size + 2) + 20
            waits += 2 * m.barrier
        return instructions, waits


def estimate(demand: Demand) -> Estimate:
    """Takes stock of what the kernel leaves: each further walk over its domain is another read."""
    work, blank = demand.vectors.work, Estimate(demand, 0, 0)
    rest, domain = work.rest, work.roles.domain
    walks = {(operand_axes(t), t.attr) for t in rest.terms if t.op in REDUCTIONS}
    stores = [store.access for store in rest.stores if store.access.axes >= domain]
    again = sum(axes >= domain for axes, _ in walks)
    reads = max(again, bool(stores)) + (bool(again and stores) and work.roles.split)
    sizes = sum(access.buffer.dtype.itemsize for access in rest.loads if access.axes >= domain)
    moved = reads * sizes + sum(access.buffer.dtype.itemsize for access in stores)
    # A reduction within another's domain comes along with it, if it is of use to that kernel.
    domains = {axes for axes, _ in walks}
    inner = [t for t in rest.terms if t.op in REDUCTIONS and any(operand_axes(t) < d for d in domains)]
    kernels = len(domains - set(map(operand_axes, inner))) + again
    kernels += any(not feeds_back(rest, term) for term in inner)
    kernels += any(not any(s.access.axes <= d for d in domains) for s in rest.stores)
    return Estimate(demand, moved * blank.count(domain), kernels)
