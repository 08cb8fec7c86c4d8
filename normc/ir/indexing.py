"""The public functions that move elements: joining, padding, scatter, RoPE and dropout."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from normc.errors import BadType, BadValue
from normc.ir import aliasing, operators, pieces, shapes, sizes
from normc.ir.dtypes import (
    ARITHMETIC,
    BOOL,
    FLOAT32,
    INDICES,
    INT8,
    INT32,
    INTEGERS,
    UINT8,
    promote,
)
from normc.ir.functions import Operand, checks_keywords, graph_of, where
from normc.ir.graph import Value
from normc.ir.program import Node
from normc.ir.sizes import show
from normc.ir.symbolic import as_bool, as_dim, as_int


@checks_keywords
def concatenate(values: Sequence[Value], axis: int = 0) -> Value:
    """`values` end to end along `axis`. Their other axes must agree."""
    parts = _alike(values, "concatenate")
    first = parts[0]._node.shape
    (at,) = shapes.axes_of(as_int(axis, "concatenate: axis"), len(first), "concatenate: axis")
    for shape in (part._node.shape for part in parts):
        if len(shape) != len(first) or shapes.reduced(shape, [at]) != shapes.reduced(first, [at]):
            got = f"got the shapes {show(first)} and {show(shape)}"
            message = f"concatenate: {got}, expected ones that differ only along axis {axis}"
            raise shapes.mismatch(
                message, *{*shapes.reduced(first, [at])} ^ {*shapes.reduced(shape, [at])}
            )
    return _joined(parts, at)


@checks_keywords
def stack(values: Sequence[Value], axis: int = 0) -> Value:
    """`values`, which have one shape, along a new axis."""
    parts = _alike(values, "stack")
    first = parts[0]._node.shape
    for shape in (part._node.shape for part in parts if part._node.shape != first):
        message = f"stack: got the shapes {show(first)} and {show(shape)}, expected equal ones"
        raise shapes.mismatch(message, *{*first} ^ {*shape})
    (at,) = shapes.axes_of(as_int(axis, "stack: axis"), len(first) + 1, "stack: axis")
    return _joined([part.unsqueeze(at) for part in parts], at)


def _joined(parts: Sequence[Value], axis: int) -> Value:
    """Two halves that change places, as in RoPE's `rotate_half`, are a flip: one load, not two."""
    halves = [_half(part, axis) for part in parts] if len(parts) == 2 else []
    if not halves or not halves[0] or not halves[1]:
        return pieces.joined(parts, axis)
    (whole, upper, first_sign), (other, lower, second_sign) = halves[0], halves[1]
    if whole is not other or not upper or lower:
        return pieces.joined(parts, axis)
    both = pieces.value(parts[0], whole).unflatten(axis, (2, parts[0]._node.shape[axis]))
    graph, shape = both._graph, (1,) * (both.ndim - axis)
    signs = [
        graph._operand(s, "sign").astype(whole.dtype)._reshape(shape)
        for s in (first_sign, second_sign)
    ]
    return (both.flip(axis) * pieces.joined(signs, 0))._reshape(whole.shape).clone()


def _half(part: Value, axis: int) -> tuple[Node, bool, int] | None:
    """What `part` is half of along `axis`, whether it is the upper half, and its sign."""
    node, sign = part._node, 1
    while node.op in ("neg", "reshape", "retype") and node.args[0].dtype is node.dtype:
        node, sign = node.args[0], -sign if node.op == "neg" else sign
    if node.op != "slice" or node.shape != part._node.shape or node.dtype not in ARITHMETIC:
        return None
    whole, length = node.args[0], node.shape[axis]
    for start in (0, length):
        if pieces.cuts(node) == [(axis, start, 1, length)] and whole.shape[axis] == length * 2:
            return whole, start != 0, sign
    return None


def _alike(values: Sequence[Value], what: str) -> list[Value]:
    """`values` in their common dtype."""
    if not isinstance(values, tuple | list) or not values:
        raise BadType(f"{what}: got {values!r}, expected a list of one or more traced values")
    graph = graph_of(what, *values)
    parts = [graph._operand(value, what) for value in values]
    dtypes = {part._node.dtype for part in parts if not part._node.weak} or {FLOAT32}
    if len(dtypes) > 1 and not dtypes <= {*ARITHMETIC, *INTEGERS, BOOL, INT8}:
        raise BadType(f"{what}: got the dtypes {show(sorted(map(str, dtypes)))}: use astype")
    dtype = promote(dtypes) or max(dtypes, key=lambda d: (d.itemsize, d.name))
    dtype = INT32 if dtype is UINT8 and INT8 in dtypes else dtype
    return [
        part if part._node.dtype is dtype and not part._node.weak else part.astype(dtype)
        for part in parts
    ]


@checks_keywords
def pad(x: Value, widths: Any, value: Operand = 0) -> Value:
    """`x` with `value` round it. As in NumPy, `widths` is a (before, after) for each axis, or
    one such pair or one number for all."""
    graph = graph_of("pad", x)
    fill = graph._operand(value, "pad: value")
    if fill.ndim:
        raise BadValue(f"pad: value: got the shape {show(fill.shape)}, expected a single number")
    fill, result = fill.astype(x._node.dtype), x.clone()
    for axis, pair in reversed(list(enumerate(_pairs(widths, x.ndim)))):
        shape = result._node.shape
        ends = [pieces.fits(fill, (*shape[:axis], n, *shape[axis + 1 :])) for n in pair]
        result = pieces.joined([ends[0], result, ends[1]], axis)
    return result


def _pairs(widths: Any, rank: int) -> list[list[sizes.Dim]]:
    def listed(item: Any) -> list[Any]:
        return list(item) if isinstance(item, tuple | list) else [item]

    rows = listed(widths)
    rows = list(map(listed, rows)) if any(isinstance(r, tuple | list) for r in rows) else [rows]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise BadValue(
            f"pad: got the widths {widths!r}, expected a (before, after) for each of the {rank} "
            "axes, first axis first, or one such pair or one number for all"
        )
    pairs = [[as_dim(row[i], "pad: widths") for i in (0, -1)] for row in rows]
    return pairs if len(pairs) == rank else pairs * rank


@checks_keywords
def repeat(x: Value, repeats: int, axis: int) -> Value:
    """Each element `repeats` times along `axis`, which is nearest upsampling. Nothing is copied."""
    graph_of("repeat", x)
    return x.repeat_interleave(repeats, axis)


def scatter(cache: Value, slots: Value, values: Operand) -> None:
    """`cache[slots] = values`, in place. A negative slot is skipped; others must be distinct."""
    graph = graph_of("scatter", cache)
    slots = cache._index(graph._operand(slots, "scatter: slots"), "scatter: slots")
    shape = (*slots._node.shape, *cache._node.shape[1:])
    rows = operators.stored(graph._operand(values, "scatter: values"), shape, cache, "scatter")
    aliasing.write(
        cache, pieces.scattered(cache, rows.astype(cache._node.dtype), slots, "skips"), "scatter"
    )


def put(table: Value, index: Value, values: Value, axis: int, negative: pieces.Negative) -> None:
    """As `scatter`, along any axis."""
    rank, shape = index.ndim, table._node.shape
    rows = table.permute(axis, *(i for i in range(table.ndim) if i != axis))
    index = rows._index(index, "index")
    values = operators.stored(
        values, (*shape[:axis], *index._node.shape, *shape[axis + 1 :]), table, "x[index] = y"
    )
    values = values.permute(
        *range(axis, axis + rank), *range(axis), *range(axis + rank, values.ndim)
    )
    aliasing.write(rows, pieces.scattered(rows, values, index, negative), "x[index] = y")


@checks_keywords
def rope(x: Value, cos: Value, sin: Value, *, interleaved: bool = False) -> Value:
    """Rotary position embedding of the first `2 * cos.shape[-1]` features, in x's dtype.

    A pair (a, b) becomes (a·cos - b·sin, b·cos + a·sin). Feature i goes with
    i + cos.shape[-1], or if `interleaved`, 2i with 2i + 1. `cos` and `sin` broadcast to x.
    """
    graph = graph_of("rope", x)
    cos, sin = graph._operand(cos, "rope: cos"), graph._operand(sin, "rope: sin")
    shape, table = x._node.shape, cos._node.shape
    if x._node.dtype not in ARITHMETIC:
        raise BadType(f"rope: x: got dtype {x.dtype}, expected a float")
    fits = (
        shape and table == sin._node.shape != () and shapes.broadcast_to([table[:-1]], shape[:-1])
    )
    if not fits or not sizes.always_at_most(table[-1] * 2, shape[-1]):
        raise shapes.mismatch(
            f"rope: got cos {show(table)} and sin {show(sin._node.shape)} for x {show(shape)}, "
            "expected one shape that broadcasts to x's, with at most half its features",
            *{*table, *sin._node.shape} ^ {*shape},
        )
    pairs, last = table[-1], x.ndim - 1
    head, tail = x.split([pairs * 2, sizes.minus(shape[-1], pairs * 2)], last)
    side = -1 if as_bool(interleaved, "rope: interleaved") else -2  # the axis within a pair
    both = head.unflatten(last, (pairs, 2) if interleaved else (2, pairs))
    with graph._builtin():
        turned = both * cos.unsqueeze(side) + both.flip(side) * stack([-sin, sin], side)
    return pieces.joined([turned.flatten(-2)._retype(x._node.dtype), tail], last)


@checks_keywords
def dropout(x: Value, p: Operand, seed: Value) -> Value:
    """`x` with each element zeroed with the probability `p`, and the others divided by 1 - p.

    `seed` is an integer array of one element. It and an element's position decide the element's
    fate. Each dropout in a graph has a stream of its own.
    """
    graph = graph_of("dropout", x)
    if x._node.dtype not in ARITHMETIC:
        raise BadType(f"dropout: x: got dtype {x.dtype}, expected a float")
    if isinstance(p, numbers.Real) and not 0 <= p <= 1:
        raise BadValue(f"dropout: p: got {p}, expected a probability from 0 to 1")
    rate = graph._operand(p, "dropout: p", "p")
    if not rate._node.weak:
        raise BadType(f"dropout: p: got an array of dtype {rate.dtype}, expected a float")
    if not isinstance(seed, Value) or seed._node.dtype not in INDICES:
        got = f"dtype {seed.dtype}" if isinstance(seed, Value) else type(seed).__name__
        raise BadType(f"dropout: seed: got {got}, expected an int64 array of one element")
    if any(size != 1 for size in graph._operand(seed, "dropout: seed")._node.shape):
        message = f"dropout: seed: got the shape {show(seed._node.shape)}, expected one element"
        raise shapes.mismatch(message, *seed._node.shape)
    stream = sum(node.op == "random" for node in graph._nodes)
    kept = seed._reshape(())._derive("random", x._node.shape, stream, FLOAT32) >= rate
    return where(kept, x * where(rate < 1, 1 / (1 - rate), 0), 0)
