"""Keeps planned variants on disk: planning needs jinja2 and networkx, which are slow to import."""

from __future__ import annotations

import functools
import hashlib
import importlib
import pickle
from pathlib import Path
from typing import Any

from normc.ir.program import Node, Program
from normc.runtime import cache
from normc.variant import Variant

# The files that decide a plan, or define what it is pickled as.
_PLANNERS = (
    *("*.py", "ir/*.py", "passes/*.py", "schedules/*.py", "runtime/launch.py"),
    *("codegen/*.py", "codegen/include/*.*", "codegen/templates/*.j2"),
)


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
        (n.op, [number[a] for a in n.args], n.shape, n.dtype, n.weak, n.name, _fixed(n))
        for n in number
    ]
    outputs = [number[output.node] for output in program.outputs]
    updates = [(number[state], number[new]) for state, new in program.updates]
    return repr((program.name, nodes, [number[n] for n in program.nodes], outputs, updates))


def _fixed(node: Node) -> object:
    """What the source may hold of the node's `attr`. A float's value is a kernel argument."""
    return None if node.op == "float" else node.attr


@functools.cache
def _release() -> str:
    """A digest of the package itself, so that neither an upgrade nor an edit meets an old plan."""
    root, digest = Path(__file__).parent, hashlib.sha256()
    for pattern in _PLANNERS:
        for path in sorted(root.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
