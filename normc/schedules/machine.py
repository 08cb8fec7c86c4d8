"""How long a GPU takes over a kernel, from what the kernel does and the card's own figures.

A kernel is limited by the memory bus, or by the SMs: by their work, or by how long each block
lasts. Its time is a smooth maximum of these limits, and then its launches.
"""

from __future__ import annotations

from typing import NamedTuple


class Machine(NamedTuple):
    """What a driver does not report. `python -m benchmarks.calibrate` fits these to timings."""

    # The bus
    efficiency: float = 0.928  # the share of the peak bandwidth that a stream of data gets
    piece: float = 3.58  # bytes of its time lost on each short piece of a tile
    straddle: float = 20.4  # and on one that ends within a sector
    scatter: float = 1.42  # bytes of its time for a byte of statistics, which lie apart
    queue: float = 802000  # bytes in flight on an SM at which a persistent loop gets half of it
    # An SM's work
    access: float = 2.2  # cycles of its load/store unit for a warp's load or store
    line: float = 0.929  # and for each cache line that this touches
    merge: float = 4.02  # instructions to merge one word of a reduction's results
    chunk: float = 24  # instructions round each chunk of a pass
    # Latencies, in cycles
    issue: float = 2.21  # from one instruction of a warp to its next
    memory_latency: float = 935
    cache_latency: float = 504
    cluster_barrier: float = 1340
    gang_barrier: float = 10600  # with the wait for the slowest block
    block_start: float = 172
    # How it all overlaps
    overlap: float = 2.5  # of the bus and the SMs once blocks are out of step; see `_smooth_max`
    drift: float = 3.12  # the phases after which blocks are half out of step
    stagger: float = 4.17  # how much sooner that is if they start one after another
    fill: float = 0.268  # the share of a block's life that passes before the GPU is busy
    drain: float = 0.312  # and that passes while the last of several rounds ends
    launch: float = 0.96  # microseconds


class Profile(NamedTuple):
    """What a kernel does."""

    bandwidth: float  # bytes in a microsecond
    clock: float  # cycles in a microsecond
    # The whole kernel
    bytes: float  # to and from memory
    pieces: float  # of tiles that are narrower than their arrays; tiny or unaligned ones count more
    straddles: float  # pieces that end within a sector
    scattered: float  # bytes of statistics and partial results
    # The busiest SM
    starts: float  # of blocks
    tiles: float
    rounds: float  # tiles that each resident block takes in turn
    phases: float  # times that a resident block turns from loading to working
    staggered: float
    pipelined: float  # a block fetches its next tile while it works on this one
    in_flight: float  # bytes, if its share of the tiles is fixed: a slow SM then ends last
    # One tile
    warps: float  # rounded as an SM's four schedulers share them
    trips: float  # waits for memory
    cache_trips: float
    clusters: float  # all-reduces across a cluster
    gangs: float
    # One warp of it
    instructions: float
    special: float  # uses of the special function unit
    merges: float
    chunks: float  # in all passes
    accesses: float
    lines: float
    # The rest of the region
    later_bytes: float
    later_instructions: float  # of warps, on one SM
    later_special: float
    later_trips: float  # waits for the L2 while partial results are merged
    launches: float  # with this one


FITTED = Machine()
SCHEDULERS = 4  # of an SM. Each issues one instruction in a cycle.
_SPECIAL_CYCLES = 2  # for a warp's exponential or reciprocal


def _smooth_max(power: float, *times: float) -> float:
    """Their sum if `power` is 1, and nearer to their maximum as it grows."""
    return sum(time**power for time in times) ** (1 / power)  # type: ignore[no-any-return]


def duration(p: Profile, m: Machine = FITTED) -> float:
    """In microseconds. It is plain arithmetic, so that the fit can pass arrays."""
    bandwidth = m.efficiency * p.bandwidth
    lost = m.piece * p.pieces + m.straddle * p.straddles + m.scatter * p.scattered
    bus = (p.bytes * (1 + p.in_flight / m.queue) + lost) / bandwidth

    instructions = p.instructions + m.merge * p.merges + m.chunk * p.chunks
    moving = m.access * p.accesses + m.line * p.lines
    work = p.warps * _smooth_max(2, instructions / SCHEDULERS, moving, _SPECIAL_CYCLES * p.special)
    waits = m.memory_latency * p.trips + m.cache_latency * p.cache_trips
    waits += m.cluster_barrier * p.clusters + m.gang_barrier * p.gangs
    life = waits + _smooth_max(2, work, m.issue * instructions)
    sm = _smooth_max(3, p.tiles * work, p.rounds * life, p.starts * m.block_start) / p.clock

    phases = p.phases * (1 + m.stagger * p.staggered)
    overlap = m.overlap * phases / (phases + m.drift) * (1 + p.pipelined)
    own = _smooth_max(1 + overlap, bus, sm)
    own += (m.fill + m.drain * (p.rounds > 1)) * life / p.clock
    cycles = _smooth_max(2, p.later_instructions / SCHEDULERS, _SPECIAL_CYCLES * p.later_special)
    # Later arithmetic costs what this kernel's does, or it would pay to put all of it off.
    later = _smooth_max(1 + m.overlap, p.later_bytes / bandwidth, (1 + m.fill) * cycles / p.clock)
    return own + later + m.cache_latency * p.later_trips / p.clock + m.launch * p.launches
