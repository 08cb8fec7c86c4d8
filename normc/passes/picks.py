"""Picks: slices such as `y[..., ::2]` that take one of each few neighbours in a reduced row.

Any other slice is worked out again at its own index. A pick leaves its operand whole, so that the
pass that has the neighbours in one vector can pack them into a byte. Where no pass does, it is
resolved as any other slice.
"""

from __future__ import annotations

from normc.ir.sizes import Dim
from normc.passes.access import Axis
from normc.passes.substitution import Substitution
from normc.passes.task import Pick, Store, Task, Term, apply, rebuilt, toposort

SIZES = (2, 4, 8)


def pick(term: Term, axes: tuple[Axis, ...], number: Dim) -> Term:
    if not term.axes.issuperset(axes):
        return Substitution(axes, (), number).of_term(term)
    return apply("pick", term, attr=Pick(axes, number))


def _picks(root: Term) -> list[Term]:
    return [term for term in toposort([root]) if term.op == "pick"]


def resolved(root: Term) -> Term:
    if not _picks(root):
        return root
    new: dict[Term, Term] = {}
    for term in toposort([root]):
        if term.op == "pick":
            new[term] = Substitution(term.attr.axes, (), term.attr.number).of_term(term.args[0])
        else:
            new[term] = rebuilt(term, [new[arg] for arg in term.args])
    return new[root]


def kept_if_packing(store: Store) -> Store:
    """Picks stay only in a store of one value for each set of neighbours."""
    packs = all(term.axes == store.access.axes for term in _picks(store.term))
    return store if packs else Store(store.access, resolved(store.term))


def without_picks(task: Task) -> Task:
    if all(term.op != "pick" for term in task.terms):
        return task
    return Task(tuple(Store(store.access, resolved(store.term)) for store in task.stores))
