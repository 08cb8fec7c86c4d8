"""Cuts a program where values cross ranks, into stages that kernels can run.

All that is ready to cross at one time goes in one message. A later stage is handed the outputs and
reductions of earlier ones, and works out anything else again, as the map of a split plan does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from normc.ir import pieces, sizes
from normc.ir.dtypes import FLOAT32, FLOAT64
from normc.ir.graph import Graph, Value, reopen
from normc.ir.indexing import concatenate
from normc.ir.program import CUSTOM_GRADIENT, Node, Output, Program, live, rewritten
from normc.ir.ranks import ALL_TO_ALL, Ranks
from normc.ir.sizes import Dim, Shape
from normc.ir.structural import REDUCTIONS
from normc.ir.verify import verify
from normc.passes.autodiff import unused_name


class Stage(NamedTuple):
    """`program` takes the whole program's inputs, and then the earlier stages' outputs at `reads`.

    If there are `ranks`, its last output is a message for them, in whose place later stages see
    a row from each. A message has a row for each rank, or is the one row for them all.
    """

    program: Program
    reads: tuple[int, ...]
    ranks: Ranks | None


class Stages(NamedTuple):
    stages: list[Stage]
    outputs: tuple[int, ...]  # where the program's own are among those of all the stages


def staged(program: Program) -> Stages:
    """No gradient is taken of a stage, so users' rules are left out."""
    plain = rewritten(program, lambda node: node.args[0] if node.op == CUSTOM_GRADIENT else node)
    return _Stager(plain).run()


class _Stager:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.rounds, self.ready = _rounds(program)
        self.arrays: list[Node] = []  # each output so far, as a later stage would declare it
        # The array that holds a node's value, and where in a row of it if that is a message.
        self.held: dict[Node, tuple[int, Dim | None]] = {}
        self.places: dict[int, int] = {}  # the array of each of the program's outputs

    def run(self) -> Stages:
        stages = [self.stage(number) for number in range(len(self.rounds) + 1)]
        return Stages(stages, tuple(self.places[i] for i in range(len(self.places))))

    def sent(self, number: int) -> list[Node]:
        return [node.args[0] for crossing in self.rounds[number : number + 1] for node in crossing]

    def roots(self, number: int) -> list[Node]:
        """What a stage works out. Only the last writes to inputs, which each of them may read."""
        program = self.program
        written = [new for _, new in program.updates if number == len(self.rounds)]
        outputs = [out.node for out in program.outputs if self.ready[out.node] == number]
        return [*outputs, *self.sent(number), *written]

    def stage(self, number: int) -> Stage:
        program, is_last = self.program, number == len(self.rounds)
        graph = reopen(replace(program, nodes=()), program.name)
        new, reads = self.copied(graph, live(program.nodes, self.roots(number), self.held))
        outputs: list[Output] = []

        def add(output: Output, shape: Shape, name: str) -> int:
            outputs.append(output)
            self.arrays.append(Node("input", (), shape, output.node.dtype, name=name or "kept"))
            return len(self.arrays) - 1

        for i, output in enumerate(program.outputs):
            if self.ready[node := output.node] == number:
                self.places[i] = add(replace(output, node=new[node]), node.shape, output.name)
                if node.args and output.rows is None:
                    self.held[node] = self.places[i], None
        ranks = None
        if not is_last:
            crossing = self.rounds[number]
            reductions = {node for node in new if node.op in REDUCTIONS} - {*self.held}
            later = [node for k in range(number, len(self.rounds)) for node in self.roots(k + 1)]
            for node in live(program.nodes, later, {*self.held, *reductions, *crossing}):
                if node in reductions:
                    unrounded = Value(graph, new[node])._retype(node.dtype.held)._node
                    self.held[node] = add(Output(unrounded), node.shape, node.name), None
            ranks = Ranks(*crossing[0].attr, crossing[0].shape[-1])  # type: ignore[call-arg]
            message, starts = _packed(graph, [new[node] for node in self.sent(number)], ranks)
            dense = Output(message, tuple(range(len(message.shape))), "message")
            place = add(dense, (ranks.size, message.shape[-1]), "gathered")
            self.held |= {node: (place, at) for node, at in zip(crossing, starts, strict=True)}

        updates = tuple((state, new[value]) for state, value in program.updates if is_last)
        nodes = live(graph._nodes, [*(out.node for out in outputs), *(v for _, v in updates)])
        inputs = tuple(graph._inputs.values())
        part = replace(program, inputs=inputs, nodes=nodes, outputs=tuple(outputs), updates=updates)
        verify(part)
        return Stage(part, reads, ranks)

    def copied(
        self, graph: Graph, nodes: Sequence[Node]
    ) -> tuple[dict[Node, Node], tuple[int, ...]]:
        """Each node's form in `graph`, and the arrays that it has come to take as inputs."""
        declared: dict[int, Value] = {}
        new = {node: node for node in self.program.inputs}
        for node in nodes:
            if node in self.held:
                place, start = self.held[node]
                if place not in declared:
                    name = unused_name(self.arrays[place].name, graph._inputs)
                    declared[place] = graph._declare(replace(self.arrays[place], name=name))
                array = declared[place]
                found = array if start is None else _unpacked(array, start, node)
                new[node] = found._retype(node.dtype)._node
            elif node not in new:
                args = tuple(new[arg] for arg in node.args)
                new[node] = graph._add(replace(node, args=args))._node
        return new, tuple(declared)


def _rounds(program: Program) -> tuple[list[list[Node]], dict[Node, int]]:
    """The nodes that cross in each collective, and after how many of those each node is ready."""
    rounds: list[list[Node]] = []
    ready = dict.fromkeys(program.inputs, 0)
    for node in program.nodes:
        number = max((ready[arg] for arg in node.args), default=0)
        if node.op == ALL_TO_ALL:
            while number < len(rounds) and rounds[number][0].attr != node.attr:
                number += 1
            rounds += [[]] if number == len(rounds) else []
            rounds[number].append(node)
            number += 1
        ready[node] = number
    return rounds, ready


def _packed(graph: Graph, sent: Sequence[Node], ranks: Ranks) -> tuple[Node, list[Dim]]:
    """The message, and where each value starts in a row of it."""
    dtype = FLOAT64 if any(node.dtype is FLOAT64 for node in sent) else FLOAT32
    alike = ranks.size == 1 or all(n.op == "broadcast" and n.args[0].shape[-1] == 1 for n in sent)
    parts, starts = list[Value](), list[Dim]([0])
    for node in sent:
        value = Value(graph, node.args[0] if alike and ranks.size > 1 else node)
        length = sizes.product(node.shape[:-1])
        rows = value._retype(dtype)._reshape((length, value._node.shape[-1])).permute(1, 0)
        parts.append(rows._reshape((length,)) if alike else rows)
        starts.append(sizes.plus(starts[-1], length))
    return concatenate(parts, -1)._node, starts[:-1]


def _unpacked(message: Value, start: Dim, node: Node) -> Value:
    part = message._slice(pieces.Cut(1, start, 1, sizes.product(node.shape[:-1])))
    return part.permute(1, 0)._reshape(node.shape)
