"""Block-scaled formats, as recipes over ordinary ops. The arithmetic follows torchao's."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

from normc.errors import BadType, BadValue
from normc.ir import encodings, scale_layouts, shapes, sizes
from normc.ir.dtypes import (
    ARITHMETIC,
    FLOAT4_PAIR,
    FLOAT8_E4M3,
    FLOAT8_E8M0,
    FLOAT32,
    INT32,
    UINT8,
    DType,
    as_dtype,
)
from normc.ir.encodings import MANTISSA_BITS, NAN_BYTE, exponent_bits
from normc.ir.functions import Operand, checks_keywords, graph_of, where
from normc.ir.graph import Value
from normc.ir.ops import Exact
from normc.ir.sizes import Shape, show
from normc.ir.symbolic import needs_value


class Format(NamedTuple):
    block: int | None  # None for the whole last axis
    values: DType
    scales: DType
    largest: Exact  # of the values


FORMATS = {
    "fp8_row": Format(None, FLOAT8_E4M3, FLOAT32, Exact(448)),
    "fp8_block128": Format(128, FLOAT8_E4M3, FLOAT32, Exact(448)),
    "mxfp8": Format(32, FLOAT8_E4M3, FLOAT8_E8M0, Exact(448)),
    "mxfp4": Format(32, FLOAT4_PAIR, FLOAT8_E8M0, Exact(6)),
    "nvfp4": Format(16, FLOAT4_PAIR, FLOAT8_E4M3, Exact(6)),
}
ROUNDINGS = ("rceil", "floor")
MIN_AMAX = 1e-10


@checks_keywords
def quantize(
    x: Value,
    format: str,
    *,
    scale_layout: str = "row_major",
    scale_rounding: str | None = None,
    tensor_scale: Operand | None = None,
    min_amax: Operand | None = None,
) -> tuple[Value, Value]:
    """The values and the scales of `x`, in blocks along its last axis. They have no gradients.

    `format` is "fp8_row", "fp8_block128", "mxfp8", "mxfp4" or "nvfp4". `scale_layout` is
    "row_major", "column_major", "column_major_padded" or "swizzled". `scale_rounding` makes scales
    powers of two: "rceil", which is the default for MX, or "floor". `tensor_scale` is NVFP4's
    second level. The fp8 formats take a block's largest magnitude for at least `min_amax`, 1e-10.
    """
    graph_of("quantize", x)
    chosen = FORMATS[_one_of(format, FORMATS, "quantize: format")]
    _one_of(scale_layout, scale_layouts.NAMES, "quantize: scale_layout")
    if x._node.dtype not in ARITHMETIC:
        raise BadType(f"quantize: x: got dtype {x.dtype}, expected a float of 16 bits or more")
    _only_for(scale_rounding, format != "nvfp4", format, "quantize: scale_rounding")
    _only_for(min_amax, chosen.scales is FLOAT32, format, "quantize: min_amax")
    if scale_rounding is not None:
        _one_of(scale_rounding, ROUNDINGS, "quantize: scale_rounding")
    second_level = _tensor_scale(x, tensor_scale, format, "quantize: tensor_scale")

    blocks = _in_blocks(x.detach()._retype(FLOAT32), chosen, format, "quantize: x")
    amax = abs(blocks).amax(-1, keepdims=True).named("amax")
    if chosen.scales is FLOAT32:
        least = _positive(x, MIN_AMAX if min_amax is None else min_amax, "quantize: min_amax")
        scaled, scales = _fp8(blocks, amax.clip(min=least), chosen, scale_rounding)
    elif chosen.scales is FLOAT8_E8M0:
        scaled, scales = _mx(blocks, amax, chosen, scale_rounding or "rceil")
    else:
        scaled, scales = _nvfp4(blocks, amax, chosen, second_level)
    values = scaled.named("scaled")._reshape(x._node.shape).astype(chosen.values)
    laid_out = scale_layouts.arranged(scales.flatten(-2), chosen.scales, scale_layout)
    x._graph._names[laid_out._node] = ""  # as an output it has only a name that the user gives
    return values.contiguous(), laid_out


def _fp8(blocks: Value, amax: Value, format: Format, rounding: str | None) -> tuple[Value, Value]:
    scale = amax / format.largest
    if rounding:
        above = scale._apply("e8m0_above").clip(min=1)
        byte = above if rounding == "rceil" else _floor_byte(amax, format).clip(min=1)
        scale = encodings.power_of_two(byte)
    return blocks / scale.named("scale"), scale


def _mx(blocks: Value, amax: Value, format: Format, rounding: str) -> tuple[Value, Value]:
    """Multiplying by the reciprocal of a power of two is dividing by it."""
    if rounding == "rceil":
        byte = _rceil_byte(amax / format.largest).named("exponent")
        inverse = where(byte == 0, Exact(1), encodings.power_of_two(254 - byte))
    else:
        byte = _floor_byte(amax, format).named("exponent")
        inverse = where(byte == NAN_BYTE, 0, encodings.power_of_two(254 - byte.clip(min=1)))
    scaled = blocks * inverse.named("inverse")
    if format.values is FLOAT8_E4M3:  # whose cast would make NaN of an infinity
        scaled = scaled.clip(Exact(-format.largest), format.largest)
    return scaled, byte


def _floor_byte(amax: Value, format: Format) -> Value:
    byte = (exponent_bits(amax) - int(math.log2(format.largest))).clip(min=0)
    return where(amax == amax, byte, NAN_BYTE).astype(UINT8)


def _rceil_byte(scale: Value) -> Value:
    """torchao rounds up a float32 logarithm, in which a slight excess over a power of 2 is lost."""
    bits = scale.view(INT32)
    fraction = bits & (1 << MANTISSA_BITS) - 1
    whole = ((bits >> MANTISSA_BITS) - 127).astype(FLOAT32)
    lost = whole + fraction * Exact(math.log2(math.e) / 2**MANTISSA_BITS) == whole
    return where(lost, (bits - fraction).view(FLOAT32), scale)._apply("e8m0_above")


def _nvfp4(blocks: Value, amax: Value, format: Format, g: Value | None) -> tuple[Value, Value]:
    scale = amax / format.largest if g is None else amax / format.largest / g
    scale = scale.clip(Exact(2**-6), Exact(448)).astype(FLOAT8_E4M3).named("scale")
    inverse = (1 if g is None else 1 / g) / scale.astype(FLOAT32)
    scaled = blocks * inverse.named("inverse")
    return where(inverse == inverse, scaled, 2), scale  # torchao's filling for a block of NaN


@checks_keywords
def dequantize(
    values: Value,
    scales: Value,
    format: str,
    *,
    scale_layout: str = "row_major",
    tensor_scale: Operand | None = None,
    dtype: object = "float32",
) -> Value:
    """The numbers that `quantize`'s results stand for. Either may be given as its uint8 bytes."""
    graph = graph_of("dequantize", values, scales)
    chosen = FORMATS[_one_of(format, FORMATS, "dequantize: format")]
    _one_of(scale_layout, scale_layouts.NAMES, "dequantize: scale_layout")
    if (wanted := as_dtype(dtype, "dequantize: dtype")) not in ARITHMETIC:
        raise BadType(f"dequantize: dtype: got {wanted}, expected a float of 16 bits or more")
    numbers = _typed(graph._operand(values, "dequantize: values"), chosen.values, format, "values")
    scales = _typed(graph._operand(scales, "dequantize: scales"), chosen.scales, format, "scales")
    g = _tensor_scale(numbers, tensor_scale, format, "dequantize: tensor_scale")

    numbers = numbers.astype(FLOAT32)
    blocks = _in_blocks(numbers, chosen, format, "dequantize: values")
    factors = scale_layouts.restored(scales, blocks._node.shape[:-1], scale_layout).astype(FLOAT32)
    result = blocks * (factors if g is None else factors * g).unsqueeze(-1)
    return result._reshape(numbers._node.shape).astype(wanted)


def _in_blocks(x: Value, format: Format, name: str, what: str) -> Value:
    shape: Shape = x._node.shape
    if not shape:
        raise BadValue(f"{what}: got the shape (), expected an axis to take blocks along")
    block, width = format.block or shape[-1], shape[-1]
    count = 1 if format.block is None else sizes.divide(width, block, whole=False)
    message = f"{what}: got {width} numbers along the last axis of {show(shape)}, expected"
    if count is None:
        raise BadValue(f"{message} a multiple of {block}, which is the block of {name}")
    if format.block and not isinstance(width, int):
        needs_value(f"{message} a fixed number", width)  # a jit function then specializes on it
    return x._reshape((*shape[:-1], count, block))


def _one_of(given: Any, names: Any, what: str) -> str:
    if not isinstance(given, str) or given not in names:
        raise BadValue(f"{what}: got {given!r}, expected one of {', '.join(map(repr, names))}")
    return given


def _only_for(given: object, applies: bool, format: str, what: str) -> None:
    if given is not None and not applies:
        raise BadValue(f"{what}: got it with {format!r}, which has no use for it; leave it out")


def _tensor_scale(x: Value, given: Operand | None, format: str, what: str) -> Value | None:
    _only_for(given, format == "nvfp4", format, what)
    return None if given is None else _positive(x, given, what)


def _positive(x: Value, given: Operand, what: str) -> Value:
    """A number, or an array of one element, as a float32 with no axes."""
    if isinstance(given, numbers.Real) and not 0 < given < math.inf:
        raise BadValue(f"{what}: got {given}, expected a positive, finite number")
    value = x._graph._operand(given, what, what.rpartition(" ")[2])
    if any(size != 1 for size in value._node.shape):
        message = f"{what}: got the shape {show(value._node.shape)}, expected one element"
        raise shapes.mismatch(message, *value._node.shape)
    return value.astype(FLOAT32).detach()._reshape(())


def _typed(x: Value, dtype: DType, format: str, what: str) -> Value:
    if x._node.dtype is UINT8 and dtype.itemsize == 1:
        return x.view(dtype)
    if x._node.dtype is not dtype:
        raise BadType(f"dequantize: {what}: got dtype {x.dtype}, expected {dtype} for {format}")
    return x
