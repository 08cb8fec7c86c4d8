"""The methods of a traced value, and the smaller functions, mean what torch's do."""

import pytest
import torch
from torch.nn import functional as F

import normc as nc
from normc.ir.methods import UNARY
from tests.support import randn

METHODS = """
x.mean(-1); x.mean(); x.sum((0, 2), True); x.sum(dim=1, keepdim=True); x.sum(axis=1, keepdims=True)
x.amax(1); x.amin((0, 1)); x.max(); x.min(); x.var(1, unbiased=False); x.std(dim=-1, correction=1)
x.transpose(0, 2); x.swapaxes(0, -1); x.movedim(0, -1); x.movedim((0, 1), (2, 0)); x[0].T; x.mT
x.unsqueeze(-1); x[:1].squeeze(); x[:1].squeeze((0, 1)); x.flatten(); x.flatten(1); x.view(6, -1)
x.unflatten(-1, (2, -1)); x[:, :1].expand(5, -1, 3, -1); x.repeat_interleave(3, 1); x.flip(0, 2)
x.split(3, -1); x.split([1, 2], 1); x.chunk(2, -1); x.chunk(2, 1); x.chunk(3, 2); x.unbind(1)
x.clamp(min=0); x.clip(-1, 1); x.pow(2); x.half(); x.double(); x.bfloat16().type_as(x); x.long()
x.to(torch.float16).float(); x.contiguous(); x.detach(); x * x.size(-1) * x.dim() * len(x.size())
"""


@pytest.mark.parametrize("text", METHODS.strip().replace("\n", "; ").split("; "))
def test_a_method(text):
    function, x = eval(f"lambda x: {text}"), randn(2, 3, 4)
    torch.testing.assert_close(nc.jit(function, target="numpy")(x), function(x))


@pytest.mark.parametrize("name", UNARY)
def test_a_unary_method(name):
    function, x = eval(f"lambda x: x.{name}()"), randn(8)
    torch.testing.assert_close(nc.jit(function, target="numpy")(x), function(x), equal_nan=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [("x.var(0)", "correction=0 or 1"), ("x.max(0)", "x.amax"), ("x.repeat", "normc.repeat")],
)
def test_what_numpy_and_torch_mean_differently_is_refused(text, message):
    with pytest.raises(nc.NormcError, match=message):
        eval(text, {"x": nc.Graph().input("x", (3,), "float32")})


SAME = ("sin", "cos", "exp2", "log2", "log1p", "floor", "ceil", "sign")
FUNCTIONS = {
    **{name: (getattr(nc, name), getattr(torch, name)) for name in SAME},
    "relu6": (nc.relu6, F.relu6),
    "hardswish": (nc.hardswish, F.hardswish),
    "prelu": (lambda x: nc.prelu(x, x[0] * 0.1), lambda x: F.prelu(x, x[0] * 0.1)),
    "min": (lambda x: nc.min(x, 0), lambda x: x.amin(0)),
    "stop_gradient": (lambda x: x * nc.stop_gradient(x), lambda x: x * x.detach()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_gradient(name, dtype, target, device):
    ours, theirs = FUNCTIONS[name]
    values = [[-3.5, -1, -0.25, 0, 1e-9, 0.5], [-3.5, 2.5, 3.25, 6, 8, 100.5]]
    x = torch.tensor(values, dtype=dtype, device=device, requires_grad=True)
    found = [
        (y := f(x), *torch.autograd.grad(y.sum(), x)) for f in (nc.jit(ours, target=target), theirs)
    ]
    torch.testing.assert_close(*found, equal_nan=True)
