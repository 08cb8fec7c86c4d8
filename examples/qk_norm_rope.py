"""A serving engine's step before attention, as one kernel that works in place.

It normalizes each q and k head of a packed qkv, rotates it by its token's position, and also writes
k to a paged cache.
"""

import torch
import torch.nn.functional as F

import normc as nc

Q_HEADS, K_HEADS, HEAD, TOKENS, PAGES, PAGE = 32, 8, 128, 64, 16, 16


@nc.jit
def prepare(qkv, q_weight, k_weight, table, positions, cache, slots):
    q, k, _ = qkv.unflatten(-1, (-1, HEAD)).split([Q_HEADS, K_HEADS, K_HEADS], 1)
    cos, sin = table[positions][:, None].chunk(2, -1)  # each row holds cosines, then sines
    q[...] = nc.rope(nc.rms_norm(q, q_weight), cos, sin)
    k[...] = nc.rope(nc.rms_norm(k, k_weight), cos, sin)
    nc.scatter(cache.flatten(0, 1), slots, k)


torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
qkv = torch.randn(TOKENS, (Q_HEADS + 2 * K_HEADS) * HEAD, dtype=torch.bfloat16)
weights = torch.randn(2, HEAD, dtype=torch.bfloat16)
angles = torch.arange(4096)[:, None] * 1e4 ** -torch.linspace(0, 1, HEAD // 2)
table = torch.cat([angles.cos(), angles.sin()], -1)
positions, slots = torch.randint(4096, (TOKENS,)), torch.randperm(PAGES * PAGE)[:TOKENS]
slots[-1] = -1  # a padding token, which has no place in the cache
cache = torch.zeros(PAGES, PAGE, K_HEADS, HEAD, dtype=torch.bfloat16)
torch.set_default_device(None)

expected = qkv.view(TOKENS, -1, HEAD).double()
cos, sin = table[positions][:, None].chunk(2, -1)
for heads, weight in zip(expected.split([Q_HEADS, K_HEADS, K_HEADS], 1), weights, strict=False):
    a, b = F.rms_norm(heads, (HEAD,), weight.double(), 1e-6).chunk(2, -1)
    heads[...] = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

arguments = (qkv, *weights, table, positions, cache, slots)
on_gpu = nc.jit(prepare.function, target="cuda" if qkv.is_cuda else "sm_90").compiled(*arguments)
print(on_gpu.explain())
assert len(on_gpu.kernels) == 1

prepare(*arguments)
torch.testing.assert_close(qkv, expected.flatten(1).to(qkv.dtype))
keys = qkv.view(TOKENS, -1, HEAD)[:-1, Q_HEADS : Q_HEADS + K_HEADS]
assert torch.equal(cache.flatten(0, 1)[slots[:-1]], keys)
assert cache.count_nonzero() == keys.count_nonzero()
print(f"qkv and the cache match PyTorch's on {qkv.device}.")
