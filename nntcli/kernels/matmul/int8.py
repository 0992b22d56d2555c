"""The integer method. Both factors are ready: a is quantized, and b is a packed weight's chunk.

The depth is counted in blocks of values that share a scale.
"""

from typing import NamedTuple

from nntcli.kernels.access import floats_at
from nntcli.kernels.language import helper, subroutine
from nntcli.kernels.matmul.blocking import TILE_ROWS
from nntcli.kernels.matmul.dot_schedule import IntegerPanels
from nntcli.kernels.matmul.dot_tiles import Panels, multiply_q4_0_tile, multiply_qint8_tile
from nntcli.kernels.matmul.kernel import product_kernel
from nntcli.kernels.matmul.matrices import shifted
from nntcli.kernels.matmul.task import DepthBlock
from nntcli.kernels.matmul.tile import PANEL, Gathered, Matrix
from nntcli.kernels.tasks import list_offsets
from nntcli.ops.packing import PANEL_COLUMNS


class Prepared(NamedTuple):
    a: Gathered
    b: Panels
    width: int
    blocks: int
    layout: IntegerPanels


@helper
def prepare(a: int, b: int, block: DepthBlock, layout: IntegerPanels) -> Prepared:
    """`a` and `b` are addresses."""
    scratch, task = block.scratch, block.task
    list_offsets(scratch.a_depth, block.walks.a_depth, block.first_k, block.depth)
    rows = Gathered(floats_at(a), scratch.a_rows, scratch.a_depth)
    panels = Panels(floats_at(b) + block.first_k * layout.block_words, layout.stride, task.left)
    return Prepared(rows, panels, task.width, block.depth, layout)


@helper
def multiply(prepared: Prepared, sums: Matrix, before: Matrix, top: int, rows: int) -> None:
    a, b, columns, blocks, layout = prepared
    step = min(PANEL, PANEL_COLUMNS) if layout.is_by_panels else PANEL
    for j in range(0, columns, step):
        width, panels = min(step, columns - j), Panels(b.start, b.stride, b.left + j)
        for i in range(0, rows, TILE_ROWS):
            out, initial = shifted(sums, i, j), shifted(before, i, j)
            strip = Gathered(a.values, a.rows + (top + i), a.depth)
            multiply_blocks(out, initial, strip, panels, rows - i, width, blocks, layout)


@subroutine
def multiply_blocks(
    sums: Matrix,
    initial: Matrix,
    a: Gathered,
    b: Panels,
    height: int,
    width: int,
    blocks: int,
    layout: IntegerPanels,
) -> None:
    """One tile. Inside a loop, LLVM would first work out the addresses of every shape of tile."""
    if layout.is_q4_0:
        multiply_q4_0_tile(sums, initial, a, b, height, width, blocks)
    else:
        lines = layout.block_words // PANEL_COLUMNS
        multiply_qint8_tile(sums, initial, a, b, height, width, blocks, lines)


matmul_int8 = product_kernel("matmul_int8", int, IntegerPanels, prepare, multiply)
