"""The strategies for one row of a and a b that comes from memory.

Both read b in the order that it is stored, which the CPU's own prefetcher follows best: a few rows
from end to end, or one column after another if b is transposed.
"""

from nntcli.kernels.access import load, load_one, store
from nntcli.kernels.language import Floats, Vector, helper
from nntcli.kernels.matmul.block import Block
from nntcli.kernels.matmul.tile import Gathered, Matrix
from nntcli.kernels.rowwise.kernel import dot, prefetch_span
from nntcli.kernels.target import LANES

ROWS_AT_ONCE = 4  # of b
COLUMNS_AHEAD = 4

Factors = tuple[Vector, Vector, Vector, Vector]


@helper
def multiply_one_row(b: Block, sums: Matrix, before: Matrix, a: Gathered) -> None:
    """b's depth is a multiple of ROWS_AT_ONCE. Nothing past its last column is read."""
    row, so_far, pitch = a.values + a.rows[0], before.start, b.in_place.pitch
    whole = b.columns // LANES * LANES
    for k in range(0, b.depth, ROWS_AT_ONCE):
        factors = (
            load_one(row + a.depth[k]),
            load_one(row + a.depth[k + 1]),
            load_one(row + a.depth[k + 2]),
            load_one(row + a.depth[k + 3]),
        )
        top = b.in_place.start + k * pitch
        for j in range(0, whole, LANES):
            terms = weighted_rows(factors, top + j, pitch, LANES)
            store(sums.start + j, load(so_far + j, LANES) + terms, LANES)
        if whole < b.columns:
            terms = weighted_rows(factors, top + whole, pitch, b.columns - whole)
            store(sums.start + whole, load(so_far + whole, LANES) + terms, LANES)
        so_far = sums.start


@helper
def multiply_by_columns(b: Block, sums: Matrix, before: Matrix, a: Gathered) -> None:
    """A dot product for each column. Both factors are consecutive along the depth."""
    row = a.values + (a.rows[0] + a.depth[0])
    for j in range(b.columns):
        column = b.values + (j * b.column_stride + b.first_k)
        prefetch_span(column + COLUMNS_AHEAD * b.column_stride, b.depth)
        sums.start[j] = before.start[j] + dot(row, column, b.depth)


@helper
def weighted_rows(factors: Factors, top: Floats, pitch: int, lanes: int) -> Vector:
    """factors[4] @ top[4, lanes]"""
    a0, a1, a2, a3 = factors
    upper = a0 * load(top, lanes) + a1 * load(top + pitch, lanes)
    lower = a2 * load(top + 2 * pitch, lanes) + a3 * load(top + 3 * pitch, lanes)
    return upper + lower
