"""Kernels with little in them but what test_dot_tiles.py tests. Only the compiler imports this."""

from nntcli.kernels.access import load, store
from nntcli.kernels.language import Floats, Ints, kernel, subroutine
from nntcli.kernels.matmul.blocking import TILE_ROWS
from nntcli.kernels.matmul.dot_tiles import (
    Panels,
    multiply_bfloat16_tile,
    multiply_q4_0_tile,
    multiply_qint8_tile,
)
from nntcli.kernels.matmul.tile import PANEL, Gathered, Matrix
from nntcli.kernels.target import LANES


@kernel
def sweep(
    kind: int,
    sums: Floats,
    a: Floats,
    rows: Ints,
    depth: Ints,
    b: Floats,
    stride: int,
    height: int,
    width: int,
    blocks: int,
    lines: int,
) -> None:
    """sums[height, width] += a @ b, by the bfloat16, qint8 or q4_0 tile for `kind` 0, 1 or 2."""
    for i in range(0, height, TILE_ROWS):
        for j in range(0, width, PANEL):
            tile, columns = Matrix(sums + (i * width + j), width), min(PANEL, width - j)
            left, right = Gathered(a, rows + i, depth), Panels(b, stride, j)
            multiply(kind, tile, left, right, height - i, columns, blocks, lines)


@subroutine
def multiply(
    kind: int,
    sums: Matrix,
    a: Gathered,
    b: Panels,
    height: int,
    width: int,
    blocks: int,
    lines: int,
) -> None:
    if kind == 0:
        multiply_bfloat16_tile(sums, sums, a, b, height, width, blocks)
    elif kind == 1:
        multiply_qint8_tile(sums, sums, a, b, height, width, blocks, lines)
    else:
        multiply_q4_0_tile(sums, sums, a, b, height, width, blocks)


@kernel
def convert(out: Floats, x: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store(out + i, load(x + i, count - i), count - i)
