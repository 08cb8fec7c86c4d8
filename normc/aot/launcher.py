"""The C header and launcher of a bundle. Of the user's text, only identifiers get into them."""

from __future__ import annotations

import math
import re
import struct
import textwrap
from collections.abc import Iterable

import jinja2

from normc.aot.bundle import Bundle, row_stride
from normc.compiler.variant import Address
from normc.ir import sizes
from normc.ir.program import Node, Output
from normc.ir.sizes import Apply, Expr, Size, add
from normc.runtime.launch import Scalar
from normc.schedules.device import capability
from normc.schedules.shape_env import Guard

_ENDINGS = (".h", ".c", ".cubins")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("normc.aot"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def identifier(prefix: str, text: str) -> str:
    """The prefix keeps it clear of C's keywords, macros and headers."""
    return "_".join([prefix, *re.findall("[A-Za-z0-9]+", text[:64])])


def _distinct(prefix: str, texts: Iterable[str]) -> list[str]:
    names: list[str] = []
    for text in texts:
        name = identifier(prefix, text)
        while name in names:
            name += f"_{len(names)}"
        names.append(name)
    return names


def _output_name(output: Output, place: int) -> str:
    """A name that leaves no letter in C could pass for another output's place."""
    return output.name if re.search("[A-Za-z]", identifier("", output.name)) else str(place)


def _double(value: float) -> str:
    if math.isfinite(value):
        return repr(value)
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def _words(image: bytes) -> str:
    """A cubin as 64-bit words, which gives it the alignment that the driver wants."""
    words = struct.iter_unpack("<Q", image + bytes(-len(image) % 8))
    return textwrap.fill(" ".join(f"{word:#x}," if word else "0," for (word,) in words), 100)


def render(bundle: Bundle) -> dict[str, bytes]:
    program = bundle.signature
    symbols = dict(zip(program.symbols, _distinct("n", program.symbols), strict=True))
    inputs = _distinct("in", (node.name for node in program.inputs))
    outputs = _distinct("out", (_output_name(out, i) for i, out in enumerate(program.outputs)))
    nodes = (*program.inputs, *(output.node for output in program.outputs))
    fields = dict(zip(nodes, (*inputs, *outputs), strict=True))

    strides = {
        program.arrays[slot]: row_stride(slot, program.arrays[slot]) for slot in bundle.strided
    }
    spelled = {
        size.symbols[0]: f"(args->stride_{fields[node]} / {size.factor})"
        for node, size in strides.items()
    }

    def part(s: sizes.Part) -> str:
        if isinstance(s, sizes.Ceiling):  # in plain C, since the header shows it
            return f"(({expr(s.top)} + {s.bottom - 1}) / {s.bottom})"
        return (spelled.get(s) or symbols[s]) if isinstance(s, str) else expr(add(*s.terms))

    def numerator(size: Size) -> list[str]:
        top = size.factor.numerator
        return [*map(part, size.symbols)] + [str(top)] * (top != 1)

    def expr(value: Expr) -> str:
        if isinstance(value, Apply):
            left, right = expr(value.left), expr(value.right)
            sign = {"add": "+", "mul": "*"}.get(value.op)
            return f"({left} {sign} {right})" if sign else f"{value.op}_of({left}, {right})"
        if isinstance(value, int):
            return str(value)
        over = value.factor.denominator
        text = " * ".join(numerator(value)) + (f" / {over}" if over != 1 else "")
        return f"({text})" if " " in text else text

    def test(guard: Guard) -> str:
        if guard.test == "at_most":
            return f"{expr(guard.expr)} {'<=' if guard.holds else '>'} {guard.number}"
        return f"{expr(guard.expr)} % {guard.number} {'==' if guard.holds else '!='} 0"

    def address(place: Address) -> str:
        pointers = [*(f"args->{fields[node]}" for node in program.buffers), "args->scratch"]
        return pointers[place.slot] + (f" + {expr(place.offset)}" if place.offset != 0 else "")

    def argument(arg: Address | Scalar | Expr, kind: str) -> str:
        if isinstance(arg, Address):
            return f"{{.pointer = {address(arg)}}}"
        if isinstance(arg, Scalar):
            node = program.floats[arg.slot]
            value = f"args->{fields[node]}" if node in fields else _double(node.attr)
            return f"{{.real = {value}}}"
        return f"{{.{'real' if kind in 'fd' else 'integer'} = {expr(arg)}}}"

    def byte_count(node: Node, first_axis: int = 0) -> str:
        return expr(sizes.product((*node.shape[first_axis:], node.dtype.itemsize)))

    binaries = [(build.chip, b) for build in bundle.builds for b in build.binaries.values()]
    context = {
        "name": bundle.name,
        "NAME": bundle.name.upper(),
        "builds": bundle.builds,
        "newest_first": bundle.newest_first,
        "program": program,
        "symbols": symbols,
        "fields": fields,
        "strided": strides,
        "rows": {out.node: out.rows for out in program.outputs if out.rows is not None},
        "updated": [state for state, _ in program.updates],
        "binaries": binaries,
        "kernel": {(chip, b.code): i for i, (chip, b) in enumerate(binaries)},
        "most_steps": max([1, *(len(v.steps) for b in bundle.builds for v in b.variants)]),
        "most_args": max([1, *(len(b.code.params) for _, b in binaries)]),
    }
    helpers = (numerator, expr, test, address, argument, byte_count, capability)
    context |= {helper.__name__: helper for helper in helpers} | {"words": _words}
    templates = {end: _TEMPLATES.get_template(f"launcher{end}.j2") for end in _ENDINGS}
    return {bundle.name + end: each.render(context).encode() for end, each in templates.items()}
