"""`define_op` and `custom_gradient`.

Each returns a plain closure, so that `watching` follows it to the state that a rule reads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from normc.api.tracing import name_of
from normc.errors import BadType
from normc.ir.custom_gradients import call_with_rule
from normc.ir.graph import Value
from normc.ir.user_ops import call_op, register

_Traced = Callable[..., Value]


def define_op(
    name: str,
    *,
    numpy: Callable[..., Any],
    c: str,
    gradient: Callable[..., Any] | None = None,
    torch: Callable[..., Any] | None = None,
) -> _Traced:
    """Define an elementwise op, and return the function that applies it to traced values.

    `numpy` is its meaning, and its parameters name the operands. `c` is a C expression of those
    names. `gradient(g, y, *operands)` returns each operand's gradient, from the result `y` and its
    gradient `g`. `torch` is the op on tensors, for where normc's kernels cannot run.
    """
    key = register(name, numpy, c, gradient, torch)

    @functools.wraps(numpy, updated=())
    def op(*args: Any, **kwargs: Any) -> Value:
        return call_op(key, gradient, args, kwargs)

    op.__name__ = op.__qualname__ = name
    return op


def custom_gradient(rule: Callable[..., Any]) -> Callable[[_Traced], _Traced]:
    """A decorator that gives a function of traced values the gradient `rule`.

    `rule(g, y, *args, **kwargs)` takes the result's gradient, the result and the function's
    arguments. It returns a gradient, or None, for each argument that was given by position.
    """
    if not callable(rule):
        raise BadType(f"custom_gradient: got {type(rule).__name__}, expected a function")

    def decorate(function: _Traced) -> _Traced:
        if not callable(function):
            raise BadType(
                f"custom_gradient: got a {type(function).__name__} to decorate, expected a "
                "function: write `@normc.custom_gradient(rule)`"
            )
        name = name_of(function)

        @functools.wraps(function, updated=())
        def call(*args: Any, **kwargs: Any) -> Value:
            return call_with_rule(name, function, rule, args, kwargs)

        return call

    return decorate
