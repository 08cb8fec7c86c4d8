"""Turns regions into kernels: takes the cheapest next kernel off a task until nothing is left."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from normc.ir.sizes import always_at_most, minus, plus
from normc.passes.access import Access, Buffer, disjoint, extent, temporary
from normc.passes.task import REDUCTIONS, Store, Task, Term, toposort
from normc.schedules.mapping import memory_order
from normc.schedules.work import Work


class Planned(Protocol):
    @property
    def work(self) -> Work: ...

    @property
    def template_name(self) -> str: ...

    def reads_ahead(self, load: Term) -> bool:
        """Whether it reads a whole row of this before it stores any of that row."""


K = TypeVar("K", bound=Planned)


@dataclass(frozen=True)
class Position:
    """Where a kernel stands: its region, and how many of the region's kernels come before it."""

    region: int
    index: int
    copies: bool = False  # it follows all the regions, and counts among the last one's kernels


def plan(
    regions: Sequence[Task], inputs: Collection[Buffer], choose: Callable[[Task, Position], K]
) -> Iterator[tuple[Position, K]]:
    """`choose` picks a task's next kernel, and is all that differs between back ends.

    A store into an input waits in the workspace while anything could still read the old values.
    """
    reads: dict[Buffer, list[tuple[int, Access]]] = {}
    for number, task in enumerate(regions):
        for access in task.loads:
            reads.setdefault(access.buffer, []).append((number, access))
    copies: list[Store] = []
    counts = [0] * len(regions)

    def must_wait(kernel: K, store: Store, region: int) -> bool:
        access, target = store.access, store.access.buffer.alias or store.access.buffer
        if target not in inputs:
            return False
        if access.lookup and any(copy.access.buffer is access.buffer for copy in copies):
            return True  # it may go where one of those does, and must come after it
        later = (load for when, load in reads.get(target, ()) if when > region)
        overtaken = any(not disjoint(load, access) for load in later)
        return overtaken or races(kernel.work, store, kernel.reads_ahead)

    def kernels(task: Task, region: int, guarded: bool) -> Iterator[tuple[Position, K]]:
        while task.stores:
            position = Position(region, counts[region], copies=not guarded)
            kernel = choose(task, position)
            made = kernel.work.task.stores if guarded else ()
            if early := {store.access.buffer for store in made if must_wait(kernel, store, region)}:
                stores = (
                    _diverted(s, copies) if s.access.buffer in early else s for s in task.stores
                )
                task = Task(tuple(stores))
                continue
            yield position, kernel
            task = kernel.work.rest
            counts[region] += 1

    for region, task in enumerate(regions):
        yield from kernels(task, region, guarded=True)
    plain = Task(tuple(copy for copy in copies if not copy.access.lookup))
    for task in (plain, *(Task((copy,)) for copy in copies if copy.access.lookup)):
        yield from kernels(task, len(regions) - 1, guarded=False)


def races(work: Work, store: Store, reads_ahead: Callable[[Term], bool]) -> bool:
    """Whether a load could see what `store` writes to an input. `reads_ahead` is `Planned`'s."""
    access, target = store.access, store.access.buffer.alias or store.access.buffer
    if any(load.buffer is target and not disjoint(load, access) for load in work.rest.loads):
        return True
    loads = work.overwritten_by(store)
    others = [load for load in loads if replace(load.attr, buffer=access.buffer) != access]
    if access.axes == work.mapping.domain and not access.lookup and not access.tiling:
        return not all(reads_ahead(t) and _in_same_row(work, t.attr, access) for t in others)
    if others:
        return True
    rest = [s.term for s in work.task.stores if s is not store]
    rest += [term for term in work.task.terms if term.op in REDUCTIONS]
    return not set(loads).isdisjoint(toposort(rest))


def _in_same_row(work: Work, load: Access, store: Access) -> bool:
    """Whether each row reads only what that same row writes."""
    mapping = work.mapping
    if load.lookup or any(
        load.stride(a) != store.stride(a) for a in (*mapping.outer, *mapping.rows)
    ):
        return False
    (low, high), (least, greatest) = load.span(mapping.along), store.span(mapping.along)
    dense = plus(minus(greatest, least), 1) == extent(mapping.along)
    flipped = all(load.stride(a) in (store.stride(a), store.stride(a) * -1) for a in mapping.along)
    if dense and store.is_plain:
        return always_at_most(least, low) and always_at_most(high, greatest)
    return flipped and load.is_plain and store.is_plain and (low, high) == (least, greatest)


def _diverted(store: Store, copies: list[Store]) -> Store:
    access, buffer = store.access, store.access.buffer
    reason = f"{buffer.name} is overwritten only after its last read"
    waiting = temporary(buffer.name, buffer.dtype, memory_order(access.axes, [access]), reason)
    copies.append(Store(access, store.term.pool.load(waiting)))
    return Store(waiting, store.term)
