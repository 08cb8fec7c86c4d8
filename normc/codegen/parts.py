"""The pieces of CUDA that `body.py` spells and the Jinja templates arrange."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from normc.codegen.operands import Operand
from normc.schedules.geometry import InlineMerge


@dataclass(frozen=True)
class Member:
    """One reduction: its place in an aggregate, and the accumulator that feeds it."""

    name: str
    type: str
    accumulator: str
    accumulator_type: str
    result: str  # of the accumulator
    is_moments: bool


@dataclass(frozen=True)
class Aggregate:
    """The results of reductions that are merged together. Several make a struct."""

    name: str
    type: str
    each: str  # where a vector spans rows, a thread's own aggregate for each of them
    members: list[Member]

    def of(self, items: Sequence[str]) -> str:
        """An initializer, given one for each member."""
        return items[0] if len(items) == 1 else f"{{{', '.join(items)}}}"


@dataclass(frozen=True)
class GroupReduction:
    before: list[str]
    aggregate: Aggregate
    own: str  # this row's share
    table: str


@dataclass(frozen=True)
class InlineReduction:
    """A map's merge of `count` partial results. `before` and `item` spell the one numbered `k`."""

    aggregate: Aggregate
    count: str
    shape: InlineMerge
    before: list[str]
    item: str


@dataclass(frozen=True)
class Broadcast:
    """A scalar that one thread of a row works out, and the row's other threads need."""

    name: str
    value: str
    table: str


@dataclass(frozen=True)
class Result:
    name: str
    declaration: str
    store: str
    transposed: bool
    element: str  # where the element loop puts its value


@dataclass(frozen=True)
class ColumnSum:
    """Sums over the rows, which a thread keeps for its own places along them."""

    type: str
    name: str
    start: str  # where this worker's partial results go


@dataclass(frozen=True)
class Carried:
    """A single value that a pipelined loop loads one tile ahead, like the vectors."""

    type: str
    name: str
    coming: str
    load: str
    edge: bool


@dataclass(frozen=True)
class Stage:
    """An element loop that fills arrays, whose segments are then reduced or picked from."""

    arrays: list[str]
    operands: list[Operand]
    draws: list[str]
    body: list[str]
    after: list[str]  # once for the vector, by all of a warp's threads


@dataclass(frozen=True)
class Pass:
    """`body` is for element j of vector i, and `edge` for a ragged row's odd element."""

    purpose: str
    before: list[str]
    broadcasts: list[Broadcast]
    stages: list[Stage]  # ahead of `body`
    operands: list[Operand]  # those that `body` reads
    full: list[Operand]  # the full-size ones that any part of it reads
    results: list[Result]
    draws: list[str]  # of random bits, once for a vector
    body: list[str]
    edge: list[str]
    aggregate: Aggregate | None
    column_sums: list[ColumnSum]
    counts: bool  # its accumulators need the number of elements
    reloads: bool  # it reads weights that an earlier pass has read
    flush_period: int
    groups: list[GroupReduction]
