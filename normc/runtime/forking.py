"""Make a fork safe while other threads trace or compile.

A child has only the thread that forked, so what another had locked would stay locked for good.
In the child, Python's locks are freed and half-done imports are undone. Work whose state cannot
be reset is waited for instead.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# The packages that normc imports on first use. They are too large to be imported half and again.
_IMPORTED_LATE = ("normc", "cuda", "jinja2", "ml_dtypes", "networkx", "numpy")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_delaying: list[int] = []  # the threads that are inside `delayed`
_changed = threading.Condition()
_import_locks: dict[str, weakref.ref[Any]] = vars(importlib)["_bootstrap"]._module_locks


def lock() -> threading.RLock:
    """A reentrant lock that no other thread holds in a forked child."""
    new = threading.RLock()
    _locks.add(new)
    return new


@contextmanager
def delayed() -> Iterator[None]:
    """Make other threads' forks wait until the block ends. It must run none of the user's code."""
    with _changed:
        _delaying.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _delaying.remove(threading.get_ident())
            _changed.notify_all()


def _importers() -> dict[str, int | None]:
    """For each module with an import lock, the thread that holds it, if any does."""
    locks = _import_locks.copy().items()
    return {name: getattr(reference(), "owner", None) for name, reference in locks}


def _busy_threads() -> set[int | None]:
    late = (t for name, t in _importers().items() if name.partition(".")[0] in _IMPORTED_LATE)
    return {*_delaying, *late}


def _before_fork() -> None:
    _changed.acquire()
    while _busy_threads() - {threading.get_ident(), None}:
        _changed.wait(0.01)  # an import does not say when it ends


def _undo_imports() -> None:
    """Forget other threads' imports, as Python does one that fails, so that they can run anew."""
    for name, thread in _importers().items():
        if thread != threading.get_ident():
            _import_locks.pop(name, None)
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if getattr(spec, "_initializing", False):
                del sys.modules[name]


def _property_locks() -> Iterator[Any]:
    """Before Python 3.12, each `cached_property` has a lock."""
    modules = [m for name, m in sys.modules.copy().items() if m and name.startswith("normc.")]
    classes = {c for module in modules for c in vars(module).values() if type(c) is type}
    for cls in classes:
        for member in vars(cls).values():
            if type(member) is functools.cached_property and hasattr(member, "lock"):
                yield member.lock


def _after_fork_in_child() -> None:
    _undo_imports()
    for held in (*_locks, *_property_locks()):
        if not held._is_owned():
            held._at_fork_reinit()
    _changed.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_changed.release, after_in_child=_after_fork_in_child
    )
