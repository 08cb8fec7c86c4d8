"""The ways to run a job: normc's four, and its peers'."""

import torch

import normc as nc
import normc.torch  # it registers the backend
from benchmarks.inputs import as_tuple
from benchmarks.jobs import Function, Job

OURS = ("normc", "backend", "tuned", "symbolic")
PEERS = ("eager", "compile", "liger", "cudnn")


def build(contender: str, job: Job) -> Function | None:
    """A new function that runs `job`, or None if the contender has no such op."""
    match contender:
        case "normc":
            return nc.jit(job.normc)
        case "tuned":
            return nc.jit(job.normc, tune=True)
        case "symbolic":
            return nc.compile(graph(job, symbolic=True))
        case "eager" | "liger" | "cudnn":
            function = getattr(job, contender)
            return function and _laid_out(function, job)
        case "compile" | "backend":
            # Jobs share code objects, and Dynamo gives up on one after eight shapes.
            torch.compiler.reset()
            backend = "normc" if contender == "backend" else "inductor"
            function = _laid_out(job.eager, job)
            return torch.compile(function, backend=backend, dynamic=False, fullgraph=True)
    raise ValueError(f"unknown contender {contender!r}")


def _laid_out(function: Function, job: Job) -> Function:
    """`function`, with its results in the layout that normc's have. Their gradients come in it."""
    last = torch.channels_last if len(job.x.shape) == 4 else torch.channels_last_3d
    is_last = (job.output_layout or job.x.layout) == "channels_last"
    order = last if is_last else torch.contiguous_format
    return lambda *given: tuple(
        y.contiguous(memory_format=order) for y in as_tuple(function(*given))
    )


def graph(job: Job, *, symbolic: bool = False) -> "nc.Graph":
    """The job as a graph; if `symbolic`, over any batch, row count and spatial size."""
    g = nc.Graph()
    values = []
    for operand in job.operands:
        shape = tuple(
            f"n{axis}" if symbolic and axis in operand.varying else size
            for axis, size in enumerate(operand.shape)
        )
        values.append(g.input(operand.name, shape, operand.dtype, layout=operand.layout))
    g.output(*as_tuple(job.normc(*values)))
    return g
