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
from typing import Any

import torch

from normc.api.function import Function
from normc.api.options import Options
from normc.compiler.plan_cache import fingerprint
from normc.compiler.problem import from_strides
from normc.ir import sizes
from normc.ir.layout import memory_order, output_strides
from normc.ir.program import Program
from normc.runtime import forking
from normc.torch.autograd import Normc, Orders, Step, needing_grad
from normc.torch.dynamo import inductor
from normc.torch.dynamo.nodes import hint
from normc.torch.library import LIBRARY, define

_LOCK = forking.lock()
_STEPS: dict[str, _Operators] = {}
_BACKWARD = "(int[] used, Tensor[] saved, float[] scalars, Tensor[] grads) -> Tensor[]"


def operator_for(program: Program, options: Options, needed: Sequence[int]) -> Any:
    """An operator that takes `program`'s inputs and gives a list of its outputs.

    `options` must name a target. `needed` are the inputs that are expected to want gradients.
    """
    return _step(program, options, tuple(needed)).operator


def _step(program: Program, options: Options, needed: tuple[int, ...]) -> _Operators:
    key = _digest(_describe(program), options, needed)
    with _LOCK, forking.delayed():  # a child could not finish registering an operator
        if key not in _STEPS:
            _STEPS[key] = _Operators(program, options, needed)
        return _STEPS[key]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _describe(program: Program) -> object:
    """All that `program` holds: what decides its kernels, and what only its calls see."""
    layouts = [(out.order, out.rows) for out in program.outputs]
    return fingerprint(program), [n.attr for n in program.floats], layouts, program.checks


class _Operators(Step):
    """A step whose forward and backward are operators.

    Its node of autograd runs only while AOTAutograd traces, and leaves those two in the graphs.
    """

    def __init__(self, program: Program, options: Options, needed: tuple[int, ...]) -> None:
        super().__init__(Function(program, options), needed)
        self._program, self._options = program, options
        # A compiled graph has no node of autograd: it tells backward which outputs were used.
        self._backward_for = functools.cache(
            lambda *used: self.derive_backward(used, None).function
        )
        backward = self._backward_for(*self.parts.differentiable)
        derived = [_describe(f.program) for f in (self.forward, backward) if f]
        name = f"{program.name}_{_digest(_describe(program), options, needed, derived, _BACKWARD)}"
        written = [state for state, _ in program.updates]
        kinds = [
            f"Tensor(s{i}!)" if node in written else "Tensor" if node.op == "input" else "float"
            for i, node in enumerate(program.inputs)
        ]
        parameters = ", ".join(f"{kind} a{i}" for i, kind in enumerate(kinds))
        self._forward = self._define_forward(f"{name}_forward({parameters})")
        if backward:
            self._backward = self._define_backward(f"{name}_backward")
        LIBRARY.define(f"{name}({parameters}) -> Tensor[]")
        LIBRARY.impl(name, self._call, "CompositeImplicitAutograd")
        self.operator = getattr(torch.ops.normc, name).default

    def orders(self, arguments: Sequence[Any]) -> Orders:
        """Inductor picks layouts after tracing, so a gradient follows the saved input."""
        return None

    def run_forward(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        results = self._forward(*arguments)
        return (results,) if isinstance(results, torch.Tensor) else tuple(results or ())

    def run_backward(
        self, function: Function, used: tuple[int, ...], arguments: Sequence[Any]
    ) -> tuple[Any, ...]:
        start, end = len(self.parts.saved), len(arguments) - len(used)
        return tuple(self._backward(used, arguments[:start], arguments[start:end], arguments[end:]))

    def _call(self, *arguments: Any) -> list[Any]:
        if not (needed := needing_grad(arguments)):
            results = self.run_forward(arguments)
        else:
            covered = set(needed) <= set(self.parts.needed)
            step = self if covered else _step(self._program, self._options, needed)
            results = Normc.apply(*arguments, step)
        return list(results[: len(self._program.outputs)])

    def _define_forward(self, signature: str) -> Any:
        # Functionalization takes an operator that writes only if its results are no list.
        program, run = self.forward.program, self.forward.run
        returns = ", ".join(["Tensor"] * len(program.outputs))
        single = len(program.outputs) == 1
        return _define(
            f"{signature} -> ({returns})",
            lambda *args: run(args)[0] if single else run(args) or None,
            lambda *args: _fake(program, args)[0] if single else _fake(program, args) or None,
        )

    def _define_backward(self, name: str) -> Any:
        function: Any = self._backward_for
        return _define(
            name + _BACKWARD,
            lambda used, saved, scalars, grads: function(*used).run(saved + scalars + grads),
            lambda used, saved, scalars, grads: list(_fake(function(*used).program, saved + grads)),
        )


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # Without the tag, Inductor puts a transposing copy on each side when it changes layouts.
    operator = define(schema, run, tags=(torch.Tag.flexible_layout,))
    torch.library.register_fake(operator.name(), fake, lib=LIBRARY)
    inductor.register(operator, run)
    return operator


def _fake(program: Program, args: Sequence[Any]) -> tuple[Any, ...]:
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    values = _symbols(program, tensors)
    results = []
    for output, order in zip(program.outputs, output_orders(program, tensors), strict=True):
        shape = [_evaluate(dim, values) for dim in output.node.shape]
        dtype, device = getattr(torch, output.node.dtype.name), tensors[0].device
        result = torch.empty_permuted(shape, order, dtype=dtype, device=device)
        if output.rows is not None:
            shape[0] = _evaluate(output.rows, values)
            result = result.new_empty_strided(shape, result.stride())
        results.append(result)
    return tuple(results)


def output_orders(program: Program, tensors: Sequence[torch.Tensor]) -> list[tuple[int, ...]]:
    """The memory order that each output will have, for these (fake) tensors."""
    values = {name: hint(size) for name, size in _symbols(program, tensors).items()}
    strides = output_strides(program, [[hint(s) for s in x.stride()] for x in tensors], values)
    return [
        memory_order([sizes.evaluate(dim, values) for dim in output.node.shape], steps)
        for output, steps in zip(program.outputs, strides, strict=True)
    ]


def describing(
    program: Program, options: Options, tensors: Sequence[torch.Tensor]
) -> Callable[[], Function]:
    """Gives a function whose `explain` and `source` are for these (fake) tensors. It keeps none."""
    values = {name: hint(size) for name, size in _symbols(program, tensors).items()}
    strides = {slot: tuple(map(hint, x.stride())) for slot, x in enumerate(tensors)}

    def function() -> Function:
        result = Function(program, options, values)
        result._example = from_strides(program, values, strides, (), {}, None)
        return result

    return functools.cache(function)


def _symbols(program: Program, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for node, tensor in zip(program.arrays, tensors, strict=True):
        for dim, size in zip(node.shape, tensor.shape, strict=True):
            match dim:
                case sizes.Size(factor, (str(name),)):
                    values.setdefault(name, size * factor.denominator // factor.numerator)
    return values


def _evaluate(dim: sizes.Dim, values: dict[str, Any]) -> Any:
    """As `sizes.evaluate`, whose test for a whole number would add a guard."""
    factor, product = (
        sizes.factor(dim),
        math.prod(sizes.value_of(s, values) for s in sizes.symbols(dim)),
    )
    return product * factor.numerator // factor.denominator
