"""normc: a tensor compiler that fuses a norm with its neighbours and runs it at memory speed."""

from normc.errors import NormcError
from normc.ir.functions import (
    abs, clip, elu, erf, exp, gelu, leaky_relu, log, max, maximum, mean, minimum, mish, relu,
    round, rsqrt, sigmoid, silu, softplus, sqrt, square, sum, tanh, var, where,
)  # fmt: skip
from normc.ir.graph import Graph
from normc.ir.norms import batch_norm, group_norm, instance_norm, layer_norm, normalize, rms_norm
from normc.schedules.schedule import Schedule

__all__ = [
    "Graph", "NormcError", "Schedule", "abs", "batch_norm", "clip", "elu", "erf", "exp", "gelu",
    "group_norm", "instance_norm", "layer_norm", "leaky_relu", "log", "max", "maximum", "mean",
    "minimum", "mish", "normalize", "relu", "rms_norm", "round", "rsqrt", "sigmoid", "silu",
    "softplus", "sqrt", "square", "sum", "tanh", "var", "where",
]  # fmt: skip
