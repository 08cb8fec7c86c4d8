"""`Schedule`: the choices that shape a kernel, as a value that prints, chains and saves."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from normc.errors import BadType, BadValue

FORMAT_VERSION = 2  # it adds only the names of templates
_FIRST_TEMPLATES = ("row", "column")

# What each directive takes on any device. The planner checks the rest.
_DIRECTIVES: dict[str, tuple[Any, ...] | range] = {
    "template": (),  # see `_values`
    "threads": range(32, 1025, 32),
    "rows": range(1, 1025),
    "vectorize": (1, 2, 4, 8, 16),
    "hold": ("registers", "shared", "memory"),
    "cluster": range(1, 9),
    "gang": range(1, 1025),
    "split": range(1, 65537),
    "unroll": range(1, 17),
    "resident": range(1, 33),
    "persistent": (False, True),
}


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """Each method returns a new schedule. What is unset keeps its heuristic."""

    _choices: tuple[tuple[str, Any], ...] = ()

    def template(self, name: str) -> Schedule:
        """How threads share the work: "row", "column" or "persistent"."""
        return scheduled(self, template=name)

    def threads(self, count: int) -> Schedule:
        """The threads in a block."""
        return scheduled(self, threads=count)

    def rows(self, count: int) -> Schedule:
        """The rows (for the column template, the channels) that a block works on at once."""
        return scheduled(self, rows=count)

    def vectorize(self, count: int) -> Schedule:
        """The elements in one load or store."""
        return scheduled(self, vectorize=count)

    def hold(self, place: str) -> Schedule:
        """Where data waits for its statistics: "registers", "shared" or "memory"."""
        return scheduled(self, hold=place)

    def cluster(self, blocks: int) -> Schedule:
        """The blocks that share a row and all-reduce through distributed shared memory."""
        return scheduled(self, cluster=blocks)

    def gang(self, blocks: int) -> Schedule:
        """The blocks that share a row and all-reduce through global memory."""
        return scheduled(self, gang=blocks)

    def split(self, parts: int) -> Schedule:
        """Cut each row into parts whose results a later kernel merges."""
        return scheduled(self, split=parts)

    def unroll(self, count: int) -> Schedule:
        """The vectors of each operand that a thread has in flight."""
        return scheduled(self, unroll=count)

    def resident(self, blocks: int) -> Schedule:
        """The blocks that should fit on one SM at once."""
        return scheduled(self, resident=blocks)

    def persistent(self, wanted: bool) -> Schedule:
        """With hold("shared"): launch one wave of blocks, which fetch their next tiles ahead."""
        return scheduled(self, persistent=wanted)

    def __repr__(self) -> str:
        return "Schedule()" + "".join(f".{show(*choice)}" for choice in self._choices)

    def to_json(self) -> str:
        """In the lowest version that can hold it, so that older releases read what they can."""
        fields = dict(self._choices)
        version = 1 if fields.get("template", "row") in _FIRST_TEMPLATES else FORMAT_VERSION
        return json.dumps({"version": version, **fields})

    @staticmethod
    def from_json(text: str | bytes) -> Schedule:
        if not isinstance(text, str | bytes):
            raise BadType(f"schedule JSON: got {type(text).__name__}, expected text")
        try:
            fields = json.loads(
                text.removeprefix("\ufeff") if isinstance(text, str) else text,
                object_pairs_hook=_unique,
            )
        except (ValueError, RecursionError) as error:
            raise BadValue(f"schedule JSON: {error}") from None
        version = fields.pop("version", None) if isinstance(fields, dict) else None
        if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
            newer = "; upgrade normc" if type(version) is int and version > FORMAT_VERSION else ""
            raise BadValue(
                f'schedule JSON: got "version": {version!r}, expected 1 or {FORMAT_VERSION}{newer}'
            )
        return scheduled(Schedule(), **fields)


Schedules = Schedule | tuple[Schedule, ...]  # one for all fused regions, or one for each


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"a key is given twice among {[key for key, _ in pairs]}")
    return dict(pairs)


def choices(schedule: Schedule) -> Mapping[str, Any]:
    return dict(schedule._choices)


def _values(name: str) -> tuple[Any, ...] | range:
    if name != "template":
        return _DIRECTIVES[name]
    from normc.schedules.templates import TEMPLATES  # slow to import, and most calls need none

    return tuple(template.NAME for template in TEMPLATES)


def allows(name: str, value: object) -> bool:
    return value in _values(name)


def show(name: str, value: object) -> str:
    """A directive as code."""
    return f"{name}({json.dumps(value) if isinstance(value, str) else value})"


def scheduled(base: Schedule, /, **changes: Any) -> Schedule:
    for name, value in changes.items():
        if name not in _DIRECTIVES:
            raise BadValue(f"got the directive {name!r}, expected one of {', '.join(_DIRECTIVES)}")
        allowed = _values(name)
        typed = type(value) is type(allowed[0])
        if not typed or value not in allowed:
            raise (BadValue if typed else BadType)(f"{name}({value!r}): expected {_any(allowed)}")
    merged = {**choices(base), **changes}
    result = Schedule()
    object.__setattr__(
        result, "_choices", tuple((k, merged[k]) for k in _DIRECTIVES if k in merged)
    )
    return result


def _any(allowed: tuple[Any, ...] | range) -> str:
    if isinstance(allowed, tuple):
        return f"one of {', '.join(map(repr, allowed))}"
    kind = "an int" if allowed.step == 1 else f"a multiple of {allowed.step}"
    return f"{kind} from {allowed[0]} to {allowed[-1]}"
