"""What every back end is asked to do: build kernels, and run launches of them in order."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Protocol


@dataclass(frozen=True)
class Code:
    """A self-contained source with one `extern "C"` kernel."""

    name: str
    source: str
    params: str  # one `struct` code a parameter: P pointer, i int, q long long, f float, d double
    contract: bool = True  # the compiler may turn a multiply and an add into one instruction


@dataclass(frozen=True)
class Binary:
    """A built kernel. Back ends that have no registers to count leave those None."""

    code: Code
    image: bytes
    registers: int | None = None
    spills: int | None = None  # bytes


@dataclass(frozen=True)
class Pointer:
    """An argument that is `offset` bytes past the call's pointer number `slot`."""

    slot: int
    offset: int = 0


@dataclass(frozen=True)
class Scalar:
    """An argument that is the call's float number `slot`."""

    slot: int


@dataclass(frozen=True)
class Launch:
    """One launch over a one-dimensional grid."""

    binary: Binary
    args: tuple[Pointer | Scalar | int | float, ...]
    blocks: int
    threads: int
    shared: int = 0  # bytes of dynamic shared memory
    cluster: int = 1  # consecutive blocks in a thread block cluster
    gang: int = 1  # blocks that share a row, and do best if they are resident together
    dependent_launch: bool = False  # programmatic: it may start before the previous one ends
    clear: tuple[Pointer, int] | None = None  # bytes to set to zero first
    cooperative: bool = False  # all blocks must be resident together


Runner = Callable[[Sequence[int], Sequence[float], int], None]
"""Runs bound launches, given the call's pointers, floats and stream. Safe on any thread."""


class Backend(Protocol):
    def build(self, code: Code) -> Binary:
        """Compile `code`, or fetch it from the cache."""

    def bind(self, launches: Sequence[Launch]) -> Runner:
        """Work out everything that does not change from call to call."""


Picker = Callable[[Sequence[Any]], Sequence[Any]]


def picker(places: Sequence[int]) -> Picker:
    """`itemgetter`, which for fewer than two places would give no sequence."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1 or None) if places else slice(0))


def build_all(build: Callable[[Code], Binary], codes: Sequence[Code]) -> tuple[Binary, ...]:
    # Python starts no pool once the main thread has ended, though other threads may go on.
    if len(codes) <= 1 or not threading.main_thread().is_alive():
        return tuple(map(build, codes))
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # the compilers run without the GIL
        return tuple(pool.map(build, codes))
