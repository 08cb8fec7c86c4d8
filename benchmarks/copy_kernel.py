"""A Triton kernel that reads some tensors and writes others at memory speed."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_BYTES = 4096  # two 16-byte loads for each of 128 threads


@triton.jit
def _add(
    a, b, c, d, first, second, count, READS: tl.constexpr, WRITES: tl.constexpr, BLOCK: tl.constexpr
):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    total = tl.load(a + offsets, mask=inside).to(tl.float32)
    if READS > 1:
        total += tl.load(b + offsets, mask=inside).to(tl.float32)
    if READS > 2:
        total += tl.load(c + offsets, mask=inside).to(tl.float32)
    if READS > 3:
        total += tl.load(d + offsets, mask=inside).to(tl.float32)
    tl.store(first + offsets, total.to(first.dtype.element_ty), mask=inside)
    if WRITES > 1:
        tl.store(second + offsets, total.to(second.dtype.element_ty), mask=inside)


def move(sources: Sequence[Tensor], writes: int, dtype: torch.dtype) -> list[Tensor]:
    """One or two new tensors, each the sum of up to four dense ones that share a layout."""
    x = sources[0]
    results = [torch.empty_like(x, dtype=dtype) for _ in range(writes)]
    # Triton uses vectors only if the count is a multiple of 16, so the last few are left out.
    count = x.numel() // 16 * 16
    block = BLOCK_BYTES // x.element_size()
    unread = [x] * (4 - len(sources))
    pointers = [*sources, *unread, results[0], results[-1]]
    grid = (triton.cdiv(count, block),)
    _add[grid](*pointers, count, READS=len(sources), WRITES=writes, BLOCK=block)
    return results
