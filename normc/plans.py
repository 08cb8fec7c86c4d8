"""Keeps planned variants on disk: planning needs jinja2 and networkx, which are slow to import."""

from __future__ import annotations

import functools
import hashlib
import importlib
import pickle
from pathlib import Path
from typing import Any

from normc.ir.program import Program
from normc.runtime import cache
from normc.variant import Variant


def planned(compiler: str, program: Program, *request: Any) -> Variant:
    """What `make_variant` of the module `compiler` gives. The rest of its arguments must print."""

    def build() -> bytes:
        return pickle.dumps(importlib.import_module(compiler).make_variant(program, *request))

    key = ["variant", _release(), compiler, fingerprint(program), repr(request)]
    variant: Variant = pickle.loads(cache.cached(key, build, counted=False))
    return variant


def fingerprint(program: Program) -> str:
    """Text that is the same for two programs only if they give the same kernels."""
    number = {node: i for i, node in enumerate(dict.fromkeys((*program.inputs, *program.nodes)))}
    nodes = [
        (n.op, [number[a] for a in n.args], n.shape, n.dtype, n.op != "float" and n.attr, n.name, n.weak)
        for n in number
    ]
    results = [number[o.node] for o in program.outputs], [(number[s], number[n]) for s, n in program.updates]
    return repr((program.name, nodes, [number[n] for n in program.nodes], results))


@functools.cache
def _release() -> str:
    """A digest of the package itself, so that neither an upgrade nor an edit meets an old plan."""
    root, digest = Path(__file__).parent, hashlib.sha256()
    for folder in ("", "ir", "passes", "schedules", "codegen", "codegen/include", "codegen/templates"):
        for path in sorted((root / folder).glob("*.*")):
            digest.update(path.read_bytes() if path.is_file() else b"")
    return digest.hexdigest()
