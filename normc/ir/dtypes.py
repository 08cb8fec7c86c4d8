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
        return self if self in (BOOL, FLOAT64) else INT64 if self in INTEGERS else FLOAT32

    @property
    def numpy(self) -> Any:
        import numpy

        if hasattr(numpy, self.name) or self is BOOL:
            return numpy.dtype(self.name)
        import ml_dtypes  # slow to import, and only the types that NumPy lacks need it

        return numpy.dtype(getattr(ml_dtypes, self.name))

    def round(self, x: Any) -> Any:
        """A NumPy array in this dtype, as a cast gives it."""
        import numpy

        if self is BOOL:
            return x != 0
        if self in INTEGERS and x.dtype.kind == "f":
            end = 2.0 ** (8 * self.itemsize - 1)
            inside = numpy.where(abs(x) < end, x, 0).astype(self.numpy)
            return numpy.where(x >= end, int(end) - 1, numpy.where(x <= -end, -int(end), inside))
        x = x.astype(self.held.numpy)
        if self is INT8:
            x = numpy.clip(numpy.nan_to_num(x), -128, 127)
        elif self.largest:  # an infinity becomes NaN in a dtype that has none
            x = numpy.where(numpy.isinf(x), x, numpy.clip(x, -self.largest, self.largest))
        return x.astype(self.numpy)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)  # a copy stays the same object, so that `is` works


BOOL = DType("bool", 1, is_float=False)
INT8 = DType("int8", 1, is_float=False, largest=127)
INT32 = DType("int32", 4, is_float=False)
INT64 = DType("int64", 8, is_float=False)
FLOAT8_E4M3 = DType("float8_e4m3fn", 1, largest=448)
FLOAT8_E5M2 = DType("float8_e5m2", 1, largest=57344)
FLOAT16 = DType("float16", 2)
BFLOAT16 = DType("bfloat16", 2)
FLOAT32 = DType("float32", 4)
FLOAT64 = DType("float64", 8)

ARITHMETIC = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
INTEGERS = (INT32, INT64)  # those that have arithmetic, and can index
DTYPES = {d.name: d for d in (*ARITHMETIC, BOOL, FLOAT8_E4M3, FLOAT8_E5M2, INT8, *INTEGERS)}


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
