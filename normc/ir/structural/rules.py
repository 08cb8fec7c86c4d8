"""The two ops by which a program holds a user's gradient rule, as nodes that no call computes."""

from __future__ import annotations

from collections.abc import Sequence

from normc.ir.program import CUSTOM_GRADIENT, Node
from normc.ir.structural.basic import Structural


class Placeholder(Structural, name="placeholder"):
    """What a rule is given for its operand: the gradient of that value, or the value itself."""

    is_differentiable = False
    maps = True


class CustomGradient(Structural, name=CUSTOM_GRADIENT):
    """Of (y, g, result, x, dx, ...): `y`. The gradient of each `x` is the `dx` after it, with the
    node's gradient in place of the placeholder `g`, and the node in place of `result`."""

    maps = joins = True

    def is_well_shaped(self, node: Node) -> bool:
        if len(node.args) < 3 or len(node.args) % 2 == 0:
            return False
        return (
            all(arg.shape == node.shape for arg in node.args[:3])
            and all(arg.op == Placeholder.name for arg in node.args[1:3])
            and all(x.shape == dx.shape for x, dx in gradient_pairs(node))
        )

    def carried_axis(self, node: Node, operand: int, axis: int) -> int | None:
        shape = node.args[operand].shape
        return axis if len(shape) == len(node.shape) and shape[axis] == node.shape[axis] else None

    def takes_batch(self, operands: Sequence[bool]) -> bool:
        return operands[0]  # or else the placeholders lack the axis


def gradient_pairs(node: Node) -> list[tuple[Node, Node]]:
    """Each operand that a custom gradient gives a gradient, with that gradient."""
    return list(zip(node.args[3::2], node.args[4::2], strict=True))
