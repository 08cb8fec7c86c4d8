"""A write in a jit function does to the caller's arrays what it does in PyTorch."""

import numpy as np
import pytest
import torch

import normc as nc
from tests import support
from tests.support import randn


def add(x, y):
    x += y


def part(x, y):
    x[..., :8] = y[..., 8:] * 2


def through_views(x, y):
    earlier = x[1]
    x.T[::2].unflatten(0, (2, 4))[1] *= 3
    return earlier + y[0], x * 1


def steps(x, y):
    x[:, 0::2], x[:, 1::2] = x[:, 1::2] * y[:, :8], x[:, 0::2] * 1
    x[0, 1:] = 0.5


def shift(x, y):
    x[1:] = x[:-1].clone()
    x[:, 1:] += x[:, :-1] * 1


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y[...] = old


def in_a_copy(x, y):
    h = x * 2
    row = h[0]
    h[:, 3] = y[:, 0]
    row -= 1
    return (h,)


def residual(x, y):
    x += y
    return x * x.square().mean(-1, keepdim=True).rsqrt(), x


WRITERS = [add, part, through_views, steps, shift, swap, in_a_copy, residual]


def outcome(function, device, tracked):
    """The results, the arguments afterwards, and with `tracked` the gradients of all those."""
    leaves = [randn(3, 16, device=device, seed=i).requires_grad_(tracked) for i in range(2)]
    x, y = (leaf * 1 for leaf in leaves)
    found = [*(function(x, y) or ()), x, y]
    loss = sum(
        (value * randn(*value.shape, device=device, seed=7 + i)).sum()
        for i, value in enumerate(found)
    )
    return *found, *(torch.autograd.grad(loss, leaves) if tracked else ())


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("function", WRITERS)
def test_a_write_is_torchs(function, tracked, target, device):
    fn = nc.jit(function, target=target)
    # torch itself cannot differentiate every one of these, but can once each operand is a copy.
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        expected = outcome(function, device, tracked)
    for _ in ("cold", "warm"):
        torch.testing.assert_close(outcome(fn, device, tracked), expected)


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("function", [add, part, residual])
def test_a_write_under_torch_compile(function, tracked):
    torch._dynamo.reset()
    device, fn = "cuda" if torch.cuda.is_available() else "cpu", nc.jit(function)
    compiled = torch.compile(lambda x, y: fn(x, y), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        outcome(compiled, device, tracked), outcome(function, device, tracked)
    )


def test_an_argument_that_is_written_is_returned_itself(target, device):
    x, y = randn(3, 16, device=device), randn(3, 16, device=device, seed=1)
    fn = nc.jit(residual, target=target)
    assert fn(x, y)[1] is x and len(fn.compiled(x, y).program.outputs) == 1


def test_a_later_read_sees_the_rounded_value(target, device):
    def function(x):
        x += 2.0**-10
        return x.float()

    x = torch.ones(8, dtype=torch.bfloat16, device=device)
    assert nc.jit(function, target=target)(x).tolist() == [1] * 8


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("hold", ["registers", "shared", "memory"])
@pytest.mark.parametrize("order", ["forward", "reverse"])
def test_rope_in_place_reads_a_pair_before_it_writes_either(
    interleaved, hold, order, target, device, monkeypatch
):
    def turned(x, cos, sin):
        return nc.rope(nc.rms_norm(x), cos, sin, interleaved=interleaved)

    def in_place(x, cos, sin):
        x[:, :1024] = turned(x[:, :1024], cos, sin)

    monkeypatch.setenv("NORMC_EMULATOR_ORDER", order)
    x, cos, sin = (randn(3, n, device=device, seed=i) for i, n in enumerate((1040, 512, 512)))
    expected = torch.cat([nc.jit(turned, target=target)(x[:, :1024], cos, sin), x[:, 1024:]], 1)
    fn = nc.jit(in_place, target=target, schedule=nc.Schedule().threads(128).rows(1).hold(hold))
    fn(x, cos, sin)
    support.assert_matches(x, expected)
    if target in ("cuda", "emulator") and hold != "memory":
        assert len(fn.compiled(x, cos, sin).kernels) == 1


def test_interleaved_views_are_written_and_overlapping_ones_are_refused(target, device):
    fn, packed = nc.jit(swap, target=target), torch.arange(32.0, device=device).reshape(2, 16)
    for _ in range(3):
        fn(packed[:, :4], packed[:, 4:8])
    assert packed[1, :9].tolist() == [20, 21, 22, 23, 16, 17, 18, 19, 24]
    for tracked in (False, True):
        wide = torch.zeros(2, 16, device=device, requires_grad=tracked) * 1
        with pytest.raises(ValueError, match="overlaps"):
            fn(wide[:, :8], wide[:, 4:12])


def test_a_leaf_that_requires_grad_is_not_written():
    x = torch.ones(4, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        nc.jit(add)(x, torch.ones(4))
    with torch.no_grad():
        nc.jit(add)(x, torch.ones(4))
    assert x.tolist() == [2] * 4


def test_numpy_arrays_are_written_unless_they_are_read_only():
    x = np.ones(4, np.float32)
    nc.jit(add)(x, np.ones(4, np.float32))
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        nc.jit(add)(x, np.ones(4, np.float32))
    assert x.tolist() == [2] * 4


def test_a_jax_array_is_rebound():
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.ones((3, 16))
    _, h = nc.jit(residual)(x, x * 2)
    assert (float(h[0, 0]), float(x[0, 0])) == (3, 1)
    with pytest.raises(ValueError, match="immutable"):
        nc.jit(part)(x, x * 2)


UNCERTAIN = [
    (lambda x: x[:, :2].reshape(-1), "use `view`"),
    (lambda x: x.T.flatten(), "use `view`"),
    (lambda x: x.with_layout("contiguous"), "`with_layout`"),
    (lambda x: x.detach()[0], "through `detach`"),
]


@pytest.mark.parametrize(("view", "reason"), UNCERTAIN)
def test_what_torch_may_copy_is_not_guessed_at(view, reason):
    x = nc.Graph().input("x", (2, 3), "float32")
    with pytest.raises(ValueError, match=f"may share its memory with x: .*{reason}"):
        add(view(x), 1)
    for written in (0, 1):
        pair = [h := x * 2, view(h)]
        add(pair[written], 1)
        with pytest.raises(ValueError, match=f"may share its memory.*{reason}"):
            nc.relu(pair[1 - written])


def write_merged(x):
    x.flatten(0, 1)[1] = 1.0


def read_merged(x):
    rows = x.reshape(-1, x.shape[-1])
    x += 1
    return rows * 1


@pytest.mark.parametrize("function", [write_merged, read_merged])
def test_a_reshape_of_an_argument_shares_writes_only_if_it_is_a_view_in_torch(function):
    fn = nc.jit(function, target="numpy")
    for _ in range(2):
        x, twin = (torch.zeros(2, 3, 8)[..., :4] for _ in range(2))
        torch.testing.assert_close((fn(x), x), (function(twin), twin))
        for x in (torch.zeros(2, 4, 4)[:, :3], np.zeros((3, 2, 4), np.float32).swapaxes(0, 1)):
            with pytest.raises(ValueError, match="x: got an array whose axes 0 and 1 are not"):
                fn(x)
            assert not x.any()


def test_view_merges_the_axes_of_a_slice(target, device):
    def function(qkv):
        q = qkv[..., :8].view(-1, 2, 4)
        q *= q.sum(-1, keepdim=True)

    x, twin = (randn(2, 3, 24, device=device) for _ in range(2))
    nc.jit(function, target=target)(x)
    function(twin)
    torch.testing.assert_close(x, twin)


def test_out_has_a_place_for_an_argument_that_is_written_and_returned():
    fn, (x, y, out) = nc.jit(residual, target="numpy"), torch.ones(3, 4)
    for second in (None, x):
        first, returned = fn(x, y, out=(out, second))
        assert first is out and returned is x
    with pytest.raises(ValueError, match=r"out\[1\]: got another array, expected None or x"):
        fn(x, y, out=(out, torch.ones(4)))
    with pytest.raises(ValueError, match="expected 2: one for each array that the function"):
        fn(x, y, out=out)


def test_a_broadcast_view_is_not_written_and_a_cast_is_a_copy():
    x = nc.Graph().input("x", (1, 3), "float32")
    with pytest.raises(ValueError, match="broadcast view"):
        add(x.expand(2, 3), 1)
    add(x.astype("float32"), 1)
    assert not x._graph._updates
