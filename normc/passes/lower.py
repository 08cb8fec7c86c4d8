"""Lowers a program to one Task over named axes. Views become strides, or a trip through memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from normc.ir import sizes
from normc.ir.dtypes import BOOL, DType
from normc.ir.program import Node, Program
from normc.ir.sizes import Dim, Shape
from normc.ir.structural import REDUCTIONS, STRUCTURAL
from normc.ir.task_builder import BUILTIN, Memory, Reduced
from normc.ir.views import is_exact, read_values, underlying
from normc.passes.axes import Dims, Solver, Var, flat, fresh, resolved
from normc.passes.task import (
    Access,
    Array,
    Axis,
    Buffer,
    Pool,
    Store,
    Task,
    Term,
    apply,
    extent,
    merge_runs,
)


@dataclass(frozen=True)
class _Place:
    """An Access whose axes are not settled yet."""

    buffer: Buffer
    strides: tuple[tuple[Var, Dim], ...]
    offset: tuple[Dim, ...] = ()

    def steps(self, variables: Sequence[Var]) -> list[tuple[Var, Dim]]:
        known: dict[Var, Dim] = {}
        for var, stride in self.strides:
            for leaf in reversed(resolved([var])):
                known[leaf], stride = stride, stride * leaf.size
        return [(leaf, known.get(leaf, 0)) for leaf in resolved(variables)]

    def runs(self, variables: Sequence[Var]) -> list[tuple[Dim, Dim]]:
        return merge_runs((var.size, stride) for var, stride in self.steps(variables))


@dataclass(frozen=True)
class _Value:
    step: int  # the thunk that makes its term
    dims: Dims
    place: _Place | None = None  # where it is, if it is a view of memory


def lower(
    program: Program,
    buffers: Sequence[Buffer],
    strides: Sequence[Sequence[Dim]],
    zeros: Collection[str] = (),
) -> Task:
    """`buffers` and `strides` go with `program.buffers`; `zeros` are the symbols that are 0."""
    return _Lowering(program, buffers, strides, zeros).run()


class _Lowering:
    """The `TaskBuilder` that structural ops are lowered with.

    Axes are settled only after the last node, so each node leaves a thunk to run then.
    """

    apply = staticmethod(apply)

    def __init__(
        self,
        program: Program,
        buffers: Sequence[Buffer],
        strides: Sequence[Sequence[Dim]],
        zeros: Collection[str],
    ) -> None:
        self.program, self.zeros = program, set(zeros)
        self.buffers = list(zip(buffers, strides, strict=True))
        self.slots = {
            node: i for nodes in (program.arrays, program.floats) for i, node in enumerate(nodes)
        }
        self.solver, self.pool = Solver(program.symbolic), Pool()
        self.axis: Callable[[Var], Axis] = cache(lambda var: self.pool.axis(var.size))
        self.values: dict[Node, _Value] = {}
        self.thunks: list[Callable[[], Term]] = []
        self.terms: list[Term] = []
        self.stores: list[tuple[_Place, int]] = []
        self.reductions: dict[object, set[str]] = {}  # the ops, by their operand and axes

    def run(self) -> Task:
        program, seen = self.program, dict[object, _Value]()
        for node in program.nodes:
            if not self.is_empty(node):
                key = self.identity(node)
                self.values[node] = seen[key] = seen.get(key) or self.lower(node)
        results = [(len(program.arrays) + i, o.node) for i, o in enumerate(program.outputs)]
        results += [(self.slots[state], new) for state, new in program.updates]
        for slot, node in results:
            if not self.is_empty(node):
                self.store(self.values[node], _strided(node, *self.buffers[slot]))
        for thunk in self.thunks:
            self.terms.append(thunk())
        self.annotate()
        task = Task(tuple(Store(self.access(p), self.terms[step]) for p, step in self.stores))
        self.pool.arrays = [self.array(node) for node in program.arrays if node in self.values]
        return task

    def identity(self, node: Node) -> object:
        """The same for nodes that compute the same."""
        if node in self.slots:
            return node
        args = tuple(self.values.get(arg) for arg in node.args)
        return node.op, args, node.shape, node.dtype, repr(node.attr), node.builtin

    def lower(self, node: Node) -> _Value:
        if node.op == "input":
            return self.load(_strided(node, *self.buffers[self.slots[node]]))
        if node.op == "constant":
            return self.constant(node.attr, node)
        if not node.args:
            slot, name = self.slots[node], node.name or "number"
            return self.value((), lambda: self.pool.make("param", (), node.dtype, slot, name))
        if op := STRUCTURAL.get(node.op):
            empty = all(map(self.is_empty, node.args))
            value: _Value = self.constant(op.of_empty, node) if empty else op.lower(self, node)
            return value

        def rule(*operands: Term) -> Term:
            args = list(map(self.converted, operands, node.operand_types()))
            mark = BUILTIN if node.builtin else None
            return self.pool.make(node.op, args, node.dtype.held, mark, node.name)

        return self.elementwise(node, rule)

    def annotate(self) -> None:
        """Tell the pool each term's given name, and the node that it works out."""
        read = read_values(self.program)
        for node, value in self.values.items():
            term = self.terms[value.step]
            if node.given_name and underlying(node) in read:  # else it names only an output
                self.pool.given_names[term] = node.given_name
            while node.op in REDUCTIONS and term.op in ("div", "field", "where"):
                term = term.args[1 if term.op == "where" else 0]
            if term.args:
                self.pool.origins.setdefault(term, node)

    def array(self, node: Node) -> Array:
        _, strides = self.buffers[self.slots[node]]
        pairs = zip(self.values[node].dims, strides, strict=True)
        dims = tuple(
            tuple(map(self.axis, resolved(dim))) if step != 0 else () for dim, step in pairs
        )
        return Array(dims, strides, node.dtype)

    def is_empty(self, node: Node) -> bool:
        return 0 in node.shape or not self.zeros.isdisjoint(sizes.symbols(*node.shape))

    def access(self, place: _Place) -> Access:
        steps = place.steps([var for var, _ in place.strides])
        strides = sorted((self.axis(var), stride) for var, stride in steps if stride != 0)
        return Access(place.buffer, tuple(strides), tuple(o for o in place.offset if o != 0))

    def value(self, dims: Dims, thunk: Callable[[], Term], place: _Place | None = None) -> _Value:
        self.thunks.append(thunk)
        self.solver.own(dims)
        return _Value(len(self.thunks) - 1, dims, place)

    # The rest is the `TaskBuilder` protocol, which says what each method does.

    def operand(self, node: Node) -> _Value:
        return self.values[node.args[0]]

    def attempt(self, node: Node, use: Callable[[_Value], _Value | None], reason: str) -> _Value:
        value = self.values[node]
        result = use(value)
        if result is None and (memory := self.memory(value)):
            result = use(self.load(memory))  # with axes of its own
        if result is None:
            memory = self.temporary(node, f"{self.program.labels[node]} {reason}")
            copy = self.load(memory)
            self.store(value, memory)
            result = use(copy)
        assert result is not None
        return result

    def constant(self, number: float | Dim, node: Node) -> _Value:
        return self.value(fresh(node.shape), lambda: self.pool.const(number, node.dtype.held))

    def elementwise(self, node: Node, rule: Callable[..., Term]) -> _Value:
        dims: list[tuple[Var, ...]] = [()] * len(node.shape)

        def join(value: _Value) -> _Value | None:
            joined = list(dims)
            for i, dim in enumerate(value.dims, len(dims) - len(value.dims)):
                if joined[i] and dim and not self.solver.unify(joined[i], dim):
                    return None
                joined[i] = joined[i] or dim
            axes = flat(tuple(joined))
            if len(set(axes)) < len(axes):
                return None
            dims[:] = joined
            self.solver.own(tuple(dims))
            return value

        steps = [self.attempt(a, join, "is used in two arrangements").step for a in node.args]
        return self.value(tuple(dims), lambda: rule(*(self.terms[step] for step in steps)))

    def reduction(self, node: Node, rule: Callable[[Reduced], Term]) -> _Value:
        value = self.operand(node)
        over = tuple(value.dims[i] for i in node.attr)
        ops = self.reductions.setdefault((value.step, over), set())
        ops.add(node.op)

        def thunk() -> Term:
            x = self.converted(self.terms[value.step], node.dtype.held)
            every = frozenset(map(self.axis, flat(over)))
            axes = every & x.axes
            return rule(Reduced(x, axes, self.number(extent(axes), x), extent(every - axes), ops))

        kept = tuple(() if i in node.attr else dim for i, dim in enumerate(value.dims))
        return self.value(kept, thunk)

    def rearranged(self, value: _Value, order: Iterable[int], shape: Shape) -> _Value:
        dims = tuple(value.dims[i] or new for i, new in zip(order, fresh(shape), strict=True))
        self.solver.own(dims)
        return replace(value, dims=dims)

    def regrouped(self, value: _Value, shape: Shape) -> _Value | None:
        dims = self.solver.regroup(flat(value.dims), shape)
        if dims is None and (place := value.place):  # axes that are adjacent in memory can merge
            value = self.load(Memory(place.buffer, [place.runs(flat(value.dims))], place.offset))
            dims = self.solver.regroup(flat(value.dims), shape)
        return None if dims is None else replace(value, dims=dims)

    def share_axes(self, a: _Value, b: _Value, dimension: int) -> None:
        self.solver.unify(a.dims[dimension], b.dims[dimension])

    def memory(self, value: _Value) -> Memory | None:
        if (place := value.place) is None:
            return None
        return Memory(place.buffer, list(map(place.runs, value.dims)), place.offset)

    def temporary(self, node: Node, reason: str) -> Memory:
        name, shape = node.given_name or node.name or "temp", node.shape
        dtype = node.dtype if is_exact(node) else node.dtype.held
        buffer = Buffer(name, dtype, count=sizes.product(shape), reason=reason)
        return _strided(node, buffer, [sizes.product(shape[i + 1 :]) for i in range(len(shape))])

    def load(self, memory: Memory) -> _Value:
        steps = [[(Var(size), stride) for size, stride in dim if size != 1] for dim in memory.runs]
        place = _Place(memory.buffer, tuple(step for dim in steps for step in dim), memory.offset)
        dims = tuple(tuple(var for var, _ in dim) for dim in steps)
        return self.value(dims, lambda: self.pool.load(self.access(place)), place)

    def store(self, value: _Value, memory: Memory) -> None:
        steps = []
        for dim, ((_, stride),) in zip(value.dims, memory.runs, strict=True):
            for var in reversed(dim):
                steps.append((var, stride))
                stride = stride * var.size
        self.stores.append((_Place(memory.buffer, tuple(steps), memory.offset), value.step))

    def number(self, number: float | Dim, like: Term) -> Term:
        return self.pool.const(number, like.type)

    def converted(self, term: Term, dtype: DType) -> Term:
        if dtype in (term.type, term.exact):
            return term
        if term.op in ("const", "param") and dtype is dtype.held and dtype is not BOOL:
            return self.pool.make(term.op, (), dtype, term.attr, term.hint)
        return self.pool.make("cast", (term,), dtype.held, dtype, term.hint)


def _strided(node: Node, buffer: Buffer, strides: Sequence[Dim]) -> Memory:
    return Memory(buffer, [[run] for run in zip(node.shape, strides, strict=True)])
