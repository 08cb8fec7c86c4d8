"""A call that is worked out for one signature of its arrays, and how it is run.

A call on arrays of any library reads each as an `Operand`, finds or `prepare`s the `Call` for
their layouts, and `execute`s it. With torch tensors the signature also gets a `Warm`, so that the
next such call is only a `Scanner.scan`, a lookup and a launch.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from normc.api import binding, operands
from normc.api.operands import Operand, read
from normc.compiler.problem import Problem, from_strides, shape_of
from normc.compiler.variant import WORKSPACE_ALIGNMENT
from normc.errors import BadValue
from normc.ir.norms import MAX_EPS
from normc.ir.program import Program
from normc.ir.sizes import evaluate
from normc.runtime import interop
from normc.runtime.arrays import HOST, LEGACY_STREAM, Blueprint, View, as_numpy, row_major
from normc.runtime.launch import Picker, Runner, picker
from normc.schedules.layouts import VECTOR_BYTES

MAX_SIGNATURES = 4096
MISSES_PER_GUARD = 16  # building a guard costs a few scans, and this spreads that thin

Scan = tuple[object, list[int], bool]
"""The key of a call's signature, its pointers, and whether autograd must see it."""

Guard = Callable[[Sequence[Any]], "Scan | None"]
"""Scans the values of one signature quickly. Returns None for any others."""

Warm = Callable[[Sequence[Any], list[int]], "tuple[Any, ...] | None"]
"""Takes scanned values and their pointers. Returns None if arrays may overlap."""

Limits = Mapping[str, tuple[float, str]]
"""For scalar inputs that must not be negative: the largest value, and the error's words."""

_EPS = (MAX_EPS, f"an eps that is 0 or more, up to {MAX_EPS}")
_PROBABILITY = (1.0, "a probability from 0 to 1")
_Value = TypeVar("_Value")
_keys = itertools.count(1)


@dataclass(frozen=True)
class Call:
    run: Runner
    outputs: tuple[Blueprint, ...]
    workspace: int  # bytes
    floats_of: Picker  # takes the arguments, and gives the value of each of `Program.floats`
    rows: Mapping[int, int]  # by slot, of the outputs that have padding after them


def keep(table: dict[Any, _Value], key: object, value: _Value) -> _Value:
    """Store into a bounded table. It starts afresh when full, which needs no lock."""
    if len(table) >= MAX_SIGNATURES:
        table.clear()
    table[key] = value
    return value


class Scanner:
    """Reads the signatures of one function's calls, by the guards of two recent ones if it can.

    A key is a number, which is quick to look up. No two scanners give out the same one, so a
    `Function` can take the keys of another's, and threads need no lock.
    """

    def __init__(self, static: Container[type] = ()) -> None:
        self._static = static
        self._guards: tuple[Guard, ...] = ()
        self._keys: dict[object, int] = {}
        self._misses = itertools.count(1)

    def scan(self, values: Sequence[Any]) -> Scan | None:
        """None unless each value is a plain torch tensor, a float or of a static type."""
        for guard in self._guards:
            if scan := guard(values):
                return scan
        if not (scan := operands.tensors and operands.tensors.scan(values, self._static)):
            return None
        signature, pointers, recorded = scan
        key = self._keys.get(signature) or keep(self._keys, signature, next(_keys))
        if next(self._misses) % MISSES_PER_GUARD == 1 and _can_guard(pointers):
            self._guards = (operands.tensors.guard(values, key), *self._guards[:1])
        return key, pointers, recorded


def _can_guard(pointers: Sequence[int]) -> bool:
    """No guard passes a tensor that is empty, unaligned or given twice."""
    return all(p and not p & 15 for p in pointers) and len({*pointers}) == len(pointers)


def from_operands(
    program: Program,
    given: Mapping[int, Operand],
    aliases: Mapping[int, int],
    lead: Operand | None,
    ordinal: int | None,
) -> Problem:
    """Check the shapes of the operands, which are by pointer slot and plain."""
    values = binding.bind_sizes(program, [given[i].view.shape for i in range(len(program.arrays))])
    strides = {}
    for slot, (what, _, _, view) in given.items():
        binding.check_shape(what, program.buffers[slot], view.shape, values)
        strides[slot] = tuple(abs(step) // view.itemsize for step in view.strides)
    if lead and lead.kind.row_major:
        for slot, node in enumerate(program.buffers):
            strides.setdefault(slot, row_major(shape_of(node, values)))
    unaligned = {slot for slot, operand in given.items() if operand.view.pointer % VECTOR_BYTES}
    return from_strides(program, values, strides, unaligned, aliases, ordinal)


def prepare(
    program: Program, problem: Problem, limits: Limits, run: Runner | None, workspace: int
) -> Call:
    """The call that gives `problem` to `run`, or else to the interpreter."""
    blueprints = [
        Blueprint(shape_of(node, problem.values), strides, node.dtype.name, node.dtype.itemsize)
        for node, strides in zip(program.buffers, problem.strides, strict=True)
    ]
    stored = (node.dtype.stored.name for node in program.buffers)
    views = [b._replace(dtype=name).at(HOST, 0) for b, name in zip(blueprints, stored, strict=True)]
    return Call(
        run or _interpreter(program, views, problem.values),
        tuple(blueprints[len(program.arrays) :]),
        workspace,
        _floats_of(program, limits),
        {
            slot: rows
            for slot, output in enumerate(program.outputs, len(program.arrays))
            if output.rows is not None
            and (rows := evaluate(output.rows, problem.values)) != blueprints[slot].shape[0]
        },
    )


def limited_inputs(program: Program) -> Limits:
    """The scalar inputs that a norm adds to its variance, or that are a dropout's probability."""
    roots = (n for n in program.nodes if n.builtin and n.op in ("inverse_std", "rsqrt"))
    found = {root.args[0].args[1]: _EPS for root in roots if root.args[0].op == "add"}
    for node in program.nodes:
        if node.op == "ge" and node.args[0].op == "random":
            found[node.args[1]] = _PROBABILITY
    return {node.name: limit for node, limit in found.items() if node.op == "scalar"}


def _floats_of(program: Program, limits: Limits) -> Picker:
    scalars = {i: node.name for i, node in enumerate(program.inputs) if node.op == "scalar"}
    checked = [(i, name, *limits[name]) for i, name in scalars.items() if name in limits]
    scalars_of, constants = picker([*scalars]), own_floats(program)

    def floats_of(arguments: Sequence[Any]) -> Sequence[float]:
        for i, name, most, expected in checked:
            if not 0 <= arguments[i] <= most:
                raise BadValue(f"{name}: got {arguments[i]}, expected {expected}")
        return [*scalars_of(arguments), *constants]

    if not scalars:
        return lambda arguments: constants
    return floats_of if checked or constants else scalars_of


def own_floats(program: Program) -> tuple[float, ...]:
    """The floats that are fixed in the graph. Their slots follow those of the scalar inputs."""
    return tuple(node.attr for node in program.floats if node.op == "float")


def _interpreter(program: Program, views: Sequence[View], values: Mapping[str, int]) -> Runner:
    from normc.ir.interpreter import interpret

    def run(pointers: Sequence[int], floats: Sequence[float], stream: int) -> None:
        arrays = [as_numpy(v._replace(pointer=p)) for v, p in zip(views, pointers, strict=True)]
        known = dict(zip(program.arrays, arrays, strict=False))
        known.update(zip(program.floats, floats, strict=True))
        outputs, updates = interpret(program, [known[node] for node in program.inputs], values)
        written = arrays[len(program.arrays) :] + [known[state] for state, _ in program.updates]
        for array, result in zip(written, outputs + updates, strict=True):
            array[...] = result

    return run


def execute(
    call: Call,
    given: Mapping[int, Operand],
    first_output: int,
    floats: Sequence[float],
    lead: Operand | None,
    device: int,
) -> list[Any]:
    """Launch on the stream of `lead`, whose library also allocates what `given` lacks."""
    kind, like = (lead.kind, lead.array) if lead else (interop.DEVICE, None)
    stream = lead.view.stream if lead else LEGACY_STREAM

    def allocate(blueprint: Blueprint) -> Operand:
        return read(kind.empty(blueprint, like, device), "a result")

    buffers = [given[slot] for slot in range(first_output)]
    for slot, blueprint in enumerate(call.outputs, first_output):
        buffers.append(given.get(slot) or allocate(blueprint))
    pointers = [buffer.view.pointer for buffer in buffers]
    results = buffers[first_output:]
    if call.workspace:
        buffers.append(
            allocate(Blueprint((call.workspace + WORKSPACE_ALIGNMENT,), (1,), "int8", 1))
        )
        pointers.append((buffers[-1].view.pointer + WORKSPACE_ALIGNMENT - 1) & -WORKSPACE_ALIGNMENT)
    if device == HOST:
        call.run(pointers, floats, 0)
    else:
        with interop.ordered([buffer.view for buffer in buffers], device, stream):
            call.run(pointers, floats, stream)
    return [
        result.array if slot in given else kind.result(result.array, like)
        for slot, result in enumerate(results, first_output)
    ]
