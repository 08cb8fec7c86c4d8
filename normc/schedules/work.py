"""Carves from a task all that one kernel can do with given roles, and leaves the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from normc.ir.sizes import Dim
from normc.passes.simplify import stage
from normc.passes.task import (
    FIELDS,
    REDUCTIONS,
    Access,
    Axis,
    Collected,
    Store,
    Task,
    Term,
    apply,
    cone,
    dense_access,
    extent,
    rebuilt,
    temporary,
)
from normc.schedules.roles import Roles, operand_axes

Level = tuple[int, int]  # a term needs this many passes along the rows, and then this many folds


@dataclass(frozen=True)
class Pass:
    """One walk along the rows."""

    reductions: tuple[Term, ...]  # along the rows
    sweeps: tuple[Term, ...]  # sums over the rows
    stores: tuple[Store, ...]
    terms: tuple[Term, ...]  # what it evaluates for each element, operands first
    constants: tuple[Term, ...]  # what those use that is the same along a row


@dataclass(frozen=True)
class Work:
    roles: Roles
    task: Task
    levels: dict[Term, Level]
    part: Axis  # partial results are stored over it: the block's part of a row, or its worker
    rest: Task

    def varies(self, term: Term) -> bool:
        """Whether the term is worked out per element, not per row."""
        return not term.axes.isdisjoint(self.roles.along)

    def is_sweep(self, term: Term) -> bool:
        return term.op in REDUCTIONS and self.varies(term)

    def numbering(self, order: Sequence[Axis]) -> Access:
        """An access whose offset is an element's number in `order`. Its buffer plays no part."""
        return dense_access(self.task.stores[0].access.buffer, order)

    @property
    def idle(self) -> bool:
        """Whether the roles leave it nothing to walk, or nothing to sweep."""
        return not self.passes or (self.roles.sweep and not any(p.sweeps for p in self.passes))

    @property
    def strands(self) -> bool:
        """Whether it leaves partial results to be collected, and no map over its own domain."""
        if not any(term.op == "collect" for term in self.rest.terms):
            return False
        domain = self.roles.domain
        spans = {store.access.axes for store in self.rest.stores}
        small = all(axes <= domain - {*self.roles.along} for axes in spans - {domain})
        return not self.roles.collected or self.rest.reduces or domain not in spans or not small

    @cached_property
    def passes(self) -> list[Pass]:
        full = [s for s in self.task.stores if s.access.axes == self.roles.domain]
        along = frozenset(self.roles.along)
        walked = [
            t
            for t in self.task.terms
            if self.is_sweep(t) or (t.op in REDUCTIONS and t.attr == along)
        ]
        last = max(
            [self.levels[t][0] for t in walked] + [self.levels[s.term][0] + 1 for s in full],
            default=0,
        )
        passes = []
        for number in range(1, last + 1):
            now = [term for term in walked if self.levels[term][0] == number]
            stores = tuple(full) if number == last else ()
            roots = [arg for term in now for arg in term.args] + [store.term for store in stores]
            terms = cone(roots, stop=lambda term: not self.varies(term))
            passes.append(
                Pass(
                    tuple(term for term in now if not self.is_sweep(term)),
                    tuple(filter(self.is_sweep, now)),
                    stores,
                    tuple(filter(self.varies, terms)),
                    tuple(term for term in terms if not self.varies(term)),
                )
            )
        return passes

    @cached_property
    def folds(self) -> dict[Level, list[Term]]:
        found: dict[Level, list[Term]] = {}
        for term in self.task.terms:
            if term.op in REDUCTIONS and term.attr == self.roles.fold:
                found.setdefault(self.levels[term], []).append(term)
        return found

    @cached_property
    def collects(self) -> list[Term]:
        return [term for term in self.task.terms if term.op == "collect"]

    @cached_property
    def streamed(self) -> list[Term]:
        """The loads along the rows."""
        return [term for term in self.task.terms if term.op == "load" and self.varies(term)]


def carve(task: Task, roles: Roles, parts: Dim = 1, each: int | None = None) -> Work:
    """`parts` is how many partial results each unfinished reduction will have.

    `each` is how many elements one of them covers, if that is the same for all.
    """
    if roles.sweep:
        task = stage(task, frozenset(roles.rows), only_over=roles.domain)
    elif roles.split and roles.fold:
        task = task.rewrite(_counting)
    pool, along = task.stores[0].term.pool, frozenset(roles.along)
    levels, unfinished = _levels(task, roles)
    done = [
        store
        for store in task.stores
        if store.term in levels
        and store.term not in unfinished
        and (store.access.axes == roles.domain or store.access.axes <= roles.domain - along)
    ]
    remaining = [store for store in task.stores if store not in done]

    # What the rest needs of this kernel is small and goes through scratch memory, or is an
    # output anyway. Full-size values are worked out again.
    read = {access.buffer for access in task.loads}
    new = {}
    for store in done:
        if store.term.args and store.access.buffer not in read:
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
    for term in cone((store.term for store in remaining), stop=crosses):
        if term in new or not crosses(term):
            continue
        outer, rows = ([a for a in axes if a in term.axes] for axes in (roles.outer, roles.rows))
        if term not in unfinished:
            new[term] = send(term, [*outer, *rows])
            continue
        # What one block writes lies together, or else what many blocks will collect.
        by_block = roles.template == "column" and not roles.collected
        order = [*outer, part, *rows] if by_block else [*outer, *rows, part]
        order += roles.along * roles.sweep
        fields = (
            [term]
            if term.op in ("sum", "max")
            else [apply("field", term, attr=f, name=f) for f in FIELDS]
        )
        first = (term.attr == roles.fold and _first_stage(term)) or term
        count = each and first.op == "moments" and extent(first.axes - term.axes) * each
        counts = [pool.const(count, term.type)] if count else []
        loads = counts + [send(field, order) for field in fields[len(counts) :]]
        op = "merge" if loads[1:] else term.op
        op, attr = ("collect", Collected(op, part)) if roles.collected else (op, frozenset([part]))
        new[term] = apply(op, *loads, attr=attr, name=term.name)
    rest = Task(tuple(remaining)).rewrite(lambda term, args: new.get(term) or rebuilt(term, args))
    return Work(roles, Task(tuple(done)), levels, part, rest)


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


def _levels(task: Task, roles: Roles) -> tuple[dict[Term, Level], set[Term]]:
    """When each term that this kernel can reach is ready, and which it can only begin."""
    levels: dict[Term, Level] = {}
    unfinished: set[Term] = set()
    domain, along = roles.domain, frozenset(roles.along)
    begun = frozenset(roles.rows) if roles.sweep else along if roles.split else None
    for term in task.terms:
        if term.op == "collect" and term.axes <= domain - along:
            levels[term] = 0, 0
            continue
        if roles.split and term.attr == roles.fold and _first_stage(term) in unfinished:
            levels[term] = 1, 1
            unfinished.add(term)
            continue
        if not term.axes <= domain or not all(
            a in levels and a not in unfinished for a in term.args
        ):
            continue
        passes, folds = max((levels[arg] for arg in term.args), default=(0, 0))
        if term.op not in REDUCTIONS:
            levels[term] = passes, folds
        elif (
            term.attr == begun
            and operand_axes(term) == domain
            and (roles.split or term.op == "sum")
        ):
            levels[term] = passes + 1, 0
            unfinished.add(term)
        elif term.attr == along and not roles.split:
            levels[term] = passes + 1, 0
        elif term.attr == roles.fold and along.isdisjoint(term.axes):
            levels[term] = passes, folds + 1
    return levels, unfinished
