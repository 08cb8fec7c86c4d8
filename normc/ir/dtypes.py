"""The dtypes, and how they promote."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from normc.errors import BadType


@dataclass(frozen=True)
class DType:
    name: str
    itemsize: int
    is_float: bool = True
    largest: float | None = None  # casts of finite values saturate here

    def __repr__(self) -> str:
        return self.name

    @property
    def held(self) -> DType:
        """The type that holds a value of this dtype between a load and a store."""
        if self in (BOOL, FLOAT64):
            return self
        return INT64 if self in (*INTEGERS, *ENCODED) else FLOAT32

    @property
    def stored(self) -> DType:
        """The type that kernels take its memory for."""
        return UINT8 if self in ENCODED else self

    @property
    def range(self) -> range:
        """The values of an integer type."""
        half = 1 << 8 * self.itemsize - 1
        return range(2 * half) if self.stored is UINT8 else range(-half, half)

    @property
    def numpy(self) -> Any:
        """NumPy's dtype for what kernels store."""
        import numpy

        name = self.stored.name
        if hasattr(numpy, name) or self is BOOL:
            return numpy.dtype(name)
        import ml_dtypes  # slow to import, and only the types that NumPy lacks need it

        return numpy.dtype(getattr(ml_dtypes, name))

    def round(self, x: Any) -> Any:
        """A NumPy array in this dtype, as a cast gives it."""
        import numpy

        if self is BOOL:
            return x != 0
        if self.held is INT64 and x.dtype.kind == "f":
            low, end = self.range.start, self.range.stop
            inside = numpy.where((x > float(low)) & (x < float(end)), x, 0).astype(self.numpy)
            return numpy.where(x >= float(end), end - 1, numpy.where(x <= float(low), low, inside))
        x = x.astype(self.held.numpy)
        if self is INT8:
            x = numpy.clip(numpy.nan_to_num(x), -128, 127)
        elif self.largest:  # as on a GPU, a NaN has no sign
            kept = numpy.isinf(x) & (self is FLOAT8_E5M2)
            clipped = numpy.clip(x, -self.largest, self.largest)
            x = numpy.where(numpy.isfinite(x), clipped, numpy.where(kept, x, numpy.nan))
        return x.astype(self.numpy)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)  # a copy stays the same object, so that `is` works


BOOL = DType("bool", 1, is_float=False)
INT8 = DType("int8", 1, is_float=False, largest=127)
UINT8 = DType("uint8", 1, is_float=False)
INT32 = DType("int32", 4, is_float=False)
INT64 = DType("int64", 8, is_float=False)
FLOAT8_E4M3 = DType("float8_e4m3fn", 1, largest=448)
FLOAT8_E5M2 = DType("float8_e5m2", 1, largest=57344)
FLOAT8_E8M0 = DType("float8_e8m0fnu", 1, is_float=False)
FLOAT4_PAIR = DType("float4_e2m1fn_x2", 1, is_float=False)
FLOAT16 = DType("float16", 2)
BFLOAT16 = DType("bfloat16", 2)
FLOAT32 = DType("float32", 4)
FLOAT64 = DType("float64", 8)

ARITHMETIC = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
INDICES = (INT32, INT64)
INTEGERS = (UINT8, *INDICES)  # those that have arithmetic
# Kernels see these as bytes, and `ir.encodings` converts them. They have no gradients.
ENCODED = (FLOAT8_E8M0, FLOAT4_PAIR)
DTYPES = {
    d.name: d for d in (*ARITHMETIC, BOOL, FLOAT8_E4M3, FLOAT8_E5M2, *ENCODED, INT8, *INTEGERS)
}


def as_dtype(dtype: object, what: str = "dtype") -> DType:
    """Read a dtype given by name, or as a NumPy, JAX or torch dtype."""
    if isinstance(dtype, DType):
        return dtype
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    name = {"bool_": "bool"}.get(name, name)
    if name not in DTYPES:
        raise BadType(f"{what}: got dtype {name}, expected one of {', '.join(DTYPES)}")
    return DTYPES[name]


def promote(dtypes: Iterable[DType]) -> DType | None:
    """The common type of the arithmetic dtypes among `dtypes`, by PyTorch's rules."""
    floats = {d for d in dtypes if d in ARITHMETIC}
    if len(floats) <= 1:
        return next(iter(floats), None)
    return FLOAT64 if FLOAT64 in floats else FLOAT32
