"""Running a compiled function as one node of torch's autograd graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol, TypeAlias
from weakref import WeakKeyDictionary

import torch

from normc.errors import BadValue
from normc.ir.layout import memory_order
from normc.ir.program import Program
from normc.passes.partition import Partition, partition

_Orders: TypeAlias = tuple[tuple[int, ...] | None, ...]


class Compiled(Protocol):
    """What autograd needs of a compiled function."""

    @property
    def _program(self) -> Program: ...

    def _derive(self, program: Program) -> Compiled: ...

    def _run(self, arguments: Sequence[Any]) -> tuple[Any, ...]: ...


_Backward: TypeAlias = tuple[Compiled | None, tuple[int | None, ...]]


@dataclass(frozen=True)
class _Step:
    """A function's forward for one set of needed gradients, and the backwards that go with it."""

    parts: Partition
    forward: Compiled
    constant: tuple[int, ...]  # the outputs that pass on no gradient
    backwards: dict[tuple[tuple[int, ...], _Orders], _Backward] = field(default_factory=dict)

    def backward(self, used: tuple[int, ...], orders: _Orders) -> _Backward:
        found = self.backwards.get((used, orders))
        if found is None:
            step = self.parts.backward(used, orders)
            function = self.forward._derive(step.program) if step.program.outputs else None
            found = self.backwards[used, orders] = (function, step.gradients)
        return found


_steps: WeakKeyDictionary[Compiled, dict[tuple[bool, ...], _Step]] = WeakKeyDictionary()
_order = lru_cache(maxsize=1024)(memory_order)


def call(function: Compiled, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The outputs of `function`, recorded for autograd. Scalars are given as floats."""
    apply = Normc.apply if torch._C._are_functorch_transforms_active() else _apply
    return apply(*arguments, function)[: len(function._program.outputs)]


def _prepare(function: Compiled, needs: tuple[bool, ...]) -> _Step:
    program = function._program
    needed = [i for i, need in enumerate(needs) if need]
    for state, _ in program.updates:
        if needs[program.inputs.index(state)]:
            raise BadValue(
                f"{state.name}: got a tensor that requires grad, expected one that does not, "
                "since a running statistic is updated in place"
            )
    parts = partition(program, needed)
    constant = tuple(i for i in range(len(parts.forward.outputs)) if i not in parts.differentiable)
    step = _Step(parts, function._derive(parts.forward), constant)
    return _steps.setdefault(function, {}).setdefault(needs, step)


class Normc(torch.autograd.Function):
    """Takes a function's arguments and then the function. Its name shows in `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        arguments, function, needs = given[:-1], given[-1], ctx.needs_input_grad
        step = _steps.get(function, {}).get(needs) or _prepare(function, needs)
        parts = step.parts
        outputs = step.forward._run(arguments)
        values = arguments + outputs
        kept = [values[i] for i in parts.saved + parts.scalars]
        # Floats, and arrays of other libraries, are not autograd's to keep.
        others = [x for x in kept if not isinstance(x, torch.Tensor)]
        if others:
            kept = [x if isinstance(x, torch.Tensor) else None for x in kept]
        ctx.save_for_backward(*kept)
        ctx.set_materialize_grads(False)
        if step.constant:
            ctx.mark_non_differentiable(*[outputs[i] for i in step.constant])
        wanted = [arguments[i] for i in parts.needed]
        orders = [None if x.is_contiguous() else _order(x.shape, x.stride()) for x in wanted]
        ctx.state = step, tuple(orders), others
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        step, orders, others = ctx.state
        used = tuple([i for i in step.parts.differentiable if given[i] is not None])
        function, places = step.backward(used, orders)
        values = (*ctx.saved_tensors, *[given[i] for i in used])
        if others:
            rest = iter(others)
            values = tuple([next(rest) if x is None else x for x in values])
        if function is not None:
            recorded = torch.is_grad_enabled() and any(
                getattr(value, "requires_grad", False) for value in values
            )
            values += call(function, values) if recorded else function._run(values)
        return (*[None if i is None else values[i] for i in places], None)


# `Function.apply` is a Python wrapper that only torch.func needs, and costs microseconds a call.
_apply = super(torch.autograd.Function, Normc).apply  # type: ignore[misc]
