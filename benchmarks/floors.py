"""The copy floor: the time of elementwise kernels that move the bytes a job cannot avoid."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.inputs import InputSet
from benchmarks.jobs import Traffic
from benchmarks.timing import Step, device_time
from benchmarks.workloads import Workload

Move = Callable[[Sequence[Tensor], int, torch.dtype], list[Tensor]]


def floor(workload: Workload, mode: str, sets: Sequence[InputSet]) -> float:
    """Microseconds: the best of Triton's and torch's kernels, each timed twice."""
    sets = [floor_inputs(workload, inputs) for inputs in sets]
    return min(device_time(run, sets) for run in floor_steps(workload, mode) * 2)


def floor_inputs(workload: Workload, inputs: InputSet) -> InputSet:
    """The job's own, or flat tensors if its operands are not alike."""
    traffic, x = workload.job.traffic, inputs.operands[0]
    if traffic.elements is None:
        return inputs
    counts = traffic.reads, traffic.writes
    operands, gradients = (
        tuple(x.new_empty(traffic.elements).normal_() for _ in range(n)) for n in counts
    )
    return InputSet(operands, (), gradients)


def floor_steps(workload: Workload, mode: str) -> list[Step]:
    """The ways to move the workload's bytes with one kernel forward and one backward."""
    from benchmarks import copy_kernel  # Triton comes only with torch's GPU builds

    traffic = workload.job.traffic
    simple = traffic.writes == 1 and not traffic.backward
    moves = [copy_kernel.move, _torch_move] if simple else [copy_kernel.move]
    return [functools.partial(_floor_step, move, traffic, mode) for move in moves]


def _floor_step(move: Move, traffic: Traffic, mode: str, inputs: InputSet) -> list[Tensor]:
    x = inputs.operands[0]
    dtype = getattr(torch, traffic.written_dtype) if traffic.written_dtype else x.dtype
    results = move(inputs.operands[: traffic.reads], traffic.writes, dtype)
    if mode == "train" and traffic.backward:
        reads, writes = traffic.backward
        results += move([*inputs.output_gradients, *inputs.operands][:reads], writes, x.dtype)
    elif mode == "train":
        # A job that adds its inputs saves their sum, which is its last output.
        saved = x if traffic.reads == 1 else results[-1]
        results += move([saved, *inputs.output_gradients], 1, x.dtype)
    return results


def _torch_move(sources: Sequence[Tensor], writes: int, dtype: torch.dtype) -> list[Tensor]:
    x = sources[0]
    if len(sources) == 2:
        return [x + sources[1]]
    # A plain copy would be a memcpy node, not a kernel.
    return [-x if dtype == x.dtype else x.to(dtype)]
