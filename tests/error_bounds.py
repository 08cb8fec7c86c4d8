"""What a correct kernel may return: a program's value in float64, and how far it may be off.

Every node gets a centre and a radius. An op widens the radius by what it does to its operands'
extremes, and by its own rounding error. So a comparison, a ReLU corner or a cast that could go
either way widens just the elements that it touches, and a cast that cannot must match exactly.
"""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from normc.ir import interpreter
from normc.ir.dtypes import FLOAT32, FLOAT64
from normc.ir.ops import OPS
from normc.ir.structural import REDUCTIONS, STRUCTURAL

# Half a unit in the last place. float64's also covers the error of the centre itself.
ROUNDOFF = {FLOAT32: 2.0**-24, FLOAT64: 2.0**-51}
# Errors in roundoffs. Arithmetic may be contracted or regrouped. The other functions may come
# from a GPU's fast exp2, log2 and reciprocal, whose errors are absolute as well as relative.
ARITHMETIC_ERROR, FUNCTION_ERROR, SUM_ERROR = 4, 16, 16
# These are exact whenever their result can be represented.
EXACT = {
    "add", "sub", "mul", "neg", "abs", "square", "round", "floordiv", "where", "relu",
    "leaky_relu", "minimum", "maximum", "at_most", "at_least", "floor", "ceil", "sign", "relu6",
}  # fmt: skip
RELATIVE = {"div", "sqrt", "rsqrt", "inverse_std", "normalize", "normalize_counted"}


class Ball(NamedTuple):
    centre: np.ndarray
    radius: np.ndarray

    def excludes(self, actual):
        """Where `actual` is wrong."""
        with np.errstate(all="ignore"):
            # Twice the radius, since just past a jump a value is further off than at the extremes.
            near = np.abs(actual - self.centre) <= 2 * self.radius
        unknown = np.isinf(self.radius) | np.isinf(self.centre)
        return np.where(np.isnan(self.centre), ~np.isnan(actual), ~(near | unknown))


def bounds(program, arguments, values):
    """A Ball for each output and then each update. `values` binds the symbolic sizes."""
    known = {}
    for node, given in zip(program.inputs, arguments, strict=True):
        known[node] = _ball(np.asarray(given).astype(np.float64), 0)
    with np.errstate(all="ignore"):
        for node in program.computed:
            if node not in known:
                args = [
                    _rounded(known[arg], FLOAT32) if arg.dtype is FLOAT64 and t is FLOAT32
                    else known[arg]
                    for arg, t in zip(node.operands, node.operand_types(), strict=True)
                ]  # fmt: skip
                known[node] = _evaluate(node, args, values)
    return [known[node] for node in program.results]


def _ball(centre, radius):
    centre = np.asarray(centre, np.float64)
    return Ball(centre, np.broadcast_to(np.where(np.isnan(radius), np.inf, radius), centre.shape))


def _rounded(ball, dtype, exact=True):
    error = ARITHMETIC_ERROR * ROUNDOFF[dtype] * np.abs(ball.centre)
    if exact:  # a float64 centre that fits in float32 was not rounded in either
        fits = (ball.centre.astype(np.float32) == ball.centre) & (ball.radius == 0)
        error = np.where(fits, 0, error)
    return _ball(ball.centre, ball.radius + error)


def _evaluate(node, args, values):
    op, held = node.op, node.dtype.held
    if op == "custom_gradient":
        return args[0]
    if op == "cast":
        return _through(node.dtype.round, args)
    if op in ("eq", "ne"):
        equal = _equal(node, *args)
        return equal if op == "eq" else _ball(1 - equal.centre, equal.radius)
    if op.startswith("masked_"):
        return _masked(op.removeprefix("masked_"), *args, node.attr, ROUNDOFF[held])
    if op in REDUCTIONS:
        return _reduced(op, args[0], node.attr, ROUNDOFF[held])
    if op in ("normalize", "normalize_counted"):
        args = args if op == "normalize" else args[:-1]
        ball = _through(lambda x, rstd, mean=0: (x - mean) * rstd, args)
    elif op in OPS:
        ball = _through(lambda *xs: OPS[op].numpy(np, *xs), args, OPS[op].conditions)
    else:
        wide = replace(node, dtype=FLOAT64)
        if not args:
            return _ball(interpreter.evaluate(wide, [], values), 0)
        centre = interpreter.evaluate(wide, [arg.centre for arg in args], values)
        if op in ("positions", "random"):
            return _ball(centre, 0)
        data = len(STRUCTURAL[op].data(node))
        radii = [arg.radius if i < data else arg.centre for i, arg in enumerate(args)]
        unsigned = replace(
            wide, args=(*(replace(a, dtype=FLOAT64) for a in node.args[:data]), *node.args[data:])
        )
        return _ball(centre, interpreter.evaluate(unsigned, radii, values))
    if not held.is_float:
        return ball
    if op in EXACT or op in RELATIVE:
        return _rounded(ball, held, exact=op in EXACT)
    size = 1 + np.abs(ball.centre) + np.abs(args[0].centre)
    return _ball(ball.centre, ball.radius + FUNCTION_ERROR * ROUNDOFF[held] * size)


def _through(function, args, conditions=0):
    """`function` at the centres, and how far it moves at the corners of the operands' box."""

    def at(point):
        point = [np.asarray(x > 0.5 if i < conditions else x) for i, x in enumerate(point)]
        return np.asarray(function(*point)).astype(np.float64)

    centre, radius = at([a.centre for a in args]), 0
    ends = [(c - r, c + r) if r.any() else (c,) for c, r in args]
    for corner in itertools.product(*ends):
        radius = np.maximum(radius, np.abs(at(corner) - centre))
    return _ball(centre, radius)


def _equal(node, a, b):
    slack = a.radius + b.radius
    close = np.abs(a.centre - b.centre) <= slack
    unsure = close & (slack > 0)
    x, largest = node.args
    if largest.op == "max" and largest.args == (x,):  # a lone candidate is sure to be the winner
        unsure = unsure & (close.sum(largest.attr, keepdims=True) > 1)
    return _ball(a.centre == b.centre, unsure.astype(float))


def _masked(op, x, mask, axes, roundoff):
    """The mask is an input, and so is exact."""

    def over(op, array):
        node = SimpleNamespace(attr=axes)
        return STRUCTURAL[f"masked_{op}"].numpy(np, node, (), array, mask.centre)

    return _ball(over(op, x.centre), 0) if op == "count" else _reduced(op, x, axes, roundoff, over)


def _reduced(op, x, axes, roundoff, over=None):
    over = over or (lambda op, array: STRUCTURAL[op].reduce(array, axes))
    centre = over(op, x.centre)
    if op == "max":
        low, high = over(op, x.centre - x.radius), over(op, x.centre + x.radius)
        return _ball(centre, np.maximum(high - centre, centre - low))
    # Rounding errors add up like a random walk along each thread's part of the sum.
    error = roundoff * (SUM_ERROR + math.sqrt(math.prod(x.centre.shape[i] for i in axes)) / 4)
    spread = x.radius + error * np.abs(x.centre)
    if op != "var":
        return _ball(centre, over(op, spread))
    moved = np.sqrt(over("mean", spread**2))  # the most that the standard deviation can move
    return _ball(centre, moved * (2 * np.sqrt(centre) + moved) + 4 * error * centre)
