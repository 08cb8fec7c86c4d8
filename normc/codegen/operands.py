"""The CUDA that moves a kernel's operands: each vector's address, load and store."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from normc.codegen import indices
from normc.codegen.signature import Signature, added, stored_type
from normc.passes.access import Access, Affine
from normc.passes.task import Term
from normc.schedules.kernel import Kernel


@dataclass(frozen=True)
class Operand:
    """A load along the rows. `data` is the variable of its vectors."""

    name: str
    type: str
    width: str
    data: str
    load: str  # of the vector at `at`
    element: str  # of `data`, in the element loop
    full: bool  # it is full-size
    place: str  # where it then waits, as in `Schedule.hold`
    preloaded: bool  # it is a weight that is loaded with the data
    edge: str  # the variable of a ragged row's odd element
    load_edge: str
    address: str  # of the vector at `at`, if it is contiguous
    aligned: bool
    condition: str  # under which that vector exists, if it has one


def _past(pointer: str, offset: str) -> str:
    return added(pointer, f"({offset})" if " + " in offset or " - " in offset else offset)


def _masked(condition: str, load: str, access: Access, width: str) -> str:
    zeros = f"Vec<{stored_type(access.buffer.dtype)}, {width}>()"
    return f"({condition} ? {load} : {zeros})" if condition else load


class Addresses:
    """Spells addresses in terms of the templates' `outer`, `row`, `channel`, `at`, `i` and `j`."""

    def __init__(self, kernel: Kernel, signature: Signature, guarded: bool) -> None:
        self._guarded = guarded  # vectors are used under a condition, into which loads could sink
        self._kernel, self._signature = kernel, signature
        self._mapping, self._kinds = kernel.work.mapping, kernel.vectors.kinds
        self._starts: dict[Access, tuple[str, str]] = {}

    def of_row(self, access: Affine, row: str = "row") -> str:
        """The offset of a row's first element, or of a value that is the same along it."""
        mapping = self._mapping
        part = ((self._kernel.work.part,), "worker" if mapping.sums_rows else "part")
        return self._signature.place(access, (mapping.outer, "outer"), (mapping.rows, row), part)

    def scalar(self, access: Access) -> str:
        offset = added(self.of_row(access), indices.looked_up(access, self._signature, self.of_row))
        return _past(self._signature.pointer(access.buffer), self._signature.tiled(access, offset))

    def scalar_load(self, access: Access, function: str) -> str:
        condition = indices.condition(access, self._signature, self.of_row)
        return _masked(condition, f"{function}({self.scalar(access)})", access, "1")

    def scalar_store(self, access: Access, value: str) -> str:
        condition = indices.condition(access, self._signature, self.of_row)
        return indices.guarded(condition, f"store_one({self.scalar(access)}, {value});")

    def _base(self, affine: Affine) -> str:
        """The part of its value that `start` takes in."""
        if self._mapping.vectors_across:
            return self._signature.place(affine, (self._mapping.outer, "outer"))
        return self.of_row(affine)

    def _place(self, step: str = "", at: str = "at") -> indices.Place:
        """Spells a value at the element `step` places into the vector."""
        return lambda affine: added(self._base(affine), self._stepped(affine, step, at))

    def _looks_up_once(self, access: Access) -> bool:
        """Whether `start` can take in its looked-up index."""
        moving = (*self._mapping.along, *self._mapping.vector)
        lookup = None if access.tiling else access.lookup
        return lookup is not None and lookup.index.axes.isdisjoint(moving)

    def index(self, term: Term, edge: bool = False) -> str:
        """A "position" or an "inside" term, for element j or for a row's odd element."""
        if edge or term.attr in self._kernel.vectors.uniform:
            return indices.value(term, self._signature, self._place(at="edge" if edge else "at"))
        return indices.value(term, self._signature, self._place(" + j"))

    def first_position(self, term: Term) -> str:
        return self._place()(term.attr)

    def start(self, access: Access) -> str:
        """A pointer to the row; where a vector spans rows, to the first of them all."""
        if access not in self._starts:
            signature = self._signature
            name = signature.pointer(access.buffer)
            offset = "0" if access.tiling else self._base(access)
            if self._looks_up_once(access):
                offset = added(offset, indices.looked_up(access, signature, self._base))
            own = name if offset == "0" else signature.names.new(f"{name}_start")
            line = f"{signature.pointer_type(access.buffer)} {own} = {_past(name, offset)};"
            self._starts[access] = own, line if own != name else ""
        return self._starts[access][0]

    def starts(self, accesses: Iterable[Access]) -> list[str]:
        """The statements that define these accesses' `start`."""
        return [
            line for a in dict.fromkeys(accesses) if self.start(a) and (line := self._starts[a][1])
        ]

    def _offset(self, access: Access, step: str = "", at: str = "at") -> str:
        """From `start` to the element `step` places into the vector."""
        if self._looks_up_once(access):
            return self._stepped(access, step, at)
        row = indices.looked_up(access, self._signature, self._place(step, at))
        if access.tiling:
            return self._signature.tiled(access, added(self._place(step, at)(access), row))
        return added(self._stepped(access, step, at), row)

    def _stepped(self, access: Affine, step: str, at: str) -> str:
        offset, along, rows = self._signature.offset, self._mapping.along, self._mapping.rows
        if self._mapping.vectors_across:
            return added(offset(access, along, at), offset(access, rows, f"channel{step}"))
        return offset(access, along, at + step)

    def _offsets(self, access: Access, step: str = " + j") -> str:
        """What `gather` and `scatter` take: each element's offset, and perhaps its condition."""
        texts = self._offset(access, step), self._condition(access, step)
        return ", ".join(f"[&](int j) {{ return {text}; }}" for text in texts if text)

    def _condition(self, access: Access, step: str = "", at: str = "at") -> str:
        return indices.condition(access, self._signature, self._place(step, at))

    def _shuffled(self, access: Access, function: str) -> str:
        elements, back, runs = self._kernel.vectors.shuffles[access]
        source = added(self._signature.stepped(runs, "j"), str(back))
        loaded = f"{function}<{elements}>({added(self.address(access), str(-back))})"
        return f"shuffle<VECTOR>({loaded}, [](int j) {{ return {source}; }})"

    def address(self, access: Access, step: str = "", at: str = "at") -> str:
        return _past(self.start(access), self._offset(access, step, at))

    def operand(self, term: Term) -> Operand:
        access, vectors, names = term.attr, self._kernel.vectors, self._signature.names
        kind, name = self._kinds[access], self._signature.pointer(access.buffer)
        full = term in vectors.full
        preloaded = self._kernel.geometry.preloads and term in vectors.weights
        function = "load_now" if self._guarded and (full or preloaded) else "load"
        if kind == "strided":
            load = f"gather<VECTOR>({self.start(access)}, {self._offsets(access)})"
        elif kind == "shuffled":
            load = self._shuffled(access, function)
        elif kind == "transposed":
            load = f"{function}<VECTOR>({self.address(access, ' + i', 'start')})"
        else:
            calls = {"aligned": f"{function}<VECTOR>", "shifted": "load_shifted<VECTOR>"}
            load = f"{calls.get(kind, function)}({self.address(access)})"
        width = "VECTOR" if vectors.loaded(term) == vectors.width else "1"
        condition = "" if kind == "strided" else self._condition(access)
        edge = f"{function}({self.address(access, at='edge')})"
        data = names.new(f"{name}_data")
        index = {"broadcast": "[0]", "transposed": "[j][i]"}.get(kind, "[j]")
        return Operand(
            name=name,
            type=stored_type(access.buffer.dtype),
            width=width,
            data=data,
            load=_masked(condition, load, access, width),
            element=data + "[i]" * ((full or preloaded) and kind != "transposed") + index,
            full=full,
            place=self._kernel.places.get(term, ""),
            preloaded=preloaded,
            edge=names.new(f"{name}_edge"),
            load_edge=_masked(self._condition(access, at="edge"), edge, access, "1"),
            address=self.address(access) if kind in ("aligned", "shifted") else "",
            aligned=kind == "aligned",
            condition=condition,
        )

    def store(self, access: Access, values: str) -> str:
        """Writes the vector at `at`. Transposed, it writes channel `j`'s run from `start`."""
        kind, run = self._kinds[access], self._mapping.run_of(access) or 1
        if run > 1 and run >= (width := self._kernel.vectors.width):
            tests = [f"at % {run} == 0" * (run > width), self._condition(access)]
            store = f"store({self.address(access)}, {values});"
            return indices.guarded(" && ".join(filter(None, tests)), store)
        if kind == "aligned":
            store = f"store({self.address(access)}, {values});"
            return indices.guarded(self._condition(access), store)
        if kind == "transposed":
            return f"store({self.address(access, ' + j', 'start')}, {values}[j]);"
        offsets = self._offsets(access, f" + j * {run}" if run > 1 else " + j")
        return f"scatter({self.start(access)}, {values}, {offsets});"

    def edge_store(self, access: Access) -> str:
        """A format string that stores a ragged row's odd element."""
        store = f"store_one({self.address(access, at='edge')}, {{}});"
        return indices.guarded(self._condition(access, at="edge"), store)
