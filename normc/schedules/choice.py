"""Chooses a task's next GPU kernel: the cheapest candidate that a schedule allows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress, product
from typing import NamedTuple

from normc.errors import BadValue
from normc.passes.access import extent
from normc.passes.picks import without_picks
from normc.passes.task import Task
from normc.schedules import size_classes
from normc.schedules.candidates import candidates
from normc.schedules.cost import Estimate, estimate
from normc.schedules.device import Device
from normc.schedules.geometry import Geometry, Wanted
from normc.schedules.invariance import order_of, power_above
from normc.schedules.kernel import Kernel, planned_kernel
from normc.schedules.mapping import AxisMapping, mappings, with_segments
from normc.schedules.schedule import OPERAND, Schedule, allows, choices, operands, scheduled, show
from normc.schedules.scopes import Request
from normc.schedules.shape_env import HUGE, ShapeEnv
from normc.schedules.templates import TEMPLATES
from normc.schedules.vectors import vectorize, widths
from normc.schedules.work import assign_work

_SHARING_COST, _SHARING_DELAY = 1.02, 0.1  # a factor, and microseconds
_TINY, _TINY_DELAY = 1 << 19, 0.25  # so few elements take about as long with any kernel
_SUSPECTS = ("cluster", "resident", "hold")  # a refusal blames these first
_OF_REDUCTIONS = ("template", "hold", "cluster", "gang", "split", "combine")  # maps ignore these


class Option(NamedTuple):
    time: float
    task: Task
    estimate: Estimate
    geometry: Geometry

    @property
    def directives(self) -> Wanted:
        """The value that every directive has in this option's kernel."""
        template, g = self.estimate.template, self.geometry
        mapping, places = template.work.mapping, template.places(g)
        return {
            "template": template.NAME,
            "threads": g.threads,
            "rows": g.rows,
            "vectorize": template.vectors.width,
            "hold": g.hold,
            **{way: g.parts if g.merge_via == way else 1 for way in ("cluster", "gang", "split")},
            "unroll": g.unroll,
            "resident": g.resident,
            "persistent": g.persistent,
            "lanes": g.lanes,
            "combine": mapping.sums_rows or (mapping.split and not mapping.merges_inline),
            **{OPERAND + load.operand: place for load, place in places.items()},
        }

    @property
    def schedule(self) -> Schedule:
        """The directives that give this option. Numbers that follow the sizes are left unset."""
        template, g, own = self.estimate.template, self.geometry, self.directives
        names = ["template", "threads", "rows", "vectorize", "hold"]
        names += ["resident"] * template.static + ["unroll"] * allows("unroll", g.unroll)
        names += ["persistent"] * (g.hold == "shared" and g.merge_via != "gang")
        symbolic = not isinstance(extent(template.work.mapping.domain), int)
        if g.merge_via != "none" and (g.fixed or g.merge_via == "cluster" or not symbolic):
            names.append(g.merge_via)
        elif g.merge_via == "none" and any(template.aggregates):
            names += ["cluster", "split"]
        names += [OPERAND + name for name, place in operands(own).items() if place != g.hold]
        return scheduled(Schedule(), **{name: own[name] for name in names})

    @property
    def exact(self) -> Schedule:
        """`schedule`, and what tells this option from the others that follow it."""
        g, own = self.geometry, self.directives
        spare_lanes = g.threads * self.estimate.template.thread_rows > g.rows * g.lanes
        names = ["lanes"] * spare_lanes + ["combine"] * (g.merge_via == "split")
        return scheduled(self.schedule, **{name: own[name] for name in names})


def _time(option: Option) -> float:
    return option.time


def _best(found: list[Option | str]) -> Option | None:
    return min((option for option in found if isinstance(option, Option)), key=_time, default=None)


def _legal(option: Option, wanted: Wanted) -> Option | str:
    """`option`, or how it contradicts a directive."""
    directives = option.directives if wanted else {}
    for name, value in wanted.items():
        if name not in directives:
            return f"only its full-size operands {sorted(operands(directives))} are held"
        own = directives[name]
        if name == "hold" and operands(wanted):  # it is for the other operands
            others = (at for k, at in operands(directives).items() if OPERAND + k not in wanted)
            own = next(others, value)
        binds = option.estimate.template.answers_to(value) if name == "template" else own == value
        if not binds and (option.task.reduces or name not in _OF_REDUCTIONS):
            return f"the kernel needs {show(name, own)}"
    return option


def tried(task: Task, model: Estimate, wanted: Wanted, first: bool) -> list[Option | str]:
    """A `first` sample of a template's options, or the rest."""
    return [
        g if isinstance(g, str) else _legal(Option(model.time(g), task, model, g), wanted)
        for g in candidates(model.template, wanted, first)
    ]


def _sampled(
    task: Task, model: Estimate, wanted: Wanted, elements: int
) -> tuple[Task, Estimate, list[Option | str]]:
    """A template and its first few options, whose times are scaled to this many elements.

    Each symbolic extent is rounded up on its own. So a mapping that keeps batch and pixels apart
    can count twice the elements of one that merges them, and would lose for that alone. Times stay
    as they are where the sizes are unknown, or the sample has no legal option to scale by.
    """
    sample = tried(task, model, wanted, True)
    if elements < min(model.template.elements, HUGE) and (best := _best(sample)):
        thin = size_classes.thinned(model.template, elements)
        scale = estimate(thin).time(thin.launched(best.geometry)) / best.time
        model = replace(model, scale=scale)
        sample = [
            o if isinstance(o, str) else o._replace(time=scale * o.time, estimate=model)
            for o in sample
        ]
    return task, model, sample


@dataclass(frozen=True)
class Chooser:
    env: ShapeEnv
    device: Device
    batch_invariant: bool
    spilled: frozenset[Geometry] = frozenset()
    narrow: bool = False  # as in `Order.directives`

    def _pins(self, task: Task) -> bool:
        """Whether its order of summation must not follow the batch."""
        return self.batch_invariant and task.reduces

    def _applied(
        self, task: Task, ways: Iterable[tuple[Task, AxisMapping]], wanted: Wanted
    ) -> Iterator[tuple[Task, Estimate] | str]:
        """Each template that applies to one of the `ways`, with each vector width."""
        name, pinned = wanted.get("template") if task.reduces else None, self._pins(task)
        allowed = [kind for kind in TEMPLATES if name is None or kind.answers_to(name)]
        for (staged, mapping), kind in product(ways, allowed):
            if not kind.applies(mapping):
                continue
            work = assign_work(staged, mapping)
            if work.idle or work.has_no_map_to_merge:
                continue
            asked = wanted.get("vectorize")
            for width in [asked] if asked else widths(work, self.env):
                vectors = vectorize(work, width, self.env, pinned)
                if isinstance(vectors, str):
                    yield vectors
                    continue
                template = size_classes.rounded(kind(vectors, self.device, self.spilled), self.env)
                # The length decides whether a ragged row's end is summed in a run of its own.
                if pinned and vectors.ragged:
                    length = power_above(self.env.bound(extent(mapping.along)))
                    template = replace(template, length=length)
                yield staged, estimate(template)

    def models(
        self, task: Task, wanted: Wanted
    ) -> tuple[list[tuple[Task, Estimate] | str], Wanted]:
        """The templates for its next kernel, and `wanted` with what batch invariance adds."""
        task = task if task.reduces else without_picks(task)
        ways = mappings(task, self.env, not self.batch_invariant)
        if self._pins(task):
            named = (kind for kind in TEMPLATES if wanted.get("template") == kind.NAME)
            order = order_of(task, self.env, next((k.VECTORS_ACROSS for k in named), None))
            ways = ((order.task, mapping) for mapping in order.mappings())
            wanted = order.directives(self.env, wanted, self.narrow)
        plain = list(ways)
        segmented = [(staged, m) for staged, way in plain if (m := with_segments(staged, way))]
        return list(self._applied(task, [*plain, *segmented], wanted)), wanted

    def options(self, task: Task, wanted: Wanted, margin: float = math.inf) -> list[Option | str]:
        """The options, and for what was turned down, the limit that it broke.

        A template whose first few options are `margin` times slower than another's gets no more,
        unless it leaves later kernels less to read.
        """
        asked, (models, wanted) = wanted, self.models(task, wanted)
        legal = [model for model in models if not isinstance(model, str)]
        elements = min((model.template.elements for _, model in legal), default=0)
        samples = [_sampled(*model, wanted, elements) for model in legal]
        leader = _best([option for *_, sample in samples for option in sample])
        found: list[Option | str] = [model for model in models if isinstance(model, str)]
        for staged, model, sample in samples:
            best = _best(sample)
            slow = best and leader and best.time > margin * leader.time
            hopeless = slow and leader and model.later_reads >= leader.estimate.later_reads
            found += sample + ([] if hopeless else tried(staged, model, wanted, False))
        stuck = self._pins(task) and not self.narrow and not _best(found)
        if stuck and not (asked and self.ranked(task, {})):
            return replace(self, narrow=True).options(task, asked, margin)
        return found

    def ranked(self, task: Task, wanted: Wanted, margin: float = 1.3) -> list[Option]:
        found = [
            option for option in self.options(task, wanted, margin) if isinstance(option, Option)
        ]
        return sorted(found, key=_time)

    def alternatives(self, task: Task, wanted: Wanted, count: int) -> list[Schedule]:
        """The likeliest, taking turns among the kinds of plan, in case the model misjudges one."""
        seen: Counter[object] = Counter()
        scores: dict[Schedule, float] = {}
        for option in self.ranked(task, wanted, margin=2):
            g, template = option.geometry, option.estimate.template
            own = choices(option.schedule)
            if self._pins(task):  # the others would reach later kernels, and change their order
                own = {name: own[name] for name in ("hold", "persistent") if name in own}
            if (narrowed := scheduled(Schedule(), **{**wanted, **own})) not in scores:
                kind = (template.NAME, g.hold, g.merge_via, g.persistent)
                scores[narrowed] = option.time * (1 + 0.04 * seen[kind])
                seen[kind] += 1
        return sorted(scores, key=scores.__getitem__)[:count]

    def choose(self, task: Task, request: Request) -> Kernel:
        """It follows as many of the preferred directives as it can, the earlier ones first."""
        for kept in product((True, False), repeat=len(request.preferred)):
            wanted = {**dict(compress(request.preferred.items(), kept)), **request.binding}
            if found := self.ranked(task, wanted):
                best = self._shared(found, wanted)
                template, g = best.estimate.template, best.geometry
                return planned_kernel(best.task, template, g, best.schedule, best.exact, self.env)
        raise self._refusal(task, wanted)

    def _shared(self, found: list[Option], wanted: Wanted) -> Option:
        """The best option for a wider class of sizes, if it is nearly as fast for this one.

        That saves compiles. A kernel that streams, and holds nothing, may even serve all sizes.
        """
        best, template = found[0], found[0].estimate.template
        if self._pins(best.task) or isinstance(extent(template.work.mapping.domain), int):
            return best
        tiny = not template.streams and template.elements <= _TINY
        limit = _SHARING_COST * best.time + (_TINY_DELAY if tiny else _SHARING_DELAY)
        near = {id(o.estimate): o for o in (found if tiny else [best]) if o.time <= limit}
        widest = sorted(near.values(), key=lambda o: -o.estimate.template.vectors.width)
        endless = template.streams and best.geometry.hold == "memory"
        bases = [16, 4] if tiny else [None, 4] if endless else [4]
        for base, (_, task, model, _) in product(bases, widest):
            here = model.template
            wide = estimate(
                size_classes.rounded(here, self.env, base)
                if base
                else size_classes.typical(here, self.env)
            )
            option = _best(tried(task, wide, wanted, True) + tried(task, wide, wanted, False))
            if option and model.time(here.launched(option.geometry)) <= limit:
                return option
        return best

    def _refusal(self, task: Task, wanted: Wanted) -> BadValue:
        """Names a directive without which the rest would work."""

        def refusal(given: object, works: object, near: Option) -> BadValue:
            nearest = {name: near.directives[name] for name in ("template", "vectorize")}
            found = self.options(task, {**nearest, **wanted})
            limits = [limit for limit in found if limit and isinstance(limit, str)]
            limit = limits[-1] if limits else "no template can follow it"
            return BadValue(f"schedule: {given} cannot work here: {limit}; {works} would")

        for name in sorted(wanted, key=lambda k: k.partition(":")[0] not in _SUSPECTS):
            others = {k: v for k, v in wanted.items() if k != name}
            fastest: dict[object, Option] = {}
            for option in self.ranked(task, others):
                fastest.setdefault(option.directives.get(name), option)
            for value, option in fastest.items():
                if allows(name, value) and self.ranked(task, {**others, name: value}):
                    return refusal(show(name, wanted[name]), show(name, value), option)
        if not (default := _best(limits := self.options(task, {}))):
            return BadValue(f"no kernel fits the GPU: {limits[-1]}; compile the graph in parts")
        return refusal(scheduled(Schedule(), **wanted), default.schedule, default)
