"""The step before a convolution of a video VAE, as one kernel: L2 norm, SiLU, causal padding."""

import torch
import torch.nn.functional as F

import normc as nc

CHANNELS = 96


@nc.jit
def before_conv(x, gain):
    y = nc.silu(nc.l2_norm(x, axes=1) * CHANNELS**0.5 * gain)
    return nc.pad(y, [(0, 0), (0, 0), (2, 0), (1, 1), (1, 1)])  # two frames before, none after


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(1, CHANNELS, 4, 60, 104, dtype=torch.bfloat16, device=device)
x = x.contiguous(memory_format=torch.channels_last_3d)
gain = torch.randn(CHANNELS, 1, 1, 1, dtype=torch.bfloat16, device=device)

on_gpu = nc.jit(before_conv.function, target="cuda" if x.is_cuda else "sm_90").compiled(x, gain)
print(on_gpu.explain())
assert len(on_gpu.kernels) == 1

y = before_conv(x, gain)
expected = F.pad(F.silu(F.normalize(x.double(), dim=1) * CHANNELS**0.5 * gain), (1, 1, 1, 1, 2, 0))
torch.testing.assert_close(y, expected.to(y.dtype))
assert y.is_contiguous(memory_format=torch.channels_last_3d)
print(f"The result matches PyTorch's on {device}.")
