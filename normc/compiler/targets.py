"""The targets: for each, where its arrays live, what it plans for and what runs its kernels."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from normc.compiler.plan_cache import planned
from normc.compiler.variant import Variant
from normc.errors import BackendError, BadType, BadValue
from normc.ir.program import Program
from normc.runtime import driver, hostcc, nvrtc_library
from normc.runtime.cuda import Cuda
from normc.runtime.launch import Backend
from normc.schedules.device import CHIPS, Device, capability, chip

_OLDEST, _FIRST_BLACKWELL = 75, 100


def _plan_cuda(program: Program, *request: Any) -> Variant:
    from normc.compiler import cuda  # the planner and Jinja, which a cached plan does without

    return cuda.make_variant(program, *request)


def _cuda_variant(
    program: Program, layouts: object, values: object, device: Device, *options: object
) -> Variant:
    tools = nvrtc_library.release() if device.checks_spills else ""
    return planned(_plan_cuda, program, layouts, values, device, *options, tools=tools)


@dataclass(frozen=True)
class Toolchain:
    """The argument of the first two is the arrays' device, or None to build without running.

    The limits are a GPU's `Device` or the CPU's `InstructionSet`, and go to the other two.
    """

    limits: Callable[[int | None], Any]
    backend: Callable[[Any, int | None], Backend]
    make_variant: Callable[..., Variant] = _cuda_variant


@dataclass(frozen=True)
class Target:
    on_gpu: bool = False
    toolchain: Toolchain | None = None  # without one, the interpreter runs


def _present(ordinal: int | None) -> Device:
    gpu = driver.gpu(driver.current_device() if ordinal is None else ordinal)
    device = Device(**gpu.limits)
    if device.capability < _OLDEST:
        needs = f'normc needs sm_{_OLDEST} or later; target="cpu" needs none'
        raise BackendError(f"the GPU is {device.chip}, and {needs}")
    if ordinal is not None:  # only a GPU that is to run kernels gets a context
        device = replace(device, max_cluster=gpu.largest_cluster)
    suffixed = device.capability >= _FIRST_BLACKWELL
    return replace(device, chip=f"{device.chip}a") if suffixed else device


def _named(name: str, ordinal: int | None) -> Device:
    if ordinal is None:
        return chip(name)
    present = _present(ordinal)
    if present.capability != capability(name):
        raise BackendError(
            f"this function was built for {name}, but cuda:{ordinal} is {present.chip}: "
            'compile it with target="cuda"'
        )
    # Blocks that wait for each other must all fit on this card, which may be a smaller one.
    usual = chip(name)
    return replace(
        usual,
        sms=min(usual.sms, present.sms),
        max_cluster=min(usual.max_cluster, present.max_cluster),
    )


def _cuda(device: Device, ordinal: int | None) -> Backend:
    return Cuda(device.chip, ordinal)


# The back ends above this package add theirs, in the top `__init__`.
TARGETS = {
    "cuda": Target(True, Toolchain(_present, _cuda)),
    "numpy": Target(),
    **{name: Target(True, Toolchain(partial(_named, name), _cuda)) for name in CHIPS},
}


def check_target(name: object) -> None:
    expected = f"expected one of {', '.join(TARGETS)}"
    if not isinstance(name, str):
        raise BadType(f"target: got {name!r}, {expected}")
    if name not in TARGETS:
        raise BadValue(f"target: got {name!r}, {expected}")


def available(name: str) -> str:
    """The target that stands in for `name` on this machine, which is nearly always itself."""
    if name != "cpu" or hostcc.compiler():
        return name
    _warn_of_no_compiler()
    return "numpy"


@cache
def _warn_of_no_compiler() -> None:
    message = f'{hostcc.missing()} Until then target="cpu" runs the slow NumPy interpreter.'
    level, frame = 1, sys._getframe()  # the way in from the caller's code has no fixed depth
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "normc":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def default_target() -> str:
    return "cuda" if driver.has_gpu() else "cpu"
