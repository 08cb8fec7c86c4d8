"""The record of what the backend did with each norm."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch.fx import Node

from normc.api.function import Function
from normc.errors import BadValue


@dataclass(frozen=True)
class Norm:
    """`fused` names the ops in its kernels, and `stopped_at` those that read their results.

    `reason` is None unless it was left to Inductor.
    """

    name: str
    kind: str
    fused: tuple[str, ...]
    reason: str | None
    stopped_at: tuple[str, ...] = ()
    _function: Callable[[], Function] | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        if self.reason:
            return f"{self.name} ({self.kind}): left to Inductor: {self.reason}"
        stop = f", up to {' and '.join(self.stopped_at)}" if self.stopped_at else ""
        return f"{self.name} ({self.kind}): {' + '.join(self.fused)}{stop}"

    def explain(self) -> str:
        """As a compiled function's, for the forward pass at the sizes that were first compiled."""
        return self._compiled().explain()

    @property
    def source(self) -> str:
        return self._compiled().source

    def _compiled(self) -> Function:
        if self._function is None:
            raise BadValue(
                f"{self.name}: normc has no kernels for it, since it was left to Inductor"
            )
        return self._function()


class Report(tuple[Norm, ...]):
    def __str__(self) -> str:
        total = f"normc took {sum(norm.reason is None for norm in self)} of {len(self)} norms"
        return "\n".join([total, *(f"  {norm}" for norm in self)])


_norms: list[Norm] = []


def report(*, clear: bool = False) -> Report:
    """Each norm in the graphs that the backend has compiled, in order. Print it, or iterate.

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
