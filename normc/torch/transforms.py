"""`torch.func` and forward-mode gradients. Each rule derives another program, and calls that.

So the transforms nest, and each level still runs fused kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from normc.api.function import Function
from normc.passes import derivatives
from normc.passes.autodiff import varying
from normc.passes.batching import batched
from normc.torch import aten, private


def call(function: Function, arguments: Sequence[Any]) -> Sequence[Any]:
    """`function` has no updates."""
    # Functionalization has no rule for any `autograd.Function`.
    if any(level.key().name == "Functionalize" for level in private.transform_stack() or ()):
        return aten.run(function.program, arguments)
    results: tuple[Any, ...] = Transformed.apply(function, *arguments)
    return results


def _present(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(i for i, value in enumerate(values) if value is not None)


class Transformed(torch.autograd.Function):
    """Takes a function and its arguments. torch peels one transform off them at a time."""

    @staticmethod
    def forward(function: Function, *arguments: Any) -> tuple[Any, ...]:
        return function.call(arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.function, *arguments = inputs
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        ctx.scalars = [None if isinstance(x, Tensor) else x for x in arguments]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        program = ctx.function.program
        wanted = varying(program, (node for node in program.arrays if node.dtype.is_float))
        pairs = list(zip(program.outputs, output, strict=True))
        ctx.mark_non_differentiable(*(y for out, y in pairs if out.node not in wanted))
        ctx.zeros = [
            partial(torch.zeros, y.shape, dtype=y.dtype, device=y.device)
            if out.node in wanted
            else lambda: None
            for out, y in pairs
        ]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        needed = tuple(i for i, need in enumerate(ctx.needs_input_grad[1:]) if need)
        found = _applied(ctx, grads, derivatives.reverse, needed)
        return None, *map(found.get, range(len(ctx.scalars)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        found = _applied(ctx, tangents[1:], derivatives.forward)
        return tuple(found[i] if i in found else zeros() for i, zeros in enumerate(ctx.zeros))

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], function: Function, *arguments: Any) -> Any:
        axes = axes[1:]
        if not (found := function.transformed(batched, _present(axes))):
            run = torch.vmap(lambda *given: tuple(aten.run(function.program, given)), axes)
            return run(*arguments), (0,) * len(function.program.outputs)
        pairs = zip(arguments, axes, strict=True)
        results = found[0].call([x if axis is None else x.movedim(axis, 0) for x, axis in pairs])
        return results, tuple(0 if has_axis else None for has_axis in found[1])


def _applied(ctx: Any, given: Sequence[Any], derive: Any, *how: object) -> dict[int, Tensor]:
    """A derivative's results by their places, for the gradients or tangents that are `given`."""
    function, places = ctx.function.transformed(derive, _present(given), *how)
    if not places:
        return {}
    tensors = iter(ctx.saved_tensors)
    arguments = [next(tensors) if x is None else x for x in ctx.scalars]
    results = function.call([*arguments, *(x for x in given if x is not None)])
    return dict(zip(places, results, strict=True))
