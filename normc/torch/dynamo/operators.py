"""Programs as torch operators, with the fake kernels and autograd that torch.compile traces.

An operator's name is a hash of its content, because Inductor's and AOTAutograd's disk caches know
operators by name alone. A cached graph calls the forward and backward operators without being
traced again, so all that it can call is registered together, before the caches are asked.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from normc.api.function import Function
from normc.api.options import Options
from normc.compiler.plan_cache import fingerprint
from normc.ir import sizes
from normc.ir.layout import memory_order, output_strides
from normc.ir.program import Output, Program
from normc.passes.partition import Backward, partition
from normc.runtime import forking
from normc.torch.dynamo import inductor
from normc.torch.dynamo.nodes import hint

_LIBRARY = torch.library.Library("normc", "FRAGMENT")
_LOCK = forking.lock()
_STEPS: dict[str, _Step] = {}


def operator_for(program: Program, options: Options, needed: Sequence[int]) -> Any:
    """An operator that takes `program`'s inputs and gives a list of its outputs.

    `options` must name a target. `needed` are the inputs that are expected to want gradients.
    """
    return _step(program, options, needed).operator


def _step(program: Program, options: Options, needed: Sequence[int]) -> _Step:
    key = _digest(_describe(program), options, tuple(needed))
    with _LOCK, forking.delayed():  # a child could not finish registering an operator
        if key not in _STEPS:
            _STEPS[key] = _Step(program, options, tuple(needed))
        return _STEPS[key]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _describe(program: Program) -> object:
    """All that `program` holds: what decides its kernels, and what only its calls see."""
    floats, orders = [n.attr for n in program.floats], [out.order for out in program.outputs]
    return fingerprint(program), floats, orders, program.checks


class _Step:
    """A program's operators for one set of needed gradients."""

    def __init__(self, program: Program, options: Options, needed: tuple[int, ...]) -> None:
        self.program, self.options, self.needed = program, options, needed
        function, forward = Function(program, options), program
        content = [_describe(program), options, needed]
        if needed:
            self.parts = partition(program, needed)
            forward = self.parts.forward
            function = function.derive(forward)
            self.gradients = functools.cache(functools.partial(self._gradients, function))
            everything = sum(1 << i for i in self.parts.differentiable)
            content += [_describe(forward), _describe(self.gradients(everything)[0].program)]
        name = f"{program.name}_{_digest(*content)}"
        written = [state for state, _ in program.updates]
        kinds = [
            f"Tensor(s{i}!)" if node in written else "Tensor" if node.op == "input" else "float"
            for i, node in enumerate(program.inputs)
        ]
        parameters = ", ".join(f"{kind} a{i}" for i, kind in enumerate(kinds))
        # Functionalization takes an operator that writes only if its results are no list.
        returns = ", ".join(["Tensor"] * len(forward.outputs))
        run, single = function.run, len(forward.outputs) == 1
        self._forward = _kernel(
            f"{name}_forward({parameters}) -> ({returns})",
            (lambda *args: run(args)[0]) if single else (lambda *args: run(args) or None),
            lambda *args: _fake(forward, args)[0] if single else _fake(forward, args) or None,
        )
        if needed:
            self.backward = _kernel(
                f"{name}_backward(int used, Tensor[] saved, float[] scalars, Tensor[] grads)"
                " -> Tensor[]",
                lambda used, saved, scalars, grads: self.gradients(used)[1].run(
                    saved + scalars + grads
                ),
                lambda used, saved, scalars, grads: list(
                    _fake(self.gradients(used)[0].program, [*saved, *scalars, *grads])
                ),
            )
        _LIBRARY.define(f"{name}({parameters}) -> Tensor[]")
        _LIBRARY.impl(name, self._call, "CompositeImplicitAutograd")
        self.operator = getattr(torch.ops.normc, name).default

    def forward(self, args: Sequence[Any]) -> tuple[Any, ...]:
        results = self._forward(*args)
        return (results,) if isinstance(results, torch.Tensor) else tuple(results or ())

    def _call(self, *args: Any) -> list[Any]:
        wanted = [i for i, x in enumerate(args) if getattr(x, "requires_grad", False)]
        if not wanted or not torch.is_grad_enabled():
            results = self.forward(args)
        else:
            covered = set(wanted) <= set(self.needed)
            step = self if covered else _step(self.program, self.options, wanted)
            results = _Differentiable.apply(*args, step)
        return list(results[: len(self.program.outputs)])

    def _gradients(self, forward: Function, used: int) -> tuple[Backward, Any]:
        """The backward for the outputs whose bits are set in `used`."""
        step = self.parts.backward([i for i in self.parts.differentiable if used >> i & 1])
        # Inductor picks layouts after tracing, so a gradient follows the saved input as it comes.
        free = tuple(Output(output.node) for output in step.program.outputs)
        step = replace(step, program=replace(step.program, outputs=free))
        return step, forward.derive(step.program) if free else None


class _Differentiable(torch.autograd.Function):
    """Runs only while AOTAutograd traces, which leaves the two kernels' operators in its graphs."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        *args, step = given
        outputs, parts = step.forward(args), step.parts
        ctx.save_for_backward(*[(*args, *outputs)[i] for i in parts.saved])
        ctx.set_materialize_grads(False)
        constant = [y for i, y in enumerate(outputs) if i not in parts.differentiable]
        ctx.mark_non_differentiable(*constant)
        ctx.step, ctx.scalars = step, [args[i] for i in parts.scalars]
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        used = [i for i in ctx.step.parts.differentiable if given[i] is not None]
        bits, grads = sum(1 << i for i in used), [given[i] for i in used]
        step, function = ctx.step.gradients(bits)
        saved = list(ctx.saved_tensors)
        values = [*saved, *ctx.scalars, *grads]
        values += ctx.step.backward(bits, saved, ctx.scalars, grads) if function else []
        return (*[None if i is None else values[i] for i in step.gradients], None)


def _kernel(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`Library.impl` costs a third of `custom_op`'s host time a call."""
    # Without the tag, Inductor puts a transposing copy on each side when it changes layouts.
    name = _LIBRARY.define(schema, tags=(torch.Tag.flexible_layout,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"normc::{name}", fake, lib=_LIBRARY)
    operator = getattr(torch.ops.normc, name).default
    inductor.register(operator, run)
    return operator


def _fake(program: Program, args: Sequence[Any]) -> tuple[Any, ...]:
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    values = _symbols(program, tensors)
    return tuple(
        torch.empty_permuted(
            [_evaluate(dim, values) for dim in output.node.shape],
            order,
            dtype=getattr(torch, output.node.dtype.name),
            device=tensors[0].device,
        )
        for output, order in zip(program.outputs, output_orders(program, tensors), strict=True)
    )


def output_orders(program: Program, tensors: Sequence[torch.Tensor]) -> list[tuple[int, ...]]:
    """The memory order that each output will have, for these (fake) tensors."""
    values = {name: hint(size) for name, size in _symbols(program, tensors).items()}
    strides = output_strides(program, [[hint(s) for s in x.stride()] for x in tensors], values)
    return [
        memory_order([sizes.evaluate(dim, values) for dim in output.node.shape], steps)
        for output, steps in zip(program.outputs, strides, strict=True)
    ]


def _symbols(program: Program, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for node, tensor in zip(program.arrays, tensors, strict=True):
        for dim, size in zip(node.shape, tensor.shape, strict=True):
            if isinstance(dim, sizes.Size) and len(dim.symbols) == 1:
                values.setdefault(
                    dim.symbols[0], size * dim.factor.denominator // dim.factor.numerator
                )
    return values


def _evaluate(dim: sizes.Dim, values: dict[str, Any]) -> Any:
    """As `sizes.evaluate`, whose test for a whole number would add a guard."""
    factor, product = sizes.factor(dim), math.prod(values[s] for s in sizes.symbols(dim))
    return product * factor.numerator // factor.denominator
