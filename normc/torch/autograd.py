"""The bridge to torch's autograd: a compiled function as one node of its graph.

A `Step` settles what forward saves, which backward runs, and where each gradient is found. It runs
its programs at once; torch.compile's subclass runs them as operators instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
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
from normc.torch.modes import is_observed
from normc.torch.tensors import PLAIN, refuse_jit_trace

Orders: TypeAlias = tuple[tuple[int, ...] | None, ...] | None
"""The memory order of each needed gradient, with None for contiguous, or () if all of them are.

None in place of the tuple lets each gradient follow the saved tensors, however they are laid out.
"""

_order = lru_cache(maxsize=1024)(memory_order)
_is_contiguous = torch.Tensor.is_contiguous


def call(function: Function, arguments: Sequence[Any], scan: Scan | None = None) -> tuple[Any, ...]:
    """The outputs of `function`, seen by autograd and any tracer. Scalars are given as floats."""
    if is_observed():
        refuse_jit_trace(function.program.name)
        if not needing_grad(arguments):
            return library.call(function, arguments)
        scan = None
    if function.program.writes and (results := _call_with_writes(function, arguments)) is not None:
        return results
    apply = Normc.apply if torch._C._are_functorch_transforms_active() else _apply
    return apply(*arguments, (function, scan))[: len(function.program.outputs)]


def _call_with_writes(function: Function, arguments: Sequence[Any]) -> tuple[Any, ...] | None:
    """None if autograd need not follow them."""
    key = "writes", needing_grad(arguments)
    if key not in function.autograd_cache:
        found = writes.functional(function.program, key[1])
        function.autograd_cache[key] = found and (found, function.derive(found.program))
    if not (known := function.autograd_cache[key]):
        return None
    function.check_writes(arguments)
    return known[0].call(partial(call, known[1]), arguments)


def needing_grad(arguments: Sequence[Any]) -> tuple[int, ...]:
    """The places of the arguments for which autograd would want a gradient."""
    if not torch.is_grad_enabled():
        return ()
    return tuple([i for i, x in enumerate(arguments) if getattr(x, "requires_grad", False)])


class Backward(NamedTuple):
    """How the inputs' gradients follow from those of the outputs `used`."""

    used: tuple[int, ...]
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
        places = [-1 if i is None else i for i in (*derived.gradients, None)]
        return Backward(used, function, picker(used), picker(places))

    # A subclass that runs programs in another way replaces these three.

    def orders(self, arguments: Sequence[Any]) -> Orders:
        """A gradient is laid out like its input."""
        inputs = self.needed(arguments)
        if all(map(_is_contiguous, inputs)):
            return ()
        return tuple([None if x.is_contiguous() else _order(x.shape, x.stride()) for x in inputs])

    def run_forward(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        if is_observed():
            return library.call(self.forward, arguments)
        return self.forward.run(arguments)

    def run_backward(
        self, function: Function, used: tuple[int, ...], arguments: Sequence[Any]
    ) -> tuple[Any, ...]:
        """A backward is a function like any other, which is all that second derivatives need."""
        if is_observed() or needing_grad(arguments):
            return call(function, arguments)
        return function.run(arguments)


class Normc(torch.autograd.Function):
    """Takes a function's arguments, and then a step, or the function with the arguments' scan if
    its kernels may be launched at once. The class names `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        arguments, step = given[:-1], given[-1]
        scan = None
        if type(step) is tuple:  # autograd knows the needs, which are slow to find here
            (function, scan), needs = step, ctx.needs_input_grad
            step = function.autograd_cache.get(needs) or _new_step(function, needs)
        outputs = step.forward.run(arguments, scan) if scan else step.run_forward(arguments)
        saved = step.saved(arguments + outputs)
        if not PLAIN.issuperset(map(type, saved)):
            saved = _as_tensors(saved, arguments)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if step.constant:
            ctx.mark_non_differentiable(*[outputs[i] for i in step.constant])
        ctx.state = step, step.orders(arguments), step.scalars(arguments)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        step, orders, scalars = ctx.state
        key = (orders, *map(type, grads))  # an unused output's gradient is None
        if not (backward := step.backwards.get(key)):
            used = tuple(i for i in step.parts.differentiable if grads[i] is not None)
            backward = step.backwards[key] = step.derive_backward(used, orders)
        used, function, grads_of, results_of = backward
        values = ctx.saved_tensors + scalars + grads_of(grads)
        if function is not None:
            values += step.run_backward(function, used, values)
        return results_of((*values, None))


# `Function.apply` is a Python wrapper that only torch.func needs, and costs microseconds a call.
_apply = super(torch.autograd.Function, Normc).apply  # type: ignore[misc]


def _new_step(function: Function, needs: tuple[bool, ...]) -> Step:
    needed = tuple(i for i, need in enumerate(needs) if need)
    return function.autograd_cache.setdefault(needs, Step(function, needed))


def _as_tensors(saved: Sequence[Any], arguments: Sequence[Any]) -> list[torch.Tensor]:
    """Copy other libraries' arrays: autograd would not notice a change to them."""
    device = next(x.device for x in arguments if isinstance(x, torch.Tensor))
    return [x if isinstance(x, torch.Tensor) else to_tensor(x, "array", device) for x in saved]
