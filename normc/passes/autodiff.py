"""Reverse-mode differentiation, from tables of rules that build ordinary IR."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from normc.errors import BadType, BadValue
from normc.ir import sizes
from normc.ir.dtypes import ARITHMETIC, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT64, DType
from normc.ir.functions import reduce, where
from normc.ir.graph import Graph, Value, finish, reopen
from normc.ir.ops import OPS, Exact
from normc.ir.program import Node, Program
from normc.ir.sizes import Dim, Shape

# The largest float32 that rounds to a finite value of each dtype whose casts saturate.
_LAST_FINITE = {FLOAT8_E4M3: 464, FLOAT8_E5M2: 61440 - 2**-8}


def vjp(graph: Graph, wrt: str | Sequence[str] | None = None) -> Graph:
    """The graph from `graph`'s inputs and its outputs' gradients to its inputs' gradients.

    The gradient of float output i is the input `grad_i`, with underscores added if that name is
    taken. `wrt` names the inputs to differentiate by, in the order wanted; by default they are
    all the float arrays but the running statistics that `graph` updates. Nothing is updated here.
    """
    program = finish(graph)
    chosen = _chosen(program, wrt)
    backward = reopen(program, f"{program.name}_backward")
    floats = [i for i, output in enumerate(program.outputs) if output.node.dtype.is_float]
    found = pullback(backward, program, floats, chosen)
    for node in chosen:
        gradient = found[node] if node in found else Value(backward, node)._zeros_like()
        result = round_gradient(gradient, node.dtype)._derive("layout", attr=node.name)
        backward.output(result.named(gradient_name(node, backward)))
    return backward


def gradient_name(node: Node, backward: Graph) -> str:
    return unused_name(f"grad_{node.name}", backward._inputs)


def round_gradient(g: Value, dtype: DType) -> Value:
    """`g` in `dtype`. It overflows rather than saturates, since loss scaling looks for that."""
    if dtype in _LAST_FINITE:
        g = where(abs(g) > Exact(_LAST_FINITE[dtype]), g * Exact(math.inf), g)
    return g.astype(dtype)


def _chosen(program: Program, wrt: str | Sequence[str] | None) -> list[Node]:
    floats = {node.name: node for node in program.arrays if node.dtype.is_float}
    if not floats:
        raise BadValue("graph: it has no float array inputs, so it has no gradients")
    if wrt is None:
        updated = {state for state, _ in program.updates}
        return [node for node in floats.values() if node not in updated]
    names = [wrt] if isinstance(wrt, str) else wrt
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise BadType(f"wrt: got {wrt!r}, expected an input's name or a list of names")
    if not names or len(set(names)) < len(names) or not floats.keys() >= set(names):
        raise BadValue(
            f"wrt: got {wrt!r}, expected one or more of the float array inputs "
            f"{', '.join(map(repr, floats))}, each at most once"
        )
    return [floats[name] for name in names]


def unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def varying(program: Program, wrt: Iterable[Node]) -> set[Node]:
    """The nodes from which a gradient can flow to one of `wrt`."""
    nodes = set(wrt)
    for node in program.nodes:
        if node.dtype.is_float and not nodes.isdisjoint(node.args):
            nodes.add(node)
    return nodes


def pullback(
    graph: Graph, program: Program, outputs: Iterable[int], wrt: Sequence[Node]
) -> dict[Node, Value]:
    """Add to `graph`, which holds `program`, an input for the gradient of each of `outputs`.

    Returns the unrounded gradients of those of `wrt` that these outputs depend on.
    """
    wanted = varying(program, wrt)
    means = {(n.args[0], n.attr): n for n in program.nodes if n.op == "mean"}
    gradients: dict[Node, Value] = {}

    def add(node: Node, g: Value) -> None:
        g = _unbroadcast(g, node.shape)
        g = g._retype(FLOAT64) if node.dtype is FLOAT64 else g
        with graph._builtin():  # the user wrote no such sum, so it need not prevent contraction
            gradients[node] = gradients[node] + g if node in gradients else g

    for i in outputs:
        node = program.outputs[i].node
        name = unused_name(f"grad_{i}", graph._inputs)
        given = graph._declare(Node("input", (), node.shape, node.dtype, name=name))
        add(node, given._retype(node.dtype.held))
    for node in reversed(program.nodes):
        if node.args and node in gradients and node in wanted:
            operands = _operands(graph, node, means)
            rules = OPS[node.op].gradients if node.op in OPS else (RULES[node.op],)
            for arg, rule in zip(node.args, rules, strict=False):
                if rule and arg in wanted:
                    with graph._builtin(node.builtin):
                        add(arg, rule(gradients[node], Value(graph, node), *operands))
    return {node: gradients[node] for node in wrt if node in gradients}


def _operands(graph: Graph, node: Node, means: Mapping[tuple[Node, object], Node]) -> list[Value]:
    """What the node's rules are given: its operands, in the precision that it read them in."""

    def read(arg: Node, dtype: DType) -> Value:
        ready = (
            arg.weak or arg.dtype is dtype or (arg.dtype in ARITHMETIC and arg.dtype.held is dtype)
        )
        return Value(graph, arg) if ready else Value(graph, arg)._retype(dtype)

    operands = list(map(read, node.args, node.operand_types()))
    if node.op == "var":  # the program's own mean, if it has one, is a statistic that can be saved
        known = means.get((node.args[0], node.attr))
        operands.append(Value(graph, known) if known else _mean(operands[0], node.attr))
    return operands


def _unbroadcast(g: Value, shape: Shape) -> Value:
    padded = (1,) * (g.ndim - len(shape)) + shape
    axes = [i for i, size in enumerate(g._node.shape) if size != padded[i]]
    return (reduce("sum", g, axes, True) if axes else g)._derive("reshape", shape)


def _mean(x: Value, axes: Sequence[int]) -> Value:
    return reduce("mean", x, axes, True)


def _count(y: Value, x: Value) -> Dim:
    return sizes.product(x._node.shape[i] for i in y._node.attr)


def _max_gradient(g: Value, y: Value, x: Value) -> Value:
    # Not `x == y`: autograd would save y and recompute x, and a last bit's difference between
    # two kernels would leave no winner.
    winners = (x == x._derive("max", y._node.shape, y._node.attr))._retype(g._node.dtype)
    return g / reduce("sum", winners, y._node.attr, True) * winners


def _normalize_gradient(
    g: Value, xhat: Value, x: Value, rstd: Value, mean: Value | None = None
) -> Value:
    centered = g if mean is None else g - _mean(g, xhat._node.attr)
    return rstd * (centered - xhat * _mean(g * xhat, xhat._node.attr))


def _permute_gradient(g: Value, y: Value, x: Value) -> Value:
    return g.permute([y._node.attr.index(i) for i in range(x.ndim)])


# The gradient of a structural node's first operand, from the same arguments as in `OPS`.
RULES: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("cast", "retype", "layout", "broadcast"), lambda g, y, x: g),
    "reshape": lambda g, y, x: g._derive("reshape", x._node.shape),
    "permute": _permute_gradient,
    "slice": lambda g, y, x: g._derive("pad", x._node.shape, y._node.attr),
    "pad": lambda g, y, x: g._derive("slice", x._node.shape, y._node.attr),
    "sum": lambda g, y, x: g._derive("broadcast", x._node.shape),
    "mean": lambda g, y, x: (g / _count(y, x))._derive("broadcast", x._node.shape),
    "var": lambda g, y, x, mean: g / _count(y, x) * 2 * (x - mean),
    "max": _max_gradient,
    "normalize": _normalize_gradient,
}
