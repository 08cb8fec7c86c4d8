"""The immutable form of a graph: its nodes, how they print, and what makes them valid.

Beside the elementwise ops of `ops.OPS`, a node is one of:

    input        an array; `attr` is the dimension order to build first, or None
    scalar       a float given at call time
    float        a float fixed in the graph, `attr`, that reaches kernels as an argument
    constant     a number or a symbolic size, `attr`, that is written into the source
    cast         rounds to the node's dtype
    retype       takes the node's dtype without rounding
    layout       its operand; as an output, laid out as `attr` says (see `Output.order`)
    sum mean var max    reduce the axes `attr` and keep them with size 1
    normalize    (x, rstd) or (x, rstd, mean): `(x - mean) * rstd`, where both statistics are x's
                 own over the axes `attr`. Its gradient goes to x alone and accounts for them.
    reshape broadcast   to the node's shape; `broadcast` keeps the rank
    permute      by `attr`
    slice        `attr` holds a (start, step) for each axis, and the shape holds the counts
    pad          the transpose of `slice`: zeros of the node's shape with the operand placed there
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from normc.errors import BadValue, NormcError
from normc.ir import sizes
from normc.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType
from normc.ir.ops import OPS
from normc.ir.sizes import Dim, Shape, Size

REDUCTIONS = ("sum", "mean", "var", "max")
VIEWS = ("reshape", "broadcast", "permute", "slice", "layout")
INVERTIBLE = ("reshape", "permute", "layout")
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

    def __repr__(self) -> str:
        return f"<{self.given_name or self.name or self.op}: {self.type}>"

    @property
    def type(self) -> str:
        return "float" if self.weak else f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def operand_types(self) -> tuple[DType, ...]:
        """The types that the operands are converted to before the op is applied."""
        common = self.dtype.held
        if self.op not in OPS:
            return (common,) * len(self.args)
        op = OPS[self.op]
        if op.boolean:
            strong = [a.dtype for a in self.args if not a.weak]
            common = FLOAT64 if FLOAT64 in strong or not strong else FLOAT32
        return tuple(BOOL if i < op.conditions else common for i in range(len(self.args)))


@dataclass(frozen=True)
class Output:
    """`order` lists dimensions from outermost to innermost in memory, or names the input of the
    same rank whose order to take. None follows the largest input that the node depends on."""

    node: Node
    order: tuple[int, ...] | str | None = None
    name: str = ""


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
        """A call's pointer slots: the array inputs, then the outputs. workspace follows."""
        return (*self.arrays, *(output.node for output in self.outputs))

    @cached_property
    def symbolic(self) -> tuple[Size, ...]:
        dims = (d for n in (*self.inputs, *self.nodes) for d in n.shape)
        numbers = (n.attr for n in self.nodes if n.op == "constant")
        return tuple(dict.fromkeys(d for d in (*dims, *numbers) if isinstance(d, Size)))

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(sizes.symbols(*self.symbolic)))

    def check_sizes(self, values: Mapping[str, int]) -> None:
        for size in self.symbolic:
            sizes.evaluate(size, values)
        for check in self.checks:
            if sizes.evaluate(check.size, values) in check.refused:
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


def printed(name: str) -> str:
    """A user's name, in quotes unless it is one word."""
    return name if name.isidentifier() else repr(name)


def underlying(node: Node) -> Node:
    """The node of which this one is only a rearrangement."""
    while node.op in INVERTIBLE:
        node = node.args[0]
    return node


def read_values(program: Program) -> set[Node]:
    """The underlying nodes that the program computes with, and does not merely return."""
    users = (node for node in program.nodes if node.op not in INVERTIBLE)
    return {underlying(arg) for node in users for arg in node.args}


def live(
    nodes: Sequence[Node], roots: Iterable[Node], stops: Container[Node] = ()
) -> tuple[Node, ...]:
    """Those of `nodes` that `roots` depend on, in the same order, looking behind no `stops`."""
    needed = set(roots)
    for node in reversed(nodes):
        if node in needed and node not in stops:
            needed.update(node.args)
    return tuple(node for node in nodes if node in needed)


def is_exact(node: Node) -> bool:
    """Whether the node's values are all representable in its dtype."""
    while node.op in (*VIEWS, "pad"):
        node = node.args[0]
    return node.op in ("input", "cast") or (node.dtype is node.dtype.held and not node.weak)


def round_results(
    nodes: Sequence[Node], results: Iterable[Node], names: Mapping[Node, str]
) -> dict[Node, list[Node]]:
    """Map each node to the nodes that replace it once `results` are rounded for all their uses.

    The last of them takes the node's entry in `names`.
    """
    rounded = {node for node in map(underlying, results) if not is_exact(node)}
    new: dict[Node, list[Node]] = {}
    for node in nodes:
        args = tuple(new[a][-1] for a in node.args)
        name = names.get(node, node.given_name) if args else ""
        if node in rounded:
            unrounded = replace(node, args=args, given_name="")
            cast = Node("cast", (unrounded,), node.shape, node.dtype, given_name=name)
            new[node] = [unrounded, cast]
        elif (args, name) != (node.args, node.given_name):
            new[node] = [replace(node, args=args, given_name=name)]
        else:
            new[node] = [node]
    return new


def verify(program: Program) -> None:
    """Raise if a pass has built a program that breaks the IR's rules."""
    seen = set(program.inputs)
    for node in program.nodes:
        if not seen.issuperset(node.args) or (node.op in ("input", "scalar") and node not in seen):
            raise NormcError(f"invalid graph: {node} uses a value that is not defined before it")
        if not _well_shaped(node):
            raise NormcError(f"invalid graph: {node} cannot come from {node.op}{node.args}")
        seen.add(node)
    for node in (*(o.node for o in program.outputs), *(new for _, new in program.updates)):
        if node not in seen or not is_exact(node):
            raise NormcError(f"invalid graph: the result {node} is undefined or not rounded")


def _well_shaped(node: Node) -> bool:
    if node.op in LEAVES:
        return not node.args
    shape = node.args[0].shape
    if node.op in REDUCTIONS:
        return node.shape == tuple(1 if i in node.attr else d for i, d in enumerate(shape))
    if node.op == "reshape":
        return sizes.product(shape) == sizes.product(node.shape)
    if node.op == "permute":
        return node.shape == tuple(shape[i] for i in node.attr)
    if node.op in ("slice", "pad"):
        return len(shape) == len(node.shape) == len(node.attr)
    if node.op in OPS and len(node.args) != len(OPS[node.op].gradients):
        return False
    if any(len(a.shape) > len(node.shape) for a in node.args):
        return False
    pairs = (p for a in node.args for p in zip(a.shape[::-1], node.shape[::-1], strict=False))
    return all(mine in (1, common) for mine, common in pairs)
