"""Cuts a lowered program into regions that are each worth planning as a whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from graphlib import TopologicalSorter

from normc.passes.access import Axis, Buffer, temporary
from normc.passes.task import REDUCTIONS, Store, Task, Term, rebuilt, toposort

# Past these a kernel runs out of registers, and a split plan recomputes too much.
MAX_TERMS = 256
MAX_LOADS = 24
MAX_FULL_SIZE = 8
MAX_PASSES = 3
MAX_WORK = 3  # how often the regions together may work out the average term
# Ever lower limits for a value that several regions work out.
_REPEATED_TERMS = (MAX_TERMS, 64, 16, 4, 2)


def fuse(
    task: Task, order: Callable[[Term], Sequence[Axis]], outputs: Collection[Buffer] = ()
) -> list[Task]:
    """The regions, in an order they can run in. `order` lays out a value that must be stored.

    A region reads only what earlier generations wrote, so regions cannot form a cycle.
    That is in temporaries, or in `outputs`.

    A value that several regions need is worked out in each. The backward pass of a long chain would
    do little else, so where that takes over, those values go through memory at shorter intervals.
    """
    repeated: set[Term] = set()
    for limit in _REPEATED_TERMS:
        stores, new = _cut(task, order, dict.fromkeys(repeated, limit))
        grouped = _grouped(stores, outputs)
        regions = _share_reductions(grouped, order)
        if sum(_operations(r) for r in regions) <= MAX_WORK * _operations(task) + MAX_TERMS:
            break
        uses = Counter(term for region in grouped for term in region.terms)
        repeated |= {old for old in task.terms if uses[new[old]] > 1}
    return regions


def _operations(task: Task) -> int:
    return sum(bool(term.args) for term in task.terms)


def _grouped(stores: Sequence[Store], outputs: Collection[Buffer]) -> list[Task]:
    if len(stores) == 1:
        return [Task(tuple(stores))]
    needs = [toposort([store.term]) for store in stores]
    waits: TopologicalSorter[int] = TopologicalSorter()
    writers: dict[Buffer, list[int]] = {}
    for i, store in enumerate(stores):
        # Only a scatter can write where an earlier store has.
        waits.add(i, *(writers.get(store.access.buffer, ()) if store.access.lookup else ()))
        writers.setdefault(store.access.buffer, []).append(i)
    for i, store in enumerate(stores):
        loaded = (access.buffer for access in Task((store,)).loads)
        read = (buffer for buffer in loaded if buffer.slot is None or buffer in outputs)
        waits.add(i, *(j for buffer in read for j in writers[buffer]))

    regions: list[list[int]] = []
    waits.prepare()
    while generation := waits.get_ready():
        waits.done(*generation)
        # What only fills in a constant goes last, since it suits any kernel before it.
        ordered = sorted(generation, key=lambda i: (_fills(stores[i]), i))
        for component in _related(ordered, needs):
            regions.append([])
            terms: list[Term] = []
            for i in component:
                terms = list({*terms, *needs[i]})
                full = sum(stores[j].access.axes == stores[i].access.axes for j in regions[-1])
                if regions[-1] and (_excess(terms, slack=2) or full >= MAX_FULL_SIZE):
                    regions.append([])
                    terms = needs[i]
                regions[-1].append(i)
    return [Task(tuple(stores[i] for i in region)) for region in regions]


def _fills(store: Store) -> bool:
    return bool(store.access.axes) and not store.term.axes


def _share_reductions(regions: list[Task], order: Callable[[Term], Sequence[Axis]]) -> list[Task]:
    """A region hands its reductions' results to later ones, which then see the very same bits."""
    owners: dict[Term, int] = {}
    loads: dict[Term, Term] = {}
    for number, region in enumerate(regions):
        terms = toposort((store.term for store in region.stores), stop=owners.__contains__)
        for term in terms:
            if term in owners and term not in loads:
                store = Store(temporary(term.name, term.type, order(term)), term)
                regions[owners[term]] = Task((*regions[owners[term]].stores, store))
                loads[term] = term.pool.load(store.access)
            if term.op in ("sum", "max", "field"):
                owners.setdefault(term, number)

    def shared(number: int, region: Task) -> Task:
        return region.rewrite(
            lambda term, args: (
                loads[term] if term in loads and owners[term] < number else rebuilt(term, args)
            )
        )

    return [shared(number, region) for number, region in enumerate(regions)]


def _related(indices: list[int], needs: list[list[Term]]) -> list[list[int]]:
    """Group stores that share a reduction or a full-size value.

    networkx would do this, but takes longer to import than a small graph does to compile.
    """
    leaders = {i: i for i in indices}

    def leader(i: int) -> int:
        while leaders[i] != i:
            leaders[i] = leaders[leaders[i]]
            i = leaders[i]
        return i

    first_user: dict[Term, int] = {}
    for i in indices:
        widest = max(len(term.axes) for term in needs[i])
        for term in needs[i]:
            if term.op in REDUCTIONS or 0 < len(term.axes) == widest:
                leaders[leader(i)] = leader(first_user.setdefault(term, i))
    groups: dict[int, list[int]] = {}
    for i in indices:
        groups.setdefault(leader(i), []).append(i)
    return list(groups.values())


def _excess(terms: Iterable[Term], slack: int = 1) -> str:
    """The limit that one kernel of these terms would break, if any."""
    terms = list(terms)
    loads = [len(term.axes) for term in terms if term.op == "load"]
    if len(terms) > slack * MAX_TERMS:
        return f"{MAX_TERMS} operations"
    if len(loads) > slack * MAX_LOADS or loads.count(max(loads, default=0)) > slack * MAX_FULL_SIZE:
        return f"{MAX_FULL_SIZE} full-size operands, or {MAX_LOADS} in all"
    return ""


def _label(term: Term) -> str:
    """That of its node, or of the nearest that it comes from if a rewrite has made it."""
    pool = term.pool
    made = [t for t in toposort([term], stop=pool.origins.__contains__) if t in pool.origins]
    return pool.labels[pool.origins[made[-1]]] if made else "a value"


def _cut(
    task: Task, order: Callable[[Term], Sequence[Axis]], limits: Mapping[Term, int]
) -> tuple[list[Store], dict[Term, Term]]:
    """Send values through memory until no store depends on more than one kernel can take.

    `limits` are lower ones on some terms' operations. Returns the stores, and each term's new form.
    """
    stores: list[Store] = []
    new: dict[Term, Term] = {}
    below: dict[Term, frozenset[Term]] = {}
    passes: dict[Term, int] = {}

    def measured(term: Term) -> Term:
        below[term] = frozenset([term]).union(*(below[arg] for arg in term.args))
        passes[term] = max((passes[a] for a in term.args), default=0) + (term.op in REDUCTIONS)
        return term

    for old in task.terms:
        while True:
            term = measured(rebuilt(old, [new[arg] for arg in old.args]))
            deep = passes[term] > MAX_PASSES
            limit = f"{MAX_PASSES} dependent reductions" if deep else _excess(below[term])
            if not limit and len(below[term]) > limits.get(old, MAX_TERMS):
                limit = f"{limits[old]} operations of a value that other regions need too"
            computed = [arg for arg in old.args if new[arg].args and new[arg].op != "moments"]
            if not limit or not computed:
                break
            arg = max(computed, key=lambda a: len(below[new[a]]))
            reason = f"{_label(arg)} goes through memory: a region takes at most {limit}"
            access = temporary(arg.name or "temp", new[arg].exact, order(new[arg]), reason)
            stores.append(Store(access, new[arg]))
            new[arg] = measured(old.pool.load(access))
        new[old] = term
    return stores + [Store(store.access, new[store.term]) for store in task.stores], new
