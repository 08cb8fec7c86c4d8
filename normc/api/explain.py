"""A variant put into words, or drawn: what fused, what did not, and what each kernel costs."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from normc.api import hooks
from normc.compiler.builder import Built
from normc.compiler.problem import Problem, shape_of
from normc.compiler.variant import Step, Variant
from normc.ir.program import LEAVES, Node, Program, printed
from normc.ir.sizes import evaluate
from normc.ir.structural import STRUCTURAL
from normc.runtime.launch import Binary

Values = Mapping[str, int]
_UNLISTED = (*LEAVES, "retype", *(name for name, op in STRUCTURAL.items() if op.is_view))


def explain(program: Program, variant: Variant, binaries: Sequence[Binary], values: Values) -> str:
    steps = variant.steps
    regions = _many(len({step.region for step in steps}), "fused region")
    known = ", ".join(f"{name} = {value}" for name, value in values.items())
    lines = [f"{_many(len(steps), 'kernel')} in {regions}" + (f", for {known}" if known else "")]
    for step, binary in zip(steps, binaries, strict=True):
        lines += ["", f"{step.code.name}: {step.role} kernel of region {step.region}"]
        for title, text in _details(program, step, binary, values).items():
            lines += textwrap.wrap(f"  {title:<10}{text}", 200, subsequent_indent=" " * 12)
    if variant.notes:
        lines += ["", "Not fused further:", *(f"  {note}" for note in variant.notes)]
    moved = sum(evaluate(step.bytes_moved, values) for step in steps)
    total = f"Moves {_bytes(moved)}; inputs and outputs are {_bytes(_least(program, values))}"
    workspace = evaluate(variant.workspace, values)
    return "\n".join(
        [*lines, "", total + (f"; {_bytes(workspace)} of workspace." if workspace else ".")]
    )


def _details(program: Program, step: Step, binary: Binary, values: Values) -> dict[str, str]:
    nodes = [program.nodes[i] for i in step.covers]
    ops = Counter(node.op for node in nodes if node.op not in _UNLISTED)
    launch = [f"{_many(evaluate(step.blocks, values), 'block')} of {_many(step.threads, 'thread')}"]
    if (cluster := evaluate(step.cluster, values)) > 1:
        launch.append(f"clusters of {cluster}")
    if (gang := evaluate(step.gang, values)) > 1:
        launch.append(f"gangs of {gang}")
    if shared := evaluate(step.shared, values):
        launch.append(f"{_bytes(shared)} of shared memory")
    counted = binary.registers is not None
    details = {
        "fuses": ", ".join(op if count == 1 else f"{op} x{count}" for op, count in ops.items()),
        "computes": ", ".join(printed(node.given_name) for node in nodes if node.given_name),
        "schedule": repr(step.schedule),
        "launch": ", ".join(launch),
        "uses": f"{binary.registers} registers, {binary.spills} bytes of spills" if counted else "",
        "moves": _bytes(evaluate(step.bytes_moved, values)),
    }
    return {title: text for title, text in details.items() if text}


def measured(program: Program, built: Built, problem: Problem) -> str:
    """The time of a call on the GPU, beside that of a plain copy of as many bytes."""
    if not built.variant.launches(built.binaries, problem.values):
        return "Nothing is launched at these sizes."
    size = _least(program, problem.values)
    call, copy = hooks.timer()(program, built, problem, size)
    return (
        f"Takes {call:.1f} us with a cold L2 ({size / call / 1000:.0f} GB/s): "
        f"{copy / call:.0%} of the speed of a copy, which takes {copy:.1f} us."
    )


def dot(program: Program, steps: Sequence[Step]) -> str:
    """Graphviz source. A node that several regions recompute is drawn in the first."""
    nodes = [n for n in (*program.inputs, *program.nodes) if n.op not in ("float", "constant")]
    names = {node: f"n{i}" for i, node in enumerate(dict.fromkeys(nodes))}
    homes = {program.nodes[i]: step.region for step in reversed(steps) for i in step.covers}

    def drawn(region: int | None) -> list[str]:
        members = (n for n in names if (homes.get(n) if n.args else None) == region)
        return [f"{names[node]} [label={_label(program, node)}];" for node in members]

    lines = ["node [shape=box, style=rounded];", *drawn(None)]
    for region in dict.fromkeys(step.region for step in steps):
        kernels = (step.code.name for step in steps if step.region == region)
        lines += [
            f"subgraph cluster_{region} {{",
            f"  label={_quoted(f'region {region}', *kernels)};",
        ]
        lines += [*(f"  {line}" for line in drawn(region)), "}"]
    lines += [f"{names[a]} -> {names[node]};" for node in names for a in node.args if a in names]
    for i, output in enumerate(program.outputs):
        lines += [f'out{i} [label="output {i}", shape=plain];', f"{names[output.node]} -> out{i};"]
    lines += [f"{names[new]} -> {names[state]} [style=dashed];" for state, new in program.updates]
    return "\n  ".join([f"digraph {_quoted(program.name)} {{", *lines]) + "\n}\n"


def _label(program: Program, node: Node) -> str:
    numbers = (program.labels[arg] for arg in node.args if arg.op in ("float", "constant"))
    return _quoted(" ".join([node.op, *numbers]) if node.args else program.labels[node], node.type)


def _quoted(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    printable = (line if line.isprintable() else repr(line) for line in lines)
    return '"' + "\\n".join(line.translate(escapes) for line in printable) + '"'


def _least(program: Program, values: Values) -> int:
    """The bytes that no plan can avoid moving."""
    read = set(program.nodes).intersection(program.arrays)
    arrays = [*read, *(o.node for o in program.outputs), *(state for state, _ in program.updates)]
    return sum(math.prod(shape_of(node, values)) * node.dtype.itemsize for node in arrays)


def _many(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _bytes(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return _many(count, "byte")
