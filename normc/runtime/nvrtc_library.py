"""Find and load NVRTC. Wheels for CUDA 12 and 13 can both be installed, and the driver decides."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import re
from pathlib import Path

from normc.errors import BackendError
from normc.runtime import driver, forking

Version = tuple[int, int]

_OLDEST = (12, 6)
_INSTALL = 'pip install "cuda-toolkit[nvrtc]>=12.6,<14"'
_WHEEL = re.compile(r"nvidia_cuda_nvrtc(?:_cu\d+)?-(\d+)\.(\d+)\b.*\.dist-info")
_LIBRARY = re.compile(r"(lib)?nvrtc[^.]*\.(so[\d.]+|dll)")


@functools.cache
def _wheel() -> tuple[Version, Path] | None:
    """The version and `dist-info` folder of the newest wheel whose cubins the driver loads."""
    spec = importlib.util.find_spec("nvidia")
    found = [
        (version, path)
        for folder in (spec and spec.submodule_search_locations) or ()
        for path in sorted(Path(folder).parent.glob("nvidia_cuda_nvrtc*"))
        if (name := _WHEEL.fullmatch(path.name))
        and (version := (int(name[1]), int(name[2]))) >= _OLDEST
    ]
    if found[1:] and (supported := driver.version()):
        found = [each for each in found if each[0][0] <= supported[0]] or found
    return max(found, key=lambda each: each[0][0], default=None)


@functools.cache
def _paths() -> list[Path]:
    """The libraries to load. NVRTC is last, since it may not find the one with its headers."""
    if wheel := _wheel():
        from importlib.metadata import PathDistribution

        files = PathDistribution(wheel[1]).files or ()
        if paths := sorted(Path(f.locate()) for f in files if _LIBRARY.fullmatch(f.name)):
            return paths
    from cuda.pathfinder import load_nvidia_dynamic_lib  # it looks in conda and toolkits too

    return [Path(load_nvidia_dynamic_lib("nvrtc").abs_path or "")]


@functools.cache
def load() -> ctypes.CDLL:
    """Not through `cuda.bindings`, which takes whichever NVRTC another library has loaded."""
    try:
        with forking.delayed():
            *_, library = [ctypes.CDLL(str(path)) for path in _paths()]
    except (ImportError, OSError, RuntimeError) as error:
        advice = f"Install it with: {_INSTALL}"
        raise BackendError(f"NVRTC could not be loaded ({error}). {advice}") from error
    if (found := _version_of(library)) < _OLDEST:
        raise BackendError(
            f"NVRTC is {driver.dotted(found)}, and normc needs {driver.dotted(_OLDEST)} or later. "
            f"Install it with: {_INSTALL}"
        )
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _version_of(library: ctypes.CDLL) -> Version:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def version() -> Version:
    return _version_of(load())


@functools.cache
def release() -> str:
    """What names NVRTC in cache keys: its wheel if possible, so that a hit need not load it."""
    if wheel := _wheel():
        return wheel[1].stem
    # The version leaves out the patch release, which the library's own file name has.
    return f"{driver.dotted(version())} {_paths()[-1].resolve().name}"


def check_driver() -> None:
    """A cubin loads on any driver of its compiler's major version, or of a later one."""
    needed, supported = wheel[0] if (wheel := _wheel()) else version(), driver.version()
    if supported and supported[0] < needed[0]:
        raise BackendError(
            f"the driver is for CUDA {driver.dotted(supported)}, and cannot load what NVRTC "
            f"{driver.dotted(needed)} builds. Install CUDA 12's NVRTC beside it with: pip install "
            '"nvidia-cuda-nvrtc-cu12>=12.6". Or install NVIDIA driver 580 or later.'
        )
