"""Exported programs hold normc's operator, load anywhere, and decompose to torch's own ops."""

import copy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import normc as nc
import normc.torch as nt
from tests.support import channels_last, randn
from tests.torch.programs import TARGET, TWINS, Module
from tests.torch.twins import assert_twins, randomized

FIXTURE = Path(__file__).parent / "fixtures" / "exported_1.pt2"
either_way = pytest.mark.parametrize("strict", [False, True])


def ours(program):
    return [str(n.target) for n in program.graph.nodes if "normc" in str(n.target)]


def network():
    torch.manual_seed(0)
    norms = nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm(3)
    return randomized(nn.Sequential(nn.Conv2d(2, 4, 1), *norms, nn.RMSNorm(3)).double())


@either_way
@pytest.mark.parametrize("name", TWINS)
def test_a_function_exports_with_dynamic_shapes(name, strict, fresh, device):
    twin = TWINS[name]
    given = twin.operands(device)
    batched = [x.ndim == 3 for x in given]
    shapes = (tuple({0: Dim("batch", min=2)} if b else None for b in batched),)
    program = export(Module(twin.jitted()), tuple(given), dynamic_shapes=shapes, strict=strict)
    assert ours(program) == ["normc.call.default"]
    given = [torch.cat([x, x[:3] + 1]) if b else x for x, b in zip(given, batched, strict=True)]
    given = [x.requires_grad_() for x in given]
    decomposed = program.run_decompositions()
    assert not ours(decomposed) and ours(program.run_decompositions({}))
    for module in (program.module(), decomposed.module()):
        assert_twins(lambda *given, m=module: m(*given), twin.jitted(), *given)


@either_way
@pytest.mark.parametrize("training", [False, True])
def test_a_converted_model_exports(training, strict, fresh, device):
    model = network().to(device).train(training)
    x = randn(5, 2, 6, 3, dtype=torch.float64, device=device)
    shapes = ({0: Dim("batch", min=2), 2: Dim("height", min=2)},)
    converted = nt.convert(copy.deepcopy(model))
    program = export(converted, (x[:3, :, :4].clone(),), dynamic_shapes=shapes, strict=strict)
    assert len(ours(program)) == 5
    for module in (program.module(), program.run_decompositions().module()):
        module.load_state_dict(model.state_dict(), strict=False)
        results = [m(x) for m in (module, model)]
        assert_close(*results)
        assert_close(*[m.get_buffer("1.running_var") for m in (module, model)])
        weights = [m.get_parameter("0.weight") for m in (module, model)]
        assert_close(*map(torch.autograd.grad, (y.sin().sum() for y in results), weights))


@either_way
def test_a_size_may_depend_on_data(strict, fresh, device):
    def chosen(x, norm=nt.layer_norm):
        return norm(x[x[:, 0, 0] > 0].mT, (4,))

    x = randn(9, 4, 3, device=device)
    program = export(Module(chosen), (x,), strict=strict)
    assert ours(program)
    assert_close(program.module()(-x), chosen(-x, torch.layer_norm), check_stride=True)


@either_way
@pytest.mark.parametrize("layout", ["swizzled", "column_major_padded"])
def test_padded_scales_export_for_any_number_of_rows(layout, strict, fresh, device):
    function = nc.jit(lambda x: nc.quantize(x, "mxfp8", scale_layout=layout)[1], target=TARGET)
    example, shapes = (randn(5, 128, device=device),), (({0: Dim("rows")},),)
    program = export(Module(function), example, dynamic_shapes=shapes, strict=strict)
    for each, counts in ((program, (127, 128, 131)), (program.run_decompositions(), (6,))):
        module = each.module()
        for rows in counts:
            x = randn(rows, 128, device=device)
            assert_close(module(x).view(torch.uint8), function(x).view(torch.uint8))


def test_an_exported_program_runs_under_autocast(fresh, device):
    model, x = network()[:3].float().eval().to(device), randn(3, 2, 4, 3, device=device)
    module = export(nt.convert(copy.deepcopy(model)), (x,)).module()
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(module(x), model[1:](model[0](x).float()))


@either_way
def test_a_write_is_exported(strict, fresh, device):
    @nc.jit(target=TARGET)
    def store(cache, slots, x):
        nc.scatter(cache, slots, y := nc.rms_norm(x))
        return y

    cache, slots, x = randn(5, 4, device=device), torch.tensor([3, -1]), randn(2, 4, seed=1)
    given = slots.to(device), x.to(device)
    program = export(Module(store), (cache.clone(), *given), strict=strict)
    store(expected := cache.clone(), *given)
    for module in (program.module(), program.run_decompositions().module()):
        module(written := cache.clone(), *given)
        assert_close(written, expected)


def test_an_exported_program_can_be_transformed_and_compiled(graphs, device):
    twin = TWINS["layer"]
    x, *rest = twin.operands(device)
    module = export(Module(twin.jitted()), (x, *rest)).module(check_guards=False)

    def per_sample(f):
        return torch.vmap(torch.func.grad(lambda x: f(x, *rest).sin().sum()))(torch.stack([x, -x]))

    assert_close(per_sample(module), per_sample(twin.plain))
    assert_close(torch.compile(module, backend="normc")(x, *rest), twin.plain(x, *rest))
    assert ours(graphs[0]) == ["normc.region.default"]


def test_a_decomposed_program_stops_gradients_too(fresh, leaf):
    function, x = nc.jit(lambda x: x * nc.stop_gradient(x), target=TARGET), leaf(3, 4)
    program = export(Module(function), (x.detach(),))
    (gradient,) = torch.autograd.grad(program.run_decompositions().module()(x).sum(), x)
    assert_close(gradient, x)
    on_cpu = export(Module(nc.jit(function.function)), (x.detach().cpu(),))
    assert_close(torch.onnx.export(on_cpu, verbose=False)(x.detach().cpu())[0], x.cpu() ** 2)


def test_the_decomposition_keeps_a_layout(fresh, device):
    x = channels_last(randn(2, 4, 3, 3, device=device))
    norm = nt.GroupNorm(2, 4, activation="silu", device=device)
    y = export(norm, (x,)).run_decompositions().module()(x)
    assert_close(y, norm(x), check_stride=True)


LOAD = """
import sys, torch
x, y = torch.load(sys.argv[1] + "/tensors.pt")
torch.testing.assert_close(torch.export.load(sys.argv[1] + "/plain.pt2").module()(x), y)
assert "normc" not in sys.modules
import normc.torch
torch.testing.assert_close(torch.export.load(sys.argv[1] + "/fused.pt2").module()(x), y)
"""


def test_a_saved_program_loads_in_a_new_process(fresh, tmp_path):
    model, x = network().eval(), randn(3, 2, 4, 3, dtype=torch.float64)
    torch.save((x, model(x)), tmp_path / "tensors.pt")
    program = export(nt.convert(model), (x,))
    torch.export.save(program, tmp_path / "fused.pt2")
    torch.export.save(program.run_decompositions(), tmp_path / "plain.pt2")
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", LOAD, tmp_path], check=True, cwd=root)


def test_onnx_and_aotinductor_take_an_exported_program(fresh, tmp_path):
    model, x = network().float().eval(), randn(3, 2, 4, 3)
    expected, program = model(x), export(nt.convert(model), (x,))
    package = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/a.pt2")
    with zipfile.ZipFile(package) as files:
        sources = [files.read(name) for name in files.namelist() if name.endswith(".cpp")]
    assert sources and not any(b"normc::" in source for source in sources)
    assert_close(torch._inductor.aoti_load_package(package)(x), expected)
    assert_close(torch.onnx.export(program, verbose=False)(x)[0], expected)


def test_a_program_of_version_1_loads():
    """It holds each of `TWINS`, with a symbolic batch."""
    given = [x for twin in TWINS.values() for x in twin.operands("cpu")]
    expected = [twin.plain(*twin.operands("cpu")) for twin in TWINS.values()]
    assert_close(torch.export.load(FIXTURE).module()(*given), expected)
