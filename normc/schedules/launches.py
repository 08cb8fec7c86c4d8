"""Horizontal fusion: kernels that write different parts of one array share a launch.

That makes one launch of a result and its padding, or of the q and k of a packed array.
"""

from __future__ import annotations

from collections.abc import Sequence

from normc.ir.sizes import Expr, add, ceil_div, mul
from normc.passes.access import Access, Buffer, disjoint
from normc.passes.task import Task
from normc.schedules.kernel import Kernel
from normc.schedules.scopes import Request

_MOST_KERNELS = 16


def grouped(kernels: Sequence[Kernel]) -> list[range]:
    """The kernels of each launch, by their numbers."""
    groups: list[range] = []
    for i, kernel in enumerate(kernels):
        if groups and _can_join([kernels[k] for k in groups[-1]], kernel):
            groups[-1] = range(groups[-1].start, i + 1)
        else:
            groups.append(range(i, i + 1))
    return groups


def blocks(kernels: Sequence[Kernel]) -> Expr:
    """Of their launch. If the first has clusters, idle blocks fill the last."""
    first, total = kernels[0], add(*(kernel.blocks for kernel in kernels))
    fills = kernels[1:] and first.geometry.merge_via == "cluster"
    return mul(ceil_div(total, first.parts), first.parts) if fills else total


def suiting(previous: Kernel, task: Task, request: Request) -> Request | None:
    """`request` with the block size that would let the task's kernel join `previous`, if any."""
    free = "threads" not in {**request.binding, **request.preferred} and not previous.gang
    joins = (
        free and _writes_beside(previous.work.task, task) and _independent(previous.work.task, task)
    )
    preferred = {"threads": previous.geometry.threads, **request.preferred}
    return request._replace(preferred=preferred) if joins else None


def _can_join(group: Sequence[Kernel], kernel: Kernel) -> bool:
    task = kernel.work.task
    return (
        len(group) < _MOST_KERNELS
        and kernel.geometry.threads == group[0].geometry.threads
        and not group[0].gang
        and kernel.geometry.merge_via not in ("cluster", "gang")
        and _writes_beside(group[-1].work.task, task)
        and all(_independent(other.work.task, task) for other in group)
    )


def _writes_beside(a: Task, b: Task) -> bool:
    return not {s.access.buffer for s in a.stores}.isdisjoint(s.access.buffer for s in b.stores)


def _independent(a: Task, b: Task) -> bool:
    """Only a scatter's stores can meet another's, but any load can."""

    def memory(access: Access) -> Buffer:
        return access.buffer.alias or access.buffer

    for ours, theirs in ((a, b), (b, a)):
        scatters = [store.access for store in theirs.stores if store.access.lookup]
        for written in (store.access for store in ours.stores):
            met = (
                other for other in (*theirs.loads, *scatters) if memory(other) is memory(written)
            )
            if not all(disjoint(written, other) for other in met):
                return False
    return True
