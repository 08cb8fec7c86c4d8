"""Splitting a program and its gradients into the forward and backward steps of autograd.

The statistics that forward saves are outputs like any other, and take gradients too. So a
backward program is an ordinary function of differentiable values, and second derivatives need
nothing more to be kept.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from normc.ir import sizes
from normc.ir.dtypes import FLOAT32, DType
from normc.ir.graph import Graph, Value, reopen
from normc.ir.program import Node, Output, Program, live
from normc.ir.structural import INVERTIBLE, NORMALIZING, REDUCTIONS, STRUCTURAL
from normc.ir.structural.statistics import FILLED
from normc.ir.verify import verify
from normc.passes.autodiff import (
    gradient_name,
    pullback,
    round_gradient,
    unused_name,
    varying,
)
from normc.passes.rules import unapplied

# What a byte costs to save. Users change outputs in place, so inputs win ties and near ties.
_COST, _OUTPUT_COST = 5, 6
_TYPICAL_SIZE = 256  # stands in for a symbolic size when costs are compared


@dataclass(frozen=True)
class Backward:
    """`program` takes the saved arrays, the scalars, then the gradients of the used outputs.

    `gradients` has an entry for each input of the forward program: None where there is no
    gradient, else an index into `(*program.inputs, *program.outputs)`. As with PyTorch's add, an
    index may repeat, or be that of an output's gradient. `program` may thus have no outputs.
    """

    program: Program
    gradients: tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Partition:
    """`forward` has the program's inputs, updates and outputs, then more outputs to be saved."""

    forward: Program
    needed: tuple[int, ...]  # the inputs that want gradients
    differentiable: tuple[int, ...]  # the outputs of `forward` that can pass them one
    saved: tuple[int, ...]  # indices into (*forward.inputs, *forward.outputs)
    scalars: tuple[int, ...]  # the inputs that are floats
    _values: tuple[Node, ...]  # the node that each saved array restores

    def backward(
        self, used: Iterable[int], orders: Sequence[tuple[int, ...] | None] | None = None
    ) -> Backward:
        """The step for gradients of the outputs `used`, which are among `differentiable`.

        `orders` gives each needed gradient's memory order, with None for contiguous.
        """
        forward = self.forward
        graph, found, seeds = _differentiate(forward, used, self.needed)
        restored = reopen(replace(forward, inputs=(), nodes=()), graph._name)
        known = dict(zip(self._values, self._restore(restored), strict=True))
        inputs = (*restored._inputs.values(), *(forward.inputs[i] for i in self.scalars), *seeds)

        places: dict[object, int] = {}
        gradients: list[int | None] = [None] * len(forward.inputs)
        results: list[Output] = []
        for i, order in zip(self.needed, orders or [None] * len(self.needed), strict=True):
            node = forward.inputs[i]
            if node not in found:
                continue
            g = found[node]._node
            given = g.args[0] if g.op == "retype" else g
            key = (g, node.dtype, order or tuple(range(len(g.shape))))
            if given in seeds and given.dtype is node.dtype:
                places[key] = inputs.index(given)
            elif key not in places:
                places[key] = len(inputs) + len(results)
                rounded = round_gradient(found[node], node.dtype)._node
                results.append(Output(rounded, key[2], gradient_name(node, graph)))
            gradients[i] = places[key]

        nodes = list(restored._nodes)
        for node in graph._nodes:
            if node not in known:
                args = tuple(known[arg] for arg in node.args)
                known[node] = node if args == node.args else replace(node, args=args)
                nodes.append(known[node])
        outputs = tuple(replace(o, node=known[o.node]) for o in results)
        program = Program(inputs, live(nodes, (o.node for o in outputs)), outputs, name=graph._name)
        verify(program)
        return Backward(program, tuple(gradients))

    def _restore(self, graph: Graph) -> Iterable[Node]:
        """Declare the saved arrays in `graph`, and give the forward values that they hold."""
        inputs, outputs = self.forward.inputs, self.forward.outputs
        taken = {node.name for node in inputs}
        for index, value in zip(self.saved, self._values, strict=True):
            if index < len(inputs):
                yield graph._declare(value)._node
                continue
            output = outputs[index - len(inputs)]
            node = output.node
            name = unused_name(output.name or value.name or f"saved_{index - len(inputs)}", taken)
            taken.add(name)
            array = graph._declare(Node("input", (), node.shape, node.dtype, name=name))
            while node is not value:  # an invertible view's gradient rule is its inverse
                inverse = STRUCTURAL[node.op].gradient
                array = inverse(array, Value(graph, node), Value(graph, node.args[0]))
                node = node.args[0]
            yield array._retype(value.dtype)._node


def partition(
    program: Program, needed: Iterable[int], barred_dtype: DType | None = None
) -> Partition:
    """Choose what forward saves so that the inputs at the positions `needed` can get gradients.

    Backward works out again any statistic of `barred_dtype`.
    """
    needed = tuple(needed)
    wanted = varying(program, (program.inputs[i] for i in needed))
    used = [i for i, output in enumerate(program.outputs) if output.node in wanted]
    graph, found, _ = _differentiate(program, used, needed)
    before = {*program.inputs, *program.nodes}
    after = live(graph._nodes, [g._node for g in found.values()], before)
    reads = [arg for node in after if node not in before for arg in node.args if arg in before]

    updated = {state for state, _ in program.updates}
    places = {node: i for i, node in enumerate(program.inputs) if node.op == "input"}
    costs = {node: _COST * _bytes(node, node.dtype.itemsize) for node in places}
    for i, output in enumerate(program.outputs):
        node = output.node
        while node not in places and output.rows is None:
            places[node] = len(program.inputs) + i
            costs[node] = _OUTPUT_COST * _bytes(node, node.dtype.itemsize)
            node = node.args[0] if node.op in INVERTIBLE else node
    statistics = _statistics(program)
    unsaved = unapplied(program) | {node for node in statistics if node.dtype is barred_dtype}
    for node in statistics - unsaved:
        costs.setdefault(node, _COST * _bytes(node, node.dtype.held.itemsize))
    # A second derivative passes through a norm's statistics, which takes x and not only xhat.
    barred = {node for node in program.nodes if node.op in NORMALIZING}
    barred |= {n.args[0] for n in barred if n.args[0].builtin and n.args[0].name == FILLED}
    costs = {node: cost for node, cost in costs.items() if node not in barred}
    cut = _cheapest_cut(program, reads, costs, unsaved)

    # Forward overwrites an updated input, so that is saved as a copy.
    kept = sorted((n for n in cut if n in places and n not in updated), key=places.__getitem__)
    added = [n for n in cut if n not in places or n in updated]
    extended = reopen(program, program.name)
    # Each differentiable output must determine the symbols, as it may be the only one used.
    seeds = [program.outputs[i].node for i in used] + [n for n in added if n in wanted]
    arrays = (*program.inputs, *(output.node for output in program.outputs))
    saved_symbols = _determined([*(arrays[places[n]] for n in kept), *added])
    mentioned = Program((), live(graph._nodes, [*after, *reads], set(cut)), ()).symbols
    for symbol in mentioned:
        if symbol not in saved_symbols and any(symbol not in _determined([n]) for n in seeds):
            added.append(extended._zeros((0, sizes.symbol(symbol)), FLOAT32)._node)

    outputs = (*program.outputs, *(_saved_output(Value(extended, node)) for node in added))
    roots = [*(o.node for o in outputs), *(new for _, new in program.updates)]
    forward = replace(program, nodes=live(extended._nodes, roots), outputs=outputs)
    verify(forward)
    first = len(program.outputs)
    return Partition(
        forward,
        needed,
        (*used, *(first + i for i, node in enumerate(added) if node in wanted)),
        (
            *(places[n] for n in kept),
            *(len(program.inputs) + i for i in range(first, len(outputs))),
        ),
        tuple(i for i, node in enumerate(program.inputs) if node.op == "scalar"),
        (*kept, *added),
    )


def _saved_output(value: Value) -> Output:
    node = value._node
    unrounded = value._retype(node.dtype.held)._node
    return Output(unrounded, tuple(range(value.ndim)), node.given_name or node.name)


def _differentiate(
    program: Program, used: Iterable[int], needed: Sequence[int]
) -> tuple[Graph, dict[Node, Value], list[Node]]:
    """The joint graph, the gradients found, and the inputs that hold the outputs' gradients."""
    graph = reopen(program, f"{program.name}_backward")
    found = pullback(graph, program, used, [program.inputs[i] for i in needed])
    return graph, found, list(graph._inputs.values())[len(program.inputs) :]


def _bytes(node: Node, itemsize: int) -> int:
    count = sizes.product(size or 1 for size in node.shape)
    typical = dict.fromkeys(sizes.names(count), _TYPICAL_SIZE)
    return itemsize * sizes.evaluate(count, typical, exact=False) + 1


def _statistics(program: Program) -> set[Node]:
    """The reductions, and the float values that are made from them and are no larger."""
    found: set[Node] = set()
    for node in program.nodes:
        counts = [sizes.product(arg.shape) for arg in node.args if arg in found]
        if node.op in REDUCTIONS or (node.dtype.is_float and sizes.product(node.shape) in counts):
            found.add(node)
    return found


def _determined(arrays: Iterable[Node]) -> set[str]:
    """The symbols that can be read off these arrays' shapes."""
    names = (sizes.symbols(size) for node in arrays for size in node.shape)
    return {found[0] for found in names if len(found) == 1 and isinstance(found[0], str)}


def _cheapest_cut(
    program: Program, reads: Sequence[Node], costs: Mapping[Node, int], unsaved: set[Node]
) -> list[Node]:
    """The nodes of least total cost from which `reads` follow with no reduction but `unsaved`."""
    import networkx

    sources = {node for node in program.nodes if node.op in ("input", *REDUCTIONS)} - unsaved
    nodes = live(program.nodes, reads, sources)
    index = {node: 2 * i for i, node in enumerate(nodes)}
    # Node i is the edge from 2i to 2i + 1. An edge with no capacity cannot be cut.
    network: networkx.DiGraph[int | str] = networkx.DiGraph()
    network.add_nodes_from(("source", "sink"))
    for node, i in index.items():
        network.add_edge(i, i + 1, **({"capacity": costs[node]} if node in costs else {}))
        starts = ["source"] if node in sources else [index[arg] + 1 for arg in node.args]
        network.add_edges_from((start, i) for start in starts)
    network.add_edges_from((index[node] + 1, "sink") for node in reads)
    # Of equal cuts this is the one nearest the sink, which saves rstd rather than the variance.
    _, (near, far) = networkx.minimum_cut(network, "source", "sink")
    return [node for node, i in index.items() if i in near and i + 1 in far]
