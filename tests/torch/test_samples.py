"""The drop-ins against the samples and error inputs with which PyTorch tests its own norms."""

import copy
import types

import hypothesis
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import normc as nc
import normc.torch as nt
from normc.torch import functional, small
from tests.conftest import HAS_GPU
from tests.torch.twins import observe, randomized

FUNCTIONS = ["layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm", "normalize"]
MODULES = ["LayerNorm", "RMSNorm", "GroupNorm"]
MODULES += [f"{kind}Norm{rank}d" for kind in ("Batch", "Instance") for rank in (1, 2, 3)]


@pytest.fixture(scope="module")
def tables():
    """The import freezes the flags of `torch.backends` and loads a profile into hypothesis."""
    pytest.importorskip("expecttest")
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        try:
            ops = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db
            modules = pytest.importorskip("torch.testing._internal.common_modules").module_db
        finally:
            hypothesis.settings.load_profile("normc")
    return types.SimpleNamespace(
        ops={op.name.removeprefix("nn.functional."): op for op in ops if not op.variant_test_name},
        modules={info.module_cls: info for info in modules},
    )


@pytest.fixture(autouse=True)
def left(monkeypatch):
    """Lists the calls that torch's op ran. Without a GPU, the interpreter stands in for kernels."""
    calls, by_torch = [], functional.by_torch
    monkeypatch.setattr(functional, "by_torch", lambda *args: calls.append(1) or by_torch(*args))
    for norm in () if HAS_GPU else functional.NORMS:
        name = next(name for name, value in vars(functional).items() if value is norm)
        monkeypatch.setattr(functional, name, nc.jit(norm.function, target="numpy"))
    torch.manual_seed(0)
    return calls


def call_of(function, sample):
    """`function` of the sample's tensors, and those. `observe` returns them after the call."""
    given = {**dict(enumerate((sample.input, *sample.args))), **sample.kwargs}
    places = [place for place, x in given.items() if isinstance(x, torch.Tensor)]

    def call(*tensors):
        values = {**given, **dict(zip(places, tensors, strict=True))}
        keywords = {name: values.pop(name) for name in sample.kwargs}
        return function(*values.values(), **keywords)

    return call, *[given[p].detach().requires_grad_(given[p].requires_grad) for p in places]


def has_no_kernel(sample):
    """The reasons for which torch's op may run one of these samples."""
    numbers = [x for x in tree_leaves((sample.args, sample.kwargs)) if isinstance(x, float)]
    eps = sample.kwargs.get("eps", numbers[-1] if numbers else 0)
    x = sample.input
    return (eps or 0) < 0 or sample.kwargs.get("p", 2) != 2 or not x.ndim or x.shape == (0,)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_torchs_values_gradients_and_statistics(name, tables, left, device):
    samples = [*tables.ops[name].reference_inputs(device.type, torch.float64, requires_grad=True)]
    assert samples
    for sample in samples:
        left.clear()
        got, wanted = (observe(*call_of(getattr(lib, name), sample)) for lib in (nt, F))
        torch.testing.assert_close(got, wanted, equal_nan=True, msg=lambda m, s=sample: f"{s}: {m}")
        assert not left or has_no_kernel(sample), sample


@pytest.mark.parametrize("name", FUNCTIONS[:-1])
def test_a_small_norm_gives_torchs_too(name, tables, device, monkeypatch):
    monkeypatch.setattr(small, "ENABLED", True)
    monkeypatch.setattr(small, "CPU_LIMITS", small.GPU_LIMITS)
    for sample in tables.ops[name].sample_inputs(device.type, torch.float64, requires_grad=True):
        got, wanted = (observe(*call_of(getattr(lib, name), sample)) for lib in (nt, F))
        torch.testing.assert_close(got, wanted, equal_nan=True, msg=lambda m, s=sample: f"{s}: {m}")


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", MODULES)
def test_a_module_gives_torchs_values_gradients_and_statistics(
    name, training, tables, left, device
):
    info = tables.modules[getattr(nn, name)]
    samples = info.module_inputs_func(info, device.type, torch.float64, True, training)
    assert samples
    for sample in samples:
        made, given = sample.constructor_input, sample.forward_input
        theirs, ours = (
            randomized(getattr(lib, name)(*made.args, **made.kwargs).to(device, torch.float64))
            for lib in (nn, nt)
        )
        converted = nt.convert(copy.deepcopy(theirs))
        wanted = observe(theirs.train(training), *given.args)
        for module in (ours, converted):
            got = observe(module.train(training), *given.args)
            torch.testing.assert_close(got, wanted, msg=lambda m, s=sample: f"{s.desc}: {m}")
    assert not left


def test_a_function_raises_torchs_errors(tables, device):
    ops = [(name, tables.ops[name]) for name in FUNCTIONS]
    cases = [(n, e) for n, op in ops if op.error_inputs_func for e in op.error_inputs(device.type)]
    assert cases
    for name, case in cases:
        sample = case.sample_input
        if (
            name == "group_norm"
            and "to be greater than 0" in case.error_regex
            and not sample.input.numel()
        ):
            # torch 2.14 refuses these empty inputs, which normc and torch before it take.
            assert nt.group_norm(sample.input, *sample.args).shape == sample.input.shape
            continue
        with pytest.raises(case.error_type, match=case.error_regex) as raised:
            getattr(nt, name)(sample.input, *sample.args, **sample.kwargs)
        assert isinstance(raised.value, nc.NormcError)


def test_a_module_raises_torchs_errors(tables, device):
    count = 0
    for name in MODULES:
        info = tables.modules[getattr(nn, name)]
        cases = info.module_error_inputs_func or (lambda *_: [])
        for case in cases(info, device.type, torch.float32, False, True):
            sample, count = case.module_error_input, count + 1
            made, given = sample.constructor_input, sample.forward_input
            with pytest.raises(case.error_type, match=case.error_regex) as raised:
                module = getattr(nt, name)(*made.args, **made.kwargs).to(device)
                module(*given.args, **given.kwargs)
            in_forward = case.error_on.name == "FORWARD_ERROR"  # the constructor is torch's own
            assert isinstance(raised.value, nc.NormcError) or not in_forward
    assert count
