"""The float32 method. It widens narrower types, and gives each block to one of five strategies."""

from typing import NamedTuple

from nntcli.kernels.access import address_of, floats_at
from nntcli.kernels.language import Floats, helper
from nntcli.kernels.matmul.block import Block
from nntcli.kernels.matmul.kernel import product_kernel
from nntcli.kernels.matmul.one_row import ROWS_AT_ONCE, multiply_by_columns, multiply_one_row
from nntcli.kernels.matmul.panels import multiply_panels, pack_panels
from nntcli.kernels.matmul.parameters import Strategies
from nntcli.kernels.matmul.streaming import column_offset, multiply_in_place
from nntcli.kernels.matmul.task import DepthBlock
from nntcli.kernels.matmul.thin import multiply_thin, pack_thin
from nntcli.kernels.matmul.tile import Gathered, Matrix
from nntcli.kernels.tasks import list_offsets

PANELS, IN_PLACE, ONE_ROW, BY_COLUMNS, THIN = range(5)


class Prepared(NamedTuple):
    a: Gathered
    b: Block
    strategy: int
    strategies: Strategies


@helper
def prepare(a: Floats, b: Floats, block: DepthBlock, strategies: Strategies) -> Prepared:
    scratch, of_b = block.scratch, find_block(b, block, strategies)
    strategy = choose_strategy(strategies, of_b)
    if not block.is_listed:
        list_offsets(scratch.a_depth, block.walks.a_depth, block.first_k, block.depth)
        if strategy in (PANELS, THIN):
            list_offsets(scratch.b_depth, block.walks.b_depth, block.first_k, block.depth)
    if strategy == PANELS:
        pack_panels(of_b)
    elif strategy == THIN:
        pack_thin(of_b)
    of_a = Gathered(a + block.a_offset, scratch.a_rows, scratch.a_depth)
    return Prepared(of_a, of_b, strategy, strategies)


@helper
def multiply(prepared: Prepared, sums: Matrix, before: Matrix, top: int, rows: int) -> None:
    every_row, b, strategy, strategies = prepared
    a = Gathered(every_row.values, every_row.rows + top, every_row.depth)
    if strategy == PANELS:
        multiply_panels(b, sums, before, a, rows)
    elif strategy == IN_PLACE:
        multiply_in_place(b, sums, before, a, rows, strategies, top == 0)
    elif strategy == ONE_ROW:
        multiply_one_row(b, sums, before, a)
    elif strategy == BY_COLUMNS:
        multiply_by_columns(b, sums, before, a)
    else:
        multiply_thin(b, sums, before, a, rows, strategies.thin_run)


@helper
def find_block(b: Floats, block: DepthBlock, strategies: Strategies) -> Block:
    """The task's columns of b, in the block's rows."""
    task, k, scratch = block.task, block.first_k, block.scratch
    stride, pitch = strategies.b_column_stride, block.walks.b_depth[2]
    corner = block.b_offset + column_offset(task.left, strategies.b_panel_stride) * stride
    in_place = Matrix(floats_at(address_of(b)) + (corner + k * pitch), pitch)
    sizes = k, block.depth, task.columns, task.width
    return Block(b + corner, scratch.b_depth, stride, *sizes, scratch.packed, in_place)


@helper
def choose_strategy(strategies: Strategies, b: Block) -> int:
    end = b.first_k + b.depth
    if strategies.thin_run:
        return THIN
    if strategies.is_by_columns:
        return BY_COLUMNS
    if b.depth > 0 and end <= strategies.one_row_depth and b.depth % ROWS_AT_ONCE == 0:
        return ONE_ROW
    return IN_PLACE if end <= strategies.unpacked_depth else PANELS


matmul = product_kernel("matmul", Floats, Strategies, prepare, multiply)
