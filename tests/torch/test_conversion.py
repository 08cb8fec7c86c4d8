"""`convert` takes other libraries' norms by what they compute, and never changes a result."""

import copy
import functools
import gc
import inspect
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils import checkpoint

import normc as nc
import normc.torch as nt
from normc.torch import small
from normc.torch.recognition import classes, recipes, recording
from tests.torch import library_norms as library
from tests.torch.library_norms import CastsBack, Gated, OneGroup, Scaled
from tests.torch.twins import DEFAULTS, compiled, observe, randomized, wide_strides

TAKEN = [
    CastsBack, library.OnePlus, library.Unbiased, Gated, library.ChannelsFirst, library.ByLength,
]  # fmt: skip
FACTOR, CALLS, LOG = 1.0, 0, []


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The calls of recognized norms that normc has run."""
    seen = []

    def jit(function):
        jitted = nc.jit(function, **DEFAULTS)
        return lambda *tensors: (jitted(*tensors), seen.append(function))[0]

    monkeypatch.setattr(recipes, "jit", jit)
    monkeypatch.setattr(recipes, "function_for", recipes.function_for.__wrapped__)
    nt.report(clear=True)
    return seen


@pytest.fixture
def twins(device):
    """A converted module and its original, of a class that has had no calls."""

    def make(cls):
        original = randomized(type(cls.__name__, (cls,), {})(4).to(device))
        return nt.convert(copy.deepcopy(original)), original

    return make


@pytest.fixture
def x(leaf):
    return leaf(3, 4, 4, dtype=torch.float32)


def assert_alike(ours, theirs, *inputs, tolerance=1e-4):
    got, wanted = observe(ours, *inputs), observe(theirs, *inputs)
    assert_close(got, wanted, atol=tolerance, rtol=tolerance)
    assert wide_strides(got[0][0]) == wide_strides(wanted[0][0])


@pytest.mark.parametrize("cls", TAKEN)
def test_a_norm_is_taken_by_what_it_computes(cls, twins, x, leaf, launches):
    ours, theirs = twins(cls)
    assert isinstance(ours, type(theirs)) and type(ours).__name__ == cls.__name__
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    for given in (x, x.detach().transpose(0, 2).contiguous().transpose(0, 2).requires_grad_()):
        assert_alike(ours, theirs, given)
    assert_alike(ours, theirs, leaf(2, 4, 4, 4, dtype=torch.float32))
    assert len(launches) == 3 and [entry.reason for entry in nt.report()] == [None]


@pytest.mark.parametrize("cls", [CastsBack, library.OnePlus, library.ChannelsFirst])
def test_the_result_has_eagers_dtype(cls, twins, x, launches):
    models, x = twins(cls), x.detach()
    half, full = torch.bfloat16, torch.float32
    cases = [(full, full, False), (half, half, False), (full, half, True), (full, half, False)]
    for weight, given, autocast in cases[: 3 if cls is library.ChannelsFirst else 4]:
        with torch.autocast(x.device.type, half, enabled=autocast):
            assert_close(*[m.to(weight)(x.to(given)) for m in models], atol=0.03, rtol=0.03)
    assert len(launches) >= 3


def test_an_optional_argument_is_followed(twins, x, launches):
    ours, theirs = twins(Gated)
    gate = x.detach().cos()
    for args, kwargs in [((), {}), ((x,), {}), ((gate,), {}), ((None,), {}), ((), {"gate": gate})]:
        assert_close(ours(x, *args, **kwargs), theirs(x, *args, **kwargs))
    assert_close(ours(gate=gate, x=x), theirs(x, gate))
    assert len(launches) == 6


def test_second_derivatives_and_a_write_to_the_result(twins, x):
    def penalty(model):
        (slope,) = torch.autograd.grad(model(x).mul_(2).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, model.weight))

    assert_close(*map(penalty, twins(CastsBack)), atol=1e-3, rtol=1e-3)


class Stateful(CastsBack):
    offset = 0.0

    def __init__(self, size):
        super().__init__(size)
        self.act, self.table = nn.Identity(), {"gain": 1.0}

    @property
    def gain(self):
        return self.table["gain"] * getattr(self, "extra", 1.0)

    def forward(self, x):
        y = self.act(super().forward(x)) * FACTOR * self.gain + self.offset
        return y if self.training else -y


CHANGES = {
    "eps": lambda m, patch: setattr(m, "eps", 0.5),
    "mode": lambda m, patch: m.eval(),
    "weight": lambda m, patch: setattr(m, "weight", nn.Parameter(2 * m.weight[:1].detach())),
    "child": lambda m, patch: setattr(m, "act", nn.Tanh()),
    "hook": lambda m, patch: m.act.register_forward_hook(lambda m, args, y: y + 1),
    "item": lambda m, patch: m.table.update(gain=3.0),
    "new attribute": lambda m, patch: setattr(m, "extra", 3.0),
    "class attribute": lambda m, patch: patch.setattr(Stateful, "offset", 1.0),
    "global": lambda m, patch: patch.setitem(globals(), "FACTOR", 2.0),
    "method": lambda m, patch: patch.setattr(CastsBack, "forward", lambda self, x: x.sin()),
    "forward": lambda m, patch: patch.setattr(Stateful, "forward", lambda self, x: x.sin()),
    "parametrization": lambda m, patch: nn.utils.parametrize.register_parametrization(
        m, "weight", nn.Softplus()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_followed(change, twins, x, monkeypatch, launches):
    ours, theirs = twins(Stateful)
    before = ours(x)
    assert launches
    for model in (ours, theirs):
        CHANGES[change](model, monkeypatch)
    assert_close(ours(x), theirs(x))
    assert not torch.allclose(ours(x), before)


def count():
    global CALLS
    CALLS += 1


# What a `forward` does besides its norm, and the reason that this gives.
EXTRAS = {
    "assigns to self.last": lambda m, x, y: setattr_(m, y),
    "calls LOG.append": lambda m, x, y: LOG.append(y) or y,
    "assigns to a variable": lambda m, x, y: count() or y,
    "calls print": lambda m, x, y: print("called") or y,
    "calls __gt__ on a tensor": lambda m, x, y: y if x.sum() > 0 else -y,
    "a tensor's item": lambda m, x, y: y * x.mean().item(),
    "a tensor's detach": lambda m, x, y: y.detach(),
    "a tensor's requires_grad": lambda m, x, y: y if x.requires_grad else -y,
    "calls torch.randn_like": lambda m, x, y: y + torch.randn_like(y),
    "calls torch.is_grad_enabled": lambda m, x, y: y if torch.is_grad_enabled() else -y,
    "no rule for its dropout": lambda m, x, y: F.dropout(y, 0.5),
    "in place": lambda m, x, y: y + x.mul_(2),
    "more than once": lambda m, x, y: y - y.mean(0, keepdim=True),
    "one tensor": lambda m, x, y: (y, x),
}


def setattr_(module, y):
    module.last = y
    return y


@pytest.mark.parametrize("reason", EXTRAS)
def test_a_norm_that_does_more_is_left_untouched(reason, capsys):
    extra = EXTRAS[reason]

    class More(Scaled):
        def forward(self, x):
            return extra(self, x, F.rms_norm(x, (4,), self.weight))

    model, random = More(4), torch.get_rng_state()
    assert type(nt.convert(model)) is More and reason in nt.report()[0].reason
    assert not (CALLS or LOG or hasattr(model, "last") or capsys.readouterr().out)
    assert torch.equal(torch.get_rng_state(), random)


def test_a_call_that_does_more_runs_the_original_and_is_reported(twins, x, launches):
    class Counts(CastsBack):
        calls = 0

        def forward(self, x):
            if not self.training:
                self.calls += 1
            return super().forward(x)

    ours, theirs = twins(Counts)
    for training in (True, False, False, True):
        assert_close(ours.train(training)(x), theirs.train(training)(x))
    assert (ours.calls, len(launches)) == (2, 2)
    assert str(nt.report()).endswith("Counts (norm): left to PyTorch: it assigns to self.calls")


def test_new_sizes_need_a_trace_only_if_forward_reads_them(twins, leaf, monkeypatch):
    class ByRows(CastsBack):
        def forward(self, x):
            return super().forward(x) * x.shape[0]

    traces, trace = [], recording.trace
    for cls, expected in ((CastsBack, 1), (ByRows, 3)):
        models = twins(cls)
        with monkeypatch.context() as patch:
            patch.setattr(recording, "trace", lambda *a: traces.append(a) or trace(*a))
            for rows in (2, 3, 5, 2):
                assert_alike(*models, leaf(rows, 4, dtype=torch.float32))
        assert len(traces) == expected
        traces.clear()


def test_a_reshape_compiles_nothing_new_for_each_size(twins, leaf, monkeypatch):
    class Flattens(CastsBack):
        def forward(self, x):
            pairs = x.view(-1, 2, 2)
            return F.rms_norm(pairs, (2,)).view(x.shape) * self.weight

    models, seen, function_for = twins(Flattens), set(), recipes.function_for
    monkeypatch.setattr(recipes, "function_for", lambda r: seen.add(r) or function_for(r))
    for rows in (5, 6, 7):
        assert_alike(*models, leaf(3, rows, 4, dtype=torch.float32))
    assert len(seen) == 1


def test_a_mean_over_no_axes_is_over_all(twins, x, launches):
    class Whole(Scaled):
        def forward(self, x):
            return self.weight * x * torch.rsqrt(x.square().mean((), keepdim=True) + self.eps)

    assert_alike(*twins(Whole), x)
    assert launches


def test_an_input_from_inference_mode_trains_the_weight(twins, x):
    with torch.inference_mode():
        frozen = x.bfloat16()
    assert_close(*(torch.autograd.grad(m(frozen).sum(), m.weight) for m in twins(CastsBack)))


def test_a_trace_keeps_no_argument(twins, x):
    ours, kept = twins(CastsBack)[0], weakref.ref(given := x.detach() + 1)
    gc.disable()
    try:
        ours(given)
        del given
        assert kept() is None
    finally:
        gc.enable()


def test_state_that_keeps_changing_stops_the_tracing(twins, x, monkeypatch, launches):
    monkeypatch.setattr(classes, "MAX_TRACES", 2)
    ours, theirs = twins(CastsBack)
    for ours.eps in (0.1, 0.2, 0.3, 0.4):
        theirs.eps = ours.eps
        assert_close(ours(x), theirs(x))
    assert len(launches) == 2 and "keeps changing" in nt.report()[-1].reason


@pytest.mark.parametrize("cls", [CastsBack, library.ChannelsFirst])
def test_an_input_that_does_not_fit_gives_torchs_error(cls, twins, x, leaf):
    ours, _ = twins(cls)
    ours(x)
    with pytest.raises(RuntimeError) as caught:
        ours(leaf(3, 5, 5, dtype=torch.float32))
    assert not isinstance(caught.value, nc.NormcError)


def test_unusual_inputs_give_eagers_result(twins, x):
    ours, theirs = twins(CastsBack)
    for given in (x[:0], x[0, 0], x[:1, :1], x[:, ::2], x[:1].expand(2, 4, 4), x.detach().long()):
        assert_close(ours(given), theirs(given))
    with torch.inference_mode():
        assert_close(ours(x + 1), theirs(x + 1))


def test_tracers_and_transforms_get_the_original(twins, x, graphs):
    ours, theirs = twins(Gated)
    x = x.detach()
    expected = theirs(x)
    assert_close(compiled(ours)(x), expected)
    assert nt.report()[-1].by == "backend" and nt.report()[-1].reason is None
    shapes = ({0: torch.export.Dim("batch")},)
    for strict in (False, True):
        program = torch.export.export(ours, (x,), dynamic_shapes=shapes, strict=strict)
        assert_close(program.module()(x[1:]), expected[1:])
    assert_close(torch.vmap(ours)(x), expected)
    doubled = torch.func.functional_call(ours, {"weight": 2 * ours.weight}, (x,))
    assert_close(doubled, 2 * expected)
    assert ours.to("meta")(x.to("meta")).shape == x.shape
    assert not any(norm.by == "call" for norm in nt.report())


def test_a_model_that_is_converted_on_the_meta_device_is_taken(x, launches):
    with torch.device("meta"):
        model = nt.convert(type("Fresh", (CastsBack,), {})(4))
    model.to_empty(device=x.device)(x)
    assert launches


def test_a_subclass_that_keeps_torchs_forward_becomes_a_drop_in(twins, x):
    ours, theirs = twins(OneGroup)
    assert isinstance(ours, nt.GroupNorm) and isinstance(ours, OneGroup)
    assert_alike(ours, theirs, x)


class Tracked(nn.BatchNorm1d):
    pass


def test_a_converted_subclass_stays_synchronized_in_a_pickle():
    model = nt.SyncBatchNorm.convert_sync_batchnorm(nt.convert(Tracked(4)))
    loaded = pickle.loads(pickle.dumps(model))
    assert isinstance(loaded, nt.SyncBatchNorm) and isinstance(loaded, Tracked)


def test_a_small_call_of_one_torch_op_stays_with_torch(twins, x, monkeypatch, launches):
    class Permutes(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.transpose(1, 2)).transpose(1, 2)

    monkeypatch.setattr(small, "ENABLED", True)
    for cls, expected in ((Permutes, 0), (CastsBack, 1)):
        assert_alike(*twins(cls), x)
        assert len(launches) == expected


@pytest.mark.parametrize("selective", [False, True])
def test_a_first_call_may_be_in_a_checkpoint(selective, twins, x):
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, [])
    options = {"use_reentrant": False, **({"context_fn": contexts} if selective else {})}
    ours, theirs = twins(CastsBack)
    results = checkpoint.checkpoint(ours, x, **options), theirs(x)
    assert_close(*[torch.autograd.grad(y.sin().sum(), x) for y in results])


def test_register_comes_first():
    class Theirs(CastsBack):
        pass

    @nt.register(Theirs)
    class Ours(Theirs):
        pass

    assert type(nt.convert(nt.convert(Theirs(4)))) is Ours


def test_the_report_says_what_was_taken_and_left():
    class Clashes(nn.LayerNorm):
        _fused = True

    class NoNorm(nn.Identity):
        pass

    layers = nn.LayerNorm(4), nn.GELU(), CastsBack(4), nn.LazyBatchNorm1d(), Clashes(4), NoNorm()
    nt.convert(nt.convert(nn.Sequential(*layers))[:3])
    assert str(nt.report()).splitlines() == [
        "convert took 2 of 5 norms",
        "  0 (layer_norm): layer_norm",
        "  2 (hand_written_norm): hand_written_norm + mul",
        "  3 (batch_norm): left to PyTorch: it is lazy: call the model once before `convert`",
        "  4 (layer_norm): left to PyTorch: it has an attribute _fused, as normc's class does",
        "  5 (norm): left to PyTorch: it is of no known kind",
    ]


LOADS = """
import sys, torch
model, x, y = torch.load(sys.argv[1], weights_only=False)
assert all(type(module).__module__ == "normc.torch.conversion" for module in model)
assert "torch._dynamo" not in sys.modules
torch.testing.assert_close(torch.jit.trace(model, x, check_trace=False)(x), y)
"""


def test_a_converted_model_is_copied_and_loads_in_a_new_process(tmp_path):
    model, x = randomized(nn.Sequential(CastsBack(4), OneGroup(4))), torch.randn(2, 4, 4)
    y, keys = model(x), list(model.state_dict())
    nt.convert(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [*map(type, twin)] == [*map(type, model)] and list(twin.state_dict()) == keys
        assert twin[0].weight is not model[0].weight
    assert b"normc.torch.conversion\nnew_converted" in pickle.dumps(model[0], 2)
    torch.save((model, x, y), path := tmp_path / "model.pt")
    subprocess.run([sys.executable, "-c", LOADS, path], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize("name", ["Llama", "Qwen3", "Gemma3Text", "Olmo2", "Cohere"])
def test_a_language_models_norms_are_all_taken(name, launches):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "vocab_size": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, **counts, **tokens)
    model, ids = randomized(getattr(transformers, f"{name}Model")(config)), torch.arange(6)[None]
    expected = model(ids).last_hidden_state
    assert_close(nt.convert(model)(ids).last_hidden_state, expected)
    assert len(launches) == len(nt.report()) > 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_input_may_be_overwritten_if_the_original_allows_it(dtype, twins, launches, device):
    def gradient(norm):
        x = torch.linspace(-1, 2, 12, device=device).view(3, 4).to(dtype).requires_grad_()
        h = x * 2
        h += norm.to(dtype)(h)
        return torch.autograd.grad(h.square().sum(), x)

    ours, theirs = twins(CastsBack)
    if dtype is torch.bfloat16:
        assert_close(gradient(ours), gradient(theirs))
    else:  # its cast does nothing, so torch saves the input, and normc need not copy it
        for norm in (ours, theirs):
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                gradient(norm)
    assert launches
