"""A model computes the same after `convert`, and after torch's tools have handled it."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.ao.nn import quantized
from torch.ao.quantization import fuse_modules
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval, parametrize
from torch.optim.swa_utils import update_bn
from torch.testing import assert_close
from torch.utils.mkldnn import to_mkldnn

import normc as nc
import normc.torch as nt
from tests.torch.twins import assert_twins, randomized

SYNCHRONIZERS = pytest.mark.parametrize("library", [nn, nt], ids=["torch", "normc"])


class Applies(nn.BatchNorm1d):
    """A subclass that applies an activation itself."""

    def __init__(self, channels):
        super().__init__(channels)
        self.activation = nn.GELU()

    def forward(self, x):
        return self.activation(super().forward(x))


class Bare(nn.BatchNorm1d):
    pass


class Frozen(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var)


class Tagged(torch.Tensor):
    pass


@pytest.fixture
def ready(device):
    return lambda *modules: randomized(nn.Sequential(*modules).to(device, torch.float64))


def parametrized(norm):
    return parametrize.register_parametrization(norm, "weight", nn.Softplus())


@SYNCHRONIZERS
@pytest.mark.parametrize("activation", ["relu", nn.ReLU()], ids=["name", "module"])
def test_synchronizing_keeps_an_activation(library, activation, ready, leaf):
    model = ready(nt.BatchNorm1d(4, activation=activation))
    model = library.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    model = library.SyncBatchNorm.convert_sync_batchnorm(model)
    assert isinstance(model[0], nn.SyncBatchNorm)
    assert_twins(model, ready(nn.BatchNorm1d(4), nn.ReLU()), leaf(5, 4))


@pytest.mark.parametrize("padded", [False, True])
def test_a_transformers_fast_path_keeps_an_activation(padded, leaf, ready, device):
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
    layer.norm2 = nt.LayerNorm(8, activation="relu")
    encoder, x = ready(nn.TransformerEncoder(layer, 2))[0].eval(), leaf(2, 3, 8)
    mask = torch.tensor([[False] * 3, [False, False, padded]], device=device)
    slow = encoder(x, src_key_padding_mask=mask if padded else None)
    with torch.no_grad():
        fast = encoder(x, src_key_padding_mask=mask if padded else None)
    assert_close(fast[~mask], slow[~mask])
    assert fast.min() == 0


@pytest.mark.parametrize(
    "tool",
    [
        lambda norm: fuse_conv_bn_eval(nn.Conv2d(4, 4, 1).eval(), norm),
        lambda norm: fuse_linear_bn_eval(nn.Linear(4, 4).eval(), norm),
        to_mkldnn,
    ],
)
def test_a_tool_that_would_drop_an_activation_is_stopped(tool):
    with pytest.raises(nc.NormcError, match="activation='relu', which it would drop"):
        tool(nt.BatchNorm2d(4, activation="relu").eval())


@pytest.mark.parametrize("name", ["LayerNorm", "GroupNorm", "InstanceNorm2d", "BatchNorm2d"])
def test_quantizing_a_norm_with_an_activation_is_stopped(name):
    norm = getattr(nt, name)(*[4] * (2 if name == "GroupNorm" else 1), activation="relu")
    norm.activation_post_process = SimpleNamespace(calculate_qparams=lambda: (1.0, 0))
    with pytest.raises(nc.NormcError, match="activation='relu', which it would drop"):
        getattr(quantized, name).from_float(norm)


def test_a_norm_with_no_activation_folds_into_a_convolution(ready, leaf):
    model, x = ready(nn.Conv1d(4, 4, 1), nt.BatchNorm1d(4)).eval(), leaf(2, 4, 3)
    assert_close(fuse_conv_bn_eval(*model)(x), model(x))


def test_fusing_by_type_refuses_an_activation():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nt.BatchNorm2d(4, activation="relu")).eval()
    with pytest.raises(nc.NormcError, match="activation='relu', which torch's class would drop"):
        fuse_modules(model, [["0", "1"]])


@pytest.mark.parametrize("tool", ["update_bn", "replace_all"])
def test_tools_that_change_statistics_keep_an_activation(tool, ready, leaf):
    models = ready(nt.BatchNorm1d(4, activation="relu")), ready(nn.BatchNorm1d(4), nn.ReLU())
    batches = [leaf(5, 4), leaf(5, 4)]
    for model in models:
        if tool == "update_bn":
            update_bn(batches, model)
        else:
            torch.func.replace_all_batch_norm_modules_(model)
    assert_twins(*[model.eval() for model in models], leaf(5, 4))


def test_an_activation_that_is_assigned_later_is_kept_too(ready, leaf):
    model = ready(nt.BatchNorm1d(4))
    model[0].activation = "tanh"
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert_twins(model, ready(nn.BatchNorm1d(4), nn.Tanh()), leaf(5, 4))
    model[0].activation = None
    assert not [*model[0].children()]


@pytest.mark.parametrize("convert", [nt.convert, nt.SyncBatchNorm.convert_sync_batchnorm])
@pytest.mark.parametrize("activation", [nn.GELU(), "relu", F.hardtanh])
def test_convert_does_not_apply_an_attribute_called_activation(convert, activation, ready, leaf):
    original = ready(nn.BatchNorm1d(4), nn.BatchNorm1d(4))
    original[0].activation = activation
    model = convert(copy.deepcopy(original))
    assert not hasattr(model[1], "activation")
    model[1].activation = activation
    assert_twins(pickle.loads(pickle.dumps(model)), original, leaf(5, 4))


def test_a_registered_class_may_name_an_activation(ready, leaf):
    class Theirs(nn.LayerNorm):
        pass

    @nt.register(Theirs)
    class Ours(nt.LayerNorm):
        activation = "relu"

    assert_twins(nt.convert(ready(Theirs(4))), ready(nn.LayerNorm(4), nn.ReLU()), leaf(5, 4))


def test_a_converted_module_is_still_an_instance_of_its_class():
    arguments = {"GroupNorm": (2, 4)}
    for name in (name for name in nt.__all__ if "Norm" in name):
        module = nt.convert(getattr(nn, name)(*arguments.get(name, (4,))))
        assert type(module) is getattr(nt, name) and isinstance(module, getattr(nn, name))


def test_a_tensor_subclass_stays_one(ready, leaf):
    norms = nn.LayerNorm(3), nn.RMSNorm(3), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4)
    original = ready(*norms, nn.BatchNorm1d(4, momentum=None), nn.SyncBatchNorm(4))
    model, x = nt.convert(copy.deepcopy(original)), leaf(2, 4, 3).as_subclass(Tagged)
    y = model(x)
    assert type(y) is Tagged
    assert_close((y, model.state_dict()), (original(x), original.state_dict()))


def test_a_subclass_that_redefines_a_norm_is_obeyed(leaf):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, op, types, args=(), kwargs=None):
            result = super().__torch_function__(op, types, args, kwargs)
            return result * 2 if op is F.layer_norm else result

    x, weight = leaf(2, 4), leaf(4)
    y = nt.layer_norm(x, (4,), weight.as_subclass(Doubling), activation="tanh")
    assert_close(y, torch.tanh(2 * F.layer_norm(x, (4,), weight)))


def test_convert_keeps_an_instances_forward_and_parametrizations(ready, leaf):
    def build():
        model = ready(nn.LayerNorm(4), parametrized(nn.LayerNorm(4)), nn.LayerNorm(4))
        model[0].forward = lambda x, inner=model[0].forward: inner(x).sin()
        return model

    models = nt.convert(build()), build()
    for model in models:
        parametrized(model[2])
    assert_twins(*models, leaf(5, 4))


@pytest.mark.parametrize(
    "make",
    [Bare, Applies, lambda n: parametrized(nn.BatchNorm1d(n)), lambda n: parametrized(Bare(n))],
)
def test_a_subclass_is_synchronized_and_keeps_its_meaning(make, ready, leaf):
    original, model = ready(make(4)), nt.SyncBatchNorm.convert_sync_batchnorm(ready(make(4)))
    assert isinstance(model[0], nt.SyncBatchNorm)
    assert_twins(copy.deepcopy(model), copy.deepcopy(original), leaf(5, 4))
    if parametrize.is_parametrized(model[0]):
        for each in (model, original):
            parametrize.remove_parametrizations(each[0], "weight")
    loaded = pickle.loads(pickle.dumps(model))
    assert isinstance(loaded[0], nt.SyncBatchNorm)
    assert_twins(loaded, original, leaf(5, 4))


@pytest.mark.parametrize(
    ("norm", "message"), [(Frozen(4), "1: got a Frozen"), (nn.LazyBatchNorm1d(), "1: got a lazy")]
)
def test_a_norm_that_cannot_be_synchronized_is_named(norm, message):
    model = nn.Sequential(nn.BatchNorm1d(4), norm)
    with pytest.raises(nc.NormcError, match=message):
        nt.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm1d


def test_modules_that_an_earlier_release_pickled_give_their_results(device):
    path = Path(__file__).parent / "fixtures" / "modules.pt"
    stored = torch.load(path, map_location=device, weights_only=False)
    modules, x = stored["modules"], stored["x"]
    assert len(modules) == 8
    assert_close({name: module(x) for name, module in modules.items()}, stored["results"])
    modules = nn.SyncBatchNorm.convert_sync_batchnorm(modules)
    assert_close({name: module(x) for name, module in modules.items()}, stored["results"])


UNTOUCHED = """
import sys, torch
from torch.nn.modules import module
from torch.nn.parallel import DistributedDataParallel

def state():
    hooks = {name: dict(x) for name, x in vars(module).items() if name.endswith("_hooks")}
    return hooks, dict(vars(DistributedDataParallel))

before = state()
import normc.torch as nt
nt.convert(torch.nn.BatchNorm1d(4)), nt.LayerNorm(4, activation="relu"), nt.report()
assert state() == before and "torch._dynamo" not in sys.modules

stored = torch.load(sys.argv[1], weights_only=False)
assert torch.nn.SyncBatchNorm.convert_sync_batchnorm(stored).activation == "relu"
"""


def test_torch_is_left_as_it_is_until_a_module_needs_a_hook(tmp_path):
    torch.save(nt.BatchNorm1d(4, activation="relu"), path := tmp_path / "norm.pt")
    command = [sys.executable, "-c", UNTOUCHED, path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
