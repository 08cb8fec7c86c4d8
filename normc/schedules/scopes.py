"""Which of a schedule's directives reach which kernel, and which of them reach none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from normc.errors import BadValue
from normc.passes.task import Task
from normc.schedules.geometry import Wanted
from normc.schedules.kernel import Kernel
from normc.schedules.planner import Position
from normc.schedules.schedule import OPERAND, Schedule, Schedules, choices, numbered, operands, show

_INHERITED = ("threads", "vectorize")  # by a region's later kernels


class Request(NamedTuple):
    """A kernel must follow the `binding` directives, and follows the `preferred` if it can."""

    binding: Wanted
    preferred: Wanted


def by_region(schedule: Schedules, count: int) -> Sequence[Schedule]:
    if isinstance(schedule, Schedule):
        return [schedule] * count
    if count and len(schedule) != count:
        raise BadValue(
            f"schedule: got a list of {len(schedule)}, expected one for each of the graph's "
            f"{count} fused region(s)"
        )
    return schedule[:count]


def request(schedule: Schedule, index: int, task: Task) -> Request:
    """For the kernel of this `index` in a region, which has `task` left to do."""
    given, own = choices(schedule), _binding(schedule, index)
    read = {OPERAND + term.operand for term in task.terms if term.op == "load" and task.reduces}
    binding = {name: own[name] for name in own if name in read or not name.startswith(OPERAND)}
    if not task.loads:  # the sums of an empty batch, for which there is nothing to fetch ahead
        binding.pop("persistent", None)
    inherited = (name for name in _INHERITED if name in given and name not in binding)
    return Request(binding, {name: given[name] for name in inherited})


def _binding(schedule: Schedule, index: int) -> Wanted:
    own = choices(numbered(schedule).get(index, Schedule()))
    return own if index else {**choices(schedule), **own}


def check_reached(schedules: Sequence[Schedule], plan: Sequence[tuple[Position, Kernel]]) -> None:
    """Refuse a kernel's number or an operand's name that none of the regions with it has."""
    for schedule in schedules:
        for index, own in numbered(schedule).items():
            regions = [i for i, other in enumerate(schedules) if numbered(other).get(index) == own]
            most = max(place.index for place, _ in plan if place.region in regions)
            if index > most:
                raise BadValue(
                    f"schedule: kernel({index}, ...) cannot work here: its region has "
                    f"{most + 1} kernel(s), which count from 0"
                )
        for index in {0, *numbered(schedule)}:
            for name, where in operands(_binding(schedule, index)).items():
                held = {
                    load.operand
                    for place, kernel in plan
                    if place.index == index
                    and kernel.work.task.reduces
                    and name in operands(_binding(schedules[place.region], index))
                    for load in kernel.vectors.full
                }
                if name not in held:
                    raise BadValue(
                        f"schedule: {show(OPERAND + name, where)} cannot work here: the operands "
                        f"that kernel {index} can hold are {sorted(held)}"
                    )
