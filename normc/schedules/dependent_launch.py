"""Programmatic dependent launch: which kernels may start before the previous one has ended."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from normc.passes.access import Buffer
from normc.passes.task import Term
from normc.schedules.device import Device
from normc.schedules.kernel import Kernel

_FIRST_CAPABILITY = 90  # it came with Hopper


def early_starters(launches: Sequence[Sequence[Kernel]], device: Device) -> list[bool]:
    """Whether each may. The kernel before the first is the caller's."""
    # A gang follows the clearing of its counters, and is best left all of the GPU.
    alone = [bool(each[0].gang) or device.capability < _FIRST_CAPABILITY for each in launches]
    # The caller's kernel may write any array, so one that starts beside it does without
    # __restrict__. That would hold up the loads of weights between stores.
    before = [any(kernel.loads_late for kernel in each) for each in launches[:1]] + alone[:-1]
    return [not (previous or own) for previous, own in zip(before, alone, strict=True)]


def wait_point(kernel: Kernel, pending: Collection[Term], written: Collection[Buffer]) -> str:
    """The step before which a kernel must wait, if its plan's earlier ones write these loads,
    and these buffers."""
    looks_up = any(a.lookup and a.lookup.index.buffer in written for a in kernel.work.accesses)
    if kernel.geometry.persistent or looks_up:
        return "loop"
    if any(map(kernel.work.varies, pending)):
        return "loads"
    # Any pass may store column sums, and their workspace may be what the previous kernel reads.
    return "scalars" if pending or kernel.work.column_sums else "stores"
