"""The NumPy interpreter, which defines what a program means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from normc.ir import sizes
from normc.ir.ops import OPS
from normc.ir.program import Node, Program
from normc.ir.structural import STRUCTURAL


def interpret(
    program: Program, arguments: Sequence[Any], values: Mapping[str, int]
) -> tuple[list[Any], list[Any]]:
    """The outputs and the updated inputs, as new arrays. `values` binds the symbolic sizes."""
    nodes, results = program.computed, program.results
    last_use: dict[Node, Node | None] = {arg: node for node in nodes for arg in node.operands}
    last_use.update(dict.fromkeys(results))
    with np.errstate(all="ignore"):
        known = {
            node: np.asarray(given).astype(node.dtype.held.numpy)
            for node, given in zip(program.inputs, arguments, strict=True)
        }
        for node in nodes:
            if node not in known:
                result = evaluate(node, [known[a] for a in node.operands], values)
                fits = node.op == "constant" and node.is_whole and abs(result) < 2**63
                known[node] = np.asarray(result, dtype=np.int64 if fits else node.dtype.held.numpy)
            for arg in set(node.operands):
                if last_use[arg] is node:
                    del known[arg]
        arrays = [known[node].astype(node.dtype.numpy) for node in results]
    return arrays[: len(program.outputs)], arrays[len(program.outputs) :]


def evaluate(node: Node, args: Sequence[Any], values: Mapping[str, int]) -> Any:
    """One node's value, from those of its operands."""
    if not args:
        is_size = isinstance(node.attr, sizes.Size)
        return sizes.evaluate(node.attr, values) if is_size else node.attr
    if node.op not in ("cast", "bitcast"):
        types = node.operand_types()
        args = [a.astype(t.numpy, copy=False) for a, t in zip(args, types, strict=True)]
    if node.op in OPS:
        return OPS[node.op].numpy(np, *args)
    shape, attr = sizes.mapped((node.shape, node.attr), lambda size: sizes.evaluate(size, values))
    return STRUCTURAL[node.op].numpy(np, replace(node, attr=attr), shape, *args)
