"""Keep what is slow to build: in memory, then in a folder that processes share.

The folder is only ever an aid. When it is missing, full, read-only or damaged, things are rebuilt.
"""

from __future__ import annotations

import functools
import hashlib
import math
import os
import re
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from normc.errors import BackendError, BadValue
from normc.runtime import forking

_DEFAULT_SIZE_MB = 256
_ABANDONED_SECONDS = 600  # a temporary file of this age has lost its writer
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.(code|record)(\.\w+\.tmp)?")
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_lock = forking.lock()  # guards the counts and the folders' state
_building: dict[str, threading.RLock] = {}
_memory: dict[str, bytes] = {}
_asked_ahead: set[str] = set()
_counts: Counter[str] = Counter()
_refused: set[Path] = set()
_room: dict[Path, float] = {}  # bytes that may be written before a folder is measured again


@dataclass(frozen=True)
class CacheInfo:
    """How many kernels this process has compiled, and how many it has found ready."""

    compiles: int
    hits: int


def cache_info() -> CacheInfo:
    """Count this process's compiles and cache hits."""
    return CacheInfo(_counts["compiles"], _counts["hits"])


def directory() -> Path:
    """The disk cache's folder, which need not exist yet."""
    base = os.environ.get("XDG_CACHE_HOME", "")
    default = f"{base if os.path.isabs(base) else '~/.cache'}/normc"
    return _anchored(os.path.expanduser(os.environ.get("NORMC_CACHE_DIR") or default))


@functools.cache
def _anchored(path: str) -> Path:
    """A relative path keeps the meaning that it had at first, wherever the process moves to."""
    with suppress(OSError):  # the working folder may have been deleted
        return Path(path).absolute()
    return Path(path)


def cached(
    key_parts: Sequence[str],
    build: Callable[[], bytes],
    *,
    counted: bool = True,
    ahead: bool = False,
) -> bytes:
    """The result of `build`, which must depend on nothing but `key_parts`.

    What is not a kernel passes `counted=False` to stay out of `cache_info`. A request that is
    made `ahead` of another for the same thing counts as one with it.
    """
    name = _name(key_parts, "code")
    with _building.setdefault(name, forking.lock()):
        data, outcome = _fetch(name), "hits"
        if data is None:
            data, outcome = build(), "compiles"
            _store(name, data)
    with _lock:
        _counts[outcome] += counted and (outcome == "compiles" or name not in _asked_ahead)
        (_asked_ahead.add if ahead else _asked_ahead.discard)(name)
    return data


def recall(key_parts: Sequence[str]) -> bytes | None:
    """The record that `remember` kept under this key, if there is one."""
    return _fetch(_name(key_parts, "record"))


def remember(key_parts: Sequence[str], data: bytes) -> None:
    """Keep a small record. Unlike code, it is never evicted to make room."""
    _store(_name(key_parts, "record"), data)


def clear() -> None:
    """Forget all code and records. Other files in the folder are left alone."""
    _memory.clear()
    for path, _ in _our_files(directory()):
        _remove(path)
    if _our_files(directory()):
        raise BackendError(f"could not clear {directory()}: check its permissions")


def entry_sizes() -> list[int]:
    """The bytes of each entry on disk. Raises if nothing can be kept there."""
    folder = _trusted_folder()
    if folder is None or not os.access(folder, os.W_OK):
        raise BackendError(
            f"{directory()} cannot be written, or others can write to it, so nothing is kept: "
            "set NORMC_CACHE_DIR to a folder of your own, with mode 700"
        )
    return [status.st_size for _, status in _our_files(folder)]


def _name(key_parts: Sequence[str], kind: str) -> str:
    return f"{hashlib.sha256(ascii(list(key_parts)).encode()).hexdigest()}.{kind}"


def _checksum(name: str, data: bytes) -> bytes:
    # With the name in it, an entry that was renamed counts as damaged too.
    return hashlib.sha256(name.encode() + data).digest()


def _private(status: os.stat_result) -> bool:
    """Whether only this user and root can write there."""
    if os.name != "posix":
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


def _trusted_folder() -> Path | None:
    folder = directory()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _private(folder.stat()):
            return folder
    except OSError:
        return None
    with _lock:
        first_time = folder not in _refused
        _refused.add(folder)
    if first_time:
        warnings.warn(
            f"normc's disk cache is off, because other users can write to {folder} and could "
            "plant code there. Set NORMC_CACHE_DIR to a folder of your own, with mode 700.",
            RuntimeWarning,
            stacklevel=2,
        )
    return None


def _fetch(name: str) -> bytes | None:
    if name in _memory or (folder := _trusted_folder()) is None:
        return _memory.get(name)
    try:
        with open(folder / name, "rb") as file:
            # The open file is checked too: the folder may have been swapped or once been shared.
            if not _private(os.fstat(file.fileno())):
                return None
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(name, data):
        return None
    with suppress(OSError):
        os.utime(folder / name)  # eviction goes by this time; many mounts keep no access times
    _memory[name] = data
    return data


def _store(name: str, data: bytes) -> None:
    limit = _size_limit()
    _memory[name] = data
    if (folder := _trusted_folder()) is None:
        return
    with suppress(OSError):
        temporary = folder / f"{name}.{os.urandom(8).hex()}.tmp"
        try:
            # If the umask allows, a cache that root has warmed can serve other users.
            with open(temporary, "xb", opener=functools.partial(os.open, mode=0o644)) as file:
                file.write(_checksum(name, data) + data)
            os.replace(temporary, folder / name)
        finally:
            _remove(temporary)
    with _lock:
        _room[folder] = _room.get(folder, 0) - _CHECKSUM_BYTES - len(data)
        if _room[folder] < 0:
            # Listing a large folder is slow, so each eviction makes room for many writes.
            _room[folder] = limit / 16
            _evict(folder, keep=limit - _room[folder])


def _size_limit() -> float:
    setting = os.environ.get("NORMC_CACHE_SIZE_MB") or _DEFAULT_SIZE_MB
    with suppress(ValueError):
        if 0 <= float(setting) < math.inf:
            return float(setting) * 2**20
    raise BadValue(f"NORMC_CACHE_SIZE_MB is {setting!r}; expected a number of megabytes, 0 or more")


def _evict(folder: Path, keep: float) -> None:
    """Remove abandoned temporary files, and all code but the `keep` bytes used most recently."""
    for path, status in sorted(_our_files(folder), key=lambda file: -file[1].st_mtime_ns):
        if path.suffix == ".code":
            keep -= status.st_size
            if keep < 0:
                _remove(path)
        elif path.suffix == ".tmp" and time.time() - status.st_mtime > _ABANDONED_SECONDS:
            _remove(path)


def _our_files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    files = []
    with suppress(OSError):
        for name in filter(_OUR_FILE.fullmatch, os.listdir(folder)):
            with suppress(OSError):  # another process may be evicting too
                files.append((folder / name, os.lstat(folder / name)))
    return files


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


directory()  # anchors it
