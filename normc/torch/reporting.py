"""The record of what the backend and `convert` did with each norm."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from torch.fx import Node

from normc.api.function import Function
from normc.errors import BadValue
from normc.torch import small

_HEADINGS = {
    "convert": "convert took {} of {} norms",
    "call": "some calls of converted norms ran their own forward",
    "backend": "normc took {} of {} norms",
}
_SMALL = "  Small calls with no activation run torch's own op, which takes less host time."
_EMPTY = """normc took 0 of 0 norms
  torch.compile waits for the first call, and of a module it compiles only `forward`."""
_OTHERS = {"convert": "PyTorch", "call": "PyTorch", "backend": "Inductor"}


@dataclass(frozen=True)
class Norm:
    """`fused` names the ops in its kernels, and `stopped_at` those that read their results.

    `reason` is None unless it was left. `by` is "backend", "convert", or "call" for a kind of call
    in which a class that `convert` took ran its own `forward`.
    """

    name: str
    kind: str
    fused: tuple[str, ...]
    reason: str | None
    stopped_at: tuple[str, ...] = ()
    _function: Callable[[], Function] | None = field(default=None, repr=False, compare=False)
    by: str = "backend"

    def __str__(self) -> str:
        if self.reason:
            return f"{self.name} ({self.kind}): left to {_OTHERS[self.by]}: {self.reason}"
        stop = f", up to {' and '.join(self.stopped_at)}" if self.stopped_at else ""
        return f"{self.name} ({self.kind}): {' + '.join(self.fused)}{stop}"

    def explain(self) -> str:
        """As a compiled function's, for the forward pass at the sizes that were first compiled."""
        return self._compiled().explain()

    @property
    def source(self) -> str:
        return self._compiled().source

    def _compiled(self) -> Function:
        if self.by != "backend":
            raise BadValue(f"{self.name}: got an entry of convert's, expected one of the backend's")
        if self._function is None:
            raise BadValue(
                f"{self.name}: normc has no kernels for it, since it was left to Inductor"
            )
        return self._function()


class Report(tuple[Norm, ...]):
    def __str__(self) -> str:
        lines = []
        for by, heading in _HEADINGS.items():
            if norms := [norm for norm in self if norm.by == by]:
                taken = sum(norm.reason is None for norm in norms)
                lines += [heading.format(taken, len(norms)), *_folded(norms)]
                lines += [_SMALL] * bool(by == "convert" and taken and small.ENABLED)
        return "\n".join(lines) or _EMPTY


def _folded(norms: Iterable[Norm]) -> Iterator[str]:
    """One line for the entries that differ only in the numbers of their layers."""
    groups: dict[Norm, list[list[str]]] = {}
    for norm in norms:
        path = norm.name.split(".")
        unnumbered = ".".join("*" if step.isdigit() else step for step in path)
        groups.setdefault(replace(norm, name=unnumbered), []).append(path)
    for norm, paths in groups.items():
        steps = (first if {first} >= {*rest} else "*" for first, *rest in zip(*paths, strict=True))
        kind = f"{norm.kind}, {len(paths)} times" if paths[1:] else norm.kind
        yield f"  {replace(norm, name='.'.join(steps), kind=kind)}"


_norms: list[Norm] = []


def report(*, clear: bool = False) -> Report:
    """Each norm that `convert` or the backend has met, in order. Print it, or iterate.

    With `clear`, the next report starts from here.
    """
    found = Report(_norms)
    if clear:
        del _norms[: len(found)]
    return found


def record(norms: Iterable[Norm]) -> None:
    _norms.extend(norms)


def name_of(node: Node) -> str:
    """The path of the module that it is in, or else the node's name."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    # Dynamo spells a path as the code that reaches it, such as L['self'].__dict__['_modules']['a'].
    steps = re.findall(r"\w+", paths[-1])[2:] if paths else []
    steps = steps[1:] if paths and paths[-1].startswith("L['args']") else steps
    return ".".join(step for step in steps if step not in ("__dict__", "_modules")) or node.name
