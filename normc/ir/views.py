"""Looking through views: which value a node stands for, and whether that is rounded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from normc.ir.program import Node, Program
from normc.ir.structural import COPYING, INVERTIBLE, STRUCTURAL

_ROUNDED = ("input", "cast", "bitcast")


def underlying(node: Node) -> Node:
    """The node of which this one is only a rearrangement."""
    while node.op in INVERTIBLE:
        node = node.args[0]
    return node


def read_values(program: Program) -> set[Node]:
    """The underlying nodes that the program computes with, and does not merely return."""
    users = (node for node in program.nodes if node.op not in INVERTIBLE)
    return {underlying(arg) for node in users for arg in node.args}


def is_exact(node: Node) -> bool:
    """Whether the node's values are all representable in its dtype."""
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if node.op in COPYING:
            pending += (sources := {*STRUCTURAL[node.op].data(node)} - seen)
            seen |= sources
        elif node.op not in _ROUNDED and (node.dtype is not node.dtype.held or node.weak):
            return False
    return True


def round_results(
    nodes: Sequence[Node], results: Iterable[Node], names: Mapping[Node, str]
) -> dict[Node, list[Node]]:
    """Map each node to the nodes that replace it once `results` are rounded for all their uses.

    The last of them takes the node's entry in `names`.
    """
    rounded = {node for node in map(underlying, results) if not is_exact(node)}
    new: dict[Node, list[Node]] = {}
    for node in nodes:
        args = tuple(new[a][-1] for a in node.args)
        name = names.get(node, node.given_name) if args else ""
        if node in rounded:
            unrounded = replace(node, args=args, given_name="")
            cast = Node(
                "cast", (unrounded,), node.shape, node.dtype, given_name=name, line=node.line
            )
            new[node] = [unrounded, cast]
        elif (args, name) != (node.args, node.given_name):
            new[node] = [replace(node, args=args, given_name=name)]
        else:
            new[node] = [node]
    return new
