"""A program's results for tensors that have no memory, and whose sizes may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from normc.api import binding
from normc.errors import BadType
from normc.ir import sizes
from normc.ir.layout import memory_order, output_strides
from normc.ir.program import Program


def hint(size: int | torch.SymInt) -> int:
    """A size's value in the call being traced, read without adding a guard."""
    if isinstance(size, int):
        return size
    # A size that depends on data has no such value, and any that is over 1 orders axes alike.
    stand_ins = {symbol: 64 for symbol in size.node.expr.free_symbols}
    return int(size.node.hint if size.node.hint is not None else size.node.expr.subs(stand_ins))


def expression(size: int | torch.SymInt) -> Any:
    """A size as an int if it is fixed, and otherwise as a SymPy expression."""
    return int(size) if isinstance(size, int) or size.node.expr.is_number else size.node.expr


def specialize(value: Any) -> Any:
    """A symbolic number as a plain one, on which the tracer then guards. Anything else as it is."""
    if isinstance(value, torch.SymFloat | torch.SymInt) and value.node.hint is not None:
        return float(value) if isinstance(value, torch.SymFloat) else int(value)
    return value


def symbols(program: Program, tensors: Sequence[Tensor]) -> dict[str, Any]:
    """The values of the program's symbols. The tensors' dtypes and fixed shapes are checked."""
    for node, x in zip(program.arrays, tensors, strict=True):
        if (dtype := str(x.dtype).removeprefix("torch.")) not in (
            node.dtype.name,
            node.dtype.stored.name,
        ):
            raise BadType(f"{node.name}: got dtype {dtype}, expected {node.dtype}")
    shapes = [tuple(x.shape) for x in tensors]
    if all(isinstance(size, int) for shape in shapes for size in shape):
        return binding.bind_sizes(program, shapes)
    values: dict[str, Any] = {}
    for slot, axis, dim, name in binding.solvable(program, values):
        rest = math.prod(sizes.value_of(each, values) for each in dim.symbols if each != name)
        values[name] = shapes[slot][axis] * dim.factor.denominator // (dim.factor.numerator * rest)
    return values


def evaluate(dim: sizes.Dim, values: Mapping[str, Any]) -> Any:
    """As `sizes.evaluate`, whose test for a whole number would add a guard."""
    factor, parts = sizes.factor(dim), (sizes.value_of(s, values) for s in sizes.symbols(dim))
    return math.prod(parts) * factor.numerator // factor.denominator


def output_orders(program: Program, tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    """The memory order that each output will have."""
    values = {name: hint(size) for name, size in symbols(program, tensors).items()}
    strides = output_strides(program, [[hint(s) for s in x.stride()] for x in tensors], values)
    return [
        memory_order([sizes.evaluate(dim, values) for dim in output.node.shape], steps)
        for output, steps in zip(program.outputs, strides, strict=True)
    ]


def outputs(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Empty tensors with the shapes, dtypes and strides of the program's results."""
    values, results = symbols(program, tensors), []
    for output, order in zip(program.outputs, output_orders(program, tensors), strict=True):
        shape = [evaluate(dim, values) for dim in output.node.shape]
        dtype, device = getattr(torch, output.node.dtype.name), tensors[0].device
        result = torch.empty_permuted(shape, order, dtype=dtype, device=device)
        if output.rows is not None:
            shape[0] = evaluate(output.rows, values)
            result = result.new_empty_strided(shape, result.stride())
        results.append(result)
    return results
