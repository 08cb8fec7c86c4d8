"""What becomes one kernel, what does not, and that either way the result is the interpreter's."""

import numpy as np
import pytest

import normc as nc
from normc.compiler.assembly import regions
from normc.compiler.problem import from_hints
from normc.ir.graph import finish
from normc.passes.simplify import rfactor
from normc.schedules.shape_env import ShapeEnv


def by_hand(x, w):
    centered = x - nc.mean(x, -1, keepdims=True)
    return centered * nc.rsqrt(nc.mean(centered * centered, -1, keepdims=True) + 1e-5) * w


def quantized(x, w):
    y = nc.rms_norm(x, w)
    scale = nc.max(nc.abs(y), -1, keepdims=True) / 448
    return y / scale, scale


def deep(x, w):
    for _ in range(5):
        x = nc.layer_norm(nc.tanh(x), w)
    return x


def long(x, w):
    for i in range(150):
        x = nc.tanh(x) + w * (i % 3)
    return nc.rms_norm(x)


def crossed(x, w):
    """Fusing the two norms of rows would put the norm of columns in a cycle."""
    rows = nc.layer_norm(x, w)
    return nc.layer_norm(rows + nc.normalize(rows, 0))


ONE_KERNEL = {
    "prologue and epilogue": lambda x, w: nc.gelu(nc.layer_norm(x * 2 + w, w)).astype("float64"),
    "two outputs": lambda x, w: (nc.rms_norm(x + w, w), x + w),
    "second reduction": quantized,
    "by hand": by_hand,
    "chained": lambda x, w: nc.rms_norm(x + nc.layer_norm(x, w)),
    "side by side": lambda x, w: nc.relu(nc.layer_norm(x) + nc.rms_norm(x * w)),
    "slice": lambda x, w: nc.rms_norm(x[:, 16:48], w[:32]),
    "reshape": lambda x, w: nc.rms_norm(x.reshape(24, 4, 16)).reshape(24, 64) * w,
}
SEVERAL = {
    "deep": (deep, "at most 3 dependent reductions"),
    "long": (long, "at most 256 operations"),
    "crossed": (crossed, "other axes"),
    "unrelated": (lambda x, w: (nc.rms_norm(x), nc.exp(w)), "shares no reduction"),
    "regrouped": (lambda x, w: nc.rms_norm(nc.rms_norm(x).reshape(64, 24)), "reshaped across"),
}


def compiled(body):
    """The function, once its results are seen to be right."""
    rng = np.random.default_rng(0)
    arguments = rng.standard_normal((24, 64), np.float32), rng.standard_normal(64, np.float32)
    actual, expected = (nc.jit(body, target=target)(*arguments) for target in ("emulator", "numpy"))
    for got, wanted in zip(
        *(r if isinstance(r, tuple) else (r,) for r in (actual, expected)), strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
    return nc.jit(body, target="emulator").compiled(*arguments)


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_a_norm_and_its_neighbours_are_one_kernel(name):
    assert len(compiled(ONE_KERNEL[name]).kernels) == 1


@pytest.mark.parametrize("name", SEVERAL)
def test_what_cannot_fuse_still_compiles_and_says_why(name):
    body, reason = SEVERAL[name]
    function = compiled(body)
    assert len(function.kernels) > 1 and reason in function.explain()


def test_inference_batch_norm_is_one_map_kernel():
    g = nc.Graph()
    x = g.input("x", (8, 16, 6, 6), "float16", layout="channels_last")
    mean, var = (g.input(name, (16,), "float32") for name in ("mean", "var"))
    g.output(nc.relu(nc.batch_norm(x, running_mean=mean, running_var=var, training=False)))
    assert [kernel.name for kernel in nc.compile(g, target="emulator").kernels] == ["graph_map"]


@pytest.mark.parametrize("batch", [1, 4, "batch"])
@pytest.mark.parametrize(
    "norm",
    [lambda x, w, b: nc.group_norm(x, 2, w, b), nc.instance_norm, nc.batch_norm],
    ids=["group", "instance", "batch"],
)
def test_a_channel_norms_backward_takes_two_sums_over_the_image(norm, batch):
    g = nc.Graph()
    x = g.input("x", (batch, 16, 4096), "float32")
    g.output(nc.silu(norm(x, *(g.input(name, (16,), "float32") for name in "wb"))))
    program = finish(nc.vjp(g))
    _, (task,) = regions(program, from_hints(program, {"batch": 4}).layouts, ShapeEnv(None), True)
    image = frozenset(axis for axis in task.stores[0].access.axes if axis.size == 4096)
    staged = rfactor(task, image)
    assert sum(term.op == "sum" and term.attr == image for term in staged.terms) == 2


@pytest.mark.parametrize("second", [(2,), (1, 2), (0, 2), (0, 1, 2)])
@pytest.mark.parametrize("shape", [(3, 5, 40), (1, 5, 40), (1, 1, 40)])
def test_sums_that_differ_by_a_factor_are_each_right(shape, second, target):
    def sums(x, a, b):
        return nc.sum(x * a * x, 2), nc.sum(b * x * x * a, second), nc.sum(x * x * 3, 2)

    random = np.random.default_rng(0)
    arrays = [random.uniform(1, 2, s).astype(np.float32) for s in (shape, (5, 1), (3, 1, 1))]
    x, a, b = arrays
    expected = (x * a * x).sum(2), (b * x * x * a).sum(second), (x * x * 3).sum(2)
    for found, wanted in zip(nc.jit(sums, target=target)(*arrays), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_a_sum_of_a_very_long_product_compiles(target):
    def total(x):
        y = x
        for _ in range(1100):
            y = y * x
        return nc.sum(y, -1)

    x = np.float32([[1, 1, -1], [1, -1, -1]])
    np.testing.assert_array_equal(nc.jit(total, target=target)(x), [1, -1])


@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_what_is_scaled_before_it_is_squared_stays_in_range(scale, target):
    def sums(x):
        y = x * (1 / nc.max(nc.abs(x), -1, keepdims=True))
        return nc.sum(y * y, -1), nc.sum(y * y, (0, 1))

    rows, total = nc.jit(sums, target=target)(np.full((2, 64), scale, np.float32))
    np.testing.assert_allclose([*rows, total], [64, 64, 128], rtol=1e-5)


def test_a_maximums_winners_are_found_once_though_rope_reads_them_at_two_indices():
    """Statistics that are summed a second time may round otherwise, and leave no winner."""
    g = nc.Graph()
    x, table = g.input("x", (64, 9), "float32"), g.input("table", (4,), "float32")
    g.output(nc.max(nc.batch_norm(nc.rope(x, table, table, interleaved=True))))
    program = finish(nc.vjp(g))
    _, tasks = regions(program, from_hints(program, {}).layouts, ShapeEnv({}), reorder=True)
    assert len({term for task in tasks for term in task.terms if term.op == "eq"}) == 1
