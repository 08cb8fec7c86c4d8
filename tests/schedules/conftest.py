import dataclasses

import pytest

from normc.compiler import targets


@pytest.fixture
def limit(target, monkeypatch):
    """A function that changes the limits that `target` plans for. Schedules are for GPU kernels."""
    if target not in ("emulator", "cuda"):
        pytest.skip("has no GPU plans")

    def change(**limits):
        known = targets.TARGETS[target]
        device = dataclasses.replace(known.toolchain.limits(None), **limits)
        toolchain = dataclasses.replace(known.toolchain, limits=lambda _: device)
        monkeypatch.setitem(
            targets.TARGETS, target, dataclasses.replace(known, toolchain=toolchain)
        )

    return change
