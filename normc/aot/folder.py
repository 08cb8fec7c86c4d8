"""Putting an export's files in place: all or none, and never over anything of the user's."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from normc.aot import manifest
from normc.errors import BadType, BadValue


def as_folder(path: object) -> Path:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise BadType(f"path: got {path!r}, expected the path of a folder")
    return Path(os.path.abspath(os.path.expanduser(text)))


def check_replaceable(folder: Path) -> None:
    """Raise unless `folder` is absent, is empty, or holds only what an export put there."""
    try:
        if not folder.exists() or not any(folder.iterdir()):
            return
        listed = manifest.parse(folder)["files"]
        ours = {manifest.NAME, *listed, *(name.partition("/")[0] for name in listed)}
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder).as_posix()
            if name not in ours or path.is_symlink():
                raise BadValue(f"{path} is not part of the export there")
            text = name in listed and path.suffix != ".cubin"  # a changed cubin is only damaged
            if text and manifest.digest(name, path.read_bytes()) != listed[name]:
                raise BadValue(f"{path} has been edited")
    except (BadValue, OSError) as error:
        raise BadValue(
            f"path: {error}; expected a new or empty folder, or an unchanged export to replace"
        ) from None


def publish(folder: Path, files: Mapping[str, bytes]) -> None:
    try:
        _swap_in(Path(os.path.realpath(folder)), files)  # a link to the folder stays a link
    except OSError as error:
        raise BadValue(f"path: could not write the export {folder}: {error}") from error


def _swap_in(folder: Path, files: Mapping[str, bytes]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".normc-export-", dir=folder.parent))
    new, old = staging / "new", staging / "old"
    try:
        for name, data in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(data)
        check_replaceable(folder)  # again, since compiling took a while
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(staging, ignore_errors=True)
