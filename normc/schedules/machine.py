"""A model of how long a GPU takes over a kernel, in microseconds.

Its constants were fitted to over 10,000 timings on an H200, of many geometries for each shape of
the benchmark, and for the backward of over 300 row norms of random sizes;
`benchmarks.calibrate` refits them. They scale with the number of SMs. Only the ranking
matters, so a constant need not be the hardware's own figure.
"""

from __future__ import annotations

from typing import NamedTuple


class Profile(NamedTuple):
    """What a kernel does. Counts are for one block's work on one tile, or for an SM."""

    sms: float
    tiles: float  # on the busiest SM
    rounds: float  # of all the resident blocks
    starts: float  # blocks started on one SM
    slack: float  # the share of several waves' places that the last one leaves empty
    sparse: float  # the logarithm of the SMs for each block, if there are more
    lone: float  # no other block or tile keeps the SM busy while this one waits
    spillover: float  # large clusters that need a second wave, which starts late
    warps: float  # in a block, rounded as an SM's four schedulers share them
    resident_warps: float
    bytes: float  # that must pass to and from memory
    reread: float  # bytes that are read again
    cached: float  # the share of those that the L2 still has
    side: float  # bytes of statistics and partial results
    tile_bytes: float
    refetched: float  # of a tile's bytes, the weights that do not fit in the L1
    pieces: float  # contiguous pieces of a tile, for each byte
    straddles: float  # those that are no multiple of a sector
    strips: float  # the same for the tiles that are under way together
    instructions: float  # of a thread for a tile
    merges: float  # words of results that a thread merges
    special: float  # a thread's uses of the special function unit
    accesses: float  # a thread's loads and stores
    lines: float  # cache lines that a warp's accesses take
    staged: float  # a thread's vectors that pass through shared memory
    trips: float  # waits for memory
    cached_trips: float
    staggered: float
    code: float  # how far its unrolled code overflows the instruction cache
    clusters: float  # all-reduces across a cluster
    cluster_size: float  # its logarithm
    gangs: float
    gang_blocks: float
    gathers: float  # rounds of loads in a gang's all-reduces
    gang_bytes: float  # the bytes that a block reads in them
    pipelined: float  # the next tile is on its way to shared memory all through this one
    refills: float  # the next tile is on its way during the last pass
    held_shared: float
    narrow: float  # it is held there in vectors of under 16 bytes
    held: float  # the share of 64 registers that hold data
    transposes: float
    load: float  # the bytes that an SM asks for at once
    spills: float
    later_bytes: float  # what the kernels after this one will move
    later_instructions: float  # of warps, on one SM
    later_cached: float
    later_kernels: float
    later_reads: float
    later_transposes: float
    # The rest are set by `Template.cost_terms`.
    thin: float = 0  # data is held in registers in vectors of under 16 bytes
    uneven: float = 0  # the last tile is short of channels
    unpipelined: float = 0  # a persistent loop that waits for each tile
    prefetches: float = 0  # the share of the next tile that is on its way to the L2
    fragile: float = 0  # one wave of clusters, which may not fit on every card
    persistent: float = 0  # a persistent loop that leaves no further read; see `PERSISTENT`
    single: float = 0  # its tile is one row
    lopsided: float = 0  # its warps do not divide among an SM's four schedulers


class Machine(NamedTuple):
    """Most are the price of one unit of the profile's field of a like name."""

    bandwidth: float = 37300  # bytes a microsecond from memory, for each SM
    burst: float = 132000  # what one SM can draw when the others leave it room
    reread: float = 0.0445  # the price of a byte that is still in the L2
    side: float = 4.12
    refetch: float = 0.453
    gang_bytes: float = 4.66
    piece: float = 7.1  # bytes of bus time that each piece wastes
    straddle: float = 69.1
    strip: float = 11.2
    crowding: float = 0.0226  # memory is slower when requests are spread over more of it
    issue: float = 5.69e-05  # one warp's instruction on an SM
    special: float = 0.000175
    access: float = 0.000393
    line: float = 0.000987
    stage: float = 0.00231
    idle_warps: float = 0.631  # with this many resident warps, half the issue slots go unused
    setup: float = 23  # a thread's instructions for a tile, besides its passes
    merge: float = 14.2
    step: float = 0.00102  # one instruction of a thread that runs alone
    trip: float = 0.575
    cached_trip: float = 0.763
    stagger: float = 0.19
    code: float = 0.0254
    fragility: float = 0.0951
    cluster: float = 1.04
    gang: float = 5.5
    skew: float = 0.0164  # the wait for the slowest of twice as many blocks
    gather: float = 0.685
    pipeline: float = 1.19  # how much of the waiting a fetch ahead hides
    prefetch: float = 0.0737
    refill: float = 0.0253
    start: float = 0.0678  # an SM's time to start a block
    cluster_start: float = 0.0454
    gang_start: float = 3.34  # clearing the counters, and taking the first ticket
    tail: float = 0.321  # the share of a tile's time in which the GPU fills or drains
    slack: float = 0.16
    sparse: float = 0.04
    lone: float = 0.08
    spillover: float = 0.22
    exposed: float = 0.685  # the share of a lone block's work that overlaps with nothing
    exposed_wait: float = 0.141
    held_shared: float = 0.0603
    narrow: float = 0.178
    thin: float = 0.0438
    held: float = 0.0222
    uneven: float = 0.0869
    unpipelined: float = 0.02
    gang_block: float = 0.00461
    transposing: float = 0.296
    sharpness: float = 3.21  # how well memory, arithmetic and waiting overlap
    spill: float = 0.5
    launch: float = 1.16  # a further kernel
    read: float = 0.731  # and more if it reads the data
    streaming: float = 1.37  # a later kernel's time over that of its bytes
    later_issue: float = 0.000166
    later_reread: float = 0.49
    single: float = 0.0923  # this and the next apply only to `PERSISTENT`, which inherits them
    lopsided: float = 0.205


USUAL = Machine()
# A persistent loop's blocks last for the whole kernel, and do best with few bytes in flight.
PERSISTENT = Machine(
    bandwidth=119000, burst=70600, side=2.76, crowding=3.79, issue=7.94e-05, stage=0.000858,
    merge=9.65, step=0.000751, trip=0.789, cached_trip=3.18, code=0.053, fragility=0.0789,
    pipeline=1.84, prefetch=0.0304, tail=4.18, exposed=0.281, exposed_wait=0.0479,
    held_shared=0.0676, held=0.0205, unpipelined=0.0257, sharpness=7,
)  # fmt: skip


def _overlapped(sharpness: float, *times: float) -> float:
    """A smooth maximum: activities that go on at once still get in each other's way."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)  # type: ignore[no-any-return]


def duration(p: Profile, m: Machine | None = None) -> float:
    """Plain arithmetic, so that the calibration can pass arrays, along with a machine."""
    m = m or (PERSISTENT if p.persistent else USUAL)
    bandwidth = m.bandwidth * p.sms
    waste = 1 + m.piece * p.pieces + m.straddle * p.straddles + m.strip * p.strips
    traffic = p.bytes + p.reread * (1 - p.cached * (1 - m.reread))
    crowding = 1 + m.crowding * p.load / (p.load + 1e5)
    memory = (traffic * waste * crowding + m.side * p.side) / bandwidth

    instructions = p.instructions + m.setup + m.merge * p.merges
    issuing = m.issue * instructions * (1 + m.idle_warps / p.resident_warps)
    moving = m.access * p.accesses + m.line * p.lines + m.stage * p.staged
    work = p.warps * _overlapped(2, issuing, moving, m.special * p.special)
    transfer = (p.tile_bytes + m.refetch * p.refetched + m.gang_bytes * p.gang_bytes) / m.burst

    waits = m.trip * p.trips + m.cached_trip * p.cached_trips
    waits += m.cluster * p.clusters + m.gang * p.gangs + m.gather * p.gathers
    waits += m.skew * p.cluster_size + m.gang_block * p.gang_blocks
    ahead = 1 + m.pipeline * p.pipelined + m.prefetch * p.prefetches + m.refill * p.refills
    ahead += m.stagger * p.staggered
    life = (waits + transfer) / ahead + m.step * instructions
    starting = p.starts * (m.start + m.cluster_start * p.cluster_size)
    limits = (memory, p.tiles * work, p.tiles * transfer, p.rounds * life, starting)
    time = _overlapped(m.sharpness, *limits) + m.tail * life
    time += p.rounds * (m.exposed * work + m.exposed_wait * waits) / ahead
    penalty = m.spill * p.spills + m.code * p.code + m.fragility * p.fragile
    penalty += m.held_shared * p.held_shared + m.narrow * p.narrow + m.transposing * p.transposes
    penalty += (
        m.thin * p.thin + m.held * p.held + m.unpipelined * p.unpipelined + m.uneven * p.uneven
    )
    penalty += m.lone * p.lone + m.spillover * p.spillover
    penalty += m.single * p.single + m.lopsided * p.lopsided
    time *= (1 + penalty) / (1 + m.slack * p.slack + m.sparse * p.sparse)

    streaming = p.later_bytes * (m.streaming - m.later_reread * p.later_cached) / bandwidth
    later = _overlapped(m.sharpness, streaming, m.later_issue * p.later_instructions)
    launches = m.launch * p.later_kernels + m.read * p.later_reads + m.gang_start * (p.gangs > 0)
    return time + (later + launches) * (1 + m.transposing * p.later_transposes)
