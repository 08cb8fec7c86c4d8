"""`mask=` on the drop-ins, in eager code and under torch's tools."""

import io

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import normc.torch as nt
from normc.torch import small
from tests.support import randn
from tests.torch.twins import compiled, randomized

# Each takes x of shape (samples, 4, time).
MODULES = {
    "group": lambda: nt.GroupNorm(2, 4, activation="sigmoid"),
    "instance": lambda: nt.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "batch": lambda: nt.BatchNorm1d(4, activation="silu"),
    "synchronized": lambda: nt.SyncBatchNorm(4),
}


class Masked(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x, mask):
        return self.norm(x * 2, mask=mask).sin()


def padded(device):
    mask = torch.arange(9, device=device).expand(3, 1, 9) < 6
    return randn(3, 4, 9, dtype=torch.float64, device=device).where(mask, torch.nan), mask


def trained(model, x, *rest):
    y = model(x := x.detach().requires_grad_(), *rest)
    return y, *torch.autograd.grad(y.square().sum(), (x, *model.parameters()))


@pytest.mark.parametrize("name", MODULES)
def test_a_module_gives_what_it_would_without_the_padding(name, device, monkeypatch):
    monkeypatch.setattr(small, "ENABLED", True)  # torch's op must not take a masked call
    ours, twin = (randomized(MODULES[name]().to(device, torch.float64)) for _ in range(2))
    twin.load_state_dict(ours.state_dict())
    x, mask = padded(device)
    for training in (True, False):
        found, expected = (
            trained(ours.train(training), x, mask),
            trained(twin.train(training), x[..., :6]),
        )
        assert_close(found[:2], tuple(nn.functional.pad(y, (0, 3)) for y in expected[:2]))
        assert_close((found[2:], ours.state_dict()), (expected[2:], twin.state_dict()))


def test_the_norms_over_last_axes_and_an_unbatched_input_take_a_mask(device):
    x, mask = padded(device)
    rms, layer = (cls(9, elementwise_affine=False) for cls in (nt.RMSNorm, nt.LayerNorm))
    pairs = [
        (layer(x, mask), nt.layer_norm(x[..., :6], (6,))),
        (rms(x, mask), nt.rms_norm(x[..., :6], (6,))),
        (nt.normalize(x, dim=2, mask=mask), nt.normalize(x[..., :6], dim=2)),
        (nt.InstanceNorm1d(4)(x[0], mask[0]), nt.InstanceNorm1d(4)(x[0, :, :6])),
    ]
    for found, expected in pairs:
        assert_close(found, nn.functional.pad(expected, (0, 3)))


@pytest.mark.parametrize("name", ["group", "batch"])
def test_the_backend_fuses_a_masked_norm(name, device, graphs):
    model, given = Masked(randomized(MODULES[name]())).to(device, torch.float64), padded(device)
    twin = torch.compile(model, backend="normc", fullgraph=True)
    assert_close(trained(twin, *given), trained(model, *given))
    assert [norm.reason for norm in nt.report()] == [None]


def test_a_length_that_equals_the_number_of_channels_still_varies(device, graphs):
    model = Masked(nt.GroupNorm(2, 4)).to(device)
    twin = compiled(model)
    for length in (3, 4, 5):
        x = randn(2, 4, length, device=device)
        assert_close(twin(x, x[:, :1] > -1), model(x, x[:, :1] > -1))
    assert len(graphs) == 2


def test_a_masked_norm_is_exported_traced_and_mapped(device):
    model, given = Masked(randomized(MODULES["group"]())).to(device, torch.float64), padded(device)
    expected, file = model(*given), io.BytesIO()
    torch.export.save(torch.export.export(model, given), file)
    file.seek(0)
    program = torch.export.load(file)
    assert "group_norm:3:" in program.graph_module.code
    for twin in (program.module(), program.run_decompositions().module(), fx.symbolic_trace(model)):
        assert_close(twin(*given), expected)
    assert_close(fx.symbolic_trace(model.norm)(*given), model.norm(*given))
    assert_close(torch.vmap(model)(*(t[:, None] for t in given))[:, 0], expected)


def test_no_mask_is_dropped(device):
    x, mask = padded(device)
    norm = nt.GroupNorm(2, 4).to(device, torch.float64)
    with pytest.raises(TypeError, match="mask: got dtype float64"):
        norm(x, mask.double())
    with pytest.raises(ValueError, match="mask: got the shape"):
        norm(x, mask[:, 0])
    with pytest.raises(ValueError, match="expected p=2"):
        nt.normalize(x, p=1, mask=mask)
    with pytest.raises(torch.jit.Error, match="TorchScript has no masked norm"):
        torch.jit.script(norm)(x, mask)
