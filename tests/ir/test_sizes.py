"""Arithmetic on symbolic sizes agrees with arithmetic on their values."""

import random

from normc.ir import sizes


def test_sums_of_quotients_keep_their_value():
    rng = random.Random(0)
    for _ in range(300):
        values, dims = {"n": rng.randint(1, 40), "m": rng.randint(1, 40)}, []
        for _ in range(rng.randint(1, 3)):
            top = sizes.plus(*map(sizes.symbol, rng.choices("nm", k=2)), rng.randint(0, 9))
            whole = sizes.evaluate(top, values)
            bottom = rng.choice([d for d in range(1, whole + 1) if whole % d == 0])
            dims.append(sizes.divide(top, bottom, whole=False) * rng.randint(-3, 3))
        dims.append(rng.randint(-3, 3))
        total = sum(sizes.evaluate(dim, values) for dim in dims)
        assert sizes.evaluate(sizes.plus(*dims), values) == total
        assert sum(sizes.evaluate(term, values) for term in sizes.terms(*dims)) == total
        assert not sizes.always_at_most(sizes.plus(*dims), total - 1)
