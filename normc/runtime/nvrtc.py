"""Compile CUDA source with NVRTC, which needs no GPU, driver or toolkit."""

from __future__ import annotations

import functools
import importlib.util
import re
import struct
from pathlib import Path
from typing import Any

from normc.errors import BackendError, BadValue
from normc.runtime import cache, forking
from normc.runtime.launch import Binary, Code

# On a hit in NVRTC's own cache, ptxas does not run and so reports no registers.
_OPTIONS = ("--std=c++17", "--ptxas-options=-v", "--no-cache")
_USAGE = struct.Struct("<II")  # registers and spilled bytes, ahead of the cubin in a cache entry


def build(code: Code, chip: str, ahead: bool = False) -> Binary:
    """The cubin of `code` for a chip such as "sm_90"."""

    def compile_entry() -> bytes:
        cubin, log = _compile(code, chip, "CUBIN")
        registers = re.search(rf"entry function '{code.name}'.*?Used (\d+) registers", log, re.S)
        if registers is None:
            raise BackendError(f'the source has no extern "C" kernel named {code.name}')
        spills = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
        return _USAGE.pack(int(registers[1]), spills) + cubin

    entry = cache.cached(_key("cubin", code, chip), compile_entry, ahead=ahead)
    return Binary(code, entry[_USAGE.size :], *_USAGE.unpack_from(entry))


def ptx(code: Code, chip: str) -> str:
    """The PTX of `code`, for reading."""
    entry = cache.cached(
        _key("ptx", code, chip), lambda: _compile(code, chip, "PTX")[0], counted=False
    )
    return entry.rstrip(b"\0").decode()


def version() -> str:
    """The version of the NVRTC library in use, such as "13.0"."""
    return "{}.{}".format(*_call("Version"))


def _key(kind: str, code: Code, chip: str) -> list[str]:
    return [kind, release(), chip, *_options(code), code.name, code.source]


def _options(code: Code) -> tuple[str, ...]:
    return _OPTIONS if code.contract else (*_OPTIONS, "--fmad=false")


@functools.cache
def release() -> str:
    """What names NVRTC in cache keys: its wheel if possible, so that a hit need not load it."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or ():
        if wheels := sorted(Path(folder).parent.glob("nvidia_cuda_nvrtc-*.dist-info")):
            return " ".join(wheel.stem for wheel in wheels)
    _bindings()
    from cuda.pathfinder import load_nvidia_dynamic_lib

    # The version leaves out the patch release, which the library's own file name has.
    library = load_nvidia_dynamic_lib("nvrtc").abs_path or ""
    return f"{version()} {library and Path(library).resolve().name}"


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call loads the library
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(
            f"NVRTC could not be loaded ({error}). Install it with: "
            'pip install "cuda-python==13.*" "cuda-toolkit[nvrtc]==13.*"'
        ) from error
    return nvrtc


def _call(function: str, *args: object) -> list[Any]:
    with forking.delayed():  # NVRTC has locks of its own
        status, *results = getattr(_bindings(), f"nvrtc{function}")(*args)
    if status:
        raise BackendError(f"nvrtc{function} failed with {status.name}")
    return results


def _read(program: object, product: str) -> bytes:
    buffer = bytearray(*_call(f"Get{product}Size", program))
    _call(f"Get{product}", program, buffer)
    return bytes(buffer)


def _compile(code: Code, chip: str, product: str) -> tuple[bytes, str]:
    """The "CUBIN" or the "PTX", and the compiler's log."""
    chips = [f"sm_{number}" for number in _call("GetSupportedArchs")[0]]
    if chip.removesuffix("a") not in chips:
        raise BadValue(
            f"the target is {chip!r}; expected a chip that NVRTC {version()} can build for: "
            + ", ".join(chips)
        )
    options = [option.encode() for option in (f"--gpu-architecture={chip}", *_options(code))]
    (program,) = _call("CreateProgram", code.source.encode(), f"{code.name}.cu".encode(), 0, [], [])
    try:
        with forking.delayed():
            (status,) = _bindings().nvrtcCompileProgram(program, len(options), options)
        log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise BackendError(
                f"NVRTC {version()} could not compile {code.name} for {chip} ({status.name}):\n"
                f"{log.strip()}\n"
                "If the log names a missing library, reinstall cuda-toolkit[nvrtc]. Otherwise "
                'please report this with the graph; target="numpy" runs it meanwhile.'
            )
        return _read(program, product), log
    finally:
        _call("DestroyProgram", program)
