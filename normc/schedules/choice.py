"""Chooses a task's next GPU kernel: the cheapest candidate that a schedule allows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from normc.errors import BadValue
from normc.ir.sizes import Dim
from normc.passes.task import Task, extent
from normc.schedules import roles as walks
from normc.schedules.candidates import candidates
from normc.schedules.cost import Estimate, estimate
from normc.schedules.device import Device
from normc.schedules.expr import Expr, ceil_div, floor_div, mul
from normc.schedules.facts import HUGE, Facts
from normc.schedules.fitting import Wanted
from normc.schedules.geometry import Demand, Geometry
from normc.schedules.invariance import order_of, power_above
from normc.schedules.machine import duration
from normc.schedules.roles import Roles
from normc.schedules.schedule import Schedule, allows, choices, scheduled, show
from normc.schedules.vectors import Vectors, vectorize, widths
from normc.schedules.work import Work, carve

_SHARING_COST, _SHARING_DELAY = 1.02, 0.1  # a factor, and microseconds
_TINY, _TINY_DELAY = 1 << 19, 0.25  # so few elements take about as long with any kernel
_LARGE = 1 << 24  # elements that are worth a kernel of their own when the sizes are round
_OF_REDUCTIONS = ("template", "hold", "cluster", "gang", "split")  # other regions ignore these
_KEPT_LATER = (("threads", "vectorize"), ("threads",), ("vectorize",), ())  # the first legal one


class Option(NamedTuple):
    time: float
    task: Task
    estimate: Estimate
    geometry: Geometry

    @property
    def directives(self) -> Wanted:
        """The value that every directive has in this option's kernel."""
        demand, g = self.estimate.demand, self.geometry
        return {
            "template": demand.vectors.work.roles.template,
            "threads": g.threads,
            "rows": g.rows,
            "vectorize": demand.vectors.width,
            "hold": g.hold,
            **{way: g.parts if g.meet == way else 1 for way in ("cluster", "gang", "split")},
            "unroll": g.unroll,
            "resident": g.resident,
            "persistent": g.persistent or demand.sweep,
        }

    @property
    def schedule(self) -> Schedule:
        """The directives that give this option. Numbers that follow the sizes are left unset."""
        demand, g, own = self.estimate.demand, self.geometry, self.directives
        names = ["template", "threads", "rows", "vectorize", "hold"]
        names += ["resident"] * demand.static + ["unroll"] * allows("unroll", g.unroll)
        names += ["persistent"] * (g.hold == "shared" and g.meet != "gang" and not demand.sweep)
        symbolic = not isinstance(extent(demand.vectors.work.roles.domain), int)
        if g.meet != "never" and (g.fixed or g.meet == "cluster" or not symbolic):
            names.append(g.meet)
        elif g.meet == "never" and any(demand.totals):
            names += ["cluster", "split"]
        return scheduled(Schedule(), **{name: own[name] for name in names})


def _time(option: Option) -> float:
    return option.time


def _best(found: list[Option | str]) -> Option | None:
    return min((option for option in found if isinstance(option, Option)), key=_time, default=None)


def _rated(model: Estimate, g: Geometry) -> float:
    return model.scale * duration(model.profile(g))


def _legal(option: Option, wanted: Wanted) -> Option | str:
    """`option`, or how it contradicts a directive."""
    for name, value in wanted.items():
        own = option.directives[name]
        if own != value and (option.task.reduces or name not in _OF_REDUCTIONS):
            return f"the kernel needs {show(name, own)}"
    return option


def _tried(task: Task, model: Estimate, wanted: Wanted, first: bool) -> list[Option | str]:
    return [
        g if isinstance(g, str) else _legal(Option(_rated(model, g), task, model, g), wanted)
        for g in candidates(model.demand, wanted, first)
    ]


def _sampled(
    task: Task, model: Estimate, wanted: Wanted, elements: int
) -> tuple[Task, Estimate, list[Option | str]]:
    """A walk and its first few options, whose times are scaled to this many elements.

    Each symbolic space is rounded up on its own. So a walk that keeps batch and pixels apart can
    count twice the elements of one that merges them, and would lose for that alone. Times stay
    as they are where the sizes are unknown, or the sample has no legal option to scale by.
    """
    sample = _tried(task, model, wanted, True)
    if elements < min(model.demand.elements, HUGE) and (best := _best(sample)):
        thin = model.demand.thinned(elements)
        scale = _rated(estimate(thin), thin.launched(best.geometry)) / best.time
        model = replace(model, scale=scale)
        sample = [
            o if isinstance(o, str) else o._replace(time=scale * o.time, estimate=model)
            for o in sample
        ]
    return task, model, sample


@dataclass(frozen=True)
class Kernel:
    demand: Demand
    geometry: Geometry
    schedule: Schedule
    parts: Dim
    workers: Dim
    sets: Expr  # of `parts` blocks each
    batches: Expr
    even: bool  # a row is known to end where a batch does

    @property
    def vectors(self) -> Vectors:
        return self.demand.vectors

    @property
    def work(self) -> Work:
        return self.demand.vectors.work

    @property
    def loads_late(self) -> bool:
        """Whether it loads anything along the rows only where that is used."""
        ahead = self.vectors.heavy + self.vectors.shared_by_rows * self.geometry.early
        return len(ahead) < len(self.work.streamed)


@dataclass(frozen=True)
class Chooser:
    facts: Facts
    device: Device
    batch_invariant: bool
    spilled: frozenset[Geometry] = frozenset()

    def _pins(self, task: Task) -> bool:
        """Whether its order of summation must not follow the batch."""
        return self.batch_invariant and task.reduces

    def _models(
        self, task: Task, ways: Iterable[tuple[Task, Roles]], wanted: Wanted
    ) -> Iterator[tuple[Task, Estimate] | str]:
        """Each way to walk the task, with each vector width."""
        for staged, roles in ways:
            if task.reduces and wanted.get("template", roles.template) != roles.template:
                continue
            work = carve(staged, roles)
            if work.idle or work.strands:
                continue
            for width in (
                [wanted["vectorize"]] if "vectorize" in wanted else widths(work, self.facts)
            ):
                vectors = vectorize(work, width, self.facts, self._pins(task))
                if vectors is None:
                    yield f"the {extent(roles.rows)} channels are not a multiple of {width}"
                    continue
                demand = Demand.of(vectors, self.facts, self.device, self.spilled)
                # The length decides whether a ragged row's end is summed in a run of its own.
                if self._pins(task) and vectors.ragged:
                    length = power_above(self.facts.bound(extent(roles.along)))
                    demand = replace(demand, length=length)
                yield staged, estimate(demand)

    def options(self, task: Task, wanted: Wanted, margin: float = math.inf) -> list[Option | str]:
        """The options, and for what was turned down, the limit that it broke.

        A walk whose first few options are `margin` times slower than another's is left at that.
        """
        ways = walks.options(task, self.facts, not self.batch_invariant)
        if self._pins(task):
            order = order_of(task, self.facts, wanted.get("template"))
            ways = ((order.task, roles) for roles in order.walks())
            wanted = order.directives(self.facts, wanted)
        models = list(self._models(task, ways, wanted))
        legal = [model for model in models if not isinstance(model, str)]
        elements = min((model.demand.elements for _, model in legal), default=0)
        samples = [_sampled(*model, wanted, elements) for model in legal]
        leader = _best([option for *_, sample in samples for option in sample])
        found: list[Option | str] = [model for model in models if isinstance(model, str)]
        for staged, model, sample in samples:
            best = _best(sample)
            hopeless = best and leader and best.time > margin * leader.time
            found += sample + ([] if hopeless else _tried(staged, model, wanted, False))
        return found

    def ranked(self, task: Task, wanted: Wanted, margin: float = 1.3) -> list[Option]:
        found = [
            option for option in self.options(task, wanted, margin) if isinstance(option, Option)
        ]
        return sorted(found, key=_time)

    def alternatives(self, task: Task, schedule: Schedule, count: int) -> list[Schedule]:
        """The likeliest, taking turns among the kinds of plan, in case the model misjudges one."""
        seen: Counter[object] = Counter()
        scores: dict[Schedule, float] = {}
        for option in self.ranked(task, choices(schedule), margin=2):
            g, roles = option.geometry, option.estimate.demand.vectors.work.roles
            own = choices(option.schedule)
            if self._pins(task):  # the others would reach later kernels, and change their order
                own = {name: own[name] for name in ("hold", "persistent") if name in own}
            if (narrowed := scheduled(schedule, **own)) not in scores:
                kind = (roles.template, g.hold, g.meet, g.persistent)
                scores[narrowed] = option.time * (1 + 0.04 * seen[kind])
                seen[kind] += 1
        return sorted(scores, key=scores.__getitem__)[:count]

    def choose(self, task: Task, schedule: Schedule, binding: bool) -> Kernel:
        """Unless it is `binding`, only a schedule's threads and vector width are kept, if legal."""
        given = dict(choices(schedule))
        if not task.loads:  # the sums of an empty batch, for which there is nothing to fetch ahead
            given.pop("persistent", None)
        for names in [tuple(given)] if binding else _KEPT_LATER:
            wanted = {name: given[name] for name in names if name in given}
            if found := self.ranked(task, wanted):
                return self.kernel(self._shared(found, wanted))
        raise self._refusal(task, wanted)

    def _shared(self, found: list[Option], wanted: Wanted) -> Option:
        """The best option for a wider class of sizes, if it is nearly as fast for this one.

        That saves compiles. A kernel that streams, and holds nothing, may even serve all sizes.
        """
        best, demand = found[0], found[0].estimate.demand
        if self._pins(best.task) or all(isinstance(space, int) for space in demand.spaces):
            return best
        tiny = not demand.streams and demand.elements <= _TINY
        limit = _SHARING_COST * best.time + (_TINY_DELAY if tiny else _SHARING_DELAY)
        walks = {id(o.estimate): o for o in (found if tiny else [best]) if o.time <= limit}
        widest = sorted(walks.values(), key=lambda o: -o.estimate.demand.vectors.width)
        endless = demand.streams and best.geometry.hold == "memory"
        bases = [16, 4] if tiny else [None, 4] if endless else [4]
        for base, (_, task, model, _) in product(bases, widest):
            here = model.demand
            wide = estimate(here.rounded(self.facts, base) if base else here.typical(self.facts))
            option = _best(_tried(task, wide, wanted, True) + _tried(task, wide, wanted, False))
            if option and _rated(model, here.launched(option.geometry)) <= limit:
                return option
        return best

    def kernel(self, option: Option) -> Kernel:
        """Fill in the numbers that follow the sizes."""
        facts, demand, g = self.facts, option.estimate.demand, option.geometry
        roles, width = demand.vectors.work.roles, demand.vectors.width
        positions = floor_div(extent(roles.along), 1 if demand.column else width)
        parts, workers, sets = demand.grid(g, extent(roles.outer), extent(roles.rows), positions)
        parts, workers = facts.define("parts", parts), facts.define("workers", workers)
        length, span = extent(roles.along), g.lanes * g.unroll * (1 if demand.column else width)
        each = None
        if isinstance(length, int) and isinstance(parts, int) and length % (parts * span) == 0:
            each = length // parts
        work = carve(option.task, roles, workers if roles.sweep else parts, each)
        demand = replace(demand, vectors=replace(demand.vectors, work=work))
        batches = ceil_div(positions, mul(parts, g.lanes * g.unroll))
        even = g.hold == "shared" and demand.elements >= _LARGE and facts.multiple_of(length, span)
        return Kernel(demand, g, option.schedule, parts, workers, sets, batches, even)

    def _refusal(self, task: Task, wanted: Wanted) -> BadValue:
        """Names a directive without which the rest would work."""

        def refusal(given: object, works: object, near: Option) -> BadValue:
            walk = {name: near.directives[name] for name in ("template", "vectorize")}
            found = self.options(task, {**walk, **wanted})
            limits = [limit for limit in found if limit and isinstance(limit, str)]
            limit = limits[-1] if limits else "no template can follow it"
            return BadValue(f"schedule: {given} cannot work here: {limit}; {works} would")

        for name in sorted(wanted, key=lambda k: k not in ("cluster", "resident", "hold")):
            others = {k: v for k, v in wanted.items() if k != name}
            fastest: dict[object, Option] = {}
            for option in self.ranked(task, others):
                fastest.setdefault(option.directives[name], option)
            for value, option in fastest.items():
                if allows(name, value) and self.ranked(task, {**others, name: value}):
                    return refusal(show(name, wanted[name]), show(name, value), option)
        default = self.ranked(task, {})[0]
        return refusal(scheduled(Schedule(), **wanted), default.schedule, default)
