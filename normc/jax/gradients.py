"""Derivatives of the primitive.

JAX finds a gradient by transposing a forward derivative. So the rule runs `partition`'s forward,
and gives what that saves to a second primitive, which is linear in the tangents. Its transpose is
the generated backward. Only forward mode ever runs it as it stands.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from normc.api.function import Function
from normc.errors import BadValue
from normc.ir.dtypes import FLOAT64
from normc.ir.program import Program
from normc.jax.primitive import CALL, Floats, bind, joined, places
from normc.passes import derivatives
from normc.passes.autodiff import varying
from normc.passes.partition import Backward, Partition, partition

TANGENT = Primitive("normc_tangent")
TANGENT.multiple_results = True


class Step:
    """A function's forward for the gradients of the inputs `needed`, and its backwards."""

    def __init__(self, function: Function, needed: tuple[int, ...]) -> None:
        if not (found := function.transformed(_partitioned, needed)):
            raise BadValue("an export has no backward: export normc.vjp(graph) for the gradients")
        self.function, (self.forward, self.parts) = function, found
        self.moving = [i for i in self.parts.differentiable if i < len(function.program.outputs)]
        self._backwards: dict[tuple[int, ...], tuple[Function | None, Backward]] = {}

    def backward(self, used: tuple[int, ...]) -> tuple[Function | None, Backward]:
        """For the gradients of these outputs. There is no function if it would have no work."""
        if used not in self._backwards:
            found = self.parts.backward(used)
            function = self.forward.derive(found.program) if found.program.outputs else None
            self._backwards[used] = function, found
        return self._backwards[used]

    def __repr__(self) -> str:
        return repr(self.function)


def _partitioned(program: Program, needed: Sequence[int]) -> tuple[Program, Partition]:
    # A norm that was traced with a float for eps has a rule that passes it no gradient.
    wanted = varying(program, (program.inputs[i] for i in needed))
    roots = (node.args[1] for node in program.nodes if node.op == "normalize")
    sums = (root.args[0] for root in roots if root.op == "inverse_std")
    if any(total.op == "add" and total.args[1] in wanted for total in sums):
        raise BadValue(
            "eps: got a float that JAX differentiates, which has no gradient here: pass it through "
            "jax.lax.stop_gradient, or make it an array input with a dtype"
        )
    # JAX has no float64 by default, and a function may use it only inside, as merging moments does.
    has_float64 = any(node.dtype is FLOAT64 for node in program.buffers)
    parts = partition(program, needed, None if has_float64 else FLOAT64)
    return parts.forward, parts


def _is_zero(tangent: object) -> bool:
    return type(tangent) is ad.Zero


def _jvp(
    arrays: Sequence[Any], tangents: Sequence[Any], *, function: Function, floats: Floats
) -> tuple[Sequence[Any], Sequence[Any]]:
    pairs = zip(function.program.arrays, tangents, strict=True)
    moves = [node.dtype.is_float and not _is_zero(tangent) for node, tangent in pairs]
    if (key := (Step, needed := places(function, moves))) not in function.derived:
        function.derived[key] = Step(function, needed)
    step, arguments = function.derived[key], joined(function, arrays, floats)
    results = bind(step.forward if step.moving else function, arguments)
    outputs = results[: len(function.program.outputs)]
    types = [jax.typeof(y).to_tangent_aval() for y in outputs]
    found = {}
    if step.moving:
        saved = [(*arguments, *results)[i] for i in step.parts.saved]
        given = [tangent for tangent, moved in zip(tangents, moves, strict=True) if moved]
        moving = tuple(types[i] for i in step.moving)
        linear = TANGENT.bind(*saved, *given, step=step, floats=floats, types=moving)
        found = dict(zip(step.moving, linear, strict=True))
    return outputs, [found.get(i, ad.Zero(own)) for i, own in enumerate(types)]


def _transposed(
    grads: Sequence[Any], *operands: Any, step: Step, floats: Floats, types: object
) -> list[Any]:
    given = {i: g for i, g in zip(step.moving, grads, strict=True) if not _is_zero(g)}
    if not given:
        return [None] * len(operands)
    function, backward = step.backward(tuple(given))
    count = len(step.parts.saved)
    values = [*operands[:count], *map(float, floats), *given.values()]
    values += bind(function, values) if function else ()
    found = (backward.gradients[i] for i in step.parts.needed)
    return [None] * count + [
        values[i] if i is not None and ad.is_undefined_primal(tangent) else None
        for i, tangent in zip(found, operands[count:], strict=True)
    ]


def _call_transposed(grads: Sequence[Any], *operands: Any, **parameters: Any) -> list[Any]:
    """For a forward derivative that `vmap` has turned into a plain call."""
    linear = {i: x for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def call(given: dict[int, Any]) -> Any:
        return CALL.bind(*(given.get(i, x) for i, x in enumerate(operands)), **parameters)

    _, pull = jax.vjp(call, {i: ad.zeros_like_aval(x.aval) for i, x in linear.items()})
    (found,) = pull([*map(ad.instantiate_zeros, grads)])
    return [*map(found.get, range(len(operands)))]


def _tangents(*operands: Any, step: Step, floats: Floats, types: Sequence[Any]) -> list[Any]:
    """Backward is linear in the gradients that it takes, and its own derivative is this one."""
    derivatives.check_linear(step.function.program, step.parts.needed)
    function, backward = step.backward(tuple(step.moving))
    count = len(step.parts.saved)
    values = [*operands[:count], *map(float, floats), *map(ad.zeros_like_aval, types)]
    seeds = tuple(range(len(values) - len(types), len(values)))
    sums: dict[int, Any] = {}  # by the places in backward's inputs and outputs

    def add(place: int | None, tangent: Any) -> None:
        if place is not None:
            sums[place] = sums[place] + tangent if place in sums else tangent

    for i, tangent in zip(step.parts.needed, operands[count:], strict=True):
        add(backward.gradients[i], tangent)
    if function:
        outputs = tuple(range(len(function.program.outputs)))
        transposed, found = function.transformed(derivatives.reverse, outputs, seeds)
        given = [*values, *(sums[len(values) + i] for i in outputs)]
        for place, tangent in zip(found, bind(transposed, given) if found else (), strict=True):
            add(place, tangent)
    return [sums.get(place, values[place]) for place in seeds]


def _tangents_jvp(operands: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    given = [*map(ad.instantiate_zeros, tangents)]
    return jax.jvp(partial(_tangents, **parameters), [*operands], given)


def _tangents_mapped(operands: Sequence[Any], axes: Sequence[Any], **parameters: Any) -> Any:
    outputs = jax.vmap(partial(_tangents, **parameters), tuple(axes))(*operands)
    return outputs, [0] * len(outputs)


ad.primitive_jvps[CALL] = _jvp
ad.primitive_transposes[CALL] = _call_transposed
TANGENT.def_abstract_eval(lambda *operands, step, floats, types: types)
TANGENT.def_impl(_tangents)
mlir.register_lowering(TANGENT, mlir.lower_fun(_tangents))
ad.primitive_transposes[TANGENT] = _transposed
ad.primitive_jvps[TANGENT] = _tangents_jvp
batching.primitive_batchers[TANGENT] = _tangents_mapped
