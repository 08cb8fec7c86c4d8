"""Build kernels for this machine's processor, and run them on its cores."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from normc.errors import BadIndex, BadValue
from normc.runtime import hostcc
from normc.runtime.launch import Binary, Code, Launch, Pointer, Runner, Scalar

_FLAGS = (
    "-O2",
    "-w",
    "-fno-exceptions",
    "-fno-strict-aliasing",
    "-fno-stack-protector",
    "-fno-fast-math",  # from CXX, it would lose NaNs, and flush the whole process's denormals
)
# Kernels are vector code already, and Clang 23's loop vectorizer miscompiles their gathers.
_KERNEL_FLAGS = ("-fno-tree-vectorize", "-fno-math-errno", "-fno-trapping-math")
# Linking nothing saves much build time. The few C functions that a kernel calls are in the process.
_LINKING = ("-nostdlib",) if sys.platform == "linux" else ()

_ENTRY = """
union Word {{ void* P; long long q; double d; }};
extern "C" bool normc_entry(const Word* words, Index share, Index shares) {{
  return ((bool (*)(Index, Index, {types})){name})(share, shares, {arguments});
}}
"""
_TYPES = {"P": "void*", "q": "Index", "f": "float", "d": "double"}
_NUMBER, _POINTER, _FLOAT = range(3)  # the kinds of argument in pool.cpp


@dataclass(frozen=True)
class InstructionSet:
    chip: str
    vector_bytes: int
    features: tuple[str, ...] = ()  # as the compiler's -m options name them


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_X86 = (
    InstructionSet("avx512-bf16", 64, (*_AVX512, "avx512bf16")),
    InstructionSet("avx512", 64, _AVX512),
    InstructionSet("avx2", 32, _AVX2),
    InstructionSet("sse2", 16),
)
_PF_FORKNOEXEC = 0x40  # Linux's flag of a process that has forked and has not run exec since


def _began_as_fork() -> bool:
    """Whether the fork came before this module was imported, as far as the system tells."""
    try:
        with open("/proc/self/stat", "rb") as file:
            flags = file.read().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _PF_FORKNOEXEC)


_forked = _began_as_fork()


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def instruction_set() -> InstructionSet:
    """The best instruction set that both this machine and the compiler have."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return InstructionSet(platform.machine(), 16)
    macros = hostcc.native_macros()
    return next(p for p in _X86 if all(f"__{name.upper()}__" in macros for name in p.features))


class Cpu:
    """The back end. A launch's `blocks` are the most shares that its work is worth cutting into."""

    def __init__(self, instructions: InstructionSet) -> None:
        self._features = [f"-m{name}" for name in instructions.features]

    def build(self, code: Code) -> Binary:
        entry = _ENTRY.format(
            name=code.name,
            types=", ".join(_TYPES[kind] for kind in code.params),
            arguments=", ".join(
                f"words[{i}].{k.replace('f', 'd')}" for i, k in enumerate(code.params)
            ),
        )
        contract = f"-ffp-contract={'fast' if code.contract else 'off'}"
        flags = [*_FLAGS, *_KERNEL_FLAGS, *_LINKING, *self._features, contract]
        return Binary(code, hostcc.build(code.source + entry, flags))

    def bind(self, launches: Sequence[Launch]) -> Runner:
        """Lays out the plan and the call as pool.cpp reads them."""
        numbers = [len(launches)]
        for launch in launches:
            entry = ctypes.cast(hostcc.load(launch.binary.image).normc_entry, ctypes.c_void_p)
            numbers += [entry.value or 0, launch.blocks, len(launch.args)]
            for arg in launch.args:
                if isinstance(arg, Pointer):
                    numbers += [_POINTER, arg.slot, arg.offset]
                elif isinstance(arg, Scalar):
                    numbers += [_FLOAT, arg.slot, 0]
                else:
                    numbers += [_NUMBER, 0, int(arg)]
        plan, launcher = struct.pack(f"{len(numbers)}q", *numbers), _launcher()
        parallel = any(launch.blocks > 1 for launch in launches)

        def run(pointers: Sequence[int], floats: Sequence[float], stream: int) -> None:
            count = len(floats)
            pack = _packer(count, len(pointers))
            threads = _threads() if parallel else 1
            if not launcher(plan, pack(threads, _forked, count, *floats, *pointers)):
                raise BadIndex("index: got one that is out of range")

        return run


@functools.cache
def _packer(floats: int, pointers: int) -> Callable[..., bytes]:
    return struct.Struct(f"3q{floats}d{pointers}Q").pack


def _threads() -> int:
    if ask := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return int(ask())
    if setting := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip():
        if not setting.isdecimal() or not 0 < int(setting) < 2**31:
            raise BadValue(f"OMP_NUM_THREADS is {setting!r}; expected a positive number of threads")
        return int(setting)
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@functools.cache
def _launcher() -> Callable[[bytes, bytes], object]:
    source = Path(__file__).with_name("pool.cpp").read_text(encoding="utf-8")
    image = hostcc.build(source, [*_FLAGS, "-pthread", "-ldl"], counted=False)
    function = hostcc.load(image).normc_run  # ctypes releases the GIL for the call
    function.restype = ctypes.c_bool
    return function
