"""A program as JSON's values. Users store these, so the names and meanings of ops must last."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

from normc.ir.dtypes import as_dtype
from normc.ir.program import Check, Node, Output, Program
from normc.ir.sizes import Ceiling, Size, Sum
from normc.ir.verify import verify

_NAMING = ("layout", "detach")  # the ops whose `attr` may be a str
_CROSSING = ("all_to_all", "normalize_counted")  # those whose `attr` may name a process group
# What each stored `attr` of these ops says of a negative index.
_NEGATIVES = {
    "gather": {None: "wraps", False: "fails"},
    "scatter": {None: "skips", True: "wraps", False: "fails"},
}


def to_plain(program: Program) -> dict[str, Any]:
    """Nodes refer to each other by their places in "nodes"."""
    place = {node: i for i, node in enumerate(dict.fromkeys((*program.inputs, *program.nodes)))}
    return {
        "name": program.name,
        "nodes": [
            [
                *(n.op, [place[arg] for arg in n.args], _plain(n.shape), n.dtype.name),
                *(_plain_attr(n), n.name, n.weak, n.builtin, n.given_name),
            ]
            for n in place
        ],
        "inputs": len(program.inputs),
        "live": [place[node] for node in program.nodes],
        "outputs": [
            [place[out.node], _plain(out.order), out.name, _plain(out.rows)]
            for out in program.outputs
        ],
        "updates": [[place[state], place[new]] for state, new in program.updates],
        "checks": [
            [_plain(check.size), check.refused.start, check.refused.stop, check.message]
            for check in program.checks
        ],
        "batch_invariant": program.batch_invariant,
    }


def from_plain(fields: dict[str, Any]) -> Program:
    """Damaged fields raise one of Python's usual errors, or normc's."""
    nodes: list[Node] = []
    for op, args, shape, dtype, attr, *rest in fields["nodes"]:
        operands = tuple(nodes[i] for i in args)
        nodes.append(Node(op, operands, _value(shape), as_dtype(dtype), _attr(op, attr), *rest))
    outputs = (
        Output(nodes[i], order if isinstance(order, str) else _value(order), name, _value(rows))
        for i, order, name, rows in fields["outputs"]
    )
    program = Program(
        tuple(nodes[: fields["inputs"]]),
        tuple(nodes[i] for i in fields["live"]),
        tuple(outputs),
        tuple((nodes[state], nodes[new]) for state, new in fields["updates"]),
        tuple(Check(_value(n), range(low, end), text) for n, low, end, text in fields["checks"]),
        fields["name"],
        fields["batch_invariant"],
    )
    verify(program)
    return program


def _plain_attr(node: Node) -> Any:
    if node.op in _NEGATIVES:
        return next(plain for plain, means in _NEGATIVES[node.op].items() if means == node.attr)
    return _plain(node.attr)


def _attr(op: str, plain: Any) -> Any:
    if op in _NEGATIVES:
        return _NEGATIVES[op][plain]
    return plain if op in _NAMING and isinstance(plain, str) else _value(plain, op in _CROSSING)


def _plain(value: Any) -> Any:
    match value:
        case tuple():
            return [*map(_plain, value)]
        case float():  # JSON has no infinity
            return {"float": value.hex()}
        case Size(factor, symbols):
            return {"size": [factor.numerator, factor.denominator, _plain(symbols)]}
        case Sum(terms):
            return {"sum": _plain(terms)}
        case Ceiling(top, bottom):
            return {"ceiling": [_plain(top), bottom]}
    return value


def _value(plain: Any, names: bool = False) -> Any:
    match plain:
        case None | int():
            return plain
        case str() if names:
            return plain
        case list():
            return tuple(_value(item, names) for item in plain)
        case {"float": str(digits)}:
            return float.fromhex(digits)
        case {"size": [int(top), int(bottom), list(parts)]}:
            symbols = (part if isinstance(part, str) else _value(part) for part in parts)
            return Size(Fraction(top, bottom), tuple(symbols))
        case {"sum": list(terms)}:
            return Sum(_value(terms))
        case {"ceiling": [top, int(bottom)]}:
            return Ceiling(_value(top), bottom)
    raise ValueError(f"{plain!r} is no number or size")
