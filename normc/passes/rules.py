"""The user's gradient rules that a program holds: applying one, and whether it is linear."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from normc.ir.graph import Value
from normc.ir.pieces import KEEP_ZERO, is_zero
from normc.ir.program import CUSTOM_GRADIENT, Node, Program
from normc.ir.structural import STRUCTURAL
from normc.ir.structural.rules import gradient_pairs

# Each is linear in all its data together.
_ADDITIVE = (
    *KEEP_ZERO, "add", "sub", "neg", "where", "sum", "mean", "concatenate", "gather", "scatter",
)  # fmt: skip


def dependents(program: Program, node: Node, placeholders: Sequence[Node]) -> list[Node]:
    """The nodes of the custom gradient `node`'s rule that follow from `placeholders`, in order."""
    nodes, found = program.nodes, dict.fromkeys(placeholders)
    for each in nodes[min(map(nodes.index, placeholders)) : nodes.index(node)]:
        if not found.keys().isdisjoint(each.args):
            found[each] = None
    return [*found][len(placeholders) :]


def unapplied(program: Program) -> set[Node]:
    """The nodes that have no value until a rule is applied."""
    found: set[Node] = set()
    for node in program.nodes:
        if node.op == CUSTOM_GRADIENT:
            found.update(node.args[1:3], dependents(program, node, node.args[1:3]))
    return found


def applied(program: Program, node: Node, g: Value) -> list[tuple[Node, Value]]:
    """Each operand with its gradient, given `g`, that of the custom gradient `node`."""
    graph, (gradient, result) = g._graph, node.args[1:3]
    new = {gradient: g._retype(gradient.dtype)._node, result: node}
    for each in dependents(program, node, (gradient, result)):
        args = tuple(new.get(arg, arg) for arg in each.args)
        new[each] = graph._add(replace(each, args=args))._node
    return [(x, Value(graph, new.get(dx, dx))) for x, dx in gradient_pairs(node)]


def is_linear(program: Program, node: Node) -> bool:
    """Whether the rule is plainly linear in the gradient that it takes, as a derivative is."""
    linear = {node.args[1]}
    for each in dependents(program, node, node.args[1:2]):
        if not _keeps_linear(each, linear):
            return False
        linear.add(each)
    return all(dx in linear or is_zero(dx) for _, dx in gradient_pairs(node))


def _keeps_linear(node: Node, linear: Container[Node]) -> bool:
    if node.op in ("mul", "div"):
        a, b = (arg in linear for arg in node.args)
        return not b or (node.op == "mul" and not a)
    data = STRUCTURAL[node.op].data(node) if node.op in STRUCTURAL else node.args[-2:]
    adds = node.op in _ADDITIVE and node.dtype.is_float
    return adds and all(arg in linear or is_zero(arg) for arg in data)
