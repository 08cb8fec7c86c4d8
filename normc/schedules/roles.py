"""The ways the next kernel of a task could walk its axes. They follow from strides, not ops."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from normc.passes.simplify import split_axis, stage
from normc.passes.task import REDUCTIONS, Access, Axis, Task, Term, cone, extent
from normc.schedules.facts import Facts
from normc.schedules.layouts import VECTOR_BYTES, nominal

Axes = tuple[Axis, ...]  # outermost first
_SHORT_STAGE = 256
MOST_COLLECTED = 64  # parts of a row


@dataclass(frozen=True)
class Roles:
    """A block takes one `outer` index and a tile of `rows`, and walks `along` each of them.

    The row template reads vectors along `along`, the column template across `rows`.
    """

    template: str
    outer: Axes
    rows: Axes
    along: Axes
    fold: frozenset[Axis] = frozenset()  # rows that are reduced together, after `along` is
    sweep: bool = False  # a block visits many tiles, and keeps sums over the rows as it goes
    split: bool = False  # reductions along the rows are left as partial results
    collected: bool = False  # those are few, and the map merges them, which saves a launch

    @property
    def domain(self) -> frozenset[Axis]:
        return frozenset((*self.outer, *self.rows, *self.along))

    @property
    def vector(self) -> Axes:
        return self.along if self.template == "row" else self.rows

    @property
    def merging(self) -> bool:
        """Whether it reads partial results. It must finish them, or a plan could go on forever."""
        return any(axis.partial for axis in self.domain)

    @property
    def unit(self) -> Axes:
        """The innermost rows, which a tile must hold whole in order to fold them."""
        folded = [i for i, axis in enumerate(self.rows) if axis in self.fold]
        return self.rows[folded[0] :] if folded else ()


def memory_order(axes: Iterable[Axis], accesses: Sequence[Access]) -> Axes:
    """`axes` as the widest of `accesses` lays them out."""
    widest = sorted(accesses, key=lambda access: -len(access.axes))

    def key(axis: Axis) -> tuple[float, Axis]:
        return -next((nominal(a.stride(axis)) for a in widest if axis in a.axes), math.inf), axis

    return tuple(sorted(axes, key=key))


def operand_axes(reduction: Term) -> frozenset[Axis]:
    return reduction.axes | frozenset(reduction.attr)


def options(task: Task, facts: Facts, collects: bool = False) -> Iterator[tuple[Task, Roles]]:
    """Each choice of roles, with the task rewritten to suit it. Only a GPU's map `collects`."""
    primary = next_reduction(task)
    accesses = [*task.loads, *(store.access for store in task.stores)]
    if primary:
        domain = operand_axes(primary)
    else:
        domain = max((store.access.axes for store in task.stores), key=len)
    collected = {term.attr.axis for term in task.terms if term.op == "collect"}
    accesses = [access for access in accesses if access.axes - collected <= domain]
    leads = [[access] for access in accesses if access.axes == domain] or [accesses]
    reductions = [term.attr for term in task.terms if term.op in REDUCTIONS]

    def differ(a: Axis, b: Axis) -> bool:
        parted = any((a in axes) != (b in axes) for axes in reductions)
        return parted or any(len(access.runs((a, b))) > 1 for access in accesses)

    for order in list(dict.fromkeys(memory_order(domain, lead) for lead in leads))[:3]:
        walked = tuple(axis for axis in order if not primary or axis in primary.attr)
        cuts = [k for k in range(len(walked)) if k == 0 or differ(*walked[k - 1 : k + 1])]
        plain = [_row(order, walked[k:]) for k in cuts or [0]]
        if primary:
            plain += _columns(order, walked)
        else:
            plain += [
                Roles("column", order[:j], order[k:], order[j:k]) for j, k in combinations(cuts, 2)
            ]
        for roles in plain:
            for rewritten, widened in _widenings(task, roles, leads[0], facts):
                staged = stage(rewritten, frozenset(widened.along))
                for final in reducing(staged, widened, collects) if primary else [widened]:
                    if not primary or not _barely_reduces(final, primary):
                        yield staged, final


def _barely_reduces(roles: Roles, primary: Term) -> bool:
    """Whether the kernel would stop after a short first stage, and leave a large tensor behind."""
    length = extent(roles.along)
    staged = frozenset(roles.along) < primary.attr and not roles.fold and not roles.sweep
    return roles.template == "row" and staged and isinstance(length, int) and length < _SHORT_STAGE


def _row(order: Axes, along: Axes) -> Roles:
    return Roles("row", (), tuple(axis for axis in order if axis not in along), along)


def _columns(order: Axes, reduced: Axes) -> list[Roles]:
    """One for each place where a kept axis follows a reduced one; else one that reads strided."""
    cuts = [k for k in range(1, len(order)) if order[k - 1] in reduced and order[k] not in reduced]
    found = [
        Roles("column", _row(order[:k], reduced).rows, order[k:], _row(reduced, order[k:]).rows)
        for k in cuts
    ]
    return found or [replace(_row(order, reduced), template="column")]


def _widenings(
    task: Task, roles: Roles, leads: Sequence[Access], facts: Facts
) -> Iterator[tuple[Task, Roles]]:
    """Three channels fill no vector, but the 24 values of eight pixels do."""
    yield task, roles
    channels = extent(roles.rows)
    if roles.template == "column" and roles.rows and leads and isinstance(channels, int):
        vector = VECTOR_BYTES // leads[0].buffer.dtype.itemsize
        pixels, axis = vector // math.gcd(channels, vector), roles.along[-1]
        if (
            pixels > 1
            and channels < 128
            and axis.size != pixels
            and facts.multiple_of(axis.size, pixels)
        ):
            task, outer, inner = split_axis(task, axis, pixels)
            yield task, replace(roles, rows=(inner, *roles.rows), along=(*roles.along[:-1], outer))


def reducing(task: Task, roles: Roles, collects: bool) -> Iterator[Roles]:
    along, rows = frozenset(roles.along), frozenset(roles.rows)
    over_rows = [
        term
        for term in task.terms
        if term.op in REDUCTIONS and term.attr <= rows and operand_axes(term) <= roles.domain
    ]
    folds = (t.attr for t in over_rows if along.isdisjoint(t.axes) and feeds_back(task, t))
    fold = next(folds, None)
    if fold and roles.template == "row":
        inside = tuple(sorted(roles.rows, key=lambda axis: axis in fold))
        roles = replace(roles, rows=inside)
    folded = roles
    if fold and isinstance(extent(replace(roles, fold=fold).unit), int):
        yield (folded := replace(roles, fold=fold))
    sums = [t.attr for t in over_rows if t.op == "sum" and operand_axes(t) == roles.domain]
    if sums and roles.template == "row" and not roles.merging:
        swept = frozenset.intersection(*sums) or sums[0]
        inside = tuple(axis for axis in roles.rows if axis in swept)
        yield replace(roles, outer=_row(roles.rows, inside).rows, rows=inside, sweep=True)
    yield roles
    if roles.merging:
        return
    yield replace(roles, split=True)
    if collects and roles.template == "row":
        yield replace(roles, split=True, collected=True)
    elif collects and folded.fold and {*folded.unit} == folded.fold:
        # Results for each channel would be more for the map to read than its data.
        yield replace(folded, split=True, collected=True)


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
    return memory_order(term.axes, [t.attr for t in cone([term]) if t.op == "load"])
