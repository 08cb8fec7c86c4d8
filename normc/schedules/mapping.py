"""The ways to map a task's axes onto its next kernel. They follow from strides, not from ops."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from normc.passes.access import Access, Axis, extent
from normc.passes.simplify import rfactor, split_axis
from normc.passes.task import REDUCTIONS, Task, Term, toposort
from normc.schedules.layouts import VECTOR_BYTES, nominal
from normc.schedules.shape_env import ShapeEnv

Axes = tuple[Axis, ...]  # outermost first
_SHORT_STAGE = 256
_SEGMENT_SIZES = (2, 4, 8, 16, 32, 64, 128, 256)
MOST_INLINE_PARTS = 64  # parts of a row


@dataclass(frozen=True)
class AxisMapping:
    """A block takes one `outer` index and a tile of `rows`, and loops `along` each of them."""

    outer: Axes
    rows: Axes
    along: Axes
    vectors_across: bool = False  # a vector holds neighbouring rows, not a stretch of one row
    group: frozenset[Axis] = frozenset()  # rows that are reduced together, after `along` is
    sums_rows: bool = False  # it also takes sums over the rows, and leaves them as partial results
    split: bool = False  # reductions along the rows are left as partial results
    merges_inline: bool = False  # those are few, and the map merges them, which saves a launch
    segments: frozenset[frozenset[Axis]] = frozenset()  # see `with_segments`

    @property
    def domain(self) -> frozenset[Axis]:
        return frozenset((*self.outer, *self.rows, *self.along))

    @property
    def vector(self) -> Axes:
        return self.rows if self.vectors_across else self.along

    def is_segment_op(self, term: Term) -> bool:
        """Whether it is a maximum or a pick within each of the `segments` of a row."""
        over = segment_axes(term)
        return over in self.segments and term.axes | over == self.domain

    def run_of(self, store: Access) -> int | None:
        """For how many neighbours along a row it stores one value, unless it is the whole row."""
        lacks = self.domain - store.axes
        if not store.axes <= self.domain or (lacks and lacks not in self.segments):
            return None
        return int(extent(lacks))  # type: ignore[arg-type]

    @property
    def merging(self) -> bool:
        """Whether it reads partial results. It must finish them, or a plan could go on forever."""
        return any(axis.partial for axis in self.domain)

    @property
    def unit(self) -> Axes:
        """The innermost rows, which a tile must hold whole in order to reduce their groups."""
        grouped = [i for i, axis in enumerate(self.rows) if axis in self.group]
        return self.rows[grouped[0] :] if grouped else ()

    @property
    def unit_by_group(self) -> Axes:
        """`unit` in the order that makes the rows of each group consecutive."""
        return tuple(sorted(self.unit, key=lambda axis: axis in self.group))


def memory_order(axes: Iterable[Axis], accesses: Sequence[Access]) -> Axes:
    """`axes` as the widest of `accesses` lays them out."""
    widest = sorted(accesses, key=lambda access: -len(access.axes))

    def key(axis: Axis) -> tuple[float, Axis]:
        return -next((nominal(a.stride(axis)) for a in widest if a.stride(axis)), math.inf), axis

    return tuple(sorted(axes, key=key))


def operand_axes(reduction: Term) -> frozenset[Axis]:
    return reduction.axes | frozenset(reduction.attr)


def mappings(task: Task, env: ShapeEnv, free: bool = False) -> Iterator[tuple[Task, AxisMapping]]:
    """Each mapping, with the task rewritten to suit it.

    Only a GPU kernel whose order of summation is `free` merges inline, or sums across its vectors.
    """
    primary = next_reduction(task)
    accesses = [*task.loads, *(store.access for store in task.stores)]
    if primary:
        domain = operand_axes(primary)
    else:
        domain = max((store.access.axes for store in task.stores), key=len)
    merged = {term.attr.axis for term in task.terms if term.op == "inline_reduce"}
    accesses = [access for access in accesses if access.axes - merged <= domain]
    leads = [[access] for access in accesses if access.axes == domain] or [accesses]
    reductions = [term.attr for term in task.terms if term.op in REDUCTIONS]

    def differ(a: Axis, b: Axis) -> bool:
        parted = any((a in axes) != (b in axes) for axes in reductions)
        return parted or any(len(access.runs((a, b))) > 1 for access in accesses)

    for order in list(dict.fromkeys(memory_order(domain, lead) for lead in leads))[:3]:
        looped = tuple(axis for axis in order if not primary or axis in primary.attr)
        cuts = [k for k in range(len(looped)) if k == 0 or differ(*looped[k - 1 : k + 1])]
        plain = [_row(order, looped[k:]) for k in cuts or [0]]
        if primary:
            plain += _columns(order, looped)
        else:
            plain += [
                AxisMapping(order[:j], order[k:], order[j:k], True)
                for j, k in combinations(cuts, 2)
            ]
        for mapping in plain:
            for rewritten, widened in _widenings(task, mapping, leads[0], env):
                staged = rfactor(rewritten, frozenset(widened.along))
                for final in reducing(staged, widened, free) if primary else [widened]:
                    if not primary or not _barely_reduces(final, primary):
                        yield staged, final


def segment_axes(term: Term) -> frozenset[Axis]:
    """What a maximum or a pick runs over. Neither depends on an order of operations."""
    return frozenset(term.attr if term.op == "max" else term.attr.axes if term.op == "pick" else ())


def with_segments(task: Task, mapping: AxisMapping) -> AxisMapping | None:
    """`mapping` with the task's maxima and picks over short stretches of a row, if it has any.

    Such a segment lies in one vector, or in those of neighbouring lanes of a warp. So a pass can
    reduce it on its way, as it must for a block's scale.
    """
    if mapping.vectors_across or mapping.sums_rows or mapping.split:
        return None
    suffixes = (mapping.along[k:] for k in range(1, len(mapping.along)))
    every = frozenset(frozenset(axes) for axes in suffixes if extent(axes) in _SEGMENT_SIZES)
    ops = filter(replace(mapping, segments=every).is_segment_op, task.terms if every else ())
    segments = frozenset(map(segment_axes, ops))
    return replace(mapping, segments=segments) if segments else None


def _barely_reduces(mapping: AxisMapping, primary: Term) -> bool:
    """Whether the kernel would stop after a short first stage, and leave a large tensor behind."""
    length = extent(mapping.along)
    staged = frozenset(mapping.along) < primary.attr and not mapping.group and not mapping.sums_rows
    return (
        not mapping.vectors_across and staged and isinstance(length, int) and length < _SHORT_STAGE
    )


def _without(axes: Axes, others: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in others)


def _row(order: Axes, along: Axes) -> AxisMapping:
    return AxisMapping((), _without(order, along), along)


def _columns(order: Axes, reduced: Axes) -> list[AxisMapping]:
    """One for each place where a kept axis follows a reduced one; else one that reads strided."""
    cuts = [k for k in range(1, len(order)) if order[k - 1] in reduced and order[k] not in reduced]
    found = [
        AxisMapping(_without(order[:k], reduced), order[k:], _without(reduced, order[k:]), True)
        for k in cuts
    ]
    return found or [replace(_row(order, reduced), vectors_across=True)]


def _widenings(
    task: Task, mapping: AxisMapping, leads: Sequence[Access], env: ShapeEnv
) -> Iterator[tuple[Task, AxisMapping]]:
    """Three channels fill no vector, but the 24 values of eight pixels do."""
    yield task, mapping
    channels = extent(mapping.rows)
    if mapping.vectors_across and mapping.rows and leads and isinstance(channels, int):
        vector = VECTOR_BYTES // leads[0].buffer.dtype.itemsize
        pixels, axis = vector // math.gcd(channels, vector), mapping.along[-1]
        if (
            pixels > 1
            and channels < 128
            and axis.size != pixels
            and env.multiple_of(axis.size, pixels)
        ):
            task, outer, inner = split_axis(task, axis, pixels)
            yield (
                task,
                replace(mapping, rows=(inner, *mapping.rows), along=(*mapping.along[:-1], outer)),
            )


def reducing(task: Task, mapping: AxisMapping, free: bool) -> Iterator[AxisMapping]:
    """`mapping` with each way to carry out the task's reductions."""
    along, rows = frozenset(mapping.along), frozenset(mapping.rows)
    over_rows = [
        term
        for term in task.terms
        if term.op in REDUCTIONS and term.attr <= rows and operand_axes(term) <= mapping.domain
    ]
    groups = (t.attr for t in over_rows if along.isdisjoint(t.axes) and feeds_back(task, t))
    group = next(groups, None)
    if group and not mapping.vectors_across:
        inside = tuple(sorted(mapping.rows, key=lambda axis: axis in group))
        mapping = replace(mapping, rows=inside)
    grouped = mapping
    if group and isinstance(extent(replace(mapping, group=group).unit), int):
        yield (grouped := replace(mapping, group=group))
    kept = (*mapping.outer, *mapping.rows)
    sums = [
        term.attr
        for term in task.terms
        if term.op == "sum" and term.attr <= {*kept} and operand_axes(term) == mapping.domain
    ]
    if sums and (free or not mapping.vectors_across) and not mapping.merging:
        summed = frozenset.intersection(*sums) or sums[0]
        inside = tuple(axis for axis in kept if axis in summed)
        if not mapping.vectors_across or summed.issuperset(mapping.rows):
            yield replace(mapping, outer=_without(kept, inside), rows=inside, sums_rows=True)
    yield mapping
    if mapping.merging:
        return
    yield replace(mapping, split=True)
    if free and not mapping.vectors_across:
        yield replace(mapping, split=True, merges_inline=True)
    elif free and grouped.group and {*grouped.unit} == grouped.group:
        # Results for each channel would be more for the map to read than its data.
        yield replace(grouped, split=True, merges_inline=True)


def next_reduction(task: Task, last: Collection[Axis] = ()) -> Term | None:
    """The reduction to build the next kernel round. Those over any of `last` wait for the rest."""
    waiting: set[Term] = set()
    ready = []
    for term in task.terms:
        if not waiting.isdisjoint(term.args):
            waiting.add(term)
        elif term.op in REDUCTIONS:
            waiting.add(term)
            ready.append(term)
    # A reduction within another's domain comes along with it. Of the rest the small ones go
    # first, since a large kernel may need their results in order to finish in one read.
    ready = [term for term in ready if term.attr.isdisjoint(last)] or ready
    domains = {operand_axes(term) for term in ready}
    outermost = [t for t in ready if not any(operand_axes(t) < other for other in domains)]
    return min(
        outermost,
        key=lambda t: (nominal(extent(operand_axes(t))), not feeds_back(task, t)),
        default=None,
    )


def feeds_back(task: Task, reduction: Term) -> bool:
    """Whether its result is spread back over the axes it reduced, as a norm's statistics are."""
    users = {reduction}
    for term in task.terms:
        if not users.isdisjoint(term.args):
            if reduction.attr <= term.axes:
                return True
            users.add(term)
    return False


def lead_order(term: Term) -> Axes:
    """The order in which to lay out a term: that of the loads it comes from."""
    return memory_order(term.axes, [t.attr for t in toposort([term]) if t.op == "load"])
