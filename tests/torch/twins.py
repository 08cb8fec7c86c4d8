"""Run something twice, as torch does and as normc does, and compare all that a caller can see."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from tests.conftest import HAS_GPU
from tests.support import randn

# Without a GPU the interpreter stands in for the kernels, which would take most of the time.
DEFAULTS = {} if HAS_GPU else {"target": "numpy"}
OPTIONS = {**DEFAULTS, "include": "*"}  # also the norms that would be faster left alone


def compiled(model, **keywords):
    keywords = {"fullgraph": True, "options": OPTIONS, **keywords}
    return torch.compile(model, backend="normc", **keywords)


def randomized(model):
    """Ones and zeros, the usual start of a norm's parameters, would hide mistakes."""
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters(), 100):
            if parameter.ndim == 1:
                parameter += 0.2 * randn(*parameter.shape, seed=seed).to(parameter)
    return model


def observe(function, *inputs):
    """The outputs of one step, and then the inputs, gradients and buffers that it leaves."""
    inputs = [copy.deepcopy(x) for x in inputs]
    outputs = [y for y in tree_leaves(function(*inputs)) if isinstance(y, torch.Tensor)]
    is_module = isinstance(function, torch.nn.Module)
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    leaves = [
        x for x in (*tensors, *(function.parameters() if is_module else ())) if x.requires_grad
    ]
    roots = [y for y in outputs if y.requires_grad]
    seeds = [randn(*y.shape, seed=50 + i).to(y) for i, y in enumerate(roots)]
    gradients = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True) if roots else ()
    return outputs, [*tensors, *gradients, *(function.buffers() if is_module else ())]


def wide_strides(x):
    return [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def assert_twins(actual, expected, *inputs, strides=True):
    """For float64, where only a real difference is larger than rounding."""
    got, wanted = observe(actual, *inputs), observe(expected, *inputs)
    torch.testing.assert_close(got, wanted)
    if strides:
        assert [*map(wide_strides, got[0])] == [*map(wide_strides, wanted[0])]
