"""What torch accepts works in the drop-ins, what it refuses raises its class, and `normalize`."""

import gc
import pickle
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.testing import assert_close

import normc as nc
import normc.torch as nt
from normc.errors import BadType, BadValue
from normc.torch import fallback, functional, small
from tests.torch.twins import assert_twins, compiled


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    monkeypatch.setattr(small, "ENABLED", request.param == "small")


REFUSED = {
    "shape": (BadValue, lambda lib, x: lib.layer_norm(x, (3,))),
    "no shape": (BadValue, lambda lib, x: lib.rms_norm(x, ())),
    "bare size": (BadType, lambda lib, x: lib.layer_norm(x, 4)),
    "weight": (BadValue, lambda lib, x: lib.layer_norm(x, (4,), x[0, :3])),
    "integers": (BadType, lambda lib, x: lib.layer_norm(x.long(), (4,))),
    "no tensor": (BadType, lambda lib, x: lib.layer_norm([1.0], (1,))),
    "groups": (BadValue, lambda lib, x: lib.group_norm(x, 3)),
    "no groups": (BadValue, lambda lib, x: lib.group_norm(x, 0)),
    "one value": (BadValue, lambda lib, x: lib.group_norm(x[:1], 4)),
    "one sample": (BadValue, lambda lib, x: lib.batch_norm(x[:1], None, None, training=True)),
    "one pixel": (BadValue, lambda lib, x: lib.instance_norm(x[..., None])),
    "no statistics": (BadValue, lambda lib, x: lib.batch_norm(x, None, None)),
    "no channels": (BadValue, lambda lib, x: lib.batch_norm(x[0], x[0], x[1])),
    "dim": (BadValue, lambda lib, x: lib.normalize(x, dim=2)),
}


@pytest.mark.parametrize("case", REFUSED)
def test_an_error_has_torchs_class_and_normcs(case, any_size, device):
    (ours, call), x = REFUSED[case], torch.ones(2, 4, device=device)
    with pytest.raises(Exception) as theirs:
        call(F, x)
    with pytest.raises(theirs.type) as raised:
        call(nt, x)
    assert isinstance(raised.value, ours) and str(theirs.value) in str(raised.value)
    assert pickle.loads(pickle.dumps(raised.type)) is raised.type  # as a DataLoader's worker does


def test_a_bias_of_the_wrong_shape_is_torchs_error_too(device):
    x = torch.ones(2, 4, device=device)
    for call in (lambda: nt.dense_bias_act(x, x, x[0]), lambda: nt.conv_bias_act(x, x)):
        with pytest.raises(RuntimeError) as raised:
            call()
        assert isinstance(raised.value, BadValue)


ACCEPTED = {
    "empty": lambda lib, x: lib.batch_norm(x.flatten()[:0], None, None, training=True),
    "complex": lambda lib, x: lib.normalize(torch.complex(x, x + 1)),
    "scalar": lambda lib, x: lib.normalize(x[0, 0], dim=0),
    "other p": lambda lib, x: lib.normalize(x, 1),
}


@pytest.mark.parametrize("case", ACCEPTED)
def test_what_only_torch_takes_works(case, any_size, leaf, fresh):
    x, call = leaf(2, 4).detach(), ACCEPTED[case]
    assert_close(call(nt, x), call(F, x))
    assert_close(torch.compile(call, backend="eager", fullgraph=True)(nt, x), call(F, x))


def test_torchs_op_is_followed_by_the_activation_and_holds_no_tensor(leaf):
    x = leaf(2, 40).detach()
    gc.disable()
    try:
        y = nt.layer_norm(x, (40,), eps=-1e-3, activation="relu")
        assert_close(y, F.layer_norm(x, (40,), eps=-1e-3).relu())
        alive, x = weakref.ref(x), None
        assert alive() is None
    finally:
        gc.enable()


def test_a_bias_that_only_broadcasts_works(leaf):
    x, weight, bias = leaf(2, 4), leaf(3, 4), leaf(1)
    assert_close(nt.dense_bias_act(x, weight, bias), F.linear(x, weight, bias))


def test_forward_mode_gradients_are_torchs(leaf):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(leaf(2, 4).detach(), leaf(2, 4).detach())
        assert_close(*[forward_ad.unpack_dual(lib.layer_norm(x, (4,))).tangent for lib in (nt, F)])


def test_what_only_normc_takes_works_at_any_size(any_size, leaf):
    x, weight = leaf(2, 4), leaf(4, dtype=torch.float32)
    assert_close(nt.layer_norm(x, (4,), weight), F.layer_norm(x, (4,), weight.double()))


def test_a_storage_that_has_shrunk_is_not_given_to_torch(device):
    x = torch.ones(64, 64, device=device)
    x.untyped_storage().resize_(16)
    with pytest.raises(nc.NormcError, match="storage was resized"):
        nt.layer_norm(x, (64,))


def test_a_bad_activation_leaves_the_statistics_alone(leaf):
    mean, var = leaf(4).detach().zero_(), leaf(4).detach().fill_(1)
    with pytest.raises(BadValue, match="activation"):
        nt.batch_norm(leaf(3, 4), mean, var, training=True, activation="swish")
    assert not mean.any()


def test_with_no_cpp_compiler_torchs_op_runs_and_not_the_interpreter(monkeypatch, fresh):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(fallback, "_found_compiler", False)
    monkeypatch.setattr(functional, "_rms_norm", None)
    module, x = nt.RMSNorm(4, activation="relu"), torch.randn(2, 4)
    for run in (module, torch.compile(module, backend="eager", fullgraph=True)):
        assert_close(run(x), F.rms_norm(x, (4,)).relu())
    with pytest.raises(RuntimeError) as raised:
        module(x[:, :3])
    assert isinstance(raised.value, BadValue)


def test_another_device_gets_torchs_op(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    x = torch.randn(2, 4, requires_grad=True)
    assert "Native" in nt.layer_norm(x, (4,)).grad_fn.name()


@pytest.mark.parametrize("dim", [1, (-1, 1)])
def test_normalize_is_normcs_kernel_with_torchs_layout(dim, leaf):
    x = leaf(2, 4, 3, 3, last=True)
    assert "Normc" in nt.normalize(x, dim=dim).grad_fn.name()
    assert_twins(
        lambda x: nt.normalize(x, dim=dim, activation="silu"),
        lambda x: F.silu(F.normalize(x, dim=dim)),
        x,
    )


def test_normalize_writes_out(leaf):
    x, out = leaf(2, 4).detach(), leaf(2, 4).detach()
    assert nt.normalize(x, out=out, activation="relu") is out
    assert_close(out, F.normalize(x).relu())


def test_normalize_has_torchs_dtype_under_autocast(leaf, device):
    x = leaf(2, 4, dtype=torch.bfloat16).detach()
    with torch.autocast(device.type, torch.bfloat16):
        assert nt.normalize(x).dtype is F.normalize(x).dtype


def test_the_backend_fuses_normalize(leaf, graphs):
    twin = compiled(lambda x, r: nt.normalize(x + r))
    assert_twins(twin, lambda x, r: F.normalize(x + r), leaf(2, 4), leaf(2, 4))
    assert [norm.fused for norm in nt.report()] == [("add", "normalize")]


def test_an_infinite_eps_gets_torchs_result(leaf):
    x = leaf(2, 4)
    torch.testing.assert_close(nt.layer_norm(x, (4,), eps=float("inf")), torch.zeros_like(x))
    with pytest.raises(nc.NormcError, match="eps: got inf"):
        nc.jit(lambda x, eps: nc.layer_norm(x, eps=eps))(x, float("inf"))
