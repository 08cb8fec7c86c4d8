"""Pins all that decides a kernel's order of summation, so that the batch has no say in it."""

from __future__ import annotations

from normc.errors import BadValue
from normc.passes.task import Access, Task, extent
from normc.schedules.facts import Facts
from normc.schedules.fitting import Wanted
from normc.schedules.layouts import VECTOR_BYTES
from normc.schedules.roles import SHORT_STAGE, Roles, options
from normc.schedules.schedule import Schedule, scheduled


def invariant_walk(task: Task, facts: Facts, wanted: Wanted) -> tuple[Task, Roles, Wanted]:
    """Roles and directives that follow from one sample's shape alone, with the task to suit."""

    def lead(roles: Roles) -> Access:
        return max(task.loads, key=lambda load: (load.axes <= roles.domain, len(load.axes)))

    def awkwardness(option: tuple[Task, Roles]) -> tuple[int, ...]:
        roles = option[1]
        runs, length = lead(roles).runs(roles.vector), extent(roles.along)
        scattered = len(runs) != 1 or runs[0][1] != 1
        short = isinstance(length, int) and length < SHORT_STAGE
        return (
            wanted.get("template", roles.template) != roles.template,
            scattered,
            short,
            -len(roles.along),
        )

    staged, roles = min(options(task, facts), key=awkwardness)
    width = wanted.get("vectorize", VECTOR_BYTES // max(lead(roles).buffer.dtype.itemsize, 2))
    while roles.template == "column" and not facts.multiple_of(extent(roles.rows), width):
        width //= 2
    length = facts.bound(extent(roles.along))
    length = 1 << (length - 1).bit_length()  # as for a symbolic size, so that the two agree
    if roles.template == "column":
        rows, threads, lanes = 4 * width, 256, 64
    else:
        length //= width
        lanes = min(max(length // 4, 32), 256)
        rows, threads = max(128 // lanes, 1), max(lanes, 128)
    if ("threads" in wanted) != ("rows" in wanted):
        raise unsuited(wanted)
    pinned = {"threads": threads, "rows": rows, "vectorize": width, "unroll": 4}
    split = 1 if roles.merging else min(max(length // (lanes * 64), 1), 1024)
    pinned |= {"cluster": 1, "gang": 1, "split": split}
    return staged, roles, {**pinned, **wanted, "template": roles.template}


def unsuited(wanted: Wanted) -> BadValue:
    return BadValue(
        f"schedule: {scheduled(Schedule(), **wanted)} does not suit batch_invariant, which needs "
        "both threads and rows or neither, and a plan that is legal with unroll(4)"
    )
