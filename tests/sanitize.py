"""Run Python in a subprocess whose emulator builds with ASan and UBSan.

A sanitizer's runtime must be loaded before anything else and ends the process at the first fault,
so it cannot be switched on inside a running test.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from normc.runtime import hostcc

ROOT = Path(__file__).parent.parent


def run_snippet(code: str, timeout: float = 120) -> subprocess.CompletedProcess[str]:
    """Run Python source. The result's `stdout` holds the sanitizers' reports too."""
    return _run(["-c", code], timeout)


def run_pytest(*selection: str, timeout: float = 600) -> subprocess.CompletedProcess[str]:
    """Run tests, given as on pytest's command line in the repository's root."""
    # Captured output would be lost, and the report with it, when a sanitizer ends the process.
    return _run(["-m", "pytest", "-xqs", "-p", "no:cacheprovider", *selection], timeout)


def _run(arguments: list[str], timeout: float) -> subprocess.CompletedProcess[str]:
    if not all(map(os.path.isabs, _runtimes())):
        pytest.skip("needs GCC's libasan and libubsan")
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        "NORMC_EMULATOR_SANITIZE": "1",
        "LD_PRELOAD": " ".join(_runtimes()),
        # Python never frees everything, and ASan's shadow stacks know nothing of fibers.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    }
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )


@functools.cache
def _runtimes() -> tuple[str, ...]:
    compiler = hostcc.compiler() or pytest.skip("needs a C++ compiler")
    # Without libstdc++ from the start, ASan aborts at the first C++ exception that torch throws.
    return tuple(
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libubsan.so", "libstdc++.so")
    )
