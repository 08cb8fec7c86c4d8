"""What scripts, traces, quantizes or copies a model by its modules still works after `convert`."""

import copy
import io

import pytest
import torch
from torch import fx, nn, package
from torch.ao import quantization
from torch.fx.experimental.optimization import fuse
from torch.nn.utils import parametrize
from torch.testing import assert_close

import normc as nc
import normc.torch as nt
from normc.torch.functional import _ACTIVATIONS, activate
from tests.torch.library_norms import CastsBack, OneGroup
from tests.torch.twins import assert_twins, randomized

FLOAT32 = {"atol": 1e-5, "rtol": 1e-5}  # which `CastsBack` computes in
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture
def original(device):
    tracked = nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
    norms = nn.LayerNorm(3), nn.RMSNorm(3), nn.GroupNorm(2, 4), tracked, nn.BatchNorm1d(4)
    model = nn.Sequential(*norms, nn.BatchNorm1d(4, momentum=None), OneGroup(4), CastsBack(3))
    return randomized(model.to(device, torch.float64))


def classes(model):
    return [type(module) for module in model.modules()]


@pytest.mark.parametrize("tool", [torch.jit.script, fx.symbolic_trace])
def test_a_scripted_or_traced_model_trains_and_evaluates(tool, original, leaf):
    model = nt.convert(copy.deepcopy(original))
    before = classes(model)
    rewritten, x = tool(model), leaf(5, 4, 3)
    assert classes(model) == before
    for training in (True, False):
        results = [(m.train(training)(x), dict(m.state_dict())) for m in (rewritten, original)]
        assert_close(*results, **FLOAT32)


@pytest.mark.parametrize("activation", [*_ACTIVATIONS, nn.LeakyReLU(0.3)], ids=str)
def test_torchscript_has_each_activation(activation, leaf, device):
    norm, x = nt.RMSNorm(3, activation=activation).to(device, torch.float64), leaf(2, 3)
    assert_close(torch.jit.script(norm)(x), activate(torch.rms_norm(x, (3,)), activation))


@pytest.mark.parametrize("tool", [torch.jit.script, fx.symbolic_trace])
def test_each_kind_of_norm_keeps_its_activation(tool, leaf, device):
    sizes = {nt.LayerNorm: [3], nt.GroupNorm: [2, 4], nt.InstanceNorm1d: [4], nt.BatchNorm1d: [4]}
    for cls, given in sizes.items():
        model = nn.Sequential(cls(*given, activation="relu")).to(device, torch.float64)
        assert_close(tool(model)(x := leaf(2, 4, 3)), model(x))


def test_a_scripted_model_is_saved_without_normc(original, leaf):
    torch.jit.save(torch.jit.script(nt.convert(copy.deepcopy(original))), file := io.BytesIO())
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x := leaf(5, 4, 3)), original(x))


def test_torchscript_refuses_a_transformer_that_would_drop_an_activation():
    layer, x = (
        nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True).eval(),
        torch.ones(2, 3, 8),
    )
    with torch.no_grad():
        assert_close(torch.jit.script(nt.convert(copy.deepcopy(layer)))(x), layer(x))
    layer.norm2 = nt.LayerNorm(8, activation="relu")
    with pytest.raises(nc.NormcError, match="fast path would drop"):
        torch.jit.script(nn.Sequential(layer))


def test_torchscript_refuses_a_synchronized_norm():
    with pytest.raises(nc.NormcError, match="TorchScript"):
        torch.jit.script(nt.SyncBatchNorm(4))


def test_fx_runs_a_hook_and_a_subclasss_forward_once(leaf, device):
    class Doubles(nt.LayerNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(Doubles(3), nt.BatchNorm1d(3)).to(device, torch.float64).eval()
    model[1].register_forward_hook(lambda module, args, y: y + 1)
    assert_close(fx.symbolic_trace(model)(x := leaf(4, 3)), model(x))
    root = nt.LayerNorm(3, activation="relu").to(x)
    assert_close(fx.symbolic_trace(root)(x), root(x))


def convolutional():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.GroupNorm(2, 4)
    stubs = quantization.QuantStub(), quantization.DeQuantStub()
    return randomized(nn.Sequential(stubs[0], *layers, nn.BatchNorm2d(4), stubs[1]))


@pytest.mark.parametrize("training", [False, True], ids=["static", "qat"])
def test_quantization_gives_what_it_gave_before(training):
    x, results = torch.randn(4, 2, 3, 3), []
    for model in (convolutional(), nt.convert(convolutional())):
        fuse_modules = quantization.fuse_modules_qat if training else quantization.fuse_modules
        model = fuse_modules(model.train(training), [["1", "2", "3"]])
        default = (
            quantization.get_default_qat_qconfig if training else quantization.get_default_qconfig
        )
        model.qconfig = default(torch.backends.quantized.engine)
        model = (quantization.prepare_qat if training else quantization.prepare)(model)
        model(x)
        model = quantization.convert(model.eval())
        results.append((classes(model), model(x).tolist()))
    assert results[0] == results[1]


def test_fx_folds_a_batch_norm_after_revert():
    model, x = nt.convert(convolutional()[1:3].eval()), torch.randn(2, 2, 3, 3)
    assert_close(fuse(model)(x), y := model(x))
    folded = fuse(nt.revert(model))
    assert sum(node.op == "call_module" for node in folded.graph.nodes) == 1
    assert_close(folded(x), y)


def test_revert_undoes_convert(original, leaf):
    parametrize.register_parametrization(original[0], "weight", nn.Softplus())
    model = nt.revert(nt.convert(copy.deepcopy(original)))
    assert classes(model[1:]) == classes(original[1:])
    assert parametrize.type_before_parametrizations(model[0]) is nn.LayerNorm
    assert [vars(m).keys() for m in model] == [vars(m).keys() for m in original]
    assert_twins(model, original, leaf(5, 4, 3))


def test_revert_changes_nothing_if_it_would_drop_an_activation():
    model = nn.Sequential(nt.LayerNorm(3), nt.LayerNorm(3, activation="relu"))
    with pytest.raises(nc.NormcError, match="1: got a LayerNorm with activation='relu'"):
        nt.revert(model)
    assert type(model[0]) is nt.LayerNorm


def test_a_replica_reads_its_own_parameters(original, leaf):
    x = leaf(5, 4, 3)
    for norm in (original[0], original[-1]):
        replicas = [
            m._replicate_for_data_parallel() for m in (nt.convert(copy.deepcopy(norm)), norm)
        ]
        for replica in replicas:
            for name, parameter in norm.named_parameters():
                setattr(replica, name, 2 * parameter)
        assert_close(replicas[0](x), replicas[1](x), **FLOAT32)


def test_a_converted_model_goes_into_a_package(original, leaf):
    with package.PackageExporter(file := io.BytesIO()) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "model.pkl", model := nt.convert(copy.deepcopy(original)))
    loaded = package.PackageImporter(io.BytesIO(file.getvalue())).load_pickle("model", "model.pkl")
    assert classes(loaded) == classes(model)
    assert_close(loaded(x := leaf(5, 4, 3)), original(x), **FLOAT32)
