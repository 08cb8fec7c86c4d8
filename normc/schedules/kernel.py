"""A planned kernel: everything that is decided about it, for the code generator to spell."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from normc.ir.dtypes import FLOAT32
from normc.ir.sizes import Dim, Expr, add, ceil_div, divide, floor_div, maximum, mul
from normc.passes.access import Buffer, extent
from normc.passes.task import Task, Term
from normc.schedules.geometry import Geometry
from normc.schedules.schedule import Schedule
from normc.schedules.shape_env import ShapeEnv
from normc.schedules.templates.base import Template
from normc.schedules.vectors import Vectors
from normc.schedules.work import Work, assign_work

_LARGE = 1 << 24  # elements that are worth a kernel of their own when the sizes are round
_IN_FLIGHT = 48 << 10  # bytes that keep an SM's share of the bus busy
_STAGGER_CYCLES = 0.095  # for a byte at one SM's share of the bandwidth, with some to spare
_COUNTER_WORDS = 32  # as `Gang::LINE` in gang.cuh


@dataclass(frozen=True)
class Kernel:
    template: Template
    geometry: Geometry
    schedule: Schedule
    exact: Schedule  # as `Option.exact`
    parts: Dim
    workers: Dim
    sets: Expr  # of `parts` blocks each
    chunks: Dim
    even: bool  # a row is known to end where a chunk does
    gang: tuple[Buffer, ...]  # the workspace of its gangs, if it has any; the first starts as zeros

    @property
    def vectors(self) -> Vectors:
        return self.template.vectors

    @property
    def work(self) -> Work:
        return self.template.work

    @property
    def template_name(self) -> str:
        return self.template.NAME

    @property
    def blocks(self) -> Expr:
        return mul(self.sets, self.parts)

    @property
    def shared_bytes(self) -> Expr:
        return add(*self.template.shared_bytes(self.geometry, self.chunks))

    @cached_property
    def hold(self) -> str:
        """One pass over one chunk reads nothing twice, so its loads can start with the kernel."""
        once = self.chunks == 1 and len(self.work.passes) == 1
        return "registers" if self.geometry.hold == "memory" and once else self.geometry.hold

    @cached_property
    def places(self) -> dict[Term, str]:
        """Where each full-size operand waits."""
        return self.template.places(self.geometry._replace(hold=self.hold))

    def reads_ahead(self, load: Term) -> bool:
        place = self.places.get(load)
        arrives = place == "registers" or (place == "shared" and len(self.work.passes) > 1)
        return arrives and self.parts == 1 and not self.geometry.window

    @property
    def overwrites_others_data(self) -> bool:
        """Whether a thread stores where another thread of its block loads."""
        return any(
            replace(load.attr, buffer=store.access.buffer) != store.access
            for store in self.work.passes[-1].stores
            for load in self.work.overwritten_by(store)
        )

    @property
    def pipelined(self) -> bool:
        """Whether shared memory has two stages: one for this tile, and one for the next."""
        return self.template.pipelined(self.geometry)

    @property
    def loads_late(self) -> bool:
        """Whether it loads anything along the rows only where that is used."""
        ahead = self.vectors.full + self.vectors.weights * self.geometry.preloads
        return len(ahead) < len(self.work.streamed)

    @property
    def reread_bytes(self) -> Expr:
        """Of the full-size loads that a later pass makes again."""
        g, mapping, passes = self.geometry, self.work.mapping, self.work.passes
        if g.window:
            held = mul(self.parts, g.window * self.template.span(g))
            past = maximum(add(extent(mapping.along), mul(held, -1)), 0)
            each = self.template.held_bytes // self.vectors.width
            return mul(past, extent((*mapping.outer, *mapping.rows)), each)
        again = (
            mul(
                t.attr.elements, t.attr.buffer.dtype.itemsize, sum(t in p.terms for p in passes) - 1
            )
            for t, place in self.places.items()
            if place == "memory"
        )
        return add(*again)

    @property
    def chunks_ahead(self) -> int:
        """How many a window's first pass keeps in flight."""
        g = self.geometry
        return min(ceil_div(_IN_FLIGHT, self.template.chunk_bytes(g)), g.window - 1)

    @property
    def overshoot(self) -> int:
        """How far past a row's end its indices can run: a schedule may ask for any parts."""
        g = self.geometry
        return g.fixed * g.parts * g.lanes * g.unroll * self.vectors.width

    @property
    def has_spare_rows(self) -> bool:
        """Whether the last tile may reach past the last row."""
        rows = self.geometry.rows
        return rows > 1 and divide(extent(self.work.mapping.rows), rows) is None

    @property
    def has_spare_lanes(self) -> bool:
        """Whether a block has threads beyond its rows' lanes."""
        g = self.geometry
        return g.threads * self.template.thread_rows > g.rows * g.lanes

    @property
    def passes_row_end(self) -> bool:
        """Whether the last vectors may lie past the end of a row."""
        covered = mul(self.parts, self.chunks, self.template.span(self.geometry))
        return covered != extent(self.work.mapping.along)

    @property
    def tiles_first(self) -> bool:
        """Whether neighbouring blocks take neighbouring tiles, not parts, to be near in memory."""
        independent = self.geometry.merge_via in ("none", "split")
        return self.work.mapping.vectors_across and independent and self.parts != 1

    @property
    def keeps_packed(self) -> bool:
        """Whether held vectors must be hidden from the compiler, which would keep them unpacked."""
        return self.geometry.unroll > 1 and not self.vectors.transposes

    @property
    def short_of_registers(self) -> bool:
        """Whether guarded loads must start from zeros, or the compiler counts them all as live."""
        return not self.template.static and (self.geometry.unroll > 8 or self.vectors.transposes)

    @property
    def has_costly_addresses(self) -> bool:
        """Whether an address takes a division by a symbolic size."""
        runs = (term.attr.runs(self.work.mapping.along) for term in self.vectors.full)
        return not self.template.static and any(len(each) > 1 for each in runs)

    @property
    def stagger(self) -> tuple[int, float] | None:
        """The sets of blocks in the first wave, and the cycles by which each trails the one before.

        A set waits about as long as those before it need the memory for, so the cycles are for
        each element of a row's length.
        """
        template, g = self.template, self.geometry
        if not template.staggers(g):
            return None
        size = g.rows * template.held_bytes / template.vectors.width
        return template.capacity(g) // g.parts, size * _STAGGER_CYCLES / template.device.sms


def planned_kernel(
    task: Task, template: Template, g: Geometry, schedule: Schedule, exact: Schedule, env: ShapeEnv
) -> Kernel:
    """Fill in the numbers that follow the sizes."""
    mapping, span = template.work.mapping, template.span(g)
    length = extent(mapping.along)
    positions = floor_div(length, template.step)
    grid = template.grid(g, extent(mapping.outer), extent(mapping.rows), positions)
    parts, workers = env.define("parts", grid.parts), env.define("workers", grid.workers)
    each = None
    if isinstance(length, int) and isinstance(parts, int) and length % (parts * span) == 0:
        each = length // parts
    work = assign_work(task, mapping, workers if mapping.sums_rows else parts, each)
    template = replace(template, vectors=replace(template.vectors, work=work))
    chunks: Dim = 1
    if g.chunks > 1 or g.merge_via == "split":
        chunks = env.define("chunk count", ceil_div(positions, mul(parts, g.lanes * g.unroll)))
    even = g.hold == "shared" and template.elements >= _LARGE and env.multiple_of(length, span)
    gang = _gang_buffers(template, g, grid.sets, parts, env) if g.merge_via == "gang" else ()
    return Kernel(template, g, schedule, exact, parts, workers, grid.sets, chunks, even, gang)


def gang_words(template: Template) -> int:
    """The room for one row's results of any pass, in whole vectors, as `Padded` in gang.cuh."""
    return ceil_div(max(template.aggregates), 16) * 4


def _gang_buffers(
    template: Template, g: Geometry, sets: Expr, parts: Dim, env: ShapeEnv
) -> tuple[Buffer, ...]:
    reductions = sum(map(bool, template.aggregates))
    words = {
        "counters": mul(add(sets, 1), _COUNTER_WORDS),
        "partials": mul(sets, reductions, g.rows, parts, gang_words(template)),
        "gaps": mul(sets, parts),
    }
    return tuple(Buffer(name, FLOAT32, count=env.define(name, n)) for name, n in words.items())
