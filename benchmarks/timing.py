"""Device time, launches and peak memory of a step. Time comes from replaying a CUDA graph."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from benchmarks.inputs import InputSet

Step = Callable[[InputSet], object]
REPLAY_MS = 4.0
FEWEST_REPLAYS = 5
WARM_UP_SECONDS = 2.0
# A capture cannot take memory back from torch's cache, so the cache must leave it room.
MOST_CACHED_SHARE = 0.7


def device_time(run: Step, sets: Sequence[InputSet]) -> float:
    """The median microseconds of `run` on one set. It must return whatever it writes."""
    graph = torch.cuda.CUDAGraph()
    _capture(graph, run, sets)
    replays = max(FEWEST_REPLAYS, math.ceil(REPLAY_MS / min(_replay_ms(graph, 2))))
    # The first half brings the clocks up.
    return statistics.median(_replay_ms(graph, 2 * replays)[replays:]) * 1e3 / len(sets)


def warm_up() -> None:
    """Keeps the card busy for a while. One that has just started can be three times as slow."""
    if torch.cuda.is_available():
        x, end = torch.ones(2**28, device="cuda"), time.monotonic() + WARM_UP_SECONDS
        while time.monotonic() < end:
            x.neg_()[0].item()


def count_launches(run: Step, inputs: InputSet) -> int:
    """How many kernels, copies and memsets one step puts on the stream."""
    from cuda.bindings import driver

    graph = torch.cuda.CUDAGraph(keep_graph=True)
    _capture(graph, run, [inputs])
    status, _, count = driver.cuGraphGetNodes(driver.CUgraph(graph.raw_cuda_graph()))
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cuGraphGetNodes gave {status!r}")
    return count


def peak_bytes(run: Step, inputs: InputSet) -> int:
    """The most memory that a warm step holds at once beyond its inputs, results included.

    Autograd's thread may let go of one step's tensors during the next, which then reads too low.
    """
    run(inputs)
    peaks = []
    for _ in range(3):
        time.sleep(0.002)
        torch.cuda.reset_peak_memory_stats()
        # Allocated bytes would count how much too large the cached blocks happened to be.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        run(inputs)
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    return max(peaks)


def gpu_works() -> bool:
    """False once a faulting kernel or a broken capture has spoiled the GPU for this process."""
    try:
        x = torch.randn(1, device="cuda")
        _capture(torch.cuda.CUDAGraph(), lambda _: -x, [InputSet((), (), ())])
    except (RuntimeError, AssertionError):  # the latter is from a torch without CUDA
        return False
    return True


def _capture(graph: torch.cuda.CUDAGraph, run: Step, sets: Sequence[InputSet]) -> None:
    """Unlike `torch.cuda.graph`, this seldom frees memory: timings just after that read high."""
    stream, first_graph = _capture_context()
    torch.cuda.synchronize()
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    if torch.cuda.memory_reserved() > MOST_CACHED_SHARE * total:
        torch.cuda.empty_cache()
        time.sleep(0.5)
    with torch.cuda.stream(stream):
        for _ in range(2):
            run(sets[0])
        torch.cuda.synchronize()
        graph.capture_begin(pool=first_graph.pool())
        try:
            # Holding every result until the end keeps the sets' outputs apart.
            results = [run(inputs) for inputs in sets]
        finally:
            graph.capture_end()
    del results


@functools.cache
def _capture_context() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """The stream of all captures, and a graph that keeps their shared memory pool alive."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x = torch.ones(1, device="cuda").neg()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        x.neg()
        graph.capture_end()
    return stream, graph


def _replay_ms(graph: torch.cuda.CUDAGraph, replays: int) -> list[float]:
    """Replays are queued back to back, so that the GPU never waits for the host."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
