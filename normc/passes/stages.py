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
from normc.ir.program import Node, Output, Program, live
from normc.ir.ranks import ALL_TO_ALL, Ranks
from normc.ir.sizes import Dim
from normc.ir.structural import REDUCTIONS
from normc.ir.verify import verify
from normc.ir.views import underlying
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
    program = _without_rules(program)
    rounds, ready = _rounds(program)
    last = len(rounds)
    # A layout is chosen from what an output depends on, which is the same in any stage.
    owners = [ready[output.node] for output in program.outputs]
    stages: list[Stage] = []
    arrays: list[Node] = []  # a node for each output so far, as a later stage would declare it
    held: dict[Node, tuple[int, Dim | None]] = {}  # in which, and where in it if that is a message
    places: dict[int, int] = {}
    for number, crossing in enumerate([*rounds, []]):
        own = [i for i, owner in enumerate(owners) if owner == number]
        results = [program.outputs[i].node for i in own]
        updates = program.updates if number == last else ()
        later = [o.node for o, owner in zip(program.outputs, owners, strict=True) if owner > number]
        later += [node.args[0] for rest in rounds[number + 1 :] for node in rest]
        later += [new for _, new in program.updates if number < last]
        kept = {
            underlying(program.outputs[i].node): len(arrays) + k
            for k, i in enumerate(own)
            if program.outputs[i].rows is None and underlying(results[k]) is results[k]
        }
        sent = [node.args[0] for node in crossing]
        now = live(program.nodes, [*results, *sent, *(new for _, new in updates)], held)
        reductions = {n for n in now if n.op in REDUCTIONS and n not in held and n not in kept}
        stops = {*held, *kept, *reductions, *crossing}
        carried = [node for node in live(program.nodes, later, stops) if node in reductions]

        graph = reopen(replace(program, nodes=()), program.name)
        declared: dict[int, Value] = {}
        new: dict[Node, Node] = {}
        for node in now:
            if node in held:
                place, start = held[node]
                if place not in declared:
                    name = unused_name(arrays[place].name, graph._inputs)
                    declared[place] = graph._declare(replace(arrays[place], name=name))
                found = (
                    declared[place] if start is None else _unpacked(declared[place], start, node)
                )
                new[node] = found._retype(node.dtype)._node
            elif node in program.inputs:
                new[node] = node
            else:
                args = tuple(new[arg] for arg in node.args)
                new[node] = graph._add(replace(node, args=args))._node

        outputs = [replace(program.outputs[i], node=new[program.outputs[i].node]) for i in own]
        places |= {i: len(arrays) + k for k, i in enumerate(own)}
        held |= {node: (place, None) for node, place in kept.items() if node.args}
        for node in carried:
            held[node] = len(arrays) + len(outputs), None
            unrounded = Value(graph, new[node])._retype(node.dtype.held)._node
            outputs.append(Output(unrounded, tuple(range(len(node.shape))), node.name))
        arrays += [_array(out.node, out.node.shape, out.name or "kept") for out in outputs]
        ranks = None
        if crossing:
            ranks = Ranks(crossing[0].attr[0], int(crossing[0].shape[-1]))  # type: ignore[arg-type]
            message, starts = _packed(graph, [new[node] for node in sent], ranks)
            held |= {node: (len(arrays), at) for node, at in zip(crossing, starts, strict=True)}
            outputs.append(Output(message, tuple(range(len(message.shape))), "message"))
            arrays.append(_array(message, (ranks.size, message.shape[-1]), "gathered"))
        updates = tuple((state, new[value]) for state, value in updates)
        roots = [*(output.node for output in outputs), *(value for _, value in updates)]
        part = replace(
            program,
            inputs=tuple(graph._inputs.values()),
            nodes=live(graph._nodes, roots),
            outputs=tuple(outputs),
            updates=updates,
        )
        verify(part)
        stages.append(Stage(part, tuple(declared), ranks))
    return Stages(stages, tuple(places[i] for i in range(len(owners))))


def _without_rules(program: Program) -> Program:
    """No gradient is taken of a stage."""
    new: dict[Node, Node] = {node: node for node in program.inputs}
    for node in program.computed:
        if node.operands != node.args:
            new[node] = new[node.args[0]]
        elif node not in new:
            new[node] = replace(node, args=tuple(new[arg] for arg in node.args))
    return replace(
        program,
        nodes=tuple(dict.fromkeys(new[node] for node in program.computed)),
        outputs=tuple(replace(output, node=new[output.node]) for output in program.outputs),
        updates=tuple((state, new[value]) for state, value in program.updates),
    )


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


def _array(like: Node, shape: sizes.Shape, name: str) -> Node:
    return Node("input", (), shape, like.dtype, name=name)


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
