"""Lowers a program to one Task over named axes. Views become strides, or a trip through memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

from normc.ir import pieces, sizes
from normc.ir.dtypes import BOOL, FLOAT8_E4M3, FLOAT32, INT64, DType
from normc.ir.pieces import Cut, Negative
from normc.ir.program import Node, Program
from normc.ir.sizes import Dim, Shape
from normc.ir.structural import REDUCTIONS, STRUCTURAL
from normc.ir.task_builder import BUILTIN, Memory, Reduced, dense
from normc.ir.views import is_exact, read_values, underlying
from normc.passes import picks
from normc.passes.access import Access, Affine, Axis, Bound, Buffer, Lookup, extent
from normc.passes.axes import Dims, Place, Solver, Var, flat, fresh, resolved, size_of
from normc.passes.cuts import Cuts
from normc.passes.results import Results, needed_stores
from normc.passes.substitution import Substitution
from normc.passes.task import Array, Pool, Store, Task, Term, apply

MAX_WINDOWS = 6  # each can double the terms below it, so a deeper value goes through memory


@dataclass(frozen=True)
class _Value:
    step: int  # the thunk that makes its term
    dims: Dims
    place: Place | None = None  # where it is, if it is a view of memory
    windows: int = 0  # the most that lie between it and a load


def lower(
    program: Program,
    buffers: Sequence[Buffer],
    strides: Sequence[Sequence[Dim]],
    zeros: Collection[str] = (),
    cuts: Cuts | None = None,
) -> Task:
    """`buffers` and `strides` go with `program.buffers`; `zeros` are the symbols that are 0."""
    return _Lowering(program, buffers, strides, zeros, cuts).run()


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
        cuts: Cuts | None,
    ) -> None:
        self.program, self.zeros, self.cuts = program, set(zeros), cuts
        self.uncut: dict[Node, _Value] = {}  # what those were before they went through memory
        self.buffers = list(zip(buffers, strides, strict=True))
        self.slots = {
            node: i for nodes in (program.arrays, program.floats) for i, node in enumerate(nodes)
        }
        self.solver, self.pool = Solver(program.symbolic), Pool()
        self.axis: Callable[[Var], Axis] = cache(lambda var: self.pool.axis(var.size))
        self.values: dict[Node, _Value] = {}
        self.thunks: list[Callable[[], Term]] = []
        self.terms: list[Term] = []
        self.stores: list[tuple[Place, int]] = []
        updated = (buffers[self.slots[state]] for state, _ in program.updates)
        self.overwritten = {*updated, *(buffer.alias for buffer in buffers if buffer.alias)}
        # Each concatenation of a reduction's rows: its axis, and each piece's own.
        self.seams: list[tuple[tuple[Var, ...], dict[Cut, tuple[Var, ...]]]] = []
        self.has_picks = False
        self.user: Node | None = None  # the node that is being lowered
        self.pool.labels = program.labels
        self.reductions: dict[object, set[str]] = {}  # the ops, by their operand and axes

    def run(self) -> Task:
        program, seen = self.program, dict[object, _Value]()
        for node in program.computed:
            if not self.is_empty(node):
                key, self.user = self.identity(node), node
                self.values[node] = seen[key] = seen.get(key) or self.lower(node)
                self.cut(node)
        results = [(len(program.arrays) + i, o.node) for i, o in enumerate(program.outputs)]
        results += [(self.slots[state], new) for state, new in program.updates]
        storing, self.user = Results(self, program), None
        for slot, node in results:
            if not self.is_empty(node):
                storing.store(node, _strided(node, *self.buffers[slot]))
        for thunk in self.thunks:
            self.terms.append(thunk())
        self.annotate()
        stores = (Store(self.access(place), self.terms[step]) for place, step in self.stores)
        cuts = self.cuts.stores if self.cuts else []
        task = needed_stores([*cuts, *map(picks.kept_if_packing, stores)])
        if self.cuts:
            task = self.cuts.into_outputs(task, [b for b, _ in self.buffers[len(program.arrays) :]])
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

        value = self.elementwise(node, rule)
        # At another index its operand's statistics would be summed again, perhaps to other bits,
        # and then no element would equal the maximum. So any later window goes through memory.
        return replace(value, windows=MAX_WINDOWS) if _finds_maximum(node) else value

    def cut(self, node: Node) -> None:
        """Send the node's value through memory if the schedule says so, unless it is there."""
        value, cuts = self.values[node], self.cuts
        if not cuts or node not in cuts or value.place:
            return

        def thunk() -> Term:
            runs = [self.axes([var]) for dim in value.dims for var in dim]
            return cuts.through_memory(node, self.resolved(value), runs)

        self.uncut[node], self.values[node] = value, self.value(value.dims, thunk)

    def annotate(self) -> None:
        """Tell the pool each term's given name, and the node that it works out."""
        read = read_values(self.program)
        for node, value in (self.values | self.uncut).items():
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
        return 0 in sizes.zeroed(node.shape, self.zeros)

    def axes(self, variables: Iterable[Var]) -> tuple[Axis, ...]:
        return tuple(map(self.axis, resolved(variables)))

    def affine(self, place: Place) -> Affine:
        steps = place.steps([var for var, _ in place.strides])
        strides = sorted((self.axis(var), stride) for var, stride in steps if stride != 0)
        return Affine(strides=tuple(strides), offset=sizes.terms(*place.offset))

    def access(self, place: Place) -> Access:
        affine, lookup = self.affine(place), None
        if place.lookup:
            lookup = Lookup(self.access(place.lookup[0]), *place.lookup[1:])
        limits = ((self.affine(along), size) for along, size in place.bounds)
        bounds = tuple(Bound(size, strides=a.strides, offset=a.offset) for a, size in limits)
        return Access(
            place.buffer, bounds, lookup, place.tiling, strides=affine.strides, offset=affine.offset
        )

    def value(
        self, dims: Dims, thunk: Callable[[], Term], *sources: _Value, place: Place | None = None
    ) -> _Value:
        self.thunks.append(thunk)
        self.solver.own(dims)
        windows = max((source.windows for source in sources), default=0)
        return _Value(len(self.thunks) - 1, dims, place, windows)

    def store_at(self, value: _Value, place: Place) -> None:
        dtype = place.buffer.dtype
        rounded = self.value(value.dims, lambda: self.converted(self.terms[value.step], dtype))
        self.stores.append((place, rounded.step))

    def join(self, dims: list[tuple[Var, ...]], value: _Value) -> _Value | None:
        """Broadcast `value` against `dims`, which take in its axes."""
        joined = list(dims)
        for i, dim in enumerate(value.dims, len(dims) - len(value.dims)):
            if joined[i] and dim and not self.solver.unify(joined[i], dim):
                return None
            # A window needs to know whether every load below steps evenly over a dimension.
            split = joined[i] and dim and len(joined[i]) + len(dim) > 2
            joined[i] = tuple(resolved(dim)) if split else joined[i] or dim
        axes = flat(tuple(joined))
        if len(set(axes)) < len(axes):
            return None
        dims[:] = joined
        self.solver.own(tuple(dims))
        return value

    def joined(self, node: Node) -> tuple[Dims, list[_Value]]:
        """The node's operands, broadcast together."""
        dims: list[tuple[Var, ...]] = [()] * len(node.shape)
        join = partial(self.join, dims)
        args = [self.attempt(arg, join, "is used in two arrangements") for arg in node.args]
        return tuple(dims), args

    def strided(self, node: Node, dimensions: Iterable[int], what: str) -> Memory:
        """The node's value in memory, where these dimensions step evenly."""

        def suits(value: _Value) -> _Value | None:
            memory = self.memory(value)
            even = memory and all(len(memory.runs[i]) <= 1 for i in dimensions)
            # An index is read whenever what it indexes is, so it must outlast the call's writes.
            stale = memory and what == "an index" and memory.buffer in self.overwritten
            return value if even and not stale else None

        memory = self.memory(self.attempt(node, suits, f"is computed, and serves as {what}"))
        assert memory is not None
        return memory

    def lookup(self, index: Node, dims: Dims, table: Memory, negative: Negative) -> Any:
        """The `Place.lookup` that takes rows of `table` by `index`, which runs over `dims`."""
        memory = self.strided(index, range(len(index.shape)), "an index")
        ((size, stride),) = table.runs[0] or [(1, 0)]
        return Place.over(dims, memory), stride, size, negative

    def picked(self, value: _Value, axis: int, start: Dim, step: int, count: Dim) -> _Value | None:
        """A window that takes one of each few neighbours in a row, as a "pick" term."""
        dim = resolved(value.dims[axis])
        few = size_of(dim) if count == 1 else step
        fits = few in picks.SIZES and count * few == size_of(dim) and isinstance(start, int)
        if not fits or not self.solver.is_reduced(dim[-1]) or value.windows >= MAX_WINDOWS:
            return None
        split = self.solver.regroup(dim, (count, few))
        if not split or len(split[1]) > 1:
            return None
        outer, among = split
        dims = (*value.dims[:axis], outer, *value.dims[axis + 1 :])
        self.has_picks = True
        result = self.value(dims, lambda: picks.pick(self.resolved(value), self.axes(among), start))
        return replace(result, windows=value.windows + 1)

    def resolved(self, value: _Value) -> Term:
        """Its term, fit to be reduced or indexed again."""
        term = self.terms[value.step]
        return picks.resolved(term) if self.has_picks else term

    # The rest is the `TaskBuilder` protocol, which says what each method does.

    def operand(self, node: Node) -> _Value:
        return self.values[node.args[0]]

    def attempt(self, node: Node, use: Callable[[_Value], _Value | None], reason: str) -> _Value:
        value = self.values[node]
        result = use(value)
        if result is None and (memory := self.memory(value)):
            result = use(self.load(memory))  # with axes of its own
        if result is None:
            memory = self.temporary(node, f"it {reason}")
            copy = self.load(memory)
            self.store(value, memory)
            result = use(copy)
        assert result is not None
        return result

    def constant(self, number: float | Dim, node: Node) -> _Value:
        return self.value(fresh(node.shape), lambda: self.pool.const(number, node.dtype.held))

    def lowered(self, node: Node) -> _Value | None:
        return self.values.get(node)

    def elementwise(self, node: Node, rule: Callable[..., Term]) -> _Value:
        dims, args = self.joined(node)
        return self.value(dims, lambda: rule(*(self.terms[a.step] for a in args)), *args)

    def combined(self, value: _Value, other: _Value, rule: Callable[[Term, Term], Term]) -> _Value:
        def thunk() -> Term:
            return rule(self.terms[value.step], self.terms[other.step])

        return self.value(value.dims, thunk, value, other)

    def reduction(self, node: Node, rule: Callable[[Reduced], Term]) -> _Value:
        value, masks = self.operand(node), list[_Value]()
        if node.args[1:]:
            dims, (value, *masks) = self.joined(node)
            value = replace(value, dims=dims)
        over = tuple(value.dims[i] for i in node.attr)
        ops = self.reductions.setdefault((value.step, over, *(m.step for m in masks)), set())
        ops.add(node.op)

        def thunk() -> Term:
            x = self.converted(self.resolved(value), node.dtype.held)
            every = frozenset(map(self.axis, flat(over)))
            mask = self.resolved(*masks) if masks else None
            axes = every & (x.axes | mask.axes if mask else x.axes)
            count, repeats = self.number(extent(axes), x), extent(every - axes)
            return rule(Reduced(x, axes, count, repeats, ops, mask))

        kept = tuple(() if i in node.attr else dim for i, dim in enumerate(value.dims))
        self.solver.note_reduction(kept, over)
        return self.value(kept, thunk, value, *masks)

    def window(
        self, value: _Value, axis: int, start: Dim, step: int, count: Dim, masked: bool = False
    ) -> _Value | None:
        """If `masked`, it may reach past the value's ends, where it holds anything."""
        if not value.dims[axis]:
            return value
        if not masked and (picked := self.picked(value, axis, start, step, count)):
            return picked
        old, *inner = value.dims[axis]
        first, length = (sizes.divide(n, size_of(inner)) for n in (start, count))
        if first is None or length is None or (inner and step != 1) or value.windows >= MAX_WINDOWS:
            return None
        new = () if length == 1 else (self.solver.standing_for(old, length),)

        def thunk() -> Term:
            move = Substitution(self.axes([old]), self.axes(new), first, step, masked)
            return move.of_term(self.resolved(value))

        dims = (*value.dims[:axis], (*new, *inner), *value.dims[axis + 1 :])
        return replace(self.value(dims, thunk), windows=value.windows + 1)

    def concatenated(self, node: Node, axis: int) -> _Value:
        total, dims = node.shape[axis], list[tuple[Var, ...]]([()] * len(node.shape))
        dims[axis] = along = () if total == 1 else (self.solver.across_seams(total),)
        found: list[tuple[_Value, Dim]] = []  # each operand, and where it ends
        own: dict[Cut, tuple[Var, ...]] = {}  # each operand's own axes along it
        for arg, cut in zip(node.args, pieces.places(node), strict=True):
            _, start, _, length = cut

            def joined(value: _Value, cut: Cut = cut) -> _Value | None:
                own[cut] = value.dims[axis]
                moved = self.window(value, axis, cut.start * -1, 1, total, masked=True)
                return moved and self.join(dims, moved)

            if not self.is_empty(arg):
                found.append(
                    (self.attempt(arg, joined, "is concatenated"), sizes.plus(start, length))
                )

        if any(map(self.solver.counts_rows, own.values())):
            self.seams.append((along, own))

        def thunk() -> Term:
            place = self.affine(Place(None, tuple((var, 1) for var in along)))
            result = self.converted(self.terms[found[-1][0].step], node.dtype.held)
            for value, end in reversed(found[:-1]):
                inside = self.pool.make("inside", (), BOOL, Bound(end, strides=place.strides))
                term = self.converted(self.terms[value.step], node.dtype.held)
                result = apply("where", inside, term, result)
            return result

        return self.value(tuple(dims), thunk, *(value for value, _ in found))

    def taken_apart(self, value: _Value) -> list[tuple[Cut, _Value]]:
        for (along, own), (axis, dim) in product(self.seams, enumerate(value.dims)):
            if resolved(dim) != resolved(along) or self.solver.reduced_stretch(dim) != 1:
                continue
            cuts = [cut._replace(axis=axis) for cut in own]
            if all(parts := [self.window(value, *cut) for cut in cuts]):
                found = [(cut, part) for cut, part in zip(cuts, parts, strict=True) if part]
                for (_, part), original in zip(found, own.values(), strict=True):
                    self.solver.unify(part.dims[axis], original)
                return found
        return []

    def gathered(self, table: Node, index: Node, negative: Negative) -> _Value:
        memory, leading = self.strided(table, [0], "a table"), fresh(index.shape)
        row = self.load(memory._replace(runs=memory.runs[1:]))
        assert row.place is not None
        place = replace(row.place, lookup=self.lookup(index, leading, memory, negative))
        return self.value((*leading, *row.dims), lambda: self.pool.load(self.access(place)))

    def positions(self, shape: Shape) -> _Value:
        dims = fresh(shape)
        place = Place.over(dims, dense(None, shape))
        return self.value(dims, lambda: self.pool.make("position", (), INT64, self.affine(place)))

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
        labels = self.program.labels
        user = f" for {labels[self.user]}" if self.user and self.user is not node else ""
        reason = f"{labels[node]} goes through memory{user}: {reason}"
        buffer = Buffer(name, dtype, count=sizes.product(shape), reason=reason)
        return dense(buffer, shape)

    def load(self, memory: Memory) -> _Value:
        steps = [[(Var(size), stride) for size, stride in dim if size != 1] for dim in memory.runs]
        place = Place(memory.buffer, tuple(step for dim in steps for step in dim), memory.offset)
        dims = tuple(tuple(var for var, _ in dim) for dim in steps)
        return self.value(dims, lambda: self.pool.load(self.access(place)), place=place)

    def store(
        self, value: _Value, memory: Memory, index: Node | None = None, negative: Negative = "fails"
    ) -> None:
        if index is None:
            place = Place.over(value.dims, memory)
        else:
            rank = len(index.shape)
            place = Place.over(value.dims[rank:], memory._replace(runs=memory.runs[1:]))
            place = replace(place, lookup=self.lookup(index, value.dims[:rank], memory, negative))
        self.store_at(value, place)

    def follow_reduction(self, value: _Value) -> None:
        self.solver.follow_reduction(value.dims)

    def cuts_reduction(self, value: _Value, cut: Cut) -> bool:
        unit = self.solver.reduced_stretch(value.dims[cut.axis])
        return any(sizes.divide(size, unit) is None for size in (cut.start, cut.length))

    def store_part(self, value: _Value, cuts: Sequence[Cut], memory: Memory) -> None:
        bounds = []
        for axis, start, _, length in cuts:
            along = Memory(None, [[(length, 1)]], (start * -1,))
            bounds.append((Place.over((value.dims[axis],), along), length))
            memory = memory.sliced(axis, start * -1, 1, length)
        self.store_at(value, replace(Place.over(value.dims, memory), bounds=tuple(bounds)))

    def is_input(self, memory: Memory) -> bool:
        return memory.buffer in self.overwritten

    def number(self, number: float | Dim, like: Term) -> Term:
        return self.pool.const(number, like.type)

    def converted(self, term: Term, dtype: DType) -> Term:
        if dtype in (term.type, term.exact):
            return term
        whole = term.op == "const" and isinstance(term.attr, int | sizes.Size)
        plain = term.op in ("const", "param") and dtype is dtype.held and dtype.is_float
        if plain or (whole and dtype is INT64):
            return self.pool.make(term.op, (), dtype, term.attr, term.hint)
        hint = term.hint
        if dtype is FLOAT8_E4M3:
            term = _unclamped(term) or apply("nan_if_infinite", self.converted(term, FLOAT32))
        return self.pool.make("cast", (term,), dtype.held, dtype, hint)


def _finds_maximum(node: Node) -> bool:
    """Whether it is `x == max(x)`, as in a maximum's gradient."""
    return node.op == "eq" and any(a.op == "max" and a.args[0] in node.args for a in node.args)


def _unclamped(term: Term) -> Term | None:
    """What `term` holds within float8_e4m3fn's range, as a cast in a Task does by itself."""
    for op, end in (("at_most", 448), ("at_least", -448)):
        if term.op != op or term.type is not FLOAT32:
            return None
        term, bound = term.args
        if bound.op != "const" or bound.attr != end:
            return None
    return _unclamped(term) or term


def _strided(node: Node, buffer: Buffer, strides: Sequence[Dim]) -> Memory:
    return Memory(buffer, [[run] for run in zip(node.shape, strides, strict=True)])
