"""A function as the text that `normc::call` carries, and that a saved `torch.export` program keeps.

The text is `name:version:data`. The name is only for those who read a graph. The data is JSON,
compressed and in base64, so that no tool has to quote it.
"""

from __future__ import annotations

import base64
import json
import re
import zlib
from dataclasses import replace
from typing import Any

from normc.api.calls import keep
from normc.api.function import Function
from normc.api.options import check_options
from normc.errors import BadValue, NormcError
from normc.ir.serialization import from_plain, to_plain
from normc.runtime import hostcc
from normc.schedules.schedule import Schedule, Schedules

VERSION = 1
_MOST_BYTES = 2**26  # of JSON, which is many times what the largest graph takes
_FUNCTIONS: dict[tuple[str, bool], Function] = {}  # by text, and whether the tensors are on a GPU


def text_of(function: Function) -> str:
    if "text" not in function.derived:
        options, name = function.options, re.sub(r"\W", "_", function.program.name, flags=re.ASCII)
        tune = options.tune
        fields = {
            "program": to_plain(function.program),
            "target": None if _is_usual(function.target) else function.target,
            "schedule": _written(options.schedule),
            "tune": [*map(_written, tune)] if isinstance(tune, tuple) else tune,
            "batch_invariant": options.batch_invariant,
        }
        data = base64.b64encode(zlib.compress(json.dumps(fields).encode())).decode()
        function.derived["text"] = f"{name}:{VERSION}:{data}"
    text: str = function.derived["text"]
    return text


def _written(schedule: Schedules) -> str | list[str]:
    return schedule.to_json() if isinstance(schedule, Schedule) else [s.to_json() for s in schedule]


def _schedules(given: Any) -> Schedules:
    one = isinstance(given, str)
    return Schedule.from_json(given) if one else tuple(map(Schedule.from_json, given))


def _is_usual(target: str) -> bool:
    """Such a target follows the tensors, so that a program can move between devices."""
    return target in ("cpu", "cuda") or (target == "numpy" and not hostcc.compiler())


def function_of(text: str, on_gpu: bool) -> Function:
    """Calls with one text share a function, and so its kernels."""
    return _FUNCTIONS.get((text, on_gpu)) or keep(_FUNCTIONS, (text, on_gpu), _read(text, on_gpu))


def _read(text: str, on_gpu: bool) -> Function:
    version, _, data = text.partition(":")[2].partition(":")
    if version != str(VERSION):
        newer = "; upgrade normc" if version.isdigit() else ""
        raise BadValue(
            f"normc::call: got a program of version {version[:20]!r}, expected {VERSION}{newer}"
        )
    try:
        fields: dict[str, Any] = json.loads(
            zlib.decompressobj().decompress(base64.b64decode(data), _MOST_BYTES)
        )
        program, tune = from_plain(fields["program"]), fields["tune"]
        tune = [*map(_schedules, tune)] if isinstance(tune, list) else tune
        options = check_options(
            fields["target"], _schedules(fields["schedule"]), tune, fields["batch_invariant"]
        )
    except (NormcError, ValueError, LookupError, TypeError, ArithmeticError, zlib.error) as error:
        raise BadValue(f"normc::call: got a damaged program: {error}") from None
    target = options.target or ("cuda" if on_gpu else "cpu")
    function = Function(program, replace(options, target=target))
    function.derived["text"] = text
    return function
