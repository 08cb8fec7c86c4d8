"""One record for each structural op: every op that has operands and is not in `ops.OPS`.

A record holds all that the compiler knows of its op: the shape rule, the NumPy meaning, the
gradient, how it carries memory order, and the lowering. To add an op, subclass `Structural` in one
of this package's modules.
"""

from normc.ir.structural import indexing, reductions, rules, statistics
from normc.ir.structural.basic import STRUCTURAL, Structural

__all__ = ["STRUCTURAL", "Structural", "indexing", "reductions", "rules", "statistics"]

REDUCTIONS = tuple(name for name, op in STRUCTURAL.items() if op.reduces)
COPYING = tuple(name for name, op in STRUCTURAL.items() if op.copies)
INVERTIBLE = tuple(name for name, op in STRUCTURAL.items() if op.is_invertible)
NORMALIZING = ("normalize", "normalize_counted")
