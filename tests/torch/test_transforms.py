"""torch.func and forward-mode gradients give what they give for plain PyTorch."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import normc as nc
from normc.torch import aten
from tests.support import randn
from tests.torch.programs import TARGET, TWINS


def loss(f):
    return lambda *given: sum(y.sin().sum() for y in tree_leaves(f(*given)))


def every(given):
    return tuple(range(len(given)))


def stacked(x, axis=0):
    return torch.stack([x, x.flip(-1), 2 * x + 1], axis)


def tangents(given):
    return tuple(x.flip(-1) + 1 for x in given)


def pushed(f):
    return lambda *given: func.jvp(f, given, tangents(given))[1]


def dual(f, x, *rest):
    with forward_ad.dual_level():
        results = tree_leaves(f(forward_ad.make_dual(x, x.flip(-1)), *rest))
        return [tuple(forward_ad.unpack_dual(y)) for y in results]


def then_backward(f, *given):
    given = [x.clone().requires_grad_() for x in given]
    return torch.autograd.grad(loss(func.vmap(f))(*map(stacked, given)), given)


def of_last(transform):
    return lambda f, *given: transform(lambda last: loss(f)(*given[:-1], last))(given[-1])


TRANSFORMS = {
    "grad": lambda f, *given: func.grad(loss(f), every(given))(*given),
    "vmap": lambda f, *given: func.vmap(f, 1)(*(stacked(x, 1) for x in given)),
    "vmap of one": lambda f, *given: func.vmap(lambda x: f(*given[:-1], x))(stacked(given[-1])),
    "vmap twice": lambda f, x, *rest: func.vmap(func.vmap(lambda x: f(x, *rest)))(
        stacked(stacked(x))
    ),
    "per sample": lambda f, x, *rest: func.vmap(
        lambda x: func.grad(loss(f), every((x, *rest)))(x, *rest)
    )(stacked(x)),
    "vmap, then backward": then_backward,
    "jvp": lambda f, *given: func.jvp(f, given, tangents(given)),
    "jvp of jvp": lambda f, *given: pushed(pushed(f))(*given),
    "grad of jvp": lambda f, *given: func.grad(loss(pushed(f)))(*given),
    "hessian": of_last(func.hessian),
    "jacrev twice": of_last(lambda f: func.jacrev(func.jacrev(f))),
    "dual": dual,
    "functionalize": lambda f, *given: func.functionalize(f)(*given),
    "vectorized jacobian": of_last(
        lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True)
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", TWINS)
def test_a_transform_gives_torchs_result(name, transform, device, monkeypatch):
    twin, run = TWINS[name], TRANSFORMS[transform]
    if transform not in ("functionalize", "vectorized jacobian"):
        monkeypatch.delattr(aten, "run")  # the kernels must do it
    given = twin.operands(device)
    assert_close(run(twin.jitted(), *given), run(twin.plain, *given))


@pytest.mark.parametrize("transform", ["per sample", "jvp"])
def test_derived_programs_compile(transform, target, device):
    twin, run = TWINS["add"], TRANSFORMS[transform]
    given = twin.operands("cuda" if target == "cuda" else "cpu")
    assert_close(run(twin.jitted(target=target), *given), run(twin.plain, *given))


def test_a_batch_norm_updates_each_members_statistics(device):
    @nc.jit(target=TARGET)
    def ours(x, mean, var):
        return nc.batch_norm(x, running_mean=mean, running_var=var)

    x, mean = randn(3, 5, 4, device=device), randn(3, 4, device=device)
    states = [(mean.clone(), mean.exp()) for _ in range(2)]
    theirs = func.vmap(lambda *given: F.batch_norm(*given, training=True))(x, *states[1])
    assert_close((func.vmap(ours)(x, *states[0]), states[0]), (theirs, states[1]))


def test_a_write_is_differentiated(device):
    def body(x, y):
        x *= y
        return x * x

    def transformed(f):
        return func.grad(lambda x, y: f(x.clone(), y).sum(), (0, 1))(*randn(2, 5, device=device))

    assert_close(transformed(nc.jit(body, target=TARGET)), transformed(body))


def test_tables_indices_and_seeds_can_be_mapped(device):
    f = nc.jit(lambda t, i, seed: nc.dropout(nc.rms_norm(t[i]), 0.5, seed), target=TARGET)
    given = randn(3, 5, 8, device=device), torch.tensor([[0, 4], [-1, 2], [3, 3]], device=device)
    given += (torch.arange(3, device=device)[:, None],)
    for axes in ((0, 0, 0), (None, 0, None), (0, None, None)):
        parts = [x if axis == 0 else x[0] for x, axis in zip(given, axes, strict=True)]
        pairs = list(zip(parts, axes, strict=True))
        each = [f(*(x[i] if axis == 0 else x for x, axis in pairs)) for i in range(3)]
        assert_close(func.vmap(f, axes)(*parts), torch.stack(each))


def test_transforms_compile(fresh, device):
    twin = TWINS["layer"]
    given, f = twin.operands(device), twin.jitted()
    run = torch.compile(TRANSFORMS["per sample"], backend="aot_eager", fullgraph=True)
    assert_close(run(f, *given), TRANSFORMS["per sample"](twin.plain, *given))
