"""The methods that traced values share with NumPy's arrays and torch's tensors.

Where the two libraries give one spelling different meanings, it is refused.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from normc.errors import BadType, BadValue
from normc.ir import encodings, pieces, shapes, sizes
from normc.ir.dtypes import INTEGERS, as_dtype
from normc.ir.ops import Traced
from normc.ir.refusals import Refusals
from normc.ir.symbolic import Symbolic, as_bool, as_dim, as_int, public

Axes: TypeAlias = int | Sequence[int]
UNARY = (
    "abs", "ceil", "cos", "erf", "exp", "exp2", "floor", "log", "log1p", "log2", "relu", "round",
    "rsqrt", "sigmoid", "sign", "sin", "sqrt", "square", "tanh",
)  # fmt: skip


def unpacked(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Take both `f(2, 3)` and `f((2, 3))`."""
    if len(arguments) == 1 and isinstance(arguments[0], tuple | list):
        return tuple(arguments[0])
    return arguments


def reduce(op: str, x: Traced, axes: Axes | None, keepdims: bool) -> Traced:
    shape = x._node.shape
    if x._node.dtype in INTEGERS:
        raise BadType(f"{op}: got dtype {x.dtype}, expected a float: cast it with astype")
    over = range(x.ndim) if axes is None else shapes.axes_of(axes, x.ndim, f"{op}: axes")
    if op in ("max", "min"):
        message = f"{op}: got an empty axis in {sizes.show(shape)}, expected at least one value"
        x._graph._require(sizes.product(shape[i] for i in over), range(1), message)
    result = (
        x._apply("neg")._reduce("max", over)._apply("neg") if op == "min" else x._reduce(op, over)
    )
    if as_bool(keepdims, f"{op}: keepdims"):
        return result
    return result._reshape(tuple(d for i, d in enumerate(shape) if i not in over))


def _reduction(op: str, ambiguous: bool = False) -> Callable[..., Traced]:
    def method(
        self: Traced, dim: Axes | None = None, keepdim: bool = False, *,
        axis: Axes | None = None, keepdims: bool = False,
    ) -> Traced:  # fmt: skip
        if ambiguous and dim is not None:
            raise BadType(f"x.{op}(dim) gives indices too in torch: use x.a{op}(dim)")
        return reduce(op, self, axis if dim is None else dim, keepdim or keepdims)

    return method


def _cast(dtype: str) -> Callable[[Traced], Traced]:
    return lambda self: self.to(dtype)


def _axis(x: Traced, axis: object, what: str, extra: int = 0) -> int:
    return shapes.axes_of(as_int(axis, what), x.ndim + extra, what)[0]


def _along(axis: int, item: object) -> tuple[object, ...]:
    return (*[slice(None)] * axis, item)


class Methods(Refusals):
    """A base of `Value`."""

    sum, mean, amax, amin = map(_reduction, ("sum", "mean", "max", "min"))
    max, min = _reduction("max", ambiguous=True), _reduction("min", ambiguous=True)
    half, bfloat16, double, long = map(_cast, ("float16", "bfloat16", "float64", "int64"))

    def var(
        self: Traced, dim: Axes | None = None, *, axis: Axes | None = None, **keywords: Any
    ) -> Traced:
        """It needs `correction=`, `ddof=` or `unbiased=`: torch's default is 1, and NumPy's 0."""
        given = [keywords.pop(key) for key in ("correction", "ddof", "unbiased") if key in keywords]
        if len(given) != 1:
            raise BadType(
                "x.var divides by n in NumPy and by n - 1 in torch: give correction=0 or 1"
            )
        result = _reduction("var")(self, dim, axis=axis, **keywords)
        if not given[0]:
            return result
        over = axis if dim is None else dim
        axes = range(self.ndim) if over is None else shapes.axes_of(over, self.ndim, "var: axes")
        count = self._graph._operand(sizes.product(self._node.shape[i] for i in axes), "var")
        return result * (count / (count - given[0])._apply("at_least", 0))

    def std(self: Traced, *args: Any, **keywords: Any) -> Traced:
        return self.var(*args, **keywords)._apply("sqrt")

    def pow(self: Traced, exponent: Any) -> Traced:
        return self**exponent

    def clip(self: Traced, min: Any = None, max: Any = None) -> Traced:
        if min is None and max is None:
            raise BadValue("clip: got no bounds, expected min, max or both")
        bound = self._graph._operand
        x = self if min is None else self._apply("at_least", bound(min, "clip: min"))
        return x if max is None else x._apply("at_most", bound(max, "clip: max"))

    def to(self: Traced, dtype: object) -> Traced:
        """As `astype`, but an array that has the dtype already is not copied."""
        result = self.astype(
            getattr(dtype, "dtype", dtype) if isinstance(dtype, Methods) else dtype
        )
        return self if result._node is self._node else result

    def clone(self: Traced) -> Traced:
        return pieces.value(self, self._node)

    def copy_(self: Traced, other: Any) -> Traced:
        self[...] = other
        return self

    def detach(self: Traced) -> Traced:
        return self._derive("detach")

    def contiguous(self: Traced) -> Traced:
        return self.with_layout("contiguous")

    def dim(self: Traced) -> int:
        return self.ndim

    def size(self: Traced, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[_axis(self, dim, "size")]

    def view(self: Traced, *shape: Any) -> Traced:
        """A reshape that is never a copy. Given a dtype, the same bits in that."""
        if len(shape) == 1 and not isinstance(shape[0], numbers.Integral | tuple | list | Symbolic):
            return encodings.reinterpreted(self, as_dtype(shape[0], "view"))
        result = self.reshape(*shape)
        if result is not self:
            result._alias.never_copies = True
        return result

    def transpose(self: Traced, *axes: Any) -> Traced:
        """Two axes are swapped, as in torch. Otherwise it is NumPy's."""
        if len(axes) == 2:
            return self.swapaxes(*axes)
        return self.permute(unpacked(axes) or list(range(self.ndim))[::-1])

    def swapaxes(self: Traced, first: int, second: int) -> Traced:
        a, b = (_axis(self, axis, "transpose") for axis in (first, second))
        return self.permute([{a: b, b: a}.get(i, i) for i in range(self.ndim)])

    def movedim(self: Traced, source: Axes, destination: Axes) -> Traced:
        old, new = (shapes.axes_of(axes, self.ndim, "movedim") for axes in (source, destination))
        if len(old) != len(new):
            raise BadValue(f"movedim: got {source} and {destination}, expected as many of each")
        moved = dict(zip(new, old, strict=True))
        rest = (i for i in range(self.ndim) if i not in old)
        return self.permute([moved[i] if i in moved else next(rest) for i in range(self.ndim)])

    @property
    def T(self: Traced) -> Traced:
        return self.transpose()

    @property
    def mT(self: Traced) -> Traced:
        return self.swapaxes(-1, -2)

    def unsqueeze(self: Traced, dim: int) -> Traced:
        return self[_along(_axis(self, dim, "unsqueeze", extra=1), None)]

    def squeeze(self: Traced, dim: Axes | None = None) -> Traced:
        axes = range(self.ndim) if dim is None else shapes.axes_of(dim, self.ndim, "squeeze")
        return self.reshape([n for i, n in enumerate(self.shape) if i not in axes or n != 1])

    def flatten(self: Traced, start_dim: int = 0, end_dim: int = -1) -> Traced:
        shape = self._node.shape or (1,)
        first, last = (shapes.axes_of(d, len(shape), "flatten")[0] for d in (start_dim, end_dim))
        if first > last:
            raise BadValue(
                f"flatten: got the axes {start_dim} and {end_dim}, expected them in order"
            )
        merged = sizes.product(shape[first : last + 1])
        return self._reshape((*shape[:first], merged, *shape[last + 1 :]))

    def unflatten(self: Traced, dim: int, sizes: Sequence[Any]) -> Traced:
        axis, shape = _axis(self, dim, "unflatten"), self._node.shape
        split = shapes.reshaped(shape[axis : axis + 1], sizes)
        return self._reshape((*shape[:axis], *split, *shape[axis + 1 :]))

    def expand(self: Traced, *shape: Any) -> Traced:
        own, wanted = self._node.shape, [as_dim(n, "expand", least=-1) for n in unpacked(shape)]
        for i in range(1, min(len(own), len(wanted)) + 1):
            wanted[-i] = own[-i] if wanted[-i] == -1 else wanted[-i]
        if -1 in wanted or not shapes.broadcast_to([own], tuple(wanted)):
            got = f"got {sizes.show(wanted)}, expected a shape that {sizes.show(own)} broadcasts to"
            raise shapes.mismatch(f"expand: {got}", *own, *wanted)
        return pieces.fits(self, tuple(wanted))

    def repeat_interleave(self: Traced, repeats: int, dim: int) -> Traced:
        axis, shape, count = _axis(self, dim, "repeat"), self._node.shape, as_dim(repeats, "repeat")
        before, after = shape[: axis + 1], shape[axis + 1 :]
        repeated = self.clone()._reshape((*before, 1, *after))._broadcast((*before, count, *after))
        return repeated._reshape((*before[:-1], before[-1] * count, *after)).clone()

    def flip(self: Traced, *dims: Any) -> Traced:
        axes = shapes.axes_of(unpacked(dims), self.ndim, "flip")
        return self[
            tuple(slice(None, None, -1 if i in axes else 1) for i in range(self.ndim))
        ].clone()

    def split(self: Traced, size: Any, dim: int = 0) -> tuple[Traced, ...]:
        """Views of the given size, or of each size in a list."""
        axis = _axis(self, dim, "split")
        whole = self._node.shape[axis]
        if isinstance(size, tuple | list):
            lengths = [as_dim(n, "split") for n in size]
        else:
            count, each = int(public(whole)), int(public(as_dim(size, "split", least=1)))
            lengths = [min(each, count - start) for start in range(0, max(count, 1), each)]
        if sizes.plus(*lengths) != whole:
            message = f"split: got the sizes {sizes.show(lengths)}, expected {whole} in all"
            raise shapes.mismatch(message, whole, *lengths)
        starts = (sizes.plus(*lengths[:i]) for i in range(len(lengths)))
        return tuple(
            self._slice(pieces.Cut(axis, s, 1, n)) for s, n in zip(starts, lengths, strict=True)
        )

    def chunk(self: Traced, chunks: int, dim: int = 0) -> tuple[Traced, ...]:
        count, whole = as_int(chunks, "chunk"), self._node.shape[_axis(self, dim, "chunk")]
        if count < 1:
            raise BadValue(f"chunk: got {count} chunks, expected 1 or more")
        if (each := sizes.divide(whole, count)) is not None:
            return self.split([each] * count, dim)
        return self.split(-(-int(public(whole)) // count), dim)

    def unbind(self: Traced, dim: int = 0) -> tuple[Traced, ...]:
        axis = _axis(self, dim, "unbind")
        return tuple(self[_along(axis, i)] for i in range(self.shape[axis]))

    clamp, type_as, copy, float = clip, to, clone, _cast("float32")


def _unary(op: str) -> Callable[[Traced], Traced]:
    return lambda self: self._apply(op)


for _name in UNARY:
    setattr(Methods, _name, _unary(_name))
