"""The norms. All but `l2_norm` are `normalize` over their own axes, then a scale and a shift."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, cast

from normc.errors import BadType, BadValue
from normc.ir import shapes, sizes
from normc.ir.dtypes import ARITHMETIC, FLOAT64
from normc.ir.functions import Operand, checks_keywords, graph_of, where
from normc.ir.graph import Value
from normc.ir.methods import Axes
from normc.ir.program import Node
from normc.ir.ranks import summed
from normc.ir.sizes import Dim, Size, show
from normc.ir.statistics import (
    ALL,
    Moments,
    Source,
    filled,
    lined_up,
    of_norm,
    of_part,
    of_source,
    source_of,
    without,
)
from normc.ir.structural.statistics import FILLED
from normc.ir.symbolic import as_bool, as_float, as_int

MAX_EPS = 1e38  # one that overflows float32 would pass for a variance that has, and give NaN


@checks_keywords
def normalize(
    x: Value,
    axes: Axes,
    *,
    eps: Operand = 1e-5,
    center: bool = True,
    mask: Value | None = None,
    process_group: Any = None,
    moments: Moments | None = None,
) -> Value:
    """`(x - mean) / sqrt(var + eps)` over `axes`; without `center`, `x / sqrt(mean(x²) + eps)`.

    Every norm takes the last three keywords. Only the elements where `mask` is true count, and the
    result is 0 elsewhere. Each rank of `process_group` holds a part of every row. `moments` stand
    in for `x`'s own.
    """
    over = _axes(_data(x, "normalize"), axes, "normalize")
    source = source_of(x, over, "normalize", mask, process_group, moments)
    xhat, _ = _standardize(x, over, eps, source, as_bool(center, "normalize: center"))
    return _affine(x, xhat, None, None, over, source.mask, "normalize")


@checks_keywords
def layer_norm(
    x: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    *,
    axes: Axes = -1,
    eps: Operand = 1e-5,
    mask: Value | None = None,
    process_group: Any = None,
    moments: Moments | None = None,
) -> Value:
    """Normalize over `axes`, then scale and shift by parameters that have the shape of `axes`."""
    over = _axes(_data(x, "layer_norm"), axes, "layer_norm")
    source = source_of(x, over, "layer_norm", mask, process_group, moments)
    xhat, _ = _standardize(x, over, eps, source)
    return _affine(x, xhat, weight, bias, over, source.mask, "layer_norm")


@checks_keywords
def rms_norm(
    x: Value,
    weight: Value | None = None,
    *,
    axes: Axes = -1,
    eps: Operand = 1e-6,
    mask: Value | None = None,
    process_group: Any = None,
    moments: Moments | None = None,
) -> Value:
    """Divide by the root mean square over `axes`, then scale."""
    over = _axes(_data(x, "rms_norm"), axes, "rms_norm")
    source = source_of(x, over, "rms_norm", mask, process_group, moments)
    xhat, _ = _standardize(x, over, eps, source, center=False)
    return _affine(x, xhat, weight, None, over, source.mask, "rms_norm")


@checks_keywords
def l2_norm(
    x: Value,
    *,
    axes: Axes = -1,
    eps: Operand = 1e-12,
    mask: Value | None = None,
    process_group: Any = None,
    moments: Moments | None = None,
) -> Value:
    """Divide by the Euclidean length over `axes`, or by `eps` if that is more, as `F.normalize`."""
    over = _axes(_data(x, "l2_norm"), axes, "l2_norm")
    mask, ranks, given = source_of(x, over, "l2_norm", mask, process_group, moments)
    wide, least = x._retype(x._node.dtype.held), _eps(x, eps)
    with x._graph._builtin():
        wide = filled(wide, mask)
        if given:
            total = given.count * (given.var + given.mean**2)
        else:
            total = wide._apply("square")._reduce("sum", over, "squares")
            total = summed(total, [ranks] if ranks else [])
        short = total._apply("sqrt") < least
        # The root never sees a short row's total, so its gradient is finite at zero.
        inverse = where(short, 1, total)._apply("inverse_std")
        scale = x._graph._apply("where", short, 1 / least, inverse, name="rnorm")
        return filled(wide * scale, mask)._retype(x._node.dtype)


@checks_keywords
def group_norm(
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    *,
    eps: Operand = 1e-5,
    channel_axis: int = 1,
    mask: Value | None = None,
    process_group: Any = None,
    moments: Moments | None = None,
) -> Value:
    """Normalize each sample's groups of channels, then scale and shift each channel."""
    axis = _channel(_data(x, "group_norm"), channel_axis, "group_norm")
    grouped, over, by_group = _grouped(x, groups, axis, mask, "group_norm")
    source = source_of(grouped, over, "group_norm", by_group, process_group, moments)
    xhat = _standardize(grouped, over, eps, source)[0]._reshape(x._node.shape)
    return _affine(x, xhat, weight, bias, [axis], mask, "group_norm")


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
    mask: Value | None = None,
    process_group: Any = None,
    moments: Moments | None = None,
) -> Value:
    """Normalize each channel of each sample. Training updates running statistics in place."""
    running, source = (running_mean, running_var), (mask, process_group, moments)
    return _tracked(
        "instance_norm", x, weight, bias, eps, channel_axis, running, training, momentum, source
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
    mask: Value | None = None,
    process_group: Any = None,
    moments: Moments | None = None,
) -> Value:
    """Normalize each channel over the batch. Training updates running statistics in place."""
    running, source = (running_mean, running_var), (mask, process_group, moments)
    return _tracked(
        "batch_norm", x, weight, bias, eps, channel_axis, running, training, momentum, source
    )


@checks_keywords
def moments(
    x: Value, axes: Axes = -1, *, mask: Value | None = None, process_group: Any = None
) -> Moments:
    """The count, mean and variance over `axes`, which they do not keep, in full precision."""
    over = _axes(_data(x, "moments"), axes, "moments")
    source = source_of(x, over, "moments", mask, process_group, None)
    with x._graph._builtin():
        found = of_source(x._retype(x._node.dtype.held), over, source)
    return Moments(*(field._reshape(without(x, over)) for field in found))


@checks_keywords
def group_moments(
    x: Value,
    groups: int,
    *,
    channel_axis: int = 1,
    mask: Value | None = None,
    process_group: Any = None,
) -> Moments:
    """The `moments` that `group_norm` takes, of shape (samples, groups)."""
    axis = _channel(_data(x, "group_moments"), channel_axis, "group_moments")
    grouped, over, mask = _grouped(x, groups, axis, mask, "group_moments")
    return moments(grouped, over, mask=mask, process_group=process_group)


def _grouped(
    x: Value, groups: int, axis: int, mask: Value | None, what: str
) -> tuple[Value, list[int], Value | None]:
    """`x` with two axes for its channels, the axes that lie within a group, and its mask."""
    shape = x._node.shape
    count = as_int(groups, f"{what}: groups")
    each = sizes.divide(shape[axis], count, whole=False) if count > 0 else None
    if each is None:
        raise BadValue(
            f"{what}: got groups={count}, expected a positive count that divides "
            f"x's {shape[axis]} channels"
        )

    def split(value: Value) -> Value:
        own = value._node.shape
        channels = (count, each) if own[axis] == shape[axis] else (1, 1)
        return value._reshape((*own[:axis], *channels, *own[axis + 1 :]))

    mask = lined_up(x, mask, what)
    over = [i for i in range(x.ndim + 1) if i not in (0, axis)]
    return split(x), over, None if mask is None else split(mask)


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
    keywords: tuple[Any, Any, Any],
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
    over = [i for i in range(x.ndim) if i != axis and not (per_sample and i == 0)]
    source = source_of(x, over, what, *keywords)
    if given and source.given:
        raise BadValue(f"{what}: got moments and running statistics, expected one or the other")
    states = [graph._operand(s, f"{what}: running statistics") for s in running if s is not None]
    latest = [
        _parameter(x, s, [axis], f"{what}: {name}")
        for s, name in zip(states, ("running_mean", "running_var"), strict=False)
    ]
    if not training:
        with graph._builtin():
            rstd = (latest[1]._retype(x._node.dtype.held) + _eps(x, eps))._apply("rsqrt")
            xhat = filled(x - latest[0], source.mask) * rstd
            return _affine(x, xhat, weight, bias, [axis], source.mask, what)

    count = sizes.product(shape[i] for i in over)
    if source is ALL:
        message = f"{what}: got x of shape {show(shape)}, expected more than 1 value per channel"
        graph._require(count, range(1, 2), message + " when training")
    xhat, (counts, mean, var) = _standardize(x, over, eps, source)
    if states:
        arrays = {graph._state(state) for state in states}
        if len(arrays) < 2 or None in arrays:
            raise BadValue(f"{what}: running_mean and running_var must be two inputs of the graph")
        if source.ranks:  # whose kernels may differ, and yet should round to the same bits
            counts, mean, var = (field._retype(FLOAT64) for field in (counts, mean, var))
        rate = _number(x, momentum, "momentum")._retype(var._node.dtype)
        n = graph._operand(count, what)._retype(var._node.dtype) if counts is None else counts
        # A mean takes one value, and a variance two.
        for least, batch in enumerate((mean, var * (n / (n - 1))), 1):
            state, old = states[least - 1], latest[least - 1]
            with graph._builtin():
                if counts is None:
                    seen = sizes.product(d for i, d in enumerate(shape) if i != axis)
                    batch = batch._reduce("mean", [0]) if per_sample else batch
                    new = _unless_empty(old * (1 - rate) + batch * rate, old, seen)
                else:
                    has = counts >= least
                    if per_sample:
                        samples, batch, _ = of_part(batch, [0], has)
                        has = samples > 0
                    new = where(has, old * (1 - rate) + batch * rate, old)
                graph._update(state, new.astype(state._node.dtype)._reshape(state._node.shape))
    return _affine(x, xhat, weight, bias, [axis], source.mask, what)


def _unless_empty(new: Value, old: Value, seen: Dim) -> Value:
    if isinstance(seen, Size):
        return where(new._graph._operand(seen, "batch") > 0, new, old)
    return new if seen else old


def normalize_by_var(x: Value, axes: Axes, eps: Operand) -> Value:
    """`normalize`, with the statistics of `mean` and `var`, whose sums do not overflow."""
    over = _axes(_data(x, "normalize"), axes, "normalize")
    return _standardize(x, over, eps, ALL, builtin=False)[0]._retype(x._node.dtype)


def _standardize(
    x: Value,
    axes: Sequence[int],
    eps: Operand,
    source: Source,
    center: bool = True,
    builtin: bool = True,
) -> tuple[Value, Moments]:
    """The normalized value and its statistics, all in full precision."""
    x = x._retype(x._node.dtype.held)
    with x._graph._builtin(builtin):
        count, mean, var = found = of_norm(x, axes, source, center)
    with x._graph._builtin():
        shift = _eps(x, eps)
        spread = var if count is None else where(count > 0, var, 1)  # eps may be 0
        rstd = (spread + shift)._apply("inverse_std", name="rstd")
        if source.mask is not None:
            x = source.mask._apply("where", x, mean.detach() if center else 0, name=FILLED)
        # `normalize` would not give an array eps its gradient, and is only for x's own statistics.
        if not shift._node.weak or source.given:
            return (x - mean if center else x) * rstd, found
        args, over = [x, rstd, mean][: 2 + center], tuple(sorted(axes))
        if count is None:
            op, attr = "normalize", cast("tuple[Any, ...]", over)
        else:
            op, attr = "normalize_counted", (over, source.ranks) if source.ranks else (over,)
            args.append(count.clip(1))
        node = Node(op, tuple(a._node for a in args), x._node.shape, x._node.dtype, attr, "xhat")
        return x._graph._add(node), found


def _affine(
    x: Value,
    y: Value,
    weight: Value | None,
    bias: Value | None,
    axes: Sequence[int],
    mask: Value | None,
    what: str,
) -> Value:
    with x._graph._builtin():
        if weight is not None:
            y = y * _parameter(x, weight, axes, f"{what}: weight")
        if bias is not None:
            y = y + _parameter(x, bias, axes, f"{what}: bias")
        y = filled(y, mask)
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
