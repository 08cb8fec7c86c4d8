"""The shape rules of broadcasting, axes, reshapes and basic indexing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from normc.errors import BadType, BadValue
from normc.ir import sizes
from normc.ir.sizes import Dim, Shape, Size, show
from normc.ir.symbolic import Symbolic, as_dim, as_int, needs_value


def mismatch(message: str, *dims: Dim) -> BadValue:
    """The error for sizes that do not agree. `jit` tries again with symbolic ones made static."""
    return needs_value(message, *dims) if sizes.symbols(*dims) else BadValue(message)


def broadcast(shapes: Sequence[Shape], what: str) -> Shape:
    result: list[Dim] = []
    for dims in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        wide = {dim for dim in dims if dim != 1}
        if len(wide) > 1:
            got = " and ".join(map(show, shapes))
            raise mismatch(f"{what}: got the shapes {got}, expected ones that broadcast", *wide)
        result.append(wide.pop() if wide else 1)
    return tuple(result[::-1])


def broadcast_to(shapes: Sequence[Shape], common: Shape) -> bool:
    """Whether each of `shapes` broadcasts to `common`."""
    return all(
        len(shape) <= len(common)
        and all(dim in (1, wide) for dim, wide in zip(shape[::-1], common[::-1], strict=False))
        for shape in shapes
    )


def reduced(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if i in axes else dim for i, dim in enumerate(shape))


def axes_of(axes: object, rank: int, what: str) -> tuple[int, ...]:
    """Read one axis or several, counting negative ones from the end."""
    given = [as_int(a, what) for a in (axes if isinstance(axes, tuple | list | range) else [axes])]
    for axis in given:
        if not -rank <= axis < rank:
            raise BadValue(f"{what}: got axis {axis}, expected one of an array's {rank} axes")
    result = tuple(axis % rank for axis in given)
    if len(set(result)) < len(result):
        raise BadValue(f"{what}: got {axes}, expected no axis twice")
    return result


def named_order(layout: object, rank: int, what: str) -> tuple[int, ...]:
    """A layout's dimensions, from the outermost in memory to the innermost."""
    if layout not in ("contiguous", "channels_last"):
        raise BadValue(f"{what}: got the layout {layout!r}, expected contiguous or channels_last")
    if layout == "contiguous" or rank < 3:
        return tuple(range(rank))
    return (0, *range(2, rank), 1)


def reshaped(shape: Shape, wanted: Sequence[object]) -> Shape:
    dims = [as_dim(d, "reshape", least=-1) for d in wanted]
    total = sizes.product(shape)
    message = f"reshape: got {show(dims)}, expected as many elements as {show(shape)}"
    if dims.count(-1) == 1:
        rest = sizes.divide(total, sizes.product(d for d in dims if d != -1), whole=False)
        if rest is not None:
            dims[dims.index(-1)] = rest
    if -1 in dims or sizes.product(dims) != total:
        raise mismatch(message, *set(shape).symmetric_difference(dims))
    return tuple(dims)


def merged_axes(old: Shape, new: Shape) -> list[int]:
    """The axes of `old` that a reshape joins to the one before. None if it only splits axes."""
    seams = {1, *(sizes.product(new[i:]) for i in range(len(new)))}
    return [i for i in range(1, len(old)) if sizes.product(old[i:]) not in seams]


def can_merge(shape: Sequence[int], strides: Sequence[int], axis: int) -> bool:
    """Whether a view can join `axis` to the one before it."""
    outer = [i for i in range(axis) if shape[i] != 1]
    inner = [i for i in range(axis, len(shape)) if shape[i] != 1]
    if not outer or not inner or 0 in shape:
        return True
    return strides[outer[-1]] == strides[inner[0]] * shape[inner[0]]


def reshaped_strides(
    strides: Sequence[int], old: Sequence[int], new: Sequence[int]
) -> tuple[int, ...]:
    """Strides that keep the memory order as far as a reshape from `old` to `new` can."""
    if math.prod(old) != math.prod(new):  # an empty array, whose order does not matter
        return (0,) * len(new)
    result = [0] * len(new)
    for before, after in _reshape_groups(old, new):
        wide = [d for d in before if old[d] > 1] or before
        step = min((strides[d] for d in wide if strides[d]), default=0)
        for dim in reversed(after):
            result[dim], step = step, step * new[dim]
    return tuple(result)


def _reshape_groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[range, range]]:
    """Pair up the shortest runs of dimensions that have equal products. Sizes are positive."""
    i = j = 0
    while i < len(old) or j < len(new):
        first_i, first_j = i, j
        if i < len(old) and j < len(new) and (old[i] == 1) == (new[j] == 1):
            left, right, i, j = old[i], new[j], i + 1, j + 1
            while left != right:
                if left < right:
                    left, i = left * old[i], i + 1
                else:
                    right, j = right * new[j], j + 1
        elif i < len(old) and old[i] == 1:
            i += 1
        else:
            j += 1
        yield range(first_i, i), range(first_j, j)


class Selection(NamedTuple):
    """What basic indexing takes along one axis."""

    start: Dim
    step: int
    length: Dim
    least: int = 0  # the smallest size of a symbolic axis for which that is so


def indexed(shape: Shape, index: Any) -> tuple[list[Selection], Shape]:
    """Basic indexing as a slice and a reshape: what each axis gives, and the shape."""
    items = list(index) if isinstance(index, tuple) else [index]
    used = sum(item is not None and item is not ... for item in items)
    dots = [i for i, item in enumerate(items) if item is ...] or [len(items)]
    if used > len(shape) or len(dots) > 1:
        raise BadValue(f"index: got {index!r}, expected at most {len(shape)} indices and one ...")
    items[dots[0] : dots[0] + 1] = [slice(None)] * (len(shape) - used)
    selections: list[Selection] = []
    final: list[Dim] = []
    axes = iter(shape)
    for item in items:
        if item is None:
            final.append(1)
        elif isinstance(item, slice):
            selections.append(_sliced(next(axes), item))
            final.append(selections[-1].length)
        else:
            selections.append(_picked(next(axes), item))
    return selections, tuple(final)


def _picked(size: Dim, item: Any) -> Selection:
    if not hasattr(item, "__index__") or getattr(item, "ndim", None):
        raise BadType(
            f"index: got {type(item).__name__}, expected an int, a slice, None or ..., "
            "or for the first axis alone a traced array of integers"
        )
    position = as_int(item, "index")
    least = position + 1 if position >= 0 else -position
    if isinstance(size, int) and size < least:
        raise BadValue(f"index: got {position}, expected one within the size {size}")
    return Selection(position if position >= 0 else sizes.plus(size, position), 1, 1, least)


def _sliced(size: Dim, item: slice) -> Selection:
    step = 1 if item.step is None else as_int(item.step, "index")
    if step == 0:
        raise BadValue("index: got a slice step of 0, expected any other int")
    if isinstance(size, int):
        ends = [end if end is None else as_int(end, "index") for end in (item.start, item.stop)]
        chosen = range(size)[ends[0] : ends[1] : step]
        return Selection(chosen.start, step, len(chosen)) if chosen else Selection(0, 1, 0)
    start, stop = (
        as_dim(end, "index") if isinstance(end, Symbolic) else as_int(end, "index")
        for end in (
            0 if item.start is None else item.start,
            Symbolic(size) if item.stop is None else item.stop,
        )
    )
    if item.start is None and item.stop is None and step == -1:
        return Selection(sizes.plus(size, -1), -1, size)
    if isinstance(start, int) and 0 <= start < step and stop == size:
        if (length := sizes.divide(size, step)) is not None:
            return Selection(start, step, length)
    elif step == 1 and (found := _symbolic_run(size, start, stop)):
        return found
    raise mismatch(f"index: got {item} on the symbolic size {size}, which needs its value", size)


def _symbolic_run(size: Size, start: Dim, stop: Dim) -> Selection | None:
    """`[start:stop]`, for sizes at which Python would not cut it short or leave it empty."""
    ends = [sizes.plus(size, e) if isinstance(e, int) and e < 0 else e for e in (start, stop)]
    length, least = sizes.minus(ends[1], ends[0]), 0
    if isinstance(length, int) and length <= 0:
        return Selection(0, 1, 0)
    for slack, wanted in ((ends[0], 0), (sizes.minus(size, ends[1]), 0), (length, 1)):
        if not sizes.always_at_most(0, slack):
            if not isinstance(missing := sizes.minus(size, slack), int):
                return None
            least = max(least, missing + wanted)
    return Selection(ends[0], 1, length, least)
