"""Elementwise ops that users define. Each joins `OPS` under its name and a digest of its C.

So an op with another expression is another op, and no cache can take one for the other.
"""

from __future__ import annotations

import hashlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from normc.errors import BadType, BadValue
from normc.ir import c_expressions
from normc.ir.custom_gradients import call_with_rule
from normc.ir.functions import graph_of
from normc.ir.graph import Value
from normc.ir.ops import OPS, Definition, Op
from normc.ir.program import LEAVES
from normc.ir.structural import STRUCTURAL

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_DIGITS = 12  # of the digest


def register(
    name: str,
    numpy: Callable[..., Any],
    c: str,
    gradient: Callable[..., Any] | None,
    torch: Callable[..., Any] | None,
) -> str:
    """Check a definition, add it to `OPS`, and give its key there."""
    for what, text in (("name", name), ("c", c)):
        if not isinstance(text, str):
            raise BadType(f"define_op: {what}: got {type(text).__name__}, expected a str")
    if not _NAME.fullmatch(name):
        raise BadValue(f"define_op: name: got {name!r}, expected an ASCII name such as snake_2")
    if name in (*OPS, *STRUCTURAL, *LEAVES):
        raise BadValue(f"define_op: name: got {name!r}, which is a built-in op; expected another")
    operands = _operands(name, numpy)
    _check_takes(f"{name}: gradient", gradient, ("g", "y", *operands))
    _check_takes(f"{name}: torch", torch, operands)
    expression = c_expressions.parse(c, operands, f"{name}: c")

    def meaning(np: Any, *arrays: Any) -> Any:
        return np.broadcast_to(numpy(*arrays), np.broadcast_shapes(*(x.shape for x in arrays)))

    def no_gradient(*_: object) -> NoReturn:
        raise BadValue(f"{name}: it has no gradient; give define_op one, or use stop_gradient")

    # Saved programs hold this key, so how it is made must not change.
    digest = hashlib.sha256(f"{','.join(operands)}:{''.join(c.split())}".encode()).hexdigest()
    key, count = f"{name}_{digest[:_DIGITS]}", len(operands)
    OPS[key] = Op(
        key,
        meaning,
        f"{key}({', '.join(['{}'] * count)})",
        (no_gradient,) * count,
        definition=Definition(name, numpy.__module__, operands, expression, torch),
    )
    return key


def _operands(name: str, numpy: object) -> tuple[str, ...]:
    parameters = inspect.signature(numpy).parameters.values() if inspect.isfunction(numpy) else []
    plain = (p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
    if not parameters or not all(plain):
        raise BadType(
            f"{name}: numpy: got {numpy!r}, expected a Python function with a parameter for each "
            "operand and no defaults, such as `lambda x: np.sinh(x)`"
        )
    for parameter in parameters:
        if not _NAME.fullmatch(parameter.name) or parameter.name in c_expressions.FUNCTIONS:
            raise BadValue(
                f"{name}: numpy: got the parameter {parameter.name!r}, expected an ASCII name that "
                "starts with a letter and is not that of a C function"
            )
    return tuple(parameter.name for parameter in parameters)


def _check_takes(what: str, function: Any, names: Sequence[str]) -> None:
    if function is None:
        return
    try:
        inspect.signature(function).bind(*names)
    except ValueError:  # torch's own functions have no signature
        pass
    except TypeError:
        raise BadType(
            f"{what}: got {function!r}, expected a function of ({', '.join(names)})"
        ) from None


def call_op(
    key: str, gradient: Callable[..., Any] | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Value:
    definition = OPS[key].definition
    assert definition is not None
    name, names = definition.name, definition.operands
    if len(args) + len(kwargs) != len(names) or kwargs.keys() != {*names[len(args) :]}:
        got = ", ".join([f"{len(args)} by position", *(f"{keyword}=" for keyword in kwargs)])
        raise BadType(f"{name}: expected the operands ({', '.join(names)}), got {got}")
    operands = [*args, *(kwargs[keyword] for keyword in names[len(args) :])]
    graph = graph_of(name, *operands)
    values = [graph._operand(x, name) for x in operands]
    apply = partial(graph._apply, key)
    return call_with_rule(name, apply, gradient, values, {}) if gradient else apply(*values)
