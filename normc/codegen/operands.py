"""The CUDA that moves a kernel's operands: each vector's address, load and store."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from normc.codegen.signature import Signature, added, stored_type
from normc.passes.task import Access, Term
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
    preloaded: bool  # it is a weight that is loaded with the data
    edge: str  # the variable of a ragged row's odd element
    load_edge: str
    address: str  # of the vector at `at`, if it is contiguous
    aligned: bool


def _past(pointer: str, offset: str) -> str:
    return added(pointer, f"({offset})" if " + " in offset or " - " in offset else offset)


class Addresses:
    """Spells addresses in terms of the templates' `outer`, `row`, `channel`, `at`, `i` and `j`."""

    def __init__(self, kernel: Kernel, signature: Signature, guarded: bool) -> None:
        self._guarded = guarded  # vectors are used under a condition, into which loads could sink
        self._kernel, self._signature = kernel, signature
        self._mapping, self._kinds = kernel.work.mapping, kernel.vectors.kinds
        self._starts: dict[Access, tuple[str, str]] = {}

    def of_row(self, access: Access, row: str = "row") -> str:
        """The offset of a row's first element, or of a value that is the same along it."""
        mapping = self._mapping
        part = ((self._kernel.work.part,), "worker" if mapping.sums_rows else "part")
        return self._signature.place(access, (mapping.outer, "outer"), (mapping.rows, row), part)

    def scalar(self, access: Access) -> str:
        return _past(self._signature.pointer(access.buffer), self.of_row(access))

    def start(self, access: Access) -> str:
        """A pointer to the row; where a vector spans rows, to the first of them all."""
        if access not in self._starts:
            signature, mapping = self._signature, self._mapping
            name = signature.pointer(access.buffer)
            if mapping.vectors_across:
                offset = signature.place(access, (mapping.outer, "outer"))
            else:
                offset = self.of_row(access)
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
        offset, along, rows = self._signature.offset, self._mapping.along, self._mapping.rows
        if self._mapping.vectors_across:
            return added(offset(access, along, at), offset(access, rows, f"channel{step}"))
        return offset(access, along, at + step)

    def _offsets(self, access: Access) -> str:
        return f"[&](int j) {{ return {self._offset(access, ' + j')}; }}"

    def address(self, access: Access, step: str = "", at: str = "at") -> str:
        return _past(self.start(access), self._offset(access, step, at))

    def operand(self, term: Term) -> Operand:
        access, vectors, names = term.attr, self._kernel.vectors, self._signature.names
        kind, name = self._kinds[access], self._signature.pointer(access.buffer)
        full = term in vectors.full
        preloaded = self._kernel.geometry.preloads and term in vectors.weights
        function = "load_now" if self._guarded and (full or preloaded) else "load"
        offsets = self._offsets(access)
        load = {
            "aligned": f"{function}<VECTOR>({self.address(access)})",
            "shifted": f"load_shifted<VECTOR>({self.address(access)})",
            "broadcast": f"{function}({self.address(access)})",
            "transposed": f"{function}<VECTOR>({self.address(access, ' + i', 'start')})",
            "strided": f"gather<VECTOR>({self.start(access)}, {offsets})",
        }[kind]
        data = names.new(f"{name}_data")
        index = {"broadcast": "[0]", "transposed": "[j][i]"}.get(kind, "[j]")
        return Operand(
            name=name,
            type=stored_type(access.buffer.dtype),
            width="VECTOR" if vectors.loaded(term) == vectors.width else "1",
            data=data,
            load=load,
            element=data + "[i]" * ((full or preloaded) and kind != "transposed") + index,
            full=full,
            preloaded=preloaded,
            edge=names.new(f"{name}_edge"),
            load_edge=f"{function}({self.address(access, at='edge')})",
            address=self.address(access) if kind in ("aligned", "shifted") else "",
            aligned=kind == "aligned",
        )

    def store(self, access: Access, values: str) -> str:
        """Writes the vector at `at`. Transposed, it writes channel `j`'s run from `start`."""
        kind = self._kinds[access]
        if kind == "aligned":
            return f"store({self.address(access)}, {values});"
        if kind == "transposed":
            return f"store({self.address(access, ' + j', 'start')}, {values}[j]);"
        return f"scatter({self.start(access)}, {values}, {self._offsets(access)});"
