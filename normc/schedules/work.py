"""Gives one kernel all of a task that it can do with an axis mapping, and leaves the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from normc.ir.sizes import Dim
from normc.passes.access import Access, Affine, Axis, dense_access, disjoint, extent, temporary
from normc.passes.simplify import rfactor
from normc.passes.task import (
    FIELDS,
    REDUCTIONS,
    InlineReduce,
    Store,
    Task,
    Term,
    apply,
    counts_all,
    rebuilt,
    toposort,
)
from normc.schedules.mapping import AxisMapping, operand_axes

# A term is ready after this many passes along the rows, and then this many group reductions.
Level = tuple[int, int]


@dataclass(frozen=True)
class Pass:
    """One loop along the rows. A norm has two: one to reduce, and one to write."""

    reductions: tuple[Term, ...]  # along the rows
    column_sums: tuple[Term, ...]  # sums over the rows, such as a weight's gradient
    stores: tuple[Store, ...]
    terms: tuple[Term, ...]  # what it evaluates for each element, operands first
    constants: tuple[Term, ...]  # what those use that is the same along a row

    @property
    def accesses(self) -> list[Access]:
        loads = [term.attr for term in self.terms if term.op == "load"]
        return loads + [store.access for store in self.stores]

    @property
    def affines(self) -> list[Affine]:
        """All that it works out from an element's place."""
        own = [term.attr for term in self.terms if term.op in ("position", "inside")]
        return own + [part for access in self.accesses for part in access.affines]


@dataclass(frozen=True)
class Work:
    """`task` is what one kernel does, and `rest` what it leaves to later ones."""

    mapping: AxisMapping
    task: Task
    levels: dict[Term, Level]
    part: Axis  # partial results are stored over it: the block's part of a row, or its worker
    rest: Task

    def varies(self, term: Term) -> bool:
        """Whether the term is worked out per element, not per row."""
        return not term.axes.isdisjoint(self.mapping.along)

    def is_column_sum(self, term: Term) -> bool:
        return term.op in REDUCTIONS and self.varies(term) and not self.mapping.is_segment_op(term)

    def numbering(self, order: Sequence[Axis]) -> Access:
        """An access whose offset is an element's number in `order`. Its buffer plays no part."""
        return dense_access(self.task.stores[0].access.buffer, order)

    @property
    def idle(self) -> bool:
        """Whether the mapping leaves it no pass to make, or none of the sums that it is for."""
        return not self.passes or (self.mapping.sums_rows and not self.column_sums)

    @property
    def has_no_map_to_merge(self) -> bool:
        """Whether it leaves partial results to be merged inline, and no map over its domain."""
        if not any(term.op == "inline_reduce" for term in self.rest.terms):
            return False
        domain = self.mapping.domain
        spans = {store.access.axes for store in self.rest.stores}
        small = all(axes <= domain - {*self.mapping.along} for axes in spans - {domain})
        return (
            not self.mapping.merges_inline or self.rest.reduces or domain not in spans or not small
        )

    @cached_property
    def passes(self) -> list[Pass]:
        full = [s for s in self.task.stores if self.mapping.run_of(s.access)]
        along = frozenset(self.mapping.along)
        reduced = [
            t
            for t in self.task.terms
            if self.is_column_sum(t) or (t.op in REDUCTIONS and t.attr == along)
        ]
        last = max(
            [self.levels[t][0] for t in reduced] + [self.levels[s.term][0] + 1 for s in full],
            default=0,
        )
        passes = []
        for number in range(1, last + 1):
            now = [term for term in reduced if self.levels[term][0] == number]
            stores = tuple(full) if number == last else ()
            roots = [arg for term in now for arg in term.args] + [store.term for store in stores]
            terms = toposort(roots, stop=lambda term: not self.varies(term))
            passes.append(
                Pass(
                    tuple(term for term in now if not self.is_column_sum(term)),
                    tuple(filter(self.is_column_sum, now)),
                    stores,
                    tuple(filter(self.varies, terms)),
                    tuple(term for term in terms if not self.varies(term)),
                )
            )
        return passes

    @cached_property
    def column_sums(self) -> list[Term]:
        return [term for each in self.passes for term in each.column_sums]

    @cached_property
    def group_reductions(self) -> dict[Level, list[Term]]:
        found: dict[Level, list[Term]] = {}
        for term in self.task.terms:
            if term.op in REDUCTIONS and term.attr == self.mapping.group:
                found.setdefault(self.levels[term], []).append(term)
        return found

    def groups_after(self, passes: int) -> list[Level]:
        """The keys of the `group_reductions` that follow this many passes, in order."""
        return sorted(level for level in self.group_reductions if level[0] == passes)

    @property
    def accesses(self) -> list[Access]:
        return [*self.task.loads, *(store.access for store in self.task.stores)]

    def overwritten_by(self, store: Store) -> list[Term]:
        """Its loads that may read where `store` writes."""
        target = store.access.buffer.alias or store.access.buffer
        loads = (t for t in self.task.terms if t.op == "load" and t.attr.buffer is target)
        return [load for load in loads if not disjoint(load.attr, store.access)]

    @property
    def column_stores(self) -> dict[Term, Access]:
        """Where each column sum goes."""
        return {s.term: s.access for s in self.task.stores if self.is_column_sum(s.term)}

    @property
    def row_stores(self) -> list[Store]:
        """Those of one value for a row, or for several rows. They follow the passes."""
        small = [store for store in self.task.stores if not self.mapping.run_of(store.access)]
        return [store for store in small if not self.is_column_sum(store.term)]

    @cached_property
    def inline_reductions(self) -> list[Term]:
        return [term for term in self.task.terms if term.op == "inline_reduce"]

    @cached_property
    def streamed(self) -> list[Term]:
        """The loads along the rows."""
        return [term for term in self.task.terms if term.op == "load" and self.varies(term)]


def assign_work(task: Task, mapping: AxisMapping, parts: Dim = 1, each: int | None = None) -> Work:
    """`parts` is how many partial results each unfinished reduction will have.

    `each` is how many elements one of them covers, if that is the same for all.
    """
    if mapping.sums_rows:
        task = rfactor(task, frozenset(mapping.rows), only_over=mapping.domain)
    elif mapping.split and mapping.group:
        task = task.rewrite(_counting)
    pool, along = task.stores[0].term.pool, frozenset(mapping.along)
    levels, unfinished = _levels(task, mapping)
    done = [
        store
        for store in task.stores
        if store.term in levels
        and store.term not in unfinished
        and (mapping.run_of(store.access) or store.access.axes <= mapping.domain - along)
    ]
    remaining = [store for store in task.stores if store not in done]

    # What the rest needs of this kernel is small and goes through the workspace, or is an
    # output anyway. Full-size values are worked out again.
    read = {access.buffer for access in task.loads}
    new = {}
    for store in done:
        if store.term.args and store.access.buffer not in read and store.access.is_plain:
            strides = tuple(step for step in store.access.strides if step[0] in store.term.axes)
            new[store.term] = pool.load(replace(store.access, strides=strides))

    def crosses(term: Term) -> bool:
        small = levels.get(term, (0, 0)) > (0, 0) and along.isdisjoint(term.axes)
        return term in new or term in unfinished or (small and term.op not in ("moments", "merge"))

    def send(term: Term, order: list[Axis]) -> Term:
        access = temporary(term.name or "partial", term.type, order)
        done.append(Store(access, term))
        return pool.load(access)

    part = pool.axis(parts, partial=True)
    for term in toposort((store.term for store in remaining), stop=crosses):
        if term in new or not crosses(term):
            continue
        outer, rows = (
            [a for a in axes if a in term.axes] for axes in (mapping.outer, mapping.rows)
        )
        if term not in unfinished:
            new[term] = send(term, [*outer, *rows])
            continue
        # What one block writes lies together, or else what many blocks will merge.
        by_block = mapping.vectors_across and not mapping.merges_inline
        order = [*outer, part, *rows] if by_block else [*outer, *rows, part]
        order += mapping.along * mapping.sums_rows
        fields = (
            [term]
            if term.op in ("sum", "max")
            else [apply("field", term, attr=f, name=f) for f in FIELDS]
        )
        first = (term.attr == mapping.group and _first_stage(term)) or term
        count = each and counts_all(first) and extent(first.axes - term.axes) * each
        counts = [pool.const(count, term.type)] if count else []
        loads = counts + [send(field, order) for field in fields[len(counts) :]]
        op = "merge" if loads[1:] else term.op
        op, attr = (
            ("inline_reduce", InlineReduce(op, part))
            if mapping.merges_inline
            else (op, frozenset([part]))
        )
        new[term] = apply(op, *loads, attr=attr, name=term.name)
    rest = Task(tuple(remaining)).rewrite(lambda term, args: new.get(term) or rebuilt(term, args))
    return Work(mapping, Task(tuple(done)), levels, part, rest)


def _first_stage(term: Term) -> Term | None:
    """The reduction that `term` only carries on over further axes."""
    if term.op == "merge" and term.args[-1].op == "field":
        return term.args[-1].args[0]
    return term.args[0] if term.op in ("sum", "max") and term.args[0].op == term.op else None


def _counting(term: Term, args: list[Term]) -> Term:
    """A second stage takes each row's count from the first, which may cover only part of it."""
    if term.op == "merge" and args[-1].op == "field":
        args[0] = apply("field", *args[-1].args, attr="count")
    return rebuilt(term, args)


def _levels(task: Task, mapping: AxisMapping) -> tuple[dict[Term, Level], set[Term]]:
    """When each term that this kernel can reach is ready, and which it can only begin."""
    levels: dict[Term, Level] = {}
    unfinished: set[Term] = set()
    domain, along = mapping.domain, frozenset(mapping.along)
    begun = frozenset(mapping.rows) if mapping.sums_rows else along if mapping.split else None
    for term in task.terms:
        if term.op == "inline_reduce" and term.axes <= domain - along:
            levels[term] = 0, 0
            continue
        if mapping.split and term.attr == mapping.group and _first_stage(term) in unfinished:
            levels[term] = 1, 1
            unfinished.add(term)
            continue
        if not term.axes <= domain or not all(
            a in levels and a not in unfinished for a in term.args
        ):
            continue
        passes, groups = max((levels[arg] for arg in term.args), default=(0, 0))
        if term.op not in (*REDUCTIONS, "pick") or mapping.is_segment_op(term):
            levels[term] = passes, groups
        elif (
            term.attr == begun
            and operand_axes(term) == domain
            and (mapping.split or term.op == "sum")
        ):
            levels[term] = passes + 1, 0
            unfinished.add(term)
        elif term.attr == along and not mapping.split:
            levels[term] = passes + 1, 0
        elif term.attr == mapping.group and along.isdisjoint(term.axes):
            levels[term] = passes, groups + 1
    return levels, unfinished
