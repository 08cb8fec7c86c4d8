"""With `batch_invariant`, nothing about the rest of the batch changes a sample's bits."""

import pytest
import torch

import normc as nc
from normc.errors import BadValue
from tests import support
from tests.schedules.plans import S
from tests.support import assert_same_bits, randn


def laid_out(x, order):
    """A copy of `x` with these dimensions from the outermost in memory."""
    return x.permute(order).contiguous().permute([order.index(i) for i in range(x.ndim)])


def stable(body, target, **options):
    return nc.jit(body, target=target, batch_invariant=True, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_transposed_matrix_sums_as_its_rows_do_alone(dtype, target, device):
    fn = stable(lambda x: nc.layer_norm(x), target)
    x = randn(1000, 64, dtype=dtype, device=device).T
    y = fn(x)
    support.assert_matches(y, support.layer_norm(x))
    assert_same_bits(fn(x[5:8]), y[5:8])
    assert_same_bits(fn(x[5:6].contiguous()), y[5:6])


def test_norms_side_by_side_keep_their_bits_in_a_t4s_shared_memory(target, device, limit):
    def norms(count):
        return stable(lambda x: sum(nc.instance_norm(x.float() + i) for i in range(count)), target)

    x = support.channels_last(randn(2, 32, 12, 12, dtype=torch.float16, device=device))
    y = norms(3)(x)
    limit(shared_per_sm=64 << 10)
    assert_same_bits(norms(3)(x), y)
    with pytest.raises(BadValue, match=r"no kernel fits the GPU: .* shared memory"):
        norms(12)(x)


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (2, 3, 0, 1)])
def test_the_batch_may_lie_anywhere_in_memory(order, target, device):
    fn = stable(lambda x: nc.group_norm(x, 2), target)
    x = laid_out(randn(5, 8, 9, 7, device=device), order)
    y = fn(x)
    support.assert_matches(y, support.group_norm(x, 2))
    assert_same_bits(fn(laid_out(x[3:4], order)), y[3:4])


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("leading", [(), (1,)])
def test_a_batch_of_one_beside_an_operand_of_another_layout(last, leading, target, device):
    fn = stable(lambda position, x: nc.group_norm(position + x, 4), target)
    x, position = randn(3, 32, 8, 16, device=device), randn(1, 32, 8, 16, device=device, seed=1)
    x, position = (
        support.channels_last(t) if t is (x if last else position) else t for t in (x, position)
    )
    position = position.reshape(*leading, 32, 8, 16)
    y = fn(position, x)
    support.assert_matches(y, support.group_norm(position + x, 4))
    assert_same_bits(fn(position, x[1:2]), y[1:2])


@pytest.mark.parametrize("tokens", [5, 150])
def test_the_gradients_of_a_samples_own_scale_and_shift(tokens, target, device):
    def modulated(library, x, weight, scale, shift):
        return library.layer_norm(x, weight) * (1 + scale[:, None]) + shift[:, None]

    fn = stable(lambda x, w, a, b: modulated(nc, x, w, a, b), target)
    x, dy = randn(2, 7, tokens, 64, device=device)
    weight, (scale, shift) = (
        randn(64, device=device, seed=1),
        randn(2, 7, 64, device=device, seed=2),
    )

    def gradients(n):
        leaves = [t.detach().requires_grad_() for t in (x[:n], weight, scale[:n], shift[:n])]
        return torch.autograd.grad(fn(*leaves), leaves, dy[:n])

    whole, alone = gradients(7), gradients(1)
    exact = support.gradients(lambda *a: modulated(support, *a), (x, weight, scale, shift), dy)
    for gradient, expected in zip(whole, exact, strict=True):
        support.assert_accurate(gradient, expected)
    for i in (0, 2, 3):
        assert_same_bits(alone[i], whole[i][:1])


@pytest.mark.parametrize(
    ("body", "shape", "other", "order"),
    [
        (lambda x: nc.layer_norm(x), (3, 16387), (2, 100), (0, 1)),
        (lambda x: nc.layer_norm(x, axes=(1, 2)), (3, 5, 3272), (2, 5, 8), (0, 1, 2)),
        (lambda x: nc.group_norm(x, 4), (3, 4, 9, 7), (2, 8, 5, 6), (0, 2, 3, 1)),
        (lambda x: nc.group_norm(x, 4), (3, 12, 25, 27), (2, 8, 5, 6), (0, 1, 2, 3)),
    ],
    ids=["ragged rows", "rows", "one channel a group", "groups"],
)
def test_sizes_that_have_become_symbolic_change_no_bit(body, shape, other, order, target, device):
    fn, x = stable(body, target), laid_out(randn(*shape, device=device), order)
    static = fn(x)
    fn(laid_out(randn(*other, device=device), order))
    assert_same_bits(fn(x[:2]), static[:2])


def test_a_jit_function_gives_the_flag_to_a_graph_that_calls_it(target, device):
    inner = stable(lambda x: nc.layer_norm(x), target)
    outer, x = nc.jit(lambda x: inner(x), target=target), randn(1000, 64, device=device).T
    assert_same_bits(outer(x), inner(x))
    with pytest.raises(BadValue, match="batch_invariant: got batch statistics"):
        nc.jit(lambda x: inner(x) - nc.mean(x, 0), target=target)(x)


def test_the_alignment_of_a_slice_changes_no_bit(target, device):
    fn = stable(lambda x, other: nc.instance_norm(x + other), target)
    x = support.channels_last(randn(2, 8, 16, 24, device=device))
    flat = randn(x.numel() + 1, device=device, seed=1)
    shifted = flat[1:].view(x.shape)
    assert_same_bits(fn(x[1:], shifted[1:]), fn(x, shifted.clone())[1:])


@pytest.mark.parametrize(
    "schedule",
    [S.threads(96), S.rows(4).unroll(2), S.template("column"), S.cluster(2), S.split(3)],
    ids=repr,
)
def test_a_schedule_goes_with_it(schedule, target, device, limit):
    fn, x = (
        stable(lambda x: nc.layer_norm(x), target, schedule=schedule),
        randn(9, 1003, device=device),
    )
    y = fn(x)
    support.assert_matches(y, support.layer_norm(x))
    assert_same_bits(fn(x[4:5]), y[4:5])


def test_where_rows_are_held_changes_no_bit(target, device, limit):
    x = randn(5, 2051, device=device)
    holds = ("registers", "shared", "memory")
    first, *rest = (
        stable(lambda x: nc.layer_norm(x), target, schedule=S.hold(h))(x) for h in holds
    )
    for y in rest:
        assert_same_bits(y, first)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x - nc.mean(x, 0),
        lambda x: x / nc.max(nc.abs(x)),
        lambda x: nc.layer_norm(x, axes=(0, 1)),
        lambda x: nc.sum(x, 1) * nc.sum(x),
        lambda x: x.permute(1, 0) - nc.mean(x.permute(1, 0), 1, keepdims=True),
        lambda x: nc.layer_norm(x.reshape(2, -1)),
    ],
)
def test_batch_statistics_are_refused_however_they_are_written(body, target, device):
    with pytest.raises(BadValue, match="batch_invariant: got batch statistics"):
        stable(body, target)(randn(4, 8, device=device))


def test_a_parameters_own_statistics_and_a_total_over_the_batch_are_taken(target, device):
    fn = stable(lambda x, w: (x * nc.rms_norm(w), nc.sum(x, 0)), target)
    x, w = randn(4, 8, device=device), randn(8, device=device, seed=1)
    y, total = fn(x, w)
    support.assert_matches(y, x * support.rms_norm(w))
    support.assert_matches(total, x.double().sum(0))
