"""Building graphs: shapes, dtypes, symbolic sizes, limits, and the errors for bad arguments."""

import itertools
import operator

import numpy as np
import pytest
import torch

import normc as nc
from normc.errors import NeedsStaticSize
from normc.ir.graph import MAX_NODES, MAX_RANK, finish
from tests.ir.expressions import run

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def new(x, shape, dtype="float32"):
    return x._graph.input(f"input{len(x._graph._inputs)}", shape, dtype)


@pytest.mark.parametrize("shapes", [((3,), (3,)), ((3,), ()), ((), ())])
def test_promotion_follows_torch(shapes):
    for dtypes in itertools.product(FLOATS, [*FLOATS, torch.bool, torch.int8]):
        g = nc.Graph()
        a, b = map(g.input, "ab", shapes, dtypes)
        x, y = (torch.ones(s, dtype=d) for s, d in zip(shapes, dtypes, strict=True))
        assert getattr(torch, (a * b).dtype) == getattr(torch, (b * a).dtype) == (x * y).dtype


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_numbers_and_parameters_do_not_widen(dtype):
    g = nc.Graph()
    x = g.input("x", ("n", 4), dtype)
    results = (
        *(x * 2.5, np.float64(2) * x, x + g.scalar("s") * 2, x / x.shape[0], nc.mean(x)),
        nc.layer_norm(x, new(x, (4,), "float32"), new(x, (4,), "float64")),
    )
    assert {y.dtype for y in results} == {dtype}


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16"), torch.float16])
def test_a_dtype_can_be_spelled_in_any_library(dtype):
    assert nc.Graph().input("x", (), dtype).dtype == "float16"


@pytest.mark.parametrize(
    "index",
    [
        *(1, -1, None, ..., (), np.s_[1:], np.s_[:, ::2], np.s_[..., -2:], np.s_[:, None, 1]),
        *(np.s_[::-1, 3:0:-2], np.s_[2:1], np.s_[-99:99], np.s_[0, 1, 2], np.s_[None, ..., None]),
    ],
    ids=str,
)
def test_indexing_follows_numpy(index):
    x = torch.arange(60.0).reshape(3, 4, 5)
    np.testing.assert_array_equal(run(lambda x: x[index], x), x.numpy()[index], strict=True)


def test_a_value_unpacks_along_its_first_axis():
    def difference(x):
        a, b = x
        return a - b

    assert run(difference, torch.tensor([[5.0], [3.0]])) == 2


def test_symbolic_sizes_multiply_and_divide():
    x = nc.Graph().input("x", ("n", "s", 6), "float32")
    n, s, _ = x.shape
    assert str(x.reshape(-1, 3).shape) == "('2*n*s', 3)"
    assert str(x.reshape(n * s, 6).reshape(n, -1).shape) == "('n', '6*s')"
    assert (4 * n * s) // (2 * s) == n * 2
    assert x[:, 0].shape[1:] == (6,)


@pytest.mark.parametrize(
    "use",
    [
        *(lambda x, n: n + 1, lambda x, n: n > 4, lambda x, n: n == 4, lambda x, n: n // 2),
        *(
            lambda x, n: int(n),
            lambda x, n: x[::2],
            lambda x, n: x[4:1:-1],
            lambda x, n: x.reshape(4),
        ),
        lambda x, n: x + new(x, (4,)),
    ],
)
def test_what_needs_a_symbols_value_names_the_symbol(use):
    x = nc.Graph().input("x", ("n",), "float32")
    with pytest.raises(NeedsStaticSize) as error:
        use(x, x.shape[0])
    assert error.value.symbols == ("n",)


@pytest.mark.parametrize(
    ("build", "size", "message"),
    [
        (lambda x: x[:, 3], 3, "size c to be at least 4"),
        (lambda x: nc.max(x, 1), 0, "max: got an empty axis"),
        (lambda x: nc.group_norm(x, 4), 6, "c = 6"),
        (lambda x: nc.batch_norm(x.permute(1, 0)), 1, "more than 1 value per channel"),
    ],
)
def test_rules_about_symbolic_sizes_are_held_at_the_call(build, size, message):
    g = nc.Graph()
    g.output(build(g.input("x", (2, "c"), "float32")))
    finish(g).check_sizes({"c": 8})
    with pytest.raises(ValueError, match=message):
        finish(g).check_sizes({"c": size})


# x has the shape (2, 6, 4).
BAD_VALUES = {
    "already has an input called 'x'": lambda x: x._graph.input("x", (), "float32"),
    "got the size -1": lambda x: new(x, (-1,)),
    "got the layout 'nhwc'": lambda x: x.with_layout("nhwc"),
    r"add: got the shapes \(2, 6, 4\) and \(6\)": lambda x: x + new(x, (6,)),
    "another graph": lambda x: x + nc.Graph().scalar("s"),
    r"reshape: got \(5, -1\)": lambda x: x.reshape(5, -1),
    r"reshape: got \(-1, -1\)": lambda x: x.reshape(-1, -1),
    "each of the 3 axes once": lambda x: x.permute(1, 0),
    "sum: axes: got axis 3": lambda x: nc.sum(x, 3),
    "no axis twice": lambda x: nc.mean(x, (2, -1)),
    "within the size 2": lambda x: x[2],
    "at most 3 indices": lambda x: x[0, 0, 0, 0],
    "step of 0": lambda x: x[::0],
    "clip: got no bounds": nc.clip,
    "approximate='fast'": lambda x: nc.gelu(x, "fast"),
    "max: got an empty axis": lambda x: nc.max(x[:0]),
    r"weight: got the shape \(6\), expected \(4\)": lambda x: nc.layer_norm(x, new(x, (6,))),
    "axes: got none": lambda x: nc.normalize(x, ()),
    "eps: got -1": lambda x: nc.rms_norm(x, eps=-1),
    "eps: got the shape": lambda x: nc.rms_norm(x, eps=x),
    "groups=4.* 6 channels": lambda x: nc.group_norm(x, 4),
    "groups=0": lambda x: nc.group_norm(x, 0),
    "channel_axis: got 0": lambda x: nc.instance_norm(x, channel_axis=0),
    "expected a batch and channels": lambda x: nc.batch_norm(x[0, 0]),
    "more than 1 value per channel": lambda x: nc.batch_norm(x[:1, :, 0]),
    "both running_mean and running_var": lambda x: nc.batch_norm(x, training=False),
    "must be two inputs": lambda x: nc.batch_norm(
        x, running_mean=x[0, :, 0], running_var=x[1, :, 0]
    ),
    "it has no outputs": lambda x: finish(x._graph),
    r"at most 2\*\*56 elements": lambda x: new(x, (2**30, 1)) + new(x, (2**30,)),
    "add: got a number too large": lambda x: x + 10**400,
    "pow: got a number too large": lambda x: x**10**400,
    "eps: got -2": lambda x: nc.rms_norm(x, eps=np.float32(-2)),
    f"at most {MAX_RANK}": lambda x: new(x, (1,) * (MAX_RANK + 1)),
}
BAD_TYPES = {
    "got dtype int16": lambda x: new(x, (), "int16"),
    "got the shape 'n'": lambda x: new(x, "n"),
    "got 2.0, expected an int": lambda x: new(x, (2.0,)),
    "name: got 3": lambda x: x._graph.scalar(3),
    "output 0: got float": lambda x: x._graph.output(1.0),
    "no truth value.*where": lambda x: bool(x > 0),
    "not a Python number": float,
    "no axes to iterate over": lambda x: list(nc.sum(x)),
    "mul: got ndarray": lambda x: x * np.ones(4),
    "relu: got Tensor": lambda x: nc.relu(torch.ones(4)),
    "condition of dtype float32": lambda x: nc.where(x, x, x),
    "has no arithmetic": lambda x: x.astype("float8_e5m2") + 1,
    "index: got list": lambda x: x[[0, 1]],
    "layer_norm: x: got dtype int8": lambda x: nc.layer_norm(x.astype("int8")),
    "clip: max: got str": lambda x: nc.clip(x, 0, "1"),
    "center: got 'no'": lambda x: nc.normalize(x, -1, center="no"),
    "sum: keepdims: got 2": lambda x: nc.sum(x, 1, 2),
    "training: got None": lambda x: nc.batch_norm(x, training=None),
    "not NumPy's": np.asarray,
    "use normc.scatter": lambda x: x.__setitem__(x > 0, 1),
    "graph: got Value": finish,
    "numpy.exp: .*use normc.exp": np.exp,
    "sigmoid: .*use normc.sigmoid": torch.sigmoid,
    "add: got ndarray": lambda x: np.ones(4) + x,
    "add: got Tensor": lambda x: torch.ones(4) + x,
    "no matrix product": lambda x: x @ x,
    "mean: got the keyword axis=, expected one of x, axes": lambda x: nc.mean(x, axis=1),
    "rms_norm: got the keyword dim=": lambda x: nc.rms_norm(x, dim=1),
}


@pytest.mark.parametrize("message", [*BAD_VALUES, *BAD_TYPES])
def test_a_bad_argument_is_named(message):
    x = nc.Graph().input("x", (2, 6, 4), "float32")
    with pytest.raises(ValueError if message in BAD_VALUES else TypeError, match=message) as error:
        (BAD_VALUES | BAD_TYPES)[message](x)
    assert isinstance(error.value, nc.NormcError)


@pytest.mark.parametrize(("name", "advice"), [("silu", "normc.silu"), ("t", "x.T")])
def test_an_array_s_attribute_is_refused_with_what_to_write(name, advice):
    with pytest.raises(AttributeError, match=advice) as error:
        getattr(nc.Graph().input("x", (2, 4), "float32"), name)
    assert isinstance(error.value, nc.NormcError)


@pytest.mark.parametrize(
    "name",
    ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "eq", "ne"],
)
def test_a_numpy_scalar_on_the_left_is_a_number(name):
    op, x = getattr(operator, name), np.array([1, 2, 3], np.float32)
    result = nc.jit(lambda x: op(np.float32(2), x), target="numpy")(x)
    np.testing.assert_array_equal(result, op(np.float32(2), x))


def test_a_graph_runs_up_to_its_size_limit_and_is_refused_past_it():
    g = nc.Graph()
    x = g.input("x", (1,), "float32")
    for _ in range(MAX_NODES - 1):
        x = -x
    g.output(x)
    assert nc.compile(g, target="numpy")(torch.ones(1)) == -1
    with pytest.raises(ValueError, match=f"over {MAX_NODES} operations"):
        nc.relu(x)
