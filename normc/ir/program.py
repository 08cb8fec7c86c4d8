"""The immutable form of a graph: its nodes, and how they print.

A node's op is elementwise (`ops.OPS`), structural (`structural.STRUCTURAL`), or one of the leaves:

    input        an array; `attr` is the dimension order to build first, or None
    scalar       a float given at call time
    float        a float fixed in the graph, `attr`, that reaches kernels as an argument
    constant     a number or a symbolic size, `attr`, that is written into the source
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from normc.errors import BadValue
from normc.ir import sizes
from normc.ir.dtypes import BOOL, FLOAT32, FLOAT64, INDICES, INT64, INTEGERS, DType
from normc.ir.ops import OPS
from normc.ir.ranks import ALL_TO_ALL
from normc.ir.sizes import Dim, Shape, Size

STATISTIC = "statistic"  # the `attr` of the detach that a running statistic is updated with
CUSTOM_GRADIENT = "custom_gradient"  # see `structural.rules`
LEAVES = ("input", "scalar", "float", "constant")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    args: tuple[Node, ...]
    shape: Shape
    dtype: DType
    attr: Any = None
    name: str = ""  # an input's, or normc's own word for the value, such as "rstd"
    weak: bool = False  # made of Python numbers alone, so that it does not widen its users
    builtin: bool = False  # normc's own arithmetic, as in a norm, which need not run as written
    given_name: str = ""  # from `Value.named`
    line: tuple[str, int] | None = None  # the user's file and line, for `explain` alone

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "line"}

    def __repr__(self) -> str:
        return f"<{self.given_name or self.name or self.op}: {self.type}>"

    @property
    def type(self) -> str:
        return "float" if self.weak else f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def is_whole(self) -> bool:
        """Whether it is an array of bools or integers, a Python int or a size."""
        if self.op == "constant":
            return isinstance(self.attr, int | Size)
        return not self.dtype.is_float

    @property
    def operands(self) -> tuple[Node, ...]:
        """Those of `args` that its value is computed from: all but a gradient rule."""
        return self.args[:1] if self.op == CUSTOM_GRADIENT else self.args

    def operand_types(self) -> tuple[DType, ...]:
        """The types that the operands are converted to before the op is applied."""
        common = self.dtype.held
        if self.op not in OPS:  # an index or a seed stays whole, and a cast does its own converting
            return tuple(INT64 if arg.dtype in INDICES else common for arg in self.operands)
        op = OPS[self.op]
        common = FLOAT32 if op.encodes else common
        if op.boolean:
            strong = [a.dtype for a in self.args if not a.weak]
            common = FLOAT64 if FLOAT64 in strong or not strong else FLOAT32
            common = INT64 if are_integers(self.args) else common
        return tuple(BOOL if i < op.conditions else common for i in range(len(self.args)))


def are_integers(operands: Sequence[Node]) -> bool:
    """Whether arithmetic on these is that of integers."""
    return all(n.is_whole for n in operands) and any(n.dtype in INTEGERS for n in operands)


@dataclass(frozen=True)
class Output:
    """`order` lists dimensions from outermost to innermost in memory, or names the input of the
    same rank whose order to take. None follows the largest input that the node depends on."""

    node: Node
    order: tuple[int, ...] | str | None = None
    name: str = ""
    rows: Dim | None = None  # if the rest is padding, the caller gets a view of only so many


@dataclass(frozen=True)
class Check:
    """A call is refused, with `message`, when `size` turns out to lie in `refused`."""

    size: Dim
    refused: range
    message: str


@dataclass(frozen=True, eq=False)
class Program:
    """A finished graph. Outputs and updates are exact in their dtype: rounding is explicit."""

    inputs: tuple[Node, ...]  # arrays and scalars, in call order
    nodes: tuple[Node, ...]  # every live node, operands first
    outputs: tuple[Output, ...]
    updates: tuple[tuple[Node, Node], ...] = ()  # (input, the value stored into it)
    checks: tuple[Check, ...] = ()
    name: str = "graph"
    batch_invariant: bool = False  # a jit function that was traced into it asks for that

    @property
    def results(self) -> tuple[Node, ...]:
        """The outputs, and then the values that are stored into inputs."""
        return (*(output.node for output in self.outputs), *(new for _, new in self.updates))

    @cached_property
    def computed(self) -> tuple[Node, ...]:
        """The nodes that a call works out: all but those that only a gradient rule needs."""
        if all(node.op != CUSTOM_GRADIENT for node in self.nodes):
            return self.nodes
        return live(self.nodes, self.results, rules=False)

    @cached_property
    def is_extended(self) -> bool:
        """Whether it has an op or a gradient that a user has defined."""
        ops = {node.op for node in self.nodes}
        return CUSTOM_GRADIENT in ops or any(op in OPS and OPS[op].definition for op in ops)

    @cached_property
    def crosses_ranks(self) -> bool:
        return any(node.op == ALL_TO_ALL for node in self.computed)

    @cached_property
    def arrays(self) -> tuple[Node, ...]:
        return tuple(n for n in self.inputs if n.op == "input")

    @cached_property
    def floats(self) -> tuple[Node, ...]:
        """A call's float slots: the scalar inputs, then the graph's own floats."""
        scalars = (n for n in self.inputs if n.op == "scalar")
        return (*scalars, *(n for n in self.nodes if n.op == "float"))

    @cached_property
    def buffers(self) -> tuple[Node, ...]:
        """A call's pointer slots: the array inputs, then the outputs. The workspace follows."""
        return (*self.arrays, *(output.node for output in self.outputs))

    @cached_property
    def writes(self) -> tuple[tuple[Node, Node], ...]:
        """The updates that pass on gradients: all but those of running statistics."""
        return tuple(pair for pair in self.updates if pair[1].attr != STATISTIC)

    @cached_property
    def running_statistics(self) -> frozenset[Node]:
        return frozenset(state for state, new in self.updates if new.attr == STATISTIC)

    def returning(self, updates: Sequence[tuple[Node, Node]]) -> Program:
        """This program with the new values of `updates` as further outputs, and not written."""
        outputs = (*self.outputs, *(Output(new, state.name) for state, new in updates))
        rest = tuple(pair for pair in self.updates if pair not in updates)
        return replace(self, outputs=outputs, updates=rest)

    @cached_property
    def symbolic(self) -> tuple[Size, ...]:
        dims = (d for n in (*self.inputs, *self.nodes) for d in n.shape)
        numbers = (n.attr for n in self.nodes if n.op == "constant")
        return tuple(dict.fromkeys(d for d in (*dims, *numbers) if isinstance(d, Size)))

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(sizes.names(*self.symbolic)))

    def check_sizes(self, values: Mapping[str, int]) -> None:
        for size in self.symbolic:
            sizes.evaluate(size, values)
        for check in self.checks:
            if check.refused.start <= sizes.evaluate(check.size, values) < check.refused.stop:
                raise BadValue(check.message)

    @cached_property
    def labels(self) -> dict[Node, str]:
        """What each node is called in print."""
        labels = {node: printed(node.name) for node in self.inputs}
        labels |= {n: str(n.attr) for n in self.nodes if n.op in ("float", "constant")}
        taken: set[str] = set()
        for count, node in enumerate([n for n in self.nodes if n not in labels]):
            name = printed(node.given_name) if node.given_name else f"{node.name}{count}"
            labels[node] = f"%{name}.{count}" if name in taken else f"%{name}"
            taken.add(name)
        return labels

    def __str__(self) -> str:
        label = self.labels
        lines = [f"graph({', '.join(f'{label[n]}: {n.type}' for n in self.inputs)}):"]
        for node in self.nodes:
            if node.op not in LEAVES:
                operands = [label[a] for a in node.args]
                operands += [] if node.attr is None else [repr(node.attr)]
                lines.append(f"  {label[node]} = {node.op}({', '.join(operands)}): {node.type}")
        lines += [f"  {label[state]} <- {label[new]}" for state, new in self.updates]
        return "\n".join([*lines, f"  return {', '.join(label[o.node] for o in self.outputs)}"])


def rewritten(program: Program, change: Callable[[Node], Node]) -> Program:
    """`program` with `change(node)` for each node, whose operands have been changed already."""
    new: dict[Node, Node] = {}
    for node in dict.fromkeys((*program.inputs, *program.nodes)):
        args = tuple(new[arg] for arg in node.args)
        new[node] = change(node if args == node.args else replace(node, args=args))
    nodes = [*dict.fromkeys(new[node] for node in program.nodes)]
    return replace(
        program,
        inputs=tuple(new[node] for node in program.inputs),
        nodes=live(nodes, (new[node] for node in program.results)),
        outputs=tuple(replace(out, node=new[out.node]) for out in program.outputs),
        updates=tuple((new[state], new[value]) for state, value in program.updates),
    )


def substituted(program: Program, given: Mapping[Node, Node]) -> Program:
    """`program` with other nodes in place of some of its leaves."""
    return rewritten(program, lambda node: given.get(node, node))


def printed(name: str) -> str:
    """A user's name, in quotes unless it is one word."""
    return name if name.isidentifier() else repr(name)


def live(
    nodes: Sequence[Node], roots: Iterable[Node], stops: Container[Node] = (), *, rules: bool = True
) -> tuple[Node, ...]:
    """Those of `nodes` that `roots` depend on, in the same order, looking behind no `stops`.

    Without `rules`, a custom gradient depends on its value alone.
    """
    needed = set(roots)
    for node in reversed(nodes):
        if node in needed and node not in stops:
            needed.update(node.args if rules else node.operands)
    return tuple(node for node in nodes if node in needed)
