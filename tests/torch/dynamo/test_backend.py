"""The torch.compile backend on small functions: what it fuses, and that nothing else changes."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import normc as nc
import normc.torch
from normc.api.function import Function
from normc.torch.dynamo import inductor
from tests.torch.twins import OPTIONS, assert_twins, compiled, randomized

pytestmark = pytest.mark.usefixtures("graphs")


def check(function, *inputs, **keywords):
    """Compares with eager, and returns what each norm fused with."""
    assert_twins(compiled(copy.deepcopy(function), **keywords), function, *inputs)
    return [norm.reason or " ".join(norm.fused) for norm in normc.torch.report()]


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def add_norm(x, r, w):
    h = x + r
    return F.rms_norm(h, (8,), w), h


def modulated(x, r, w):
    shift, scale = r[:, 0], r[:, 1]
    return norm(x) * (1 + scale[:, None]) + shift[:, None]


def llama(x, r, w):
    return w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def spelled_out(x, r, w):
    centered = x - x.mean(-1, keepdim=True)
    return centered / torch.sqrt(x.var(-1, keepdim=True, unbiased=False) + 1e-5) * w


def unbiased(x, r, w):
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, keepdim=True) + 1e-5)


def in_place(x, r, w):
    y = norm(x)
    y += r
    F.relu(y, True)
    return F.dropout(y, 0.0) / 1.0


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (add_norm, ["add rms_norm"]),
        (modulated, ["layer_norm add mul add"]),
        (llama, ["hand_written_norm mul"]),
        (spelled_out, ["hand_written_norm mul"]),
        (unbiased, []),
        (in_place, ["layer_norm add relu truediv"]),
        (lambda x, r, w: norm(x) * F.silu(r), ["layer_norm silu mul"]),
        (lambda x, r, w: norm(norm(x) + r), ["layer_norm add layer_norm"] * 2),
        (lambda x, r, w: norm(x.view(2, 3, 2, 4)).flatten(2) + r, ["layer_norm flatten add"]),
        (lambda x, r, w: torch.add(norm(x), r, alpha=2), ["layer_norm"]),
        (lambda x, r, w: F.normalize(x), ["normalize"]),
    ],
)
def test_a_norm_takes_in_its_neighbours(leaf, function, fused):
    assert check(function, leaf(2, 3, 8), leaf(2, 3, 8), leaf(8)) == fused


def writes_between(x, r):
    h = x * 2
    y = h + r
    h.mul_(3)
    return norm(y), h


def writes_to_an_input(x, r):
    r = r.detach()
    r += norm(x).detach()
    return norm(r + x)


def writes_through_a_view(x, r):
    y = norm(x)
    y[0].zero_()
    return y.relu()


def overwrites_what_a_region_saves(x, r):
    h = x + r
    y = norm(h * 2).relu() + 1
    h.add_(1)
    return y, h


def switches_grad_mode(x, r):
    y = norm(x)
    with torch.no_grad():
        z = y * r
    return y + z


def feeds_itself_through_a_matmul(x, r):
    y = norm(x)
    return y + y @ r.T @ r


@pytest.mark.parametrize(
    "function",
    [
        writes_between,
        writes_to_an_input,
        writes_through_a_view,
        overwrites_what_a_region_saves,
        switches_grad_mode,
        feeds_itself_through_a_matmul,
    ],
)
def test_writes_and_modes_keep_their_order(leaf, function):
    assert all("layer_norm" in fused for fused in check(function, leaf(4, 8), leaf(4, 8)))


def test_a_tensor_that_is_reshaped_in_place_stays_out_of_regions(leaf):
    def function(x):
        return norm(x).relu().clone().t_() + 1, (norm(x * 2) + 1).unsqueeze_(0), norm(x).t_()

    reason = "the model reshapes one of its tensors in place"
    assert check(function, leaf(8, 8)) == ["layer_norm relu", "mul layer_norm", reason]


def test_outputs_alias_as_in_eager(leaf):
    def function(x):
        y = norm(x)
        return y, y.view(-1), y / 1.0

    y, view, other = compiled(function)(leaf(4, 8))
    assert y.data_ptr() == view.data_ptr() != other.data_ptr()


def viewed_and_written(x):
    y = F.instance_norm(x)
    y.view(2, -1).mul_(2)
    return y


def across_a_break(x):
    y = F.instance_norm(x)
    torch._dynamo.graph_break()
    return y.view(-1)


@pytest.mark.parametrize(
    "function",
    [
        F.instance_norm,
        lambda x: F.instance_norm(x).view(2, -1),
        lambda x: F.instance_norm(x).view(2, -1).sum(0),
        lambda x: F.instance_norm(x).as_strided((5,), (3,)),
        lambda x: F.conv2d(F.instance_norm(x), x.new_ones(3, 4, 1, 1)),
        lambda x: F.group_norm(F.max_pool2d(F.instance_norm(x), 2), 2),
        lambda x: norm(x).transpose(1, 2),
        viewed_and_written,
        across_a_break,
    ],
)
def test_visible_strides_are_eagers(leaf, function):
    assert check(function, leaf(2, 4, 6, 6, last=True), fullgraph=function is not across_a_break)


def block(norm, device, dtype=torch.float64):
    layers = nn.Conv2d(4, 8, 3), norm, nn.SiLU(inplace=True), nn.Conv2d(8, 4, 1)
    return randomized(nn.Sequential(*layers).to(device, dtype))


def test_channels_last_reaches_the_next_convolution_with_no_copy(leaf, device, graphs):
    model = block(nn.InstanceNorm2d(8), device).to(memory_format=torch.channels_last)
    assert check(model, leaf(2, 4, 6, 6, last=True)) == ["conv_bias instance_norm silu"]
    assert "contiguous" not in graphs[0].code


def test_the_kernel_itself_changes_a_layout_that_can_be_seen(leaf, device, graphs):
    assert check(
        randomized(nn.InstanceNorm2d(8, affine=True).to(device)).double(),
        leaf(2, 8, 4, 4, last=True),
    )
    assert "contiguous" not in graphs[0].code


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_running_statistics_are_updated_and_then_used(leaf, device, kind):
    model = block(kind(8, affine=True, track_running_stats=True), device)
    twin = compiled(copy.deepcopy(model))
    for training in (True, True, False):
        assert_twins(twin.train(training), model.train(training), leaf(2, 4, 6, 6))
    with torch.inference_mode():
        assert_twins(twin, model, leaf(2, 4, 6, 6).detach())
    assert [norm.reason for norm in normc.torch.report()] == [None] * 3


def test_dynamic_sizes_take_one_graph(leaf, device, graphs):
    model = block(nn.GroupNorm(2, 8), device)
    model[0].stride = (2, 2)
    twin = compiled(copy.deepcopy(model), dynamic=True)
    assert_twins(twin, model, leaf(2, 4, 9, 11))
    count = len(graphs)
    assert_twins(twin, model, leaf(3, 4, 12, 7))
    assert len(graphs) == count
    assert [norm.fused for norm in normc.torch.report()] == [("conv_bias", "group_norm", "silu")]


def test_a_norm_over_its_inputs_own_shape_is_taken_when_that_varies(leaf, graphs):
    twin = compiled(norm, dynamic=True)
    for shape in ((3, 8), (5, 6)):
        assert_twins(twin, norm, leaf(*shape))
    assert [entry.reason for entry in normc.torch.report()] == [None]


def test_a_checkpointed_norm_is_taken(leaf):
    def function(x, r, w):
        return checkpoint(add_norm, x, r, w, use_reentrant=False)

    assert check(function, leaf(4, 8), leaf(4, 8), leaf(8)) == ["add rms_norm"]


@pytest.mark.parametrize("residual", [False, True])
def test_under_autocast_a_norm_gives_what_its_users_take(leaf, device, graphs, residual):
    def function(x, w):
        y = norm(x)
        return F.linear(y.view(2, 2, 8), w), y if residual else None

    x, w = leaf(4, 8, dtype=torch.float32), leaf(8, 8, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(compiled(function)(x, w), function(x, w))
    (call,) = [node for node in graphs[0].graph.nodes if "normc" in str(node.target)]
    assert [y.dtype for y in call.target(call.args[0], [x], [], [])] == [
        torch.float32
    ] * residual + [torch.bfloat16]


def test_layers_that_are_alike_share_an_operator(leaf, device, graphs):
    model = nn.Sequential(*[m for _ in range(3) for m in (nn.LayerNorm(8), nn.Linear(8, 8))])
    check(model.to(device, torch.float64), leaf(4, 8))
    assert len({n.target for n in graphs[0].graph.nodes if "normc" in str(n.target)}) == 1


def test_the_report_names_modules_and_reasons(device):
    model = nn.ModuleDict({"block": nn.Sequential(nn.LayerNorm(8), nn.GELU())}).to(device)
    compiled(nn.Sequential(model["block"]))(torch.ones(2, 8, device=device))
    compiled(norm)(torch.ones(2, 8, device="meta"))
    assert str(normc.torch.report(clear=True)).splitlines() == [
        "normc took 1 of 2 norms",
        "  0.0 (layer_norm): layer_norm + gelu, up to the graph's output",
        "  layer_norm (layer_norm): left to Inductor: it takes a tensor on meta",
    ]
    assert not normc.torch.report()
    assert "waits for the first call" in str(normc.torch.report())


def test_layers_that_are_alike_share_a_line_of_the_report(device):
    activations = nn.GELU(), nn.ReLU(), nn.GELU()
    blocks = [nn.Sequential(nn.LayerNorm(8), f, nn.Linear(8, 8)) for f in activations]
    compiled(nn.Sequential(*blocks).to(device))(torch.ones(2, 8, device=device))
    assert str(normc.torch.report()).splitlines() == [
        "normc took 3 of 3 norms",
        "  *.0 (layer_norm, 2 times): layer_norm + gelu, up to linear",
        "  1.0 (layer_norm): layer_norm + relu, up to linear",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sizes": "static"}, "options: got 'sizes'"), ({"target": "tpu"}, "target: got 'tpu'")],
)
def test_bad_options_are_named(leaf, options, message):
    with pytest.raises(Exception, match=message):
        compiled(norm, options=options)(leaf(4, 8))


def test_batch_invariant_refuses_a_norm_that_is_left_to_inductor():
    with pytest.raises(Exception, match=r"batch_invariant: .*left to Inductor: .* on meta"):
        compiled(norm, options={"batch_invariant": True})(torch.ones(4, 8, device="meta"))


@nc.jit
def scaled_norm(x, parameters, *, scale=1.0):
    h = x * scale
    return {"y": nc.layer_norm(h, *parameters), "h": (h, 3, None)}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "normc"])
def test_a_jit_function_needs_no_graph_break(leaf, backend, dynamic):
    def function(x, w, b):
        return scaled_norm(x.sin(), (w, b), scale=0.5)["y"].cos()

    twin = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    for rows in (3, 5):
        assert_twins(twin, function, leaf(rows, 8), leaf(8), leaf(8))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "how",
    [
        {"mode": "reduce-overhead", "options": None},
        {"options": {"triton.cudagraphs": True, **OPTIONS}},
    ],
)
def test_inductors_cuda_graphs_replay_regions(how, leaf, device, monkeypatch):
    monkeypatch.undo()  # the real Inductor
    model = block(nn.BatchNorm2d(8), device)
    twin = compiled(copy.deepcopy(model), **how)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        assert_twins(twin, model, leaf(2, 4, 6, 6))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def test_counters_of_batches_take_one_op_unless_they_are_read(leaf, device, graphs):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(5))

        def forward(self, x):
            for i in (0, 1, 2, 3, 1, 4):
                x = self.norms[i](x).sin()
            return x + self.norms[3].num_batches_tracked

    check(Model().to(device, torch.float64), leaf(6, 4))
    (counters,) = [n.args[0] for n in graphs[0].graph.nodes if n.target is torch._foreach_add_]
    assert len(counters) == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_calls_kernels_past_the_dispatcher(leaf, device, monkeypatch, dynamic):
    monkeypatch.undo()  # the real Inductor
    model = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.BatchNorm1d(4))
    model = randomized(model.to(device, torch.float64))
    twin = compiled(copy.deepcopy(model), dynamic=dynamic)
    assert_twins(twin, model, leaf(6, 4))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for rows in (6, 9 if dynamic else 6, 6):
            assert_twins(twin, model, leaf(rows, 4))
    assert not [event.name for event in profile.events() if event.name.startswith("normc::")]


def test_inductor_may_pass_a_gradient_that_is_zeros_without_memory(leaf, monkeypatch):
    monkeypatch.undo()  # the real Inductor
    x = leaf(4, 8)
    compiled(norm)(x).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


SCRIPT = """
import sys, torch, normc.torch
assert "torch._dynamo" not in sys.modules
from torch._dynamo.utils import counters
from tests.torch.twins import assert_twins, compiled

def function(x, w, mean, var):
    return torch.nn.functional.batch_norm(x, mean, var, training=True, eps=eps).relu() @ w

x, w, mean, var = (torch.rand(s).double().to(sys.argv[1]) for s in ((6, 8), (8, 8), 8, 8))
for eps in map(float, sys.argv[2:]):
    torch._dynamo.reset()
    assert_twins(compiled(function), function, x.requires_grad_(), w, mean, var)
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_inductors_disk_cache_is_right_in_another_process(device, tmp_path):
    def hits(*epsilons):
        settings = {"CACHE_DIR": str(tmp_path), "COMPILE_THREADS": "1", "VEC_ISA_OK": "1"}
        env = {**os.environ, **{f"TORCHINDUCTOR_{key}": value for key, value in settings.items()}}
        command = [sys.executable, "-c", SCRIPT, device.type, *epsilons]
        return int(subprocess.check_output(command, env=env, cwd=Path(__file__).parents[3]))

    assert [hits("0.1"), hits("0.5", "0.1")] == [0, 1]


def test_inductor_gives_a_gradient_the_layout_of_the_input(leaf, monkeypatch):
    def function(x):
        return F.instance_norm(x).view(2, -1)

    results, run = [], Function.run
    monkeypatch.undo()  # the real Inductor
    monkeypatch.setattr(Function, "run", lambda *given: results.append(run(*given)) or results[-1])
    x = leaf(2, 4, 6, 6, last=True)
    assert_twins(compiled(function), function, x)
    assert [dx.stride() for dx in results[-1]] == [x.stride()]


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_a_direct_call_refuses_a_tensor_whose_memory_was_freed(device, monkeypatch, offset):
    monkeypatch.undo()  # the real Inductor
    flat = torch.ones(64 + offset, device=device)
    x, function = flat[offset:].view(8, 8), compiled(norm, options=None)
    for _ in range(3):
        function(x)
    flat.untyped_storage().resize_(0)
    with pytest.raises((nc.NormcError, RuntimeError), match=r"memory|storage"):
        function(x)


def test_inductors_options_are_passed_on(leaf, monkeypatch):
    seen = []
    monkeypatch.setattr(inductor, "compile_rest", lambda m, _, given: seen.append(given) or m)
    compiled(norm, options={"triton.cudagraphs": True, "max-autotune": True, **OPTIONS})(leaf(2, 4))
    assert seen == [{"triton.cudagraphs": True, "max_autotune": True}]
    with pytest.raises(Exception, match="max_autotune: got 'yes'"):
        compiled(norm, options={"max_autotune": "yes"})(leaf(2, 4))
