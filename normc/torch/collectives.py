"""Runs a program whose statistics cross ranks: each stage's kernels, and a collective between."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, distributed

from normc.api.function import Function
from normc.errors import BadType
from normc.ir.ranks import Ranks
from normc.passes.stages import staged
from normc.torch import private


def run(function: Function, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """As `function.run`, but any tracer sees the stages and the collectives."""
    if "stages" not in function.derived:
        stages, outputs = staged(function.program)
        parts = [(function.part(stage.program), stage.reads, stage.ranks) for stage in stages]
        function.derived["stages"] = parts, outputs
    parts, outputs = function.derived["stages"]
    if not any(isinstance(x, Tensor) for x in arguments):
        raise BadType(
            "process_group: got one with another library's arrays, expected torch tensors"
        )
    arrays: list[Tensor] = []
    for part, reads, ranks in parts:
        if part.program.outputs or part.program.updates:
            arrays += part.call([*arguments, *[arrays[i] for i in reads]])
        if ranks:
            arrays[-1] = exchanged(arrays[-1], ranks)
    return tuple([arrays[i] for i in outputs])


def exchanged(message: Tensor, ranks: Ranks) -> Tensor:
    """A row from each rank. `message` has one for each, or is the one for them all."""
    if message.is_cuda and _is_gloo(ranks):  # its functional all-gather reads only host memory
        return exchanged(message.cpu(), ranks).to(message.device)
    functional = private.collective_operators
    if message.ndim == 1:
        pending = functional.all_gather_into_tensor(message.unsqueeze(0), ranks.size, ranks.name)
    else:
        rows = [1] * ranks.size
        pending = functional.all_to_all_single(message, rows, rows, ranks.name)
    result: Tensor = functional.wait_tensor(pending)
    return result


def _is_gloo(ranks: Ranks) -> bool:
    backend = distributed.get_backend(private.process_group_named(ranks.name))
    return backend == "gloo" or "cuda:gloo" in backend
