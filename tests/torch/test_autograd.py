"""Compiled functions inside torch's autograd."""

import gc
import weakref

import numpy
import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import normc as nc
from tests import support
from tests.ir.expressions import EXPRESSIONS, trace
from tests.support import assert_accurate, assert_same_bits, channels_last, randn

# Each kernel for the CPU takes a while to build, so there only the interpreter runs everything.
THOROUGH, DEVICE = ("cuda", "cuda") if torch.cuda.is_available() else ("numpy", "cpu")


def leaves(*shapes, dtype=torch.float32, device=DEVICE):
    xs = (randn(*shape, dtype=dtype, device=device, seed=i) for i, shape in enumerate(shapes))
    return [x.requires_grad_() for x in xs]


def build(function, *tensors, target=THOROUGH):
    return nc.compile(trace(function, *tensors), target=target)


def add_norm(x, residual, weight, module=nc):
    h = x + residual
    return module.rms_norm(h, weight), h


def reference(*inputs):
    return add_norm(*inputs, module=support)


def assert_all_accurate(actual, exact):
    for got, expected in zip(actual, exact, strict=True):
        assert_accurate(got, expected)


@pytest.fixture
def inputs():
    return leaves((6, 16), (6, 16), (16,))


@pytest.fixture
def fn(inputs):
    return build(add_norm, *inputs)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_first_and_second_derivatives_match_finite_differences(name):
    function, _, operands = EXPRESSIONS[name]
    operands = [x.to(DEVICE, copy=True).requires_grad_() for x in operands]
    fn = build(function, *operands)
    assert gradcheck(fn, operands)
    assert gradgradcheck(fn, operands)


def test_add_and_norm_has_second_derivatives_from_its_saved_sum(target, device):
    operands = leaves((2, 4), (2, 4), (4,), dtype=torch.float64, device=device)
    fn = build(add_norm, *operands, target=target)
    assert gradcheck(fn, operands, fast_mode=True)
    assert gradgradcheck(fn, operands, fast_mode=True)


def test_third_derivatives():
    x, w = leaves((2, 4), (4,), dtype=torch.float64)
    fn = build(lambda x, w: nc.silu(nc.layer_norm(x, w)), x, w)
    assert gradgradcheck(lambda *xs: grad(fn(*xs).square().sum(), xs, create_graph=True), (x, w))


def test_channels_last_bfloat16_with_float32_parameters(target, device):
    x = channels_last(randn(2, 16, 5, 3, dtype=torch.bfloat16, device=device)).requires_grad_()
    operands = [x, *leaves((16,), (16,), device=device)]
    dy = randn(*x.shape, dtype=x.dtype, device=device, seed=5)
    y = nc.jit(lambda x, w, b: nc.silu(nc.group_norm(x, 4, w, b)), target=target)(*operands)
    found = grad(y, operands, dy)

    def exact(x, w, b):
        return torch.nn.functional.silu(support.group_norm(x, 4, w, b))

    assert_all_accurate(found, support.gradients(exact, operands, dy))
    assert found[0].stride() == x.stride()


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_any_of_the_outputs_may_be_used(fn, inputs, used):
    dys = [randn(6, 16, device=DEVICE, seed=7 + i) for i in used]
    outputs = fn(*inputs)
    found = grad([outputs[i] for i in used], inputs, dys, allow_unused=True)
    outputs = reference(*inputs)
    exact = grad([outputs[i].float() for i in used], inputs, dys, allow_unused=True)
    torch.testing.assert_close(found, exact)


def test_only_outputs_that_depend_on_a_differentiable_input_require_grad():
    (x,), other = leaves((4,)), randn(4, device=DEVICE)
    outputs = build(lambda a, b: (a * b, a > 0, a.astype("int8"), -b), x, other)(x, other)
    assert [y.requires_grad for y in outputs] == [True, False, False, False]
    assert_same_bits(grad(outputs[0].sum(), x)[0], other)


def test_one_function_serves_changing_needs(fn, inputs):
    exact = grad(reference(*inputs)[0].sum(), inputs)
    for i in (2, 0, 1):
        given = [x if j == i else x.detach() for j, x in enumerate(inputs)]
        assert_accurate(grad(fn(*given)[0].sum(), inputs[i])[0], exact[i])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_without_grad_mode(fn, inputs, mode):
    with mode():
        y, h = fn(*inputs)
    assert not y.requires_grad and not h.requires_grad
    assert_accurate(y, reference(*inputs)[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_bits(fn, inputs, reentrant):
    def block(*xs):
        y, h = fn(*xs)
        return y * h

    expected = grad(block(*inputs).sum(), inputs)
    checkpoint(block, *inputs, use_reentrant=reentrant).sum().backward()
    for x, gradient in zip(inputs, expected, strict=True):
        assert_same_bits(x.grad, gradient)


def test_a_second_backward_needs_retain_graph(fn, inputs):
    loss = fn(*inputs)[0].sum()
    first = grad(loss, inputs, retain_graph=True)
    torch.testing.assert_close(grad(loss, inputs), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("changed", ["weight", "sum"])
def test_changing_a_saved_tensor_in_place_is_an_error(fn, inputs, changed):
    y, h = fn(*inputs)
    (h if changed == "sum" else inputs[2]).detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_norms_output_can_be_changed_in_place():
    (x,) = leaves((6, 16))
    found = grad(build(nc.layer_norm, x)(x).relu_().sum(), x)
    assert_all_accurate(found, grad(support.layer_norm(x).relu().sum(), x))


def test_only_the_sum_the_weight_and_the_statistic_are_kept(fn, inputs):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape), lambda x: x):
        fn(*inputs)
    assert kept == [(16,), (6, 16), (6, 1)]


def test_outputs_and_functions_are_freed_when_dropped(inputs):
    fn = build(add_norm, *inputs)
    y, h = fn(*inputs)
    y.sum().backward(retain_graph=True)
    output, function = weakref.ref(h), weakref.ref(fn)
    del y, h, fn
    assert output() is None
    gc.collect()
    assert function() is None


def test_one_gradient_for_two_inputs_accumulates_separately(fn, inputs):
    x, residual, _ = inputs
    fn(*inputs)[0].sum().backward()
    before = residual.grad.clone()
    x.sum().backward()
    assert_same_bits(residual.grad, before)
    assert_same_bits(x.grad, before + 1)


def test_gradients_are_laid_out_like_inputs_that_were_not_saved(fn, inputs):
    x = inputs[0].detach().T.contiguous().T.requires_grad_()
    dx, dresidual = grad(fn(x, *inputs[1:])[0].sum(), (x, inputs[1]))
    assert (dx.stride(), dresidual.stride()) == ((1, 6), (16, 1))
    assert_same_bits(dx, dresidual)


@pytest.mark.parametrize("strides", [(0, 0), (0, 1), (1, 6), (40, 2)])
def test_an_output_gradient_may_have_any_strides(fn, inputs, strides):
    dy = randn(300, device=DEVICE, seed=5).as_strided((6, 16), strides, 1)
    exact = support.gradients(lambda *xs: reference(*xs)[0], inputs, dy)
    assert_all_accurate(grad(fn(*inputs)[0], inputs, dy), exact)


def tracked(x, mean, var):
    before = x * var
    return before + nc.batch_norm(x, running_mean=mean, running_var=var) * var


def test_each_forward_updates_running_statistics_once_and_keeps_what_it_read(target, device):
    a, b = leaves((8, 4), (8, 4), device=device)
    mean, var = torch.zeros(4, device=device), torch.ones(4, device=device)
    once = support.running_statistics(a.detach(), mean, var)
    twice = support.running_statistics(b.detach(), *once)
    fn = build(tracked, a, mean, var, target=target)
    dy = randn(8, 4, device=device, seed=5)
    found = grad(fn(a, mean, var) + fn(b, mean, var), (a, b), dy)

    def exact(a, b):
        return a + support.batch_norm(a) * once[1] + b * once[1] + support.batch_norm(b) * twice[1]

    assert_all_accurate(found, support.gradients(exact, (a, b), dy))
    assert_all_accurate((mean, var), twice)


def test_a_running_statistic_that_requires_grad_is_refused():
    x, mean, var = leaves((8, 4), (4,), (4,))
    with pytest.raises(ValueError, match="b: got a tensor that requires grad"):
        build(tracked, x, mean, var)(x, mean, var.detach())


def test_each_call_keeps_its_own_scalars_and_sizes():
    g = nc.Graph()
    g.output(nc.mean(g.input("x", ("n", 2), "float32"), 0) * g.scalar("scale"))
    fn = nc.compile(g, target=THOROUGH)
    a, b = leaves((4, 2), (8, 2))
    (fn(a, 2.0) + fn(b, 16.0)).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([[0.5, 0.5]] * 4, [[2, 2]] * 8)


def test_a_numpy_array_can_be_among_the_arguments(fn, inputs):
    x, residual, weight = inputs
    found = grad(fn(x, residual, weight.detach().cpu().numpy())[0].sum(), x)
    assert_all_accurate(found, grad(reference(*inputs)[0].sum(), x))


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_another_librarys_array_may_change_before_backward(fn, inputs, library):
    x, residual, weight = inputs
    array = pytest.importorskip(library).array(weight.detach().cpu().numpy())
    for _ in range(2):
        y = fn(x, residual, array)[0]
        array *= 2
        assert_all_accurate(grad(y.sum(), x), grad(reference(*inputs)[0].sum(), x))
        array /= 2


@pytest.mark.parametrize("shape", [(), (4,)])
@pytest.mark.parametrize("dtype", ["float16", ">f4", "bool"])
def test_any_numpy_array_is_kept_for_backward(shape, dtype):
    (x,), array = leaves((4,)), numpy.ones(shape, dtype)
    y = nc.jit(lambda x, a: x * a.astype("float32"), target=THOROUGH)(x, array)
    array[...] = 0
    assert grad(y.sum(), x)[0].tolist() == [1] * 4


@pytest.mark.gpu
def test_forward_and_backward_can_be_captured_in_a_cuda_graph(fn, inputs):
    dy = randn(6, 16, device="cuda", seed=5)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        grad(fn(*inputs)[0], inputs, dy)
    with torch.cuda.graph(graph, stream=stream):
        found = grad(fn(*inputs)[0], inputs, dy)
    inputs[0].detach().copy_(randn(6, 16, seed=6))
    graph.replay()
    changed = [x.detach() for x in inputs]
    assert_all_accurate(found, support.gradients(lambda *xs: reference(*xs)[0], changed, dy))


def test_a_gradient_that_is_zeros_without_memory_is_taken():
    def penalty(norm):
        x, weight = leaves((4, 8), (8,))
        (dx,) = grad(norm(x, weight).abs().sum(), x, create_graph=True)  # abs'' has no memory
        return grad(dx.square().sum(), (x, weight))

    ours = nc.jit(lambda x, weight: nc.rms_norm(x, weight), target=THOROUGH)
    expected = penalty(lambda x, weight: torch.nn.functional.rms_norm(x, (8,), weight, 1e-6))
    for _ in range(2):
        torch.testing.assert_close(penalty(ours), expected)
