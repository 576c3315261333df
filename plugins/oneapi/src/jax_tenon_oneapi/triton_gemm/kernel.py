# mypy: ignore-errors
"""The product, in Triton's language. Only the process that compiles imports this."""

import triton
import triton.language as tl


@triton.jit
def matrix_window(
    base, rows: tl.constexpr, columns: tl.constexpr, transposed: tl.constexpr, corner, tile: tl.constexpr
):
    if transposed:
        window = tl.make_block_ptr(base, (rows, columns), (1, rows), corner, tile, order=(0, 1))
    else:
        window = tl.make_block_ptr(base, (rows, columns), (columns, 1), corner, tile, order=(1, 0))
    return window


@triton.jit
def tenon_triton_matrix_product(
    left,
    right,
    result,
    rows: tl.constexpr,
    columns: tl.constexpr,
    depth: tl.constexpr,
    left_transposed: tl.constexpr,
    right_transposed: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
):
    # Tiles are numbered down bands of rows, so that groups which run together share operands in cache.
    band_height: tl.constexpr = 4
    row_tiles: tl.constexpr = (rows + tile_rows - 1) // tile_rows
    column_tiles: tl.constexpr = (columns + tile_columns - 1) // tile_columns
    band_start = tl.program_id(0) // (band_height * column_tiles) * band_height
    within_band = tl.program_id(0) % (band_height * column_tiles)
    height = tl.minimum(row_tiles - band_start, band_height)
    row = (band_start + within_band % height) * tile_rows
    column = within_band // height * tile_columns

    batch = tl.program_id(1).to(tl.int64)
    left += batch * (rows * depth)
    right += batch * (depth * columns)
    result += batch * (rows * columns)

    left_tile = matrix_window(left, rows, depth, left_transposed, (row, 0), (tile_rows, tile_depth))
    right_tile = matrix_window(
        right, depth, columns, right_transposed, (0, column), (tile_depth, tile_columns)
    )
    total = tl.zeros((tile_rows, tile_columns), tl.float32)
    for _ in range(0, depth, tile_depth):
        left_values = tl.load(left_tile, boundary_check=(0, 1), padding_option="zero")
        right_values = tl.load(right_tile, boundary_check=(0, 1), padding_option="zero")
        total = tl.dot(left_values, right_values, total)
        left_tile = tl.advance(left_tile, (0, tile_depth))
        right_tile = tl.advance(right_tile, (tile_depth, 0))

    result_tile = matrix_window(result, rows, columns, False, (row, column), (tile_rows, tile_columns))
    tl.store(result_tile, total.to(result.dtype.element_ty), boundary_check=(0, 1))
