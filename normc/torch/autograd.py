"""Running a compiled function as one node of torch's autograd graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from normc.errors import BadValue
from normc.ir.layout import memory_order
from normc.passes.partition import partition
from normc.torch import observed
from normc.torch.copies import to_tensor
from normc.torch.modes import is_observed
from normc.torch.tensors import PLAIN, Picker, picker, refuse_jit_trace

if TYPE_CHECKING:
    from normc.api.function import Function

_Orders: TypeAlias = tuple[tuple[int, ...] | None, ...]
_order = lru_cache(maxsize=1024)(memory_order)
_is_contiguous = torch.Tensor.is_contiguous


class _Step:
    """A function's forward for one set of needed gradients, and the backwards that go with it."""

    def __init__(self, function: Function, needs: tuple[bool, ...]) -> None:
        program = function.program
        for state, _ in program.updates:
            if needs[program.inputs.index(state)]:
                raise BadValue(
                    f"{state.name}: got a tensor that requires grad, expected one that does not, "
                    "since a running statistic is updated in place"
                )
        self.parts = parts = partition(program, [i for i, need in enumerate(needs) if need])
        self.forward = function.derive(parts.forward)
        # The outputs that pass on no gradient.
        self.constant = sorted({*range(len(parts.forward.outputs))} - {*parts.differentiable})
        self.saved, self.scalars, self.needed = map(
            picker, (parts.saved, parts.scalars, parts.needed)
        )
        self.backwards: dict[object, tuple[Function | None, Picker, Picker]] = {}

    def backward(
        self, grads: Sequence[Any], orders: _Orders
    ) -> tuple[Function | None, Picker, Picker]:
        """Its function, what picks that one's arguments from `grads`, and what picks the results.

        The last takes the function's arguments, its outputs and then None.
        """
        used = [i for i in self.parts.differentiable if grads[i] is not None]
        step = self.parts.backward(used, orders)
        function = self.forward.derive(step.program) if step.program.outputs else None
        places = [-1 if i is None else i for i in (*step.gradients, None)]
        return function, picker(used), picker(places)


def call(function: Function, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The outputs of `function`, recorded for autograd or a tracer. Scalars are given as floats."""
    if is_observed():
        refuse_jit_trace(function.program.name)
        if not _needs_grad(arguments):
            return observed.run(function, arguments)
    apply = Normc.apply if torch._C._are_functorch_transforms_active() else _apply
    return apply(*arguments, function)[: len(function.program.outputs)]


def _needs_grad(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)


def _run(function: Function, arguments: Sequence[Any]) -> tuple[Any, ...]:
    return observed.run(function, arguments) if is_observed() else function.run(arguments)


def _as_tensors(saved: Sequence[Any], arguments: Sequence[Any]) -> list[torch.Tensor]:
    """Copy other libraries' arrays: autograd would not notice a change to them."""
    device = next(x.device for x in arguments if isinstance(x, torch.Tensor))
    return [x if isinstance(x, torch.Tensor) else to_tensor(x, "array", device) for x in saved]


class Normc(torch.autograd.Function):
    """Takes a function's arguments and then the function. Its name shows in `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        arguments, function, needs = given[:-1], given[-1], ctx.needs_input_grad
        if not (step := function.autograd_cache.get(needs)):
            step = function.autograd_cache.setdefault(needs, _Step(function, needs))
        outputs = _run(step.forward, arguments)
        saved = step.saved(arguments + outputs)
        if not PLAIN.issuperset(map(type, saved)):
            saved = _as_tensors(saved, arguments)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if step.constant:
            ctx.mark_non_differentiable(*[outputs[i] for i in step.constant])
        wanted, orders = step.needed(arguments), []
        if not all(map(_is_contiguous, wanted)):
            orders = [None if x.is_contiguous() else _order(x.shape, x.stride()) for x in wanted]
        ctx.state = step, tuple(orders), step.scalars(arguments)
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        step, orders, scalars = ctx.state
        key = (orders, *map(type, given))  # an unused output's gradient is None
        if not (found := step.backwards.get(key)):
            found = step.backwards[key] = step.backward(given, orders)
        function, used, gradients = found
        values = ctx.saved_tensors + scalars + used(given)
        if function is not None:
            values += (call if _needs_grad(values) else _run)(function, values)
        return gradients((*values, None))


# `Function.apply` is a Python wrapper that only torch.func needs, and costs microseconds a call.
_apply = super(torch.autograd.Function, Normc).apply  # type: ignore[misc]
