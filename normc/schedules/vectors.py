"""How each operand of a kernel is read or written, for a given vector width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from normc.ir.sizes import Dim, factor, terms
from normc.passes.access import Access, Affine, Axis, Bound, Run, extent
from normc.passes.task import Term
from normc.schedules.geometry import WARP
from normc.schedules.layouts import VECTOR_BYTES
from normc.schedules.mapping import AxisMapping, segment_axes
from normc.schedules.shape_env import ShapeEnv
from normc.schedules.work import Work


class Shuffle(NamedTuple):
    """A thread loads `elements` of them, from `back` before its first one."""

    elements: int
    back: int
    runs: list[Run]  # within a vector


@dataclass(frozen=True)
class Vectors:
    """The kinds of access are:

    aligned     one instruction for the vector
    shifted     contiguous, but off the vector's boundary
    broadcast   one value for the whole vector
    transposed  contiguous along the rows, where vectors run across: a thread transposes a square
    shuffled    a load whose elements all lie in one aligned vector, in another order or repeated
    strided     one instruction an element

    An access whose mask or looked-up index can change within a vector is strided, as is one with
    a tiling. A store of one value for each segment moves a shorter vector.
    """

    work: Work
    width: int
    kinds: dict[Access, str]
    ragged: bool = False  # the row is no multiple of the width, so its ends go element by element
    anchor: Access | None = None  # a ragged row's vectors start at this operand's boundaries
    uniform: frozenset[Affine] = frozenset()  # the bounds that are the same all over a vector
    whole: frozenset[Affine] = frozenset()  # the positions that count on from a multiple of `width`
    shuffles: dict[Access, Shuffle] = field(default_factory=dict)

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

    @cached_property
    def segment_sizes(self) -> dict[Term, int]:
        """The maxima and picks within segments of a row, operands first."""
        ops = filter(self.work.mapping.is_segment_op, self.work.task.terms)
        return {term: _segment_size(term) for term in ops}

    @cached_property
    def per_vector(self) -> set[Term]:
        """The maxima of segments that fill whole vectors, and what follows from those alone."""
        found = {t for t, n in self.segment_sizes.items() if t.op == "max" and n >= self.width}
        for term in self.work.task.terms if found else ():
            varying = [arg for arg in term.args if self.work.varies(arg)]
            if varying and found.issuperset(varying):
                found.add(term)
        return found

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


def vectorize(work: Work, width: int, env: ShapeEnv, pinned: bool) -> Vectors | str:
    """A str says why this width cannot work.

    If `pinned`, no operand's layout or alignment decides which thread takes which element.
    """
    mapping, accesses = work.mapping, _accesses(work)
    ragged = not env.multiple_of(extent(mapping.vector), width)
    if ragged and mapping.vectors_across:
        return f"the {extent(mapping.rows)} channels are not a multiple of {width}"
    for term in filter(mapping.is_segment_op, work.task.terms):
        if ragged or _segment_size(term) > width * (WARP if term.op == "max" else 1):
            return f"stretches of {_segment_size(term)} elements do not suit vectors of {width}"

    def can_anchor(access: Access) -> bool:
        steady = not mapping.sums_rows or len(access.runs(mapping.rows)) == 1
        whole = access.axes == mapping.domain and access.runs(mapping.along) == [
            (extent(mapping.along), 1)
        ]
        return steady and whole and access.buffer.aligned and access.is_plain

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
        steps += [(access.lookup.stride, 0)] if access.lookup else []
        in_step = all(
            a == b or (env.multiple_of(a, width) and env.multiple_of(b, width)) for a, b in steps
        )
        return "aligned" if in_step and access.buffer.aligned else "shifted"

    def is_whole(affine: Affine) -> bool:
        inside = None if ragged else within_vector(affine, mapping.vector, width, env)
        return (
            bool(inside)
            and inside == [(width, 1)]
            and _steps_by(affine, mapping, width, width, env)
        )

    def is_uniform(bound: Bound) -> bool:
        if bound.axes.isdisjoint(mapping.vector):
            return True
        if not ragged and within_vector(bound, mapping.vector, width, env) == [(width, 0)]:
            return True
        return is_whole(bound) and env.multiple_of(bound.size, width)

    def moves_as_one(access: Access) -> bool:
        index = access.lookup and access.lookup.index
        return uniform.issuperset(access.bounds) and not (index and index.axes & {*mapping.vector})

    affines = dict.fromkeys(affine for each in work.passes for affine in each.affines)
    uniform = frozenset(
        a for a in affines if isinstance(a, Bound) and (width == 1 or is_uniform(a))
    )
    whole = frozenset(a for a in affines if type(a) is Affine and is_whole(a))
    stored = {store.access for store in work.passes[-1].stores}
    shuffles: dict[Access, Shuffle] = {}

    def kind(access: Access) -> str:
        if access.tiling:
            return "strided"
        if access in stored and (run := mapping.run_of(access) or 1) > 1:
            return "aligned" if _packs(access, mapping, run, width, env) else "strided"
        if width == 1:
            return "aligned" if access.axes == mapping.domain else "broadcast"
        if not moves_as_one(access):
            return "strided"
        result = contiguous(access, mapping.vector)
        if result == "broadcast" and access.axes == mapping.domain:  # by its index alone
            return "strided"
        if result != "strided":
            return result
        if (
            mapping.vectors_across
            and access.axes == mapping.domain
            and access.is_plain
            and not pinned
            # This comes first, since each answer about a symbolic size doubles the variants.
            and any(stride == 1 for _, stride in access.runs(mapping.along))
            and env.multiple_of(extent(mapping.along), width)
            and contiguous(access, mapping.along) == "aligned"
        ):
            return "transposed"
        if not ragged and access not in stored and (found := _shuffle(access, mapping, width, env)):
            shuffles[access] = found
            return "shuffled"
        return result

    kinds = {access: kind(access) for access in accesses}
    return Vectors(work, width, kinds, ragged, anchor, uniform, whole, shuffles)


def _segment_size(term: Term) -> int:
    return int(extent(segment_axes(term)))  # type: ignore[arg-type]


def _packs(access: Access, mapping: AxisMapping, run: int, width: int, env: ShapeEnv) -> bool:
    """Whether a vector's values, one for each `run` of elements, lie together and aligned."""
    if run >= width:
        return False
    wanted, inside = [(width // run, 1), (run, 0)], within_vector(access, mapping.along, width, env)
    aligned = access.buffer.aligned and _steps_by(access, mapping, width, width // run, env)
    return access.is_plain and inside == wanted and aligned


def within_vector(
    affine: Affine, space: Sequence[Axis], width: int, env: ShapeEnv
) -> list[Run] | None:
    """The runs that one vector steps through, if they are the same for every vector."""
    found: list[Run] = []
    for size, stride in reversed(affine.runs(space)):
        if isinstance(size, int) and size < width and width % size == 0:
            found.insert(0, (size, stride))
            width //= size
        else:
            return [(width, stride), *found] if env.multiple_of(size, width) else None
    return None


def _steps_by(
    affine: Affine, mapping: AxisMapping, width: int, unit: int, env: ShapeEnv, start: int = 0
) -> bool:
    """Whether each vector's first element lies `start` past a multiple of `unit`."""
    steps = [
        *terms(*affine.offset, -start),
        *(affine.stride(a) for a in sorted(mapping.domain - {*mapping.vector})),
    ]
    for size, stride in reversed(affine.runs(mapping.vector)):
        count = size if isinstance(size, int) and size <= width else None
        steps += [] if count else [stride * width]
        width = width // count if count else 1
    return all(env.multiple_of(step, unit) for step in steps)


def _shuffle(access: Access, mapping: AxisMapping, width: int, env: ShapeEnv) -> Shuffle | None:
    """For the partners of interleaved pairs, every other element, and repeated ones."""
    if not access.buffer.aligned or not all(
        stride in (-2, -1, 0, 1, 2) for _, stride in access.runs(mapping.vector)[-1:]
    ):
        return None
    runs = within_vector(access, mapping.vector, width, env)
    if not runs or not all(isinstance(number, int) for run in runs for number in run):
        return None
    reaches = [int(factor(size) - 1) * int(factor(stride)) for size, stride in runs]
    before, after = -sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
    elements = 1 << (before + after).bit_length()
    back = sum(part for part in access.offset if isinstance(part, int)) % elements
    # Each instruction of the load reads an element that is needed, so none leaves the array.
    spare = back - before, elements - 1 - after - back
    fits = all(0 <= count < VECTOR_BYTES // access.buffer.dtype.itemsize for count in spare)
    rows_align = not access.lookup or env.multiple_of(access.lookup.stride, elements)
    if fits and rows_align and _steps_by(access, mapping, width, elements, env, back):
        return Shuffle(elements, back, runs)
    return None
