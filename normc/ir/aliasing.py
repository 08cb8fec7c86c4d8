"""Which traced values would share memory in torch, so that none outlives a write unnoticed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from normc.ir.program import Node

# For each array that a view was sliced from, the positions that it took along each static axis.
Slices = Mapping[Node, Mapping[int, range]]


@dataclass
class Alias:
    """One value's claim on its memory. `writes` is one list for an array and all its views."""

    argument: str | None = None  # the name of the input that owns the memory
    writes: list[Slices] = field(default_factory=list)
    seen: int = 0  # how many of `writes` the value has taken into account
    slices: Slices = field(default_factory=dict)

    def view(self, array: Node, taken: Mapping[int, range]) -> Alias:
        """The claim of a view of this value, `array`, that takes these positions of it."""
        return replace(self, slices={**self.slices, array: taken} if taken else self.slices)

    def write(self) -> None:
        self.writes.append(self.slices)
        self.seen = len(self.writes)

    @property
    def stale(self) -> bool:
        """Whether another value may have written to this one's elements."""
        return any(not _disjoint(self.slices, other) for other in self.writes[self.seen :])


def _disjoint(a: Slices, b: Slices) -> bool:
    return any(
        not any(position in b[array][axis] for position in a[array][axis])
        for array in a.keys() & b.keys()
        for axis in a[array].keys() & b[array].keys()
        if a[array][axis] != b[array][axis]
    )
