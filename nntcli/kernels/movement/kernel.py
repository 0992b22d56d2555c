"""Copying, transposing and padding."""

from nntcli.kernels.access import copy, store
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.matmul.matrices import shifted, transpose_matrix
from nntcli.kernels.matmul.tile import Matrix
from nntcli.kernels.movement.schedule import Plane
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import offset_of, pieces, share


@helper
def copy_span(out: Floats, source: Floats, count: int) -> None:
    """out[count] = source[count], which may have another type."""
    whole = max(count, 0) // LANES * LANES
    for i in range(0, whole, LANES):
        copy(out + i, source + i, LANES)
    if whole < count:
        copy(out + whole, source + whole, count - whole)


@helper
def zero_span(out: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store(out + i, 0, count - i)


@kernel
def transpose(
    task: int,
    out: Floats,
    source: Floats,
    plane: Plane,
    out_planes: Ints,
    source_planes: Ints,
    block_rows: int,
    blocks: int,
    task_blocks: int,
) -> None:
    """out[planes, rows, columns] = source[planes, columns, rows], in blocks of rows."""
    rows, columns, out_stride, source_stride = plane
    first, last = share(task, task_blocks, blocks)
    for block in range(first, last):
        index, row_block = divmod(block, pieces(rows, block_rows))
        start, end = share(row_block, block_rows, rows)
        target = Matrix(out + offset_of(out_planes, index), out_stride)
        origin = Matrix(source + offset_of(source_planes, index), source_stride)
        transpose_matrix(shifted(target, start, 0), shifted(origin, 0, start), end - start, columns)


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
