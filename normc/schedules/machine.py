"""A model of how long a GPU takes over a kernel, in microseconds.

Its constants were fitted to timings of many shapes and geometries on an H200 by
`benchmarks.calibrate`. They scale with the number of processors, and only the ranking matters.
"""

from __future__ import annotations

from typing import NamedTuple


class Profile(NamedTuple):
    """What a kernel does. A turn is one block's work on one tile."""

    processors: float
    turns: float  # on the busiest processor
    rounds: float  # of all the resident blocks
    starts: float  # blocks started on one processor
    warps: float  # in a block, rounded as a processor's four schedulers share them
    resident_warps: float
    bytes: float  # that must pass to and from memory
    reread: float  # bytes that are read again
    cached: float  # the share of those that the L2 still has
    side: float  # bytes of statistics and partial results
    turn_bytes: float
    refetched: float  # of a turn's bytes, the weights that do not fit in the L1
    pieces: float  # contiguous pieces of a tile, for each byte
    straddles: float  # those that are no multiple of a sector
    strips: float  # the same for the tiles that are under way together
    instructions: float  # of a thread in a turn
    merges: float  # words of totals that a thread merges
    special: float  # a thread's uses of the special function unit
    accesses: float  # a thread's loads and stores
    lines: float  # cache lines that a warp's accesses take
    staged: float  # a thread's vectors that pass through shared memory
    trips: float  # waits for memory
    cached_trips: float
    weight_trips: float  # for weights, which are mostly in the L1
    staggered: float
    fragile: float  # one wave of clusters, which may not fit on every card
    code: float  # how far its unrolled code overflows the instruction cache
    barriers: float
    clusters: float  # meetings
    cluster_size: float  # its logarithm
    gangs: float
    gang_size: float  # its logarithm
    gathers: float  # rounds of loads at a gang's meetings
    mail: float  # the bytes that a block reads at them
    ring: float  # the next tile is on its way to shared memory all through a turn
    prefetches: float  # the share of the next tile that is on its way to the L2
    rolls: float  # the next tile is on its way during the last pass
    shelved: float
    transposes: float
    columns: float  # reductions down a column
    load: float  # the bytes that a processor asks for at once
    spills: float
    later_bytes: float  # what the kernels after this one will move
    later_cached: float
    later_kernels: float
    later_walks: float


class Machine(NamedTuple):
    bandwidth: float = 35000  # bytes a microsecond from memory, for each processor
    burst: float = 330000  # what one processor can draw when the others leave it room
    reread: float = 0.0843  # the price of a byte that is still in the L2
    side: float = 2.73
    refetch: float = 0.157
    mail: float = 7.19
    serial: float = 0.096  # the share of a block's work that its own waits do not overlap
    piece: float = 6.8  # bytes of bus time that each piece wastes
    straddle: float = 3.13
    strip: float = 5.56
    crowding: float = 0.0259  # memory is slower when requests are spread over more of it
    issue: float = 5.04e-05  # one warp's instruction on a processor
    special: float = 0.000961
    access: float = 0.0018
    line: float = 0.000706
    stage: float = 0.0019
    idle_warps: float = 0.424  # with this many resident warps, half the issue slots go unused
    setup: float = 101  # a thread's instructions in a turn, besides its walks
    merge: float = 11.9
    step: float = 0.000536  # one instruction of a thread that runs alone
    trip: float = 0.0932
    cached_trip: float = 0.0318
    weight_trip: float = 0.00154
    stagger: float = 0.34
    code: float = 0.0174
    fragility: float = 0.0968
    barrier: float = 0.00502
    cluster: float = 0.137
    gang: float = 0.152
    skew: float = 0.0383  # the wait for the slowest of twice as many blocks
    column: float = 0.0172
    gather: float = 1.01
    ring: float = 1.15  # how much of the waiting a fetch ahead hides
    prefetch: float = 0.0722
    roll: float = 0.0822
    start: float = 0.0669  # a processor's time to start a block
    cluster_start: float = 0.0209
    cooperative: float = 0.409  # clearing the counters, and the slower launch
    tail: float = 1.33  # the share of a turn in which the GPU fills or drains
    exposed: float = 0.681  # the share of a lone block's work that overlaps with nothing
    exposed_wait: float = 2.54
    shelving: float = 0.0415
    transposing: float = 0.0841
    sharpness: float = 3.45  # how well memory, arithmetic and waiting overlap
    spill: float = 0.52
    launch: float = 1.19  # a further kernel
    walk: float = 0.991  # and more if it walks the data
    streaming: float = 1.07  # a later kernel's time over that of its bytes
    later_reread: float = 0.465


def duration(p: Profile, m: Machine = Machine()) -> float:  # noqa: B008
    """Plain arithmetic, so that the calibration can pass arrays."""
    bandwidth = m.bandwidth * p.processors
    waste = 1 + m.piece * p.pieces + m.straddle * p.straddles + m.strip * p.strips
    traffic = p.bytes + p.reread * (1 - p.cached * (1 - m.reread))
    crowding = 1 + m.crowding * p.load / (p.load + 1e5)
    memory = (traffic * waste * crowding + m.side * p.side) / bandwidth

    instructions = p.instructions + m.setup + m.merge * p.merges
    issue = m.issue * instructions * (1 + m.idle_warps / p.resident_warps)
    units = (issue, m.special * p.special, m.access * p.accesses + m.line * p.lines + m.stage * p.staged)
    work = p.warps * sum(unit**2 for unit in units) ** 0.5
    transfer = (p.turn_bytes + m.refetch * p.refetched + m.mail * p.mail) / m.burst

    waits = m.trip * p.trips + m.cached_trip * p.cached_trips + m.barrier * p.barriers
    waits += m.cluster * p.clusters + m.gang * p.gangs + m.gather * p.gathers
    waits += m.skew * (p.cluster_size + p.gang_size) + m.column * p.columns
    waits += m.weight_trip * p.weight_trips
    ahead = 1 + m.ring * p.ring + m.prefetch * p.prefetches + m.roll * p.rolls
    ahead += m.stagger * p.staggered
    life = (waits + transfer + m.serial * work) / ahead + m.step * instructions
    starting = p.starts * (m.start + m.cluster_start * p.cluster_size)
    limits = (memory, p.turns * work, p.turns * transfer, p.rounds * life, starting)
    time = sum(limit**m.sharpness for limit in limits) ** (1 / m.sharpness)
    time += m.tail * life + p.rounds * (m.exposed * work + m.exposed_wait * waits) / ahead

    later = p.later_bytes * (m.streaming - m.later_reread * p.later_cached) / bandwidth
    launches = m.launch * p.later_kernels + m.walk * p.later_walks + m.cooperative * (p.gangs > 0)
    return time * (1 + m.spill * p.spills + m.shelving * p.shelved + m.transposing * p.transposes + m.fragility * p.fragile + m.code * p.code) + later + launches  # type: ignore[no-any-return]
