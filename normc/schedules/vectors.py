"""How each operand of a kernel is read or written, for a given vector width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from normc.ir.sizes import Dim
from normc.passes.task import Access, Axis, Term, extent
from normc.schedules.facts import Facts
from normc.schedules.layouts import VECTOR_BYTES
from normc.schedules.work import Work


@dataclass(frozen=True)
class Vectors:
    """The kinds of access are:

    aligned     one instruction for the vector
    shifted     contiguous, but off the vector's boundary
    broadcast   one value for the whole vector
    transposed  contiguous along the column, not across: a thread turns a square in its registers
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
    def heavy(self) -> list[Term]:
        """The loads that no other row shares, which are the ones worth holding."""
        return [t for t in self.work.streamed if t.axes == self.work.roles.domain]

    @cached_property
    def shared_by_rows(self) -> list[Term]:
        """Vectors of weights and the like, which can be fetched ahead of their use."""
        roles = self.work.roles
        light = (t for t in self.work.streamed if t not in self.heavy)
        return [t for t in light if not roles.sweep or t.axes.isdisjoint(roles.rows)]

    @cached_property
    def spread(self) -> list[list[Term]]:
        """For each pass of a column, the values per channel that threads must first be handed."""
        work, seen, result = self.work, set[Term](), []
        for walk in work.passes:
            own = (
                t for t in walk.constants if work.levels[t] > (0, 0) or t.axes & {*work.roles.rows}
            )
            result.append([t for t in own if t not in seen and work.roles.template == "column"])
            seen.update(result[-1])
        return result

    def bytes_of(self, loads: Sequence[Term]) -> int:
        return sum(term.attr.buffer.dtype.itemsize * self.loaded(term) for term in loads)

    def loaded(self, load: Term) -> int:
        """The elements that one vector of it holds."""
        return 1 if self.kinds[load.attr] == "broadcast" and load not in self.heavy else self.width


def _accesses(work: Work) -> list[Access]:
    return [store.access for store in work.passes[-1].stores] + [t.attr for t in work.streamed]


def widths(work: Work, facts: Facts) -> list[int]:
    """The widest vector, and the widest that leaves every operand whole."""
    roles, accesses = work.roles, _accesses(work)
    full = [access for access in accesses if access.axes == roles.domain] or accesses
    sizes = [access.buffer.dtype.itemsize for access in full]
    widest = clean = min(VECTOR_BYTES // max(sizes, default=4), 8)
    inner = [run[0] for access in accesses for run in access.runs(roles.vector)[-1:]]
    strides = {stride for access in full for _, stride in access.runs(roles.vector)[-1:]}
    if not isinstance(length := extent(roles.vector), int):
        # Peeling takes any length, and gathering is not worth a variant for each remainder.
        peeled = [widest] * (roles.template == "row" and {*inner} <= {length})
        if shared := peeled + [1] * (1 not in strides):
            return shared
    while not all(facts.multiple_of(size, clean) for size in (extent(roles.vector), *inner)):
        clean //= 2
    half = [widest // 2] if roles.template == "column" and widest == 8 else []  # has fewer totals
    return list(dict.fromkeys([widest, *half, clean]))


def vectorize(work: Work, width: int, facts: Facts, pinned: bool) -> Vectors | None:
    """None if a column's channels do not divide into vectors of this width.

    If `pinned`, no operand's layout or alignment decides which thread takes which element.
    """
    roles, accesses = work.roles, _accesses(work)
    ragged = not facts.multiple_of(extent(roles.vector), width)
    if ragged and roles.template == "column":
        return None

    def can_anchor(access: Access) -> bool:
        steady = not roles.sweep or len(access.runs(roles.rows)) == 1
        whole = access.axes == roles.domain and access.runs(roles.along) == [
            (extent(roles.along), 1)
        ]
        return steady and whole and access.buffer.aligned

    anchor = next(filter(can_anchor, accesses), None) if ragged and not pinned else None

    def contiguous(access: Access, space: Sequence[Axis]) -> str:
        runs = access.runs(space)
        if len(runs) > 1 and (ragged or not facts.multiple_of(runs[-1][0], width)):
            return "strided"
        if not runs or runs[-1][1] == 0:
            return "broadcast"
        if runs[-1][1] != 1:
            return "strided"
        steps: list[tuple[Dim, Dim]] = [(stride, 0) for _, stride in runs[:-1]]
        steps += [
            (access.stride(a), anchor.stride(a) if anchor else 0)
            for a in sorted(roles.domain - {*space})
        ]
        if not anchor or anchor.offset != access.offset:
            steps += [(step, 0) for step in access.offset + (anchor.offset if anchor else ())]
        in_step = all(
            a == b or (facts.multiple_of(a, width) and facts.multiple_of(b, width))
            for a, b in steps
        )
        return "aligned" if in_step and access.buffer.aligned else "shifted"

    def kind(access: Access) -> str:
        result = contiguous(access, roles.vector)
        if width == 1:
            return "aligned" if access.axes == roles.domain else "broadcast"
        turns = roles.template == "column" and result == "strided" and access.axes == roles.domain
        if (
            turns
            and not pinned
            and facts.multiple_of(extent(roles.along), width)
            and contiguous(access, roles.along) == "aligned"
        ):
            return "transposed"
        return result

    return Vectors(work, width, {access: kind(access) for access in accesses}, ragged, anchor)
