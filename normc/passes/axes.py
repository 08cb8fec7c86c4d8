"""Finds the axes that a program's dimensions share, splitting them where reshapes require it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from normc.ir import sizes
from normc.ir.sizes import Dim, Shape, Size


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


class Solver:
    """A step that fails may leave some axes joined or split, which is harmless."""

    def __init__(self, checked: Iterable[Size]) -> None:
        self._whole = [size for size in checked if size.factor.denominator != 1]
        self._owners = 0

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
