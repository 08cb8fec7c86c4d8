"""Turns a planned CPU kernel into C++, in which every value is a vector."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from normc.codegen import helpers
from normc.codegen.expressions import _ATOM, Scope, unrounded
from normc.codegen.names import Names
from normc.codegen.render import render
from normc.codegen.signature import Argument, Signature, added, grouped, stored_type
from normc.cpu.schedule import Kernel, accesses, is_dense, line
from normc.ir.dtypes import BOOL, FLOAT32, FLOAT64
from normc.ir.ops import OPS
from normc.passes.task import FIELDS, Access, Buffer, Term, apply, extent
from normc.schedules.mapping import Axes
from normc.schedules.work import Pass

_FOLDER = Path(__file__).parent
_HEADERS = [_FOLDER / "include" / f"{name}.hpp" for name in ("vectors", "functions", "totals")]
_VECTORS = {BOOL: "Bools", FLOAT32: "Floats", FLOAT64: "Doubles"}
_TOTALS = {"sum": "Sum", "max": "Max", "moments": "Moments", "merge": "Merged"}
_AHEAD = 2048  # the elements by which prefetches lead along a row

_Index = tuple[Axes, str]  # axes, and the variable that counts through them


@dataclass(frozen=True)
class _Stage:
    """Work on a tile between its passes: "rows" fills tables, "fold" and "store" read them."""

    kind: str
    statements: list[str]


@dataclass(frozen=True)
class _Total:
    type: str
    name: str
    each: str  # in a column, the accumulators of the whole tile
    tables: dict[str, str]  # by the member that fills each


@dataclass(frozen=True)
class _Walk:
    """A pass. A step works out `values`, and then has its `effects` or gives the `seeds`."""

    constants: list[str]
    per_line: list[str]
    values: list[str]
    seeds: list[str]
    effects: list[str]
    totals: list[_Total]
    line: str
    lines: bool
    ragged: bool
    chunk: int
    kind: str = "walk"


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
        elif op == "where":
            text = f"choose({', '.join(args)})"
        elif op == "quotient":  # a vector division is no slower than refining a product
            text = f"({grouped(args[0])} / {grouped(args[1])})"
        elif op in OPS and OPS[op].boolean and term.args[0].type is FLOAT64:
            text = f"convert<Bools>({text})"
        else:
            return text, tightness
        return text, _ATOM


def _total(reduction: Term) -> str:
    return f"{_TOTALS[reduction.op]}<{_VECTORS[reduction.type]}>"


def _converted(text: str, cast: Term) -> str:
    source, type = cast.args[0].type, _VECTORS[cast.type]
    if cast.type is BOOL:
        return f"convert<Bools>({grouped(text)} != 0)"
    if source is not cast.type:
        text = f"convert<{type}>({f'{grouped(text)} & 1' if source is BOOL else text})"
    return f"({text})" if cast.attr is cast.type else f"round_to<{stored_type(cast.attr)}>({text})"


class _Stages:
    """A tile's stages in order. A table holds a value for each of its rows."""

    def __init__(self, kernel: Kernel, signature: Signature) -> None:
        self._kernel, self._signature, self._names = kernel, signature, signature.names
        self._work = work = kernel.work
        self._roles = work.mapping
        self._sums = {s.term: s.access for s in work.task.stores if work.is_column_sum(s.term)}
        self.sweeps = [self._address(access) for access in self._sums.values()]
        self.tables: dict[Term, str] = {}
        self._touched: set[Access] = set()
        self.stages: list[_Stage | _Walk] = []
        self._folds(0)
        for number, walk in enumerate(work.passes, 1):
            self._walk(walk)
            self._folds(number)
        self._small_stores()

    def _address(self, access: Access, *indices: _Index) -> str:
        part = (self._work.part,), "band" if self._roles.sums_rows else "part"
        offset = self._signature.place(access, (self._roles.outer, "outer"), part, *indices)
        return added(self._signature.pointer(access.buffer), grouped(offset))

    def _move(
        self, access: Access, lanes: _Index, others: Sequence[_Index], value: str = ""
    ) -> str:
        """Loads the vector that runs over `lanes`, or stores `value` there."""
        space, index = lanes
        last = f", {value});" if value else ")"
        if is_dense(access, space):
            address = self._address(access, *others, lanes)
            return f"{'store' if value else 'load'}({address}, count{last}"
        start = self._address(access, *others)
        if access.axes.isdisjoint(space) and not value:
            return f"broadcast({start})"
        place = f"[&](int j) {{ return {self._signature.offset(access, space, f'{index} + j')}; }}"
        return f"{'scatter' if value else 'gather'}({start}, count, {place}{last}"

    def _table(self, term: Term, name: str = "value") -> str:
        if term not in self.tables:
            self.tables[term] = self._names.new(f"{term.name or name}_table")
        return self.tables[term]

    def _tabulate(self, terms: Sequence[Term]) -> None:
        """Work out what has no table yet, a vector of rows at a time."""
        if missing := [term for term in dict.fromkeys(terms) if term not in self.tables]:
            known = {term: f"{table}[slot / WIDTH]" for term, table in self.tables.items()}
            rows = self._roles.rows, "row"
            scope = _VectorScope(self._signature, lambda t: self._move(t.attr, rows, ()), known)
            lines = scope.define(missing)
            lines += [f"{self._table(term)}[slot / WIDTH] = {scope[term]};" for term in missing]
            self.stages.append(_Stage("rows", lines))

    def _results(self, reduction: Term) -> dict[str, str]:
        if reduction.op in ("sum", "max"):
            return {"value": self._table(reduction)}
        return {f: self._table(apply("field", reduction, attr=f), f) for f in FIELDS}

    def _walk(self, walk: Pass) -> None:
        mapping, names, signature = self._roles, self._names, self._signature
        column = mapping.vectors_across
        pinned = self._kernel.line if walk.reductions else ()
        inner = mapping.along if column else pinned or line(walk, mapping.along)
        lines = mapping.along[: len(mapping.along) - len(inner)]
        indices = [(mapping.rows, "row"), (lines, "line"), (inner, "at")]
        lanes = indices.pop(0 if column else -1)

        tabled = [term for term in walk.constants if term.op not in ("const", "param")]
        self._tabulate(tabled)
        known = {term: names.new(term.name or "v") for term in tabled}
        read = "{}[slot / WIDTH]" if column else "splat(cell({}, slot))"
        constants = [f"const auto {known[t]} = {read.format(self.tables[t])};" for t in tabled]
        scope = _VectorScope(signature, lambda t: self._move(t.attr, lanes, indices), known)
        steady = [term for term in walk.terms if term.axes.isdisjoint(inner)]
        per_line = scope.define(steady, keep=steady)

        stored = [
            unrounded(s) if s.term in walk.terms and s.term not in steady else s.term
            for s in walk.stores
        ]
        values = scope.define(
            [a for t in (*walk.reductions, *walk.column_sums) for a in t.args] + stored
        )
        totals, seeds, effects = [], [], []
        for term in walk.reductions:
            name = names.new(term.name or term.op)
            args = ", ".join(["WIDTH" if column else "count", *(scope[arg] for arg in term.args)])
            totals.append(_Total(_total(term), name, names.new(f"{name}_all"), self._results(term)))
            effects.append(f"{name}.add({args});")
            seeds += [f"{name}.seed({args})"] * (term.op in ("moments", "merge"))
        for term in walk.column_sums:
            old = self._move(self._sums[term], lanes, indices)
            new = f"{old} + {grouped(scope[term.args[0]])}"
            effects.append(self._move(self._sums[term], lanes, indices, new))
        for store, term in zip(walk.stores, stored, strict=True):
            effects.append(self._move(store.access, lanes, indices, scope[term]))

        size = extent(inner)
        ragged = not isinstance(size, int) or size % self._kernel.width > 0
        chunk = self._kernel.chunk  # with nothing to add up, the order closest to memory's is best
        chunk = chunk if totals else chunk // 2 if column else 1 << 20
        effects += self._prefetches(walk, lanes, indices, chunk)
        text = grouped(signature.size(size))
        self.stages.append(
            _Walk(
                constants,
                per_line,
                values,
                seeds,
                effects,
                totals,
                text,
                bool(lines),
                ragged,
                chunk,
            )
        )

    def _prefetches(self, walk: Pass, lanes: _Index, others: list[_Index], chunk: int) -> list[str]:
        """The processor's own prefetcher loses track between passes, and down a column."""
        mapping, column, found = self._roles, self._roles.vectors_across, []
        for access in accesses(walk):
            wanted = column or (self._kernel.large and access not in self._touched)
            if not (wanted and access.axes == mapping.domain and is_dense(access, lanes[0])):
                continue
            self._touched.add(access)
            stride, address = (
                access.stride(mapping.along[-1]),
                self._address(access, *others, lanes),
            )
            ahead = self._signature.size(chunk * stride if column else _AHEAD)
            if column and stride == self._kernel.tile:  # the next chunk can come in memory's order
                address = self._address(access, (mapping.along, "to"))
                ahead = f"slot * {chunk} + (at - from) * WIDTH"
            found.append(f"prefetch({address}, {ahead});")
        return found

    def _folds(self, passes: int) -> None:
        """Those that come after this many passes."""
        every, mapping, tables = self._work.group_reductions, self._roles, self._table
        order = tuple(sorted(mapping.unit, key=lambda axis: axis in mapping.group))
        shape, unit = (
            f"{extent(mapping.group)}, {str(order == mapping.unit).lower()}",
            extent(order),
        )
        inside = self._signature.offset(
            self._work.numbering(mapping.unit), order, f"first % {unit} + k"
        )
        member = "first + k" if order == mapping.unit else f"first - first % {unit} + {inside}"
        for terms in (every[level] for level in sorted(every) if level[0] == passes):
            self._tabulate([arg for term in terms for arg in term.args])
            lines = [f"const auto member = [&](int k) {{ return {member}; }};"]
            for term in terms:
                name, given = (
                    self._names.new(term.name or term.op),
                    ", ".join(map(tables, term.args)),
                )
                lines.append(f"const auto {name} = fold<{_total(term)}, {shape}>(member, {given});")
                for field, table in self._results(term).items():
                    lines.append(f"spread<{shape}>(member, {table}, {name}.{field});")
            self.stages.append(_Stage("fold", lines))

    def _small_stores(self) -> None:
        """Of the rows and parts that share a value, the first stores it."""
        work, mapping, lines = self._work, self._roles, []
        stores = [
            s
            for s in work.task.stores
            if s.access.axes != mapping.domain and s.term not in self._sums
        ]
        self._tabulate([store.term for store in stores])
        for store in stores:
            axes, rows = store.access.axes, (mapping.rows, "row")
            absent = self._work.numbering(
                [a for a in (*mapping.outer, *mapping.rows) if a not in axes]
            )
            repeat = self._signature.place(absent, (mapping.outer, "outer"), rows)
            repeat = added(
                repeat, "part" if self._kernel.parts != 1 and work.part not in axes else "0"
            )
            address, table = self._address(store.access, rows), self.tables[store.term]
            text = f"store_one({address}, cell({table}, slot));"
            lines.append(text if repeat == "0" else f"if ({repeat} == 0) {text}")
        self.stages += [_Stage("store", lines)] * bool(lines)


def kernel_source(
    kernel: Kernel, name: str, comment: str, unstable: Collection[Buffer]
) -> tuple[str, str, tuple[Argument, ...]]:
    """The kernel's text without its helpers, its `Code.params`, and its arguments."""
    task, mapping = kernel.work.task, kernel.work.mapping
    written = [store.access.buffer for store in task.stores]
    signature = Signature(Names(_FOLDER), True, written, unstable)
    for buffer in (*(access.buffer for access in task.loads), *written):
        signature.pointer(buffer)  # first, so that they keep the user's names
    stages, size, rows = _Stages(kernel, signature), signature.size, extent(mapping.rows)
    whole = isinstance(rows, int) and rows % kernel.width == kernel.tile % kernel.width == 0
    context = {
        "name": name,
        "comment": [part for text in comment.splitlines() for part in textwrap.wrap(text, 97)],
        "kernel": kernel,
        "outers": grouped(size(extent(mapping.outer))),
        "rows": size(rows),
        "length": size(extent(mapping.along)),
        "span": size(kernel.span),
        "parts": size(kernel.parts),
        "spare_rows": not isinstance(rows, int) or rows % kernel.tile > 0,
        "ragged_tile": not whole,
        "fold_size": extent(mapping.group),
        "sweeps": stages.sweeps,
        "tables": [(_VECTORS[term.type], table) for term, table in stages.tables.items()],
        "stages": stages.stages,
    }
    declarations, codes, arguments = zip(*signature.parameters(), strict=True)
    source = _FOLDER / "templates" / f"{kernel.template_name}.cpp.j2"
    text = render(source, {**context, "parameters": list(declarations)})
    return text, "".join(codes), arguments


def with_helpers(kernels: Sequence[str], width: int) -> str:
    """A file that compiles alone."""
    found = helpers.needed("".join(kernels), _HEADERS)
    return "\n".join([f"#define WIDTH {width}", *(h.text + "\n" for h in found), *kernels])
