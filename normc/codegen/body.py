"""What the templates leave open: the loads, arithmetic and stores of each pass of a kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial

from normc.codegen import indices, parts, rows
from normc.codegen.expressions import Scope, unrounded
from normc.codegen.operands import Addresses
from normc.codegen.signature import Signature, added, held_type, stored_type
from normc.ir.philox import PER_COUNTER
from normc.passes.access import extent
from normc.passes.task import Store, Term, counts_all, toposort
from normc.schedules.geometry import Table, numbered, team_of
from normc.schedules.kernel import Kernel
from normc.schedules.work import Pass

_RESULT_TYPES = {"sum": "Sum", "max": "Max", "moments": "Moments", "merge": "Moments"}


class Body:
    """`pending` are the loads that must wait for the previous kernel."""

    def __init__(
        self, kernel: Kernel, signature: Signature, guarded: bool, pending: Collection[Term]
    ) -> None:
        self._kernel, self._signature, self._names = kernel, signature, signature.names
        work, vectors = kernel.work, kernel.vectors
        rows.name_operands(work, signature)
        self._addresses = addresses = Addresses(kernel, signature, guarded)
        self._per_row = "[j]" if work.mapping.vectors_across else ""  # indexes an accumulator
        self._scalars = Scope(signature, self._scalar)
        self._broadcast: dict[Term, str] = {}
        self._aggregates: dict[Term, parts.Aggregate] = {}  # by their first reduction
        uses = Counter(arg for term in work.task.terms for arg in term.args)
        self._lasting = {term for term, count in uses.items() if count > 1}
        self._lasting.update(term for each in work.passes for term in each.constants)

        self._operands = {term: addresses.operand(term) for term in work.streamed}
        self.operands = list(self._operands.values())
        self.full = [operand for operand in self.operands if operand.full]
        self.in_registers = [operand for operand in self.full if operand.place == "registers"]
        self.in_shared = [operand for operand in self.full if operand.place == "shared"]
        self.preloaded = [operand for operand in self.operands if operand.preloaded]
        stored = (store.access for store in work.passes[-1].stores)
        moved = [*(term.attr for term in work.streamed), *stored]
        # Checking an index waits for its load, so that comes once the data is on its way.
        late = [a for a in moved if a.lookup and a not in (term.attr for term in vectors.full)]
        self.starts = addresses.starts(access for access in moved if access not in late)
        self.late_starts = addresses.starts(late)
        self.full_starts = addresses.starts(term.attr for term in vectors.full)
        self.preloaded_starts = addresses.starts(
            term.attr for term, operand in self._operands.items() if operand.preloaded
        )
        self._column_sums = {
            term: parts.ColumnSum(
                held_type(term.type), self._names.new("sums"), addresses.scalar(access)
            )
            for term, access in work.column_stores.items()
        }
        self.column_sums = list(self._column_sums.values())
        self.carried = [
            parts.Carried(o.type, o.edge, self._names.new(f"next_{o.edge}"), o.load_edge, True)
            for o in self.full
            if kernel.pipelined and vectors.ragged
        ]

        # A row's scalars that wait for no reduction are loaded at the start, along with the data.
        roots = [term for each in work.passes for term in each.constants]
        roots += [] if work.column_sums else [store.term for store in work.task.stores]
        needed = toposort(roots, stop=lambda term: term.op == "inline_reduce")
        given = [term for term in needed if term.op == "load" and not work.varies(term)]
        self._lasting.update(given)
        self.ready_scalars = self._define([term for term in given if term not in pending])
        self.pending_scalars = self._define(given)
        self.inline = self._inline(work.inline_reductions) if work.inline_reductions else None
        self.first_groups = self._groups(0)
        self.passes = [self._pass(number, each) for number, each in enumerate(work.passes)]
        self.row_stores = self._row_stores()
        self.structs = [each for each in self._aggregates.values() if len(each.members) > 1]
        self.grouping = self._grouping() if work.group_reductions else None
        first_row = "(worker * ROWS + slot)" if work.column_sums else "row"
        self.anchor = vectors.anchor and addresses.of_row(vectors.anchor, first_row)
        self.tables = [(self._table_type(t), t) for t in kernel.template.tables(kernel.geometry)]

    def _define(self, scalars: Sequence[Term]) -> list[str]:
        return self._scalars.define(scalars, keep=self._lasting)

    def _table_type(self, table: Table) -> str:
        if isinstance(table.holds, Term):
            return stored_type(table.holds.type)
        return (
            table.holds if isinstance(table.holds, str) else self._aggregates[table.holds[0]].type
        )

    def _scalar(self, term: Term) -> str:
        if term.op != "load":
            return indices.value(term, self._signature, self._addresses.of_row)
        if not self._kernel.pipelined:
            return self._addresses.scalar_load(term.attr, "load_now") + "[0]"
        name, coming = (self._names.new(f"{when}_{term.name}") for when in ("this", "next"))
        type = stored_type(term.attr.buffer.dtype)
        load = self._addresses.scalar_load(term.attr, "load")
        self.carried.append(parts.Carried(type, name, coming, load, False))
        return f"{name}[0]"

    def _aggregate(self, terms: Sequence[Term], kind: str) -> parts.Aggregate:
        """Declares the results of `terms`. `kind` names the struct, if they need one."""
        struct = self._names.new(kind) if len(terms) > 1 else ""
        members = []
        for term in terms:
            op = term.attr.op if term.op == "inline_reduce" else term.op
            name, value = self._names.new(term.name or op), f"<{held_type(term.type)}>"
            type, running = _RESULT_TYPES[op] + value, self._names.new(f"running_{name}")
            running_type, result = type, running + self._per_row
            if counts_all(term):
                running_type, result = f"Shifted{value}", f"{result}.moments(count)"
            elif op == "moments":
                running_type, result = f"Selected{value}", f"{result}.moments()"
            is_moments = op not in ("sum", "max")
            members.append(parts.Member(name, type, running, running_type, result, is_moments))
            place = f"{struct}.{name}" if struct else name
            self._scalars.known[term] = place if is_moments else f"{place}.value"
        name = struct or members[0].name
        type = struct.title().replace("_", "") or members[0].type
        aggregate = parts.Aggregate(name, type, self._names.new(f"{name}_each"), members)
        return self._aggregates.setdefault(terms[0], aggregate)

    def _inline(self, terms: Sequence[Term]) -> parts.InlineReduction:
        (axis,), signature = {term.attr.axis for term in terms}, self._signature

        def load(term: Term) -> str:
            step = signature.offset(term.attr, (axis,), "k")
            return f"load({self._addresses.scalar(term.attr)} + {step})[0]"

        scope = Scope(signature, load)
        before = scope.define([arg for term in terms for arg in term.args])
        aggregate = self._aggregate(terms, "results")
        item = aggregate.of([f"{{{', '.join(scope[arg] for arg in t.args)}}}" for t in terms])
        shape = self._kernel.template.inline_merge(self._kernel.geometry)
        return parts.InlineReduction(aggregate, signature.size(axis.size), shape, before, item)

    def _pass(self, number: int, each: Pass) -> parts.Pass:
        kernel, scalars = self._kernel, self._scalars
        before, broadcasts = self._define(each.constants), []
        for term in kernel.template.broadcasts[number]:
            name = self._names.new(f"{term.name or 'value'}_of")
            table = numbered("scalars", len(self._broadcast))
            broadcasts.append(parts.Broadcast(name, scalars[term], table))
            self._broadcast[term] = f"{name}[j]"
        known = {term: self._broadcast.get(term) or scalars[term] for term in each.constants}
        aggregate = self._aggregate(each.reductions, "results") if each.reductions else None
        results = [self._result(store) for store in each.stores]
        targets = [f"{result.element} = {{}};" for result in results]
        edges = [self._addresses.edge_store(store.access) for store in each.stores]
        stages = list(self._stages(each, known))
        left = [term for term in each.terms if term not in known]
        if stages:  # some terms served only those
            roots = [*(s.term for s in each.stores), *(a for t in each.reductions for a in t.args)]
            left = [term for term in toposort(roots, stop=known.__contains__) if term in left]
        draws, drawn = self._draws(left, known)
        earlier = {term for other in kernel.work.passes[:number] for term in other.terms}
        weights = earlier.intersection(kernel.vectors.weights, each.terms)
        reduced = [member.name for member in aggregate.members] if aggregate else []
        summed = [self._column_sums[term].name for term in each.column_sums]
        return parts.Pass(
            purpose=rows.purpose(each, self._signature, reduced, summed),
            before=before,
            broadcasts=broadcasts,
            stages=stages,
            operands=[self._operands[term] for term in left if term.op == "load"],
            full=[self._operands[term] for term in each.terms if term in kernel.vectors.full],
            results=results,
            draws=draws,
            body=self._element(each, known | drawn, aggregate, targets, edge=False),
            edge=self._element(each, known, aggregate, edges, edge=True)
            if kernel.vectors.ragged
            else [],
            aggregate=aggregate,
            counts=any(map(counts_all, each.reductions)),
            column_sums=[self._column_sums[term] for term in each.column_sums],
            reloads=bool(weights) and not kernel.geometry.preloads,
            flush_period=kernel.template.flush_period(kernel.geometry, number),
            groups=self._groups(number + 1),
        )

    def _stages(self, each: Pass, known: dict[Term, str]) -> Iterator[parts.Stage]:
        """One for each depth of segment ops. What they work out is added to `known`."""
        vectors, arrays = self._kernel.vectors, dict[Term, str]()
        stored = {store.term for store in each.stores}

        def unknown(roots: Iterable[Term]) -> list[Term]:
            return [term for term in toposort(roots, stop=known.__contains__) if term not in known]

        def needed_later(terms: Sequence[Term]) -> list[Term]:
            rest = [t for t in unknown((*stored, *each.reductions)) if t not in terms]
            return [t for t in terms if t in stored or any(t in user.args for user in rest)]

        while pending := [t for t in each.terms if t in vectors.segment_sizes and t not in known]:
            ready = [op for op in pending if {*pending}.isdisjoint(unknown(op.args))]
            terms = unknown(op.args[0] for op in ready)
            kept, (draws, drawn) = needed_later(terms), self._draws(terms, known)
            scope = Scope(self._signature, partial(self._leaf, edge=False), known | drawn)
            body, declarations, after = scope.define(kept), [], []
            for term in kept:
                arrays[term] = name = self._names.new(f"{term.name or 'v'}_values")
                declarations.append(f"{held_type(term.type)} {name}[VECTOR] = {{}};")
                body.append(f"{name}[j] = {scope[term]};")
                known[term] = f"{name}[j]"
            for op in ready:
                array, size = arrays[op.args[0]], vectors.segment_sizes[op]
                if op.op == "pick":
                    known[op] = f"{array}[{added(f'j / {size} * {size}', str(op.attr.number))}]"
                elif op in vectors.per_vector:
                    known[op] = name = self._names.new(op.name)
                    after.append(f"const auto {name} = segment_max<{size}>({array}, 0);")
                else:
                    known[op] = f"segment_max<{size}>({array}, j)"
            once = [t for t in each.terms if t in vectors.per_vector and t not in known]
            once = needed_later([t for t in once if {*pending}.isdisjoint(unknown([t]))])
            scope = Scope(self._signature, self._scalar, known)
            after += scope.define(once, keep=once)
            known.update((term, scope[term]) for term in once)
            operands = [self._operands[term] for term in terms if term.op == "load"]
            yield parts.Stage(declarations, operands, draws, body, after)

    def _leaf(self, term: Term, edge: bool) -> str:
        if term.op != "load":
            return self._addresses.index(term, edge)
        return f"{self._operands[term].edge}[0]" if edge else self._operands[term].element

    def _draws(
        self, terms: Sequence[Term], known: Mapping[Term, str]
    ) -> tuple[list[str], dict[Term, str]]:
        """The random numbers of which one Philox call gives a whole vector, and their elements."""
        vectors, lines, elements = self._kernel.vectors, [], {}
        for term in terms if vectors.width <= PER_COUNTER else ():
            if (
                term.op == "random"
                and term.args[1].attr in vectors.whole
                and term.args[0] not in self._broadcast
            ):
                name, first = self._names.new("bits"), self._addresses.first_position(term.args[1])
                seed = known[term.args[0]]
                lines.append(f"const auto {name} = random_bits({seed}, {term.attr}, {first});")
                elements[term] = f"uniform({name}, j)"
        return lines, elements

    def _result(self, store: Store) -> parts.Result:
        name = self._names.new(f"{self._signature.pointer(store.access.buffer)}_values")
        transposed = self._kernel.vectors.kinds[store.access] == "transposed"
        run = self._kernel.work.mapping.run_of(store.access) or 1
        length, element = "[VECTOR]" * (1 + transposed), "[j]" + "[i]" * transposed
        if run > 1:
            length, element = f"[{max(self._kernel.vectors.width // run, 1)}]", f"[j / {run}]"
        declaration = f"{held_type(store.term.type)} {name}{length};"
        store_call = self._addresses.store(store.access, name)
        return parts.Result(name, declaration, store_call, transposed, name + element)

    def _element(
        self,
        each: Pass,
        known: Mapping[Term, str],
        aggregate: parts.Aggregate | None,
        targets: list[str],
        edge: bool,
    ) -> list[str]:
        """The statements for one element. `targets` are format strings for what it stores."""
        scope = Scope(self._signature, partial(self._leaf, edge=edge), known)
        stored = [store.term if store.term in known else unrounded(store) for store in each.stores]
        reduced = [arg for term in (*each.reductions, *each.column_sums) for arg in term.args]
        lines = scope.define(reduced + stored)
        first = "" if edge else "i == 0 && " if self._per_row else "i == 0 && j == 0 && "
        for term, member in zip(
            each.reductions, aggregate.members if aggregate else (), strict=True
        ):
            values = ", ".join(scope[arg] for arg in term.args)
            values += f", {first}count == 0" * counts_all(term)
            call = f"merge({{{values}}})" if term.op == "merge" else f"add({values})"
            lines.append(f"{member.accumulator}{self._per_row}.{call};")
        for term in each.column_sums:
            place = "[UNROLL][0]" if edge else "[i]" if self._per_row else "[i][j]"
            lines.append(f"{self._column_sums[term].name}{place} += {scope[term.args[0]]};")
        return lines + [
            target.format(scope[term]) for target, term in zip(targets, stored, strict=True)
        ]

    def _groups(self, passes: int) -> list[parts.GroupReduction]:
        """The group reductions that come after this many passes."""
        work = self._kernel.work
        every = work.group_reductions
        return [
            self._group(every[level], numbered("groups", list(every).index(level)))
            for level in work.groups_after(passes)
        ]

    def _group(self, terms: Sequence[Term], table: str) -> parts.GroupReduction:
        before = self._define([arg for term in terms for arg in term.args])
        own = [_alone(term, [self._scalars[arg] for arg in term.args]) for term in terms]
        aggregate = self._aggregate(terms, "group_results")
        return parts.GroupReduction(before, aggregate, aggregate.of(own), table)

    def _grouping(self) -> tuple[str, int, int]:
        """A row's place in a table where each group is consecutive, their size, and their team."""
        work, g = self._kernel.work, self._kernel.geometry
        mapping = work.mapping
        place = rows.renumbered(work, self._signature, "slot", mapping.unit, mapping.unit_by_group)
        size = int(extent(mapping.group))  # type: ignore[arg-type]
        return place, size, team_of(g.threads * size // g.rows)

    def _row_stores(self) -> list[tuple[str, list[str]]]:
        """Stores of one value a row, by the conditions that leave each to one thread."""
        work = self._kernel.work
        groups: dict[str, list[Store]] = {}
        for store in work.row_stores:
            tests = rows.owner_tests(work, self._signature, store.access, self._kernel.parts)
            groups.setdefault("".join(f" && {test}" for test in tests), []).append(store)
        loads = [term for term in work.task.terms if term.op == "load"]
        found = []
        for condition, stores in groups.items():
            scope = self._scalars.inner()
            # Every load is made before the first store, which may be to the same place.
            lines = scope.define(list(map(unrounded, stores)), keep=loads)
            for store in stores:
                lines.append(self._addresses.scalar_store(store.access, scope[unrounded(store)]))
            found.append((condition, lines))
        return found


def _alone(reduction: Term, operands: Sequence[str]) -> str:
    """The reduction's result for one element, in braces."""
    if reduction.op != "moments":
        return f"{{{', '.join(operands)}}}"
    *wanted, value = operands
    if wanted:
        return f"{{{held_type(reduction.type)}({wanted[0]}), ({wanted[0]}) ? {value} : 0, 0}}"
    return f"{{1, {value}, 0}}"
