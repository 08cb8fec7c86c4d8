"""The backend reads a call as torch does however it is spelled, or leaves it to Inductor."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import normc.torch
from tests.torch.twins import assert_twins, compiled, observe, randomized, wide_strides

pytestmark = pytest.mark.usefixtures("graphs")


def assert_each(cases, *inputs):
    """Compiles all the cases as one graph, since each graph costs Dynamo a second."""

    def function(*inputs):
        return [case(*inputs) for case in cases]

    (got, rest), (wanted, others) = observe(compiled(function), *inputs), observe(function, *inputs)
    for i, (a, b) in enumerate(zip(got, wanted, strict=True)):
        torch.testing.assert_close(a, b, msg=lambda text, i=i: f"case {i}: {text}")
        assert wide_strides(a) == wide_strides(b), i
    torch.testing.assert_close(rest, others)
    return [norm.reason or " ".join(norm.fused) for norm in normc.torch.report()]


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def after_norm(step):
    return lambda x, r: step(norm(x), r)


# Each step follows a norm, with the ops that must join it.
NEIGHBOURS = [
    (lambda y, r: F.elu_(y, 1.5), "elu"),
    (lambda y, r: F.elu_(y, 1.5, 1, 1), "elu"),
    (lambda y, r: F.elu_(y, 1.5, 2.0), ""),
    (lambda y, r: F.elu_(y, input_scale=2.0), ""),
    (lambda y, r: F.elu(y, 1.5, True), "elu"),
    (lambda y, r: F.elu(inplace=True, alpha=0.5, input=y), "elu"),
    (lambda y, r: F.leaky_relu_(y, 0.3), "leaky_relu"),
    (lambda y, r: F.leaky_relu_(y), "leaky_relu"),
    (lambda y, r: F.gelu(approximate="tanh", input=y), "gelu"),
    (lambda y, r: F.softplus(y, 1.0, 20.0), "softplus"),
    (lambda y, r: F.softplus(y, 2.0), ""),
    (lambda y, r: F.softplus(y, threshold=0.5), ""),
    (lambda y, r: torch.relu_(input=y), "relu"),
    (lambda y, r: torch.tanh(x=y), "tanh"),
    (lambda y, r: torch.sub(other=y, input=r), "sub"),
    (lambda y, r: torch.sub(x2=y, x1=r), "sub"),
    (lambda y, r: y.add(r, alpha=1), "add"),
    (lambda y, r: y.sub_(r, alpha=3), ""),
    (lambda y, r: y.div(other=0.5), "div"),
    (lambda y, r: y.div(0.5, rounding_mode="floor"), ""),
    (lambda y, r: y.div_(1, rounding_mode="trunc"), ""),
    (lambda y, r: 1 - y, "sub"),
    (lambda y, r: 2**y, "pow"),
    (lambda y, r: torch.pow(exponent=2, input=y), "pow"),
    (lambda y, r: torch.transpose(input=y, dim0=0, dim1=1) + r, "transpose add"),
    (lambda y, r: y.transpose(dim1=-1, dim0=0) + r, "transpose add"),
    (lambda y, r: torch.permute(dims=(1, 2, 0), input=y) + r, "permute add"),
    (lambda y, r: y.permute(2, 0, 1) + r, "permute add"),
    (lambda y, r: torch.reshape(shape=(16, 4), a=y).relu(), "reshape relu"),
    (lambda y, r: y.to(dtype=torch.float64, copy=True), "to"),
    (lambda y, r: y[None].to(memory_format=torch.channels_last).relu(), ""),
    (lambda y, r: y[None].contiguous(memory_format=torch.channels_last).relu(), ""),
    (lambda y, r: torch.dropout(train=False, p=0.5, input=y).relu(), "relu"),
    (lambda y, r: F.dropout(y, 1.0), "dropout"),
    (lambda y, r: y.detach().view(torch.int64).sign() * r, ""),
]


def test_neighbours(leaf):
    cases = [after_norm(step) for step, _ in NEIGHBOURS]
    fused = assert_each(cases, leaf(4, 4, 4), leaf(4, 4, 4))
    assert [ops.removeprefix("layer_norm").strip() for ops in fused] == [n[1] for n in NEIGHBOURS]


def test_norms(leaf):
    def state(w):
        return w.detach().clone(), w.detach().exp()

    def by_keyword(x, w, b):
        mean, var = state(w)
        y = torch.batch_norm(
            running_mean=mean, running_var=var, input=x, bias=b, weight=w, eps=0.1, momentum=0.3,
            training=True, cudnn_enabled=False,
        )  # fmt: skip
        return y * var + mean  # as updated

    def through_a_view(x, w, b):
        mean, var = state(w)
        column = mean[:, None]
        return F.batch_norm(x, mean, var, training=True) - column

    cases = [
        lambda x, w, b: torch.layer_norm(x, [4], w, b, 0.1, False),
        lambda x, w, b: F.layer_norm(bias=b, eps=0.1, normalized_shape=(4,), input=x),
        lambda x, w, b: torch.rms_norm(x, [4], eps=0.1, weight=w),
        lambda x, w, b: F.rms_norm(x, (4, 4)),
        lambda x, w, b: torch.group_norm(x, 2, w, b, 0.1, False),
        lambda x, w, b: F.group_norm(x, bias=b, weight=w, num_groups=2),
        lambda x, w, b: torch.batch_norm(x, w, b, *state(w), False, 0.3, 0.1, False),
        lambda x, w, b: F.batch_norm(x, *state(w), w, b),
        lambda x, w, b: torch.instance_norm(x, w, b, *state(w), True, 0.3, 0.1, False),
        lambda x, w, b: F.instance_norm(x, *state(w), w, b, use_input_stats=False),
        by_keyword,
        through_a_view,
    ]
    fused = assert_each(cases, leaf(4, 4, 4), leaf(4), leaf(4))
    kinds = ["layer", "rms", "group", "batch", "instance", "batch"]
    assert fused == [f"{kind}_norm" for kind in kinds for _ in range(2)]


def scaled(x, spread):
    return x * torch.rsqrt(spread + 0.1)


def centered(x):
    return x - x.mean(-1, True)


def test_norms_by_hand(leaf):
    taken = [
        lambda x: scaled(x, torch.mean(a=x * x, axis=-1, keepdims=True)),
        lambda x: scaled(x, torch.pow(exponent=2, input=x).mean([0, 1], True, dtype=None)),
        lambda x: scaled(centered(x), x.var(-1, False, True)),
        lambda x: scaled(centered(x), torch.var(input=x, axis=1, correction=0, keepdim=True)),
        lambda x: torch.div(other=torch.sqrt(x=x.square().mean(1, True) + 0.1), input=x),
    ]
    left = [
        lambda x: scaled(x, x.square().mean(-1)),
        lambda x: scaled(x, x.square().mean(-1, True, dtype=torch.float16)),
        lambda x: scaled(x - x.mean(-1, True, dtype=torch.float16), x.var(-1, False, True)),
        lambda x: scaled(centered(x), x.var(-1, True, True)),
        lambda x: scaled(centered(x), x.var(-1, correction=2, keepdim=True)),
        lambda x: scaled(centered(x), x.var(False)),
        lambda x: scaled(x.sub(x.mean(-1, True), alpha=2), x.var(-1, False, True)),
        lambda x: x * x.square().mean(-1, True).add(0.1, alpha=3).rsqrt(),
        lambda x: x.div((x.square().mean(-1, True) + 0.1).sqrt(), rounding_mode="floor"),
        lambda x: scaled(y := x[0, 0], y.square().mean(0, True)),
    ]
    assert assert_each([*taken, *left], leaf(4, 4)) == ["hand_written_norm"] * len(taken)


def writes_by_keyword(x, r):
    h = x.sin()
    y = h + r
    torch.relu_(x=h)
    return norm(y) + h


def writes_to_out(x, r):
    y = norm(x.detach())
    out = torch.empty_like(y)
    torch.add(y, r.detach(), out=out)
    return out


def writes_under_no_grad(x, r):
    h = x * 2
    with torch.no_grad():
        h.add_(r)
        y = norm(h)
    return h * y


def renormalizes_an_embedding(x, r):
    table = r.detach().clone()
    y = table + x
    rows = F.embedding(torch.arange(4, device=x.device), table, max_norm=0.5)
    return norm(y) + rows


def makes_a_convolutions_bias(x, r):
    bias = x[0] + r[0]
    y = F.conv1d(x, r[..., None], bias=bias)
    return y @ norm(bias)


def test_writes(leaf):
    cases = [
        writes_by_keyword,
        writes_to_out,
        writes_under_no_grad,
        renormalizes_an_embedding,
        makes_a_convolutions_bias,
    ]
    assert all("layer_norm" in fused for fused in assert_each(cases, leaf(4, 4), leaf(4, 4)))


def test_what_follows_a_changed_layout(leaf):
    def writes_through_a_cast(x):
        y = F.instance_norm(x)
        y.to(memory_format=torch.contiguous_format).mul_(2)
        return y.sum((0, 1, 2))

    cases = [
        lambda x: F.instance_norm(x).view(size=(2, -1)).sum(0),
        lambda x: F.instance_norm(x).view(2, -1).sum(0),
        lambda x: F.instance_norm(x).view(-1).sum(),
        lambda x: F.instance_norm(x).detach().view(x.dtype).sum((0, 1, 2)),
        writes_through_a_cast,
    ]
    assert assert_each(cases, leaf(2, 4, 3, 3, last=True)) == ["instance_norm"] * len(cases)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_modules_changed_settings_are_honoured(leaf, device, dynamic):
    model = randomized(nn.Sequential(nn.BatchNorm1d(4), nn.LeakyReLU()).to(device, torch.float64))
    twin = compiled(other := copy.deepcopy(model), dynamic=dynamic, fullgraph=False)
    changes = [{}, {"momentum": 0.5}, {"momentum": 0.9}, {"eps": 0.5}, {"training": False}]
    for change in changes:
        vars(model[0]).update(change)
        vars(other[0]).update(change)
        assert_twins(twin, model, leaf(6, 4))
    assert all(norm.reason is None for norm in normc.torch.report())
    for training, eps in ((True, 0.0), (False, -1.0)):
        other[0].training, other[0].eps = training, eps
        with pytest.raises(Exception, match="eps must be"):  # Dynamo wraps eager's ValueError
            twin(leaf(6, 4))


def test_a_norm_by_hand_has_the_range_of_its_var(leaf):
    def by_var(x):
        return scaled(centered(x), x.var(-1, False, True))

    x = (leaf(2, 4096).detach() * 1e18).requires_grad_()
    assert assert_each([by_var], x) == ["hand_written_norm"]
