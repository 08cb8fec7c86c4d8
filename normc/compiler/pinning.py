"""The schedule that gives a variant's kernels again, with the planner's choices written out."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from normc.compiler.builder import Builder, Built
from normc.compiler.problem import Problem
from normc.compiler.variant import Nest, Variant
from normc.errors import BadValue
from normc.schedules.schedule import Schedule, Schedules, cuts


def pinned(
    builder: Builder, problem: Problem, built: Built, plain: tuple[Builder, Problem] | None = None
) -> Schedules:
    """It is checked by planning again. A kernel that its own directives would change gets none.

    That can happen where the planner has widened a size class, or two axis mappings take the same
    directives. If `built` is autograd's forward, the schedule must also suit the `plain` call,
    which may have fewer regions.
    """
    nests = [nest for step in built.variant.steps for nest in step.nests]
    count = 1 + max(nest.region for nest in nests)

    def gives_the_same(schedule: Schedules) -> bool:
        try:
            if plain:
                plain[0].plan(plain[1], schedule)
            return _launches(builder.plan(problem, schedule)) == _launches(built.variant)
        except BadValue:
            return False

    first = reduce(Schedule.cut, cuts(built.schedule), Schedule())
    if gives_the_same(found := _with((first, *[Schedule()] * (count - 1)), nests)):
        return found
    found = built.schedule
    for nest in nests:
        each = found if isinstance(found, tuple) else (found,) * count
        found = tried if gives_the_same(tried := _with(each, [nest])) else found
    return found


def _with(schedules: Iterable[Schedule], nests: Iterable[Nest]) -> Schedules:
    each = list(schedules)
    for nest in nests:
        each[nest.region] = each[nest.region].kernel(nest.index, nest.schedule)
    return tuple(each) if each[1:] else each[0]


def _launches(variant: Variant) -> list[object]:
    return [(s.code, s.args, s.blocks, s.shared, s.cluster, s.gang) for s in variant.steps]
