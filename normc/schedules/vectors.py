"""How each operand of a kernel is read or written, for a given vector width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from normc.ir.sizes import Dim
from normc.passes.task import Access, Axis, Term, extent
from normc.schedules.layouts import VECTOR_BYTES
from normc.schedules.shape_env import ShapeEnv
from normc.schedules.work import Work


@dataclass(frozen=True)
class Vectors:
    """The kinds of access are:

    aligned     one instruction for the vector
    shifted     contiguous, but off the vector's boundary
    broadcast   one value for the whole vector
    transposed  contiguous along the rows, where vectors run across: a thread transposes a square
    strided     one instruction an element
    """

    work: Work
    width: int
    kinds: dict[Access, str]
    ragged: bool = False  # the row is no multiple of the width, so its ends go element by element
    anchor: Access | None = None  # a ragged row's vectors start at this operand's boundaries

    @cached_property
    def transposes(self) -> bool:
        return "transposed" in self.kinds.values()

    @cached_property
    def full(self) -> list[Term]:
        """The full-size loads, which no other row shares. They are the ones worth holding."""
        return [t for t in self.work.streamed if t.axes == self.work.mapping.domain]

    @cached_property
    def weights(self) -> list[Term]:
        """The loads along the rows that rows share, which can be made ahead of their use."""
        mapping = self.work.mapping
        light = (t for t in self.work.streamed if t not in self.full)
        return [t for t in light if not mapping.sums_rows or t.axes.isdisjoint(mapping.rows)]

    @property
    def boundary(self) -> int:
        """A row's vectors start at a multiple of this many elements of the anchor."""
        return self.width if self.anchor else 1

    def bytes_of(self, loads: Sequence[Term]) -> int:
        return sum(term.attr.buffer.dtype.itemsize * self.loaded(term) for term in loads)

    def loaded(self, load: Term) -> int:
        """The elements that one vector of it holds."""
        return 1 if self.kinds[load.attr] == "broadcast" and load not in self.full else self.width


def _accesses(work: Work) -> list[Access]:
    return [store.access for store in work.passes[-1].stores] + [t.attr for t in work.streamed]


def widths(work: Work, env: ShapeEnv) -> list[int]:
    """The widest vector, and the widest that leaves every operand whole."""
    mapping, accesses = work.mapping, _accesses(work)
    full = [access for access in accesses if access.axes == mapping.domain] or accesses
    sizes = [access.buffer.dtype.itemsize for access in full]
    widest = clean = min(VECTOR_BYTES // max(sizes, default=4), 8)
    inner = [run[0] for access in accesses for run in access.runs(mapping.vector)[-1:]]
    strides = {stride for access in full for _, stride in access.runs(mapping.vector)[-1:]}
    if not isinstance(length := extent(mapping.vector), int):
        # Peeling takes any length, and gathering is not worth a variant for each remainder.
        peeled = [widest] * (not mapping.vectors_across and {*inner} <= {length})
        if shared := peeled + [1] * (1 not in strides):
            return shared
    while not all(env.multiple_of(size, clean) for size in (extent(mapping.vector), *inner)):
        clean //= 2
    half = [widest // 2] if mapping.vectors_across and widest == 8 else []  # has fewer sums
    return list(dict.fromkeys([widest, *half, clean]))


def vectorize(work: Work, width: int, env: ShapeEnv, pinned: bool) -> Vectors | None:
    """None if vectors run across rows that do not divide into this width.

    If `pinned`, no operand's layout or alignment decides which thread takes which element.
    """
    mapping, accesses = work.mapping, _accesses(work)
    ragged = not env.multiple_of(extent(mapping.vector), width)
    if ragged and mapping.vectors_across:
        return None

    def can_anchor(access: Access) -> bool:
        steady = not mapping.sums_rows or len(access.runs(mapping.rows)) == 1
        whole = access.axes == mapping.domain and access.runs(mapping.along) == [
            (extent(mapping.along), 1)
        ]
        return steady and whole and access.buffer.aligned

    anchor = next(filter(can_anchor, accesses), None) if ragged and not pinned else None

    def contiguous(access: Access, space: Sequence[Axis]) -> str:
        runs = access.runs(space)
        if len(runs) > 1 and (ragged or not env.multiple_of(runs[-1][0], width)):
            return "strided"
        if not runs or runs[-1][1] == 0:
            return "broadcast"
        if runs[-1][1] != 1:
            return "strided"
        steps: list[tuple[Dim, Dim]] = [(stride, 0) for _, stride in runs[:-1]]
        steps += [
            (access.stride(a), anchor.stride(a) if anchor else 0)
            for a in sorted(mapping.domain - {*space})
        ]
        if not anchor or anchor.offset != access.offset:
            steps += [(step, 0) for step in access.offset + (anchor.offset if anchor else ())]
        in_step = all(
            a == b or (env.multiple_of(a, width) and env.multiple_of(b, width)) for a, b in steps
        )
        return "aligned" if in_step and access.buffer.aligned else "shifted"

    def kind(access: Access) -> str:
        result = contiguous(access, mapping.vector)
        if width == 1:
            return "aligned" if access.axes == mapping.domain else "broadcast"
        transposes = (
            mapping.vectors_across and result == "strided" and access.axes == mapping.domain
        )
        if (
            transposes
            and not pinned
            and env.multiple_of(extent(mapping.along), width)
            and contiguous(access, mapping.along) == "aligned"
        ):
            return "transposed"
        return result

    return Vectors(work, width, {access: kind(access) for access in accesses}, ragged, anchor)
