"""Finds room for a plan's scratch memory in its own output, so that it needs none.

A sweep leaves a row of partial sums for each of its blocks, which comes to megabytes. The end of
its full-size output can hold them: the sweep leaves those rows unwritten, and a last kernel works
them out again while the sums are being merged. Their inputs are mostly still in the L2.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from normc.passes.simplify import last_of
from normc.passes.task import REDUCTIONS, Buffer, Store, Task, extent
from normc.schedules.expr import Expr, ceil
from normc.schedules.work import Work

LEAST_BYTES = 1 << 20  # less is not worth a launch
_MOST_SHARE = 1 / 6  # of the output, whose inputs are read twice


@dataclass(frozen=True)
class Loan:
    lender: int  # the number of the sweep's kernel
    buffer: Buffer
    written_rows: int  # the sweep writes these, counting through `outer` and then `rows`
    start: int  # of the scratch memory, in bytes
    rest: Task  # works out the other rows


def find(works: Sequence[Work], size: Expr, alignment: int) -> Loan | None:
    """A place for `size` bytes, in a plan of these kernels."""
    if not isinstance(size, int) or size < LEAST_BYTES:
        return None
    stores = [store for work in works for store in work.task.stores]
    changing = {store.access.buffer.alias or store.access.buffer for store in stores}
    used = {access.buffer for work in works for access in work.task.loads}
    for number, work in enumerate(works):
        for store in work.passes[-1].stores if work.roles.sweep else ():
            buffer = store.access.buffer
            own = buffer.slot is not None and not buffer.alias and buffer not in used
            steady = changing.isdisjoint(access.buffer for access in Task((store,)).loads)
            fits = own and steady and buffer.aligned
            if fits and (loan := _tail(number, work, store, size, alignment)):
                return loan
    return None


def _tail(number: int, work: Work, store: Store, size: int, alignment: int) -> Loan | None:
    roles, access, task = work.roles, store.access, Task((store,))
    outer, rows, length = (extent(axes) for axes in (roles.outer, roles.rows, roles.along))
    if not (isinstance(outer, int) and isinstance(rows, int) and isinstance(length, int)):
        return None  # a guard on the sizes would cost more variants than the memory is worth
    dense = access.runs((*roles.outer, *roles.rows, *roles.along)) == [(outer * rows * length, 1)]
    reductions = (term for term in task.terms if term.op in REDUCTIONS)
    if not dense or access.offset or any(not t.attr <= {*roles.along} for t in reductions):
        return None
    row_bytes = length * access.buffer.dtype.itemsize
    start = (outer * rows * row_bytes - size) // alignment * alignment
    needed = outer * rows - start // row_bytes
    samples, each = ceil(needed, rows), min(needed, rows)
    if samples * each > _MOST_SHARE * outer * rows:
        return None
    rest = last_of(task, roles.outer, samples)
    if not rest or not (rest := last_of(rest, roles.rows, each)):
        return None
    return Loan(number, access.buffer, outer * rows - samples * each, start, rest)
