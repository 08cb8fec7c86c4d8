"""Random input sets for a workload, and one forward or training step on a set."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.jobs import Function, Operand
from benchmarks.workloads import Workload

# Several times any L2, so that no call finds its input there.
ROTATED_BYTES = 256 * 2**20
FEWEST_SETS, MOST_SETS = 4, 256
UNIT_SCALE = {  # a role's mean and standard deviation
    "data": (0.0, 1.0),
    "weight": (1.0, 0.25),
    "bias": (0.0, 0.25),
    "mean": (0.0, 0.25),
    "var": (1.0, 0.1),
}


@dataclass(frozen=True)
class InputSet:
    operands: tuple[Tensor, ...]
    trained: tuple[bool, ...]  # for each operand, whether it gets a gradient
    output_gradients: tuple[Tensor, ...]  # in the outputs' layout


def make_sets(workload: Workload, count: int | None = None, device: str = "cuda") -> list[InputSet]:
    """Fresh random sets: by default, enough that rotating through them defeats the L2."""
    job = workload.job
    if count is None:
        enough = math.ceil(ROTATED_BYTES / sum(operand.nbytes for operand in job.operands))
        count = min(max(enough, FEWEST_SETS), MOST_SETS)
    y = replace(job.x, layout=job.output_layout or job.x.layout)
    return [
        InputSet(
            tuple(_draw(operand, device) for operand in job.operands),
            tuple(operand.trained for operand in job.operands),
            tuple(_draw(output, device) for output in job.outputs or [y] * job.traffic.writes),
        )
        for _ in range(count)
    ]


def step(fn: Function, mode: str, inputs: InputSet) -> tuple[Tensor, ...]:
    """The outputs of `fn`, followed in mode "train" by the trained operands' gradients."""
    if mode == "forward":
        return as_tuple(fn(*inputs.operands))
    # A leaf remembers the stream of its first use, and would bring it into a graph capture.
    operands = [
        operand.detach().requires_grad_(trained)
        for operand, trained in zip(inputs.operands, inputs.trained, strict=True)
    ]
    outputs = as_tuple(fn(*operands))
    leaves = [operand for operand in operands if operand.requires_grad]
    gradients = torch.autograd.grad(outputs, leaves, inputs.output_gradients)
    return (*(output.detach() for output in outputs), *gradients)


def as_tuple(results: object) -> tuple:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _draw(operand: Operand, device: str) -> Tensor:
    dtype, shape = getattr(torch, operand.dtype), operand.shape
    if operand.role == "seed":
        return torch.randint(2**62, shape, device=device)
    if operand.role in ("halves", "pairs"):
        half = torch.empty((shape[0], shape[1] // 2), dtype=dtype, device=device).uniform_(-1, 1)
        return torch.stack([half, half], 1 if operand.role == "halves" else 2).flatten(1)
    if operand.layout == "channels_last":
        empty = torch.empty((shape[0], *shape[2:], shape[1]), dtype=dtype, device=device)
        return empty.normal_(*UNIT_SCALE[operand.role]).movedim(-1, 1).detach()
    return torch.empty(shape, dtype=dtype, device=device).normal_(*UNIT_SCALE[operand.role])
