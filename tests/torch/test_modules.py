"""The drop-in modules and functions, `convert`, and bias + activation."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import normc as nc
import normc.torch as nt
from tests.support import channels_last
from tests.torch.twins import assert_twins, compiled, randomized

TRACKED = {"affine": True, "track_running_stats": True}
CASES = [
    ("LayerNorm", ((3, 8),), {"bias": False}, (2, 3, 8)),
    ("RMSNorm", (8,), {}, (2, 3, 8)),
    ("GroupNorm", (2, 4), {}, (2, 4, 3, 3)),
    ("InstanceNorm1d", (4,), {}, (4, 5)),
    ("InstanceNorm2d", (4,), TRACKED, (2, 4, 3, 3)),
    ("InstanceNorm3d", (4,), {"affine": True}, (2, 4, 2, 3, 3)),
    ("BatchNorm1d", (4,), {"momentum": None}, (5, 4)),
    ("BatchNorm2d", (4,), {}, (2, 4, 3, 3)),
    ("BatchNorm3d", (4,), {"track_running_stats": False}, (2, 4, 2, 3, 3)),
]
every_module = pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])


def pair(case, device, dtype=torch.float64, **ours):
    name, args, keywords, _ = case
    keywords = {**keywords, "device": device, "dtype": dtype}
    original = randomized(getattr(nn, name)(*args, **keywords))
    module = getattr(nt, name)(*args, **keywords, **ours)
    module.load_state_dict(original.state_dict())
    return module, original


@every_module
def test_a_module_trains_and_evaluates_as_torchs(case, leaf, device):
    module, original = pair(case, device)
    for training in (True, True, False):
        assert_twins(module.train(training), original.train(training), leaf(*case[3]))


@every_module
def test_a_module_compiles_with_no_graph_break(case, leaf, device, fresh):
    module, original = pair(case, device)
    twin = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_twins(twin, original, leaf(*case[3]))


@every_module
def test_under_autocast_the_dtype_is_torchs(case, leaf, device):
    module, original = pair(case, device, torch.float32)
    x = leaf(*case[3], dtype=torch.bfloat16)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        assert module(x).dtype is original(x).dtype


def test_a_compiled_module_follows_its_eps_and_activation(leaf, device, fresh):
    module, original = pair(CASES[0], device, activation="relu")
    twin, x = torch.compile(module, backend="eager", fullgraph=True), leaf(2, 3, 8)
    torch.testing.assert_close(twin(x), original(x).relu())
    module.eps = original.eps = 0.5
    torch.testing.assert_close(twin(x), original(x).relu())
    module.activation = None
    torch.testing.assert_close(twin(x), original(x))


def test_inductor_compiles_a_converted_model(leaf, device, fresh):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.GroupNorm(2, 4))
    model = randomized(model.to(device, torch.float64))
    twin = torch.compile(nt.convert(copy.deepcopy(model)), fullgraph=True)
    assert_twins(twin, model, leaf(3, 4))


def test_the_backend_fuses_a_modules_neighbours(leaf, device, graphs):
    module, original = pair(CASES[2], device, activation="silu")
    x, r = leaf(2, 4, 3, 3), leaf(2, 4, 3, 3)
    assert_twins(compiled(lambda x, r: module(x + r)), lambda x, r: F.silu(original(x + r)), x, r)
    assert [norm.fused for norm in nt.report()] == [("add", "group_norm")]


@pytest.mark.parametrize(
    ("activation", "plain"),
    [("gelu_tanh", nn.GELU("tanh")), ("elu", nn.ELU()), (nn.LeakyReLU(0.2), nn.LeakyReLU(0.2))],
)
def test_an_activation_follows_the_norm(activation, plain, leaf, device):
    module, original = pair(CASES[2], device, activation=activation)
    assert_twins(module, nn.Sequential(original, plain), leaf(2, 4, 3, 3))
    assert module.state_dict().keys() == original.state_dict().keys()


def test_channels_last_stays_and_other_strides_become_eagers(leaf, device):
    module, original = pair(CASES[2], device)
    x = leaf(2, 4, 3, 3).detach()
    assert module(channels_last(x)).stride() == channels_last(x).stride()
    assert_twins(module, original, x.transpose(2, 3))


def test_rms_norm_has_torchs_default_eps(device):
    x = torch.full((2, 8), 0.01, dtype=torch.bfloat16, device=device)
    torch.testing.assert_close(nt.rms_norm(x, (8,)), F.rms_norm(x, (8,)))


def test_a_module_pickles_and_copies(leaf, device):
    module, _ = pair(CASES[2], device, activation="silu")
    for twin in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        assert_twins(twin, module, leaf(2, 4, 3, 3))
        assert "activation='silu'" in repr(twin)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nt.LayerNorm(3, activation="swish"), "activation: got 'swish'"),
        (lambda x: nt.layer_norm(x, (3,)), "normalized_shape"),
        (lambda x: nt.group_norm(x, 3), "groups=3"),
        (lambda x: nt.group_norm(x[:1], 4), "more than 1 value"),
        (lambda x: nt.batch_norm(x[:1], None, None, training=True), "more than 1 value"),
        (lambda x: nt.dense_bias_act(x, x, x[0]), "bias: got the shape"),
        (lambda x: nt.conv_bias_act(x, x), "weight: got the shape"),
        (lambda x: nt.SyncBatchNorm(3)(x), "3 channels"),
        (nt.convert, "model: got Tensor"),
        (lambda x: nt.register(int)(nt.LayerNorm), "original: got"),
    ],
)
def test_a_bad_argument_is_named(call, message, device):
    with pytest.raises(nc.NormcError, match=message):
        call(torch.ones(2, 4, device=device))


@pytest.mark.parametrize("name", ["BatchNorm1d", "SyncBatchNorm"])
@pytest.mark.parametrize(("eps", "training"), [(-1, True), (-1.0, False), (0, True), (0.0, True)])
def test_batch_norm_refuses_the_eps_that_torch_does(name, eps, training, leaf, device):
    module = getattr(nt, name)(4, eps=eps, device=device).train(training)
    with pytest.raises(ValueError, match="eps: got"):
        module(leaf(3, 4, dtype=torch.float32))
    assert module.running_var.tolist() == [1] * 4


def test_convert_keeps_parameters_and_hooks(leaf, device):
    class Permuting(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.mT).mT

    model = nn.Sequential(nn.GroupNorm(2, 4), Permuting(3)).to(device, torch.float64)
    original, weight, calls = copy.deepcopy(model), model[0].weight, []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    assert nt.convert(model) is model
    assert [type(module) for module in model] == [nt.GroupNorm, Permuting]
    assert_twins(model, original, leaf(2, 4, 3, 3))
    assert model[0].weight is weight and calls == [1]


def test_convert_takes_registered_classes():
    class Theirs(nn.Module):
        pass

    @nt.register(Theirs)
    class Ours(Theirs):
        pass

    assert type(nt.convert(Theirs())) is Ours


@pytest.mark.parametrize(
    ("ours", "plain", "shapes"),
    [
        (nt.dense_bias_act, F.linear, [(2, 3, 4), (5, 4), (5,)]),
        (nt.conv_bias_act, F.conv2d, [(2, 2, 3, 3), (3, 2, 2, 2), (3,)]),
    ],
)
def test_bias_and_activation_have_second_derivatives(ours, plain, shapes, leaf):
    def fused(*args):
        return ours(*args, activation="silu")

    inputs = [leaf(*shape) for shape in shapes]
    assert_twins(fused, lambda *args: F.silu(plain(*args)), *inputs)
    assert torch.autograd.gradgradcheck(fused, inputs, fast_mode=True, nondet_tol=1e-12)
