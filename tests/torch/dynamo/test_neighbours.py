"""The backend takes today's neighbours as libraries write them, unless that would be slower."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import normc as nc
import normc.torch
from normc.torch import library
from normc.torch.dynamo import strides
from tests.torch.twins import DEFAULTS, assert_twins, compiled

pytestmark = pytest.mark.usefixtures("graphs")


def default(function, **options):
    return compiled(function, options={**DEFAULTS, **options})


def norm(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def twice(table, interleaved=False):
    return table.repeat_interleave(2, -1) if interleaved else torch.cat([table, table], -1)


def half(x, cos, sin):
    y = norm(x).transpose(1, 2)
    rotated = torch.cat((-y[..., y.shape[-1] // 2 :], y[..., : y.shape[-1] // 2]), dim=-1)
    return y * twice(cos).transpose(1, 2) + rotated * twice(sin).transpose(1, 2)


def half_tables(x, cos, sin):
    a, b = torch.chunk(norm(x), 2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)


def unbound(x, cos, sin):
    y = norm(x)
    real, imaginary = y.reshape(*y.shape[:-1], -1, 2).unbind(-1)
    return y * twice(cos, True) + torch.stack([-imaginary, real], dim=-1).flatten(3) * twice(
        sin, True
    )


def stepped(x, cos, sin):
    y = norm(x)
    rotated = torch.stack((-y[..., 1::2], y[..., 0::2]), dim=-1).flatten(-2)
    return torch.addcmul(y * twice(cos, True), rotated, twice(sin, True))


def assigned(x, cos, sin):
    y = norm(x)
    a, b = y.unflatten(-1, (-1, 2)).unbind(-1)
    out = torch.empty_like(y)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out.type_as(y)


def partial(x, cos, sin):
    turned, passed = norm(x).split([8, 8], -1)
    rotated = torch.cat((-turned[..., 4:], turned[..., :4]), dim=-1)
    return torch.cat([turned * cos + rotated * sin, passed], dim=-1)


def as_complex(x, cos, sin):
    turns = torch.complex(cos, sin)
    pairs = torch.view_as_complex(norm(x).reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(3)


def joint(x, cos, sin):
    y = torch.cat([norm(x[:, :1]), norm(x[:, 1:] * 2)], dim=1)
    a, b = y.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function", [half, half_tables, unbound, stepped, assigned, partial, as_complex, joint]
)
def test_each_spelling_of_rope_is_taken_whole(function, dynamic, leaf):
    fn = default(function)
    for tokens in (5, 7)[: 1 + dynamic]:
        tables = [leaf(1, tokens, 1, 8).detach() for _ in range(2)]
        assert_twins(fn, function, leaf(2, tokens, 3, 16), *tables)
    assert {(n.reason, n.stopped_at) for n in normc.torch.report()} == {
        (None, ("the graph's output",))
    }


def test_a_write_to_a_view_of_an_assigned_array_is_not_moved_past(leaf):
    def function(x):
        out = torch.empty_like(x)
        out[..., 0::2], out[..., 1::2] = x[..., 1::2], x[..., 0::2]
        first, y = out[..., :4], norm(out)
        first.zero_()
        return y + out

    assert_twins(default(function, include="*"), function, leaf(3, 16).detach())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: norm(x.index_select(0, torch.tensor(1, device=x.device))),
        lambda x: norm(x[torch.tensor(1)]),
        lambda x: torch.logical_and(norm(x) > 0, torch.tensor(2)),
        lambda x: norm(x) + torch.tensor(3.0) / 1,
    ],
)
def test_a_literal_tensor_may_stand_for_any_operand(function, leaf):
    assert_twins(default(function, include="*"), function, leaf(3, 16).detach())


def test_a_question_about_the_gpu_does_not_end_a_region(leaf, monkeypatch):
    def function(x):
        y = norm(x)
        return y * torch.cuda.get_device_capability()[0]

    if not torch.cuda.is_available():
        card = types.SimpleNamespace(major=9, minor=0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert_twins(default(function), function, leaf(3, 16))
    assert normc.torch.report()[0].fused == ("rms_norm", "mul")


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("wanted", [torch.contiguous_format, torch.channels_last])
def test_a_result_is_written_in_the_layout_that_the_model_asks_for(wanted, last, leaf, graphs):
    def function(x):
        return F.silu(F.group_norm(x, 2)).contiguous(memory_format=wanted)

    x = leaf(2, 4, 3, 3, last=last)
    assert_twins(default(function), function, x)
    (call,) = graphs[0].graph.find_nodes(op="call_function", target=library.REGION)
    assert call.target(call.args[0], [x], [], [])[0].is_contiguous(memory_format=wanted)


@pytest.mark.parametrize(
    "compare",
    [
        lambda y, n: y.to(torch.float8_e4m3fn) == 0.3,
        lambda y, n: (y * 0 + 256).bfloat16() == n.expand(y.shape),
        lambda y, n: torch.minimum((y * 0 + 9).to(torch.uint8), n),
    ],
)
def test_a_comparison_that_narrows_an_operand_is_eagers(compare, device):
    def function(x, n):
        return compare(norm(x) * 0.3, n)

    given = torch.ones(3, 16, device=device), torch.tensor(257, device=device)
    assert torch.equal(default(function, include="*")(*given), function(*given))


def swiglu(x, r):
    gate, up = x.chunk(2, -1)
    return norm(F.silu(gate) * up)


def packed(x, r):
    q, k = x.split([12, 4], -1)
    return [norm(heads.unflatten(-1, (-1, 4))) for heads in (q, k)]


def causal(x, r):
    y = F.silu(F.normalize(x, dim=1) * 2.0)
    return F.pad(torch.cat([r, y], 2), (1, 1, 2, 0))


def upsampled(x, r):
    joined = torch.cat([F.interpolate(x, scale_factor=2), F.interpolate(r, size=(8, 32))], 1)
    return F.group_norm(joined, 3)


NEIGHBOURS = [
    (swiglu, "chunk silu mul rms_norm"),
    (packed, "split unflatten rms_norm unflatten rms_norm"),
    (causal, "normalize mul silu cat pad"),
    (upsampled, "interpolate interpolate cat group_norm"),
    (lambda x, r: x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 0.1), "hand_written_norm"),
    (lambda x, r: x * torch.rsqrt(x.pow(2).sum(-1, True) / 16 + 0.1), "hand_written_norm"),
    (lambda x, r: x / x.norm(dim=-1, keepdim=True).clamp_min(1e-6), "normalize"),
    (lambda x, r: x / torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp(min=0.5), "normalize"),
    (
        lambda x, r: norm(x.movedim(1, -1).cos()).movedim(-1, 1).clamp(-1, 0.5),
        "cos rms_norm movedim clamp",
    ),
    (lambda x, r: F.hardtanh(F.hardswish(norm(x)), 0, 1), "rms_norm hardswish hardtanh"),
    (lambda x, r: norm(x).masked_fill(r[0, 0] > 0, 0.5) + r, "rms_norm masked_fill add"),
    (lambda x, r: norm(x).narrow(-1, -8, 4).select(0, 1).tanh(), "rms_norm narrow select tanh"),
]


@pytest.mark.parametrize(("function", "fused"), NEIGHBOURS)
def test_a_neighbour_is_taken(function, fused, leaf):
    assert_twins(default(function), function, leaf(2, 3, 4, 16), leaf(2, 3, 4, 16))
    assert {norm.reason or " ".join(norm.fused) for norm in normc.torch.report()} == {fused}


@pytest.mark.parametrize("trained", [False, True])
def test_a_gather_is_taken_unless_its_table_is_trained(trained, leaf, device):
    def function(x, table, index):
        return norm(x + F.embedding(index, table)) * table[index] + table.index_select(0, index)

    table = leaf(5, 8).requires_grad_(trained)
    assert_twins(
        default(function, include="*"),
        function,
        leaf(3, 8),
        table,
        torch.tensor([4, 0, 4], device=device),
    )
    (found,) = normc.torch.report()
    assert ("embedding" in found.fused, "index_select" in found.fused) == (not trained,) * 2


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("op", "look_up"),
    [("embedding", F.embedding), ("index_select", lambda ids, table: table.index_select(0, ids))],
)
def test_a_negative_index_is_refused_where_torch_refuses_it(op, look_up, dtype):
    compiled = default(lambda ids, table: norm(look_up(ids, table)), include="*")
    with pytest.raises(IndexError):
        compiled(torch.tensor([2, -1], dtype=dtype), torch.randn(5, 8))
    assert op in normc.torch.report()[0].fused


def test_with_no_gradients_a_gather_from_a_parameter_is_taken(device):
    model = nn.Sequential(nn.Embedding(5, 8), nn.LayerNorm(8)).to(device, torch.float64)
    with torch.no_grad():
        assert_twins(default(model), model, torch.tensor([4, 0, 4], device=device))
    assert [norm.fused for norm in normc.torch.report()] == [("embedding", "layer_norm")]


@pytest.mark.parametrize("converted", [False, True])
def test_a_region_moves_past_a_norm_unless_that_writes_what_it_reads(converted, leaf, device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.batch = nn.RMSNorm(8), nn.RMSNorm(8), nn.BatchNorm1d(8)

        def forward(self, x, y):
            q, k = self.q(x), self.k(y)
            q, k = q.relu(), k.tanh() + self.batch.running_mean
            return q, self.batch(x), k.sin()

    model = Model().to(device, torch.float64)
    twin = normc.torch.convert(copy.deepcopy(model)) if converted else copy.deepcopy(model)
    normc.torch.report(clear=True)
    assert_twins(compiled(twin), model, leaf(3, 8).detach(), leaf(3, 8).detach())
    fused = [" ".join(norm.fused) for norm in normc.torch.report()]
    assert fused == ["rms_norm relu", "rms_norm tanh add", "batch_norm"]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_has_one_mask_forward_and_backward(checkpointed, leaf):
    def block(x):
        return F.dropout(norm(x) + 5, 0.25)

    fn = default((lambda x: checkpoint(block, x, use_reentrant=False)) if checkpointed else block)
    x, masks = leaf(64, 64), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        y = fn(x)
        masks.append(y != 0)
        expected = (norm(x) + 5) * masks[-1] / 0.75
        torch.testing.assert_close(*[(z, *torch.autograd.grad(z.sum(), x)) for z in (y, expected)])
    # On a GPU, AOTAutograd gives a checkpoint a generator of its own, which only the first seeds.
    assert torch.equal(masks[0], masks[1]) or (checkpointed and x.is_cuda)
    assert not torch.equal(masks[0], masks[2])
    assert abs(masks[0].double().mean() - 0.75) < 0.03
    assert normc.torch.report()[0].fused == ("rms_norm", "add", "dropout")


def test_a_norm_is_left_where_a_cut_would_move_more_bytes(leaf):
    def function(x, w):
        before, after = norm(x.erfc()), norm(x).erfc()
        by_channel, residual = F.group_norm(x, 2).erfc(), norm(h := x * 2)
        return before, after, by_channel, torch.add(h, residual @ w, alpha=2)

    assert_twins(default(function), function, leaf(4, 8), leaf(8, 8))
    reason = "Inductor fuses it with erfc, and a cut there would move more bytes"
    report = normc.torch.report()
    assert [norm.reason for norm in report] == [reason, reason, None, None]
    assert report[2].stopped_at == ("erfc",)


def test_a_user_can_exclude_a_norm_and_read_the_others(device):
    model = nn.Sequential(
        nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8)), nn.Linear(8, 8), nn.RMSNorm(8)
    )
    compiled(model.to(device), options={"exclude": ["0.1", "rms_*"]})(
        torch.ones(4, 8, device=device)
    )
    first, second, third = normc.torch.report()
    assert (
        first.fused == ("layer_norm",) and "exclude" in second.reason and "exclude" in third.reason
    )
    assert "1 kernel" in first.explain() and 'extern "C"' in first.source
    with pytest.raises(nc.NormcError, match="left to Inductor"):
        second.explain()


def test_3d_convolutions_stay_channels_last_between_norms(device, monkeypatch):
    monkeypatch.setattr(strides, "CUDNN_DEVICES", (device.type,))
    layers = [m for _ in range(2) for m in (nn.GroupNorm(2, 8), nn.Conv3d(8, 8, 1))]
    model, seen = nn.Sequential(*layers).to(device, torch.bfloat16), []

    def record(module, inputs, mode):
        class Recorder(torch.fx.Interpreter):
            def call_function(self, target, args, kwargs):
                seen.extend(args[:1] * (target is torch.conv3d))
                return super().call_function(target, args, kwargs)

        return Recorder(module).run

    monkeypatch.setattr("normc.torch.dynamo.inductor.compile_rest", record)
    x = torch.randn(1, 8, 2, 4, 4, dtype=torch.bfloat16, device=device)
    with torch.no_grad():
        y = default(model)(x)
        torch.testing.assert_close(y, model(x), atol=0.05, rtol=0.05)
    assert y.is_contiguous()
    assert [x.is_contiguous(memory_format=torch.channels_last_3d) for x in seen] == [True] * 2
