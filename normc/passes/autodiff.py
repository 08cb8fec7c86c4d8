"""Reverse-mode differentiation, from each op's rules, which build ordinary IR."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence

from normc.errors import BadType, BadValue
from normc.ir.dtypes import ARITHMETIC, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT64, INTEGERS, DType
from normc.ir.functions import where
from normc.ir.graph import Graph, Value, reopen
from normc.ir.ops import OPS, Exact
from normc.ir.program import CUSTOM_GRADIENT, Node, Program
from normc.ir.sizes import Shape
from normc.ir.structural import REDUCTIONS, STRUCTURAL
from normc.passes.rules import applied

# The largest float32 that rounds to a finite value of each dtype whose casts saturate.
_LAST_FINITE = {FLOAT8_E4M3: 464, FLOAT8_E5M2: 61440 - 2**-8}
_WIDENED = (*ARITHMETIC, *INTEGERS)  # any op reads these in the type that holds them


def backward_graph(program: Program, wrt: str | Sequence[str] | None) -> Graph:
    """What `normc.vjp` gives."""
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
        if chosen := [node for node in floats.values() if node not in program.running_statistics]:
            return chosen
        raise BadValue("graph: its only float inputs are running statistics; name them in wrt")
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
        stops = node.op in STRUCTURAL and not STRUCTURAL[node.op].is_differentiable
        if node.dtype.is_float and not stops and not nodes.isdisjoint(node.args):
            nodes.add(node)
    return nodes


def pullback(
    graph: Graph, program: Program, outputs: Iterable[int], wrt: Sequence[Node]
) -> dict[Node, Value]:
    """Add to `graph`, which holds `program`, an input for the gradient of each of `outputs`.

    Returns the unrounded gradients of those of `wrt` that these outputs depend on.
    """
    wanted = varying(program, wrt)
    reductions: dict[object, Node] = {
        (n.op, n.args, n.attr): n for n in program.nodes if n.op in REDUCTIONS
    }
    gradients: dict[Node, Value] = {}

    def add(node: Node, g: Value) -> None:
        g = _unbroadcast(g, node.shape)
        g = g._retype(FLOAT64) if node.dtype is FLOAT64 else g
        with graph._builtin():  # the user wrote no such sum, so it need not prevent contraction
            gradients[node] = gradients[node] + g if node in gradients else g

    for i in outputs:
        graph._origin = node = program.outputs[i].node
        name = unused_name(f"grad_{i}", graph._inputs)
        given = graph._declare(Node("input", (), node.shape, node.dtype, name=name))
        add(node, given._retype(node.dtype.held))
    for node in reversed(program.nodes):
        graph._origin = node
        if node.op == CUSTOM_GRADIENT and node in gradients and node in wanted:
            if node.args[0] in wanted:
                raise BadValue(
                    f"{node.name}: it reads a value that needs a gradient, which its rule does not "
                    "give. Pass that value by position, or through stop_gradient. A rule that "
                    "calls its own function gives only the first few derivatives."
                )
            for arg, g in applied(program, node, gradients[node]):
                if arg in wanted:
                    add(arg, g)
        elif node.args and node in gradients and node in wanted:
            operands = _operands(graph, node, reductions)
            rules = (
                OPS[node.op].gradients if node.op in OPS else STRUCTURAL[node.op].gradients(node)
            )
            for arg, rule in zip(node.args, rules, strict=False):
                if not rule or arg not in wanted:
                    continue
                g, total = gradients[node], gradients.get(arg)
                merges = total is not None and node.op in STRUCTURAL
                with graph._builtin(node.builtin):
                    merged = STRUCTURAL[node.op].added_to(total, g, node) if merges else None
                    if merged is None:
                        add(arg, rule(g, Value(graph, node), *operands))
                    else:
                        gradients[arg] = merged
    return {node: gradients[node] for node in wrt if node in gradients}


def _operands(graph: Graph, node: Node, reductions: Mapping[object, Node]) -> list[Value]:
    """What the node's rules are given: its operands, in the precision that it read them in."""

    def read(arg: Node, dtype: DType) -> Value:
        ready = (
            arg.weak or arg.dtype is dtype or (arg.dtype in _WIDENED and arg.dtype.held is dtype)
        )
        return Value(graph, arg) if ready else Value(graph, arg)._retype(dtype)

    operands = list(map(read, node.args, node.operand_types()))
    if node.op in STRUCTURAL and (op := STRUCTURAL[node.op].companion):
        # The program's own, if it has one, is a statistic that can be saved.
        known = reductions.get((op, node.args, node.attr))
        operands.append(Value(graph, known) if known else operands[0]._reduce(op, node.attr))
    return operands


def _unbroadcast(g: Value, shape: Shape) -> Value:
    padded = (1,) * (g.ndim - len(shape)) + shape
    axes = [i for i, size in enumerate(g._node.shape) if size != padded[i]]
    return (g._reduce("sum", axes) if axes else g)._reshape(shape)
