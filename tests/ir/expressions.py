"""Each op, view and norm written twice, with normc and with torch, and a way to run the former."""

import torch
import torch.nn.functional as F

import normc as nc
from tests import support


def trace(function, *tensors):
    """The graph of `function` on inputs a, b, c... that are like `tensors`."""
    graph = nc.Graph()
    inputs = [
        graph.input(name, x.shape, x.dtype) for name, x in zip("abcdef", tensors, strict=False)
    ]
    results = function(*inputs)
    graph.output(*(results if isinstance(results, tuple) else [results]))
    return graph


def run(function, *tensors):
    return nc.compile(trace(function, *tensors), target="numpy")(*tensors)


def _both(function):
    return function, function


UNARY = {
    **{
        name: (getattr(nc, name), getattr(torch, name))
        for name in ("abs", "exp", "log", "sqrt", "rsqrt", "square", "tanh", "erf", "round")
    },
    **{
        name: (getattr(nc, name), getattr(F, name))
        for name in ("relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "softplus", "mish")
    },
    "gelu_tanh": (lambda x: nc.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh")),
    "clip": (lambda x: nc.clip(x, -0.5, 1), lambda x: x.clamp(-0.5, 1)),
    "neg": _both(lambda x: -x),
    "reflected": _both(lambda x: 1 - 3 / (2 + x) + 2**x),
    **{f"power {p}": _both(lambda x, p=p: x**p) for p in (0, 1, 2, 3, -1, 0.5, -0.5, 1.5)},
}

BINARY = {
    "add": _both(lambda a, b: a + b),
    "sub": _both(lambda a, b: a - b),
    "mul": _both(lambda a, b: a * b),
    "div": _both(lambda a, b: a / b),
    "floordiv": (lambda a, b: a // b, lambda a, b: a.div(b, rounding_mode="floor")),
    "mod": _both(lambda a, b: a % b),
    "pow": _both(lambda a, b: a**b),
    "minimum": (nc.minimum, torch.minimum),
    "maximum": (nc.maximum, torch.maximum),
    "clip below": (nc.clip, torch.clamp),
    "clip above": (lambda a, b: nc.clip(a, max=b), lambda a, b: a.clamp(max=b)),
    "where": (lambda a, b: nc.where(a > b, a, b * 2), lambda a, b: torch.where(a > b, a, b * 2)),
    "learnt slope": (nc.leaky_relu, lambda a, b: torch.where(a > 0, a, a * b)),
    "learnt alpha": (nc.elu, lambda a, b: torch.where(a > 0, a, b * a.expm1())),
}

# Each takes one array of shape (2, 4, 3).
STRUCTURAL = {
    "sum": (lambda x: nc.sum(x, (0, -1)), lambda x: x.sum((0, -1))),
    "sum of all": (nc.sum, torch.sum),
    "mean": (lambda x: nc.mean(x, 1, keepdims=True), lambda x: x.mean(1, keepdim=True)),
    "var": (lambda x: nc.var(x, (1, 2)), lambda x: x.var((1, 2), correction=0)),
    "max": (lambda x: nc.max(x, 1), lambda x: x.amax(1)),
    "reshape": _both(lambda x: x.reshape(3, -1)),
    "permute": _both(lambda x: x.permute(2, 0, 1)),
    "slice": _both(lambda x: x[:, 1::2, :2]),
    "two slices": _both(lambda x: x[:, :3] * x[:, 1:]),
    "index": _both(lambda x: x[-1, None, ..., 1]),
    "reversed": (lambda x: x[:, ::-1], lambda x: x.flip(1)),
    "broadcast": _both(lambda x: x[:, :1] * x[0, :, :1]),
    "layout": (lambda x: x.with_layout("channels_last"), lambda x: x),
}

# Each takes x of shape (2, 4, 3), and a weight and a bias of length 4.
NORMS = {
    "normalize": lambda m, x, w, b: m.normalize(x * w[:, None] + b[:, None], (0, 2)),
    "uncentered": lambda m, x, w, b: m.normalize(x * w[:, None] + b[:, None], 1, center=False),
    "layer_norm": lambda m, x, w, b: m.layer_norm(x, w, b, axes=1),
    "rms_norm": lambda m, x, w, b: m.rms_norm(x + b[:, None], w, axes=1),
    "group_norm": lambda m, x, w, b: m.group_norm(x, 2, w, b),
    "instance_norm": lambda m, x, w, b: m.instance_norm(x, w, b),
    "batch_norm": lambda m, x, w, b: m.batch_norm(x, w, b),
    "chained": lambda m, x, w, b: m.rms_norm(m.group_norm(x, 2, w, b) + x),
    "learnt eps": lambda m, x, w, b: m.layer_norm(x, w, axes=1, eps=b[0] * b[0]),
}


def _norm(function):
    return (lambda *xs: function(nc, *xs)), (lambda *xs: function(support, *xs))


def _operands(name, *shapes):
    """float64 values inside the function's domain."""
    xs = [support.randn(*s, dtype=torch.float64, seed=i) for i, s in enumerate(shapes)]
    if name in ("log", "sqrt", "rsqrt", "pow") or (name.startswith("power") and "." in name):
        xs[0] = xs[0].abs() + 0.5
    return xs


# name: (with normc, with torch, operands)
EXPRESSIONS = {
    **{name: (*pair, _operands(name, (2, 4))) for name, pair in UNARY.items()},
    **{name: (*pair, _operands(name, (2, 1, 3), (2, 1))) for name, pair in BINARY.items()},
    **{name: (*pair, _operands(name, (2, 4, 3))) for name, pair in STRUCTURAL.items()},
    **{name: (*_norm(f), _operands(name, (2, 4, 3), (4,), (4,))) for name, f in NORMS.items()},
}
