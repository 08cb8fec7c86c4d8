"""The numbers that stand for symbolic sizes while a kernel is planned."""

from __future__ import annotations

import math
from dataclasses import replace

from normc.ir import sizes
from normc.ir.sizes import Dim, ceil_div
from normc.passes.access import extent
from normc.schedules.shape_env import HUGE, ShapeEnv
from normc.schedules.templates.base import Template

_TYPICAL_ELEMENTS, _TYPICAL_PARTS = 1 << 24, 256


def extents(template: Template) -> list[Dim]:
    mapping = template.work.mapping
    return [extent(axes) for axes in (mapping.outer, mapping.rows, mapping.along)]


def rounded(template: Template, env: ShapeEnv, base: int = 2) -> Template:
    """Only the symbols are rounded up, so that all the multiples of one size share its classes."""

    def top(size: Dim) -> int:
        symbols = sizes.product(map(sizes.symbol, sizes.symbols(size)))
        return min(math.ceil(sizes.factor(size) * env.bound(symbols, base)), HUGE)

    outer, rows, length = map(top, extents(template))
    return replace(template, outer=outer, rows=rows, length=length)


def thinned(template: Template, elements: int) -> Template:
    """With only so many elements, taken from its outermost symbolic extents."""
    counts = [template.outer, template.rows, template.length]
    for i, size in enumerate(extents(template)):
        share = ceil_div(counts[i] * elements, math.prod(counts))
        counts[i] = max(share, math.ceil(sizes.factor(size)))
    return replace(template, outer=counts[0], rows=counts[1], length=counts[2])


def typical(template: Template, env: ShapeEnv) -> Template:
    """For a kernel that serves every size, as if its innermost symbolic extent were large."""
    counts = [math.ceil(sizes.factor(size)) for size in extents(template)]
    inner = max(i for i, size in enumerate(extents(template)) if not isinstance(size, int))
    domain = template.work.mapping.domain
    partials = [env.eventual(axis.size) for axis in domain if axis.partial]
    # A count of parts that falls as the batch grows comes to 1, which tells nothing.
    parts = min(n for n in (*partials, _TYPICAL_PARTS) if n > 1)
    counts[inner] *= parts if partials else max(_TYPICAL_ELEMENTS // math.prod(counts), 1)
    return replace(template, outer=counts[0], rows=counts[1], length=counts[2], bounded=False)
