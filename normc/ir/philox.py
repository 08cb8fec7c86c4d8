"""The random numbers of dropout, in NumPy. Each target's kernels give these very bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

PER_COUNTER = 8  # elements, which take 16 bits each
_MULTIPLIERS, _INCREMENTS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Any], key: Sequence[int]) -> list[Any]:
    """Philox4x32-10. The four words of `counter` are ints or arrays of 64-bit ones."""
    a, b, c, d = counter
    for step in range(10):
        low, high = ((k + step * more) & _WORD for k, more in zip(key, _INCREMENTS, strict=True))
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        mixed = second >> 32 ^ b ^ low, second, first >> 32 ^ d ^ high, first
        a, b, c, d = (word & _WORD for word in mixed)
    return [a, b, c, d]


def uniform(np: Any, seed: int, stream: int, positions: Any) -> Any:
    """A multiple of 2**-16 for each position. The key is the seed, and the counter is
    (position // 8 in two words, stream, 0). Its result is cut into eight halves of words."""
    blocks = np.arange(positions.size // PER_COUNTER + 1, dtype=np.uint64)
    counter = (blocks & _WORD, blocks >> 32, blocks * 0 + stream, blocks * 0)
    words = philox(counter, (seed & _WORD, seed >> 32 & _WORD))
    halves = np.stack([word >> shift & 0xFFFF for word in words for shift in (0, 16)], -1)
    return halves.reshape(-1)[positions] * 2.0**-16
