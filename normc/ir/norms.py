"""The norms. All but `l2_norm` are `normalize` over their own axes, then a scale and a shift."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

from normc.errors import BadType, BadValue
from normc.ir import shapes, sizes
from normc.ir.dtypes import ARITHMETIC
from normc.ir.functions import Axes, Operand, checks_keywords, graph_of, where
from normc.ir.graph import Value
from normc.ir.program import Node
from normc.ir.sizes import Dim, Size, show
from normc.ir.symbolic import as_bool, as_float, as_int

MAX_EPS = 1e38  # one that overflows float32 would pass for a variance that has, and give NaN


@checks_keywords
def normalize(x: Value, axes: Axes, *, eps: Operand = 1e-5, center: bool = True) -> Value:
    """`(x - mean) / sqrt(var + eps)` over `axes`; without `center`, `x / sqrt(mean(x²) + eps)`."""
    over = _axes(_data(x, "normalize"), axes, "normalize")
    return _standardize(x, over, eps, as_bool(center, "normalize: center"))[0]._retype(
        x._node.dtype
    )


@checks_keywords
def layer_norm(
    x: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    *,
    axes: Axes = -1,
    eps: Operand = 1e-5,
) -> Value:
    """Normalize over `axes`, then scale and shift by parameters that have the shape of `axes`."""
    over = _axes(_data(x, "layer_norm"), axes, "layer_norm")
    return _affine(x, _standardize(x, over, eps)[0], weight, bias, over, "layer_norm")


@checks_keywords
def rms_norm(
    x: Value, weight: Value | None = None, *, axes: Axes = -1, eps: Operand = 1e-6
) -> Value:
    """Divide by the root mean square over `axes`, then scale."""
    over = _axes(_data(x, "rms_norm"), axes, "rms_norm")
    return _affine(x, _standardize(x, over, eps, center=False)[0], weight, None, over, "rms_norm")


@checks_keywords
def l2_norm(x: Value, *, axes: Axes = -1, eps: Operand = 1e-12) -> Value:
    """Divide by the Euclidean length over `axes`, or by `eps` if that is more, as `F.normalize`."""
    over = _axes(_data(x, "l2_norm"), axes, "l2_norm")
    wide, least = x._retype(x._node.dtype.held), _eps(x, eps)
    with x._graph._builtin():
        total = wide._apply("square")._reduce("sum", over, "squares")
        short = total._apply("sqrt") < least
        # The root never sees a short row's total, so its gradient is finite at zero.
        inverse = where(short, 1, total)._apply("inverse_std")
        scale = x._graph._apply("where", short, 1 / least, inverse, name="rnorm")
        return (wide * scale)._retype(x._node.dtype)


@checks_keywords
def group_norm(
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    *,
    eps: Operand = 1e-5,
    channel_axis: int = 1,
) -> Value:
    """Normalize each sample's groups of channels, then scale and shift each channel."""
    axis = _channel(_data(x, "group_norm"), channel_axis, "group_norm")
    shape = x._node.shape
    count = as_int(groups, "group_norm: groups")
    each = sizes.divide(shape[axis], count, whole=False) if count > 0 else None
    if each is None:
        raise BadValue(
            f"group_norm: got groups={count}, expected a positive count that divides "
            f"x's {shape[axis]} channels"
        )
    grouped = x._reshape((*shape[:axis], count, each, *shape[axis + 1 :]))
    over = [i for i in range(grouped.ndim) if i not in (0, axis)]
    xhat = _standardize(grouped, over, eps)[0]._reshape(shape)
    return _affine(x, xhat, weight, bias, [axis], "group_norm")


@checks_keywords
def instance_norm(
    x: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    *,
    eps: Operand = 1e-5,
    channel_axis: int = 1,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    training: bool = True,
    momentum: Operand = 0.1,
) -> Value:
    """Normalize each channel of each sample. Training updates running statistics in place."""
    running = (running_mean, running_var)
    return _tracked(
        "instance_norm", x, weight, bias, eps, channel_axis, running, training, momentum
    )


@checks_keywords
def batch_norm(
    x: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    *,
    eps: Operand = 1e-5,
    channel_axis: int = 1,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    training: bool = True,
    momentum: Operand = 0.1,
) -> Value:
    """Normalize each channel over the batch. Training updates running statistics in place."""
    running = (running_mean, running_var)
    return _tracked("batch_norm", x, weight, bias, eps, channel_axis, running, training, momentum)


def _tracked(
    what: str,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    eps: Operand,
    channel_axis: int,
    running: tuple[Value | None, Value | None],
    training: bool,
    momentum: Operand,
) -> Value:
    per_sample = what == "instance_norm"
    axis = _channel(_data(x, what), channel_axis, what, batch_first=per_sample)
    graph, shape = x._graph, x._node.shape
    given = sum(state is not None for state in running)
    if given not in ((0, 2) if as_bool(training, f"{what}: training") else (2,)):
        raise BadValue(
            f"{what}: got {given} running statistics with training={training}, expected both "
            "running_mean and running_var, or in training neither"
        )
    states = [graph._operand(s, f"{what}: running statistics") for s in running if s is not None]
    latest = [
        _parameter(x, s, [axis], f"{what}: {name}")
        for s, name in zip(states, ("running_mean", "running_var"), strict=False)
    ]
    if not training:
        with graph._builtin():
            rstd = (latest[1]._retype(x._node.dtype.held) + _eps(x, eps))._apply("rsqrt")
            return _affine(x, (x - latest[0]) * rstd, weight, bias, [axis], what)

    over = [i for i in range(x.ndim) if i != axis and not (per_sample and i == 0)]
    count = sizes.product(shape[i] for i in over)
    message = f"{what}: got x of shape {show(shape)}, expected more than 1 value per channel"
    graph._require(count, range(1, 2), message + " when training")
    xhat, mean, var = _standardize(x, over, eps)
    if states:
        arrays = {graph._state(state) for state in states}
        if len(arrays) < 2 or None in arrays:
            raise BadValue(f"{what}: running_mean and running_var must be two inputs of the graph")
        rate = _number(x, momentum, "momentum")._retype(var._node.dtype)
        n = graph._operand(count, what)._retype(var._node.dtype)
        seen = sizes.product(d for i, d in enumerate(shape) if i != axis)
        for state, old, batch in zip(states, latest, (mean, var * (n / (n - 1))), strict=True):
            with graph._builtin():
                batch = batch._reduce("mean", [0]) if per_sample else batch
                _update(state, old, old * (1 - rate) + batch * rate, seen)
    return _affine(x, xhat, weight, bias, [axis], what)


def _update(state: Value, old: Value, new: Value, seen: Dim) -> None:
    """Store `new` into `state`, unless the batch is empty."""
    if isinstance(seen, Size):
        new = where(state._graph._operand(seen, "batch") > 0, new, old)
    stored = (old if seen == 0 else new).astype(state._node.dtype)
    state._graph._update(state, stored._reshape(state._node.shape))


def normalize_by_var(x: Value, axes: Axes, eps: Operand) -> Value:
    """`normalize`, with the statistics of `mean` and `var`, whose sums do not overflow."""
    over = _axes(_data(x, "normalize"), axes, "normalize")
    return _standardize(x, over, eps, builtin=False)[0]._retype(x._node.dtype)


def _standardize(
    x: Value, axes: Sequence[int], eps: Operand, center: bool = True, builtin: bool = True
) -> tuple[Value, Value, Value]:
    """The normalized value, the mean (or mean square) and the variance, all in full precision."""
    x = x._retype(x._node.dtype.held)
    with x._graph._builtin(builtin):
        if center:
            mean, var = x._reduce("mean", axes, "mean"), x._reduce("var", axes, "var")
        else:
            mean = var = x._apply("square")._reduce("mean", axes, "ms")
    with x._graph._builtin():
        shift = _eps(x, eps)
        rstd = (var + shift)._apply("inverse_std", name="rstd")
        if not shift._node.weak:  # `normalize` would not give an array eps its gradient
            return (x - mean if center else x) * rstd, mean, var
        args = (x._node, rstd._node, mean._node)[: 2 + bool(center)]
        node = Node("normalize", args, x._node.shape, x._node.dtype, tuple(sorted(axes)), "xhat")
        return x._graph._add(node), mean, var


def _affine(
    x: Value, y: Value, weight: Value | None, bias: Value | None, axes: Sequence[int], what: str
) -> Value:
    if weight is not None:
        with x._graph._builtin():
            y = y * _parameter(x, weight, axes, f"{what}: weight")
    if bias is not None:
        with x._graph._builtin():
            y = y + _parameter(x, bias, axes, f"{what}: bias")
    return y._retype(x._node.dtype)


def _parameter(x: Value, given: object, axes: Sequence[int], what: str) -> Value:
    """Check a parameter that has the shape of `axes`, and line it up with `x`."""
    value = _data(x._graph._operand(given, what), what, "")
    got, wanted = value._node.shape, tuple(x._node.shape[i] for i in axes)
    if got != wanted:
        message = f"{what}: got the shape {show(got)}, expected {show(wanted)}"
        raise shapes.mismatch(message, *got, *wanted)
    if list(axes) != sorted(axes):
        value = value.permute([axes.index(i) for i in sorted(axes)])
    rest = range(min(axes), x.ndim)
    return value._reshape(tuple(x._node.shape[i] if i in axes else 1 for i in rest))


def _data(x: Value, what: str, name: str = ": x") -> Value:
    graph_of(what + name, x)
    if x._node.dtype not in ARITHMETIC:
        names = ", ".join(d.name for d in ARITHMETIC)
        raise BadType(f"{what}{name}: got dtype {x.dtype}, expected one of {names}")
    return x


def _axes(x: Value, axes: Axes, what: str) -> tuple[int, ...]:
    over = shapes.axes_of(axes, x.ndim, f"{what}: axes")
    if not over:
        raise BadValue(f"{what}: axes: got none, expected at least one")
    return over


def _channel(x: Value, axis: int, what: str, batch_first: bool = True) -> int:
    if x.ndim < 2:
        raise BadValue(f"{what}: x: got the shape {show(x.shape)}, expected a batch and channels")
    (channel,) = shapes.axes_of(as_int(axis, "channel_axis"), x.ndim, f"{what}: channel_axis")
    if channel == 0 and batch_first:
        raise BadValue(f"{what}: channel_axis: got {axis}, expected an axis after the batch's")
    return channel


def _number(x: Value, given: Operand, name: str) -> Value:
    # An int here still becomes a kernel argument: eps=0 must not cost a compile.
    value = x._graph._operand(
        as_float(given, name) if isinstance(given, int) else given, name, name
    )
    if value.ndim:
        raise BadValue(f"{name}: got the shape {show(value.shape)}, expected a single number")
    return value


def _eps(x: Value, eps: Operand) -> Value:
    if isinstance(eps, numbers.Real) and not 0 <= as_float(eps, "eps") <= MAX_EPS:
        raise BadValue(f"eps: got {eps}, expected a number that is 0 or more, up to {MAX_EPS}")
    return _number(x, eps, "eps")
