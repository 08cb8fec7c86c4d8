"""A bundle as files: a checksummed JSON manifest, and the sources and cubins that it lists."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from normc.aot.bundle import Build, Bundle, number
from normc.compiler.variant import Address, Step, Variant
from normc.errors import BadValue
from normc.ir.dtypes import DTYPES, INTEGERS
from normc.ir.program import Check, Node, Output, Program
from normc.ir.sizes import OPERATIONS, Apply, Ceiling, Size, Sum, symbol, symbols
from normc.runtime.launch import Binary, Code, Scalar
from normc.schedules.schedule import Schedule
from normc.schedules.shape_env import Guard

NAME = "manifest.json"
FORMAT, FORMAT_VERSION = "normc export", 4
_FILE = re.compile(r"(\w+/)?\w+\.\w+", re.ASCII)  # none leads out of the folder
_STEP_NUMBERS = ("blocks", "threads", "shared", "cluster", "gang", "region", "bytes_moved")
_Json = dict[str, Any]


def write(bundle: Bundle, launcher: Mapping[str, bytes]) -> dict[str, bytes]:
    """Every file of the export, by its path in the folder."""
    files, program = dict(launcher), bundle.signature
    updated = [state for state, _ in program.updates]

    def array(node: Node) -> _Json:
        return {"dtype": node.dtype.name, "shape": _encode(node.shape), "order": list(node.attr)}

    def argument(node: Node) -> _Json:
        if node.op != "input":
            return {}
        strided = {"row_stride": True} if program.arrays.index(node) in bundle.strided else {}
        return array(node) | {"updated": node in updated} | strided

    targets = [_write_build(build, files) for build in bundle.builds]
    manifest = {
        "format": FORMAT,
        "version": _lowest_version(bundle, targets),
        "name": bundle.name,
        "graph": bundle.graph.split("\n"),
        "inputs": [{"name": node.name, **argument(node)} for node in program.inputs],
        "outputs": [
            array(out.node) | ({} if out.rows is None else {"rows": _encode(out.rows)})
            for out in program.outputs
        ],
        "floats": [repr(n.attr) for n in program.floats if n.op == "float"],  # JSON has no inf
        "sizes": _encode(program.symbolic),
        "checks": [
            {"size": _encode(c.size), "from": c.refused.start, "below": c.refused.stop}
            | {"message": c.message}
            for c in program.checks
        ],
        "targets": targets,
        "files": {name: digest(name, data) for name, data in files.items()},
    }
    text = _layout({**manifest, "checksum": _checksum(manifest)})
    return {**files, NAME: f"{text}\n".encode()}


def _lowest_version(bundle: Bundle, targets: list[_Json]) -> int:
    """So that an older release loads what it can, and asks for an upgrade otherwise.

    Version 2 adds schedules of version 2. Version 3 adds row strides, padded outputs, sums and
    ceilings of sizes, more dtypes, and chips with a suffix. Version 4 adds schedules of version 3.
    """
    program = bundle.signature
    steps = (step for t in targets for variant in t["variants"] for step in variant["steps"])
    newest: int = max((step["schedule"]["version"] for step in steps), default=1)
    if newest == 3:
        return 4
    if (
        bundle.strided
        or any(output.rows is not None for output in program.outputs)
        or any(not isinstance(part, str) for part in symbols(*program.symbolic))
        or any(node.dtype.stored in INTEGERS for node in program.buffers)
        or any(build.chip[-1].isalpha() for build in bundle.builds)
    ):
        return 3
    return newest


def _write_build(build: Build, files: dict[str, bytes]) -> _Json:
    kernels, index = [], {code: i for i, code in enumerate(build.binaries)}
    for code, binary in build.binaries.items():
        stem = f"{build.chip}/{index[code]}_" + re.sub(r"\W", "_", code.name[:64], flags=re.ASCII)
        files[f"{stem}.cu"], files[f"{stem}.cubin"] = code.source.encode(), binary.image
        kernels.append(
            {"name": code.name, "params": code.params, "contract": code.contract}
            | {"source": f"{stem}.cu", "cubin": f"{stem}.cubin"}
            | {"registers": binary.registers, "spills": binary.spills}
        )

    def step(s: Step) -> _Json:
        fields = {name: _encode(getattr(s, name)) for name in ("args", *_STEP_NUMBERS, "clear")}
        fields |= {"overlap": s.dependent_launch, "role": s.role}
        if not s.cooperative:
            fields["gang"] = 1  # in a manifest, a larger one asks for a cooperative launch
        return {"kernel": index[s.code], **fields, "schedule": json.loads(s.schedule.to_json())}

    variants = [
        {
            "guards": [{**vars(guard), "expr": _encode(guard.expr)} for guard in variant.guards],
            "scratch": _encode(variant.workspace),
            "steps": [step(s) for s in variant.steps],
            "notes": list(variant.notes),
        }
        for variant in build.variants
    ]
    card = {"chip": build.chip, "processors": build.sms}
    return {**card, "kernels": kernels, "variants": variants}


def _encode(value: Any) -> Any:
    match value:
        case tuple():
            return [_encode(item) for item in value]
        case Address(slot, offset):
            return {"pointer": slot, "offset": _encode(offset)}
        case Scalar(slot):
            return {"float": slot}
        case Apply(op, left, right):
            return {op: _encode((left, right))}
        case Sum(terms):
            return {"sum": _encode(terms)}
        case Ceiling(top, bottom):
            return {"ceiling": _encode(top), "over": bottom}
        case Size(factor, (name,)) if factor == 1:
            return _encode(name)
        case Size(factor, names):
            return {
                "product": _encode(names),
                "times": factor.numerator,
                "over": factor.denominator,
            }
    return value


def _decode(value: Any) -> Any:
    match value:
        case None | int():
            return value
        case str():
            return symbol(value)
        case list():
            return tuple(map(_decode, value))
        case {"pointer": int(slot), "offset": offset}:
            return Address(slot, _decode(offset))
        case {"float": int(slot)}:
            return Scalar(slot)
        case {"product": names, "times": top, "over": bottom}:
            return Size(Fraction(top, bottom), symbols(*_decode(names)))
        case {"sum": terms}:
            return symbol(Sum(_decode(terms)))
        case {"ceiling": top, "over": int(bottom)}:
            return symbol(Ceiling(_decode(top), bottom))
    ((op, operands),) = value.items()
    if op not in OPERATIONS:
        raise ValueError(f"the operation {op!r} is unknown")
    return Apply(op, *_decode(operands))


def _layout(value: Any, indent: str = "") -> str:
    """JSON in which whatever is short takes one line."""
    line, inner = json.dumps(value), indent + " "
    if len(line) <= 100 or not isinstance(value, dict | list):
        return line
    keys = [f"{json.dumps(k)}: " for k in value] if isinstance(value, dict) else [""] * len(value)
    items = zip(keys, value.values() if isinstance(value, dict) else value, strict=True)
    body = ",\n".join(inner + key + _layout(item, inner) for key, item in items)
    return f"{line[0]}\n{body}\n{indent}{line[-1]}"


def digest(name: str, data: bytes) -> str:
    """Text counts as the same with either line ending, since git may change that."""
    text = not name.endswith(".cubin")
    return hashlib.sha256(data.replace(b"\r\n", b"\n") if text else data).hexdigest()


def _checksum(manifest: _Json) -> str:
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _damaged(folder: Path, problem: str) -> BadValue:
    return BadValue(f"the export {folder} is damaged: {problem}")


def parse(folder: Path) -> _Json:
    """The manifest of `folder`, if it is intact and of a version that this release reads."""
    try:
        manifest = json.loads((folder / NAME).read_bytes())
    except OSError as error:
        raise BadValue(f"{folder} is not a normc export: {NAME}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(folder, f"{NAME} is not JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise BadValue(f'{folder} is not a normc export: {NAME} lacks "format": "{FORMAT}"')
    if type(version := manifest.get("version")) is int and version > FORMAT_VERSION:
        raise BadValue(
            f"the export {folder} has the newer format version {version}, and this normc reads "
            f"up to version {FORMAT_VERSION}: upgrade normc"
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise _damaged(folder, f"{NAME} does not match its checksum")
    if version not in range(1, FORMAT_VERSION + 1) or not manifest.get("targets"):
        raise _damaged(folder, f"{NAME} needs a version from 1 to {FORMAT_VERSION}, and a target")
    if not isinstance(files := manifest.get("files"), dict) or not all(map(_FILE.fullmatch, files)):
        raise _damaged(folder, f"{NAME} must list files inside the folder")
    return manifest


def read(folder: Path) -> Bundle:
    manifest = parse(folder)

    def content(name: str) -> bytes:
        expected = manifest["files"][name]
        try:
            data = (folder / name).read_bytes()
        except OSError as error:
            raise _damaged(folder, f"{name}: {error.strerror}") from None
        if digest(name, data) != expected:
            raise _damaged(folder, f"{name} does not match its checksum")
        return data

    try:
        builds = tuple(_read_build(target, content) for target in manifest["targets"])
        arrays = (fields for fields in manifest["inputs"] if "shape" in fields)
        strided = tuple(slot for slot, fields in enumerate(arrays) if fields.get("row_stride"))
        graph = "\n".join(manifest["graph"])
        return Bundle(manifest["name"], graph, _signature(manifest), builds, strided)
    except BadValue:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise _damaged(folder, f"{NAME} has a missing or malformed field ({error!r})") from None


def _signature(manifest: _Json) -> Program:
    def array(op: str, fields: _Json) -> Node:
        shape, dtype = _decode(fields["shape"]), DTYPES[fields["dtype"]]
        return Node(op, (), shape, dtype, tuple(fields["order"]), fields.get("name", ""))

    given = manifest["inputs"]
    inputs = [
        array("input", x) if "shape" in x else number("scalar", None, x["name"]) for x in given
    ]
    results = [array("exported", fields) for fields in manifest["outputs"]]
    numbers = [number("float", float(text)) for text in manifest["floats"]]
    numbers += [number("constant", size) for size in _decode(manifest["sizes"])]
    return Program(
        tuple(inputs),
        (*(node for node in inputs if node.op == "input"), *numbers, *results),
        tuple(
            Output(node, node.attr, rows=_decode(fields.get("rows")))
            for node, fields in zip(results, manifest["outputs"], strict=True)
        ),
        tuple((node, node) for node, x in zip(inputs, given, strict=True) if x.get("updated")),
        tuple(
            Check(_decode(c["size"]), range(c["from"], c["below"]), c["message"])
            for c in manifest["checks"]
        ),
    )


def _read_build(target: _Json, content: Callable[[str], bytes]) -> Build:
    binaries = []
    for k in target["kernels"]:
        source = content(k["source"]).decode().replace("\r\n", "\n")
        code = Code(k["name"], source, k["params"], k["contract"])
        binaries.append(Binary(code, content(k["cubin"]), k["registers"], k["spills"]))

    def step(s: _Json) -> Step:
        fields = {name: _decode(s[name]) for name in ("args", *_STEP_NUMBERS, "clear")}
        schedule = Schedule.from_json(json.dumps(s["schedule"]))
        code, fields["cooperative"] = binaries[s["kernel"]].code, fields["gang"] != 1
        return Step(
            code, **fields, dependent_launch=s["overlap"], role=s["role"], schedule=schedule
        )

    def variant(v: _Json) -> Variant:
        guards = tuple(Guard(**{**g, "expr": _decode(g["expr"])}) for g in v["guards"])
        steps = tuple(map(step, v["steps"]))
        source = "\n".join(dict.fromkeys(s.code.source for s in steps))
        return Variant((), guards, steps, _decode(v["scratch"]), source, tuple(v["notes"]))

    variants = tuple(map(variant, target["variants"]))
    return Build(target["chip"], target["processors"], variants, {b.code: b for b in binaries})
