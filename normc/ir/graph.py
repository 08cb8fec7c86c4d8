"""Building a graph: `Graph`, and the traced `Value` with its operators."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from normc.errors import BadType, BadValue
from normc.ir import aliasing, encodings, operators, pieces, shapes
from normc.ir.aliasing import Alias
from normc.ir.dtypes import (
    ARITHMETIC,
    BOOL,
    ENCODED,
    FLOAT32,
    FLOAT64,
    INDICES,
    INT8,
    INT32,
    INT64,
    INTEGERS,
    UINT8,
    DType,
    as_dtype,
    promote,
)
from normc.ir.lines import users_line
from normc.ir.methods import Methods, unpacked
from normc.ir.operators import arithmetic, augmented, comparison, logic, shift
from normc.ir.ops import OPS, Exact
from normc.ir.program import STATISTIC, Check, Node, Output, Program, are_integers, live
from normc.ir.sizes import MAX_ELEMENTS, Dim, Shape, Size, show
from normc.ir.structural import INVERTIBLE, STRUCTURAL
from normc.ir.symbolic import Symbolic, as_dim, as_float, public
from normc.ir.verify import verify
from normc.ir.views import is_exact, round_results

MAX_NODES = 20_000
MAX_RANK = 16


class Graph:
    """A computation under construction: declare inputs, combine them, and name the outputs."""

    _in_builtin = False

    def __init__(self) -> None:
        self._name = "graph"
        self._nodes: list[Node] = []
        self._inputs: dict[str, Node] = {}
        self._outputs: list[Node] = []
        self._updates: dict[Node, Node] = {}
        self._merged: set[tuple[Node, int]] = set()  # see `aliasing._rely_on`
        self._names: dict[Node, str] = {}
        self._checks: list[Check] = []
        self._rules: list[object] = []  # the gradient rules that are being traced
        self._limit: float = MAX_NODES
        self._batch_invariant = False
        self._origin: Node | None = None  # while it is differentiated, new nodes take its line

    def input(
        self, name: str, shape: Sequence[int | str], dtype: object, layout: str | None = None
    ) -> Value:
        """Declare an array. A str in `shape` is a symbolic size; `layout` is only a hint."""
        what = f"input {name!r}"
        if isinstance(shape, str) or not isinstance(shape, Sequence):
            raise BadType(f"{what}: got the shape {shape!r}, expected a tuple of ints and strs")
        dims = tuple(as_dim(d, f"{what}: shape") for d in shape)
        order = None if layout is None else shapes.named_order(layout, len(dims), what)
        return self._declare(Node("input", (), dims, as_dtype(dtype, what), order, name))

    def scalar(self, name: str) -> Value:
        """Declare a float that is given at call time."""
        return self._declare(Node("scalar", (), (), FLOAT64, name=name, weak=True))

    def output(self, *values: Value) -> None:
        """Add `values` to the results."""
        for i, value in enumerate(values):
            if not isinstance(value, Value):
                raise BadType(f"output {i}: got {type(value).__name__}, expected a traced value")
        for value in [self._operand(value, "output") for value in values]:
            node = (value.astype(FLOAT32) if value._node.weak else value)._node
            if name := self._names.get(value._node):
                self._names[node] = name
            self._outputs.append(node)

    def __str__(self) -> str:
        return str(self._snapshot())

    def _declare(self, node: Node) -> Value:
        if not isinstance(node.name, str) or not node.name:
            raise BadType(f"name: got {node.name!r}, expected a non-empty str")
        if node.name in self._inputs:
            raise BadValue(f"name: the graph already has an input called {node.name!r}")
        value = self._add(node)
        self._inputs[node.name] = node
        if node.op == "input":
            value._alias.memory.argument = node
        return value

    def _add(self, node: Node) -> Value:
        if len(self._nodes) >= self._limit:
            raise BadValue(f"the graph has over {MAX_NODES} operations: compile it in parts")
        if len(node.shape) > MAX_RANK:
            raise BadValue(f"shape: got {len(node.shape)} dimensions, expected at most {MAX_RANK}")
        if math.prod(d for d in node.shape if isinstance(d, int) and d) > MAX_ELEMENTS:
            raise BadValue(f"shape: got {show(node.shape)}, expected at most 2**56 elements")
        node = replace(node, builtin=True) if self._in_builtin else node
        if node.args and not node.line:  # it is new, and a copy would slow every trace
            object.__setattr__(node, "line", self._line())
        self._nodes.append(node)
        return Value(self, node)

    def _line(self) -> tuple[str, int] | None:
        return self._origin.line if self._origin else users_line()

    @contextmanager
    def _builtin(self, builtin: bool = True) -> Iterator[None]:
        """Mark the nodes that are added meanwhile as normc's own: see `Node.builtin`."""
        before, self._in_builtin = self._in_builtin, builtin
        try:
            yield
        finally:
            self._in_builtin = before

    def _operand(self, value: object, what: str, name: str = "") -> Value:
        """`value` as a traced value of this graph. `name` is what the source calls a float."""
        if isinstance(value, Value):
            if value._graph is not self:
                raise BadValue(f"{what}: got a value from another graph")
            return value
        number: Dim | float
        if isinstance(value, Symbolic | Size):
            op, number = "constant", as_dim(value, what)
        elif isinstance(value, numbers.Real):
            real = as_float(value, what)
            # A rule is linear only if its zeros are known to be zeros.
            fixed = isinstance(value, Exact | numbers.Integral) or (self._rules and real == 0)
            op = "constant" if fixed else "float"
            number = int(value) if isinstance(value, numbers.Integral) else real
        else:
            raise BadType(
                f"{what}: got {type(value).__name__}, expected a traced value or a number "
                "(an array must be an input of the graph, or an argument of the jit function)"
            )
        return self._add(Node(op, (), (), FLOAT64, number, name, weak=True))

    def _apply(self, op: str, *operands: object, name: str = "") -> Value:
        """An elementwise op."""
        record, args = OPS[op], []
        for i, operand in enumerate(operands):
            is_condition = i < record.conditions
            if is_condition and type(operand) is bool:  # anywhere else it is a number
                operand = self._apply("ne", operand, 0)
            node = self._operand(operand, op)._node
            encodings.refuse(node, op)
            if is_condition and node.dtype is not BOOL:
                raise BadType(f"{op}: got a condition of dtype {node.dtype}, expected bool")
            args.append(node)
        shape = shapes.broadcast([a.shape for a in args], op)
        if record.boolean:
            if are_integers(args):
                _check_fit([a.attr for a in args if a.op == "constant"], INT64, op)
            return self._add(Node(op, tuple(args), shape, BOOL, name=name))
        if record.encodes:
            return self._add(Node(op, tuple(args), shape, UINT8, name=name))
        weak = all(a.weak for a in args)
        data = args[record.conditions :]
        if record.whole and are_integers(data):
            wide = [a for a in data if a.dtype in INTEGERS]
            dtype = max(wide, key=lambda a: (bool(a.shape), a.dtype.itemsize)).dtype
            if dtype is UINT8 and any(a.dtype is INT8 for a in data):  # neither holds the other
                dtype = INT32
            _check_fit([a.attr for a in data if a.op == "constant"], dtype, op)
            return self._add(Node(op, tuple(args), shape, dtype, name=name)).astype(dtype)  # wraps
        dtype = FLOAT64 if weak else _promoted(data, op)
        return self._add(Node(op, tuple(args), shape, dtype, name=name, weak=weak))

    def _zeros(self, shape: Shape, dtype: DType) -> Value:
        return pieces.fits(self._operand(0, "zeros")._retype(dtype.held), shape)

    def _positions(self, shape: Shape) -> Value:
        return self._operand(0, "positions")._derive("positions", shape, dtype=INT64)

    def _state(self, value: Value) -> Node | None:
        """The input that `value` is, before or after writes. None for anything else."""
        return value._alias.memory.argument if value._alias.parent is None else None

    def _update(self, state: Value, new: Value) -> None:
        """Store a running statistic. As in torch, later reads see it, with no gradient."""
        aliasing.write(state, new._derive("detach", attr=STATISTIC), "running statistics")

    def _require(self, size: Dim, refused: range, message: str) -> None:
        """Refuse these values of `size`: now if it is a number, else at each call."""
        if isinstance(size, Size):
            self._checks.append(Check(size, refused, message))
        elif size in refused:
            raise BadValue(message)

    def _output_name(self, node: Node) -> str:
        while node not in self._names and node.op in INVERTIBLE:
            node = node.args[0]
        return self._names.get(node, "")

    def _snapshot(self) -> Program:
        stored = [node.args[0] if node.op == "crop" else node for node in self._outputs]
        new = round_results(self._nodes, stored, self._names)
        outputs = tuple(
            Output(
                new[whole][-1],
                whole.attr if whole.op == "layout" else None,
                self._output_name(node),
                None if whole is node else node.shape[0],
            )
            for node, whole in zip(self._outputs, stored, strict=True)
        )
        updates = tuple((state, new[value][-1]) for state, value in self._updates.items())
        roots = [*(o.node for o in outputs), *(value for _, value in updates)]
        nodes = live([n for group in new.values() for n in group], roots)
        inputs = tuple(self._inputs.values())
        checks = tuple(self._checks)
        return Program(inputs, nodes, outputs, updates, checks, self._name, self._batch_invariant)


def finish(graph: Graph) -> Program:
    """The graph as it stands now, checked. Later changes to it do not reach the program."""
    if not isinstance(graph, Graph):
        raise BadType(f"graph: got {type(graph).__name__}, expected a normc.Graph")
    if not graph._outputs and not graph._updates:
        raise BadValue("graph: it has no outputs; call graph.output(...) first")
    program = graph._snapshot()
    verify(program)
    return program


def reopen(program: Program, name: str) -> Graph:
    """A graph with `program`'s inputs, nodes and checks, and no results, for a pass to build on."""
    graph = Graph()
    graph._name = name
    graph._inputs = {node.name: node for node in program.inputs}
    graph._nodes = list(dict.fromkeys((*program.inputs, *program.nodes)))
    graph._checks = list(program.checks)
    graph._batch_invariant = program.batch_invariant
    graph._limit = math.inf  # a graph within the limit has a gradient, though that is larger
    return graph


def _check_fit(numbers: Sequence[Dim], dtype: DType, what: str) -> None:
    for number in numbers:
        if isinstance(number, int) and number not in dtype.range:
            raise BadValue(f"{what}: got {number}, expected a value of {dtype}")


def _promoted(args: Sequence[Node], what: str) -> DType:
    strong = [a for a in args if not a.weak]
    for node in strong:
        if node.dtype.is_float and node.dtype not in ARITHMETIC:
            raise BadType(f"{what}: got dtype {node.dtype}, which has no arithmetic: use astype")
    # As in PyTorch, an array with no dimensions does not widen one that has some.
    arrays = promote(a.dtype for a in strong if a.shape)
    return arrays or promote(a.dtype for a in strong) or FLOAT32


class Value(Methods):
    """An array or a scalar that will exist when the graph runs."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self._graph = graph
        self._latest = node
        self._alias = Alias()

    @property
    def _node(self) -> Node:
        if self._alias.seen < self._alias.memory.writes:
            return aliasing.current(self)
        return self._latest

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(public, self._latest.shape))

    @property
    def ndim(self) -> int:
        return len(self._latest.shape)

    @property
    def dtype(self) -> str:
        return self._latest.dtype.name

    def __repr__(self) -> str:
        return f"Value{self._latest}"

    def __len__(self) -> int:
        if not self.ndim:
            raise BadType("a value of shape () has no axes to iterate over, and no len()")
        return operator.index(self.shape[0])

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def _apply(self, op: str, *others: object, name: str = "") -> Value:
        return self._graph._apply(op, self, *others, name=name)

    def _derive(
        self,
        op: str,
        shape: Shape | None = None,
        attr: object = None,
        dtype: DType | None = None,
        name: str = "",
    ) -> Value:
        """A structural node with this one operand, and by default its shape and dtype."""
        record, node = STRUCTURAL[op], self._node
        shape = node.shape if shape is None else shape
        dtype = dtype or (FLOAT32 if node.weak else node.dtype)
        operand = self.astype(dtype)._node if node.weak and not record.converts else node
        result = self._graph._add(Node(op, (operand,), shape, dtype, attr, name))
        if record.is_view and not node.weak:
            result._alias = aliasing.viewing(self, result._node)
        return result

    def _reshape(self, shape: Shape) -> Value:
        node = self._node
        if shape == node.shape:
            return self
        result = self._derive("reshape", shape)
        if node.op == "reshape" and node.args[0].shape == shape and node not in self._graph._names:
            result._latest = node.args[0]  # so that a slice of it sees a concatenation there
        return result

    def _slice(self, *cuts: pieces.Cut) -> Value:
        view = pieces.slice_node(self._node, cuts)
        if not pieces.cuts(view):
            return self
        result: Value = pieces.sliced(self, *cuts)
        result._alias = aliasing.viewing(self, view)
        return result

    def _index(self, index: Value, what: str) -> Value:
        """Check an array that indexes the first axis."""
        if index._node.dtype not in INDICES:
            advice = ": use normc.where for a mask" if index._node.dtype is BOOL else ""
            raise BadType(f"{what}: got dtype {index.dtype}, expected int32 or int64{advice}")
        if not self.ndim:
            raise BadValue(f"{what}: got an array of shape () to index, expected one with an axis")
        message = f"{what}: got an empty axis to index, expected at least one row"
        self._graph._require(self._node.shape[0], range(1), message)
        return index

    def _broadcast(self, shape: Shape) -> Value:
        return self if shape == self._node.shape else self._derive("broadcast", shape)

    def _reduce(self, op: str, axes: Iterable[int], name: str = "") -> Value:
        """A reduction that keeps `axes`, with size 1."""
        node, over = self._node, tuple(sorted(axes))
        encodings.refuse(node, op)
        dtype = node.dtype if node.dtype in ARITHMETIC and not node.weak else FLOAT32
        return self._derive(op, shapes.reduced(node.shape, over), over, dtype, name)

    def astype(self, dtype: object) -> Value:
        """Round to `dtype`. Finite floats saturate in the integer and float8 types."""
        target = as_dtype(dtype, "astype")
        if self._node.op == "constant" and target in INTEGERS:
            _check_fit([self._node.attr], target, "astype")
        if target is self._node.dtype and is_exact(self._node):
            return Value(self._graph, self._node)
        if target is not self._node.dtype and {target, self._node.dtype} & {*ENCODED}:
            result: Value = encodings.converted(self, target)
            return result
        if (self._node.dtype, target) == (INT8, UINT8):  # int8 is held as a float, and would clamp
            return self.astype(INT32).astype(UINT8)
        return self._derive("cast", dtype=target)

    def _retype(self, dtype: DType) -> Value:
        same = dtype is self._node.dtype and not self._node.weak
        return self if same else self._derive("retype", dtype=dtype)

    def _zeros_like(self) -> Value:
        return self._graph._zeros(self._node.shape, self._node.dtype)

    def reshape(self, *shape: Any) -> Value:
        return self._reshape(shapes.reshaped(self._node.shape, unpacked(shape)))

    def permute(self, *axes: Any) -> Value:
        order = shapes.axes_of(unpacked(axes), self.ndim, "permute")
        if len(order) != self.ndim:
            raise BadValue(f"permute: got {order}, expected each of the {self.ndim} axes once")
        return self._derive("permute", tuple(self._node.shape[i] for i in order), order)

    def __getitem__(self, index: Any) -> Value:
        first, *rest = index if isinstance(index, tuple) and index else [index]
        if isinstance(first, Value):
            rows = self._index(self._graph._operand(first, "index"), "index")
            return pieces.gathered(self[(slice(None), *rest)], rows, "wraps")
        selections, final = shapes.indexed(self._node.shape, index)
        for size, least in zip(self._node.shape, (s.least for s in selections), strict=True):
            if least:
                message = f"index: it needs the size {size} to be at least {least}"
                self._graph._require(size, range(least), message)
        return self._slice(*(pieces.Cut(i, *s[:3]) for i, s in enumerate(selections)))._reshape(
            final
        )

    def __setitem__(self, index: Any, value: Any) -> None:
        if any(
            isinstance(item, Value) for item in (index if isinstance(index, tuple) else [index])
        ):
            raise BadType(
                "x[array] = y: use normc.scatter(x, slots, y), which skips negative slots, or "
                "normc.where for a mask"
            )
        if self._node.weak:
            raise BadType("x[...] = y: got a float to write to, expected an array")
        part, new = self[index], self._graph._operand(value, "x[...] = y")
        if new._node is not part._node:  # as it is after `x[i] += y`
            new = operators.stored(new, part._node.shape, self, "x[...] = y")
            aliasing.write(part, new, "x[...] = y")

    def with_layout(self, layout: str) -> Value:
        """Fix the memory order that this value has as an output."""
        return self._derive("layout", attr=shapes.named_order(layout, self.ndim, "with_layout"))

    def named(self, name: str) -> Value:
        """This value, called `name` in the printed graph, `explain` and the generated source.

        A later name replaces an earlier one. An input keeps its own, except as an output.
        """
        if not isinstance(name, str):
            raise BadType(f"named: got {type(name).__name__}, expected a str")
        if not name:
            raise BadValue("named: got an empty str, expected a name")
        self._graph._names[self._node] = name
        return self

    def __pow__(self, exponent: Any) -> Value:
        operators.require_float("pow", self, exponent)
        if not isinstance(exponent, int | float):
            return self._apply("pow", exponent)
        if exponent == 3:
            return self._apply("square") * self
        if cheaper := {2: "square", 0.5: "sqrt", -0.5: "rsqrt"}.get(exponent):
            return self._apply(cheaper)
        return self._apply("pow", Exact(as_float(exponent, "pow")))

    def __neg__(self) -> Value:
        operators.require_float("neg", self)
        return self._apply("neg")

    def __pos__(self) -> Value:
        operators.require_float("pos", self)
        return self

    def __abs__(self) -> Value:
        operators.require_float("abs", self)
        return self._apply("abs")

    def __invert__(self) -> Value:
        if (dtype := self._node.dtype) in INTEGERS:
            return self._apply("bit_xor", dtype.range.start + dtype.range.stop - 1)
        operators.require_bools("not", self)
        return self._apply("not")

    __add__, __radd__ = arithmetic("add"), arithmetic("add", True)
    __sub__, __rsub__ = arithmetic("sub"), arithmetic("sub", True)
    __mul__, __rmul__ = arithmetic("mul"), arithmetic("mul", True)
    __truediv__, __rtruediv__ = arithmetic("div"), arithmetic("div", True)
    __floordiv__, __rfloordiv__ = arithmetic("floordiv"), arithmetic("floordiv", True)
    __mod__, __rmod__ = arithmetic("mod"), arithmetic("mod", True)
    __rpow__ = arithmetic("pow", True)
    __and__, __or__, __xor__ = logic("and"), logic("or"), logic("xor")
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __lshift__, __rlshift__ = shift("lshift"), shift("lshift", True)
    __rshift__, __rrshift__ = shift("rshift"), shift("rshift", True)
    __lt__, __le__ = comparison("lt"), comparison("le")
    __gt__, __ge__ = comparison("gt"), comparison("ge")
    __eq__, __ne__ = comparison("eq"), comparison("ne")  # type: ignore[assignment]
    __iadd__, __isub__, __imul__ = augmented("add"), augmented("sub"), augmented("mul")
    __itruediv__, __ifloordiv__ = augmented("truediv"), augmented("floordiv")
    __imod__, __ipow__ = augmented("mod"), augmented("pow")
    __iand__, __ior__, __ixor__ = augmented("and"), augmented("or"), augmented("xor")
    __ilshift__, __irshift__ = augmented("lshift"), augmented("rshift")
    __hash__ = object.__hash__
