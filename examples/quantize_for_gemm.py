"""Add + RMS norm into fp8, in one kernel whose results go straight to `torch._scaled_mm`.

The product needs a GPU of the Hopper generation. Elsewhere the example multiplies the dequantized
values, and checks the same bound.
"""

import torch
import torch.nn.functional as F

import normc as nc

TOKENS, WIDTH, OUTPUTS = 256, 2048, 512
FP8, FP8_MAX = torch.float8_e4m3fn, 448


@nc.jit
def add_norm_quantize(x, residual, weight, format, scale_layout):
    h = x + residual
    return h, *nc.quantize(nc.rms_norm(h, weight), format, scale_layout=scale_layout)


def quantized_matrix(matrix, rows, columns):
    """A linear layer's weight, with one scale for each block of so many rows and columns."""
    blocks = matrix.view(-1, rows, WIDTH // columns, columns)
    scales = blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX
    return (blocks / scales).view_as(matrix).to(FP8), scales[:, 0, :, 0]


def dequantized(values, scales):
    for axis in (0, 1):
        scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
    return values.float() * scales


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
on_hopper = device == "cuda" and torch.cuda.get_device_capability()[0] == 9
x, residual = torch.randn(2, TOKENS, WIDTH, dtype=torch.bfloat16, device=device)
weight = torch.randn(WIDTH, dtype=torch.bfloat16, device=device)
matrix = torch.randn(OUTPUTS, WIDTH, device=device)
exact = F.rms_norm((x + residual).float(), (WIDTH,), weight.float(), 1e-6) @ matrix.T

for format, scale_layout, block in (
    ("fp8_row", "row_major", (1, WIDTH)),
    ("fp8_block128", "column_major", (128, 128)),
):
    arguments = (x, residual, weight, format, scale_layout)
    on_gpu = nc.jit(add_norm_quantize.function, target="cuda" if x.is_cuda else "sm_90")
    assert len(on_gpu.compiled(*arguments).kernels) == 1

    _, values, scales = add_norm_quantize(*arguments)
    weights, weight_scales = quantized_matrix(matrix, *block)
    product = dequantized(values, scales) @ dequantized(weights, weight_scales).T
    if on_hopper:
        direct = torch._scaled_mm(values, weights.T, scales, weight_scales.T, out_dtype=x.dtype)
        assert (direct - product).norm() < 0.005 * product.norm()
        product = direct
    error = ((product - exact).norm() / exact.norm()).item()
    assert error < 0.05
    how = "torch._scaled_mm" if on_hopper else "the dequantized product"
    print(f"{format}: scales {tuple(scales.shape)}, strides {scales.stride()}")
    print(f"  {how} is within {error:.1%} of the unquantized one on {device}.")
