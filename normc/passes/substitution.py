"""Works out a term at another index. This is how a computed value is sliced, flipped or padded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from normc.ir import sizes
from normc.ir.sizes import Dim
from normc.passes.access import Access, Affine, Axis, Bound, extent
from normc.passes.task import INDEXED, REDUCTIONS, Pool, Term, rebuilt, toposort

A = TypeVar("A", bound=Affine)


@dataclass(frozen=True)
class Substitution:
    """Puts `start + step * j` in place of `i`, where i counts through `old` and j through `new`.

    Whatever depends on `old` must step evenly through it. If `masked`, that number may fall outside
    i's range, and loads are then given a bound.
    """

    old: tuple[Axis, ...]
    new: tuple[Axis, ...]
    start: Dim = 0
    step: int = 1
    masked: bool = False

    def of_term(self, root: Term) -> Term:
        """A reduction over `old` does not depend on it, and so is shared with the original."""

        def is_fixed(term: Term) -> bool:
            return term.axes.isdisjoint(self.old)

        moved: dict[Term, Term] = {}
        terms = toposort([root], stop=is_fixed)
        # A reduction's operand must keep its axes, so no branch is dropped below one.
        reductions = (t for t in terms if t.op in REDUCTIONS and not is_fixed(t))
        reduced = set(toposort(reductions, stop=is_fixed))
        for term in terms:
            if is_fixed(term):
                moved[term] = term
            elif term.op == "where" and term not in reduced and (taken := _branch(term, moved)):
                moved[term] = taken
            elif term.op in INDEXED:
                moved[term] = self.of_leaf(term)
            else:
                moved[term] = rebuilt(term, [moved[arg] for arg in term.args])
        return moved[root]

    def of_leaf(self, term: Term) -> Term:
        if term.op == "load":
            return term.pool.load(_without_needless_bounds(self.of_access(term.attr), term.pool))
        return term.pool.make(term.op, (), term.type, self._of_affine(term.attr))

    def of_access(self, access: Access) -> Access:
        bounds = list(map(self._of_affine, access.bounds))
        if self.masked and access.stride(self.old[-1]):
            own = tuple(sorted((a, extent(self.old[i + 1 :])) for i, a in enumerate(self.old)))
            bounds.append(self._of_affine(Bound(extent(self.old), strides=own)))
        lookup = access.lookup and access.lookup._replace(index=self.of_access(access.lookup.index))
        kept = tuple(dict.fromkeys(bound for bound in bounds if not bound.always_holds))
        return replace(self._of_affine(access), bounds=kept, lookup=lookup)

    def _of_affine(self, affine: A) -> A:
        if not (stride := affine.stride(self.old[-1])):
            return affine
        strides = [step for step in affine.strides if step[0] not in self.old]
        for i, axis in enumerate(self.new):
            strides.append((axis, stride * self.step * extent(self.new[i + 1 :])))
        offset = sizes.terms(*affine.offset, stride * self.start)
        return replace(affine, strides=tuple(sorted(strides)), offset=offset)


def _branch(where: Term, moved: Mapping[Term, Term]) -> Term | None:
    """The piece of a concatenation that the new index keeps to, if there is one."""
    condition, yes, no = (moved[arg] for arg in where.args)
    if condition.op != "inside":
        return None
    return yes if condition.attr.always_holds else no if condition.attr.never_holds else None


def _without_needless_bounds(access: Access, pool: Pool) -> Access:
    """What some other load reads with no bounds is safe to read."""
    free = replace(access, bounds=())
    return free if pool.has_load(free) else access
