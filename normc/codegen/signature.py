"""A kernel's parameters, gathered as its source mentions them, and offsets in terms of them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from normc.codegen.names import Names
from normc.ir import sizes
from normc.ir.dtypes import DType
from normc.ir.sizes import Dim, Expr, ceil_div
from normc.passes.access import Access, Affine, Axis, Buffer, Run
from normc.passes.task import Term
from normc.runtime.launch import Scalar

Argument = Buffer | Scalar | Expr

_STORED = {
    "float16": "Half", "bfloat16": "BFloat16", "float32": "float", "float64": "Double",
    "bool": "Bool", "int8": "Int8", "float8_e4m3fn": "Float8E4M3", "float8_e5m2": "Float8E5M2",
    "uint8": "UInt8", "int32": "Int32", "int64": "Int64",
}  # fmt: skip


def stored_type(dtype: DType) -> str:
    return _STORED[dtype.stored.name]


def held_type(dtype: DType) -> str:
    return {"bool": "bool", "float64": "double", "int64": "Int64"}.get(dtype.name, "float")


def added(*terms: str) -> str:
    return " + ".join(term for term in terms if term != "0").replace("+ -", "- ") or "0"


def grouped(text: str) -> str:
    return f"({text})" if " " in text else text


class Signature:
    """`written` are the buffers that this kernel stores to; `unstable` may change under it."""

    def __init__(
        self, names: Names, wide: bool, written: Collection[Buffer], unstable: Collection[Buffer]
    ) -> None:
        self.names, self._written, self._unstable = names, written, unstable
        self.index_type, self._index_code = ("long long", "q") if wide else ("int", "i")
        self.narrow = not wide  # sizes fit 32 bits, for which the GPU has quick ways to divide
        self._known: dict[object, str] = {}
        self.divisors: list[str] = []  # statements for the top of the kernel
        self._divisors: dict[Expr, str] = {}
        self._parameters: list[tuple[str, str, Argument]] = []

    def _add(self, key: object, name: str, type: str, code: str, argument: Argument) -> str:
        if key not in self._known:
            self._known[key] = self.names.new(name)
            self._parameters.append((f"{type} {self._known[key]}", code, argument))
        return self._known[key]

    def parameters(self) -> list[tuple[str, str, Argument]]:
        """Each one's declaration, `Code.params` code and argument."""
        return sorted(self._parameters, key=lambda p: "Pdfiq".index(p[1]))

    def pointer_type(self, buffer: Buffer) -> str:
        return f"{'const ' * (buffer not in self._written)}{stored_type(buffer.dtype)}*"

    def pointer(self, buffer: Buffer) -> str:
        type = self.pointer_type(buffer) + " __restrict__" * (buffer not in self._unstable)
        return self._add(buffer, buffer.name, type, "P", buffer)

    def number(self, term: Term) -> str:
        type = held_type(term.type)
        return self._add(term, term.name, type, type[0], Scalar(term.attr))

    def size(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return str(dim) + "LL" * (abs(dim) >= 2**31)
        factors = [
            self._add(
                name,
                str(name).replace("+", "plus").replace("-", "minus").partition("\0")[0],
                self.index_type,
                self._index_code,
                sizes.symbol(name),
            )
            for name in dim.symbols
        ]
        top, bottom = dim.factor.numerator, dim.factor.denominator
        return " * ".join(factors + [str(top)] * (top != 1)) + f" / {bottom}" * (bottom != 1)

    def divisor(self, value: Expr, text: str) -> str:
        """`text`, which spells `value`, as the right side of a `/` or a `%`."""
        if isinstance(value, int) or not self.narrow:
            return text
        if value not in self._divisors:
            plain = text.strip("()")
            inverse = self._add(
                ("over", value), f"over {plain}", "long long", "q", ceil_div(1 << 62, value)
            )
            name = self._divisors[value] = self.names.new(f"by {plain}")
            self.divisors.append(f"const Divisor {name}({plain}, {inverse});")
        return self._divisors[value]

    def forget_divisors(self) -> None:
        """Each body of a launch declares its own."""
        self.divisors, self._divisors = [], {}

    def offset(self, access: Affine, space: Sequence[Axis], index: str) -> str:
        """The elements from the start of `space` to its element number `index`."""
        return self.stepped(access.runs(space), index)

    def stepped(self, runs: Sequence[Run], index: str) -> str:
        terms = []
        for k, (size, stride) in enumerate(runs):
            inner = sizes.product(count for count, _ in runs[k + 1 :])
            if stride == 0:
                continue
            text = index if len(runs) == 1 == stride else grouped(index)
            if inner != 1:
                text += f" / {self.divisor(inner, grouped(self.size(inner)))}"
            if k > 0:
                text += f" % {self.divisor(size, grouped(self.size(size)))}"
            terms.append(text + f" * {grouped(self.size(stride))}" * (stride != 1))
        return added(*terms)

    def tiled(self, access: Access, number: str) -> str:
        """The offset of the element that has this number."""
        positive = f"unsigned({number})" if self.narrow else number  # which divides faster
        return self.stepped(access.tiling, positive) if access.tiling else number

    def place(self, access: Affine, *spaces: tuple[Sequence[Axis], str]) -> str:
        """The offset of an element, given its number in each space."""
        offsets = [self.offset(access, space, index) for space, index in spaces]
        return added(*map(self.size, access.offset), *offsets)
