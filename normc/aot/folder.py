"""Putting an export's files in place: all or none, and never over anything of the user's."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from normc.aot import manifest
from normc.errors import BadType, BadValue

_STAGING = ".normc-export"  # inside the folder, so that files move within one file system


def as_folder(path: object) -> Path:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise BadType(f"path: got {path!r}, expected the path of a folder")
    folder = Path(os.path.expanduser(text)).absolute()
    return Path(os.path.realpath(folder)) if ".." in folder.parts else folder


def check_replaceable(folder: Path) -> None:
    """Raise unless `folder` is absent, is empty, or holds only what an export put there."""
    if folder.exists():  # or there is nothing to lock, and it may appear while it is read
        with _locked(folder):
            _replaceable(folder)


def publish(folder: Path, files: Mapping[str, bytes]) -> None:
    """Only files are replaced. The folder keeps its mode, its owner and whatever refers to it."""
    real = Path(os.path.realpath(folder))  # a link may lead to a folder that is yet to be made
    try:
        with ExitStack() as on_failure:
            if not real.exists():
                real.mkdir(parents=True, exist_ok=True)
                on_failure.callback(_remove_if_empty, real)
            with _locked(real):
                _replace(real, files)
            on_failure.pop_all()
    except OSError as error:
        raise BadValue(f"path: could not write the export {folder}: {error}") from error


def _replaceable(folder: Path) -> list[str]:
    """The names of the files in `folder`, if they may all be replaced."""
    try:
        if not folder.exists() or all(path.name == _STAGING for path in folder.iterdir()):
            return []
        listed, found = manifest.parse(folder)["files"], []
        ours = {manifest.NAME, *listed, *(name.partition("/")[0] for name in listed)}
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder).as_posix()
            if name.partition("/")[0] == _STAGING:
                continue
            if name not in ours or path.is_symlink():
                raise BadValue(f"{path} is not part of the export there")
            text = name in listed and path.suffix != ".cubin"  # a changed cubin is only damaged
            if text and manifest.digest(name, path.read_bytes()) != listed[name]:
                raise BadValue(f"{path} has been edited")
            if not path.is_dir():
                found.append(name)
        return found
    except (BadValue, OSError) as error:
        raise BadValue(
            f"path: {error}; expected a new or empty folder, or an unchanged export to replace"
        ) from None


def _replace(folder: Path, files: Mapping[str, bytes]) -> None:
    staging = folder / _STAGING
    new, old = staging / "new", staging / "old"
    _replaceable(folder)  # again, since compiling took a while
    shutil.rmtree(staging, ignore_errors=True)  # left by an export that was killed
    staging.mkdir()
    try:
        for name, data in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(data)
        present = _replaceable(folder)
        # The manifest leaves first and comes last, so that it never lists another export's files.
        leaving = sorted(present, key=lambda name: name != manifest.NAME)
        coming = sorted(files, key=lambda name: name == manifest.NAME)
        moves = [(folder / name, old / name) for name in leaving]
        try:
            _move_all(moves + [(new / name, folder / name) for name in coming])
        finally:
            for subfolder in {(folder / name).parent for name in (*leaving, *coming)} - {folder}:
                _remove_if_empty(subfolder)
    finally:
        # If the old files could not be put back, they are not deleted.
        if (folder / manifest.NAME).exists() or not (old / manifest.NAME).exists():
            shutil.rmtree(staging, ignore_errors=True)


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """Move each file to its destination, or else all of them back."""
    begun = []
    try:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not source.exists():
                destination.rename(source)
        raise


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Exports into one folder take turns, where it exists and its file system has locks."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a forked child has it open too
        yield
