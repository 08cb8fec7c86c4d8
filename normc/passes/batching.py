"""`vmap` on a program: the same computation for each element of a new first axis."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from normc.ir import sizes
from normc.ir.program import Node, Output, Program, live
from normc.ir.sizes import Shape
from normc.ir.structural import STRUCTURAL
from normc.ir.structural.basic import after_batch
from normc.ir.verify import verify
from normc.passes.autodiff import unused_name


def batched(program: Program, mapped: Container[int]) -> tuple[Program, list[bool]] | None:
    """The program whose inputs at the places `mapped` have the axis, and which outputs have it.

    None if an op cannot take the axis. `program` must have no updates.
    """
    size = sizes.symbol(unused_name("batch", program.symbols))
    nodes: list[Node] = []
    # A node that is not here does not depend on the axis, and stays as it is.
    new = {
        node: replace(node, shape=(size, *node.shape), attr=None)
        for i, node in enumerate(program.inputs)
        if i in mapped
    }

    def derived(op: str, node: Node, shape: Shape) -> Node:
        if node.shape != shape:
            nodes.append(node := Node(op, (node,), shape, node.dtype))
        return node

    def aligned(arg: Node, rank: int) -> Node:
        """For an op that broadcasts its operands."""
        ones = (1,) * (rank - len(arg.shape))
        return derived("reshape", new[arg], (size, *ones, *arg.shape)) if arg in new else arg

    def repeated(arg: Node) -> Node:
        one = new.get(arg) or derived("reshape", arg, (1, *arg.shape))
        return derived("broadcast", one, (size, *arg.shape))

    for node in program.nodes:
        if not new.keys().isdisjoint(node.args):
            attr = node.attr
            if record := STRUCTURAL.get(node.op):
                if not record.takes_batch([arg in new for arg in node.args]):
                    return None
                data, attr = record.data(node), record.batched(attr)
                args = [
                    repeated(a) if a in data and record.joins else new.get(a, a) for a in node.args
                ]
            else:
                args = [aligned(arg, len(node.shape)) for arg in node.args]
            new[node] = replace(node, args=tuple(args), shape=(size, *node.shape), attr=attr)
        nodes.append(new.get(node, node))

    if any(out.rows is not None and out.node in new for out in program.outputs):
        return None
    outputs = tuple(
        Output(new.get(out.node, out.node), after_batch(out.order), out.name)
        if out.node in new or isinstance(out.order, str)
        else out
        for out in program.outputs
    )
    result = replace(
        program,
        inputs=tuple(new.get(node, node) for node in program.inputs),
        nodes=live(nodes, [out.node for out in outputs]),
        outputs=outputs,
    )
    verify(result)
    return result, [out.node in new for out in program.outputs]
