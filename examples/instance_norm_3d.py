"""A 3D U-Net's InstanceNorm3d + leaky ReLU: 16-bit data, float32 parameters, either layout."""

import torch
import torch.nn.functional as F

import normc as nc


@nc.jit
def norm_act(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return nc.leaky_relu(nc.instance_norm(x, weight, bias), 0.01)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
volume = torch.randn(2, 32, 24, 24, 24, dtype=torch.float16, device=device)
weight, bias = torch.randn(2, 32, device=device)
normed = F.instance_norm(volume.double(), weight=weight.double(), bias=bias.double())
expected = F.leaky_relu(normed, 0.01).half()

for layout in (torch.contiguous_format, torch.channels_last_3d):
    y = norm_act(volume.contiguous(memory_format=layout), weight, bias)
    assert y.is_contiguous(memory_format=layout)
    torch.testing.assert_close(y, expected)
    print(f"{layout} matches PyTorch on {device}, and keeps its layout.")
