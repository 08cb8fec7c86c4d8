"""What a structural op may ask for when it is lowered. `passes.lower` provides it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from normc.ir.dtypes import DType
from normc.ir.pieces import Cut, Negative
from normc.ir.program import Node
from normc.ir.sizes import Dim, Shape, product

# An op gets these from the builder and hands them back, without looking inside.
Lowered: TypeAlias = Any  # a lowered node: a term, and the axes of each of its dimensions
Term: TypeAlias = Any  # one element's value: a `passes.task.Term`

BUILTIN = "builtin"  # the `attr` of an elementwise term whose node is `builtin`


class Memory(NamedTuple):
    """Where an array lies. A dimension that does not step evenly has several runs."""

    buffer: Any
    runs: Sequence[Sequence[tuple[Dim, Dim]]]  # each dimension's (size, stride), outermost first
    offset: tuple[Dim, ...] = ()  # to be added up
    tiling: tuple[tuple[Dim, Dim], ...] = ()  # as in `Access`; such memory is only stored to

    @property
    def is_strided(self) -> bool:
        """Whether each dimension steps evenly."""
        return all(len(runs) <= 1 for runs in self.runs)

    def sliced(self, axis: int, start: Dim, step: int, count: Dim) -> Memory:
        """A part of a dimension that has one run, or none if its size is 1."""
        if not self.runs[axis]:
            return self
        ((_, stride),) = self.runs[axis]
        runs = [*self.runs[:axis], [(count, stride * step)], *self.runs[axis + 1 :]]
        return self._replace(runs=runs, offset=(*self.offset, stride * start))


def dense(buffer: Any, shape: Shape) -> Memory:
    return Memory(buffer, [[(size, product(shape[i + 1 :]))] for i, size in enumerate(shape)])


class Reduced(NamedTuple):
    """The operand of a reduction."""

    x: Term
    axes: frozenset[Any]  # those of the reduced axes that x varies over
    count: Term  # of the elements along `axes`
    repeats: Dim  # of each of them along the other reduced axes, over which x is broadcast
    ops: Collection[str]  # all the program's reductions of x over the same axes
    mask: Term = None  # a second operand, which says what counts; `axes` then covers it too


class TaskBuilder(Protocol):
    def operand(self, node: Node) -> Lowered:
        """The node's first operand."""

    def attempt(self, node: Node, use: Callable[[Lowered], Lowered | None], reason: str) -> Lowered:
        """`use` of the node's value, or of a copy in memory if that gives None."""

    def constant(self, number: float | Dim, node: Node) -> Lowered:
        """`number` in every element of the node's shape."""

    def elementwise(self, node: Node, rule: Callable[..., Term]) -> Lowered:
        """`rule` of the terms of the node's operands, which are broadcast together."""

    def reduction(self, node: Node, rule: Callable[[Reduced], Term]) -> Lowered:
        """`rule` of the node's operand over the dimensions `node.attr`."""

    def rearranged(self, value: Lowered, order: Iterable[int], shape: Shape) -> Lowered:
        """The value's dimensions in `order`, with those of size 1 broadcast to `shape`."""

    def regrouped(self, value: Lowered, shape: Shape) -> Lowered | None:
        """The value with its axes dealt out to `shape`, if they can be."""

    def share_axes(self, a: Lowered, b: Lowered, dimension: int) -> None:
        """Have one loop run over this dimension of both, if it can."""

    def memory(self, value: Lowered) -> Memory | None:
        """Where the value lies, unless it is computed."""

    def temporary(self, node: Node, reason: str) -> Memory:
        """New contiguous memory for the node's value. `explain` shows the reason."""

    def load(self, memory: Memory) -> Lowered:
        """The array in `memory`, with axes of its own."""

    def store(
        self,
        value: Lowered,
        memory: Memory,
        index: Node | None = None,
        negative: Negative = "fails",
    ) -> None:
        """Write to strided memory; with an `index`, to those places along its first dimension."""

    def window(
        self, value: Lowered, axis: int, start: Dim, step: int, count: Dim
    ) -> Lowered | None:
        """The value at `start + step * i`, for i below `count`. Its loads move, and its reductions
        along that dimension stay as they are."""

    def concatenated(self, node: Node, axis: int) -> Lowered:
        """The node's operands, end to end."""

    def gathered(self, table: Node, index: Node, negative: Negative) -> Lowered:
        """The table's rows at `index`."""

    def positions(self, shape: Shape) -> Lowered:
        """Each element's number in row-major order."""

    def combined(
        self, value: Lowered, other: Lowered, rule: Callable[[Term, Term], Term]
    ) -> Lowered:
        """`rule` of the terms of `value` and of `other`, which has one element."""

    def follow_reduction(self, value: Lowered) -> None:
        """Have its concatenated axes be those of a reduction, if there is one of their size."""

    def cuts_reduction(self, value: Lowered, cut: Cut) -> bool:
        """Whether an end of `cut` falls among elements that are reduced together."""

    def taken_apart(self, value: Lowered) -> list[tuple[Cut, Lowered]]:
        """If the value follows from a concatenation of reductions' rows, its part for each."""

    def store_part(self, value: Lowered, cuts: Sequence[Cut], memory: Memory) -> None:
        """Store a slice from a loop over the whole value."""

    def is_input(self, memory: Memory) -> bool:
        """Whether a store there changes an input."""

    def lowered(self, node: Node) -> Lowered | None:
        """The node's value, unless it has no elements."""

    def apply(self, op: str, *args: Term, attr: Any = None, name: str = "") -> Term:
        """An elementwise op or a reduction of a Task."""

    def number(self, number: float | Dim, like: Term) -> Term:
        """A constant of the type of `like`."""

    def converted(self, term: Term, dtype: DType) -> Term:
        """`term` rounded to `dtype`."""
