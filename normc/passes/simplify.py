"""Rewrites of a Task: moving work out of the element loop, and cutting its axes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

from normc.ir import sizes
from normc.ir.ops import OPS
from normc.ir.sizes import Size
from normc.ir.task_builder import BUILTIN
from normc.passes.access import Axis, extent
from normc.passes.picks import without_picks
from normc.passes.substitution import Substitution
from normc.passes.task import (
    FINITE,
    INDEXED,
    REDUCTIONS,
    Store,
    Task,
    Term,
    apply,
    counts_all,
    rebuilt,
    toposort,
)

MAX_DISTRIBUTED = 2


def hoist(task: Task) -> Task:
    """Multiply a norm's factors that vary little by each other first, and share reciprocals.

    The user's products stay as written, since another order could overflow or underflow.
    """

    def rule(term: Term, args: list[Term]) -> Term:
        if _is_builtin(term, "mul"):
            factor, wide = sorted(args, key=lambda arg: len(arg.axes))
            if factor.axes < wide.axes and (new := _absorbed(wide, factor, wide.axes)):
                return new
        if term.op == "div" and args[1].axes < args[0].axes:
            return _quotient(args[0], args[1], term.name)
        if term.op == "nan_if_infinite" and args[0].op == "quotient":
            args = [apply("quotient", *args[0].args, attr=FINITE, name=args[0].name)]
        return rebuilt(term, args)

    return _share_sums(task.rewrite(_select_once).rewrite(rule))


def _select_once(term: Term, args: list[Term]) -> Term:
    """What a norm selects by a condition need not select by it again, as a masked norm would."""
    if not _is_builtin(term, "where"):
        return rebuilt(term, args)
    condition, yes, no = args

    def is_apart(each: Term) -> bool:
        return each.op not in OPS or each.axes != yes.axes

    new: dict[Term, Term] = {}
    for each in toposort([yes], stop=is_apart):
        if is_apart(each):
            new[each] = each
        elif each.op == "where" and each.args[0] is condition and each.args[1].axes == yes.axes:
            new[each] = new[each.args[1]]
        else:
            new[each] = rebuilt(each, [new[arg] for arg in each.args])
    return rebuilt(term, [condition, new[yes], no])


def _quotient(a: Term, b: Term, name: str) -> Term:
    """`a / b`. Unless `b` is a count, it is scaled so that its reciprocal is a normal number."""
    one = b.pool.const(1, b.type)
    if b.op == "const" and (isinstance(b.attr, Size) or 1 <= b.attr <= sizes.MAX_ELEMENTS):
        return apply("quotient", a, b, apply("div", one, b), name=name)
    power = apply("prescale", b, name="power")
    inverse = apply("div", one, apply("mul", b, power), name="inverse")
    return apply("quotient", a, b, inverse, power, name=name)


def _is_builtin(term: Term, op: str) -> bool:
    return term.op == op and term.attr == BUILTIN


def _product(a: Term, b: Term, name: str = "") -> Term:
    return apply("mul", a, b, attr=BUILTIN, name=name)


def _share_sums(task: Task) -> Task:
    """Take a norm's factors out of a sum if another sum, or its first step, is then the same.

    A batch norm's two means and two parameter gradients thus need only two sums.
    """
    sums = [term for term in task.terms if term.op == "sum"]

    @cache
    def shared(axes: frozenset[Axis]) -> set[Term]:
        covering = [term for term in sums if axes <= term.attr]
        parts = [part for part, _ in _factors([term.args[0] for term in covering], axes)]
        uses = Counter(parts)
        return {term for term, part in zip(covering, parts, strict=True) if uses[part] > 1}

    def rule(term: Term, args: list[Term]) -> Term:
        if term.op == "sum" and term in shared(term.attr):
            ((varying, constant),) = _factors(args, term.attr)
            if varying and constant and constant.axes <= varying.axes:
                total = apply("sum", varying, attr=term.attr, name=term.name)
                return _product(term.pool.inherit_origin(term, total), constant)
        return rebuilt(term, args)

    return task.rewrite(rule)


def _absorbed(
    term: Term, factor: Term, axes: frozenset[Axis], sums: int = MAX_DISTRIBUTED
) -> Term | None:
    """`term * factor` with no new product over all of `axes`, entering at most `sums` sums."""
    if term.axes | factor.axes < axes:
        return _product(term, factor, "scale")
    if _is_builtin(term, "mul"):
        for wide, small in (term.args, term.args[::-1]):
            if small.axes | factor.axes < wide.axes:
                return _product(wide, _product(small, factor, "scale"))
    # Not x - mean itself, which must be formed before it is scaled.
    if _is_builtin(term, "sub") and sums and (sums < MAX_DISTRIBUTED or term.args[1].axes == axes):
        left, right = (_absorbed(arg, factor, axes, sums - 1) for arg in term.args)
        return left and right and apply("sub", left, right, attr=BUILTIN)
    return None


def _times(a: Term | None, b: Term | None) -> Term | None:
    return _product(a, b) if a and b else a or b


def _factors(terms: Sequence[Term], axes: frozenset[Axis]) -> list[tuple[Term | None, Term | None]]:
    """Each term as a product of what varies over `axes` and a norm's factors that do not."""

    def whole(term: Term) -> bool:
        return term.axes.isdisjoint(axes) or not _is_builtin(term, "mul")

    parts: dict[Term, tuple[Term | None, Term | None]] = {}
    for term in toposort(terms, stop=whole):
        if whole(term):
            parts[term] = (None, term) if term.axes.isdisjoint(axes) else (term, None)
        else:
            left, right = (parts[arg] for arg in term.args)
            parts[term] = _times(left[0], right[0]), _times(left[1], right[1])
    return [parts[term] for term in terms]


def rfactor(
    task: Task,
    inner: frozenset[Axis],
    only_over: frozenset[Axis] | None = None,
    only: Callable[[Term], object] = lambda _: True,
) -> Task:
    """Make each reduction that covers `inner` reduce over those axes first, then over the rest.

    The name is Halide's. A norm's factors that are constant over `inner` leave the first sum. That
    is how a group norm's two means and two parameter gradients all come from the same two sums per
    channel. With `only_over`, just the reductions of that domain change, and they keep their
    factors. `only` picks among the reductions.
    """

    def rule(term: Term, args: list[Term]) -> Term:
        covers = term.op in REDUCTIONS and inner and inner < term.attr and only(term)
        if not covers or only_over not in (None, term.axes | term.attr):
            return rebuilt(term, args)
        rest = term.attr - inner
        if term.op in ("sum", "max"):
            hoists = term.op == "sum" and only_over is None
            varying, constant = _factors(args, inner)[0] if hoists else (args[0], None)
            assert varying is not None
            first = term.pool.inherit_origin(
                term, apply(term.op, varying, attr=inner, name=term.name)
            )
            return apply(term.op, _times(first, constant) or first, attr=rest, name=term.name)
        first = term.pool.inherit_origin(term, apply(term.op, *args, attr=inner, name=term.name))
        count, mean, m2 = (apply("field", first, attr=name) for name in ("count", "mean", "m2"))
        if counts_all(term):
            count = term.pool.const(extent(inner), term.type)
        return apply("merge", count, mean, m2, attr=rest, name=term.name)

    return task.rewrite(rule)


def split_axis(task: Task, axis: Axis, size: int) -> tuple[Task, Axis, Axis]:
    """Replace `axis` by an outer axis and an inner one of `size`, which must divide it."""
    task, pool = without_picks(task), task.stores[0].term.pool
    count = sizes.divide(axis.size, size, whole=False)
    assert count is not None
    outer, inner = pool.axis(count, axis.partial), pool.axis(size)

    move = Substitution((axis,), (outer, inner))

    def rule(term: Term, args: list[Term]) -> Term:
        if term.op in INDEXED:
            return move.of_leaf(term)
        if term.op in REDUCTIONS and axis in term.attr:
            return apply(term.op, *args, attr=term.attr - {axis} | {outer, inner}, name=term.name)
        return rebuilt(term, args)

    stores = (
        Store(move.of_access(store.access), store.term) for store in task.rewrite(rule).stores
    )
    return Task(tuple(stores)), outer, inner
