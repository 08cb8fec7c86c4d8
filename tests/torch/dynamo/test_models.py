"""Models from their own libraries match eager, with every norm taken by normc."""

import copy

import pytest
import torch

import normc.torch
from tests.support import RELATIVE_ERROR, channels_last
from tests.torch.dynamo import zoo
from tests.torch.twins import compiled, observe, randomized, wide_strides

QUICK = [("vae", "float32"), ("dynunet", "float32"), ("llama", "bfloat16"), ("resnet", "autocast")]
CASES = [
    pytest.param(name, mode, marks=() if (name, mode) in QUICK else pytest.mark.gpu)
    for mode in ("bfloat16", "autocast", "float32")
    for name in zoo.MODELS
    if mode != "float32" or (name, mode) in QUICK
]
# Both round in other places, so their errors are independent draws of about the same size.
MARGIN = 2


class Step(torch.nn.Module):
    def __init__(self, model, names, autocast):
        super().__init__()
        self.model, self.names, self.autocast = model, names, autocast

    def forward(self, *inputs):
        with torch.autocast(inputs[0].device.type, torch.bfloat16, self.autocast):
            return self.model(**dict(zip(self.names, inputs, strict=True)))


def check(name, mode, device):
    model, inputs = zoo.MODELS[name]()
    model = randomized(model).train().to(torch.bfloat16)  # so that every run has the same weights

    def run(dtype, autocast=False, wrap=lambda model: model):
        given = [channels_last(x) if x.ndim > 3 else x for x in inputs.values()]
        given = [
            x.bfloat16().to(device, dtype) if x.is_floating_point() else x.to(device) for x in given
        ]
        step = Step(wrap(copy.deepcopy(model).to(device, dtype)), list(inputs), autocast)
        outputs, rest = observe(step, *given)
        count = len(given) + len([*step.parameters()])
        return outputs, [g for g in rest[len(given) : count] if g is not None], rest[count:]

    setting = (torch.bfloat16 if mode == "bfloat16" else torch.float32, mode == "autocast")
    exact, eager, ours = run(torch.float64), run(*setting), run(*setting, compiled)
    for what, *groups in zip(("outputs", "gradients", "buffers"), exact, eager, ours, strict=True):
        assert [x.dtype for x in groups[2]] == [x.dtype for x in groups[1]], what
        if groups[0]:
            right, theirs, mine = (torch.cat([x.double().flatten() for x in g]) for g in groups)
            floor = RELATIVE_ERROR[torch.float32] * right.norm()
            assert (mine - right).norm() <= max(MARGIN * (theirs - right).norm(), floor), what
    assert [*map(wide_strides, ours[0])] == [*map(wide_strides, eager[0])]

    report = normc.torch.report()
    norms = [m for m in model.modules() if "Norm" in type(m).__name__ and not [*m.children()]]
    assert [norm.reason for norm in report] == [None] * len(norms), str(report)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "mode"), [("resnet", "autocast"), ("dit", "bfloat16")])
def test_a_model_matches_eager_with_inductor(name, mode, device, fresh):
    check(name, mode, device)


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_a_model_matches_eager(name, mode, device, graphs):
    check(name, mode, device)
