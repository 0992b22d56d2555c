"""Copying, transposing and padding."""

from nntcli.kernels.language import Floats, helper, kernel
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import offset_of, pieces, share
from nntcli.kernels.tile import transpose_tile
from nntcli.kernels.vector import load, store
from nntcli.ops.axes import Walk
from nntcli.ops.movement import Plane


@helper
def copy_span(out: Floats, source: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store(out + i, load(source + i, count - i), count - i)


@helper
def zero_span(out: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store(out + i, 0, count - i)


@helper
def copy_rows(out: Floats, source: Floats, plane: Plane, start: int, end: int) -> None:
    _, out_row, source_row, columns, out_column, source_column = plane
    if out_column == 1 and source_column == 1:
        for row in range(start, end):
            copy_span(out + row * out_row, source + row * source_row, columns)
    elif out_column == 1 and source_row == 1:
        for row in range(start, end, LANES):
            for j in range(0, columns, LANES):
                target, origin = out + (row * out_row + j), source + (row + j * source_column)
                transpose_tile(target, out_row, origin, source_column, end - row, columns - j)
    else:
        for row in range(start, end):
            for j in range(columns):
                out[row * out_row + j * out_column] = source[row * source_row + j * source_column]


@kernel
def copy(
    task: int,
    out: Floats,
    source: Floats,
    plane: Plane,
    out_planes: Walk,
    source_planes: Walk,
    block_rows: int,
    blocks: int,
    task_blocks: int,
) -> None:
    """out[planes, rows, columns] = source[planes, rows, columns], in blocks of rows."""
    first, last = share(task, task_blocks, blocks)
    for block in range(first, last):
        index, row_block = divmod(block, pieces(plane.rows, block_rows))
        start, end = share(row_block, block_rows, plane.rows)
        target, origin = offset_of(out_planes, index), offset_of(source_planes, index)
        copy_rows(out + target, source + origin, plane, start, end)


@kernel
def pad(
    task: int,
    out: Floats,
    source: Floats,
    rows: int,
    columns: int,
    task_rows: int,
    out_height: int,
    height: int,
    width: int,
    top: int,
    left: int,
) -> None:
    """out[planes, out_height, columns] = zeros around source[planes, height, width]."""
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        plane, y = divmod(row, out_height)
        target = out + row * columns
        if top <= y < top + height:
            zero_span(target, left)
            copy_span(target + left, source + (plane * height + y - top) * width, width)
            zero_span(target + (left + width), columns - left - width)
        else:
            zero_span(target, columns)
