"""Concatenation, padding, gathers, scatters and RoPE: their values, their errors, their kernels."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import normc as nc
from normc.ir.graph import finish
from normc.ir.sizes import evaluate
from normc.passes.partition import partition
from tests import support
from tests.support import assert_matches, randn


def rope(x, cos, sin, interleaved=False):
    head, tail = x.split([2 * cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], -1)
    a, b = (head[..., 0::2], head[..., 1::2]) if interleaved else head.chunk(2, -1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), tail], -1)


def assert_with_gradients(fn, reference, *arrays):
    leaves = [x.requires_grad_() for x in arrays]
    y = fn(*leaves)
    assert_matches(y, reference(*(x.double() for x in leaves)))
    dy = randn(*y.shape, dtype=y.dtype, device=y.device, seed=9)
    pairs = zip(
        torch.autograd.grad(y, leaves, dy), support.gradients(reference, leaves, dy), strict=True
    )
    for got, exact in pairs:
        support.assert_accurate(got, exact)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("width", "pairs"), [(64, 32), (64, 8), (20, 7)])
def test_rope_after_a_norm(width, pairs, interleaved, target, device):
    shapes = [(5, 3, width), (width,), (5, 1, pairs), (5, 1, pairs)]
    arrays = [randn(*shape, device=device, seed=i) for i, shape in enumerate(shapes)]
    arrays[0] = arrays[0].bfloat16()
    fn = nc.jit(
        lambda x, w, c, s: nc.rope(nc.rms_norm(x, w), c, s, interleaved=interleaved), target=target
    )
    assert_with_gradients(
        fn, lambda x, w, c, s: rope(support.rms_norm(x, w), c, s, interleaved), *arrays
    )


def test_a_group_may_lie_across_a_seam(target, device):
    a, b = (support.channels_last(randn(2, c, 4, 4, device=device, seed=c)) for c in (16, 8))
    fn = nc.jit(lambda a, b: nc.group_norm(nc.concatenate([a, b], 1), 4), target=target)
    assert_with_gradients(fn, lambda a, b: support.group_norm(torch.cat([a, b], 1), 4), a, b)


@pytest.mark.parametrize("widths", [1, (2, 0), [(1, 2)], [(0, 1), (3, 0)], ((1,), (2,))])
def test_pad_reads_its_widths_as_numpy_does(widths):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    y = nc.jit(lambda x: nc.pad(x, widths, -1.5), target="numpy")(x)
    np.testing.assert_array_equal(y, np.pad(x, widths, constant_values=-1.5))


def test_padding_is_not_what_the_norm_makes_of_zeros(target, device):
    x = randn(3, 8, device=device)
    y = nc.jit(lambda x: nc.pad(nc.rms_norm(x, eps=0.0), [(1, 1), (0, 0)]) + 1, target=target)(x)
    assert_matches(y, F.pad(support.rms_norm(x, eps=0), (0, 0, 1, 1)) + 1)


def causal_step(x, cache, l2_norm=nc.l2_norm, cat=nc.concatenate, pad=nc.pad):
    """A video VAE's: channels are last, and the last two frames are kept for the next step."""
    y = l2_norm(x)
    return pad(cat([cache, y]), [(0, 0), (1, 1), (1, 1), (0, 0)]), y[-2:]


def test_a_part_of_a_result_is_stored_by_the_loop_of_the_whole(target, device):
    def reference(x, cache):
        pad = lambda y, _: F.pad(y, (0, 0, 1, 1, 1, 1))  # noqa: E731
        return causal_step(x, cache, lambda x: F.normalize(x, dim=-1), torch.cat, pad)

    fn = nc.jit(lambda x, cache: causal_step(x, cache), target=target)
    x, cache = randn(4, 3, 5, 24, device=device), randn(2, 3, 5, 24, device=device, seed=1)
    for got, exact in zip(fn(x, cache), reference(x.double(), cache.double()), strict=True):
        assert_matches(got, exact)


def test_a_padded_norm_and_its_last_frames_are_one_loop_beside_one_for_each_face():
    g = nc.Graph()
    x, cache = (g.input(name, (n, 60, 104, 96), "bfloat16") for name, n in (("x", 4), ("old", 2)))
    g.output(*causal_step(x, cache))
    assert "1 kernel in 6 fused regions" in nc.compile(g, target="sm_90").explain()


@pytest.mark.parametrize("axis", [0, 1])
def test_parts_of_a_norm_and_of_its_statistic(axis, target, device):
    def parts(x):
        mean = x.mean(axis)
        y = x - mean.unsqueeze(axis)
        return y, y[1:-2], y[:, 3:], y[2:4, 1:9], mean, mean[2:7]

    x = randn(11, 40, device=device)
    for got, exact in zip(nc.jit(parts, target=target)(x), parts(x.double()), strict=True):
        assert_matches(got, exact)


def test_sizes_add_up_when_they_are_symbolic(target, device):
    g = nc.Graph()
    a, b = g.input("a", ("n", 8), "float32"), g.input("b", ("m", 8), "float32")
    joined = nc.pad(nc.concatenate([nc.rms_norm(a), b]), [(2, 1), (0, 0)])
    g.output(nc.layer_norm(joined[1:], axes=0, eps=0.1))
    fn = nc.compile(g, target=target)

    def reference(a, b):
        padded = F.pad(torch.cat([support.rms_norm(a), b]), (0, 0, 1, 1))
        return support.layer_norm(padded, axes=0, eps=0.1)

    for n, m in ((3, 5), (1, 2)):
        assert_with_gradients(
            fn, reference, randn(n, 8, device=device), randn(m, 8, device=device, seed=1)
        )
    empty, b = randn(0, 8, device=device), randn(2, 8, device=device)
    assert_matches(fn(empty, b), reference(empty, b.double()))


def test_a_slice_is_cut_short_as_in_python_whatever_sizes_came_before():
    fn = nc.jit(lambda x: x[2:6] * x[-1] + x[1:-1].sum(), target="numpy")
    for n in (8, 9, 5, 2, 1, 7):
        x = np.arange(n, dtype=np.float32)
        np.testing.assert_array_equal(fn(x), x[2:6] * x[-1] + x[1:-1].sum())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_gather_and_the_gradient_of_its_table(dtype, target, device):
    index = torch.tensor([[4, -1, 0], [2, 2, -5]], dtype=dtype, device=device)
    fn = nc.jit(lambda table, index: nc.rms_norm(table[index, 8:]), target=target)
    table = randn(5, 24, device=device)
    assert_with_gradients(lambda t: fn(t, index), lambda t: support.rms_norm(t[index, 8:]), table)


def test_scatter_skips_negative_slots(target, device):
    cache, values = torch.zeros(3, 2, 16, device=device), randn(4, 16, device=device)
    slots = torch.tensor([5, -1, 0, -7], device=device)
    fn = nc.jit(lambda c, s, v: nc.scatter(c.reshape(6, 16), s, v * 2), target=target)
    assert fn(cache, slots, values) is None
    expected = torch.zeros(6, 16, device=device)
    expected[[5, 0]] = values[[0, 2]] * 2
    assert torch.equal(cache.view(6, 16), expected)


def test_a_scatter_reads_its_slots_before_they_are_written(target, device):
    def step(cache, slots, values):
        nc.scatter(cache, slots, values + cache[slots])
        slots += 1

    cache, slots = torch.ones(4, 8, device=device), torch.tensor([2, 0], device=device)
    nc.jit(step, target=target)(cache, slots, torch.ones(2, 8, device=device))
    assert (cache[:, 0].tolist(), slots.tolist()) == ([2, 1, 2, 1], [3, 1])


OUT_OF_RANGE = {
    "gather": ("lambda t, i: t[i] * 2", (4, -5, 2**40)),
    "scatter": ("lambda t, i: nc.scatter(t, i, 1.0)", (4, 2**40)),
}


@pytest.mark.parametrize("host", ["numpy", "cpu", "emulator"])
@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_raises_and_touches_nothing_else(name, host):
    source, indices = OUT_OF_RANGE[name]
    fn, memory = nc.jit(eval(source), target=host), torch.zeros(12, 8)
    for index in indices:
        with pytest.raises(IndexError, match="index: got"):
            fn(memory[4:8], torch.tensor([0, index]))
    assert not memory[:4].any() and not memory[8:].any()
    fn(memory[4:8], torch.tensor([0, 3]))


@pytest.mark.parametrize("host", ["numpy", "cpu", "emulator"])
def test_a_gathers_gradient_checks_its_indices_with_no_forward_pass(host):
    g = nc.Graph()
    g.output(g.input("table", (4, 8), "float32")[g.input("index", (2,), "int64")])
    backward, table = nc.compile(nc.vjp(g), target=host), torch.zeros(4, 8)
    assert backward(table, torch.tensor([1, -1]), torch.ones(2, 8))[:, 0].tolist() == [0, 1, 0, 1]
    with pytest.raises(IndexError, match="index: got"):
        backward(table, torch.tensor([1, 4]), torch.ones(2, 8))


@pytest.mark.gpu
@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_stops_a_gpu_kernel(name):
    """In a process of its own, since a trap spoils the context."""
    program = f"""
import torch, normc as nc
fn, table = nc.jit({OUT_OF_RANGE[name][0]}), torch.zeros(4, 8, device="cuda")
for index in (3, 4):
    fn(table, torch.tensor([0, index], device="cuda"))
    torch.cuda.synchronize()
    print(index, flush=True)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["3"] and "CUDA error" in done.stderr


def test_l2_norm_has_torchs_value_and_gradient_at_zero(target, device):
    x = randn(3, 16, device=device) * torch.tensor([[1], [0], [1e-6]], device=device)
    fn = nc.jit(lambda x: nc.l2_norm(x, eps=1e-3), target=target)
    assert_with_gradients(fn, lambda x: F.normalize(x, eps=1e-3), x)


def test_upsampling_feeds_a_norm_with_no_copy(target, device):
    fn = nc.jit(
        lambda x, y: nc.group_norm(nc.repeat(nc.repeat(x, 2, 2), 2, 3) + y, 2), target=target
    )
    x, y = randn(2, 4, 3, 8, device=device), randn(2, 4, 6, 16, device=device, seed=1)
    assert_with_gradients(
        fn, lambda x, y: support.group_norm(F.interpolate(x, scale_factor=2) + y, 2), x, y
    )
    assert "workspace" not in fn.compiled(x, y).explain(backward=False)


def qk_rope(qkv, w, cos, sin):
    heads = qkv.unflatten(-1, (-1, 128)).split([32, 8], 1)
    return [nc.rope(nc.rms_norm(x, w), cos.detach(), sin.detach()) for x in heads]


def by_hand(x, cos, sin):
    a, b = nc.rms_norm(x).chunk(2, -1)
    cos, sin = cos.detach(), sin.detach()
    return [nc.concatenate([a * cos - b * sin, b * cos + a * sin], -1)]


def swiglu(x, w):
    gate, up = x.chunk(2, -1)
    return [nc.rms_norm(nc.silu(gate) * up, w)]


def video(x, gain):
    return [nc.pad(nc.silu(nc.l2_norm(x) * gain), [(2, 0), (1, 1), (1, 1), (0, 0)])]


TABLES = [(4096, 1, 64)] * 2
READ_ONCE = {
    qk_rope: [(4096, 5120), (128,), *TABLES],
    by_hand: [(4096, 32, 128), *TABLES],
    swiglu: [(4096, 8192), (4096,)],
    video: [(4, 240, 416, 96), (96,)],
    lambda x, r, w, seed: [nc.layer_norm(nc.dropout(x, 0.1, seed) + r, w)]: [(8192, 1024)] * 2
    + [(1024,), ()],
}


@pytest.mark.parametrize("function", READ_ONCE)
def test_training_moves_each_byte_once(function):
    g = nc.Graph()
    shapes = enumerate(READ_ONCE[function])
    g.output(*function(*(g.input(f"x{i}", s, "bfloat16" if s else "int64") for i, s in shapes)))
    program = finish(g)
    parts = partition(program, [i for i, x in enumerate(program.inputs) if x.shape])
    fn = nc.compile(g, target="emulator")
    for step in (parts.forward, parts.backward(range(len(program.outputs))).program):
        variant = fn.derive(step)._shown()[0].variant
        least = sum(np.prod(node.shape) * node.dtype.itemsize for node in step.buffers)
        assert sum(evaluate(each.bytes_moved, {}) for each in variant.steps) <= 1.06 * least


def new(x, shape, dtype="float32"):
    return x._graph.input(f"y{len(x._graph._inputs)}", shape, dtype)


REFUSED = {
    "differ only along axis 0": lambda x: nc.concatenate([x, x[:, 1:]]),
    "a list of one or more": lambda x: nc.concatenate(x),
    "keyword dim=": lambda x: nc.concatenate([x], dim=0),
    "expected equal ones": lambda x: nc.stack([x, x[1:]]),
    "first axis first": lambda x: nc.pad(x, (1, 1, 1, 1)),
    "got the size -1": lambda x: nc.pad(x, -1),
    "expected int32 or int64$": lambda x: x[x],
    "normc.where for a mask": lambda x: x[x > 0],
    "for the first axis alone": lambda x: x[:, new(x, (2,), "int64")],
    "an empty axis to index": lambda x: x[:0][new(x, (2,), "int64")],
    r"broadcasts to \(2, 6\)": lambda x: nc.scatter(x, new(x, (2,), "int32"), x),
    "at most half its features": lambda x: nc.rope(x, x, x),
    "a probability from 0 to 1": lambda x: nc.dropout(x, 1.5, new(x, (), "int64")),
    "seed: got int": lambda x: nc.dropout(x, 0.5, 3),
    "expected one element": lambda x: nc.dropout(x, 0.5, new(x, (2,), "int64")),
    "cast it with astype": lambda x: nc.sum(new(x, (2,), "int64")),
    "a value of int32": lambda x: new(x, (2,), "int32") + 2**31,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_argument_is_named(message):
    with pytest.raises(nc.NormcError, match=message):
        REFUSED[message](nc.Graph().input("x", (4, 6), "float32"))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_are_exact(dtype, target, device):
    def function(a, b):
        whole = a + b, a - 3, -a, abs(a), a // b, a % b, (a % 1000) * b, a.clamp(-5, 2**30)
        return *whole, a > b, a == 2**24 + 1, a.float(), (b * 0.75).to(a.dtype), b / 2

    top = torch.iinfo(dtype).max
    a = torch.tensor([top - 9, -top + 9, 2**24 + 1, 2**24, -7, 7, 0], dtype=dtype, device=device)
    b = torch.tensor([3, -3, 5, -1, 2, -2, 9], dtype=dtype, device=device)
    torch.testing.assert_close(
        nc.jit(function, target=target)(a, b), function(a, b), rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_float_saturates_in_an_integer_type(dtype, target, device):
    x = torch.tensor([1e30, -1e30, torch.nan, -2.9, torch.inf], device=device)
    info = torch.iinfo(dtype)
    y = nc.jit(lambda x: x.astype(dtype), target=target)(x)
    assert y.tolist() == [info.max, info.min, 0, -2, info.max]


def test_symbolic_channels_keep_their_padding_when_split_into_groups(target, device):
    g = nc.Graph()
    padded = nc.pad(nc.exp(g.input("x", (3, "n", 6), "float32")), ((1, 0), (1, 1), (0, 0)), 0.5)
    g.output(nc.group_norm(padded, 5, eps=1e-5))
    x = randn(3, 8, 6, device=device)
    expected = F.group_norm(F.pad(x.double().exp(), (0, 0, 1, 1, 1, 0), value=0.5), 5)
    assert_matches(nc.compile(g, target=target)(x), expected)
