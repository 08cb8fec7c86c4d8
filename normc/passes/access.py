"""Axes, buffers, and the places in memory that loads and stores go to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from normc.ir import sizes
from normc.ir.dtypes import DType
from normc.ir.pieces import Negative
from normc.ir.program import printed
from normc.ir.sizes import Dim

Run: TypeAlias = tuple[Dim, Dim]  # a size and a stride


@dataclass(frozen=True, order=True)
class Axis:
    index: int
    size: Dim = field(compare=False)
    partial: bool = field(default=False, compare=False)  # runs over partial results

    def __repr__(self) -> str:
        return f"i{self.index}"


def extent(axes: Iterable[Axis]) -> Dim:
    return sizes.product(axis.size for axis in axes)


def merge_runs(steps: Iterable[Run]) -> list[Run]:
    runs: list[Run] = []
    for size, stride in steps:
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        else:
            runs.append((size, stride))
    return runs


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: DType
    slot: int | None = None  # None for a temporary in the workspace
    aligned: bool = True
    alias: Buffer | None = None  # the input that is the same memory as this output
    count: Dim = 0  # a temporary's elements
    reason: str = ""  # why a temporary exists


@dataclass(frozen=True, kw_only=True)
class Affine:
    """The number `sum(offset) + sum(index * stride)`. No stride is zero."""

    strides: tuple[tuple[Axis, Dim], ...]  # sorted by axis
    offset: tuple[Dim, ...] = ()

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(axis for axis, _ in self.strides)

    @property
    def sizes(self) -> tuple[Dim, ...]:
        """The other numbers that a kernel needs for it."""
        return ()

    def __str__(self) -> str:
        steps = [str(axis) if step == 1 else f"{step}*{axis}" for axis, step in self.strides]
        return " + ".join([*steps, *map(str, self.offset)]).replace("+ -", "- ") or "0"

    def stride(self, axis: Axis) -> Dim:
        return next((stride for known, stride in self.strides if known == axis), 0)

    def runs(self, space: Sequence[Axis]) -> list[Run]:
        """Each stretch of `space` that steps evenly, outermost first."""
        return merge_runs([(axis.size, self.stride(axis)) for axis in space])

    def span(self, axes: Iterable[Axis] | None = None) -> tuple[Dim, Dim]:
        """The least and the greatest value, as `axes` or all of them run, with the others at 0."""
        chosen = list(self.axes if axes is None else axes)
        reaches = [self.stride(axis) * sizes.plus(axis.size, -1) for axis in chosen]
        signs = [sizes.factor(self.stride(axis)) > 0 for axis in chosen]
        ends = (
            [r for r, up in zip(reaches, signs, strict=True) if up is side]
            for side in (False, True)
        )
        least, greatest = (sizes.plus(*self.offset, *end) for end in ends)
        return least, greatest


@dataclass(frozen=True)
class Bound(Affine):
    """Holds where the number is at least 0 and below `size`."""

    size: Dim

    @property
    def sizes(self) -> tuple[Dim, ...]:
        return (self.size,)

    def __str__(self) -> str:
        return f"(0 <= {super().__str__()} < {self.size})"

    @property
    def always_holds(self) -> bool:
        least, greatest = self.span()
        return sizes.always_at_most(0, least) and sizes.always_at_most(
            sizes.plus(greatest, 1), self.size
        )

    @property
    def never_holds(self) -> bool:
        least, greatest = self.span()
        return sizes.always_at_most(greatest, -1) or sizes.always_at_most(self.size, least)


class Lookup(NamedTuple):
    """Adds `stride` times the number at `index`, which must be below `size`."""

    index: Access  # type: ignore[assignment]
    stride: Dim
    size: Dim
    negative: Negative


@dataclass(frozen=True)
class Access(Affine):
    """An element of a buffer. Outside its `bounds` a load touches no memory, and gives zero.

    With a `tiling`, the number is no offset yet: it counts through those runs, outermost first.
    """

    buffer: Buffer
    bounds: tuple[Bound, ...] = ()
    lookup: Lookup | None = None
    tiling: tuple[Run, ...] = ()

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(axis for part in self.affines for axis, _ in part.strides)

    @property
    def affines(self) -> list[Affine]:
        """Itself, its bounds, and those of its index."""
        return [self, *self.bounds, *(self.lookup.index.affines if self.lookup else ())]

    @property
    def sizes(self) -> tuple[Dim, ...]:
        looked_up = (self.lookup.size, self.lookup.stride) if self.lookup else ()
        return (*looked_up, *(size * stride for size, stride in self.tiling))

    def span(self, axes: Iterable[Axis] | None = None) -> tuple[Dim, Dim]:
        """A bound that moves in step with the offset limits it."""
        free, offset = set(self.axes if axes is None else axes), list(self.offset)
        reaches: list[tuple[Axis, Dim]] = []
        for bound in (bound for bound in self.bounds if bound.axes):
            ratios = {sizes.divide(self.stride(axis), step) for axis, step in bound.strides}
            if bound.axes <= free and len(ratios) == 1 and (ratio := ratios.pop()):
                free -= bound.axes
                offset += [part * ratio * -1 for part in bound.offset]
                reaches.append((Axis(~len(reaches), bound.size), ratio))
        strides = (*reaches, *(step for step in self.strides if step[0] in free))
        return Affine(strides=strides, offset=tuple(offset)).span()

    @property
    def is_plain(self) -> bool:
        return not self.bounds and not self.lookup and not self.tiling

    @property
    def elements(self) -> Dim:
        """How many it touches. A bound on one run of axes leaves only its own size of them."""
        axes, count = set(self.axes), sizes.plus(1)
        for bound in self.bounds:
            if bound.axes <= axes and (bound.axes or not axes):
                axes, count = axes - bound.axes, count * bound.size
        return count * extent(axes)

    def __str__(self) -> str:
        index = super().__str__()
        if self.lookup:
            index = f"{self.lookup.stride}*{self.lookup.index} + {index}"
        if self.tiling:
            index = f"({index}) in {' x '.join(f'{n}:{stride}' for n, stride in self.tiling)}"
        return f"{printed(self.buffer.name)}[{index}{''.join(f' if {b}' for b in self.bounds)}]"


def dense_access(buffer: Buffer, order: Sequence[Axis]) -> Access:
    """Steps through `order` with no gaps, outermost axis first."""
    strides = sorted((axis, extent(order[i + 1 :])) for i, axis in enumerate(order))
    return Access(buffer, strides=tuple(strides))


def temporary(name: str, dtype: DType, order: Sequence[Axis], reason: str = "") -> Access:
    """A new dense buffer over `order`, outermost axis first."""
    return dense_access(Buffer(name, dtype, count=extent(order), reason=reason), order)


def distinct(loads: Sequence[Access]) -> list[Access]:
    """Without the loads that only read again, in another order, what a larger one reads."""

    def covers(a: Access, b: Access) -> bool:
        if a.buffer is not b.buffer or a.lookup != b.lookup or not a.axes >= b.axes:
            return False
        (least, greatest), (low, high) = a.span(), b.span()
        nested = sizes.always_at_most(least, low) and sizes.always_at_most(high, greatest)
        whole = not a.bounds or (a.span(), a.elements) == (b.span(), b.elements)
        return nested and whole and not disjoint(a, b)

    kept: list[Access] = []
    for load in sorted(loads, key=lambda access: (bool(access.bounds), -len(access.axes))):
        if not any(covers(other, load) for other in kept):
            kept.append(load)
    return kept


def disjoint(a: Access, b: Access) -> bool:
    """Whether two accesses to one array are known to share no element.

    They are if they keep to different stretches of it, or of each of its rows.
    """
    if a.lookup or b.lookup or a.tiling != b.tiling:
        return False
    (a_low, a_high), (b_low, b_high) = a.span(), b.span()
    if sizes.always_at_most(sizes.plus(a_high, 1), b_low) or sizes.always_at_most(
        sizes.plus(b_high, 1), a_low
    ):
        return True
    for row in {step for _, step in a.strides} & {step for _, step in b.strides}:
        ours, theirs = _within_row(a, row), _within_row(b, row)
        if ours and theirs and (ours.stop <= theirs.start or theirs.stop <= ours.start):
            return True
    return False


def _within_row(access: Access, row: Dim) -> range | None:
    """The remainders of its offsets by `row`, if they are known to be one range."""
    row = row * (-1 if sizes.factor(row) < 0 else 1)
    inner = tuple(step for step in access.strides if sizes.divide(step[1], row) is None)
    offset = tuple(part for part in access.offset if sizes.divide(part, row) is None)
    least, greatest = Affine(strides=inner, offset=offset).span()
    if not isinstance(least, int) or not isinstance(greatest, int):
        return None
    if isinstance(row, int):
        return range(least % row, greatest % row + 1) if least // row == greatest // row else None
    return range(least, greatest + 1) if least >= 0 and not access.bounds else None
