"""A program in torch's own ops, for whatever cannot run normc's kernels: ONNX, AOTInductor, ...

It follows the interpreter, op by op, but has no float64 sums.
"""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from normc.errors import BadValue
from normc.ir import philox, pieces, sizes
from normc.ir.dtypes import BOOL, FLOAT8_E5M2, DType
from normc.ir.ops import OPS
from normc.ir.program import CUSTOM_GRADIENT, Node, Program, live
from normc.ir.structural.rules import gradient_pairs
from normc.passes.derivatives import transposed
from normc.passes.rules import is_linear
from normc.torch import fakes, private

_WORD = 0xFFFFFFFF
_Known = dict[Node, Tensor]
_Compute = Callable[[Iterable[Node], _Known, bool], _Known]


def run(program: Program, arguments: Sequence[Any]) -> list[Tensor]:
    """The outputs, with the strides that the kernels give them. `program` has no updates."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    values, device = fakes.symbols(program, tensors), tensors[0].device
    given = dict(zip(program.inputs, arguments, strict=True))

    def compute(nodes: Iterable[Node], known: _Known, rules: bool) -> _Known:
        for node in nodes:
            if node in known:
                continue
            if node.op == "input":
                stored = given[node]
                if stored.dtype is not _dtype(node.dtype.stored):
                    stored = stored.view(_dtype(node.dtype.stored))
                known[node] = _to(stored, node.dtype.held)
            elif node.op == CUSTOM_GRADIENT and rules:
                known[node] = _with_rule(program, node, known, compute)
            elif node.args:
                known[node] = _to(_computed(node, known, values), node.dtype.held)
            else:
                number = _numbers(given.get(node, node.attr), values)
                fits = node.is_whole and (not isinstance(number, int) or abs(number) < 2**63)
                wide = torch.int64 if fits else torch.float64
                known[node] = torch.full(
                    (), number if fits else number * 1.0, dtype=wide, device=device
                )
        return known

    known = compute(program.computed, {}, True)
    results = []
    for output, order in zip(program.outputs, fakes.output_orders(program, tensors), strict=True):
        dtype = output.node.dtype
        y = _to(known[output.node], dtype.stored).permute(order)
        y = y.clone(memory_format=torch.contiguous_format)
        y = y.permute([*map(order.index, range(len(order)))])
        y = y if dtype is dtype.stored else y.view(_dtype(dtype))
        results.append(y if output.rows is None else y[: fakes.evaluate(output.rows, values)])
    return results


def _with_rule(program: Program, node: Node, known: _Known, compute: _Compute) -> Tensor:
    """A custom gradient's value plus a zero whose gradient is the rule's, which a graph can keep.

    That zero is the forward derivative, along the operands' differences from themselves.
    """
    if torch.onnx.is_in_onnx_export():  # which has no gradients
        return known[node.args[0]]
    y = _detached(known[node.args[0]])
    operands = [x for x, _ in gradient_pairs(node)]
    compute(live(program.nodes, operands, known, rules=False), known, True)
    if not is_linear(program, node):
        problem = f"{node.name}: torch's ops cannot hold its gradient, which is not linear in g"
        if torch.compiler.is_exporting():
            warnings.warn(f"{problem}: no gradient flows through it once decomposed", stacklevel=1)
        elif torch.is_grad_enabled() and any(known[x].requires_grad for x in operands):
            raise BadValue(f"{problem}; run it where normc's kernels can, or under no_grad")
        return y
    nodes, seeds = transposed(program, node)
    fixed = {each: _detached(known[each]) for each in nodes if each in known}
    for seed, x in zip(seeds, operands, strict=True):
        finite = torch.where(known[x].isfinite(), known[x], 0)
        fixed[seed] = finite - _detached(finite)
    tangent = compute(nodes, fixed, False)[nodes[-1]]
    return y + torch.where(tangent == 0, tangent, 0)  # not NaN, where the derivative is infinite


def _detached(x: Tensor) -> Tensor:
    """Decomposing an exported program drops each `detach`, but no gradient passes an integer."""
    has_gradients = torch.compiler.is_exporting() and not torch.onnx.is_in_onnx_export()
    if has_gradients and x.is_floating_point():
        return x.view(torch.int64 if x.dtype is torch.float64 else torch.int32).view(x.dtype)
    return x.detach()


def _dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def _to(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is _dtype(dtype) else x.to(_dtype(dtype))


def _numbers(value: Any, values: Mapping[str, Any]) -> Any:
    return sizes.mapped(value, lambda size: fakes.evaluate(size, values))


def _computed(node: Node, known: Mapping[Node, Tensor], values: Mapping[str, Any]) -> Tensor:
    args = [known[arg] for arg in node.operands]
    if node.op == "cast":
        return _rounded(args[0].clamp(-node.attr, node.attr) if node.attr else args[0], node.dtype)
    if node.op == "bitcast":
        return _rounded(args[0], node.args[0].dtype).view(_dtype(node.dtype.stored))
    args = list(map(_to, args, node.operand_types()))
    if node.op in OPS and (definition := OPS[node.op].definition):
        if not definition.torch:
            raise BadValue(
                f"{definition.name}: it has no spelling in torch's ops, which is needed to run "
                "without normc's kernels, as a decomposed program does: give define_op `torch=`"
            )
        result: Tensor = definition.torch(*torch.broadcast_tensors(*args))
        return result
    if node.op in OPS:
        return ELEMENTWISE[node.op](*args)
    attr = tuple(map(tuple, pieces.cuts(node))) if node.op in ("slice", "crop") else node.attr
    return STRUCTURAL[node.op](*_numbers((node.shape, attr), values), *args)


def _rounded(x: Tensor, dtype: DType) -> Tensor:
    """As `DType.round`."""
    target = _dtype(dtype.stored)
    if dtype is BOOL:
        return x != 0
    if not target.is_floating_point and (x.is_floating_point() or dtype.largest):
        low, high = dtype.range.start, dtype.range.stop - 1
        inside = torch.where((x > low) & (x < high), x, 0).to(target)
        return torch.where(x >= high, high, torch.where(x <= low, low, inside))
    x = _to(x, dtype.held)
    if dtype.largest:
        beyond = torch.where(x.isinf(), x, math.nan) if dtype is FLOAT8_E5M2 else math.nan
        x = torch.where(x.isfinite(), x.clamp(-dtype.largest, dtype.largest), beyond)
    return x.to(target)


def _e2m1(x: Tensor) -> Tensor:
    x = torch.where(x.isnan(), 1.5, x)
    size = x.abs()
    steps = torch.where(size < 4, size.round() + 2, ((size / 2).round() + 4).clamp(max=7))
    return torch.where(size < 2, (size * 2).round(), steps).long() | x.signbit().long() << 3


def _e8m0_above(x: Tensor) -> Tensor:
    bits = x.abs().view(torch.int32).long()
    above = torch.where(bits > 1 << 22, bits + (1 << 23) - 1 >> 23, 0)
    return torch.where(x.isnan(), 255, above.clamp(max=254))


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    return a // b if a.is_floating_point() else torch.where(b == 0, 0, a // (b + (b == 0)))


def _modulo(a: Tensor, b: Tensor) -> Tensor:
    return a % b if a.is_floating_point() else a % (b + (b == 0))


_OPERATORS = "add sub mul neg pow lt le gt ge eq ne lshift rshift"
_FUNCTIONS = (
    "abs ceil cos div erf exp exp2 floor log log1p log2 maximum minimum round rsqrt sigmoid sign "
    "sin sqrt square tanh where"
)
_ACTIVATIONS = "gelu hardswish mish relu relu6 silu softplus"
ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(torch, name) for name in _FUNCTIONS.split()},
    **{name: getattr(F, name) for name in _ACTIVATIONS.split()},
    **dict.fromkeys(("and", "bit_and"), operator.and_),
    **dict.fromkeys(("or", "bit_or"), operator.or_),
    "bit_xor": operator.xor,
    "not": torch.logical_not,
    "floordiv": _floor_divide,
    "mod": _modulo,
    "inverse_std": lambda x: torch.where(x == math.inf, math.nan, x.rsqrt()),
    "at_most": lambda a, b: a.clamp(max=b),
    "at_least": lambda a, b: a.clamp(min=b),
    "leaky_relu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "elu": lambda x, alpha: torch.where(x > 0, x, alpha * F.elu(x.clamp(max=0))),
    "normal_cdf": lambda x: torch.erfc(x * -math.sqrt(0.5)) / 2,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "e2m1_pair": lambda low, high: _e2m1(low) | _e2m1(high) << 4,
    "e8m0_above": _e8m0_above,
}


def _over(reduce: Callable[..., Tensor], of_none: Callable[[Tensor], Tensor]) -> Any:
    """Given no axes, torch would reduce them all."""
    return lambda shape, axes, x: reduce(x, axes, keepdim=True) if axes else of_none(x)


def _variance(x: Tensor, axes: tuple[int, ...], keepdim: bool) -> Tensor:
    return (x - x.mean(axes, keepdim=True)).square().mean(axes, keepdim=keepdim)


def _masked_mean(shape: Any, axes: tuple[int, ...], x: Tensor, mask: Tensor) -> Tensor:
    total, count = (v.sum(axes, keepdim=True) for v in (torch.where(mask != 0, x, 0), mask))
    return total / count.clamp(min=1)


def _masked_variance(shape: Any, axes: tuple[int, ...], x: Tensor, mask: Tensor) -> Tensor:
    centered = torch.where(mask != 0, x - _masked_mean(shape, axes, x, mask), 0)
    return _masked_mean(shape, axes, centered.square(), mask)


def _all_to_all(shape: Any, attr: tuple[str], x: Tensor) -> Tensor:
    exchange = private.functional_collectives.all_to_all_single_autograd
    rows: Tensor = exchange(x.movedim(-1, 0).contiguous(), None, None, attr[0])
    return rows.movedim(0, -1)


def _normalized(shape: Any, attr: object, x: Tensor, rstd: Tensor, *mean: Tensor) -> Tensor:
    return (x - mean[0] if mean else x) * rstd


def _sliced(shape: Any, cuts: Sequence[tuple[int, Any, int, Any]], x: Tensor) -> Tensor:
    for axis, start, step, count in cuts:
        if step < 0:
            x, start, step = x.flip(axis), x.shape[axis] - 1 - start, -step
        x = torch.ops.aten.slice.Tensor(x, axis, start, start + count * step, step)
    return x


def _rows(negative: str, table: Tensor, index: Tensor) -> Tensor:
    """Torch's indexing counts from the end, so an index that "fails" is moved out of range."""
    return index if negative == "wraps" else torch.where(index < 0, table.shape[0], index)


def _scattered(shape: Any, negative: str, table: Tensor, values: Tensor, index: Tensor) -> Tensor:
    """What is skipped goes to a spare row, and an index that is too large still raises."""
    if negative != "skips":
        return table.index_put((_rows(negative, table, index),), values)
    rows = table.shape[0]
    index = torch.where(index < 0, rows, index + (index >= rows))
    return torch.cat([table, table[:1]]).index_put((index,), values)[:rows]


def _positions(shape: Sequence[Any], attr: object, like: Tensor) -> Tensor:
    return torch.arange(math.prod(shape), device=like.device).reshape(shape)


def _random(shape: Sequence[Any], stream: int, seed: Tensor) -> Tensor:
    """As `philox.uniform`."""
    positions, seed = _positions(shape, None, seed), seed.reshape(())
    blocks, half = positions // philox.PER_COUNTER, positions % philox.PER_COUNTER
    counter = (blocks & _WORD, blocks >> 32, blocks * 0 + stream, blocks * 0)
    key: Any = (seed & _WORD, seed >> 32 & _WORD)
    word: Any = sum(w * (half // 2 == i) for i, w in enumerate(philox.philox(counter, key)))
    return (word >> half % 2 * 16 & 0xFFFF) * 2.0**-16  # type: ignore[no-any-return]


# Each takes the result's shape, the node's `attr` and the operands.
STRUCTURAL: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("retype", "layout", "placeholder", CUSTOM_GRADIENT), lambda shape, attr, x: x),
    **dict.fromkeys(("slice", "crop"), _sliced),
    "detach": lambda shape, attr, x: _detached(x),
    "normalize": _normalized,
    "normalize_counted": lambda *given: _normalized(*given[:-1]),
    "all_to_all": _all_to_all,
    "masked_count": lambda shape, axes, x, mask: mask.sum(axes, keepdim=True),
    "masked_mean": _masked_mean,
    "masked_var": _masked_variance,
    "broadcast": lambda shape, attr, x: x.expand(shape),
    "reshape": lambda shape, attr, x: x.reshape(shape),
    "permute": lambda shape, order, x: x.permute(order),
    "concatenate": lambda shape, axis, *parts: torch.cat(parts, axis),
    "gather": lambda shape, negative, table, index: table[_rows(negative, table, index)],
    "scatter": _scattered,
    "positions": _positions,
    "random": _random,
    "sum": _over(torch.sum, torch.clone),
    "mean": _over(torch.mean, torch.clone),
    "max": _over(torch.amax, torch.clone),
    "var": _over(_variance, lambda x: x - x),
}
