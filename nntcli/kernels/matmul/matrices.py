"""Products and transpositions of cached matrices, a register tile at a time."""

from nntcli.kernels.language import helper, subroutine
from nntcli.kernels.matmul.blocking import TILE_ROWS
from nntcli.kernels.matmul.tile import PANEL, Gathered, Matrix, multiply_tile, transpose_tile
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces


@helper
def shifted(matrix: Matrix, rows: int, columns: int) -> Matrix:
    """The part of the matrix that starts at that row and column."""
    return Matrix(matrix.start + (rows * matrix.pitch + columns), matrix.pitch)


@subroutine
def multiply(
    sums: Matrix, initial: Matrix, a: Gathered, b: Matrix, rows: int, columns: int, depth: int
) -> None:
    """sums[rows, columns] = initial[rows, columns] + a[rows, depth] @ b[depth, columns].

    All but `a` need room for whole vectors, and the first two for an even number of rows.
    """
    for j in range(0, columns, PANEL):
        width, panel = min(PANEL, pieces(columns - j, LANES) * LANES), shifted(b, 0, j)
        for i in range(0, rows, TILE_ROWS):
            out, before = shifted(sums, i, j), shifted(initial, i, j)
            strip = Gathered(a.values, a.rows + i, a.depth)
            multiply_tile(out, before, strip, panel, rows - i, width, depth)


@helper
def transpose_matrix(out: Matrix, source: Matrix, rows: int, columns: int) -> None:
    """out[rows, columns] = source[columns, rows] transposed."""
    for i in range(0, rows, LANES):
        for j in range(0, columns, LANES):
            transpose_tile(shifted(out, i, j), shifted(source, j, i), rows - i, columns - j)
