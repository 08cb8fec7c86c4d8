"""Bits and bytes: views in another dtype, and casts of the dtypes that kernels see as bytes."""

from __future__ import annotations

from normc.errors import BadType
from normc.ir import pieces, shapes, sizes
from normc.ir.dtypes import (
    BOOL,
    ENCODED,
    FLOAT4_PAIR,
    FLOAT8_E4M3,
    FLOAT8_E8M0,
    FLOAT32,
    INT32,
    UINT8,
    DType,
)
from normc.ir.ops import Exact, Traced
from normc.ir.program import Node

MANTISSA_BITS = 23  # of a float32
NAN_BYTE = 255  # in float8_e8m0fnu


def refuse(node: Node, what: str) -> None:
    if node.dtype in ENCODED:
        raise BadType(f"{what}: got dtype {node.dtype}, which has no arithmetic: use astype")


def reinterpreted(x: Traced, dtype: DType) -> Traced:
    old = x._node.dtype
    if x._node.weak or old.itemsize != dtype.itemsize or BOOL in (old, dtype):
        got = "a float" if x._node.weak else old
        raise BadType(
            f"view: got {dtype} for {got}, expected an array and a dtype of the same size, "
            "neither of them bool"
        )
    return x if dtype is old else x._derive("bitcast", dtype=dtype)


def converted(x: Traced, dtype: DType) -> Traced:
    """`astype`, where one of the two dtypes is ENCODED."""
    old = x._node.dtype
    if old in ENCODED:
        decode = _from_pairs if old is FLOAT4_PAIR else power_of_two
        return decode(x._retype(UINT8)).astype(dtype)
    encode = _nearest_exponents if dtype is FLOAT8_E8M0 else _pairs
    return encode(x.astype(FLOAT32))._retype(dtype)


def exponent_bits(x: Traced) -> Traced:
    """The biased exponents of float32 numbers, as int32."""
    return x.view(INT32) >> MANTISSA_BITS & 0xFF


def power_of_two(byte: Traced) -> Traced:
    """2 ** (byte - 127). The least is subnormal."""
    bits = (byte.astype(INT32) << MANTISSA_BITS).clip(min=1 << MANTISSA_BITS - 1)
    return (byte == NAN_BYTE)._apply("where", 0x7FC00000, bits).view(FLOAT32).clone()


def _nearest_exponents(x: Traced) -> Traced:
    """As in torch, a tie goes up unless it is subnormal, and what overflows is NaN."""
    bits = (x.view(INT32) & 0x7FFFFFFF).clip(max=NAN_BYTE << MANTISSA_BITS)
    half = 1 << MANTISSA_BITS - 1
    return ((bits + half - (bits == half)) >> MANTISSA_BITS).astype(UINT8)


def _pairs(x: Traced) -> Traced:
    shape = x._node.shape
    count = sizes.divide(shape[-1], 2, whole=False) if shape else None
    if count is None:
        raise shapes.mismatch(
            f"astype: got the shape {sizes.show(shape)}, expected an even last axis: "
            f"{FLOAT4_PAIR} holds two values in each element"
        )
    both = x._reshape((*shape[:-1], count, 2))
    low, high = (pieces.sliced(both, pieces.Cut(len(shape), i, 1, 1)) for i in (0, 1))
    return low._apply("e2m1_pair", high)._reshape((*shape[:-1], count))


def _from_pairs(byte: Traced) -> Traced:
    """Moved into place, the bits of an e2m1 number are those of an e4m3 one 64 times smaller."""
    shape = byte._node.shape or (1,)
    shifts = (byte._graph._positions((2,)) * 4).astype(UINT8)
    code = byte._reshape((*shape, 1)) >> shifts
    small = ((code & 7) << 2 | (code & 8) << 4).view(FLOAT8_E4M3).astype(FLOAT32)
    return (small * Exact(64))._reshape((*shape[:-1], shape[-1] * 2))
