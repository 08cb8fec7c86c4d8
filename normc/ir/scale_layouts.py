"""The layouts in which matrix products read their blocks' scales."""

from __future__ import annotations

from normc.ir import indexing, pieces, shapes, sizes
from normc.ir.dtypes import DType
from normc.ir.graph import Value
from normc.ir.sizes import MAX_ELEMENTS, Dim, Shape, ceiling, minus, product, show

NAMES = ("row_major", "column_major", "column_major_padded", "swizzled")
_COLUMN_ALIGNMENT = 4  # DeepGEMM's, in elements
_TILE_ROWS, _TILE_COLUMNS = 128, 4
_SWIZZLE = (0, 3, 2, 1, 4)  # of a tile's row, row // 32, row % 32, a tile's column, and column % 4


def arranged(scales: Value, dtype: DType, layout: str) -> Value:
    """`scales` in `dtype`, whose bytes they may be. All but "row_major" merge the leading axes."""
    if layout == "row_major":
        return scales._retype(dtype).contiguous()
    rows, columns = product(scales._node.shape[:-1]), scales._node.shape[-1]
    table = scales._reshape((rows, columns))
    if layout == "swizzled":
        down, across = ceiling(rows, _TILE_ROWS), ceiling(columns, _TILE_COLUMNS)
        table = _padded(table, down * _TILE_ROWS, across * _TILE_COLUMNS)
        tiles = table._reshape((down, 4, 32, across, _TILE_COLUMNS)).permute(_SWIZZLE)
        return tiles.flatten()._retype(dtype)
    if layout == "column_major":
        return table._retype(dtype)._derive("layout", attr=(1, 0))
    table = _padded(table, ceiling(rows, _COLUMN_ALIGNMENT) * _COLUMN_ALIGNMENT, columns)
    whole = table._retype(dtype)._derive("layout", attr=(1, 0))
    return whole._derive("crop", (rows, columns), ((0, 1), (0, 1)))


def _padded(table: Value, rows: Dim, columns: Dim) -> Value:
    pairs = zip((rows, columns), table._node.shape, strict=True)
    return indexing.pad(table, [(0, minus(new, old)) for new, old in pairs])


def restored(scales: Value, shape: Shape, layout: str) -> Value:
    """Undoes `arranged`. `shape` has a place for each block."""
    rows, columns, given = product(shape[:-1]), shape[-1], scales._node.shape
    got = f"dequantize: scales: got the shape {show(given)}, expected"
    if layout != "swizzled":
        if given not in (shape, (rows, columns)):
            raise shapes.mismatch(f"{got} {show(shape)}", *{*given} ^ {*shape})
        return scales._reshape(shape)
    across, count = ceiling(columns, _TILE_COLUMNS), product(given)
    tile_row = across * _TILE_ROWS * _TILE_COLUMNS
    down, wanted = sizes.divide(count, tile_row, whole=False), ceiling(rows, _TILE_ROWS)
    message = f"{got} {wanted * tile_row} swizzled scales"
    if down is None:
        raise shapes.mismatch(message, *given, columns)
    for excess in (minus(down, wanted), minus(wanted, down)):
        scales._graph._require(excess, range(-MAX_ELEMENTS, 0), message)
    tiles = scales._reshape((down, across, 32, 4, _TILE_COLUMNS)).permute(_SWIZZLE)
    table = tiles._reshape((down * _TILE_ROWS, across * _TILE_COLUMNS))
    used = pieces.sliced(table, pieces.Cut(0, 0, 1, rows), pieces.Cut(1, 0, 1, columns))
    return used._reshape(shape)
