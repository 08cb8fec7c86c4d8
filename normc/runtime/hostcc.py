"""Build C++ source into shared objects with the system's compiler, and load them."""

from __future__ import annotations

import atexit
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from normc.errors import BackendError
from normc.runtime import cache, forking


def compiler() -> tuple[str, ...] | None:
    """The command that CXX names, else the first usual compiler on PATH; None if there is none."""
    return _find(os.environ.get("CXX", "").strip(), os.environ.get("PATH"))


def missing() -> str:
    """What to tell someone who has no compiler."""
    tried = os.environ.get("CXX") or "g++, c++ and clang++"
    return f"found no C++ compiler (tried {tried}). Install g++, or set CXX to one."


def identity() -> str:
    """Names the compiler and the system that it builds for."""
    return _identity(_required())


def native_macros() -> frozenset[str]:
    """The macros that the compiler defines when it builds for this very processor."""
    return _native_macros(_required())


def build(source: str, flags: Sequence[str], *, counted: bool = True) -> bytes:
    """The shared object of a C++17 source. `flags` follow the source, so may name libraries."""
    arguments = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-x", "c++", "-", *flags]

    def compile_source() -> bytes:
        try:
            with tempfile.TemporaryDirectory(prefix="normc-") as folder:
                output = Path(folder, "kernel.so")
                _run([*_required(), *arguments, "-o", str(output)], source)
                return output.read_bytes()
        except OSError as error:
            raise BackendError(f"could not build in a temporary folder: {error}") from error

    # The macros show what a wrapper script adds, and what -march=native means on this machine.
    key = ["c++", identity(), "".join(_macros(_required())), *arguments, source]
    return cache.cached(key, compile_source, counted=counted)


@functools.cache
def load(image: bytes, *, keep_file: bool = False) -> ctypes.CDLL:
    """Load a shared object for the life of the process.

    It is mapped from a private copy, since a mapped cache file that someone truncated would crash
    the process. `keep_file` leaves the copy until exit, for tools that read its line numbers.
    """
    # The loader knows libraries by path, so different code must never get a path used before.
    prefix = f"normc-{hashlib.sha256(image).hexdigest()[:16]}-"
    try:
        handle, path = tempfile.mkstemp(prefix=prefix, suffix=".so")
        try:
            with open(handle, "wb") as file:
                file.write(image)
            return ctypes.CDLL(path)
        finally:
            if keep_file:
                atexit.register(Path(path).unlink, missing_ok=True)
            else:
                os.unlink(path)
    except OSError as error:
        raise BackendError(
            f"could not load a compiled kernel: {error}. "
            "Check that TMPDIR is a folder with free space that is not mounted noexec."
        ) from error


@functools.cache
def _find(setting: str, path: str | None) -> tuple[str, ...] | None:
    for name, *options in [shlex.split(setting)] if setting else [["g++"], ["c++"], ["clang++"]]:
        if program := shutil.which(name, path=path):
            return (os.path.abspath(program), *options)
    return None


def _required() -> tuple[str, ...]:
    if command := compiler():
        return command
    raise BackendError(missing())


@functools.cache
def _identity(command: tuple[str, ...]) -> str:
    banner = _run([*command, "--version"]).partition("\n")[0]
    return " ".join([*command, banner, platform.system(), platform.machine(), *platform.libc_ver()])


@functools.cache
def _native_macros(command: tuple[str, ...]) -> frozenset[str]:
    return frozenset(line.split()[1] for line in _macros((*command, "-march=native")))


@functools.cache
def _macros(command: tuple[str, ...]) -> tuple[str, ...]:
    lines = _run([*command, "-dM", "-E", "-x", "c++", "-"]).splitlines()
    return tuple(sorted(line for line in lines if line.startswith("#define ")))


def _run(command: Sequence[str], source: str = "") -> str:
    # A sanitizer that was preloaded into Python would only slow the compiler down.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        with forking.delayed():  # a child would inherit the pipes, and keep them from closing
            done = subprocess.run(
                command, input=source.encode(), capture_output=True, env=environment
            )
    except OSError as error:
        raise BackendError(
            f"could not run {command[0]}: {error}. Set CXX to a compiler."
        ) from error
    if done.returncode:
        log = done.stderr.decode(errors="replace")[:4000]
        raise BackendError(f"the C++ compiler failed: {shlex.join(command)}\n{log}")
    return done.stdout.decode(errors="replace")
