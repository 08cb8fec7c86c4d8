"""Random graphs with randomly laid out arguments, and the check that a target runs them right."""

import contextlib
import copy
import math
import random
from dataclasses import dataclass

import numpy as np
import torch

import normc as nc
from normc.ir import sizes
from normc.ir.dtypes import BOOL, DType
from normc.ir.graph import finish
from normc.ir.layout import dense_strides
from normc.schedules.schedule import scheduled
from tests import extensions
from tests.error_bounds import bounds
from tests.support import as_tensor

MODES = ("forward", "vjp", "autograd")
FLOATS = ("float16", "bfloat16", "float32", "float64")
QUANTIZED = ("float8_e4m3fn", "float8_e5m2", "int8")
NAMES = ("a", "b", "c")  # of values, for a schedule to cut at
GUARD_BYTES = 256
GUARD = 0xFF  # NaN in every float type, so that a stray read shows too
INDEXING = 1_000_000  # seeds from here on also draw the ops that move elements, and writes
MASKING = 1_500_000  # and from here on, masks
EXTENDING = 1_800_000  # and users' ops and gradients, and moments that are handed to a norm
ELEMENTS = 3000  # the most in a graph's main shape, at scale 1
DIRECTIVES = {
    "template": ("row", "column"),
    "threads": (32, 64, 96, 256),
    "rows": (1, 2, 3, 8, 16, 40),
    "vectorize": (1, 2, 4, 8, 16),
    "hold": ("registers", "shared", "memory"),
    "cluster": (1, 2, 3, 8),
    "gang": (2, 5),
    "split": (1, 2, 7),
    "unroll": (1, 2, 5),
    "resident": (1, 2),
    "persistent": (True,),
}

# Arguments are kept inside each function's domain, and results near unit scale.
UNARY = (
    *(nc.relu, nc.silu, nc.gelu, nc.sigmoid, nc.softplus, nc.mish, nc.elu, nc.leaky_relu),
    *(nc.tanh, nc.erf, nc.abs, nc.round, nc.square),
    lambda x: -x,
    lambda x: nc.gelu(x, approximate="tanh"),
    lambda x: nc.exp(nc.clip(x, -3.0, 2)),
    lambda x: nc.log(abs(x) + 0.5),
    lambda x: nc.sqrt(x * x + 0.25),
    lambda x: nc.rsqrt(x**2 + 1),
    lambda x: (abs(x) + 0.5) ** 1.5,
    lambda x: nc.where(~(x >= 1) & (x != 0), x, 0.5),
)
COMMON = (lambda a, b: a + b, lambda a, b: a * b, lambda a, b: a * (1 + b), lambda a, b: b - a)
BINARY = (
    *(nc.minimum, nc.maximum, nc.leaky_relu, nc.elu),
    lambda a, b: a / (abs(b) + 1),
    lambda a, b: a // (abs(b) + 1),
    lambda a, b: a % (abs(b) + 1),
    lambda a, b: (abs(b) + 0.5) ** nc.tanh(a),
    lambda a, b: nc.clip(a, -abs(b), 1.5),
    lambda a, b: nc.where(a < b, a, b * a),
    lambda a, b: nc.where((a > b) | (a == 0), b, a),
    lambda a, b: a * (a <= b),
)


class Builder:
    """Draws one graph. Shapes here are the IR's own, so that symbolic sizes can be compared."""

    def __init__(self, rng, scale):
        self.rng, self.graph = rng, nc.Graph()
        self.dtype = rng.choices(FLOATS, (3, 3, 4, 1))[0]
        self.values = {}  # of the symbols
        self.integers = {}  # for each input of indices, the range of its values
        self.pool = []  # values that later steps may use again
        x = self.source(self.main_shape(scale), self.dtype)
        for _ in range(rng.choices((1, 2, 3), (7, 3, 1))[0]):
            x = self.steps(x, rng.choice((0, 0, 1, 1, 2)))
            self.maybe_output(x, 0.25)
            if self.chance(0.92):
                x = self.norm(x)
                if self.chance(0.12):
                    x = x + self.norm(self.source(x._node.shape, self.dtype))
                self.maybe_output(x, 0.08)
            x = self.steps(x, rng.choice((0, 1, 1, 2, 3)))
        self.finish(x)

    def chance(self, probability):
        return self.rng.random() < probability

    def count(self, *dims):
        return sizes.evaluate(sizes.product(dims), self.values)

    def main_shape(self, scale):
        rng = self.rng
        rank = rng.choices((1, 2, 3, 4, 5), (1, 7, 6, 6, 2))[0]
        shares = [rng.random() + 0.1 for _ in range(rank)]
        total = ELEMENTS * scale * rng.uniform(0.1, 1)
        shape = []
        for i, share in enumerate(shares):
            size = max(2, round(total ** (share / sum(shares))))
            if self.chance(0.25):
                size = 1 << size.bit_length() - 1
            elif self.chance(0.5):
                size = max(size // 8 * 8, 4 if size < 6 else 8)
            size = rng.choices((size, 1, 0), (100, 6, 1))[0]
            if self.chance(0.15):
                self.values[f"n{i}"] = size
                size = sizes.symbol(f"n{i}")
            shape.append(size)
        return tuple(shape)

    def input(self, shape, dtype, name="x"):
        return self.graph.input(f"{name}{len(self.graph._inputs)}", shape, dtype)

    def scalar(self):
        return self.graph.scalar(f"s{len(self.graph._inputs)}")

    def parameter(self, shape, name="w"):
        dtype = self.rng.choices((self.dtype, "float32", self.rng.choice(FLOATS)), (8, 8, 1))[0]
        return self.input(shape, dtype, name)

    def source(self, shape, dtype):
        """A new input, or a view of one, that has `shape`."""
        rng, kind = self.rng, self.rng.random()
        axis = rng.randrange(len(shape)) if shape else None
        if shape and kind < 0.07:
            order = rng.sample(range(len(shape)), len(shape))
            x = self.input([shape[order.index(i)] for i in range(len(shape))], dtype).permute(order)
        elif shape and kind < 0.14 and isinstance(shape[axis], int):
            start, step = rng.choice((0, 1, 8, shape[axis])), rng.choice((1, 1, 2))
            stop = start + step * shape[axis]
            wide = self.input((*shape[:axis], stop + rng.choice((0, 8)), *shape[axis + 1 :]), dtype)
            x = wide[(slice(None),) * axis + (slice(start, stop, step),)]
        elif shape and kind < 0.2 and all(isinstance(d, int) for d in shape[axis:]):
            x = self.input((*shape[:axis], math.prod(shape[axis:])), dtype).reshape(shape)
        elif kind < 0.24:
            x = self.input(shape, rng.choice((*QUANTIZED, "bool"))).astype(dtype)
        else:
            x = self.input(shape, dtype)
        self.pool.append(x)
        return x

    def operand(self, x):
        """Something that broadcasts to `x`."""
        rng, kind, shape = self.rng, self.rng.random(), x._node.shape
        earlier = [v for v in self.pool if v._node.shape == shape]
        if kind < 0.1:
            return rng.choice((2, -1, 0.3, 1.25))
        if kind < 0.18:
            return self.scalar()
        if kind < 0.33 and earlier:
            return rng.choice(earlier)
        if kind < 0.6:
            return self.source(shape, self.dtype if self.chance(0.85) else "float32")
        partial = [d if self.chance(0.5) else 1 for d in shape]
        return self.parameter(partial[rng.randint(0, len(shape)) if self.chance(0.5) else 0 :])

    def axes(self, x):
        if self.chance(0.5):
            return tuple(range(x.ndim - self.rng.choice((1, 1, 1, min(2, x.ndim))), x.ndim))
        return tuple(self.rng.sample(range(x.ndim), self.rng.randint(1, min(x.ndim, 3))))

    def steps(self, x, count):
        for _ in range(count):
            self.pool.append(x)
            x = self.step(x)
        return x

    def step(self, x):
        rng, kind = self.rng, self.rng.random()
        if kind < 0.27:
            return rng.choice(UNARY)(x)
        if kind < 0.6:
            return rng.choice(COMMON)(x, self.operand(x))
        if kind < 0.73:
            return rng.choice(BINARY)(x, self.operand(x))
        if kind < 0.76:
            return nc.where(self.input(x._node.shape, "bool", "mask"), x, self.operand(x))
        if kind < 0.81:
            return x.astype(rng.choice(FLOATS[:3] * 3 + FLOATS + QUANTIZED)).astype(self.dtype)
        if kind < 0.88:
            return rng.choice(COMMON)(x, self.reduction(x, keepdims=True))
        if kind < 0.9 and x.ndim > 1:
            return self.reduction(x, keepdims=False, axes=(rng.randrange(x.ndim),))
        return self.view(x)

    def reduction(self, x, keepdims, axes=None):
        axes = axes or self.axes(x)
        count = self.count(*(x._node.shape[i] for i in axes))
        op = self.rng.choice((nc.sum, nc.mean, nc.var, nc.max) if count else (nc.sum,))
        result = op(x, axes, keepdims)
        return result * (1 + count) ** -0.75 if op is nc.sum else result

    def view(self, x):
        rng, kind, shape = self.rng, self.rng.random(), x._node.shape
        axis = rng.randrange(x.ndim)
        before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
        if kind < 0.3:
            return x.permute(rng.sample(range(x.ndim), x.ndim))
        if kind < 0.5 and after:
            return x.reshape(*before, size * after[0], *after[1:])
        if kind < 0.55 and after:  # no axis of the result is a product of the operand's
            return x.reshape(*before, after[0], size, *after[1:])
        if not isinstance(size, int) or size < 2:
            return x[(slice(None),) * axis + (None,)]
        if kind < 0.75:
            part = rng.choice(_divisors(size))
            return x.reshape(*before, part, size // part, *after)
        windows = [
            slice(size // 2),
            slice(size // 2, None),
            slice(1, None, 2),
            slice(None, None, -1),
        ]
        return x[(slice(None),) * axis + (rng.choice(windows + [size - 1] * (x.ndim > 1)),)]

    def norm(self, x):
        rng, shape, axes = self.rng, x._node.shape, self.axes(x)
        eps = rng.choice((1e-5, 1e-3, 0.1)) if self.chance(0.93) else abs(self.scalar()) + 1e-3
        usual = {"eps": eps, **self.mask(shape)}
        kinds = ["layer", "layer", "rms", "rms", "normalize", "by hand"]
        kind = rng.choice(kinds + ["group", "group", "instance", "batch", "batch"] * (x.ndim > 1))
        if kind == "normalize":
            return nc.normalize(x, axes, **usual, center=self.chance(0.6))
        if kind == "by hand":
            return self.norm_by_hand(x, axes, eps)
        if kind not in ("layer", "rms"):
            axes = (rng.choice((1, 1, x.ndim - 1, rng.randrange(1, x.ndim))),)
        weight, bias = (
            self.parameter([shape[i] for i in axes]) if self.chance(odds) else None
            for odds in (0.8, 0 if kind == "rms" else 0.65)
        )
        if kind == "layer":
            return nc.layer_norm(x, weight, bias, axes=axes, **usual)
        if kind == "rms":
            return nc.rms_norm(x, weight, axes=axes, **usual)
        (channel,) = axes
        if kind == "group":
            groups = rng.choice(_divisors(self.count(shape[channel])))
            return nc.group_norm(x, groups, weight, bias, **usual, channel_axis=channel)
        over = [d for i, d in enumerate(shape) if i != channel and (i or kind == "batch")]
        options = {"training": self.count(*over) != 1 and self.chance(0.85)}
        if not options["training"] or self.chance(0.6):
            options["running_mean"] = self.parameter([shape[channel]], "mean")
            options["running_var"] = self.parameter([shape[channel]], "variance")
            options["momentum"] = rng.choice((0.1, 0.5))
        norm = nc.batch_norm if kind == "batch" else nc.instance_norm
        y = norm(x, weight, bias, **usual, channel_axis=channel, **options)
        if options.get("momentum") == 0.5:  # read a statistic after its update
            y = y * options["running_var"].reshape(shape[channel], *[1] * (x.ndim - 1 - channel))
        return y

    def mask(self, shape):
        """The keyword that masks a norm, if it is to have one."""
        return {}

    def norm_by_hand(self, x, axes, eps):
        h = x.astype("float32") if self.chance(0.5) and x.dtype != "float64" else x
        kind = self.rng.random()
        if kind < 0.4:
            y = h * nc.rsqrt(nc.mean(h**2, axes, True) + eps)
        elif kind < 0.7:
            y = (h - nc.mean(h, axes, True)) / nc.sqrt(nc.var(h, axes, True) + eps)
        else:
            h = h - nc.mean(h, axes, True)
            y = h * nc.rsqrt(nc.mean(h * h, axes, True) + eps)
        return y.astype(x.dtype) * self.operand(x) if self.chance(0.5) else y

    def maybe_output(self, x, probability):
        if self.chance(probability):
            if self.chance(0.15):
                x = x.with_layout(self.rng.choice(("contiguous", "channels_last")))
            self.graph.output(x)

    def finish(self, x):
        rng, kind = self.rng, self.rng.random()
        if self.chance(0.1):
            self.graph.output(self.reduction(rng.choice([x, *self.pool]), self.chance(0.5)))
        if kind < 0.06 and self.count(x._node.shape[-1]):
            step = (nc.max(abs(x), -1, True).astype("float32") + 1e-3) / 100
            self.graph.output(step)
            x = (x / step).astype(rng.choice(QUANTIZED))
        elif kind < 0.18:
            x = x.astype(rng.choice(FLOATS + QUANTIZED))
        elif kind < 0.2:
            self.graph.output(x > 0.25)
        self.maybe_output(x, 1)


class IndexingBuilder(Builder):
    def step(self, x):
        steps = (self.joined, self.padded, self.rotated, self.dropped, self.gathered, self.written)
        steps += (self.joined, self.rotated, self.view, self.counted, self.function)
        fits = self.count(*x._node.shape) > 0 and x.ndim < 7
        return self.rng.choice(steps)(x) if fits and self.chance(0.6) else super().step(x)

    def indices(self, shape, low, high, name="index"):
        value = self.input(shape, self.rng.choice(("int32", "int64")), name)
        self.integers[value._node.name] = range(low, high)
        return value

    def function(self, x):
        functions = (nc.sin, nc.cos, nc.floor, nc.ceil, nc.sign, nc.relu6, nc.hardswish)
        limited = (lambda x: nc.exp2(nc.tanh(x)), lambda x: nc.log2(abs(x) + 1) + nc.log1p(x * x))
        return self.rng.choice((*functions, *limited, lambda x: x * nc.stop_gradient(x)))(x)

    def counted(self, x):
        a, b = (self.indices(x._node.shape[k:], -9, 9) for k in (0, -1))
        whole = nc.maximum(abs(a) // (b * b + 1), a % 4 - nc.sign(-b))
        return x + nc.where(a < b, whole, nc.clip(b, -2, 3)) * 0.25

    def joined(self, x):
        rng, shape = self.rng, x._node.shape
        axis = rng.choice((x.ndim - 1, rng.randrange(x.ndim)))
        if self.chance(0.2):
            return nc.stack([x, self.source(shape, self.dtype)], axis + 1)
        size = rng.choice((1, 3, 8, 16, shape[axis]))
        other = self.source((*shape[:axis], size, *shape[axis + 1 :]), self.dtype)
        parts = [x, self.norm(other) if self.chance(0.3) else other]
        return nc.concatenate(parts[:: rng.choice((1, -1))], axis)

    def padded(self, x):
        widths = [self.rng.choice(((0, 0), (0, 0), (1, 1), (8, 0), (0, 3))) for _ in range(x.ndim)]
        return nc.pad(x, widths, self.rng.choice((0, 0.5)))

    def rotated(self, x):
        *lead, size = x._node.shape
        if not isinstance(size, int) or size < 2:
            return nc.l2_norm(x, eps=0.01)
        pairs = self.rng.choice((size // 2, size // 2, max(size // 4, 1)))
        shape = [d if self.chance(0.5) else 1 for d in lead] + [pairs]
        cos, sin = self.parameter(shape), self.parameter(shape)
        return nc.rope(x, cos, sin, interleaved=self.chance(0.5))

    def dropped(self, x):
        return nc.dropout(x, self.rng.choice((0.125, 0.5)), self.indices((1,), -(2**31), 2**31))

    def gathered(self, x):
        shape, rows = x._node.shape, self.count(x._node.shape[0])
        if self.chance(0.3):
            return x[self.indices((self.rng.choice((1, 5)),), -rows, rows)]
        lead = self.rng.randint(1, x.ndim)
        index = self.indices(shape[:lead], -7, 7)
        return (
            x
            * self.source((7, *shape[lead:]), self.dtype)[index + 0 if self.chance(0.2) else index]
        )

    def written(self, x):
        rng, shape, kind = self.rng, x._node.shape, self.rng.random()
        if kind < 0.3:
            rows = self.count(shape[0]) + 2
            cache = self.input((rows, *shape[1:]), self.dtype)
            nc.scatter(cache, self.indices(shape[:1], -2, rows, "slots"), x)
            return cache if self.chance(0.2) else x
        if kind < 0.5:
            residual = self.input(shape, self.dtype)
            residual += x
            return residual
        array = self.input(shape, self.dtype) if kind < 0.85 else x * 2
        index = (slice(None),) * rng.randrange(x.ndim)
        index += (rng.choice((slice(None), slice(1, None), 0)),)
        if isinstance(size := shape[len(index) - 1], int) and self.chance(0.6):
            index = (
                *index[:-1],
                rng.choice((slice(size // 2), slice(size // 2, None), slice(0, None, 2))),
            )
        elif self.count(size) < 2:
            index = ...
        if (part := array[index]).ndim and self.count(*part._node.shape):
            part[...] = (
                self.rotated(nc.rms_norm(part)) if self.chance(0.7) else self.step(part).mean()
            )
        return x + array if self.chance(0.4) else x


class MaskingBuilder(IndexingBuilder):
    def mask(self, shape):
        if self.chance(0.35):
            return {}
        return {"mask": self.input([d if self.chance(0.7) else 1 for d in shape], "bool", "mask")}


class ExtendingBuilder(MaskingBuilder):
    def step(self, x):
        if not self.count(*x._node.shape) or self.chance(0.7):
            return super().step(x)
        axis = self.rng.randrange(x.ndim)
        steps = (
            lambda: extensions.snake(nc.tanh(x), abs(self.operand(x)) + 0.5),
            lambda: extensions.rounded(x, 4),
            lambda: extensions.unit_gradient(x),
            lambda: nc.repeat(x, self.rng.choice((2, 3)), axis),
            lambda: x * x.flip(axis),
            lambda: x - nc.min(x, self.axes(x), True),
            lambda: self.tiled(x, axis),
        )
        return self.rng.choice(steps)()

    def tiled(self, x, axis):
        """`x` normalized as one tile of two."""
        tiles = (x, self.source(x._node.shape, self.dtype))
        parts = (nc.moments(tile, axis, **self.mask(x._node.shape)) for tile in tiles)
        return nc.normalize(x, axis, moments=nc.merge_moments(*parts), eps=0.1)

    def steps(self, x, count):
        return super().steps(x, count).named(self.rng.choice(NAMES))


def _divisors(number):
    return [d for d in range(1, min(number, 64) + 1) if number % d == 0] or [1]


@dataclass
class Buffer:
    """An array somewhere inside a run of guard bytes. `strides` and `offset` count elements."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    offset: int
    memory: np.ndarray

    @classmethod
    def draw(cls, rng, shape, dtype, order, *, written, reversible):
        """Memory that holds only guard bytes so far. Elements to be `written` never overlap."""
        steps, kind = [1] * len(shape), rng.random()
        outer = list(shape)
        axis = rng.randrange(len(shape)) if shape else None
        if shape and kind < 0.08:
            outer[order[-1]] += rng.choice((1, 8, shape[order[-1]]))
        elif shape and kind < 0.12:
            outer[axis], steps[axis] = 2 * shape[axis], 2
        elif shape and kind < 0.16 and not written:
            outer[axis], steps[axis] = 1, 0
        elif shape and kind < 0.18 and reversible:
            steps[axis] = -1
        strides = tuple(
            s * step for s, step in zip(dense_strides(outer, order), steps, strict=True)
        )
        offset = GUARD_BYTES // dtype.itemsize + (rng.choice((1, 2, 3, 4)) * (rng.random() < 0.12))
        end = (offset + math.prod(max(d, 1) for d in outer)) * dtype.itemsize + GUARD_BYTES
        offset += sum(-s * max(d - 1, 0) for s, d in zip(strides, shape, strict=True) if s < 0)
        return cls(shape, dtype, strides, offset, np.full(end, GUARD, np.uint8))

    def view(self, memory):
        """The array within `memory`, which is a NumPy or torch copy of this buffer's."""
        if isinstance(memory, torch.Tensor):
            typed = memory.view(getattr(torch, self.dtype.name))
            return typed.as_strided(self.shape, self.strides, self.offset)
        size = self.dtype.itemsize
        strides = [s * size for s in self.strides]
        return np.ndarray(self.shape, self.dtype.numpy, memory, self.offset * size, strides)

    def copy(self, device):
        """Aligned memory with the same bytes: a tensor on `device`, or for None a NumPy array."""
        memory = torch.from_numpy(self.memory).to(device or "cpu", copy=True)
        return memory if device else memory.numpy()

    def __str__(self):
        start = (self.offset * self.dtype.itemsize) % GUARD_BYTES
        return f"{self.dtype}{list(self.shape)}, strides {self.strides}, {start} bytes past aligned"


class Case:
    """What `seed` draws. In the mode "autograd", torch gets `vjp`'s results from `forward`."""

    OUT_ODDS = 0.3  # of passing `out=`, which puts the outputs between guard bytes too

    def __init__(self, seed, scale=1.0, mode=None):
        rng = random.Random(seed)
        builder = self.build(seed, rng, scale)
        drawn = rng.choices(MODES, (5, 3, 2))[0]
        self.forward, self.values = builder.graph, builder.values
        forward = finish(self.forward)
        has_floats = any(n.dtype.is_float for n in {*forward.arrays} - forward.running_statistics)
        self.mode = (mode or drawn) if has_floats else "forward"
        if self.mode == "autograd" and forward.writes:  # its arguments are leaves
            self.mode = "vjp"
        self._integers = builder.integers
        self.graph = self.forward if self.mode == "forward" else nc.vjp(self.forward)
        self.program = finish(self.graph)
        self.numpy = rng.random() < 0.4 and self.mode != "autograd"
        self.states = [state.name for state, _ in forward.updates]
        self._start = rng
        self._draw_arrays()

    def build(self, seed, rng, scale):
        kinds = (Builder, IndexingBuilder, MaskingBuilder, ExtendingBuilder)
        return kinds[(seed >= INDEXING) + (seed >= MASKING) + (seed >= EXTENDING)](rng, scale)

    def _draw_arrays(self):
        self._rng, self._orders = copy.copy(self._start), {}
        self.arguments = {node.name: self._argument(node) for node in self.program.inputs}
        given = self._rng.random() < self.OUT_ODDS and self.mode != "autograd"
        self.out = [self._buffer(o.node, written=True) for o in self.program.outputs if given]

    def _call_larger(self, target):
        """So that the real call meets kernels for other sizes, and their guards must decide."""
        rng, larger = copy.copy(self._start), copy.copy(self)
        larger.values = {
            name: rng.choice((n + 1, n + 8, n // 8 * 8 + 8, n * 2))
            for name, n in self.values.items()
        }
        with contextlib.suppress(ValueError):  # the graph need not suit those sizes
            larger._draw_arrays()
            larger._call(target)

    def _order(self, rank):
        rng, axes = self._rng, list(range(rank))
        choices = (axes, axes[:1] + axes[2:] + axes[1:2], rng.sample(axes, rank))
        return rng.choices(choices, (5, 3, 1))[0]

    def _buffer(self, node, written):
        shape = tuple(sizes.evaluate(d, self.values) for d in node.shape)
        own = self._order(len(shape))
        usual = self._orders.setdefault(len(shape), own)  # as in real models, most layouts agree
        order = usual if self._rng.random() < 0.85 else own
        return Buffer.draw(
            self._rng, shape, node.dtype, order, written=written, reversible=self.numpy
        )

    def _argument(self, node):
        rng = self._rng
        if node.op == "scalar":
            return rng.uniform(-2, 2)
        buffer = self._buffer(node, written=node.name in self.states or "slots" in node.name)
        data = np.random.default_rng(rng.getrandbits(32)).standard_normal(buffer.shape)
        data = data * rng.choice((0.5, 1, 2)) + rng.choice((0, 0, 1))
        data = np.abs(data) + 0.25 if node.name.startswith("variance") else data
        data = data > 0 if node.dtype is BOOL else data
        if values := self._integers.get(node.name):
            draw = np.random.default_rng(rng.getrandbits(32)).choice
            distinct = node.name.startswith("slots")
            data = draw(len(values), buffer.shape, replace=not distinct) + values.start
        buffer.view(buffer.memory)[...] = node.dtype.round(np.asarray(data))
        return buffer

    def arrays(self):
        """The arguments in call order, as NumPy arrays and floats."""
        return [a.view(a.memory) if isinstance(a, Buffer) else a for a in self.arguments.values()]

    def bounds(self):
        return bounds(self.program, self.arrays(), self.values)

    def __str__(self):
        kind = "NumPy arrays (torch tensors on a GPU)" if self.numpy else "torch tensors"
        lines = [f"mode {self.mode}, on {kind}, with the sizes {self.values}", str(self.graph)]
        lines += [f"{name}: {argument}" for name, argument in self.arguments.items()]
        return "\n".join(lines + [f"out {i}: {buffer}" for i, buffer in enumerate(self.out)])

    def run(self, target, resize=False, **options):
        """The outputs and then the updated statistics. Asserts that nothing else was written."""
        graph = self.forward if self.mode == "autograd" else self.graph
        self.function = nc.compile(graph, target=target, **options)
        if resize and self.values:
            self._call_larger(target)
        return self._call(target)

    def _call(self, target):
        buffers = {name: a for name, a in self.arguments.items() if isinstance(a, Buffer)}
        buffers |= {f"out {i}": buffer for i, buffer in enumerate(self.out)}
        device = None if self.numpy else "cpu"
        if target == "cuda" and all(s >= 0 for b in buffers.values() for s in b.strides):
            device = "cuda"
        memories = {name: buffer.copy(device) for name, buffer in buffers.items()}
        arrays = {name: buffers[name].view(memory) for name, memory in memories.items()}
        arguments = {name: arrays.get(name, given) for name, given in self.arguments.items()}
        outs = {name: array for name, array in arrays.items() if name not in arguments}

        if self.mode == "autograd":
            results = self._backpropagate(self.function, arguments)
        else:
            out = tuple(outs.values())
            keywords = {"out": out if len(out) > 1 else out[0]} if out else {}
            returned = _as_list(self.function(*arguments.values(), **keywords))
            results = [*(out or returned), *(arrays[s.name] for s, _ in self.program.updates)]

        for name, buffer in buffers.items():
            after = as_tensor(memories[name]).cpu().clone().numpy()
            if name in outs or (name in self.states and self.mode != "vjp"):
                buffer.view(after)[...] = buffer.view(buffer.memory)
            changed = np.flatnonzero(after != buffer.memory)
            assert not changed.size, f"{name}: {changed.size} bytes written, from byte {changed[0]}"
        return results

    def _backpropagate(self, function, arguments):
        wrt = [arguments[output.order].requires_grad_() for output in self.program.outputs]
        count = len(function.program.inputs)
        given = list(arguments.values())
        outputs = [y for y in _as_list(function(*given[:count])) if y.is_floating_point()]
        pairs = [(y, dy) for y, dy in zip(outputs, given[count:], strict=True) if y.requires_grad]
        if not pairs:
            return [torch.zeros_like(x) for x in wrt]
        outputs, gradients = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, wrt, gradients, allow_unused=True)
        return [torch.zeros_like(x) if g is None else g for x, g in zip(wrt, found, strict=True)]


def random_schedule(seed):
    rng = random.Random(seed)
    names = rng.sample(sorted(DIRECTIVES), rng.randint(1, 4))
    return scheduled(nc.Schedule(), **{name: rng.choice(DIRECTIVES[name]) for name in names})


def _as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def _layout(array):
    """The shape, dtype, and the strides that matter, whichever kind of array it is."""
    is_torch = isinstance(array, torch.Tensor)
    strides = array.stride() if is_torch else [s // array.itemsize for s in array.strides]
    wide = [s for s, d in zip(strides, array.shape, strict=True) if d > 1 and 0 not in array.shape]
    return tuple(array.shape), str(array.dtype).removeprefix("torch."), wide


def check(seed, target, scale=1.0, mode=None, **options):
    """Assert that `target` and the interpreter agree on a case, to within its error bounds.

    `scale` multiplies the number of elements, and `options` go to `Case.run`.
    """
    case = Case(seed, scale, mode)
    expected = case.run("numpy")
    actual = expected if target == "numpy" else case.run(target, **options)
    compare(target, actual, expected, case.bounds())


def compare(target, actual, expected, balls):
    for i, (got, want, ball) in enumerate(zip(actual, expected, balls, strict=True)):
        assert _layout(got) == _layout(want), f"result {i}: {_layout(got)}, not {_layout(want)}"
        for name, array in (("numpy", want), (target, got)):
            array = as_tensor(array).cpu().double().numpy()
            wrong = ball.excludes(array)
            if wrong.any():
                at = tuple(map(int, np.argwhere(wrong)[0]))
                raise AssertionError(
                    f"result {i} on {name}: {wrong.sum()} of {wrong.size} elements are wrong. "
                    f"At {at}: got {array[at]}, expected {ball.centre[at]} "
                    f"within {2 * ball.radius[at]:.3g}"
                )
