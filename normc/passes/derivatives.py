"""A program's derivatives as programs of its own inputs, for transforms that nest them freely.

Unlike `partition`'s backward, these save nothing, and work out the statistics again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from normc.ir.graph import Graph, Value, reopen
from normc.ir.program import Node, Output, Program, live
from normc.ir.verify import verify
from normc.passes.autodiff import pullback, round_gradient


class Derivative(NamedTuple):
    program: Program
    places: tuple[int, ...]  # of the input or output that each of its outputs belongs to


def reverse(program: Program, used: Sequence[int], needed: Sequence[int]) -> Derivative:
    """From the inputs and the gradients of the outputs `used`, to those of the inputs `needed`."""
    graph = reopen(program, f"{program.name}_backward")
    found = pullback(graph, program, used, [program.inputs[i] for i in needed])
    results = {
        i: round_gradient(found[node], node.dtype)
        for i, node in enumerate(program.inputs)
        if node in found
    }
    return _finished(graph, graph._inputs.values(), results)


def forward(program: Program, given: Sequence[int]) -> Derivative:
    """From the inputs and the tangents of the inputs `given`, to the outputs' tangents.

    The reverse derivative is linear in the gradients that it takes, and its own is this one.
    """
    floats = [i for i, output in enumerate(program.outputs) if output.node.dtype.is_float]
    graph = reopen(program, f"{program.name}_tangent")
    found = pullback(graph, program, floats, [program.inputs[i] for i in given])
    seeds = dict(zip(floats, [*graph._inputs.values()][len(program.inputs) :], strict=True))
    gradients = {
        i: found.get(node, Value(graph, node)._zeros_like()).astype(node.dtype)
        for i, node in ((i, program.inputs[i]) for i in given)
    }
    linear = _finished(graph, graph._inputs.values(), gradients).program

    graph = reopen(linear, linear.name)
    found = pullback(graph, linear, range(len(given)), [*seeds.values()])
    tangents = {i: found[seed].astype(seed.dtype) for i, seed in seeds.items() if seed in found}
    inputs = [node for node in graph._inputs.values() if node not in seeds.values()]
    return _finished(graph, inputs, tangents)


def _finished(graph: Graph, inputs: Iterable[Node], results: Mapping[int, Value]) -> Derivative:
    outputs = tuple(Output(value._node) for value in results.values())
    nodes = live(graph._nodes, [output.node for output in outputs])
    program = Program(tuple(inputs), nodes, outputs, name=graph._name)
    verify(program)
    return Derivative(replace(program, batch_invariant=graph._batch_invariant), tuple(results))
