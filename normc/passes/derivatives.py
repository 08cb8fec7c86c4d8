"""A program's derivatives as programs of its own inputs, for transforms that nest them freely.

Unlike `partition`'s backward, these save nothing, and work out the statistics again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from normc.errors import BadValue
from normc.ir.graph import Graph, Value, reopen
from normc.ir.program import CUSTOM_GRADIENT, Node, Output, Program, live
from normc.ir.structural.rules import gradient_pairs
from normc.ir.verify import verify
from normc.passes.autodiff import pullback, round_gradient, varying
from normc.passes.rules import dependents, is_linear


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


def check_linear(program: Program, given: Sequence[int]) -> None:
    """Raise unless tangents of the inputs `given` can pass each custom gradient."""
    for node in varying(program, (program.inputs[i] for i in given)):
        if node.op == CUSTOM_GRADIENT and not is_linear(program, node):
            raise BadValue(
                f"{node.name}: its gradient rule is not linear in g, so it has no forward-mode "
                "derivative"
            )


def forward(program: Program, given: Sequence[int]) -> Derivative:
    """From the inputs and the tangents of the inputs `given`, to the outputs' tangents.

    The reverse derivative is linear in the gradients that it takes, and its own is this one.
    """
    check_linear(program, given)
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


class Tangent(NamedTuple):
    nodes: tuple[Node, ...]  # the last is the result's tangent
    seeds: list[Node]  # inputs that hold the tangent of each of `gradient_pairs`' operands


def transposed(program: Program, node: Node) -> Tangent:
    """The forward derivative of a custom gradient with a linear rule, from what the call computes.

    It may read the placeholder of the result.
    """
    g, graph = node.args[1], reopen(program, program.name)
    outputs = tuple(Output(dx) for _, dx in gradient_pairs(node))
    rule = Program((), tuple(dependents(program, node, [g])), outputs)
    found = pullback(graph, rule, range(len(outputs)), [g])
    tangent = found.get(g, Value(graph, g)._zeros_like())._node
    seeds = [*graph._inputs.values()][len(program.inputs) :]
    return Tangent(live(graph._nodes, [tangent], {*program.computed}, rules=False), seeds)


def _finished(graph: Graph, inputs: Iterable[Node], results: Mapping[int, Value]) -> Derivative:
    outputs = tuple(Output(value._node) for value in results.values())
    nodes = live(graph._nodes, [output.node for output in outputs])
    program = Program(tuple(inputs), nodes, outputs, name=graph._name)
    verify(program)
    return Derivative(replace(program, batch_invariant=graph._batch_invariant), tuple(results))
