"""Turns a planned CPU kernel into C++, in which every value is a vector."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from normc.codegen import helpers, indices, rows, user_ops
from normc.codegen.expressions import _ATOM, Scope, unrounded
from normc.codegen.names import Names
from normc.codegen.render import render
from normc.codegen.signature import Argument, Signature, added, grouped, stored_type
from normc.cpu.kernel import CpuKernel, Loop, Prefetch, is_dense, repeats
from normc.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from normc.ir.ops import OPS
from normc.passes.access import Access, Affine, Axis, Buffer, extent
from normc.passes.task import FIELDS, Term, apply, counts_all
from normc.schedules.mapping import Axes
from normc.schedules.work import Pass

_FOLDER = Path(__file__).parent
_HEADERS = [
    _FOLDER / "include" / f"{name}.hpp" for name in ("vectors", "functions", "indices", "reduce")
]
_VECTORS = {BOOL: "Bools", FLOAT32: "Floats", FLOAT64: "Doubles", INT64: "Longs"}
_ACCUMULATORS = {"sum": "Sum", "max": "Max", "moments": "Moments", "merge": "Merged"}

_FLAG = "in_range"  # what a kernel returns, and a bad index clears

_Index = tuple[Axes, str]  # axes, and the variable that counts through them


@dataclass(frozen=True)
class _Phase:
    """Work on a tile between its passes: "rows" fills tables, "groups" and "store" read them."""

    kind: str
    statements: list[str]


@dataclass(frozen=True)
class _Accumulator:
    type: str
    name: str
    each: str  # in a column, the accumulators of the whole tile
    tables: dict[str, str]  # by the member that fills each


@dataclass(frozen=True)
class _PassPhase:
    """Each step of a pass works out `values`, and then has its `effects` or gives the `seeds`."""

    purpose: str
    loop: Loop
    line_length: str
    constants: list[str]
    per_line: list[str]
    values: list[str]
    seeds: list[str]
    effects: list[str]
    accumulators: list[_Accumulator]
    kind: str = "pass"


class _VectorScope(Scope):
    def _type(self, term: Term) -> str:
        return _VECTORS[term.type]

    def _spell(self, term: Term, binding: Mapping[Term, int]) -> tuple[str, int]:
        text, tightness = super()._spell(term, binding)
        op, args = term.op, [self.known[arg] for arg in term.args]
        if op in ("const", "param"):
            text = f"splat({-int(bool(term.attr)) if term.type is BOOL else text})"
        elif op == "cast":
            text = _converted(args[0], term)
        elif op == "random":
            text = f"uniform({args[0]}, {term.attr}, {args[1]})"
        elif op == "where":
            text = f"choose({', '.join(args)})"
        elif op == "quotient":  # a vector division is no slower than refining a product
            text = f"({grouped(args[0])} / {grouped(args[1])})"
        elif op in OPS and OPS[op].boolean and term.args[0].type in (FLOAT64, INT64):
            text = f"convert<Bools>({text})"
        else:
            return text, tightness
        return text, _ATOM


def _accumulator_type(reduction: Term) -> str:
    selects = reduction.op == "moments" and not counts_all(reduction)
    return f"{'Selected' if selects else _ACCUMULATORS[reduction.op]}<{_VECTORS[reduction.type]}>"


def _converted(text: str, cast: Term) -> str:
    source, type = cast.args[0].type, _VECTORS[cast.type]
    if cast.type is BOOL:
        return f"convert<Bools>({grouped(text)} != 0)"
    if cast.type is INT64 and source.is_float:
        return f"saturated<{stored_type(cast.attr)}>({text})"
    if source is not cast.type:
        text = f"convert<{type}>({f'{grouped(text)} & 1' if source is BOOL else text})"
    return f"({text})" if cast.attr is cast.type else f"round_to<{stored_type(cast.attr)}>({text})"


class _Body:
    """The phases of the work on a tile, in order. A table holds a value for each of its rows."""

    def __init__(self, kernel: CpuKernel, signature: Signature) -> None:
        self._kernel, self._signature, self._names = kernel, signature, signature.names
        self._work, self._mapping = kernel.work, kernel.work.mapping
        rows.name_operands(self._work, signature)
        self.column_sums = list(map(self._address, self._work.column_stores.values()))
        self.tables: dict[Term, str] = {}
        self.phases: list[_Phase | _PassPhase] = []
        self._group_reductions(0)
        for number, (each, loop) in enumerate(zip(self._work.passes, kernel.loops, strict=True), 1):
            self._pass(each, loop)
            self._group_reductions(number)
        self._row_stores()

    def _place(self, *spaces: _Index) -> indices.Place:
        part = (self._work.part,), "band" if self._mapping.sums_rows else "part"
        outer = self._mapping.outer, "outer"
        return lambda affine: self._signature.place(affine, outer, part, *spaces)

    def _offset(self, access: Access, *spaces: _Index) -> str:
        place = self._place(*spaces)
        row = indices.looked_up(access, self._signature, place, _FLAG)
        return self._signature.tiled(access, added(place(access), row))

    def _address(self, access: Access, *spaces: _Index) -> str:
        return added(self._signature.pointer(access.buffer), grouped(self._offset(access, *spaces)))

    def _condition(self, access: Access, *spaces: _Index) -> str:
        return indices.condition(access, self._signature, self._place(*spaces), _FLAG)

    def _repeats(self, affine: Affine, lanes: Sequence[Axis]) -> bool:
        """Along a row, each vector starts at a multiple of its width. Across rows it may not."""
        return lanes is not self._mapping.rows and repeats(affine, lanes)

    def _shuffled(self, access: Access, lanes: _Index, others: Sequence[_Index]) -> str | None:
        """A load that takes each few neighbours backwards, or one element several times."""
        space, index = lanes
        if not access.is_plain or not self._repeats(access, space):
            return None
        (_, stride), (period, step) = access.runs(space)
        start = self._address(access, *others)
        if (stride, step) == (period, -1):
            return f"reversed<{period}>(load({start} + {index} - ({period} - 1), count))"
        if (stride, step) == (1, 0):
            return f"repeated<{period}>({start} + {index} / {period}, count)"
        return None

    def _leaf(self, term: Term, lanes: _Index, others: Sequence[_Index]) -> str:
        """The vector of a load, a position or a bound that runs over `lanes`."""
        if term.op == "load":
            return self._move(term.attr, lanes, others)
        (space, index), signature = lanes, self._signature
        runs = term.attr.runs(space)
        if len(runs) > 1:
            fixed = self._repeats(term.attr, space) and runs[0][1] == 0  # the same in each vector
            place = self._place(*others, (space, "j" if fixed else f"{index} + j"))(term.attr)
            values = f"by_lane([&](int j) {{ return {place}; }})"
        else:
            step = signature.size(runs[0][1] if runs else 0)
            values = f"ramp({self._place(*others, lanes)(term.attr)}, {step})"
        return (
            values
            if term.op == "position"
            else f"within({values}, {signature.size(term.attr.size)})"
        )

    def _move(
        self, access: Access, lanes: _Index, others: Sequence[_Index], value: str = ""
    ) -> str:
        """Loads the vector that runs over `lanes`, or stores `value` there."""
        (space, index), signature = lanes, self._signature
        last, name = (f", {value}", "store") if value else ("", "load")
        zeros, end = f"Decoded<{stored_type(access.buffer.dtype)}>()", ";" * bool(value)
        whole = f"{name}({self._address(access, *others, lanes)}, count{last}){end}"
        if access.axes.isdisjoint(space) and not value:
            whole = f"broadcast({self._address(access, *others)})"
        elif not value and (shuffled := self._shuffled(access, lanes, others)):
            whole = shuffled
        elif not is_dense(access, space) or any(b.axes & {*space} for b in access.bounds):
            lane = (*others, (space, f"{index} + j"))
            if access.is_plain:
                start, offset = self._address(access, *others), signature.offset(access, *lane[-1])
            else:
                start, offset = signature.pointer(access.buffer), self._offset(access, *lane)
            place, exists = (
                f"[&](int j) {{ return {text}; }}"
                for text in (offset, self._condition(access, *lane))
            )
            mask = f", {exists}" if self._condition(access, *lane) else ""
            apart = f"{'scatter' if value else 'gather'}({start}, count, {place}{last}{mask}){end}"
            crossed = [bound for bound in access.bounds if bound.axes & {*space}]
            if (
                value
                or not is_dense(access, space)
                or len(crossed) > 1
                or crossed[0].runs(space) != [(extent(space), 1)]
            ):
                return apart
            # Few vectors lie across a seam.
            first, size = self._place(*others, lanes)(crossed[0]), signature.size(crossed[0].size)
            apart = f"(overlaps({first}, count, {size}) ? {apart} : {zeros})"
            whole = f"(contained({first}, count, {size}) ? {whole} : {apart})"
            access = replace(access, bounds=tuple(b for b in access.bounds if b not in crossed))
        condition = self._condition(access, *others, lanes)
        if value or not condition:
            return indices.guarded(condition, whole)
        return f"({condition} ? {whole} : {zeros})"

    def _table(self, term: Term, name: str = "value") -> str:
        if term not in self.tables:
            self.tables[term] = self._names.new(f"{term.name or name}_table")
        return self.tables[term]

    def _tabulate(self, terms: Sequence[Term]) -> None:
        """Work out what has no table yet, a vector of rows at a time."""
        if missing := [term for term in dict.fromkeys(terms) if term not in self.tables]:
            known = {term: f"{table}[slot / WIDTH]" for term, table in self.tables.items()}
            lanes = self._mapping.rows, "row"
            scope = _VectorScope(self._signature, lambda t: self._leaf(t, lanes, ()), known)
            lines = scope.define(missing)
            lines += [f"{self._table(term)}[slot / WIDTH] = {scope[term]};" for term in missing]
            self.phases.append(_Phase("rows", lines))

    def _results(self, reduction: Term) -> dict[str, str]:
        if reduction.op in ("sum", "max"):
            return {"value": self._table(reduction)}
        return {f: self._table(apply("field", reduction, attr=f), f) for f in FIELDS}

    def _pass(self, each: Pass, loop: Loop) -> None:
        signature, column = self._signature, self._mapping.vectors_across
        spaces = [(self._mapping.rows, "row"), (loop.lines, "line"), (loop.line, "at")]
        lanes = spaces.pop(0 if column else -1)

        known, constants = self._constants(each)
        scope = _VectorScope(signature, lambda t: self._leaf(t, lanes, spaces), known)
        steady = [term for term in each.terms if term.axes.isdisjoint(loop.line)]
        per_line = scope.define(steady, keep=steady)
        stored = [
            unrounded(s) if s.term in each.terms and s.term not in steady else s.term
            for s in each.stores
        ]
        reduced = [arg for term in (*each.reductions, *each.column_sums) for arg in term.args]
        values = scope.define(reduced + stored)

        accumulators, seeds, effects = list(map(self._accumulator, each.reductions)), [], []
        for term, accumulator in zip(each.reductions, accumulators, strict=True):
            args = ", ".join(["WIDTH" if column else "count", *(scope[arg] for arg in term.args)])
            effects.append(f"{accumulator.name}.add({args});")
            if counts_all(term):
                seeds.append(f"{accumulator.name}.seed({args})")
        sums = [self._work.column_stores[term] for term in each.column_sums]
        for term, access in zip(each.column_sums, sums, strict=True):
            new = f"{self._move(access, lanes, spaces)} + {grouped(scope[term.args[0]])}"
            effects.append(self._move(access, lanes, spaces, new))
        for store, term in zip(each.stores, stored, strict=True):
            effects.append(self._move(store.access, lanes, spaces, scope[term]))
        effects += [self._prefetch(p, loop, [*spaces, lanes]) for p in loop.prefetches]

        summed = [signature.pointer(access.buffer) for access in sums]
        purpose = rows.purpose(each, signature, [a.name for a in accumulators], summed)
        length = grouped(signature.size(extent(loop.line)))
        statements = constants, per_line, values, seeds, effects
        self.phases.append(_PassPhase(purpose, loop, length, *statements, accumulators))

    def _constants(self, each: Pass) -> tuple[dict[Term, str], list[str]]:
        """The variables for what is the same along a row, and the statements that read them."""
        tabled = [term for term in each.constants if term.op not in ("const", "param")]
        self._tabulate(tabled)
        known = {term: self._names.new(term.name or "v") for term in tabled}
        read = "{}[slot / WIDTH]" if self._mapping.vectors_across else "splat(cell({}, slot))"
        return known, [f"const auto {known[t]} = {read.format(self.tables[t])};" for t in tabled]

    def _accumulator(self, reduction: Term) -> _Accumulator:
        name = self._names.new(reduction.name or reduction.op)
        each = self._names.new(f"{name}_all")
        return _Accumulator(_accumulator_type(reduction), name, each, self._results(reduction))

    def _prefetch(self, prefetch: Prefetch, loop: Loop, spaces: Sequence[_Index]) -> str:
        if prefetch.ahead is None:
            next_chunk = self._address(prefetch.access, (loop.line, "to"))
            return f"prefetch({next_chunk}, slot * {loop.chunk} + (at - from) * WIDTH);"
        address = self._address(prefetch.access, *spaces)
        return f"prefetch({address}, {self._signature.size(prefetch.ahead)});"

    def _group_reductions(self, passes: int) -> None:
        """Those that come after this many passes."""
        work, mapping = self._work, self._mapping
        for level in work.groups_after(passes):
            terms, by_group = work.group_reductions[level], mapping.unit_by_group
            self._tabulate([arg for term in terms for arg in term.args])
            member = rows.renumbered(work, self._signature, "first + k", by_group, mapping.unit)
            consecutive = "true" if by_group == mapping.unit else "false"
            shape = f"{extent(mapping.group)}, {consecutive}"
            lines = [f"const auto member = [&](int k) {{ return {member}; }};"]
            for term in terms:
                name = self._names.new(term.name or term.op)
                function = f"reduce_group<{_accumulator_type(term)}, {shape}>"
                tables = ", ".join(map(self._table, term.args))
                lines.append(f"const auto {name} = {function}(member, {tables});")
                for field, table in self._results(term).items():
                    lines.append(f"fill_group<{shape}>(member, {table}, {name}.{field});")
            self.phases.append(_Phase("groups", lines))

    def _row_stores(self) -> None:
        work, lines = self._work, []
        self._tabulate([store.term for store in work.row_stores])
        for store in work.row_stores:
            tests = rows.owner_tests(work, self._signature, store.access, self._kernel.parts)
            address = self._address(store.access, (self._mapping.rows, "row"))
            text = f"store_one({address}, cell({self.tables[store.term]}, slot));"
            tests.append(self._condition(store.access, (self._mapping.rows, "row")))
            lines.append(indices.guarded(" && ".join(filter(None, tests)), text))
        if lines:
            self.phases.append(_Phase("store", lines))


def kernel_source(
    kernel: CpuKernel, name: str, comment: str, unstable: Collection[Buffer]
) -> tuple[str, str, tuple[Argument, ...]]:
    """The kernel's text without its helpers, its `Code.params`, and its arguments."""
    mapping = kernel.work.mapping
    written = {store.access.buffer for store in kernel.work.task.stores}
    signature = Signature(Names(_FOLDER), True, written, unstable)
    body, size = _Body(kernel, signature), signature.size
    context = {
        "name": name,
        "comment": comment,
        "kernel": kernel,
        "body": body,
        "outers": grouped(size(extent(mapping.outer))),
        "rows": size(extent(mapping.rows)),
        "length": size(extent(mapping.along)),
        "span": size(kernel.span),
        "parts": size(kernel.parts),
        "group_size": extent(mapping.group),
        "tables": [(_VECTORS[term.type], table) for term, table in body.tables.items()],
    }
    declarations, codes, arguments = zip(*signature.parameters(), strict=True)
    source = _FOLDER / "templates" / f"{kernel.template_name}.cpp.j2"
    return render(source, {**context, "parameters": list(declarations)}), "".join(codes), arguments


def _library_call(name: str, args: str) -> str:
    """A C function of vectors. One that has no vector version goes lane by lane."""
    if any(helper.name == name for helper in helpers.defined(_HEADERS[1])):
        return f"{name}({args})"
    return f"each_lane([](auto... a) {{ return __builtin_{name}(a...); }}, {args})"


def with_helpers(kernels: Sequence[str], width: int) -> str:
    """A file that compiles alone: declarations, the kernels, and then the helpers."""
    dialect = user_ops.Dialect("INLINE inline", "splat(Lane<T>({}))", _library_call)
    source = "\n".join([*user_ops.definitions(kernels, dialect), *kernels])
    declarations, definitions = helpers.declared_ahead(source, helpers.needed(source, _HEADERS))
    macros = [f"#define WIDTH {width}", "#define INLINE __attribute__((always_inline))"]
    return helpers.arranged([*macros, *declarations], source, [h.text for h in definitions])
