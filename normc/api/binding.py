"""Match a call's arguments to a program's inputs, and their shapes to its symbolic sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from normc.api import operands
from normc.errors import BadType, BadValue
from normc.ir import sizes
from normc.ir.program import Node, Program
from normc.ir.sizes import Size, show
from normc.ir.symbolic import as_float, as_int
from normc.runtime.interop import needs_xla

Out = Mapping[int, tuple[str, Any]]  # the name and the array for each slot that `out=` fills

_TYPICAL_SIZE, _MOST_TRIES = 64, 4096


def bind_arguments(
    program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], Any]:
    """The arguments in the order of `program.inputs`, and `out=`.

    Where an input is itself called "out", the keyword means it unless it came by position.
    """
    inputs, named = program.inputs, dict(kwargs)

    def refuse(problem: str) -> BadType:
        return BadType(f"{problem}, expected {len(inputs)}: {', '.join(n.name for n in inputs)}")

    arguments = [*args, *[named.pop(n.name) for n in inputs[len(args) :] if n.name in named]]
    out = named.pop("out", None)
    for name in named:
        twice = any(node.name == name for node in inputs)
        problem = "it by position and by name" if twice else "an unknown argument"
        raise refuse(f"{name}: got {problem}")
    if len(arguments) != len(inputs):
        missing = ", ".join(n.name for n in inputs[len(args) :] if n.name not in kwargs)
        got = f"got {len(arguments)}"
        raise refuse(f"{missing}: missing; {got} arguments" if missing else f"arguments: {got}")
    for i, node in enumerate(inputs):
        if node.op == "scalar" and type(x := arguments[i]) is not float and not needs_xla(x):
            arguments[i] = as_float(x, node.name)
    return arguments, out


def bind_out(program: Program, out: Any) -> Out:
    if out is None:
        return {}
    several = isinstance(out, tuple | list)
    arrays = out if several else [out]
    if len(arrays) != len(program.outputs):
        raise BadValue(
            f"out: got {len(arrays)} arrays, expected {len(program.outputs)}: one for each output"
        )
    torch = operands.tensors
    if torch and torch.is_observed() and torch.TORCH in map(operands.kind_of, arrays):
        raise BadValue(
            "out: got it under a tracer or a mode of torch's, which could not see the write; "
            "leave it out"
        )
    return {
        len(program.arrays) + i: (f"out[{i}]" if several else "out", array)
        for i, array in enumerate(arrays)
        if array is not None
    }


def solvable(program: Program, known: Mapping[str, int]) -> Iterator[tuple[int, int, Size, str]]:
    """Each (slot, axis, size, symbol) where an input's size has one symbol left that is unknown."""
    places = [
        (slot, axis, dim)
        for slot, node in enumerate(program.arrays)
        for axis, dim in enumerate(node.shape)
        if isinstance(dim, Size)
    ]
    places.sort(key=lambda place: (len(place[2].symbols), place[2].factor != 1))
    for _ in program.symbols:  # each round that can learn anything learns a symbol
        for slot, axis, dim in places:
            unknown = {*sizes.names(dim)} - known.keys()
            summed = sizes.names(*(sizes.symbol(s) for s in dim.symbols if s not in unknown))
            if len(unknown) == 1 and unknown.isdisjoint(summed):
                yield slot, axis, dim, unknown.pop()


def check_determined(program: Program) -> None:
    known: dict[str, int] = {}
    for *_, name in solvable(program, known):
        known[name] = 1
    if unknown := [name for name in program.symbols if name not in known]:
        raise BadValue(
            f"graph: no input's shape determines the size {', '.join(unknown)}; expected each "
            "symbol in some input's dimension, alone or times sizes that others determine"
        )


def bind_sizes(program: Program, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """The symbols' values, from the shapes of `program.arrays`, which are checked."""
    values: dict[str, int] = {}
    for node, shape in zip(program.arrays, shapes, strict=True):
        if len(shape) != len(node.shape):
            check_shape(node.name, node, shape, values)
    for slot, axis, dim, name in solvable(program, values):
        if rest := dim.factor * math.prod(
            sizes.value_of(s, values) for s in dim.symbols if s != name
        ):
            power, quotient = dim.symbols.count(name), shapes[slot][axis] // rest
            values[name] = quotient if power == 1 else round(quotient ** (1 / power))
    for node, shape in zip(program.arrays, shapes, strict=True):
        check_shape(node.name, node, shape, values)
    try:
        program.check_sizes(values)
    except BadValue as error:
        named = zip(program.arrays, shapes, strict=True)
        given = ", ".join(f"{n.name} is {show(s)}" for n, s in named if sizes.symbols(*n.shape))
        raise BadValue(f"{error} ({given})") from None
    return values


def check_shape(what: str, node: Node, shape: tuple[int, ...], values: Mapping[str, int]) -> None:
    names = dict.fromkeys(sizes.names(*node.shape))
    known = ", ".join(f"{name} = {values[name]}" for name in names if name in values)
    with suppress(KeyError, BadValue):  # a symbol is not known, or a size is not whole
        if shape == tuple(sizes.evaluate(dim, values) for dim in node.shape):
            return
    expected = show(node.shape) + (f" with {known}" if known else "")
    raise BadValue(f"{what}: got the shape {show(shape)}, expected {expected}")


def example_sizes(program: Program, given: object) -> dict[str, int]:
    """Check `sizes=`, and fill in typical values for the symbols that it leaves out."""
    if not isinstance(given, Mapping):
        raise BadType(f"sizes: got {type(given).__name__}, expected a dict of symbols to ints")
    multiple = math.lcm(_TYPICAL_SIZE, *(size.factor.denominator for size in program.symbolic))
    least = max((check.refused.stop for check in program.checks), default=1)
    values = dict.fromkeys(program.symbols, math.ceil(least / multiple) * multiple)
    for name, value in given.items():
        if name not in values:
            symbols = ", ".join(program.symbols) or "it has none"
            raise BadValue(f"sizes: got {name!r}, expected one of the graph's symbols: {symbols}")
        values[name] = as_int(value, f"sizes[{name!r}]")
        if not 0 <= values[name] <= sizes.MAX_ELEMENTS:
            raise BadValue(f"sizes[{name!r}]: got {value}, expected 0 or more, and at most 2**56")
    # A sum, such as (n + 8)/24, may be whole only for other values.
    free = [name for name in values if name not in given]
    for name, more in itertools.product(free, range(min(multiple, _MOST_TRIES))):
        with suppress(BadValue):
            program.check_sizes(tried := {**values, name: values[name] + more})
            return tried
    try:
        program.check_sizes(values)
    except BadValue as error:
        raise BadValue(f"sizes: {error}") from None
    return values
