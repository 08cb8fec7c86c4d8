"""The ways to run a job: normc's three, and its peers'."""

import torch

import normc as nc
from benchmarks.inputs import as_tuple
from benchmarks.jobs import Function, Job

OURS = ("normc", "tuned", "symbolic")
PEERS = ("eager", "compile", "liger")


def build(contender: str, job: Job) -> Function | None:
    """A new function that runs `job`, or None if the contender has no such op."""
    match contender:
        case "normc":
            return nc.jit(job.normc)
        case "tuned":
            return nc.jit(job.normc, tune=True)
        case "symbolic":
            return nc.compile(graph(job, symbolic=True))
        case "eager":
            return job.eager
        case "compile":
            # Jobs share code objects, and Dynamo gives up on one after eight shapes.
            torch.compiler.reset()
            return torch.compile(job.eager, dynamic=False, fullgraph=True)
        case "liger":
            return job.liger
    raise ValueError(f"unknown contender {contender!r}")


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
