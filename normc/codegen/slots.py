"""What the templates leave open: the loads, arithmetic and stores of each pass of a kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from normc.codegen.expressions import Scope, unrounded
from normc.codegen.operands import Addresses, Operand
from normc.codegen.signature import Signature, held_type, stored_type
from normc.passes.task import Access, Store, Term, cone, extent
from normc.schedules.choice import Kernel
from normc.schedules.geometry import Collecting, team_of
from normc.schedules.work import Level, Pass

_TOTALS = {"sum": "Sum", "max": "Max", "moments": "Moments", "merge": "Moments"}


@dataclass(frozen=True)
class Member:
    """One reduction: its place in a struct of totals, and the accumulator that feeds it."""

    name: str
    type: str
    accumulator: str
    take: str
    centers: bool  # it is a `Moments`


@dataclass(frozen=True)
class Totals:
    name: str
    type: str
    each: str  # in a column, a thread's own totals for each of its channels
    members: list[Member]


@dataclass(frozen=True)
class Fold:
    before: list[str]
    totals: Totals
    own: str  # this row's totals
    table: int


@dataclass(frozen=True)
class Collect:
    """A map's merge of `count` partial results. The rest spells the one numbered `k`."""

    totals: Totals
    count: str
    shape: Collecting
    before: list[str]
    item: str


@dataclass(frozen=True)
class Spread:
    """A value that one thread of a channel works out, and all that walk the channel need."""

    type: str
    stored: str
    name: str
    value: str
    table: int


@dataclass(frozen=True)
class Result:
    declaration: str
    store: str
    transposed: bool


@dataclass(frozen=True)
class Sweep:
    """Sums over the rows, which a thread keeps for its own places along them."""

    type: str
    name: str
    start: str  # where this worker's partial results go


@dataclass(frozen=True)
class Carried:
    """A single value that a sweep fetches one tile ahead, like the vectors."""

    type: str
    name: str
    coming: str
    fetch: str
    edge: bool


@dataclass(frozen=True)
class Walk:
    """A pass. `body` is for element j of vector i, and `edge` for a ragged row's odd element."""

    before: list[str]
    spread: list[Spread]
    operands: list[Operand]
    results: list[Result]
    body: list[str]
    edge: list[str]
    totals: Totals | None
    counts: bool
    reloads: bool  # it reads weights that an earlier pass has read
    flush: int
    folds: list[Fold] = field(default_factory=list)


class Slots:
    """`fresh` are the loads that must wait for the previous kernel."""

    def __init__(
        self,
        kernel: Kernel,
        signature: Signature,
        guarded: bool,
        fresh: Collection[Term],
    ) -> None:
        self._kernel, self._signature, self._names = kernel, signature, signature.names
        work, vectors, g = kernel.work, kernel.vectors, kernel.geometry
        for access in sorted((*work.task.loads, *(s.access for s in work.task.stores)), key=_slot):
            signature.pointer(access.buffer)  # first, so that they keep the user's names
        self.addresses = addresses = Addresses(kernel, signature, guarded)
        self._rows = Scope(signature, lambda term: self._scalar(term) + "[0]")
        self._spread: dict[Term, str] = {}
        uses = Counter(arg for term in work.task.terms for arg in term.args)
        self._lasting = {term for term, count in uses.items() if count > 1}
        self._lasting.update(term for walk in work.passes for term in walk.constants)
        self.tables: dict[str, int] = {}
        self.shelves = 0  # where held data starts in shared memory
        for name, size in kernel.demand.tables(g).items():
            self.tables[name], self.shelves = self.shelves, self.shelves + size

        self._operands: dict[Term, Operand] = {}
        for term in work.streamed:
            ahead = [other for other in vectors.heavy if other in self._operands]
            self._operands[term] = addresses.operand(term, vectors.bytes_of(ahead))
        self.operands = list(self._operands.values())
        self.starts = addresses.starts(
            [*(t.attr for t in work.streamed), *(s.access for s in work.passes[-1].stores)]
        )
        self.heavy_starts = addresses.starts([term.attr for term in vectors.heavy])
        self.early_starts = addresses.starts([t.attr for t, o in self._operands.items() if o.early])
        self._sweeps = {
            store.term: Sweep(
                held_type(store.term.type), self._names.new("sums"), addresses.scalar(store.access)
            )
            for store in work.task.stores
            if work.is_sweep(store.term)
        }
        self.sweeps = list(self._sweeps.values())

        self.ring = work.roles.sweep and g.hold == "shared"
        self.carried = [
            Carried(o.type, o.edge, self._names.new(f"next_{o.edge}"), o.fetch_edge, True)
            for o in self.operands
            if self.ring and vectors.ragged and o.heavy
        ]
        # What waits for no reduction is loaded at the start, along with the data.
        roots = [term for walk in work.passes for term in walk.constants]
        roots += [] if work.roles.sweep else [store.term for store in work.task.stores]
        needed = cone(roots, stop=lambda term: term.op == "collect")
        given = [t for t in needed if t.op == "load" and not work.varies(t)]
        self._lasting.update(given)
        self.steady = self._rows.define([t for t in given if t not in fresh], keep=self._lasting)
        self.first = self._rows.define(given, keep=self._lasting)
        self.collect = self._collect(work.collects) if work.collects else None
        self.first_folds = self._folds(0)
        self.walks = [self._walk(number, walk) for number, walk in enumerate(work.passes)]
        self.last = self._small_stores()
        folds = (*self.first_folds, *(fold for walk in self.walks for fold in walk.folds))
        self.totals = [self.collect.totals] if self.collect else []
        self.totals += [w.totals for w in self.walks if w.totals] + [fold.totals for fold in folds]

    def _scalar(self, term: Term) -> str:
        if not self.ring:
            return f"fetch({self.addresses.scalar(term.attr)})"
        fetch = f"load({self.addresses.scalar(term.attr)})"
        name, coming = (self._names.new(f"{when}_{term.name}") for when in ("this", "next"))
        self.carried.append(
            Carried(stored_type(term.attr.buffer.dtype), name, coming, fetch, False)
        )
        return name

    def _totals(self, terms: Sequence[Term], name: str) -> Totals:
        """Declares the results of `terms`, as the members of one struct."""
        name, members = self._names.new(name), []
        index = "[j]" * self._kernel.demand.column
        for term in terms:
            op = term.attr.op if term.op == "collect" else term.op
            member, type = self._names.new(term.name or op), f"<{held_type(term.type)}>"
            shifted = op == "moments"
            total = _TOTALS[op] + type
            take = member + index + ".moments(count)" * shifted
            accumulator, plain = "Shifted" + type if shifted else total, op in ("sum", "max")
            members.append(Member(member, total, accumulator, take, not plain))
            self._rows.known[term] = f"{name}.{member}" + ".value" * plain
        return Totals(name, name.title().replace("_", ""), self._names.new(f"{name}_each"), members)

    def _collect(self, terms: Sequence[Term]) -> Collect:
        (axis,), signature = {term.attr.axis for term in terms}, self._signature

        def load(term: Term) -> str:
            step = signature.offset(term.attr, (axis,), "k")
            return f"load({self.addresses.scalar(term.attr)} + {step})[0]"

        scope = Scope(signature, load)
        before = scope.define([arg for term in terms for arg in term.args])
        item = ", ".join(f"{{{', '.join(scope[arg] for arg in term.args)}}}" for term in terms)
        shape = self._kernel.demand.collecting(self._kernel.geometry)
        totals = self._totals(terms, "totals")
        return Collect(totals, signature.size(axis.size), shape, before, item)

    def _walk(self, number: int, walk: Pass) -> Walk:
        kernel, rows = self._kernel, self._rows
        before = rows.define(walk.constants, keep=self._lasting)
        spread = []
        for term in kernel.vectors.spread[number]:
            name = self._names.new(f"{term.name or 'value'}_of")
            table = self.tables[f"spread{len(self._spread)}"]
            spread.append(
                Spread(held_type(term.type), stored_type(term.type), name, rows[term], table)
            )
            self._spread[term] = f"{name}[j]"
        known = {term: self._spread.get(term) or rows[term] for term in walk.constants}
        totals = self._totals(walk.reductions, "totals") if walk.reductions else None
        earlier = {term for other in kernel.work.passes[:number] for term in other.terms}
        results, targets = [], []
        for store in walk.stores:
            name = self._names.new(f"{self._signature.pointer(store.access.buffer)}_values")
            turned = kernel.vectors.kinds[store.access] == "transposed"
            declaration = f"{held_type(store.term.type)} {name}{'[VECTOR]' * (1 + turned)};"
            statement = self.addresses.store(store.access, name)
            results.append(Result(declaration, statement, turned))
            targets.append(f"{name}[j]{'[i]' * turned} = {{}};")
        edges = [
            f"store_one({self.addresses.address(s.access, at='edge')}, {{}});" for s in walk.stores
        ]
        return Walk(
            before,
            spread,
            [self._operands[term] for term in walk.terms if term.op == "load"],
            results,
            self._body(walk, known, totals, targets, edge=False),
            self._body(walk, known, totals, edges, edge=True) if kernel.vectors.ragged else [],
            totals,
            any(term.op == "moments" for term in walk.reductions),
            any(
                t in earlier and not self._operands[t].early
                for t in kernel.vectors.shared_by_rows
                if t in walk.terms
            ),
            kernel.demand.flush_period(kernel.geometry, number),
            self._folds(number + 1),
        )

    def _body(
        self,
        walk: Pass,
        known: Mapping[Term, str],
        totals: Totals | None,
        targets: list[str],
        edge: bool,
    ) -> list[str]:
        operands, column = self._operands, self._kernel.demand.column
        scope = Scope(
            self._signature,
            lambda t: f"{operands[t].edge}[0]" if edge else operands[t].element,
            known,
        )
        stored = [store.term if store.term in known else unrounded(store) for store in walk.stores]
        lines = scope.define(
            [arg for t in (*walk.reductions, *walk.sweeps) for arg in t.args] + stored
        )
        first = "" if edge else "i == 0 && " if column else "i == 0 && j == 0 && "
        for term, member in zip(walk.reductions, totals.members if totals else (), strict=True):
            values = ", ".join(scope[arg] for arg in term.args)
            call = {"merge": f"merge({{{values}}})", "moments": f"add({values}, {first}count == 0)"}
            lines.append(f"{member.name}{'[j]' * column}.{call.get(term.op, f'add({values})')};")
        for term in walk.sweeps:
            place = "[UNROLL][0]" if edge else "[i][j]"
            lines.append(f"{self._sweeps[term].name}{place} += {scope[term.args[0]]};")
        return lines + [
            target.format(scope[term]) for target, term in zip(targets, stored, strict=True)
        ]

    def _folds(self, passes: int) -> list[Fold]:
        """Those that come after this many passes."""
        every = self._kernel.work.folds
        return [
            self._fold(level, list(every).index(level))
            for level in sorted(every)
            if level[0] == passes
        ]

    def _fold(self, level: Level, number: int) -> Fold:
        terms, rows = self._kernel.work.folds[level], self._rows
        before = rows.define([arg for term in terms for arg in term.args], keep=self._lasting)
        values = [", ".join(rows[arg] for arg in term.args) for term in terms]
        own = [
            f"{{1, {v}, 0}}" if t.op == "moments" else f"{{{v}}}"
            for t, v in zip(terms, values, strict=True)
        ]
        return Fold(
            before,
            self._totals(terms, "group_totals"),
            ", ".join(own),
            self.tables[f"fold{number}"],
        )

    def grouping(self) -> tuple[str, int, int]:
        """A row's place in a table where each group is consecutive, their size, and their team."""
        roles, g = self._kernel.work.roles, self._kernel.geometry
        order = sorted(roles.unit, key=lambda axis: axis in roles.fold)
        size, unit = int(extent(roles.fold)), int(extent(roles.unit))  # type: ignore[arg-type]
        inside = self._signature.offset(
            self._kernel.work.numbering(order), roles.unit, f"slot % {unit}"
        )
        place = "slot" if tuple(order) == roles.unit else f"slot / {unit} * {unit} + {inside}"
        return place, size, team_of(g.threads * size // g.rows)

    def _small_stores(self) -> list[tuple[str, list[str]]]:
        """Stores of one value a row, by the conditions that leave each to one thread."""
        kernel, work, roles = self._kernel, self._kernel.work, self._kernel.work.roles
        groups: dict[str, list[Store]] = {}
        for store in work.task.stores:
            axes = store.access.axes
            if axes == roles.domain or store.term in self._sweeps:
                continue
            missing = self.addresses.of_row(
                self._kernel.work.numbering(
                    [a for a in (*roles.outer, *roles.rows) if a not in axes]
                )
            )
            tests = ["part == 0"] * (kernel.parts != 1 and work.part not in axes)
            tests += [f"{missing} == 0"] * (missing != "0")
            groups.setdefault("".join(f" && {test}" for test in tests), []).append(store)
        loads = [term for term in work.task.terms if term.op == "load"]
        found = []
        for condition, stores in groups.items():
            scope = self._rows.inner()
            # Every load is made before the first store, which may be to the same place.
            lines = scope.define(list(map(unrounded, stores)), keep=loads)
            for store in stores:
                address = self.addresses.scalar(store.access)
                lines.append(f"store_one({address}, {scope[unrounded(store)]});")
            found.append((condition, lines))
        return found


def _slot(access: Access) -> float:
    return float("inf") if access.buffer.slot is None else access.buffer.slot
