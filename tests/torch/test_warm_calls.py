"""A call that repeats a signature passes a guard, and any other is read in full."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional as F

import normc as nc
from normc.api.calls import MISSES_PER_GUARD
from normc.torch import tensors
from tests.support import randn


def scaled(x, weight, scale=2.0, power=1):
    return nc.layer_norm(x, weight) * scale**power


def expected(x, weight, scale=2.0, power=1):
    return F.layer_norm(x, x.shape[-1:], weight.to(x.dtype)) * scale**power


@pytest.fixture
def make(device):
    return lambda *shape: randn(*shape, dtype=torch.float32, device=device, seed=sum(shape))


@pytest.fixture
def scans(monkeypatch):
    """Lists the reads of a whole signature."""
    seen, scan = [], tensors.scan
    monkeypatch.setattr(tensors, "scan", lambda *given: seen.append(None) or scan(*given))
    return seen


def warmed(function, *args):
    for _ in range(2 * MISSES_PER_GUARD):
        function(*args)
    return function


class Subclass(torch.Tensor):
    pass


CHANGES = {
    "values": lambda x: x.sin(),
    "shape": lambda x: x[:5],
    "rank": lambda x: x[None],
    "strides": lambda x: x.T.contiguous().T,
    "dtype": lambda x: x.double(),
    "alignment": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view_as(x),
    "negative bit": torch._neg_view,
    "subclass": lambda x: x.as_subclass(Subclass),
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "requires_grad": lambda x: x.clone().requires_grad_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_tensor_misses_the_guard(make, scans, change):
    x, weight = make(8, 8), make(8)
    fn, changed = warmed(nc.jit(scaled), x, weight), CHANGES[change](x)
    scans.clear()
    y = fn(changed, weight)
    assert bool(scans) == (change != "values")
    assert y.requires_grad == changed.requires_grad
    torch.testing.assert_close(y, expected(changed, weight))
    torch.testing.assert_close(fn(x, weight), expected(x, weight))


@pytest.mark.parametrize("rest", [(3.0, 1), (2.0, 2), (2, 1), (2.0, 2.0)])
def test_floats_are_passed_on_and_other_values_compared(make, rest):
    x, weight = make(8, 8), make(8)
    fn = warmed(nc.jit(scaled), x, weight, 2.0, 1)
    torch.testing.assert_close(fn(x, weight, *rest), expected(x, weight, *rest))


def test_a_static_value_that_is_changed_in_place_is_traced_again(make):
    @dataclass(unsafe_hash=True)
    class Settings:
        scale: int

    x, settings = make(8), Settings(2)
    fn = warmed(nc.jit(lambda x, settings: x * settings.scale), x, settings)
    settings.scale = 3
    torch.testing.assert_close(fn(x, settings), x * 3)


@pytest.mark.parametrize("first", [False, True])
def test_grad_mode_is_read_in_each_call(make, first):
    x, weight = make(8, 8).requires_grad_(), make(8)
    with torch.set_grad_enabled(first):
        fn = warmed(nc.jit(scaled), x, weight)
    with torch.set_grad_enabled(not first):
        assert fn(x, weight).requires_grad is not first
    with torch.inference_mode():
        assert not fn(x, weight).requires_grad


def test_what_a_guard_cannot_see_is_still_refused(make):
    x, weight = make(8, 8), make(8)
    fn = warmed(nc.jit(scaled).compiled(x, weight), x, weight, 2.0)
    with pytest.raises(nc.NormcError, match="weight: got NoneType"):
        fn(x, None, 2.0)
    with pytest.raises(nc.NormcError, match="scale: "):
        fn(x, weight, "2")
    with pytest.raises(nc.NormcError, match="scale: missing"):
        fn(x, weight)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x), weight, 2.0))[1] is not None
        with pytest.raises(nc.NormcError, match="have tangents"):
            fn(forward_ad.make_dual(x, x), weight, 2.0, out=make(8, 8))
    x.untyped_storage().resize_(0)
    with pytest.raises(nc.NormcError, match="no memory"):
        fn(x, weight, 2.0)


@pytest.mark.parametrize("size", [0, 64, -4])  # the last is one element short
@pytest.mark.parametrize("start", [0, 1, 4])
@pytest.mark.parametrize("role", ["input", "out", "saved"])
def test_a_view_of_a_storage_that_shrank_is_refused(make, role, start, size):
    flat, weight = make(64 + start), make(8).requires_grad_(role == "saved")
    view, other, fn = flat[start:].view(8, 8), make(8, 8), nc.jit(scaled)
    y = fn(view, weight)
    call = {
        "input": lambda: fn(view, weight),
        "out": lambda: fn(other, weight, out=view),
        "saved": lambda: torch.autograd.grad(y, weight, other, retain_graph=True),
    }[role]
    warmed(call)
    flat.untyped_storage().resize_(size % flat.nbytes)
    with pytest.raises(nc.NormcError, match="no memory"):
        call()
    flat.untyped_storage().resize_(flat.nbytes)
    flat.data.copy_(make(64 + start))
    call()
    torch.testing.assert_close(fn(view, weight), expected(view, weight))


def test_running_statistics_are_still_checked_and_versioned(make):
    def norm(x, mean, var):
        return nc.batch_norm(x, running_mean=mean, running_var=var)

    x, mean, var = make(4, 8), make(8), make(8).abs()
    fn, version = warmed(nc.jit(norm), x, mean, var), mean._version
    fn(x, mean, var)
    assert mean._version == version + 1
    for overlapping in (mean, x[1]):
        with pytest.raises(nc.NormcError, match="overlaps"):
            fn(x, mean, overlapping)


def test_one_tensor_can_be_given_twice(make):
    x, y = make(8), make(8).cos()
    fn = warmed(nc.jit(lambda a, b: a - 2 * b), x, x)
    torch.testing.assert_close([fn(x, y), fn(x, x)], [x - 2 * y, -x])


@pytest.mark.parametrize("count", [2, 5])
def test_shapes_that_take_turns_seldom_build_a_guard(make, scans, monkeypatch, count):
    fn, weight, xs = nc.jit(scaled), make(8), [make(2 + i, 8) for i in range(count)]
    warmed(lambda: [fn(x, weight) for x in xs])
    built, guard = [], tensors.guard
    monkeypatch.setattr(tensors, "guard", lambda *given: built.append(None) or guard(*given))
    scans.clear()
    for x in xs * MISSES_PER_GUARD:
        torch.testing.assert_close(fn(x, weight), expected(x, weight))
    assert len(built) <= count and (count > 2 or not scans)


def test_threads_share_a_function(make):
    fn, weight = nc.jit(scaled), make(8)

    def work(x):
        for _ in range(4 * MISSES_PER_GUARD):
            torch.testing.assert_close(fn(x, weight), expected(x, weight))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [make(2 + i, 8) for i in range(4)]))


def test_a_guard_keeps_no_tensor_alive(make):
    x, weight = make(8, 8), make(8)
    fn, reference = warmed(nc.jit(scaled), x, weight), weakref.ref(x)
    del x
    gc.collect()
    assert fn and reference() is None


@pytest.mark.parametrize("eps", [-1e-5, float("nan")])
@pytest.mark.parametrize("route", ["jit", "compiled", "autograd", "numpy"])
def test_an_eps_below_zero_is_refused_when_it_is_an_argument(route, eps):
    x = torch.ones(2, 8, requires_grad=route == "autograd")
    x = x.numpy() if route == "numpy" else x
    fn = nc.jit(lambda x, tiny, scale: nc.rms_norm(x, eps=tiny) * scale, target="numpy")
    fn = fn.compiled(x, 1.0, 1.0) if route == "compiled" else fn
    for _ in ("cold", "warm"):
        with pytest.raises(nc.NormcError, match=r"tiny: got (-1e-05|nan), expected an eps"):
            fn(x, eps, 1.0)
        assert (warmed(fn, x, 0.0, -2.0)(x, 0.0, -2.0) == -2).all()


def test_the_floats_of_arithmetic_that_only_looks_like_a_norm_may_be_negative(make):
    x = make(8).abs() + 2
    fn = nc.jit(lambda x, shift: nc.rsqrt(x + shift))
    torch.testing.assert_close(fn(x, -1.0), (x - 1).rsqrt())


def test_an_eps_below_zero_is_refused_with_running_statistics():
    fn = nc.jit(
        lambda x, m, v, eps: nc.batch_norm(
            x, running_mean=m, running_var=v, training=False, eps=eps
        )
    )
    with pytest.raises(nc.NormcError, match="expected an eps"):
        fn(torch.ones(2, 3), torch.zeros(3), torch.ones(3), -1e-5)
