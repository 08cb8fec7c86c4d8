"""Pins all that decides an order of summation, so that the batch has no say in it.

A reduction's order follows from its axes and from the layout of one sample of one input. It must
not follow from what it is fused with, since a batch of 1 fuses differently: it has no batch axis.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from normc.ir.sizes import ceil_div
from normc.passes.access import Axis, extent
from normc.passes.simplify import rfactor
from normc.passes.task import REDUCTIONS, Array, Task, Term
from normc.schedules.geometry import WARP, Wanted
from normc.schedules.layouts import VECTOR_BYTES, gaps, nominal
from normc.schedules.mapping import (
    Axes,
    AxisMapping,
    memory_order,
    next_reduction,
    operand_axes,
    reducing,
)
from normc.schedules.shape_env import ShapeEnv

_UNROLL, _COLUMN_LANES, _MOST_THREADS = 4, 64, 1024


@dataclass(frozen=True)
class Order:
    """How a task's next reduction is summed."""

    task: Task  # with that reduction in stages, if it takes several
    mapping: AxisMapping
    channels: Axes  # those of a column's rows that belong to one sample
    itemsize: int

    def mappings(self) -> Iterator[AxisMapping]:
        """Those that sum so. Sums over rows follow the batch, so they must be over the batch."""
        batch = batch_axes(self.task)
        for mapping in reducing(self.task, self.mapping, free=False):
            if not mapping.group and not (mapping.sums_rows and batch.isdisjoint(mapping.rows)):
                yield mapping

    def line(self) -> Axes:
        """The innermost axes along a row, as far out as each input has all of them or none."""
        along, spans = self.mapping.along, [{*array.axes} for array in _arrays(self.task)]
        suffixes = (along[k:] for k in range(len(along)))
        return next(s for s in suffixes if all(a >= {*s} or a.isdisjoint(s) for a in spans))

    def directives(self, env: ShapeEnv, wanted: Wanted, narrow: bool) -> Wanted:
        """`wanted`, and a value for each other directive that decides the order on a GPU.

        A `narrow` tile has as few rows as it can. It sums in the same order, in less shared memory.
        """
        column, width = self.mapping.vectors_across, VECTOR_BYTES // max(self.itemsize, 2)
        while column and not env.multiple_of(extent(self.channels), width):
            width //= 2
        width = wanted.get("vectorize", width)
        across = width if column else 1  # the rows that one thread covers
        positions = power_above(env.bound(extent(self.mapping.along))) * across // width
        lanes = _COLUMN_LANES if column else min(max(positions // _UNROLL, WARP), 256)
        usual = lanes if narrow else 256 if column else 128
        rows = wanted.get("rows") or across * max(wanted.get("threads", usual) // lanes, 1)
        threads = min(ceil_div(lanes * rows, across * WARP) * WARP, _MOST_THREADS)
        pinned = {"threads": threads, "rows": rows, "vectorize": width, "unroll": _UNROLL}
        in_one_kernel = (
            self.mapping.merging
            or wanted.get("hold", "memory") != "memory"
            or wanted.get("persistent")
            or max(wanted.get("cluster", 1), wanted.get("gang", 1)) > 1
        )
        split = 1 if in_one_kernel else min(max(positions // (lanes * 64), 1), 1024)
        return {**pinned, "cluster": 1, "gang": 1, "split": split, **wanted}


def power_above(number: int) -> int:
    """A static size is rounded up as a symbolic one is, so that the two get one order."""
    return 1 << max(number - 1, 0).bit_length()


def _arrays(task: Task) -> list[Array]:
    return task.stores[0].term.pool.arrays


def batch_axes(task: Task) -> set[Axis]:
    """Those that only ever come first in an input, and not only in vectors such as a weight."""
    arrays = [array for array in _arrays(task) if len(array.dims) > 1]
    first = {axis for array in arrays for axis in array.dims[0]}
    return first - {axis for array in arrays for dim in array.dims[1:] for axis in dim}


def mixes_samples(task: Task) -> bool:
    """Whether a reduction over the batch flows back into the samples."""
    batch, summed = batch_axes(task), dict[Term, frozenset[Axis]]()
    for term in task.terms:
        own = term.attr & batch if term.op in REDUCTIONS else frozenset()
        summed[term] = own.union(*(summed[arg] for arg in term.args))
    spread = [(term, term.axes) for term in task.terms]
    spread += [(store.term, store.access.axes) for store in task.stores]
    return any(summed[term] & axes for term, axes in spread)


def _sample(array: Array, env: ShapeEnv) -> Axes:
    """The axes of one sample, from the outermost in memory."""
    dims = list(zip(array.strides, array.dims, strict=True))[1:]
    size = env.bound if gaps(array.strides) > 1 else nominal
    return tuple(axis for _, dim in sorted(dims, key=lambda dim: -size(dim[0])) for axis in dim)


def order_of(task: Task, env: ShapeEnv, across: bool | None = None) -> Order:
    """By default vectors run `across` rows where a sample has kept axes inside reduced ones."""
    batch = batch_axes(task)
    reduction = next_reduction(task, last=batch)
    assert reduction is not None
    reduced, domain = reduction.attr, operand_axes(reduction)
    ranked = sorted(_arrays(task), key=lambda array: -len(array.dims))
    lead = next((array for array in ranked if reduced - batch <= {*array.axes}), None)
    sample = _sample(lead, env) if lead else ()
    if any(axis.partial for axis in reduced):  # an earlier kernel has laid these out
        sample = memory_order(domain - batch, [a for a in task.loads if reduced <= a.axes])
    # A symbolic 1 must count for no more than a static one, which has no axis.
    sample = tuple(a for a in sample if a.partial or not env.at_most(a.size, 1))
    order = (*sorted(domain - {*sample}), *(axis for axis in sample if axis in domain))

    # A column takes the reduced axes that lie outside a kept one, and leaves the rest for later.
    last_kept = max((i for i, axis in enumerate(sample) if axis not in reduced), default=0)
    cut = max((i + 1 for i in range(last_kept) if sample[i] in reduced), default=0)
    column = bool(sample) and (cut > 0 or reduced.isdisjoint(sample))
    across = column if across is None else across
    channels = tuple(a for a in sample[cut:] if a in domain) * (column and across)
    along = tuple(axis for axis in order if axis in reduced and axis not in channels)
    kept = tuple(axis for axis in order if axis not in along)
    outer = tuple(axis for axis in kept if channels and axis not in channels)
    staged = rfactor(task, frozenset(along), only=lambda t: t.attr == reduced or t.attr & batch)
    mapping = AxisMapping(outer, channels or kept, along, across)
    return Order(staged, mapping, channels, lead.dtype.itemsize if lead else 4)
