"""What makes a program valid."""

from __future__ import annotations

from normc.errors import NormcError
from normc.ir import shapes
from normc.ir.ops import OPS
from normc.ir.program import LEAVES, Node, Program
from normc.ir.structural import STRUCTURAL
from normc.ir.views import is_exact


def verify(program: Program) -> None:
    """Raise if a pass has built a program that breaks the IR's rules."""
    seen = set(program.inputs)
    for node in program.nodes:
        if not seen.issuperset(node.args) or (node.op in ("input", "scalar") and node not in seen):
            raise NormcError(f"invalid graph: {node} uses a value that is not defined before it")
        if not _well_shaped(node):
            raise NormcError(f"invalid graph: {node} cannot come from {node.op}{node.args}")
        seen.add(node)
    for node in program.results:
        if node not in seen or not is_exact(node):
            raise NormcError(f"invalid graph: the result {node} is undefined or not rounded")


def _well_shaped(node: Node) -> bool:
    if node.op in LEAVES:
        return not node.args
    if node.op in STRUCTURAL:
        return STRUCTURAL[node.op].is_well_shaped(node)
    if node.op not in OPS or len(node.args) != len(OPS[node.op].gradients):
        return False
    return shapes.broadcast_to([arg.shape for arg in node.args], node.shape)
