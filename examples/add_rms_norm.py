"""A transformer's residual add and RMS norm as one kernel, traced from torch tensors."""

import torch
import torch.nn.functional as F

import normc as nc


@nc.jit
def add_rms_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple:
    h = (x + residual).named("h")  # the names show in explain() and in the generated source
    return nc.rms_norm(h, weight).named("y"), h


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
x, residual = torch.randn(2, 512, 4096, dtype=torch.bfloat16, device=device)
weight = torch.randn(4096, dtype=torch.bfloat16, device=device)

y, h = add_rms_norm(x, residual, weight)
print(add_rms_norm.compiled(x, residual, weight).explain())

torch.testing.assert_close(h, x + residual)
torch.testing.assert_close(y, F.rms_norm(h.double(), (4096,), weight.double(), 1e-6).to(y.dtype))
print(f"Both outputs match PyTorch's on {device}.")
