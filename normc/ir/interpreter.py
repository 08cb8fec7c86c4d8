"""The NumPy interpreter, which defines what a program means."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from normc.ir import sizes
from normc.ir.dtypes import BOOL, INT8, DType
from normc.ir.ops import OPS
from normc.ir.program import REDUCTIONS, Node, Program


def interpret(
    program: Program, arguments: Sequence[Any], values: Mapping[str, int]
) -> tuple[list[Any], list[Any]]:
    """The outputs and the updated statistics, as new arrays. `values` binds the symbolic sizes."""
    results = [o.node for o in program.outputs] + [new for _, new in program.updates]
    last_use: dict[Node, Node | None] = {arg: node for node in program.nodes for arg in node.args}
    last_use.update(dict.fromkeys(results))
    with np.errstate(all="ignore"):
        known = {
            node: np.asarray(given).astype(node.dtype.held.numpy)
            for node, given in zip(program.inputs, arguments, strict=True)
        }
        for node in program.nodes:
            if node not in known:
                shape = tuple(sizes.evaluate(d, values) for d in node.shape)
                result = _evaluate(node, [known[a] for a in node.args], shape, values)
                known[node] = np.asarray(result, dtype=node.dtype.held.numpy)
            for arg in set(node.args):
                if last_use[arg] is node:
                    del known[arg]
        arrays = [known[node].astype(node.dtype.numpy) for node in results]
    return arrays[: len(program.outputs)], arrays[len(program.outputs) :]


def _round(x: Any, dtype: DType) -> Any:
    if dtype is BOOL:
        return x != 0
    x = x.astype(dtype.held.numpy)
    if dtype is INT8:
        x = np.clip(np.nan_to_num(x), -128, 127)
    elif dtype.largest:  # an infinity becomes NaN in a dtype that has none
        x = np.where(np.isinf(x), x, np.clip(x, -dtype.largest, dtype.largest))
    return x.astype(dtype.numpy)


def _evaluate(
    node: Node, args: list[Any], shape: tuple[int, ...], values: Mapping[str, int]
) -> Any:
    op, attr = node.op, node.attr
    if not args:
        return sizes.evaluate(attr, values) if isinstance(attr, sizes.Size) else attr
    if op == "cast":
        return _round(args[0], node.dtype)
    args = [a.astype(t.numpy, copy=False) for a, t in zip(args, node.operand_types(), strict=True)]
    x = args[0]
    if op in OPS:
        return OPS[op].numpy(np, *args)
    if op in REDUCTIONS:
        return _reduce(op, x.astype(np.float64, order="C"), attr)  # the order decides bits
    match op:
        case "normalize":
            return (x - args[2] if len(args) == 3 else x) * args[1]
        case "reshape":
            return x.reshape(shape)
        case "broadcast":
            return np.broadcast_to(x, shape)
        case "permute":
            return x.transpose(attr)
        case "slice":
            return x[_window(attr, shape)]
        case "pad":
            padded = np.zeros(shape, x.dtype)
            padded[_window(attr, x.shape)] = x
            return padded
    return x  # retype and layout


def _window(ranges: Sequence[tuple[int, int]], counts: Sequence[int]) -> tuple[slice, ...]:
    bounds = [
        (start, start + step * n, step) for (start, step), n in zip(ranges, counts, strict=True)
    ]
    return tuple(slice(start, stop if stop >= 0 else None, step) for start, stop, step in bounds)


def _reduce(op: str, x: Any, axes: tuple[int, ...]) -> Any:
    if op == "max":
        return x.max(axes, keepdims=True, initial=-np.inf)
    total = x.sum(axes, keepdims=True)
    if op == "sum":
        return total
    mean = total / math.prod(x.shape[i] for i in axes)
    return mean if op == "mean" else _reduce("mean", (x - mean) ** 2, axes)
