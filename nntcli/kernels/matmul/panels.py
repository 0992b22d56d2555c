"""The usual strategy: b is packed into panels, and a register tile of sums is swept along each.

The panels are float32 [depth, PANEL], one after another. The last may be narrower.
"""

from nntcli.kernels.access import load, store
from nntcli.kernels.language import helper
from nntcli.kernels.matmul.block import Block
from nntcli.kernels.matmul.matrices import multiply, shifted
from nntcli.kernels.matmul.tile import PANEL, Gathered, Matrix, transpose_tile
from nntcli.kernels.target import LANES


@helper
def multiply_panels(b: Block, sums: Matrix, before: Matrix, a: Gathered, rows: int) -> None:
    for j in range(0, b.width, PANEL):
        width = min(PANEL, b.width - j)
        panel = Matrix(b.packed + j * b.depth, width)
        multiply(shifted(sums, 0, j), shifted(before, 0, j), a, panel, rows, width, b.depth)


@helper
def pack_panels(b: Block) -> None:
    if b.column_stride == 1:
        copy_rows(b)
    else:
        transpose_columns(b)


@helper
def copy_rows(b: Block) -> None:
    """For a b whose columns are consecutive."""
    for k in range(b.depth):
        source = b.values + b.offsets[k]
        for first in range(0, b.width, PANEL):
            width = min(PANEL, b.width - first)
            target = b.packed + (first * b.depth + k * width)
            for j in range(0, width, LANES):
                store(target + j, load(source + (first + j), b.columns - first - j), LANES)


@helper
def transpose_columns(b: Block) -> None:
    """For any other b. It is fastest where values are consecutive along the depth."""
    for column in range(0, b.columns, LANES):
        first = column // PANEL * PANEL
        width = min(PANEL, b.width - first)
        target = b.packed + (first * b.depth + column - first)
        if b.columns - column < LANES:
            for k in range(b.depth):
                store(target + k * width, 0, LANES)
        k = 0
        while k < b.depth:
            run = 1
            while run < min(LANES, b.depth - k) and b.offsets[k + run] == b.offsets[k] + run:
                run += 1
            source = Matrix(b.values + (b.offsets[k] + column * b.column_stride), b.column_stride)
            transpose_tile(Matrix(target + k * width, width), source, run, b.columns - column)
            k += run
