"""The target "emulator": the plans and CUDA source of a GPU, run on the CPU."""

from __future__ import annotations

from normc.compiler.targets import Target, Toolchain
from normc.runtime.launch import Backend
from normc.schedules.device import Device, chip

EMULATED_DEVICE = chip("sm_90")  # tests shrink it, so that small shapes reach every plan


def _backend(device: Device, ordinal: int | None) -> Backend:
    from normc.emulator.backend import Emulator

    return Emulator()


EMULATOR = Target(toolchain=Toolchain(lambda _: EMULATED_DEVICE, _backend))
