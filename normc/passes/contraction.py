"""Whether a program's multiplies and adds may contract into one instruction.

A contracted product is not rounded, so it does not cancel against a rounded copy of itself.
`sqrt(x * x - y * y)` could then be NaN where x equals y, and `exp(x * s - max(x * s))` infinite.
"""

from __future__ import annotations

from normc.ir.ops import OPS
from normc.ir.program import CUSTOM_GRADIENT, Node, Program
from normc.ir.structural import COPYING, NORMALIZING

_PRODUCTS = ("mul", "square", *NORMALIZING, "silu", "gelu", "gelu_tanh", "mish", "hardswish")
# Ops whose result can have the very magnitude of an operand.
_PASSING = (
    *COPYING, CUSTOM_GRADIENT, "retype", "neg", "abs", "max", "mean", "maximum", "minimum", "where",
    "at_least", "at_most", "relu", "relu6", "leaky_relu", "elu",
)  # fmt: skip


def may_contract(program: Program, batch_invariant: bool) -> bool:
    # Contraction depends on the surrounding code, so it must not decide a sample's bits, or
    # whether a recomputed value equals its own maximum.
    if batch_invariant or {"max", "eq"} <= {node.op for node in program.computed}:
        return False
    products: set[Node] = set()
    for node in program.computed:
        multiplies = node.op in _PRODUCTS or (node.op in OPS and OPS[node.op].definition)
        if multiplies or (node.op in _PASSING and not products.isdisjoint(node.args)):
            products.add(node)
        # A variance subtracts its operand's values from each other.
        cancels = node.op == "var" or (node.op in ("add", "sub") and not node.builtin)
        if cancels and products.issuperset(node.args):
            return False
        if node.op == "masked_var" and node.args[0] in products:
            return False
    return True
