"""The backend makes a model's writes to its own tensors in the norm's kernel."""

import pytest
import torch
from torch.nn import functional as F

import normc.torch
from tests.conftest import HAS_GPU
from tests.support import randn
from tests.torch.twins import OPTIONS, assert_twins, compiled

pytestmark = pytest.mark.usefixtures("graphs")


def norm(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def paged(x, cache, slots):
    cache[slots] = norm(x[0]).transpose(0, 1)


def static(x, cache, slots):
    return cache.permute(1, 0, 2)[None].index_copy_(2, slots.abs(), norm(x[:1])).sum(-1)


def by_position(x, cache, slots):
    y = norm(x[:1]) * 2
    cache.transpose(0, 1)[None][:, :, slots] = y
    return y


def residual(x, cache, slots):
    x += cache[:3].transpose(0, 1)
    return norm(x), x


def in_place(x, cache, slots):
    x.copy_(norm(x) + 1)


def part(x, cache, slots):
    cache[1:4, :, :] = norm(x[0]).transpose(0, 1)


def copied_first(x, cache, slots):
    x = x.transpose(1, 2)
    old = x.contiguous()
    x.copy_(norm(old))
    return old, old + x


def read_between(x, cache, slots):
    y = norm(x[0]).transpose(0, 1)
    z = y.erfc()
    total = cache.sum()
    cache[slots] = y
    return z, total


def through_a_view(x, cache, slots):
    first = x[0]
    x.copy_(norm(x) + first)
    return first * 2


def masked(x, cache, slots):
    cache[torch.arange(6, device=x.device) < 3] = norm(x[0, :, 0])


CASES = {
    paged: "setitem", static: "index_copy", by_position: "setitem", residual: "add",
    in_place: "copy", part: "setitem", copied_first: None, read_between: None, through_a_view: None,
    masked: None,
}  # fmt: skip


def inputs(device, dtype=torch.float64):
    x, cache = randn(2, 4, 3, 16, dtype=dtype), randn(6, 4, 16, dtype=dtype, seed=1)
    return x.to(device), cache.to(device), torch.tensor([4, -1, 0], device=device)


@pytest.mark.parametrize("target", ["cuda"] if HAS_GPU else ["numpy", "emulator", "cpu"])
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_a_write_leaves_what_eager_does(function, target, device):
    options = {**OPTIONS, "target": target}
    assert_twins(compiled(function, options=options), function, *inputs(device))
    if write := CASES[function]:
        (entry,) = normc.torch.report()
        assert write in entry.fused
        assert target != "emulator" or entry.explain().startswith("1 kernel")


def test_a_static_cache_is_written_as_a_model_decodes(device):
    from transformers import Qwen3Config, Qwen3Model, StaticCache

    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 8}
    config = Qwen3Config(num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, **sizes)
    model = Qwen3Model(config).to(device).eval()
    caches = [StaticCache(config, max_cache_len=16) for _ in range(2)]
    steps = [model, compiled(model, dynamic=True)]
    with torch.no_grad():
        for count in (4, 3, 2):
            x = randn(2, count, 32, device=device, seed=count)
            pairs = zip([model] * 2 if count == 4 else steps, caches, strict=True)
            results = [step(inputs_embeds=x, past_key_values=cache)[0] for step, cache in pairs]
            torch.testing.assert_close(*results)
    torch.testing.assert_close(*(cache.layers[0].keys for cache in caches))
    assert any("index_copy" in entry.fused for entry in normc.torch.report())


def test_an_index_out_of_range_is_refused():
    x, cache, slots = inputs("cpu")
    with pytest.raises(IndexError):
        compiled(paged, options={**OPTIONS, "target": "cpu"})(x, cache, slots - 6)


def test_autograd_follows_its_own_writes(device):
    def function(x, cache, slots):
        cache = cache.clone()
        paged(x, cache, slots)
        return cache

    x, *rest = inputs(device)
    assert_twins(compiled(function), function, x.requires_grad_(), *rest)
    assert "setitem" not in normc.torch.report()[0].fused


@pytest.mark.parametrize("function", [paged, static, residual])
def test_inductor_does_not_copy_what_is_written(function, device, monkeypatch):
    monkeypatch.undo()  # the real Inductor
    given = inputs(device)
    _, (source,) = torch._inductor.utils.run_and_get_code(compiled(function), *given)
    assert source.count("normc_launch_writing") == 1 and "clone" not in source
    assert_twins(compiled(function), function, *given)


def test_index_copy_refuses_a_negative_index_and_leaves_the_last_row():
    def store(x, cache, slots):
        cache.index_copy_(0, slots, norm(x))

    cache = torch.zeros(5, 8)
    with pytest.raises(IndexError):
        compiled(store)(torch.ones(2, 8), cache, torch.tensor([2, -1]))
    assert "index_copy" in normc.torch.report()[0].fused
    assert not cache[-1].any()
