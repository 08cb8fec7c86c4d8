"""Run CUDA source on the CPU, with host pointers, for tests and for debugging schedules.

NORMC_EMULATOR_ORDER (forward, reverse or random) picks the order in which threads take turns.
NORMC_EMULATOR_RESIDENT=n runs only n blocks of a gang at once, as a busy GPU would.
NORMC_EMULATOR_SANITIZE=1 builds with the address and undefined-behaviour sanitizers.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

from normc.errors import BackendError, BadIndex, BadValue
from normc.runtime import forking, hostcc
from normc.runtime.launch import Binary, Code, Launch, Pointer, Runner, Scalar

_ORDERS = ("forward", "reverse", "random")
_FLAGS = ("-w", "-fvisibility=hidden", "-fno-exceptions", "-fno-strict-aliasing")
# Kernels are many and run briefly, so build time counts. Linking no libraries saves much of it;
# the few C functions that a kernel calls are already in the process.
_KERNEL_FLAGS = ("-Og", "-ffp-contract=off", "-nostdlib", "-fno-stack-protector")
_SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1")
_MAX_SHARED = 227 * 1024  # sm_90's limit

_ENTRY = """
extern "C" __attribute__((visibility("default")))
void normc_entry(const normc_emulator::Runtime* normc_runtime, const normc_emulator::Word* words) {{
  normc_emulator::runtime = normc_runtime;
  ::{name}({arguments});
}}
"""

_one_at_a_time = forking.lock()  # the scheduler's state is global


class Emulator:
    """The back end that runs each CUDA thread as a fiber."""

    def __init__(self) -> None:
        self._sanitize = os.environ.get("NORMC_EMULATOR_SANITIZE", "") not in ("", "0")

    def build(self, code: Code) -> Binary:
        arguments = ", ".join(
            f"normc_emulator::Argument<'{kind}'>{{words[{i}]}}"
            for i, kind in enumerate(code.params)
        )
        entry = _ENTRY.format(name=code.name, arguments=arguments)
        source = f'{_text("emulator.h")}#line 1 "{code.name}.cu"\n{code.source}{entry}'
        checks = ("-DNORMC_SANITIZE", *_SANITIZERS) if self._sanitize else ("-fsanitize=alignment",)
        return Binary(code, hostcc.build(source, [*_FLAGS, *_KERNEL_FLAGS, *checks]))

    def bind(self, launches: Sequence[Launch]) -> Runner:
        # Loading sanitized code without its runtime would end the process.
        if self._sanitize and not hasattr(ctypes.CDLL(None), "__asan_init"):
            raise BackendError(
                "NORMC_EMULATOR_SANITIZE needs the sanitizers' runtimes: start Python with "
                'ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD="$(g++ -print-file-name=libasan.so) '
                '$(g++ -print-file-name=libubsan.so)"'
            )
        steps = [self._bind_one(launch) for launch in launches]

        def run(pointers: Sequence[int], floats: Sequence[float], stream: int) -> None:
            order = os.environ.get("NORMC_EMULATOR_ORDER") or "forward"
            if order not in _ORDERS:
                raise BadValue(f"NORMC_EMULATOR_ORDER is {order!r}; expected one of {_ORDERS}")
            for step in steps:
                step(pointers, floats, _ORDERS.index(order))

        return run

    def _bind_one(self, launch: Launch) -> Runner:
        """A runner of one launch, which takes the fiber order in place of a stream."""
        code = launch.binary.code
        if problem := _refusal(launch):
            raise BackendError(f"a GPU would refuse to launch {code.name}: {problem}")
        scheduler = _scheduler(self._sanitize)
        entry = hostcc.load(launch.binary.image, keep_file=self._sanitize).normc_entry
        shape = (launch.blocks, launch.threads, launch.shared, launch.cluster)
        words = struct.Struct("".join("d" if kind in "fd" else "q" for kind in code.params))

        def run(pointers: Sequence[int], floats: Sequence[float], order: int) -> None:
            def value(arg: Pointer | Scalar | float) -> float:
                if isinstance(arg, Pointer):
                    return pointers[arg.slot] + arg.offset
                return floats[arg.slot] if isinstance(arg, Scalar) else arg

            if launch.clear:
                start, size = launch.clear
                ctypes.memset(pointers[start.slot] + start.offset, 0, size)
            arguments = words.pack(*map(value, launch.args))
            resident = launch.gang > 1 and int(os.environ.get("NORMC_EMULATOR_RESIDENT") or 0)
            together = math.lcm(launch.cluster, resident or launch.gang)
            with _one_at_a_time, forking.delayed():
                error = scheduler(entry, struct.pack("6q", *shape, together, order), arguments)
            if error and error.endswith(b"an index is out of range"):
                raise BadIndex(f"index: got one that is out of range, in {code.name}")
            if error:
                raise BackendError(f"{code.name} failed in the emulator, {error.decode()}")

        return run


def _refusal(launch: Launch) -> str | None:
    """Why this is not a valid launch on sm_90, if it is not."""
    params = launch.binary.code.params
    if len(launch.args) != len(params):
        return f"{len(launch.args)} arguments for {len(params)} parameters"
    for arg, kind in zip(launch.args, params, strict=True):
        if kind == "i" and not (isinstance(arg, int) and -(2**31) <= arg < 2**31):
            return f"the argument {arg} is not a 32-bit integer"
    if launch.threads not in range(32, 1025, 32):
        return f"{launch.threads} threads; expected whole warps, and at most 1024"
    if not 0 <= launch.shared <= _MAX_SHARED:
        return f"{launch.shared} bytes of shared memory; expected at most {_MAX_SHARED}"
    if not 1 <= launch.cluster <= 16 or launch.gang < 1:
        return f"clusters of {launch.cluster} and gangs of {launch.gang} blocks"
    if not 0 < launch.blocks < 2**31 or launch.blocks % math.lcm(launch.cluster, launch.gang):
        return f"{launch.blocks} blocks; expected whole clusters and gangs, 1 to 2**31 - 1 in all"
    return None


@functools.cache
def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


@functools.cache
def _scheduler(sanitize: bool) -> Callable[..., bytes]:
    flags = [*_FLAGS, "-O2", "-DNORMC_SCHEDULER"]
    if sanitize:  # the address sanitizer checks copy_async by intercepting plain calls of memcpy
        flags += ["-DNORMC_SANITIZE", "-fno-builtin", "-U_FORTIFY_SOURCE"]
    image = hostcc.build(_text("emulator.h") + _text("emulator.cpp"), flags, counted=False)
    function = hostcc.load(image).normc_launch
    function.restype = ctypes.c_char_p
    return function
