"""A function as the text that `normc::call` carries, and that a saved `torch.export` program keeps.

The text is `name:version:data`. The name is only for those who read a graph. The data is JSON,
compressed and in base64, so that no tool has to quote it.

Version 2 is written only for a program with a custom gradient or a user's op. It holds the rules,
which are nodes like any other, but only the names of the ops. Version 3 is written only for one
with the ops of masks and ranks. It holds the name and size of a process group.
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
from normc.errors import BadValue, MissingOp, NormcError
from normc.ir.ops import OPS, Definition
from normc.ir.serialization import from_plain, to_plain
from normc.runtime import hostcc
from normc.schedules.schedule import Schedule, Schedules

_VERSIONS = ("1", "2", "3")
_THIRD = {"masked_count", "masked_mean", "masked_var", "normalize_counted", "all_to_all"}
_MOST_BYTES = 2**26  # of JSON, which is many times what the largest graph takes
_FUNCTIONS: dict[tuple[str, bool], Function] = {}  # by text, and whether the tensors are on a GPU


def text_of(function: Function) -> str:
    if "text" not in function.derived:
        options, name = function.options, re.sub(r"\W", "_", function.program.name, flags=re.ASCII)
        tune = options.tune
        fields: dict[str, Any] = {
            "program": to_plain(function.program),
            "target": None if _is_usual(function.target) else function.target,
            "schedule": _written(options.schedule),
            "tune": [*map(_written, tune)] if isinstance(tune, tuple) else tune,
            "batch_invariant": options.batch_invariant,
        }
        ops = {node.op for node in function.program.nodes}
        if defined := {op: found.module for op in sorted(ops) if (found := _definition(op))}:
            fields["modules"] = defined
        version = 3 if ops & _THIRD else 2 if function.program.is_extended else 1
        data = base64.b64encode(zlib.compress(json.dumps(fields).encode())).decode()
        function.derived["text"] = f"{name}:{version}:{data}"
    text: str = function.derived["text"]
    return text


def _written(schedule: Schedules) -> str | list[str]:
    return schedule.to_json() if isinstance(schedule, Schedule) else [s.to_json() for s in schedule]


def _schedules(given: Any) -> Schedules:
    one = isinstance(given, str)
    return Schedule.from_json(given) if one else tuple(map(Schedule.from_json, given))


def _definition(op: str) -> Definition | None:
    return OPS[op].definition if op in OPS else None


def _is_usual(target: str) -> bool:
    """Such a target follows the tensors, so that a program can move between devices."""
    return target in ("cpu", "cuda") or (target == "numpy" and not hostcc.compiler())


def function_of(text: str, on_gpu: bool) -> Function:
    """Calls with one text share a function, and so its kernels."""
    return _FUNCTIONS.get((text, on_gpu)) or keep(_FUNCTIONS, (text, on_gpu), _read(text, on_gpu))


def _missing(op: str, module: object) -> MissingOp:
    name = op.rpartition("_")[0]
    if any(each.definition and each.definition.name == name for each in [*OPS.values()]):
        return MissingOp(
            f"normc::call: the program was saved with another definition of the op {name!r}: "
            "restore its operands' names and its C expression, or export the program again"
        )
    return MissingOp(
        f"normc::call: the program uses the op {name!r}, which is not defined: import the module "
        f"that defines it, which was {module!r}"
    )


def _read(text: str, on_gpu: bool) -> Function:
    version, _, data = text.partition(":")[2].partition(":")
    if version not in _VERSIONS:
        newer = "; upgrade normc" if version.isdigit() else ""
        raise BadValue(
            f"normc::call: got a program of version {version[:20]!r}, expected 1 to 3{newer}"
        )
    try:
        fields: dict[str, Any] = json.loads(
            zlib.decompressobj().decompress(base64.b64decode(data), _MOST_BYTES)
        )
        for op, module in dict(dict(fields).get("modules", ())).items():
            if op not in OPS:
                raise _missing(op, module)
        program, tune = from_plain(fields["program"]), fields["tune"]
        tune = [*map(_schedules, tune)] if isinstance(tune, list) else tune
        options = check_options(
            fields["target"], _schedules(fields["schedule"]), tune, fields["batch_invariant"]
        )
    except MissingOp:
        raise
    except (NormcError, ValueError, LookupError, TypeError, ArithmeticError, zlib.error) as error:
        raise BadValue(f"normc::call: got a damaged program: {error}") from None
    target = options.target or ("cuda" if on_gpu else "cpu")
    function = Function(program, replace(options, target=target))
    function.derived["text"] = text
    return function
