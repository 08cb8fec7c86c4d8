"""BERT's dropout, residual add and layer norm as one kernel. Backward draws the same mask again."""

import torch
import torch.nn.functional as F

import normc as nc


@nc.jit
def block(x, residual, weight, bias, seed):
    return nc.layer_norm(nc.dropout(x, 0.1, seed) + residual, weight, bias)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
shapes = [(512, 1024), (512, 1024), (1024,), (1024,)]
x, residual, weight, bias = leaves = [
    torch.randn(s, device=device).requires_grad_() for s in shapes
]
seed = torch.randint(2**62, (1,), device=device)  # draw a new one for each step

on_gpu = nc.jit(block.function, target="cuda" if x.is_cuda else "sm_90").compiled(*leaves, seed)
print(on_gpu.explain())
assert len(on_gpu.kernels) == 1

# The mask follows from the seed and the shape alone.
scale = nc.jit(lambda ones, seed: nc.dropout(ones, 0.1, seed))(torch.ones_like(x), seed)
assert abs((scale == 0).float().mean() - 0.1) < 0.005
y, expected = block(*leaves, seed), F.layer_norm(x * scale + residual, (1024,), weight, bias)
dy = torch.randn_like(y)
ours, theirs = ((out, *torch.autograd.grad(out, leaves, dy)) for out in (y, expected))
torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
print(f"The result and its gradients match PyTorch's on {device}.")
