"""A variant put into words, or drawn: what fused, what did not, and what each kernel costs."""

from __future__ import annotations

import math
import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from normc.api import hooks
from normc.compiler.builder import Builder, Built
from normc.compiler.pinning import pinned
from normc.compiler.problem import Problem, shape_of
from normc.compiler.variant import Nest, Step
from normc.ir.program import LEAVES, Node, Program, printed
from normc.ir.sizes import evaluate, show
from normc.ir.structural import STRUCTURAL
from normc.runtime.launch import Binary
from normc.schedules.layouts import gaps
from normc.schedules.schedule import for_backward, with_backward
from normc.schedules.text import laid_out

Values = Mapping[str, int]
_LABEL = re.compile(r"""%(\w+|'[^']*'|"[^"]*")(\.\d+)?""")  # as in `Program.labels`
_UNLISTED = (*LEAVES, "retype", *(name for name, op in STRUCTURAL.items() if op.is_view))


class Described(NamedTuple):
    program: Program
    builder: Builder
    problem: Problem
    built: Built
    plain: tuple[Builder, Problem] | None = None  # as for `pinned`


def explain(passes: Sequence[Described], measure: bool) -> str:
    """Of a call, or of autograd's forward and backward. Each ends with its totals."""
    titles = ["Forward: ", "Backward: "] if passes[1:] else [""]
    schedule, sections = _schedule(passes), []
    for title, each in zip(titles, passes, strict=True):
        summary, *rest = _sections(each)
        sections += [title + summary, *rest]
        if schedule and not passes[1:]:
            sections.append(schedule)
        sections.append(_totals(each) + (f"\n{_measured(each)}" if measure else ""))
    return "\n\n".join(sections + [schedule] * bool(schedule and passes[1:]))


def _sections(described: Described) -> Iterator[str]:
    program, _, problem, (variant, binaries, *_), _ = described
    steps, values = variant.steps, problem.values
    numbers = {each.region for step in steps for each in step.nests} or {
        step.region for step in steps
    }
    arrays = zip(program.arrays, problem.layouts, problem.strides, strict=False)
    known = ", ".join(
        [f"{name} = {values[name]}" for name in program.symbols]
        + [
            f"{x.name} with strides {show(own)}"
            for x, layout, own in arrays
            if gaps(layout.strides)
        ]
    )
    counts = f"{_many(len(steps), 'kernel')} in {_many(len(numbers), 'fused region')}"
    yield counts + (f", for {known}" if known else "")
    for step, binary in zip(steps, binaries, strict=True):
        lines = [f"{step.code.name}: {step.role} kernel of region {step.region}"]
        for title, text in _details(program, step, binary, values):
            lines.append(f"  {title:<10}" + text.replace("\n", "\n" + " " * 12))
        yield "\n".join(lines)
    if variant.notes:
        notes = dict.fromkeys(_located(note, program) for note in variant.notes)
        yield "\n  ".join(["Not fused further:", *notes])


def _details(program: Program, step: Step, binary: Binary, values: Values) -> list[tuple[str, str]]:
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
    details = [
        ("fuses", _listed(op if count == 1 else f"{op} x{count}" for op, count in ops.items())),
        ("computes", _listed(printed(node.given_name) for node in nodes if node.given_name)),
        ("schedule", "" if step.nests else repr(step.schedule)),
        *(detail for nest in step.nests for detail in _nest(nest, values)),
        ("launch", ", ".join(launch)),
        ("uses", f"{binary.registers} registers, {binary.spills} bytes of spills" * counted),
        ("moves", _bytes(evaluate(step.bytes_moved, values))),
    ]
    return [(title, text) for title, text in details if text]


def _listed(words: Iterable[str]) -> str:
    return textwrap.fill(", ".join(words), 188)


def _nest(nest: Nest, values: Values) -> list[tuple[str, str]]:
    """Loops of one iteration are left out."""
    axes = (
        f"{name} = {' x '.join(str(evaluate(size, values)) for size in sizes)}"
        for name, sizes in nest.axes
    )
    loops = [loop for loop in nest.loops if evaluate(loop.extent, values) != 1]
    heads = [
        f"{' ' * depth}for {loop.axis} in {evaluate(loop.extent, values)}:"
        for depth, loop in enumerate(loops)
    ]
    width = max(map(len, heads), default=0)
    lines = (f"{head:<{width}}  {loop.runs_on}" for head, loop in zip(heads, loops, strict=True))
    schedule = ("schedule", repr(nest.schedule))
    return [schedule, ("axes", ", ".join(axes)), ("loops", "\n".join(lines))]


def _located(note: str, program: Program) -> str:
    """A note has the labels of the printed graph, since plans are cached apart from any source."""
    nodes = {label: node for node, label in program.labels.items() if node.args}

    def located(match: re.Match[str]) -> str:
        if not (node := nodes.get(match[0])):
            return match[0]
        name = printed(node.given_name) if node.given_name else f"the {_op_name(node)}"
        if not node.line:
            return name if node.given_name else f"{name} ({node.type})"
        file, number = node.line
        return f"{name} at {file.removeprefix(os.getcwd() + os.sep)}:{number}"

    return _LABEL.sub(located, note)


def _op_name(node: Node) -> str:
    while node.op == "retype" and node.args[0].args:
        node = node.args[0]
    return node.op


def _schedule(passes: Sequence[Described]) -> str:
    """The section to paste back, or nothing for kernels that no schedule shapes."""
    forward, *backward = (
        pinned(each.builder, each.problem, each.built, each.plain)
        if any(step.nests for step in each.built.variant.steps)
        else None
        for each in passes
    )
    if forward is None:
        return ""
    later = next(filter(None, backward), for_backward(passes[0].built.schedule))
    text = textwrap.indent(laid_out(with_backward(forward, later)), "  ")
    return f"The schedule that gives these kernels:\n{text}"


def _totals(described: Described) -> str:
    moved, whole = _traffic(described)
    workspace = evaluate(described.built.variant.workspace, described.problem.values)
    total = f"Moves {_bytes(moved)}; inputs and outputs are {_bytes(whole)}"
    return total + (f"; {_bytes(workspace)} of workspace." if workspace else ".")


def _measured(described: Described) -> str:
    """The time of a call on the GPU, beside that of a plain copy of as many bytes."""
    program, _, problem, built, _ = described
    if not built.variant.launches(built.binaries, problem.values):
        return "Nothing is launched at these sizes."
    size = min(_traffic(described))  # a gather or a scatter touches only a part of its array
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


def _traffic(described: Described) -> tuple[int, int]:
    """The bytes that the kernels move, and those of one pass over each input and output."""
    program, values = described.program, described.problem.values
    moved = sum(evaluate(step.bytes_moved, values) for step in described.built.variant.steps)
    read = set(program.nodes).intersection(program.arrays)
    arrays = [*read, *(o.node for o in program.outputs), *(state for state, _ in program.updates)]
    return moved, sum(math.prod(shape_of(node, values)) * node.dtype.itemsize for node in arrays)


def _many(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _bytes(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return _many(count, "byte")
