"""Lowers a program to one Task over named axes. Views become strides, or a trip through memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from normc.ir import sizes
from normc.ir.dtypes import BOOL, DType
from normc.ir.program import REDUCTIONS, Node, Program, is_exact, read_values, underlying
from normc.ir.sizes import Dim, Shape
from normc.passes.axes import Dims, Solver, Var, flat, fresh, leaves
from normc.passes.task import (
    BUILTIN,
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

_HEADROOM = 2.0**32  # scaled down by this, a sum overflows only if its mean does


@dataclass(frozen=True)
class _Place:
    """An Access whose axes are not settled yet."""

    buffer: Buffer
    strides: tuple[tuple[Var, Dim], ...]
    offset: tuple[Dim, ...] = ()

    def steps(self, variables: Sequence[Var]) -> list[tuple[Var, Dim]]:
        known: dict[Var, Dim] = {}
        for var, stride in self.strides:
            for leaf in reversed(leaves([var])):
                known[leaf], stride = stride, stride * leaf.size
        return [(leaf, known.get(leaf, 0)) for leaf in leaves(variables)]

    def runs(self, variables: Sequence[Var]) -> list[tuple[Dim, Dim]]:
        return merge_runs((var.size, stride) for var, stride in self.steps(variables))


@dataclass(frozen=True)
class _Value:
    step: int  # the recipe that makes its term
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


def converted(term: Term, dtype: DType) -> Term:
    """`term` rounded to `dtype`."""
    if dtype in (term.type, term.exact):
        return term
    if term.op in ("const", "param") and dtype is dtype.held and dtype is not BOOL:
        return term.pool.make(term.op, (), dtype, term.attr, term.hint)
    return term.pool.make("cast", (term,), dtype.held, dtype, term.hint)


def _moment(op: str, x: Term, axes: frozenset[Axis]) -> Term:
    """The "mean" or the "var", from sums of differences between the values."""
    moments = apply("moments", x, attr=axes, name="moments")
    if op == "mean":
        return apply("field", moments, attr="mean", name="mean")
    m2 = apply("field", moments, attr="m2", name="m2")
    return apply("div", m2, x.pool.const(extent(axes), x.type), name="var")


def _rescaled(op: str, x: Term, axes: frozenset[Axis]) -> Term:
    """The "mean" or the "var" of values whose differences or sums are not finite."""
    up, down = (x.pool.const(factor, x.type) for factor in (_HEADROOM, 1 / _HEADROOM))
    small = apply("mul", x, down)
    if op == "var":
        return apply("mul", apply("mul", _moment(op, small, axes), up), up)
    total = apply("sum", small, attr=axes, name="total")
    return apply("mul", apply("div", total, x.pool.const(extent(axes), x.type)), up)


def _finite_or(term: Term, other: Term) -> Term:
    finite = term.pool.make("lt", (apply("abs", term), term.pool.const(math.inf, term.type)), BOOL)
    return apply("where", finite, term, other, name=term.name)


class _Lowering:
    """Axes are settled only after the last node, so each node leaves a recipe to run then."""

    def __init__(
        self,
        program: Program,
        buffers: Sequence[Buffer],
        strides: Sequence[Sequence[Dim]],
        zeros: Collection[str],
    ) -> None:
        self.program, self.zeros = program, set(zeros)
        self.memory = list(zip(buffers, strides, strict=True))
        self.slots = {
            node: i for nodes in (program.arrays, program.floats) for i, node in enumerate(nodes)
        }
        self.solver, self.pool = Solver(program.symbolic), Pool()
        self.axis: Callable[[Var], Axis] = cache(lambda var: self.pool.axis(var.size))
        self.values: dict[Node, _Value] = {}
        self.recipes: list[Callable[[], Term]] = []
        self.terms: list[Term] = []
        self.stores: list[tuple[_Place, int]] = []
        self.with_variance: set[tuple[int, Any]] = set()

    def run(self) -> Task:
        program, seen = self.program, dict[object, _Value]()
        for node in program.nodes:
            if not self.is_empty(node):
                args = tuple(self.values.get(arg) for arg in node.args)
                key = (
                    node
                    if node in self.slots
                    else (node.op, args, node.shape, node.dtype, repr(node.attr), node.builtin)
                )
                self.values[node] = seen[key] = seen.get(key) or self.lower(node)
        results = [(len(program.arrays) + i, o.node) for i, o in enumerate(program.outputs)]
        for slot, node in results + [(self.slots[state], new) for state, new in program.updates]:
            if not self.is_empty(node):
                self.store(self.values[node], *self.memory[slot])
        for recipe in self.recipes:
            self.terms.append(recipe())
        read = read_values(program)
        for node, value in self.values.items():
            term = self.terms[value.step]
            if node.given_name and underlying(node) in read:  # else it names only an output
                self.pool.given_names[term] = node.given_name
            while node.op in REDUCTIONS and term.op in ("div", "field", "where"):
                term = term.args[1 if term.op == "where" else 0]
            if term.args:
                self.pool.origins.setdefault(term, node)
        task = Task(tuple(Store(self.access(p), self.terms[step]) for p, step in self.stores))
        self.pool.arrays = [self.array(node) for node in program.arrays if node in self.values]
        return task

    def array(self, node: Node) -> Array:
        _, strides = self.memory[self.slots[node]]
        pairs = zip(self.values[node].dims, strides, strict=True)
        dims = tuple(tuple(map(self.axis, leaves(dim))) if step != 0 else () for dim, step in pairs)
        return Array(dims, strides, node.dtype)

    def is_empty(self, node: Node) -> bool:
        return 0 in node.shape or not self.zeros.isdisjoint(sizes.symbols(*node.shape))

    def access(self, place: _Place) -> Access:
        steps = place.steps([var for var, _ in place.strides])
        strides = sorted((self.axis(var), stride) for var, stride in steps if stride != 0)
        return Access(place.buffer, tuple(strides), tuple(o for o in place.offset if o != 0))

    def value(self, dims: Dims, recipe: Callable[[], Term], place: _Place | None = None) -> _Value:
        self.recipes.append(recipe)
        self.solver.own(dims)
        return _Value(len(self.recipes) - 1, dims, place)

    def load(
        self, buffer: Buffer, runs: Sequence[Sequence[tuple[Dim, Dim]]], *offset: Dim
    ) -> _Value:
        """A value with new axes, given each dimension's (size, stride) runs."""
        steps = [[(Var(size), stride) for size, stride in dim if size != 1] for dim in runs]
        place = _Place(buffer, tuple(step for dim in steps for step in dim), offset)
        dims = tuple(tuple(var for var, _ in dim) for dim in steps)
        return self.value(dims, lambda: self.pool.load(self.access(place)), place)

    def store(self, value: _Value, buffer: Buffer, strides: Sequence[Dim], *offset: Dim) -> None:
        steps = []
        for dim, stride in zip(value.dims, strides, strict=True):
            for var in reversed(dim):
                steps.append((var, stride))
                stride = stride * var.size
        self.stores.append((_Place(buffer, tuple(steps), offset), value.step))

    def constant(self, number: Any, node: Node) -> _Value:
        return self.value(fresh(node.shape), lambda: self.pool.const(number, node.dtype.held))

    def temporary(self, node: Node, reason: str) -> tuple[Buffer, list[Dim], _Value]:
        dtype, shape = node.dtype if is_exact(node) else node.dtype.held, node.shape
        buffer = Buffer(
            node.given_name or node.name or "temp", dtype, count=sizes.product(shape), reason=reason
        )
        strides = [sizes.product(shape[i + 1 :]) for i in range(len(shape))]
        return buffer, strides, self.load(buffer, [[r] for r in zip(shape, strides, strict=True)])

    def spill(self, node: Node, reason: str) -> _Value:
        buffer, strides, loaded = self.temporary(node, f"{self.program.labels[node]} {reason}")
        self.store(self.values[node], buffer, strides)
        return loaded

    def attempt(self, node: Node, use: Callable[[_Value], _Value | None], reason: str) -> _Value:
        """Use a value as it is; failing that with axes of its own; failing that, from a copy."""
        value = self.values[node]
        result = use(value)
        if result is None and (place := value.place):
            result = use(self.load(place.buffer, list(map(place.runs, value.dims)), *place.offset))
        result = result or use(self.spill(node, reason))
        assert result is not None
        return result

    def lower(self, node: Node) -> _Value:
        op, attr = node.op, node.attr
        if op == "input":
            buffer, strides = self.memory[self.slots[node]]
            return self.load(buffer, [[run] for run in zip(node.shape, strides, strict=True)])
        if op == "constant":
            return self.constant(attr, node)
        if not node.args:
            name = node.name or "number"
            return self.value(
                (), lambda: self.pool.make("param", (), node.dtype, self.slots[node], name)
            )
        arg = node.args[0]
        if self.is_empty(arg):
            return self.constant(0 if op in ("sum", "pad") else math.nan, node)
        value = self.values[arg]
        if op == "layout" or (op == "retype" and arg.dtype.held is node.dtype.held):
            return value
        if op == "permute":
            return replace(value, dims=tuple(value.dims[i] for i in attr))
        if op == "broadcast":
            dims = tuple(old or new for old, new in zip(value.dims, fresh(node.shape), strict=True))
            self.solver.own(dims)
            return replace(value, dims=dims)
        if op == "reshape":
            return self.attempt(
                arg, lambda v: self.reshape(v, node.shape), "is reshaped across its axes"
            )
        if op == "slice":
            return self.attempt(arg, lambda v: self.slice(v, node), "is sliced")
        if op == "pad":
            return self.pad(value, node)
        return self.reduce(value, node) if op in REDUCTIONS else self.elementwise(node)

    def reshape(self, value: _Value, shape: Shape) -> _Value | None:
        dims = self.solver.regroup(flat(value.dims), shape)
        if dims is None and (place := value.place):
            value = self.load(place.buffer, [place.runs(flat(value.dims))], *place.offset)
            dims = self.solver.regroup(flat(value.dims), shape)
        return None if dims is None else replace(value, dims=dims)

    def slice(self, value: _Value, node: Node) -> _Value | None:
        if (place := value.place) is None:
            return None
        runs, offset, whole = list(map(place.runs, value.dims)), list(place.offset), []
        for i, ((start, step), count) in enumerate(zip(node.attr, node.shape, strict=True)):
            if (start, step, count) == (0, 1, node.args[0].shape[i]):
                whole.append(i)
            elif len(runs[i]) > 1:
                return None
            elif runs[i]:
                offset.append(runs[i][0][1] * start)
                runs[i] = [(count, runs[i][0][1] * step)]
        result = self.load(place.buffer, runs, *offset)
        for i in whole:
            self.solver.unify(result.dims[i], value.dims[i])
        return result

    def pad(self, value: _Value, node: Node) -> _Value:
        buffer, strides, loaded = self.temporary(node, "a slice's gradient is padded with zeros")
        self.store(self.constant(0, node), buffer, strides)
        pairs = list(zip(node.attr, strides, strict=True))
        steps = [stride * step for (_, step), stride in pairs]
        self.store(value, buffer, steps, *(stride * start for (start, _), stride in pairs))
        return loaded

    def elementwise(self, node: Node) -> _Value:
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
        mark = BUILTIN if node.builtin else None

        def recipe() -> Term:
            args = [self.terms[step] for step in steps]
            if node.op in ("cast", "retype"):
                return converted(args[0], node.dtype if node.op == "cast" else node.dtype.held)
            args = list(map(converted, args, node.operand_types()))
            if node.op != "normalize":
                return self.pool.make(node.op, args, node.dtype.held, mark, node.name)
            centered = apply("sub", args[0], args[2], name="centered") if args[2:] else args[0]
            return apply("mul", centered, args[1], attr=BUILTIN, name=node.name)

        return self.value(tuple(dims), recipe)

    def reduce(self, value: _Value, node: Node) -> _Value:
        over = tuple(value.dims[i] for i in node.attr)
        key = (value.step, over)
        if node.op == "var":
            self.with_variance.add(key)

        def recipe() -> Term:
            x = converted(self.terms[value.step], node.dtype.held)
            every = frozenset(map(self.axis, flat(over)))
            axes = every & x.axes
            count = self.pool.const(extent(axes), x.type)
            if node.op == "var" or (node.op == "mean" and key in self.with_variance):
                if not axes:
                    return x if node.op == "mean" else apply("sub", x, x)
                found = _moment(node.op, x, axes)
                return found if node.builtin else _finite_or(found, _rescaled(node.op, x, axes))
            op = "max" if node.op == "max" else "sum"
            total = (
                apply(op, x, attr=axes, name="largest" if op == "max" else "total") if axes else x
            )
            if node.op == "mean" and axes:
                return apply("div", total, count, name=node.name or "mean")
            if node.op == "sum" and axes != every:
                return apply("mul", total, self.pool.const(extent(every - axes), x.type))
            return total

        return self.value(
            tuple(() if i in node.attr else d for i, d in enumerate(value.dims)), recipe
        )
