"""A schedule as Python code: laid out over lines, and read back without running it."""

from __future__ import annotations

import ast
import inspect
import textwrap
from typing import Any

from normc.errors import BadValue
from normc.schedules.schedule import Schedule, Schedules, as_schedules, calls

_METHODS = [name for name in vars(Schedule) if name[0] != "_" and not name.endswith("_json")]
_INDENT = "  "


def laid_out(schedule: Schedules) -> str:
    """One expression, with a line for each kernel."""
    text = _lines(schedule)
    return f"({text})" if isinstance(schedule, Schedule) and "\n" in text else text


def _lines(schedule: Schedules) -> str:
    if isinstance(schedule, tuple):
        entries = "".join(f"{_lines(each)},\n" for each in schedule)
        return f"[\n{textwrap.indent(entries, _INDENT)}]"
    own = [f".{call}" for call in calls(schedule, _lines)]
    if len(own) < 2 and "\n" not in "".join(own):
        return "".join(["Schedule()", *own])
    return "Schedule()\n" + textwrap.indent("\n".join(own), _INDENT)


def parse(text: str) -> Schedules:
    """Only `Schedule()`, its methods, lists and constants are understood."""
    try:
        tree = ast.parse(f"({text.strip()}\n)", mode="eval").body
        return as_schedules(_value(tree), "schedule")
    except SyntaxError as error:
        raise BadValue(f"schedule: {error.msg}, in line {error.lineno}") from None
    except (RecursionError, MemoryError):
        raise BadValue("schedule: it is nested too deeply") from None


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.List(entries):
            return [*map(_value, entries)]
        case ast.Call(ast.Name("Schedule") | ast.Attribute(ast.Name(), "Schedule"), [], []):
            return Schedule()
        case ast.Call(ast.Attribute(ast.Call() as base, name), args, keywords) if name in _METHODS:
            method, given = getattr(_value(base), name), [*map(_value, args)]
            named = {str(keyword.arg): _value(keyword.value) for keyword in keywords}
            try:
                inspect.signature(method).bind(*given, **named)
            except TypeError as error:
                raise BadValue(f"schedule: {name}: {error}") from None
            return method(*given, **named)
    got = ast.unparse(node)
    raise BadValue(f"schedule: got {got}, expected Schedule() and calls of {', '.join(_METHODS)}")
