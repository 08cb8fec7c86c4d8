"""What a jit function computes does not depend on the shapes that it has seen."""

import copy
import json
import math
import numbers
from fractions import Fraction

import numpy as np
import pytest
import torch

import normc as nc
from normc.api import tracing
from normc.errors import NeedsStaticSize


def or_else(use):
    def swallowing(n):
        try:
            return use(n)
        except Exception:
            return -1

    return swallowing


VALUES = {
    "dict": lambda n: {8: 2, 16: 4}.get(n, 1),
    "set": lambda n: n in {16, 32},
    "tuple": lambda n: n in (16, 32),
    "shape": lambda n: (2, n) == (2, 16),
    "hash": hash,
    "format": lambda n: int(f"{n:d}"),
    "percent": lambda n: len("%d" % n),  # noqa: UP031
    "method": lambda n: n.bit_length(),
    "math": math.log2,
    "floor": math.floor,
    "round": round,
    "shift": lambda n: n >> 1,
    "bits": lambda n: 31 & n,
    "divmod": lambda n: divmod(n, 3)[0],
    "negative": lambda n: n * -2,
    "repeat": lambda n: len("a" * n),
    "range": lambda n: len(range(n)),
    "numpy": lambda n: int(np.prod((2, n))),
    "numpy scalar": lambda n: int(np.int64(2) * n),
    "fraction": lambda n: n == Fraction(16),
}
APPEARANCES = {
    "str": lambda n: len(str(n)),
    "repr": lambda n: len(repr((n,))),
    "f-string": lambda n: f"{n}".isdigit(),
    "json": lambda n: len(json.dumps(n)),
    "len": len,
    "int": lambda n: isinstance(n, int),
    "is str": lambda n: isinstance(n, str),
    "integral": lambda n: isinstance(n, numbers.Integral),
    "type": lambda n: type(n) is int,
    "str method": lambda n: hasattr(n, "upper"),
    "copy": copy.deepcopy,
}
USES = {**VALUES, **APPEARANCES}


@pytest.mark.parametrize("name", USES)
def test_a_use_of_a_size_sees_its_value(name):
    use = or_else(USES[name])
    fn = nc.jit(lambda x: x * use(x.shape[0]), target="numpy")
    for size in (8, 16, 100, 8):
        assert fn(np.ones(size))[0] == use(size)


@pytest.mark.parametrize("name", ["dict", "str", "int", "type"])
def test_a_use_of_a_size_sees_its_value_under_torch_compile(name):
    torch._dynamo.reset()
    use = or_else(USES[name])
    fn = nc.jit(lambda x: x * use(x.shape[0]), target="numpy")
    twin = torch.compile(lambda x: fn(x), backend="aot_eager", dynamic=True, fullgraph=True)
    for size in (8, 16):
        assert twin(torch.ones(size))[0] == use(size)


@pytest.mark.parametrize("name", VALUES)
def test_a_graph_refuses_a_use_that_needs_the_value(name):
    (n,) = nc.Graph().input("x", ("n",), "float32").shape
    with pytest.raises(NeedsStaticSize, match="symbolic size n"):
        VALUES[name](n)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("attempt", [lambda x: x[5], lambda x: x[-1], lambda x: x.reshape(-1, 4)])
def test_an_error_that_the_function_handles(attempt, dynamo):
    def function(x):
        try:
            return nc.sum(attempt(x))
        except ValueError:
            return nc.sum(x) * -1

    torch._dynamo.reset()
    fn = nc.jit(function, target="numpy")
    twin = torch.compile(lambda x: fn(x), backend="aot_eager") if dynamo else fn
    for size in (8, 12, 3, 16):
        x = torch.arange(float(size))
        assert twin(x) == nc.jit(function, target="numpy")(x)


def test_a_size_that_was_stored_keeps_its_value():
    widths = []
    fn = nc.jit(lambda x: widths.append(x.shape[0]) or x * widths[len(widths) // 2], target="numpy")
    assert [fn(np.ones(size))[0] for size in (2, 3, 4, 5, 6)] == [2, 3, 3, 4, 4]
    assert widths == [2, 3, 4, 5, 6]


def test_shapes_and_arithmetic_keep_a_size_symbolic(monkeypatch):
    @nc.jit(target="numpy")
    def fn(x, y):
        if x.shape != y.shape:
            raise ValueError(f"got {x.shape} and {y.shape}")
        rows, width = x.shape
        return nc.sum((x + y).reshape(rows * 2, width // 2), 0) / rows

    for rows in (2, 3):
        fn(np.ones((rows, 4)), np.ones((rows, 4)))
    monkeypatch.setattr(tracing, "trace", None)
    assert fn(np.ones((7, 4)), np.ones((7, 4))).tolist() == [4, 4]
