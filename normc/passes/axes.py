"""Finds the axes that a program's dimensions share, splitting them where reshapes require it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from normc.ir import sizes
from normc.ir.pieces import Negative
from normc.ir.sizes import Dim, Shape, Size
from normc.ir.task_builder import Memory
from normc.passes.access import Run, merge_runs


class Var:
    """An axis that is not settled yet. It may be unified with another, or split into two."""

    def __init__(self, size: Dim, owners: Iterable[int] = ()) -> None:
        self.size = size
        self.owners = set(owners)  # the values that have it: no value may have an axis twice
        self.became: tuple[Var, ...] = ()


Dims: TypeAlias = tuple[tuple[Var, ...], ...]  # each dimension's axes, outermost first


def resolved(variables: Iterable[Var]) -> list[Var]:
    """What `variables` have become so far, outermost first."""
    found, stack = [], list(variables)
    while stack:
        var = stack.pop()
        stack += var.became
        found += [] if var.became else [var]
    return found[::-1]


def flat(dims: Dims) -> list[Var]:
    return resolved(var for dim in dims for var in dim)


def fresh(shape: Shape) -> Dims:
    return tuple(() if size == 1 else (Var(size),) for size in shape)


def size_of(variables: Iterable[Var]) -> Dim:
    return sizes.product(var.size for var in variables)


@dataclass(frozen=True)
class Place:
    """An Access whose axes are not settled yet."""

    buffer: Any
    strides: tuple[tuple[Var, Dim], ...]
    offset: tuple[Dim, ...] = ()
    lookup: tuple[Place, Dim, Dim, Negative] | None = None  # the fields of a `Lookup`
    bounds: tuple[tuple[Place, Dim], ...] = ()  # the number and the size of each `Bound`
    tiling: tuple[Run, ...] = ()

    @staticmethod
    def over(dims: Dims, memory: Memory) -> Place:
        """Strided memory, with these axes along its dimensions."""
        steps = []
        for dim, runs in zip(dims, memory.runs, strict=True):
            stride = runs[0][1] if runs else 0
            for var in reversed(dim):
                steps.append((var, stride))
                stride = stride * var.size
        return Place(memory.buffer, tuple(steps), memory.offset, tiling=memory.tiling)

    def steps(self, variables: Sequence[Var]) -> list[tuple[Var, Dim]]:
        known: dict[Var, Dim] = {}
        for var, stride in self.strides:
            for leaf in reversed(resolved([var])):
                known[leaf], stride = stride, stride * leaf.size
        return [(leaf, known.get(leaf, 0)) for leaf in resolved(variables)]

    def runs(self, variables: Sequence[Var]) -> list[Run]:
        return merge_runs((var.size, stride) for var, stride in self.steps(variables))


class Solver:
    """A step that fails may leave some axes joined or split, which is harmless."""

    def __init__(self, checked: Iterable[Size]) -> None:
        self._whole = [size for size in checked if size.factor.denominator != 1]
        self._owners = 0
        self._reductions: list[tuple[Dims, Dims]] = []  # what each keeps, and what it reduces
        self._seamed: list[Var] = []

    def note_reduction(self, kept: Dims, over: Dims) -> None:
        self._reductions.append((kept, over))

    def standing_for(self, old: Var, size: Dim) -> Var:
        """A new axis that will be put in the place of `old`, also inside reductions. So it must
        never become one of the axes that those run over."""
        new, leaves = Var(size), {*resolved([old])}
        for kept, over in list(self._reductions):
            if not leaves.isdisjoint(flat(kept)):
                self.own(((new,), *over))
                others = tuple(var for var in flat(kept) if var not in leaves)
                self._reductions.append((((new,), others), over))
        return new

    def across_seams(self, size: Dim) -> Var:
        """The axis of a concatenation."""
        self._seamed.append(Var(size))
        return self._seamed[-1]

    def follow_reduction(self, dims: Dims) -> None:
        """A row that was cut up and put together again is still one row to a kernel."""
        for kept, over in reversed(self._reductions) if self._seamed else ():
            own, reduced = flat(dims), flat(over)
            ours = [var for var in own if var not in (*flat(kept), *reduced)]
            theirs = [var for var in reduced if var not in own]
            fits = {*flat(kept)} <= {*own} and size_of(ours) == size_of(theirs)
            if fits and not {*resolved(self._seamed)}.isdisjoint(ours):
                self.unify(ours, theirs)

    def counts_rows(self, dim: Sequence[Var]) -> bool:
        """Whether some reduction has a result for each index along it."""
        return any(not {*flat(kept)}.isdisjoint(resolved(dim)) for kept, _ in self._reductions)

    def is_reduced(self, var: Var) -> bool:
        return any(var in flat(over) for _, over in self._reductions)

    def reduced_stretch(self, dim: Sequence[Var]) -> Dim:
        """The size of a dimension from its outermost reduced axis inwards."""
        reduced, leaves = {var for _, over in self._reductions for var in flat(over)}, resolved(dim)
        return size_of(itertools.dropwhile(lambda var: var not in reduced, leaves))

    def own(self, dims: Dims) -> None:
        self._owners += 1
        for var in flat(dims):
            var.owners.add(self._owners)

    def _divide(self, top: Dim, bottom: Dim) -> Dim | None:
        """A quotient such as c/32 is whole only if the program checks that it is."""
        result = sizes.divide(top, bottom, whole=False)
        if result is None or sizes.factor(result).denominator == 1:
            return result
        return result if any(sizes.divide(result, size) for size in self._whole) else None

    def _split(self, var: Var, inner: Dim) -> bool:
        outer = self._divide(var.size, inner)
        if outer is not None:
            var.became = (Var(outer, var.owners), Var(inner, var.owners))
        return outer is not None

    def unify(self, left: Sequence[Var], right: Sequence[Var]) -> bool:
        """Make two dimensions of one size run over the same axes."""
        ours, theirs = resolved(left), resolved(right)
        while ours and theirs:
            a, b = ours[-1], theirs[-1]
            if a.size != b.size:
                if not (self._split(a, b.size) or self._split(b, a.size)):
                    return False
            elif a is not b:
                if not a.owners.isdisjoint(b.owners):
                    return False
                small, large = sorted((a, b), key=lambda var: len(var.owners))
                large.owners |= small.owners
                small.became = (large,)
            else:
                del ours[-1], theirs[-1]
            ours, theirs = resolved(ours), resolved(theirs)
        return True

    def regroup(self, variables: Sequence[Var], shape: Shape) -> Dims | None:
        """Deal `variables` out to the dimensions of `shape`."""
        stack, dims = resolved(variables), []
        for needed in reversed(shape):
            taken: list[Var] = []
            while needed != 1:
                rest = self._divide(needed, stack[-1].size)
                if rest is not None:
                    needed = rest
                    taken.insert(0, stack.pop())
                elif self._split(stack[-1], needed):
                    stack = resolved(stack)
                else:
                    return None
            dims.append(tuple(taken))
        return tuple(dims[::-1])
