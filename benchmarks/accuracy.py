"""The check of a function's results against float64, by the tolerances of the test suite."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.inputs import InputSet, make_sets, step
from benchmarks.jobs import Codec, Function, Job
from benchmarks.workloads import Workload
from tests.support import ELEMENT_TOLERANCE, RELATIVE_ERROR, ROUNDING_MARGIN

# One step of the format, among normal and among subnormal values.
FP8_TOLERANCE = {torch.float8_e4m3fn: (2**-3, 2**-9)}
ENCODING_MARGIN = 1.02
CORNER_WIDTH = 1e-3


@dataclass(frozen=True)
class Error:
    """How far one result is from float64."""

    result: str
    relative_l2: float
    share_of_tolerance: float  # above 1 is wrong, and a NaN counts as infinity


@dataclass(frozen=True)
class Accuracy:
    errors: tuple[Error, ...]

    @property
    def worst(self) -> Error:
        return max(self.errors, key=lambda error: error.share_of_tolerance)

    @property
    def passed(self) -> bool:
        return self.worst.share_of_tolerance <= 1


def check(workload: Workload, fn: Function, mode: str, device: str = "cuda") -> Accuracy:
    """The errors of `fn`'s outputs and running statistics, and in "train" of its gradients.

    Inputs are drawn afresh, or an output that was never written could hold an earlier right answer.
    """
    job = workload.job
    (inputs,) = make_sets(workload, 1, device)
    if mode == "train" and job.before_corner:
        _silence_corner(job.before_corner, inputs)
    wide = replace(
        inputs,
        operands=tuple(x.double() if x.is_floating_point() else x for x in inputs.operands),
        output_gradients=tuple(gradient.double() for gradient in inputs.output_gradients),
    )
    actual, exact = step(fn, mode, inputs), step(job.exact, mode, wide)
    if job.codec:
        decoded = _decoded_error(job.codec, actual[-2:], exact[-1])
        pairs = enumerate(zip(actual[:-2], exact[:-1], strict=True))
        return Accuracy((*(_error(f"output {i}", *pair, True) for i, pair in pairs), decoded))

    gradients = [f"d{o.name}" for o in job.operands if o.trained and mode == "train"]
    outputs = [f"output {i}" for i in range(len(exact) - len(gradients))]
    errors = [
        _error(name, got, want, by_element=name in outputs)
        for name, got, want in zip(outputs + gradients, actual, exact, strict=True)
    ]
    return Accuracy((*errors, *_running_errors(job, inputs, wide)))


def check_beside(workload: Workload, fn: Function, eager: Function, mode: str) -> Accuracy:
    """For `fn` compiled from `eager`, whose own casts round too. So it may be as far off."""
    torch.manual_seed(0)
    if (ours := check(workload, fn, mode)).passed:
        return ours
    torch.manual_seed(0)
    errors = []
    for error, theirs in zip(ours.errors, check(workload, eager, mode).errors, strict=True):
        allowed = ROUNDING_MARGIN * theirs.relative_l2
        share = min(error.share_of_tolerance, error.relative_l2 / allowed if allowed else math.inf)
        errors.append(replace(error, share_of_tolerance=share))
    return Accuracy(tuple(errors))


def _decoded_error(codec: Codec, encoded: tuple[Tensor, ...], exact: Tensor) -> Error:
    """It may be hardly larger than that of encoding the exact numbers."""
    error, least = (
        (codec.decode(*each) - exact).norm().nan_to_num(math.inf, math.inf).item()
        for each in (encoded, codec.encode(exact))
    )
    return Error("decoded values", error / exact.norm().item(), error / (ENCODING_MARGIN * least))


def _silence_corner(before_corner: Function, inputs: InputSet) -> None:
    """Zeroes dy where rounding could pick either slope of a ReLU, so that both are right."""
    near = before_corner(*inputs.operands).abs() < CORNER_WIDTH
    inputs.output_gradients[0].masked_fill_(near, 0)


def _running_errors(job: Job, after: InputSet, before: InputSet) -> list[Error]:
    if job.updated is None:
        return []
    pairs = zip(job.operands, after.operands, strict=True)
    running = [(operand.name, tensor) for operand, tensor in pairs if not operand.trained]
    return [
        _error(name, got, want, by_element=True)
        for (name, got), want in zip(running, job.updated(*before.operands), strict=True)
    ]


def _error(name: str, actual: Tensor, exact: Tensor, by_element: bool) -> Error:
    if actual.shape != exact.shape:
        raise ValueError(f"{name} has shape {tuple(actual.shape)}, not {tuple(exact.shape)}")
    dtype = actual.dtype
    difference = actual.double() - exact
    error, size = difference.norm().item(), exact.norm().item()
    if not math.isfinite(error):
        return Error(name, math.inf, math.inf)
    if dtype in RELATIVE_ERROR:
        allowed = RELATIVE_ERROR[dtype] * size
    else:
        allowed = ROUNDING_MARGIN * (exact.to(dtype).double() - exact).norm().item()
    share = error and (error / allowed if allowed else math.inf)  # a copy may have no error
    if by_element:
        rtol, atol = (ELEMENT_TOLERANCE | FP8_TOLERANCE)[dtype]
        share = max(share, difference.abs_().div_(exact.abs().mul_(rtol).add_(atol)).max().item())
    return Error(name, error / size, share)
