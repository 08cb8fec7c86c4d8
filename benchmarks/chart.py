"""The docs' chart, as SVG: each contender's time as a multiple of the copy floor."""

import math
from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from benchmarks.measure import Row
from benchmarks.workloads import MODES

TITLES = {
    "eager": "eager",
    "compile": "torch.compile",
    "liger": "Liger",
    "cudnn": "cuDNN",
    "backend": "normc backend",
    "normc": "normc",
}
# Shapes differ as well as colours, for readers who cannot tell the colours apart.
MARKS = {
    "eager": '<path d="M-3.5-3.5l7 7m0-7l-7 7" stroke="#666" stroke-width="1.6"/>',
    "compile": '<path d="M-4-4h8v8h-8z" fill="#e69f00"/>',
    "liger": '<path d="M0-5l5 9h-10z" fill="#cc79a7"/>',
    "cudnn": '<path d="M0-5l5 5l-5 5l-5-5z" fill="#009e73"/>',
    # A ring, so that it shows round normc's dot where the two times are equal.
    "backend": '<circle r="5.5" fill="none" stroke="#56b4e9" stroke-width="1.6"/>',
    "normc": '<circle r="4" fill="#0072b2"/>',
}
LABELS, PANEL, GAP, TOP, PITCH = 100, 340, 30, 84, 15  # pixels


def caption(card: str) -> str:
    return f"Time as a multiple of the copy floor, on an {card}"


def draw(card: str, rows: Sequence[Row]) -> str:
    """A panel for each mode, with a line for each workload. Every row must have a floor."""
    names = list(dict.fromkeys(row.name for row in rows))
    modes = [mode for mode in MODES if any(row.mode == mode for row in rows)]
    logs = [math.log2(row.us[c] / row.us["floor"]) for row in rows for c in MARKS if c in row.us]
    span = min([0, *logs]) - 0.25, max([1, *logs]) + 0.25
    width, height = LABELS + len(MODES) * (PANEL + GAP), TOP + len(names) * PITCH + 30
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" fill="#222">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        _text(LABELS, 22, f"{caption(card)} (left is faster)", "start", 14),
    ]
    present = [c for c in reversed(MARKS) if any(c in row.us for row in rows)]
    for i, contender in enumerate(present):
        x = LABELS + 5 + 120 * i
        parts += [_mark(contender, x, 42), _text(x + 10, 46, TITLES[contender], "start")]
    parts += [_text(LABELS - 8, _level(i) + 4, name, "end") for i, name in enumerate(names)]
    for i, mode in enumerate(modes):
        left = LABELS + i * (PANEL + GAP)
        parts.append(_text(left, TOP - 10, mode.title(), "start", 13))
        parts += _panel(left, span, names, [row for row in rows if row.mode == mode])
    return "\n".join([*parts, "</svg>\n"])


def _panel(
    left: int, span: tuple[float, float], names: Sequence[str], rows: Sequence[Row]
) -> Iterator[str]:
    low, high = span
    bottom = TOP + len(names) * PITCH

    def place(multiple: float) -> float:
        return round(left + PANEL * (math.log2(multiple) - low) / (high - low), 1)

    for y in range(TOP, bottom, 2 * PITCH):
        yield f'<rect x="{left}" y="{y}" width="{PANEL}" height="{PITCH}" fill="#f4f4f4"/>'
    for multiple in (2**power for power in range(math.ceil(low), math.floor(high) + 1)):
        colour, label = ("#222", "floor") if multiple == 1 else ("#ccc", f"{multiple:g}×")
        yield f'<path d="M{place(multiple)} {TOP}V{bottom}" stroke="{colour}"/>'
        yield _text(place(multiple), bottom + 16, label, "middle")
    for row in rows:
        level, floor = _level(names.index(row.name)), row.us["floor"]
        yield from (_mark(c, place(row.us[c] / floor), level) for c in MARKS if c in row.us)


def _level(line: int) -> float:
    return TOP + (line + 0.5) * PITCH


def _mark(contender: str, x: float, y: float) -> str:
    return f'<g class="{contender}" transform="translate({x} {y})">{MARKS[contender]}</g>'


def _text(x: float, y: float, text: str, anchor: str, size: int = 11) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-size="{size}">{escape(text)}</text>'
