"""Keeps planned variants on disk: planning is slow, and so is importing the planner."""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from normc.compiler.variant import Variant
from normc.ir import sizes
from normc.ir.program import Node, Program
from normc.runtime import cache


def planned(
    make_variant: Callable[..., Variant], program: Program, *request: Any, tools: str = ""
) -> Variant:
    """What `make_variant(program, *request)` gives. All of `request` must print.

    `tools` names whatever outside this package the plan depends on.
    """

    def build() -> bytes:
        return pickle.dumps(make_variant(program, *request))

    key = [
        "variant",
        _release(),
        tools,
        make_variant.__module__,
        fingerprint(program),
        repr(request),
    ]
    variant: Variant = pickle.loads(cache.cached(key, build, counted=False))
    return variant


def fingerprint(program: Program) -> str:
    """Text that is the same for two programs only if they give the same kernels."""
    number = {node: i for i, node in enumerate(dict.fromkeys((*program.inputs, *program.nodes)))}
    nodes = [
        (n.op, [number[a] for a in n.args], n.dtype, n.weak, n.name, n.given_name, _fixed(n))
        for n in number
    ]
    outputs = [(number[output.node], output.name) for output in program.outputs]
    updates = [(number[state], number[new]) for state, new in program.updates]
    order = [number[node] for node in program.nodes]
    return repr((program.name, nodes, order, outputs, updates, program.batch_invariant))


def _fixed(node: Node) -> object:
    """What the source may hold of the shape and `attr`. A float's value is a kernel argument."""
    parts: tuple[Any, ...] = (*node.shape, None if node.op == "float" else node.attr)
    return parts, [sizes.symbols(part) for part in parts]  # the symbol "3" prints as 3 does


@functools.cache
def _release() -> str:
    """A digest of the package itself, so that neither an upgrade nor an edit meets an old plan."""
    digest = hashlib.sha256()
    for path in _sources(os.path.dirname(os.path.dirname(__file__))):
        with open(path, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.hexdigest()


def _sources(folder: str) -> Iterator[str]:
    """Every process's first call waits for this, and pathlib or `os.walk` would take longer."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith((".", "__pycache__")):  # editors leave hidden files of their own
            continue
        if entry.is_dir():
            yield from _sources(entry.path)
        elif entry.name.endswith((".py", ".cuh", ".hpp", ".j2")):
            yield entry.path
