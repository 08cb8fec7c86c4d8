"""Running variants on a GPU in memory of their own, for their results and cold-L2 time."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy

from normc.compiler.builder import Built
from normc.compiler.problem import Problem, shape_of
from normc.compiler.variant import WORKSPACE_ALIGNMENT
from normc.ir.program import Node, Program
from normc.ir.sizes import ceil_div, evaluate
from normc.ir.structural import STRUCTURAL
from normc.runtime import driver
from normc.runtime.cuda import Cuda
from normc.runtime.launch import Code, Launch, Pointer
from normc.schedules.device import Device

_COLD = 3  # times the L2's size, between two uses of an address
_FEWEST_CALLS, _MOST_CALLS = 4, 128  # in one CUDA graph
_TILE = 65_521  # random elements that an array repeats; a prime, so that rows differ
_WINDOWS, _WINDOW = 32, 8192  # how much of a large result is read back
_SCALAR = 0.5  # a valid eps, momentum or scale

_COPY = Code(
    "normc_copy",
    """
extern "C" __global__ void normc_copy(const uint4* from, uint4* to, long long count) {
  const long long i = blockIdx.x * 512LL + threadIdx.x, j = i + 256;
  if (j < count) {
    const uint4 a = from[i], b = from[j];
    to[i] = a;
    to[j] = b;
  } else if (i < count) {
    to[i] = from[i];
  }
}
""",
    "PPq",
)

Timer = Callable[[int], float]
"""Takes a number of replays, and gives the median microseconds of one call."""


@contextmanager
def bench(program: Program, problem: Problem, device: Device) -> Iterator[Bench]:
    """It has a stream of its own, so it leaves the caller's work and any capture alone."""
    assert problem.ordinal is not None
    with driver.gpu(problem.ordinal).current(), ExitStack() as cleanup:
        yield Bench(program, problem, device, Cuda(device.chip, problem.ordinal), cleanup)


def beside_copy(program: Program, built: Built, problem: Problem, size: int) -> list[float]:
    """The microseconds of a call, and of a plain copy that moves `size` bytes."""
    with bench(program, problem, built.device) as operands:
        return in_turn([operands.timer(built), operands.copy_timer(size)])


class Bench:
    """Sets of made-up operands, which successive calls take in turn."""

    def __init__(
        self, program: Program, problem: Problem, device: Device, backend: Cuda, cleanup: ExitStack
    ) -> None:
        self._program, self._problem = program, problem
        self._backend, self._cleanup = backend, cleanup
        non_blocking = int(driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._stream = int(self._own("cuStreamDestroy", "cuStreamCreate", non_blocking))
        cleanup.callback(driver.api().cuStreamSynchronize, self._stream)
        self._floats = [_SCALAR if n.op == "scalar" else n.attr for n in program.floats]
        self._written = [program.arrays.index(state) for state, _ in program.updates]
        self._written += range(len(program.arrays), len(program.buffers))

        self._counts: list[int] = []  # the elements that each buffer spans, gaps included
        self._offsets: list[int] = []
        self._size = 0
        for node, strides, layout in zip(
            program.buffers, problem.strides, problem.layouts, strict=True
        ):
            shape, itemsize = shape_of(node, problem.values), node.dtype.itemsize
            reach = sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
            self._counts.append(0 if 0 in shape else reach + 1)
            if layout.alias is None:
                self._offsets.append(self._size + (0 if layout.aligned else itemsize))
                self._size += _aligned((self._counts[-1] + 1) * itemsize)
            else:
                self._offsets.append(self._offsets[layout.alias])

        cold = _COLD * device.l2_bytes
        self._sets = min(math.ceil(cold / self._size), _MOST_CALLS)
        self._spare = max(cold - self._sets * self._size, 0)  # written to push tiny sets out
        self._memory = self._allocate(self._sets * self._size + self._spare)
        self._workspace, self._workspace_size = 0, 0
        self._fill(range(len(program.buffers)))
        self._repeat(self._memory, self._size, self._sets * self._size)

    def results(self, built: Built) -> list[Any]:
        """What one call writes, from the same operands every time. Large arrays are sampled."""
        call = self._bind(built)
        self._fill(self._written)
        if self._workspace_size:
            driver.call(
                "cuMemsetD8Async", self._workspace, 0xFF, self._workspace_size, self._stream
            )
        call(0)
        return [self._sample(slot) for slot in self._written]

    def timer(self, built: Built) -> Timer:
        return self._timer(self._bind(built))

    def copy_timer(self, size: int) -> Timer:
        """For a kernel that only reads and writes `size` bytes in all. It spoils the operands."""
        count = max(min(size, self._size) // 32, 1)
        arguments = (Pointer(0), Pointer(0, 16 * count), count)
        launch = Launch(self._backend.build(_COPY), arguments, math.ceil(count / 512), 256)
        run = self._backend.bind([launch])
        return self._timer(lambda i: run([self._memory + i * self._size], [], self._stream))

    def _own(self, destroy: str, create: str, *args: object) -> Any:
        handle = driver.call(create, *args)
        self._cleanup.callback(getattr(driver.api(), destroy), handle)
        return handle

    def _allocate(self, size: int) -> int:
        if not driver.gpu(driver.current_device()).has_pools:
            return int(self._own("cuMemFree", "cuMemAlloc", size))
        pointer = int(driver.call("cuMemAllocAsync", size + WORKSPACE_ALIGNMENT, self._stream))
        self._cleanup.callback(driver.api().cuMemFreeAsync, pointer, self._stream)
        return _aligned(pointer)

    def _fill(self, slots: Sequence[int]) -> None:
        for slot in slots:
            dtype, start = self._program.buffers[slot].dtype, self._memory + self._offsets[slot]
            if count := self._counts[slot]:
                tile = self._made_up(slot, count).astype(dtype.numpy)
                driver.call("cuMemcpyHtoDAsync", start, tile.ctypes.data, tile.nbytes, self._stream)
                driver.call("cuStreamSynchronize", self._stream)
                self._repeat(start, tile.nbytes, count * dtype.itemsize)

    def _made_up(self, slot: int, count: int) -> Any:
        """The elements that an array repeats."""
        node = self._program.buffers[slot]
        if tables := _indexed_by(node, self._program):  # no slot of a scatter may occur twice
            rows = min(shape_of(table, self._problem.values)[0] for table in tables)
            return numpy.where(numpy.arange(count) < rows, numpy.arange(count), -1)
        # Positive values suit variances, logarithms and roots.
        values = numpy.random.default_rng(slot).uniform(0.25, 2, min(count, _TILE))
        return values if node.dtype.is_float else values > 1

    def _repeat(self, start: int, filled: int, total: int) -> None:
        while size := min(filled, total - filled):
            driver.call("cuMemcpyDtoDAsync", start + filled, start, size, self._stream)
            filled += size

    def _sample(self, slot: int) -> Any:
        dtype, count = self._program.buffers[slot].dtype, self._counts[slot]
        windows, width = (1, count) if count <= _WINDOWS * _WINDOW else (_WINDOWS, _WINDOW)
        sample = numpy.empty((windows, width), dtype.numpy)
        for i, row in enumerate(sample if count else ()):
            first = i * (count - width) // max(windows - 1, 1)
            source = self._memory + self._offsets[slot] + first * dtype.itemsize
            driver.call("cuMemcpyDtoHAsync", row.ctypes.data, source, row.nbytes, self._stream)
        driver.call("cuStreamSynchronize", self._stream)
        return sample

    def _bind(self, built: Built) -> Callable[[int], None]:
        """A call on the set of the given number."""
        values = self._problem.values
        if (size := evaluate(built.variant.workspace, values)) > self._workspace_size:
            self._workspace, self._workspace_size = self._allocate(size), size
        run = self._backend.bind(built.variant.launches(built.binaries, values))
        workspace = self._workspace  # a later variant may replace it with a larger one

        def call(number: int) -> None:
            pointers = [self._memory + number * self._size + offset for offset in self._offsets]
            run([*pointers, workspace], self._floats, self._stream)

        return call

    def _timer(self, call: Callable[[int], None]) -> Timer:
        """Calls are replayed from a CUDA graph, so that the GPU never waits for the host."""
        stream, calls = self._stream, self._sets * math.ceil(_FEWEST_CALLS / self._sets)
        relaxed = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        driver.call("cuStreamBeginCapture", stream, relaxed)
        try:
            for i in range(calls):
                call(i % self._sets)
        except BaseException:
            _, spoiled = driver.api().cuStreamEndCapture(stream)
            if spoiled and int(spoiled):
                driver.api().cuGraphDestroy(spoiled)
            raise
        graph = self._own("cuGraphDestroy", "cuStreamEndCapture", stream)
        replay = self._own("cuGraphExecDestroy", "cuGraphInstantiate", graph, 0)
        spare = self._memory + self._sets * self._size

        def time(replays: int) -> float:
            events = [self._own("cuEventDestroy", "cuEventCreate", 0) for _ in range(2 * replays)]
            pairs = list(zip(events[::2], events[1::2], strict=True))
            driver.call("cuGraphLaunch", replay, stream)  # the host gets ahead meanwhile
            for start, end in pairs:
                if self._spare:
                    driver.call("cuMemsetD8Async", spare, 0, self._spare, stream)
                driver.call("cuEventRecord", start, stream)
                driver.call("cuGraphLaunch", replay, stream)
                driver.call("cuEventRecord", end, stream)
            driver.call("cuStreamSynchronize", stream)
            times = [driver.milliseconds(*pair) for pair in pairs]
            return statistics.median(times) * 1000 / calls

        return time


def in_turn(timers: Sequence[Timer]) -> list[float]:
    """Each one's time. They take turns, so that a change of clock speed affects them alike."""
    rounds = [[timer(3) for timer in timers] for _ in range(7)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _indexed_by(array: Node, program: Program) -> list[Node]:
    """The tables of the gathers and scatters that `array` indexes, if it has no other use."""
    views, tables = {array}, []
    for node in program.nodes:
        if views.isdisjoint(node.args):
            continue
        if node.op in ("gather", "scatter") and views.isdisjoint(node.args[:-1]):
            tables.append(node.args[0])
        elif node.op in STRUCTURAL and STRUCTURAL[node.op].is_view:
            views.add(node)
        else:
            return []
    return tables


def _aligned(number: int) -> int:
    return ceil_div(number, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
