"""Run an older chip's kernels on a newer GPU, whose driver compiles their PTX."""

from dataclasses import asdict, replace

from normc.runtime import driver, nvrtc
from normc.runtime.cuda import Cuda
from normc.schedules.device import chip


def imitate(name, monkeypatch):
    """Make `target="cuda"` plan for the chip `name`, and use only that chip's instructions."""
    gpu, device, build = driver.gpu(driver.current_device()), chip(name), Cuda.build

    def as_ptx(self, code):
        return replace(build(self, code), image=nvrtc.ptx(code, name).encode() + b"\0")

    monkeypatch.setitem(vars(gpu), "limits", asdict(device))
    monkeypatch.setitem(vars(gpu), "largest_cluster", device.max_cluster)
    monkeypatch.setattr(Cuda, "build", as_ptx)
