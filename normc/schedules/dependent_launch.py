"""Programmatic dependent launch: which kernels may start before the previous one has ended."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from normc.passes.task import Term
from normc.schedules.device import Device
from normc.schedules.kernel import Kernel

_FIRST_CAPABILITY = 90  # it came with Hopper


def early_starters(kernels: Sequence[Kernel], device: Device) -> list[bool]:
    """Whether each may. The kernel before the first is the caller's."""
    # A gang follows the clearing of its counters, and is best left all of the GPU.
    alone = [bool(kernel.gang) or device.capability < _FIRST_CAPABILITY for kernel in kernels]
    # The caller's kernel may write any array, so one that starts beside it does without
    # __restrict__. That would hold up the loads of weights between stores.
    before = [kernel.loads_late for kernel in kernels[:1]] + alone[:-1]
    return [not (previous or own) for previous, own in zip(before, alone, strict=True)]


def wait_point(kernel: Kernel, pending: Collection[Term]) -> str:
    """The step before which a kernel must wait, if its plan's earlier ones write these loads."""
    if kernel.geometry.persistent:
        return "loop"
    if any(map(kernel.work.varies, pending)):
        return "loads"
    return "scalars" if pending else "stores"
