"""`Schedule`: the choices that shape a kernel, as a value that prints, chains and saves."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from normc.errors import BadType, BadValue

FORMAT_VERSION = 3
_FIRST_TEMPLATES = ("row", "column")  # version 2 adds only the others
_FROM_VERSION_3 = {"lanes", "combine", "operands", "cut", "kernels", "backward"}
_MOST_KERNELS = 1 << 16
OPERAND = "hold:"  # with an operand's name after it, the directive that holds that one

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
    "lanes": range(1, 1025),
    "combine": (False, True),
}


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """Each method returns a new schedule. What is unset keeps its heuristic."""

    _choices: tuple[tuple[str, Any], ...] = ()
    _cuts: tuple[str, ...] = ()
    _kernels: tuple[tuple[int, Schedule], ...] = ()
    _backward: Schedules | None = None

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

    def hold(self, place: str, operand: str | None = None) -> Schedule:
        """Where data waits for its statistics: "registers", "shared" or "memory".

        With the name of an `operand`, it is for that array alone.
        """
        name = "hold" if operand is None else OPERAND + _name(operand, "hold")
        return scheduled(self, **{name: place})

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

    def lanes(self, count: int) -> Schedule:
        """The threads of a block that work along one row."""
        return scheduled(self, lanes=count)

    def combine(self, wanted: bool) -> Schedule:
        """Whether to leave partial results for a kernel of their own to merge."""
        return scheduled(self, combine=wanted)

    def cut(self, name: str) -> Schedule:
        """Send the value of this name through memory, so that a new region starts after it."""
        return _with(self, _cuts=tuple(sorted({*self._cuts, _name(name, "cut")})))

    def kernel(self, index: int, schedule: Schedule) -> Schedule:
        """Add directives for one kernel of a region. They count from 0."""
        if type(index) is not int or not 0 <= index < _MOST_KERNELS:
            error = BadValue if type(index) is int else BadType
            raise error(f"kernel: got the index {index!r}, expected {_any(range(_MOST_KERNELS))}")
        if not isinstance(schedule, Schedule):
            raise BadType(f"kernel: got {schedule!r}, expected a normc.Schedule")
        if schedule != _with(Schedule(), _choices=schedule._choices):
            raise BadValue(f"kernel: got {schedule}, expected no cut, kernel or backward in it")
        kernels = dict(self._kernels)
        kernels[index] = scheduled(kernels.get(index, Schedule()), **choices(schedule))
        return _with(self, _kernels=tuple(sorted(kernels.items())))

    def backward(self, schedule: Schedule | Sequence[Schedule]) -> Schedule:
        """The schedule of autograd's backward pass, or a list with one for each of its regions."""
        return _with(self, _backward=as_schedules(schedule, "backward"))

    def __repr__(self) -> str:
        return ".".join(["Schedule()", *calls(self, code)])

    def to_json(self) -> str:
        """In the lowest version that can hold it, so that older releases read what they can."""
        fields = _to_fields(self)
        version = 1 if fields.get("template", "row") in _FIRST_TEMPLATES else 2
        return json.dumps({"version": 3 if _FROM_VERSION_3 & {*fields} else version, **fields})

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
                f'schedule JSON: got "version": {version!r}, expected 1 to {FORMAT_VERSION}{newer}'
            )
        try:
            return _from_fields(fields)
        except RecursionError:
            raise BadValue("schedule JSON: it is nested too deeply") from None


Schedules = Schedule | tuple[Schedule, ...]  # one for all fused regions, or one for each


def as_schedules(given: object, what: str) -> Schedules:
    if isinstance(given, Schedule):
        return given
    if not isinstance(given, list | tuple) or not all(isinstance(s, Schedule) for s in given):
        raise BadType(f"{what}: got {given!r}, expected a normc.Schedule or a list of them")
    if len({s._backward for s in given} - {None}) > 1:
        raise BadValue(f"{what}: got a list with several backward schedules, expected at most one")
    return tuple(given)


def listed(schedule: Schedules) -> tuple[Schedule, ...]:
    return (schedule,) if isinstance(schedule, Schedule) else schedule


def code(schedule: Schedules) -> str:
    return repr(schedule if isinstance(schedule, Schedule) else list(schedule))


def calls(schedule: Schedule, spell: Callable[[Schedules], str]) -> list[str]:
    """Its methods as code. `spell` is for its backward schedule."""
    found = [show(*choice) for choice in schedule._choices]
    found += [show("cut", name) for name in schedule._cuts]
    found += [f"kernel({index}, {own})" for index, own in schedule._kernels]
    backward = schedule._backward
    return found if backward is None else [*found, f"backward({spell(backward)})"]


def cuts(schedule: Schedules) -> list[str]:
    """They decide what the regions are, so any schedule of a list may hold them."""
    return sorted({name for each in listed(schedule) for name in each._cuts})


def numbered(schedule: Schedule) -> Mapping[int, Schedule]:
    """What it has for single kernels, by their numbers."""
    return dict(schedule._kernels)


def general(schedule: Schedules) -> Schedule:
    """The part that suits any program: it names no region, kernel or value."""
    own = choices(schedule) if isinstance(schedule, Schedule) else {}
    return scheduled(Schedule(), **{name: own[name] for name in own if name in _DIRECTIVES})


def for_backward(schedule: Schedules) -> Schedules:
    given = (each._backward for each in listed(schedule) if each._backward is not None)
    return next(given, general(schedule))


def with_backward(schedule: Schedules, backward: Schedules) -> Schedules:
    """`schedule`, with `backward` in place of whatever it gave the backward pass."""
    plain = tuple(_with(each, _backward=None) for each in listed(schedule))
    if isinstance(schedule, Schedule):
        return plain[0] if backward == general(schedule) else plain[0].backward(backward)
    return plain if backward == Schedule() else (*plain[:-1], plain[-1].backward(backward))


def overlaid(base: Schedules, other: Schedules) -> Schedules:
    """The directives of both. Where they differ, `other` wins."""
    if isinstance(base, tuple) or isinstance(other, tuple):
        count = len(base if isinstance(base, tuple) else listed(other))
        lists = [each if isinstance(each, tuple) else (each,) * count for each in (base, other)]
        if len(lists[1]) != count:
            raise BadValue(f"tune: got a list of {len(lists[1])}, and `schedule` has {count}")
        return tuple(map(_overlaid, *lists))
    return _overlaid(base, other)


def _overlaid(base: Schedule, other: Schedule) -> Schedule:
    result = _with(scheduled(base, **choices(other)), _cuts=tuple(cuts((base, other))))
    for index, own in other._kernels:
        result = result.kernel(index, own)
    return result if other._backward is None else result.backward(other._backward)


def _with(base: Schedule, **fields: Any) -> Schedule:
    result = Schedule()
    vars(result).update(vars(base), **fields)
    return result


def _name(name: object, what: str) -> str:
    if not isinstance(name, str) or not name:
        error = BadValue if isinstance(name, str) else BadType
        raise error(f"{what}: got the name {name!r}, expected a non-empty str")
    return name


def _to_fields(schedule: Schedules) -> Any:
    if isinstance(schedule, tuple):
        return [*map(_to_fields, schedule)]
    parts = {
        "operands": operands(choices(schedule)),
        "cut": schedule._cuts,
        "kernels": {str(index): _to_fields(own) for index, own in schedule._kernels},
    }
    fields = {**choices(general(schedule)), **{key: part for key, part in parts.items() if part}}
    backward = schedule._backward
    return fields if backward is None else fields | {"backward": _to_fields(backward)}


def _is_index(text: str) -> bool:
    return text.isdecimal() and len(text) <= len(str(_MOST_KERNELS))


def _from_fields(given: object) -> Schedule:
    def checked(part: Any, kind: type, what: str) -> Any:
        if not isinstance(part, kind):
            expected = "an object" if kind is dict else "an array"
            raise BadType(f"schedule JSON: got {part!r} for {what}, expected {expected}")
        return part

    fields, result = dict(checked(given, dict, "a schedule")), Schedule()
    for operand, place in checked(fields.pop("operands", {}), dict, '"operands"').items():
        result = result.hold(place, operand)
    for name in checked(fields.pop("cut", []), list, '"cut"'):
        result = result.cut(name)
    for index, own in checked(fields.pop("kernels", {}), dict, '"kernels"').items():
        result = result.kernel(int(index) if _is_index(index) else index, _from_fields(own))
    if "backward" in fields:
        part = fields.pop("backward")
        several = isinstance(part, list)
        result = result.backward([*map(_from_fields, part)] if several else _from_fields(part))
    return scheduled(result, **fields)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"a key is given twice among {[key for key, _ in pairs]}")
    return dict(pairs)


def choices(schedule: Schedule) -> Mapping[str, Any]:
    return dict(schedule._choices)


def operands(directives: Mapping[str, Any]) -> dict[str, str]:
    """The place of each operand that has one of its own."""
    named = (name for name in directives if name.startswith(OPERAND))
    return {name.removeprefix(OPERAND): directives[name] for name in named}


def _values(name: str) -> tuple[Any, ...] | range:
    if name != "template":
        return _DIRECTIVES["hold" if name.startswith(OPERAND) else name]
    from normc.schedules.templates import TEMPLATES  # slow to import, and most calls need none

    return tuple(template.NAME for template in TEMPLATES)


def allows(name: str, value: object) -> bool:
    return value in _values(name)


def show(name: str, value: object) -> str:
    """A directive as code."""
    name, _, operand = name.partition(":")
    arguments = [value, operand] if operand else [value]
    texts = (json.dumps(x, ensure_ascii=False) if type(x) is str else repr(x) for x in arguments)
    return f"{name}({', '.join(texts)})"


def scheduled(base: Schedule, /, **changes: Any) -> Schedule:
    for name, value in changes.items():
        if name not in _DIRECTIVES and not (name.startswith(OPERAND) and name != OPERAND):
            raise BadValue(f"got the directive {name!r}, expected one of {', '.join(_DIRECTIVES)}")
        allowed = _values(name)
        typed = type(value) is type(allowed[0])
        if not typed or value not in allowed:
            given = f"{name.partition(':')[0]}({value!r})"
            raise (BadValue if typed else BadType)(f"{given}: expected {_any(allowed)}")
    merged = {**choices(base), **changes}
    order = [*_DIRECTIVES, *sorted(merged.keys() - _DIRECTIVES)]
    return _with(base, _choices=tuple((name, merged[name]) for name in order if name in merged))


def _any(allowed: tuple[Any, ...] | range) -> str:
    if isinstance(allowed, tuple):
        return f"one of {', '.join(map(repr, allowed))}"
    kind = "an int" if allowed.step == 1 else f"a multiple of {allowed.step}"
    return f"{kind} from {allowed[0]} to {allowed[-1]}"
