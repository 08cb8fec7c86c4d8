"""Turns regions into kernels: takes the cheapest next kernel off a task until nothing is left."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from normc.passes.task import REDUCTIONS, Buffer, Store, Task, temporary, toposort
from normc.schedules.mapping import memory_order
from normc.schedules.work import Work


class Planned(Protocol):
    @property
    def work(self) -> Work: ...

    @property
    def template_name(self) -> str: ...


K = TypeVar("K", bound=Planned)
COPYING = -1  # the index of kernels that follow all the regions


@dataclass(frozen=True)
class Position:
    """Where a kernel stands: its region, and how many of the region's kernels come before it."""

    region: int
    index: int


def plan(
    regions: Sequence[Task], inputs: Collection[Buffer], choose: Callable[[Task, Position], K]
) -> Iterator[tuple[Position, K]]:
    """`choose` picks a task's next kernel, and is all that differs between back ends.

    A store into an input waits in the workspace while anything could still read the old values.
    """
    last_read = {access.buffer: i for i, task in enumerate(regions) for access in task.loads}
    copies: list[Store] = []

    def kernels(
        task: Task, region: int, guarded: Collection[Buffer]
    ) -> Iterator[tuple[Position, K]]:
        position = 0
        while task.stores:
            kernel = choose(task, Position(region, position))
            early = {
                store.access.buffer
                for store in kernel.work.task.stores
                if (target := store.access.buffer.alias or store.access.buffer) in guarded
                and (last_read.get(target, -1) > region or _races(kernel.work, store, target))
            }
            if early:
                task = Task(
                    tuple(
                        _diverted(s, copies) if s.access.buffer in early else s for s in task.stores
                    )
                )
                continue
            yield Position(region, position), kernel
            task, position = kernel.work.rest, position + 1

    for region, task in enumerate(regions):
        yield from kernels(task, region, inputs)
    for position, kernel in kernels(Task(tuple(copies)), len(regions) - 1, ()):
        yield replace(position, index=COPYING), kernel


def _races(work: Work, store: Store, target: Buffer) -> bool:
    """Whether anything but the thread that makes `store` could read what it overwrites."""
    if any(access.buffer is target for access in work.rest.loads):
        return True
    loads = [t for t in work.task.terms if t.op == "load" and t.attr.buffer is target]
    if any(replace(load.attr, buffer=store.access.buffer) != store.access for load in loads):
        return True
    if store.access.axes == work.mapping.domain:
        return False
    others = [s.term for s in work.task.stores if s is not store]
    others += [term for term in work.task.terms if term.op in REDUCTIONS]
    return not set(loads).isdisjoint(toposort(others))


def _diverted(store: Store, copies: list[Store]) -> Store:
    access, buffer = store.access, store.access.buffer
    reason = f"{buffer.name} is overwritten only after its last read"
    waiting = temporary(buffer.name, buffer.dtype, memory_order(access.axes, [access]), reason)
    copies.append(Store(access, store.term.pool.load(waiting)))
    return Store(waiting, store.term)
