"""Where a norm's statistics come from: all of its input, a mask, several ranks, or the caller."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from normc.errors import BadType, BadValue
from normc.ir import pieces, shapes, sizes
from normc.ir.dtypes import ARITHMETIC, BOOL, FLOAT64
from normc.ir.functions import graph_of, where
from normc.ir.graph import Value
from normc.ir.indexing import stack
from normc.ir.program import Node
from normc.ir.ranks import Ranks, gathered, ranks_of
from normc.ir.sizes import Shape, show


class Moments(NamedTuple):
    """How many values there are in each row, their mean and their variance, in three arrays.

    The variance is the squared deviations over the count. A row with no values has zeros.
    """

    count: Any  # type: ignore[assignment]
    mean: Any
    var: Any


class Source(NamedTuple):
    """Where a norm's statistics come from, if not from all of `x` and nothing else."""

    mask: Value | None = None
    ranks: Ranks | None = None
    given: Moments | None = None  # with the normalized axes kept


ALL = Source()


def lined_up(x: Value, mask: object, what: str) -> Value | None:
    """Check a mask, and give it `x`'s rank."""
    if mask is None:
        return None
    if not isinstance(mask, Value) or mask._node.dtype is not BOOL:
        got = f"dtype {mask.dtype}" if isinstance(mask, Value) else type(mask).__name__
        raise BadType(f"{what}: mask: got {got}, expected an array of bools")
    own, wanted = x._graph._operand(mask, f"{what}: mask")._node.shape, x._node.shape
    if not shapes.broadcast_to([own], wanted):
        expected = f"expected one that broadcasts to x's, {show(wanted)}"
        raise shapes.mismatch(f"{what}: mask: got the shape {show(own)}, {expected}", *own, *wanted)
    return mask._reshape((1,) * (x.ndim - len(own)) + own)


def filled(x: Value, mask: Value | None) -> Value:
    """`x` with zeros where the mask is false."""
    return x if mask is None else where(mask, x, 0)


def _counted(x: Value, axes: Sequence[int]) -> Value:
    """The number of elements in each of `x`'s rows, as their mean would be shaped."""
    shape = x._node.shape
    count = x._graph._operand(sizes.product(shape[i] for i in axes), "count")
    return pieces.fits(count._retype(x._node.dtype.held), shapes.reduced(shape, axes))


def of_part(x: Value, axes: Sequence[int], mask: Value | None) -> Moments:
    """The moments of `x` alone, with `axes` kept."""
    if mask is None or all(mask._node.shape[i] == 1 for i in axes):  # rows count whole, or not
        count, x = filled(_counted(x, axes), mask), filled(x, mask)
        return Moments(count, *(where(count > 0, x._reduce(op, axes), 0) for op in ("mean", "var")))
    args, over = (x._node, mask._broadcast(x._node.shape)._node), tuple(sorted(axes))
    shape = shapes.reduced(x._node.shape, over)
    nodes = (Node(f"masked_{f}", args, shape, x._node.dtype, over, f) for f in Moments._fields)
    return Moments(*map(x._graph._add, nodes))


def merged(parts: Moments) -> Moments:
    """The moments of all the parts that lie along the last axis.

    The formula is that of Chan, Golub and LeVeque, which a large mean does not disturb.
    """
    dtype, (*shape, _) = parts.mean._node.dtype.held, parts.mean._node.shape
    counts, means, variances = (field._retype(FLOAT64) for field in parts)
    counts, last = counts.detach(), [len(shape)]
    count = counts._reduce("sum", last)
    mean = (counts * means)._reduce("sum", last) / count.clip(1)
    var = (counts * (variances + (means - mean) ** 2))._reduce("sum", last) / count.clip(1)
    return Moments(*(field.astype(dtype)._reshape(tuple(shape)) for field in (count, mean, var)))


def across(own: Moments, ranks: Ranks) -> Moments:
    """The moments of every rank's part."""
    # Some ranks know their count sooner than others, but all must send it with the mean.
    own = own._replace(count=where(own.mean > 0, own.count, own.count))
    return merged(Moments(*(gathered(field, ranks) for field in own)))


def source_of(
    x: Value, axes: Sequence[int], what: str, mask: object, process_group: object, given: object
) -> Source:
    """Check a norm's keywords."""
    if mask is None and process_group is None and given is None:
        return ALL
    source = Source(lined_up(x, mask, what), ranks_of(process_group))
    if given is None:
        return source
    if source.ranks:
        raise BadValue(f"{what}: got moments and a process_group, expected one or the other")
    kept, dtype = shapes.reduced(x._node.shape, axes), x._node.dtype.held
    fields = _checked(given, without(x, axes), f"{what}: moments")
    return source._replace(given=Moments(*(f._retype(dtype)._reshape(kept) for f in fields)))


def without(x: Value, axes: Sequence[int]) -> Shape:
    """The shape of a user's moments."""
    return tuple(size for i, size in enumerate(x._node.shape) if i not in axes)


def of_source(x: Value, axes: Sequence[int], source: Source) -> Moments:
    own = of_part(x, axes, source.mask)
    return across(own, source.ranks) if source.ranks else own


def of_norm(x: Value, axes: Sequence[int], source: Source, center: bool) -> Moments:
    """Without `center`, `var` is the mean square. `count` is None where x's shape gives it."""
    if given := source.given:
        return given if center else given._replace(var=given.var + given.mean**2)
    if source is ALL and center:
        return Moments(None, x._reduce("mean", axes, "mean"), x._reduce("var", axes, "var"))
    if source is ALL:
        return Moments(None, None, x._apply("square")._reduce("mean", axes, "ms"))
    if center:
        return of_source(x, axes, source)
    count, squares, _ = of_source(filled(x, source.mask)._apply("square"), axes, source)
    return Moments(count, None, squares)


def _checked(given: Any, shape: Shape | None, what: str) -> Moments:
    """A user's moments. With a `shape`, they must have it."""
    if not isinstance(given, tuple | list) or len(given) != len(Moments._fields):
        raise BadType(f"{what}: got {type(given).__name__}, expected (count, mean, var)")
    graph = graph_of(what, *given)
    found = Moments(*(graph._operand(field, what) for field in given))
    wanted = found.mean._node.shape if shape is None else shape
    for name, field in zip(Moments._fields, found, strict=True):
        if field._node.dtype not in ARITHMETIC:
            raise BadType(f"{what}: {name}: got dtype {field.dtype}, expected a float dtype")
        if (own := field._node.shape) != wanted:
            message = f"{what}: {name}: got the shape {show(own)}, expected {show(wanted)}"
            raise shapes.mismatch(message, *own, *wanted)
    return found


def merge_moments(*parts: Moments) -> Moments:
    """The moments of several parts of an array together, from those of each."""
    if not parts:
        raise BadValue("merge_moments: got no moments, expected one part's or more")
    shape = _checked(parts[0], None, "merge_moments").mean._node.shape
    fields = zip(*(_checked(part, shape, "merge_moments") for part in parts), strict=True)
    with graph_of("merge_moments", *parts[0])._builtin():
        return merged(Moments(*(stack(list(field), -1) for field in fields)))
