"""A function as a JAX primitive, with its rules for types, lowering and `vmap`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from normc.api.binding import bind_sizes
from normc.api.function import Function
from normc.compiler.problem import shape_of
from normc.errors import BadType, BadValue
from normc.jax.lowering import custom_call
from normc.passes.batching import batched
from normc.runtime.arrays import numpy_dtype

Floats = tuple[str, ...]
"""The scalar arguments, as text: JAX's caches would take 0.0 for -0.0, and never find a NaN."""

CALL = Primitive("normc")
CALL.multiple_results = True


def bind(function: Function, arguments: Sequence[Any]) -> list[Any]:
    """The outputs, with any padding. Scalars are given as floats, and `function` has no updates."""
    arrays, floats = split(arguments)
    outputs: list[Any] = CALL.bind(*arrays, function=function, floats=floats)
    return outputs


def split(arguments: Sequence[Any]) -> tuple[list[Any], Floats]:
    floats = tuple(repr(x) for x in arguments if isinstance(x, float))
    return [x for x in arguments if not isinstance(x, float)], floats


def joined(function: Function, arrays: Sequence[Any], floats: Sequence[Any]) -> list[Any]:
    """A primitive's operands and floats, in the order of the function's inputs."""
    rest = {"input": iter(arrays), "scalar": map(float, floats)}
    return [next(rest[node.op]) for node in function.program.inputs]


def places(function: Function, chosen: Sequence[bool]) -> tuple[int, ...]:
    """Where the chosen operands are among the function's inputs."""
    program = function.program
    pairs = zip(program.arrays, chosen, strict=True)
    return tuple(program.inputs.index(node) for node, is_chosen in pairs if is_chosen)


@CALL.def_abstract_eval
def _types(*arrays: Any, function: Function, floats: Floats) -> list[Any]:
    program = function.program
    values = bind_sizes(program, [x.shape for x in arrays])
    for node, x in zip(program.arrays, arrays, strict=True):
        if any(x.sharding.spec):
            raise BadValue(
                f"{node.name}: got an array that is sharded along a mesh's explicit axes, as "
                f"{x.sharding.spec}: call {program.name} inside jax.shard_map"
            )
    for node in program.buffers:
        if jax.dtypes.canonicalize_dtype(node.dtype.numpy) != node.dtype.numpy:
            raise BadType(
                f"{program.name}: it needs an array of {node.dtype}, which JAX lacks until you set "
                "jax_enable_x64"
            )
    # Inside shard_map, the results vary over the axes of the mesh that the operands do.
    like = arrays[0]
    return [
        jax.core.ShapedArray(
            shape_of(output.node, values),
            numpy_dtype(output.node.dtype.name),
            sharding=like.sharding.update(spec=jax.P()),
            manual_axis_type=like.manual_axis_type,
        )
        for output in program.outputs
    ]


_compiled = jax.jit(CALL.bind, static_argnames=("function", "floats"))


@CALL.def_impl
def _run(*arrays: Any, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(*arrays, **parameters)


def _lowered(platform: str, *arrays: Any, function: Function, floats: Floats) -> Sequence[Any]:
    return custom_call(function, joined(function, arrays, floats), platform)


def _mapped(
    arrays: Sequence[Any], axes: Sequence[int | None], *, function: Function, floats: Floats
) -> tuple[Sequence[Any], list[int | None]]:
    pairs = zip(arrays, axes, strict=True)
    arrays = [x if axis is None else jax.numpy.moveaxis(x, axis, 0) for x, axis in pairs]
    has_axis = [axis is not None for axis in axes]
    if found := function.transformed(batched, places(function, has_axis)):
        outputs = CALL.bind(*arrays, function=found[0], floats=floats)
        return outputs, [0 if is_mapped else None for is_mapped in found[1]]

    def one(elements: Sequence[Any]) -> Any:
        given = (x if own is None else own for x, own in zip(arrays, elements, strict=True))
        return CALL.bind(*given, function=function, floats=floats)

    outputs = jax.lax.map(
        one, [x if has else None for x, has in zip(arrays, has_axis, strict=True)]
    )
    return outputs, [0] * len(outputs)


batching.primitive_batchers[CALL] = _mapped
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(CALL, mlir.lower_fun(partial(_lowered, _platform)), _platform)
