"""Inductor's worker processes build a graph's kernels, and its first call can do without them."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import async_compile, config

import normc.torch
from normc.compiler.builder import Builder
from normc.compiler.targets import Target
from normc.torch import stored
from normc.torch.dynamo import ahead
from tests.support import channels_last, randn


@pytest.fixture
def submit_with(fresh, monkeypatch):
    """Puts a function in the place of the pool's `submit`, for CPU kernels too."""

    def use(submit):
        monkeypatch.setattr(ahead, "workers", lambda: SimpleNamespace(submit=submit))

    monkeypatch.setattr(ahead, "TARGETS", {**ahead.TARGETS, "cpu": Target(on_gpu=True)})
    monkeypatch.setattr(stored, "_FUNCTIONS", {})
    uncached = torch._functorch.config.patch(enable_autograd_cache=False)
    with config.patch(fx_graph_cache=False), uncached:
        yield use


@pytest.fixture(scope="module")
def pool():
    with config.patch(compile_threads=2):
        yield async_compile.AsyncCompile.process_pool()
    async_compile.shutdown_compile_workers()


def norm(x, weight):
    return F.silu(F.group_norm(x, 2, weight))


def add_and_norm(x, residual, weight):
    residual += x
    return F.rms_norm(residual, weight.shape, weight)


def test_the_first_calls_plan_nothing(submit_with, pool, device, monkeypatch):
    jobs = []

    def submit(*given):
        jobs.append(pool.submit(*given))
        jobs[-1].result(timeout=120)
        return jobs[-1]

    submit_with(submit)
    monkeypatch.setattr(Builder, "plan", None)  # the workers have their own
    x = channels_last(randn(2, 8, 5, 6, device=device)).requires_grad_()
    weight = randn(8, device=device)
    twice = torch.compile(lambda x: norm(norm(x, weight) @ x.mT, weight), backend="normc")
    ours, theirs = twice(x), twice.__wrapped__(x)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(y, x, theirs.detach()) for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert len(jobs) == 4

    # A symbolic size, an input that is written, and one that is a slice.
    x, residual = randn(6, 40, device=device), randn(6, 8, device=device)
    sliced = lambda x, residual: add_and_norm(x[:, 1:9], residual, weight)  # noqa: E731
    expected = sliced(x, residual.clone())
    torch._dynamo.mark_dynamic(x, 0)
    torch._dynamo.mark_dynamic(residual, 0)
    torch.testing.assert_close(torch.compile(sliced, backend="normc")(x, residual), expected)
    assert len(jobs) == 5
    assert all(entry.reason is None for entry in normc.torch.report())


def test_a_pool_that_is_still_starting_is_given_work():
    async_compile.shutdown_compile_workers()
    with config.patch(compile_threads=1):
        assert ahead.workers() is None
    try:
        with config.patch(compile_threads=2):
            assert ahead.workers().submit(abs, -3).result(timeout=120) == 3
    finally:
        async_compile.shutdown_compile_workers()


def _never_finishes(*given):
    return Future()


def _fails(*given):
    job = Future()
    job.set_exception(MemoryError())
    return job


def _is_closed(*given):
    raise RuntimeError("Attempting to use a closed pool")


@pytest.mark.parametrize("submit", [_never_finishes, _fails, _is_closed])
def test_a_call_needs_nothing_of_the_pool(submit, submit_with, device):
    asked = []
    submit_with(lambda *given: submit(asked.append(given)))
    x, weight = randn(2, 8, 6, device=device), randn(8, device=device)
    torch.testing.assert_close(torch.compile(norm, backend="normc")(x, weight), norm(x, weight))
    assert len(asked) == 1
