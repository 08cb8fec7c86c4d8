"""Make a fork safe while other threads trace or compile.

A child has only the thread that forked, so what another had locked would stay locked for good.
Python's locks are freed in the child. Work whose state cannot be reset is waited for instead.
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

# What normc imports on first use. A child cannot finish another thread's import.
_IMPORTED_LATE = ("normc", "cuda", "jinja2", "ml_dtypes", "networkx", "numpy")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_delaying: list[int] = []  # the threads that are inside `delayed`
_changed = threading.Condition()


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


def _imports_elsewhere() -> list[str]:
    """The late imports that other threads have begun."""
    references = vars(importlib)["_bootstrap"]._module_locks.copy()
    return [
        name
        for name, reference in references.items()
        if name.partition(".")[0] in _IMPORTED_LATE
        and getattr(reference(), "owner", None) not in (None, threading.get_ident())
    ]


def _before_fork() -> None:
    _changed.acquire()
    while set(_delaying) - {threading.get_ident()} or _imports_elsewhere():
        _changed.wait(0.01)  # an import does not say when it ends


def _property_locks() -> Iterator[Any]:
    """Before Python 3.12, each `cached_property` has a lock."""
    modules = [m for name, m in sys.modules.copy().items() if m and name.startswith("normc.")]
    classes = {c for module in modules for c in vars(module).values() if type(c) is type}
    for cls in classes:
        for member in vars(cls).values():
            if type(member) is functools.cached_property and hasattr(member, "lock"):
                yield member.lock


def _after_fork_in_child() -> None:
    for held in (*_locks, *_property_locks()):
        if not held._is_owned():
            held._at_fork_reinit()
    _changed.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_changed.release, after_in_child=_after_fork_in_child
    )
