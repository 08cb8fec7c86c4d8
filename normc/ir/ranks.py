"""Values that cross the ranks of a process group. `passes.stages` cuts a program where they do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from normc.errors import BadType
from normc.ir.ops import Traced

ALL_TO_ALL = "all_to_all"


class Ranks(NamedTuple):
    """A process group, by the name that `torch.distributed` knows it by."""

    name: str
    size: int


def ranks_of(process_group: Any) -> Ranks | None:
    if process_group is None or isinstance(process_group, Ranks):
        return process_group
    try:
        return Ranks(process_group.group_name, process_group.size())
    except AttributeError:
        raise BadType(
            f"process_group: got {type(process_group).__name__}, expected a "
            "torch.distributed.ProcessGroup that this rank is in"
        ) from None


def gathered(value: Traced, ranks: Ranks) -> Traced:
    """Each rank's `value`, along a new last axis."""
    shape = value._node.shape
    copies = value._reshape((*shape, 1))._broadcast((*shape, ranks.size))
    return copies._derive(ALL_TO_ALL, attr=(ranks.name,))


def summed(value: Traced, groups: Iterable[Ranks]) -> Traced:
    """The sum of `value` over the ranks. Each adds for itself, so the network decides no bits."""
    for ranks in groups:
        value = gathered(value, ranks)._reduce("sum", [value.ndim])._reshape(value._node.shape)
    return value
