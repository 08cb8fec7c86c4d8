"""Compile CUDA source with NVRTC, which needs no GPU, driver or toolkit."""

from __future__ import annotations

import ctypes
import re
import struct

from normc.errors import BackendError, BadValue
from normc.runtime import cache, driver, forking, nvrtc_library
from normc.runtime.launch import Binary, Code

_OPTIONS = ("--std=c++17", "--ptxas-options=-v")
_HAS_CACHE = _HAS_FAMILIES = (12, 9)  # the first version that does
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
    return driver.dotted(nvrtc_library.version())


def _key(kind: str, code: Code, chip: str) -> list[str]:
    return [kind, nvrtc_library.release(), chip, *_options(code), code.name, code.source]


def _options(code: Code) -> tuple[str, ...]:
    return _OPTIONS if code.contract else (*_OPTIONS, "--fmad=false")


def _status(function: str, *args: object) -> str:
    """The name of the error, or nothing."""
    library = nvrtc_library.load()
    with forking.delayed():  # NVRTC has locks of its own
        status = getattr(library, f"nvrtc{function}")(*args)
    return library.nvrtcGetErrorString(status).decode() if status else ""


def _call(function: str, *args: object) -> None:
    if status := _status(function, *args):
        raise BackendError(f"nvrtc{function} failed with {status}")


def _read(program: ctypes.c_void_p, product: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"Get{product}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"Get{product}", program, buffer)
    return buffer.raw


def _chips() -> list[str]:
    count = ctypes.c_int()
    _call("GetNumSupportedArchs", ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    _call("GetSupportedArchs", numbers)
    return [f"sm_{number}" for number in numbers]


def _architecture(chip: str) -> str:
    """What to build for. A chip that is newer than NVRTC runs the cubins of its family's first."""
    plain, chips = chip.removesuffix("a"), _chips()
    if plain in chips:
        return chip
    if (first := f"{plain[:-1]}0") not in chips:
        raise BadValue(
            f"the target is {chip!r}; expected a chip that NVRTC {version()} can build for: "
            f"{', '.join(chips)}. A newer chip needs: pip install --upgrade nvidia-cuda-nvrtc"
        )
    # The suffix f allows the instructions that the whole family has.
    return f"{first}f" if chip != plain and nvrtc_library.version() >= _HAS_FAMILIES else first


def _compile(code: Code, chip: str, product: str) -> tuple[bytes, str]:
    """The "CUBIN" or the "PTX", and the compiler's log."""
    options = [f"--gpu-architecture={_architecture(chip)}", *_options(code)]
    if nvrtc_library.version() >= _HAS_CACHE:
        options.append("--no-cache")  # on a hit ptxas does not run, and so reports no registers
    strings = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    program, file = ctypes.c_void_p(), f"{code.name}.cu".encode()
    _call("CreateProgram", ctypes.byref(program), code.source.encode(), file, 0, None, None)
    try:
        status = _status("CompileProgram", program, len(strings), strings)
        log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise BackendError(
                f"NVRTC {version()} could not compile {code.name} for {chip} ({status}):\n"
                f"{log.strip()}\n"
                "If the log names a missing library, reinstall cuda-toolkit[nvrtc]. Otherwise "
                'please report this with the graph; target="numpy" runs it meanwhile.'
            )
        return _read(program, product), log
    finally:
        _call("DestroyProgram", ctypes.byref(program))
