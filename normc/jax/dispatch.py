"""A call that JAX must see: its arguments are checked, and made the primitive's operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from normc.api import operands
from normc.api.binding import bind_sizes
from normc.api.function import Function
from normc.errors import BadType, BadValue
from normc.ir.dtypes import DType, as_dtype
from normc.ir.program import Node, Program, live, substituted
from normc.ir.sizes import evaluate
from normc.jax import gradients, primitive  # noqa: F401 (the first adds its rules to the second)
from normc.runtime.arrays import NUMPY


def call(function: Function, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The outputs of `function`."""
    program = function.program
    if program.crosses_ranks:
        raise BadType("process_group: got one with JAX's arrays, expected torch tensors")
    for state, _ in program.updates:
        raise BadValue(
            f"{state.name}: the function writes it, which JAX cannot follow: return the new value"
        )
    pairs = enumerate(zip(program.inputs, arguments, strict=True))
    if traced := tuple((i, _float_type(n, x)) for i, (n, x) in pairs if _is_traced_float(n, x)):
        if not (found := function.transformed(_with_floats_as_arrays, traced)):
            name = program.inputs[traced[0][0]].name
            raise BadType(f"{name}: got a traced float for an export, expected a Python float")
        function, program = found[0], found[0].program
    arguments = _varying_alike([*map(_operand, program.inputs, arguments)])
    values = bind_sizes(program, [x.shape for x in primitive.split(arguments)[0]])
    results = zip(program.outputs, primitive.bind(function, arguments), strict=True)
    return tuple(y if out.rows is None else y[: evaluate(out.rows, values)] for out, y in results)


def _is_traced_float(node: Node, x: object) -> bool:
    return node.op == "scalar" and not isinstance(x, float)


def _float_type(node: Node, x: Any) -> DType:
    if x.shape or not jax.numpy.issubdtype(x.dtype, jax.numpy.floating):
        raise BadType(f"{node.name}: got a traced {x.dtype}{list(x.shape)}, expected a float")
    return as_dtype(x.dtype, node.name)


def _with_floats_as_arrays(
    program: Program, traced: Sequence[tuple[int, DType]]
) -> tuple[Program, None]:
    """A traced float is known only on the device, so kernels must load it."""
    inputs, new = [*program.inputs], {}
    for i, dtype in traced:
        inputs[i] = Node("input", (), (), dtype, name=inputs[i].name)
        new[program.inputs[i]] = replace(program.inputs[i], op="retype", args=(inputs[i],), name="")
    result = substituted(program, new)
    nodes = (*(inputs[i] for i, _ in traced), *result.nodes)
    used = live(nodes, (out.node for out in result.outputs))
    return replace(result, inputs=tuple(inputs), nodes=used), None


def _operand(node: Node, x: Any) -> Any:
    if node.op == "scalar":
        return x
    kind = operands.kind_of(x)
    if not kind or (kind is not NUMPY and not isinstance(x, jax.Array)):
        raise BadType(
            f"{node.name}: got {type(x).__name__} beside JAX's traced arrays, expected an array of "
            "JAX or NumPy"
        )
    _, dtype, _ = kind.describe(x, node.name)
    if dtype not in (node.dtype.name, node.dtype.stored.name):
        raise BadType(f"{node.name}: got dtype {dtype}, expected {node.dtype}")
    return jax.numpy.asarray(x)


def _varying_alike(arguments: Sequence[Any]) -> list[Any]:
    """Inside shard_map, JAX sums the gradient of a shared weight where it is cast like this."""
    arrays = {i: x for i, x in enumerate(arguments) if not isinstance(x, float)}
    axes = {i: jax.typeof(x).manual_axis_type.varying for i, x in arrays.items()}
    union = frozenset().union(*axes.values())
    for i, own in axes.items():
        if own != union:
            arrays[i] = jax.lax.pcast(arrays[i], tuple(sorted(union - own, key=str)), to="varying")
    return [arrays.get(i, x) for i, x in enumerate(arguments)]
