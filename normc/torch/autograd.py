"""The bridge to torch's autograd: a compiled function as one node of its graph.

A `Step` settles what forward saves, which backward runs, and where each gradient is found. Its
programs run at once, or as operators where a tracer must see them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import torch

from normc.api.calls import Scan
from normc.api.function import Function
from normc.errors import BadValue
from normc.ir.layout import memory_order
from normc.ir.program import Output
from normc.passes.partition import partition
from normc.runtime.launch import Picker, picker
from normc.torch import library, writes
from normc.torch.copies import to_tensor
from normc.torch.modes import PLAIN, is_direct

Orders: TypeAlias = tuple[tuple[int, ...] | None, ...] | None
"""The memory order of each needed gradient, with None for contiguous, or () if all of them are.

None in place of the tuple lets each gradient follow the saved tensors, however they are laid out.
"""

_order = lru_cache(maxsize=1024)(memory_order)
_is_contiguous = torch.Tensor.is_contiguous


def call(function: Function, arguments: Sequence[Any], scan: Scan | None = None) -> tuple[Any, ...]:
    """The outputs of `function`, seen by autograd. With a `scan`, no tracer need see them."""
    if function.program.writes and (pure := writes.for_autograd(function, needing_grad(arguments))):
        if is_direct(arguments):
            function.check_writes(arguments)
        return pure.call(call, arguments)
    return _apply(*arguments, function, scan)[: len(function.program.outputs)]


def needing_grad(arguments: Sequence[Any]) -> tuple[int, ...]:
    """The places of the arguments for which autograd would want a gradient."""
    if not torch.is_grad_enabled():
        return ()
    return tuple([i for i, x in enumerate(arguments) if getattr(x, "requires_grad", False)])


class Backward(NamedTuple):
    """How the inputs' gradients follow from those of some outputs."""

    function: Function | None  # of the saved tensors, the scalars and those gradients
    grads_of: Picker  # those gradients, from all the outputs'
    results_of: Picker  # the node's results, from the function's arguments, its outputs and None


class Step:
    """A function's forward for one set of needed gradients, and the backwards that go with it."""

    def __init__(self, function: Function, needed: tuple[int, ...]) -> None:
        program = function.program
        for state, _ in program.updates:
            if program.inputs.index(state) in needed:
                raise BadValue(
                    f"{state.name}: got a tensor that requires grad, expected one that does not, "
                    "since a running statistic is updated in place"
                )
        self.parts = parts = partition(program, needed)
        self.forward = function.derive(parts.forward)
        # The outputs that pass on no gradient.
        self.constant = sorted({*range(len(parts.forward.outputs))} - {*parts.differentiable})
        self.saved, self.scalars, self.needed = map(picker, (parts.saved, parts.scalars, needed))
        self.backwards: dict[object, Backward] = {}  # by orders and the gradients' types

    def derive_backward(self, used: tuple[int, ...], orders: Orders) -> Backward:
        derived = self.parts.backward(used, orders)
        program = derived.program
        if orders is None:
            program = replace(program, outputs=tuple(Output(out.node) for out in program.outputs))
        function = self.forward.derive(program) if program.outputs else None
        places = [-1 if i is None else i for i in (*derived.gradients, None, None)]
        return Backward(function, picker(used), picker(places))

    def orders(self, arguments: Sequence[Any]) -> Orders:
        """A gradient is laid out like its input."""
        inputs = self.needed(arguments)
        if all(map(_is_contiguous, inputs)):
            return ()
        return tuple([None if x.is_contiguous() else _order(x.shape, x.stride()) for x in inputs])


class Normc(torch.autograd.Function):
    """Takes a function's arguments, the function, and their scan if its kernels may be launched at
    once. The class names `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        arguments, (function, scan) = given[:-2], given[-2:]
        needs = ctx.needs_input_grad  # autograd knows the needs, which are slow to find here
        step = function.derived.get(needs) or _new_step(function, needs)
        if scan or is_direct(arguments):
            outputs, orders = step.forward.run(arguments, scan), step.orders(arguments)
        else:  # Inductor picks layouts after tracing, so a gradient follows the saved input
            outputs, orders = library.call(step.forward, arguments), None
        saved = step.saved(arguments + outputs)
        if not PLAIN.issuperset(map(type, saved)):
            saved = _as_tensors(saved, arguments)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if step.constant:
            ctx.mark_non_differentiable(*[outputs[i] for i in step.constant])
        ctx.state = step, orders, step.scalars(arguments)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        step, orders, scalars = ctx.state
        key = (orders, *map(type, grads))  # an unused output's gradient is None
        if not (backward := step.backwards.get(key)):
            used = tuple(i for i in step.parts.differentiable if grads[i] is not None)
            backward = step.backwards[key] = step.derive_backward(used, orders)
        function, grads_of, results_of = backward
        values = ctx.saved_tensors + scalars + grads_of(grads)
        if function is not None:
            # A backward is a function like any other, which is all that second derivatives need.
            values += function.call(values)
        return results_of((*values, None))


# `Function.apply` is a Python wrapper that only torch.func needs, and costs microseconds a call.
_apply = super(torch.autograd.Function, Normc).apply  # type: ignore[misc]


def _new_step(function: Function, needs: tuple[bool, ...]) -> Step:
    needed = tuple(i for i, need in enumerate(needs) if need)
    return function.derived.setdefault(needs, Step(function, needed))


def _as_tensors(saved: Sequence[Any], arguments: Sequence[Any]) -> list[torch.Tensor]:
    """Copy other libraries' arrays: autograd would not notice a change to them."""
    device = next(x.device for x in arguments if isinstance(x, torch.Tensor))
    return [x if isinstance(x, torch.Tensor) else to_tensor(x, "array", device) for x in saved]
