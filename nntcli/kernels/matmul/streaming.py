"""The strategy for few rows, which do not repay packing: the float32 tile reads b in place."""

from nntcli.kernels.access import LINE_FLOATS, prefetch
from nntcli.kernels.language import helper
from nntcli.kernels.matmul.block import Block
from nntcli.kernels.matmul.blocking import WIDEST_PANEL
from nntcli.kernels.matmul.matrices import multiply, shifted
from nntcli.kernels.matmul.parameters import Strategies
from nntcli.kernels.matmul.tile import PANEL, Gathered, Matrix


@helper
def column_offset(column: int, panel_stride: int) -> int:
    """Where a column starts in a b whose groups of WIDEST_PANEL columns lie that far apart."""
    return column // WIDEST_PANEL * panel_stride + column % WIDEST_PANEL


@helper
def multiply_in_place(
    b: Block,
    sums: Matrix,
    before: Matrix,
    a: Gathered,
    rows: int,
    strategies: Strategies,
    is_first_strip: bool,
) -> None:
    """If b streams from memory, the first strip prefetches the next block."""
    stride, prefetches = strategies.b_panel_stride, strategies.is_streaming and is_first_strip
    for j in range(0, b.width, PANEL):
        width, panel = min(PANEL, b.width - j), shifted(b.in_place, 0, column_offset(j, stride))
        if prefetches:
            for k in range(b.depth, 2 * b.depth):
                for column in range(0, width, LINE_FLOATS):
                    prefetch(shifted(panel, k, column).start)
        multiply(shifted(sums, 0, j), shifted(before, 0, j), a, panel, rows, width, b.depth)
