"""torch's tracers and modes see each norm."""

import contextlib
import copy
import functools
import gc

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import normc as nc
import normc.torch as nt
from tests.conftest import HAS_GPU
from tests.torch.test_warm_calls import warmed
from tests.torch.twins import assert_twins, randomized

TARGET = "cuda" if HAS_GPU else "numpy"
OPERATOR = "normc.launch.default"


def fx(**keywords):
    return lambda function, *args: make_fx(function, _allow_non_fake_inputs=True, **keywords)(*args)


class Tape(TorchDispatchMode):
    """A tracer of a user's own, which knows nothing of torch's."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.steps.append((op, args, kwargs or {}, op(*args, **kwargs or {})))
        return self.steps[-1][-1]


def taped(function, *examples):
    with Tape() as tape:
        result = function(*examples)

    def replay(*args):
        known = dict(zip(map(id, examples), args, strict=True))
        look_up = functools.partial(tree_map_only, torch.Tensor, lambda x: known.get(id(x), x))
        for op, given, keywords, old in tape.steps:
            new = op(*look_up(given), **look_up(keywords))
            known.update(zip(map(id, tree_leaves(old)), tree_leaves(new), strict=True))
        return look_up(result)

    return replay


REAL = {"make_fx": fx(), "pre-dispatch": fx(pre_dispatch=True), "dispatch mode": taped}
TRACERS = {
    **REAL,
    "fake": fx(tracing_mode="fake"),
    "symbolic": fx(tracing_mode="symbolic"),
    "jit.trace": lambda function, *args: torch.jit.trace(function, args),
    "export": lambda module, *args: torch.export.export(module, args, strict=False).module(),
}


@pytest.fixture
def models(device):
    def build(library, **silu):
        last = library.LayerNorm(3, **silu)
        norms = (library.GroupNorm(2, 4), library.BatchNorm1d(4), library.InstanceNorm1d(4))
        model = nn.Sequential(*norms, library.RMSNorm(3), last, *[nn.SiLU()] * (not silu))
        return randomized(model.to(device, torch.float64)).eval()

    return build(nt, activation="silu"), build(nn)


@pytest.fixture(params=["jit", "compile"])
def function(request, leaf):
    jitted = nc.jit(lambda x, weight: nc.silu(nc.layer_norm(x, weight)), target=TARGET)
    return jitted if request.param == "jit" else jitted.compiled(leaf(4, 8), leaf(8))


def plain(x, weight):
    return F.silu(F.layer_norm(x, (8,), weight))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_model_computes_its_norms(tracer, models, leaf):
    ours, theirs = models
    example, x = leaf(2, 4, 3).detach(), leaf(2, 4, 3).detach()
    with torch.no_grad():
        warmed(ours, example)
        assert_close(TRACERS[tracer](ours, example)(x), theirs(x))


def test_a_model_runs_under_transforms_and_on_the_meta_device(models, leaf):
    x = leaf(5, 2, 4, 3).detach()
    assert_close(*[torch.vmap(torch.func.grad(lambda x, m=m: m(x).sum()))(x) for m in models])
    assert models[0].to("meta")(x[0].to("meta")).shape == x[0].shape


@pytest.mark.parametrize("tracer", ["make_fx", "jit.trace"])
def test_a_traced_bias_and_activation_is_computed(tracer, leaf):
    def ours(x, w, b):
        y = nt.dense_bias_act(x, w[0], b, activation="gelu_tanh")
        return nt.conv_bias_act(y, w, b, activation=nn.LeakyReLU(0.2))

    x, w, b = leaf(2, 3, 3), leaf(3, 3, 3), leaf(3)
    traced = TRACERS[tracer](ours, leaf(2, 3, 3), w, b)
    assert_close(traced(x, w, b), ours(x, w, b))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("tracer", REAL)
def test_a_traced_function_runs_and_has_gradients(tracer, warm, function, leaf):
    examples = leaf(4, 8).detach(), leaf(8).detach()
    if warm:
        warmed(function, *examples)
    traced = REAL[tracer](lambda x, weight: function(x, weight), *examples)
    assert_twins(traced, plain, leaf(4, 8), leaf(8))


@pytest.mark.parametrize("tracer", REAL)
def test_a_tracer_sees_backward_alone(tracer, function, leaf):
    inputs, dy = (leaf(4, 8), leaf(8)), leaf(4, 8).detach()
    y = function(*inputs)

    def backward(dy):
        return torch.autograd.grad(y, inputs, dy, retain_graph=True)

    traced = REAL[tracer](warmed(backward, dy), leaf(4, 8).detach())
    with torch.no_grad():
        found = traced(dy)
    assert_close(found, torch.autograd.grad(plain(*inputs), inputs, dy))


@pytest.mark.parametrize("tracer", ["fake", "symbolic"])
def test_a_function_is_traced_on_fake_tensors(tracer, function, leaf):
    examples = leaf(4, 8).detach(), leaf(8).detach()
    warmed(function, *examples)
    traced = TRACERS[tracer](lambda x, weight: function(x, weight), *examples)
    assert OPERATOR in traced.code
    rows = 6 if tracer == "symbolic" and hasattr(function, "compiled") else 4
    assert_twins(traced, plain, leaf(rows, 8), leaf(8))


def test_torchscript_cannot_hold_a_function(function, leaf):
    inputs = leaf(4, 8).detach(), leaf(8).detach()
    warmed(function, *inputs)
    with pytest.raises(nc.NormcError, match=r"torch\.jit\.trace"):
        TRACERS["jit.trace"](lambda x, weight: function(x, weight), *inputs)


def test_a_graph_updates_statistics_and_holds_numpy_operands(leaf):
    @nc.jit(target=TARGET)
    def norm(x, weight, mean, var):
        return nc.batch_norm(x, weight, running_mean=mean, running_var=var, momentum=0.5)

    x, weight, mean, var = (leaf(*shape).detach() for shape in [(4, 8), [8], [8], [8]])
    array, state = weight.cpu().numpy(), copy.deepcopy((mean, var))
    graph = make_fx(lambda x, *state: norm(x, array, *state))(x + 1, mean + 1, var + 1)
    assert_close(graph(x, mean, var), F.batch_norm(x, *state, weight, None, True, 0.5))
    assert_close((mean, var), state)


def test_what_a_tracer_could_not_see_is_refused(function, leaf):
    x, weight, out = leaf(4, 8).detach(), leaf(8).detach(), leaf(4, 8).detach()
    warmed(lambda: function(x, weight, out=out))
    with pytest.raises(nc.NormcError, match="out: got it under a tracer"):
        taped(lambda: function(x, weight, out=out))


def test_a_graph_outlives_its_function(leaf):
    x = leaf(4, 8).detach()
    graph = make_fx(lambda x: nc.jit(nc.layer_norm, target=TARGET)(x))(x)
    gc.collect()
    assert_close(graph(x), F.layer_norm(x, (8,)))


def test_a_function_mode_sees_each_norm(function, leaf):
    class Names(TorchFunctionMode):
        def __torch_function__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    seen, x, weight = [], leaf(4, 8), leaf(8)
    with Names():
        results = function(x, weight), nt.layer_norm(x, (8,), weight, activation="silu")
    assert_close(results, (plain(x, weight),) * 2)
    assert F.layer_norm in seen and OPERATOR in map(str, seen)


@pytest.mark.parametrize("saved", [[], [OPERATOR]])
def test_selective_checkpointing_keeps_or_repeats_a_kernel(saved, models, leaf):
    def policy(context, op, *args, **kwargs):
        seen.add(str(op))
        return str(op) in saved

    seen, (ours, theirs) = set(), models
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    checkpointed = functools.partial(checkpoint, ours, use_reentrant=False, context_fn=contexts)
    assert_twins(checkpointed, lambda x: theirs(x), leaf(2, 4, 3))
    assert OPERATOR in seen


@pytest.mark.parametrize("mode", ["flops", "device", "none"])
def test_a_passive_mode_leaves_calls_as_they_are(mode, function, leaf, device):
    x, weight, out = leaf(4, 8), leaf(8), leaf(4, 8).detach()
    modes = {"flops": FlopCounterMode(display=False), "device": device}
    with modes.get(mode, contextlib.nullcontext()):
        assert_twins(function, plain, x, weight)
        assert "Normc" in nt.layer_norm(x, (8,)).grad_fn.name()
        assert_close(function(x.detach(), weight.detach(), out=out), plain(x, weight))
