"""The matrix product.

A task packs its part of b into panels, and reads a where it lies, through tables of offsets. So
windows of an image serve as rows of a without being copied.
"""

from typing import NamedTuple

from nntcli.kernels.access import LINE_FLOATS, as_words, claim, load, load_one, prefetch, store
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.map.kernel import Tile, listed_tile
from nntcli.kernels.matmul.blocking import TILE_ROWS, WIDEST_PANEL, Blocks, Sizes
from nntcli.kernels.matmul.finishing import finish
from nntcli.kernels.matmul.matrices import multiply, shifted
from nntcli.kernels.matmul.packing import pack
from nntcli.kernels.matmul.schedule import Regions, Walks
from nntcli.kernels.matmul.thin import multiply_thin
from nntcli.kernels.matmul.tile import PANEL, Gathered, Matrix
from nntcli.kernels.movement.kernel import copy_span, zero_span
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_offsets, offset_of, pieces, share
from nntcli.kernels.update.kernel import State, prefetch_state
from nntcli.ops.bytecode import Routine

SWEPT_LINES = 4


class Panels(NamedTuple):
    """A task's part of b: as the task has packed it, or else where it lies."""

    is_packed: bool
    start: Floats
    pitch: int
    stride: int  # from one WIDEST_PANEL of columns to the next


@helper
def column_offset(column: int, panel_stride: int) -> int:
    return column // WIDEST_PANEL * panel_stride + column % WIDEST_PANEL


@helper
def multiply_row(
    sums: Floats, initial: Floats, a: Gathered, b: Matrix, width: int, depth: int
) -> None:
    """sums[width] = initial[width] + A[depth] @ b[depth, width], for a depth of whole sweeps.

    A sweep follows four lines of b from end to end, which the CPU sees coming.
    """
    row = a.values + a.rows[0]
    for k in range(0, depth, SWEPT_LINES):
        a0, a1 = load_one(row + a.depth[k]), load_one(row + a.depth[k + 1])
        a2, a3 = load_one(row + a.depth[k + 2]), load_one(row + a.depth[k + 3])
        for j in range(0, width, LANES):
            top = b.start + (k * b.pitch + j)
            upper = a0 * load(top, LANES) + a1 * load(top + b.pitch, LANES)
            lower = a2 * load(top + 2 * b.pitch, LANES) + a3 * load(top + 3 * b.pitch, LANES)
            store(sums + j, load(initial + j, LANES) + (upper + lower), LANES)
        initial = sums


@helper
def prefetch_lines(lines: Matrix, count: int, width: int) -> None:
    for line in range(count):
        for j in range(0, width, LINE_FLOATS):
            prefetch(shifted(lines, line, j).start)


@helper
def prefetch_outputs(
    state: State, distant_out: Floats, corner: int, rows: Ints, height: int, width: int
) -> None:
    """What finishing a strip will touch, so that it arrives while the strip is summed."""
    if state.weight:
        for row in range(height):
            prefetch_state(state, corner + rows[row], width)
    elif distant_out:
        for row in range(height):
            for j in range(0, width, LINE_FLOATS):
                claim(distant_out + (corner + rows[row] + j))


@helper
def fits_register_tiles(tile: Tile) -> bool:
    """Those write whole vectors, in pairs of evenly spaced rows."""
    return tile.width == tile.pitch and tile.height % 2 == 0 and tile.spacing != 0


@helper
def multiply_strip(
    sums: Matrix,
    initial: Matrix,
    a: Gathered,
    b: Panels,
    height: int,
    columns: int,
    depth: int,
    fetches_ahead: bool,
) -> None:
    """sums[height, columns] = initial + a[height, depth] @ b, for whole vectors of columns."""
    for j in range(0, columns, PANEL):
        width = min(PANEL, columns - j)
        if b.is_packed:
            panel = Matrix(b.start + j * depth, width)
        else:
            panel = Matrix(b.start + column_offset(j, b.stride), b.pitch)
        if fetches_ahead:
            prefetch_lines(shifted(panel, depth, 0), depth, width)
        multiply(shifted(sums, 0, j), shifted(initial, 0, j), a, panel, height, width, depth)


@kernel
def matmul(
    task: int,
    workspace: Floats,
    a: Floats,
    b: Floats,
    unpacked_b: Floats,
    unpacked_depth: int,
    is_streaming: bool,
    thin_run: int,
    plain_out: Floats,
    distant_out: Floats,
    b_column_stride: int,
    b_panel_stride: int,
    bias: Floats,
    bias_size: int,
    sizes: Sizes,
    inner_batch: int,
    task_planes: int,
    blocks: Blocks,
    strip_rows: int,
    walks: Walks,
    regions: Regions,
    routine: Routine,
    operands: Ints,
    state: State,
) -> None:
    """a[batch, rows, depth] @ b[batch, depth, columns] + bias, for the routine or an update.

    `walks` lead through each group of axes. A task that has several planes takes each in one pass,
    so that they share its tables.
    """
    task, column_block = divmod(task, pieces(sizes.columns, blocks.columns))
    task, inner = divmod(task, inner_batch)
    task, row_block = divmod(task, pieces(sizes.rows, blocks.rows))
    first, end = share(task * inner_batch + inner, task_planes, sizes.batch * blocks.parts)
    part = first // sizes.batch
    left, right = share(column_block, blocks.columns, sizes.columns)
    first_row, end_row = share(row_block, blocks.rows, sizes.rows)
    first_k, end_k = share(part, pieces(sizes.depth, blocks.parts), sizes.depth)
    rows, columns = end_row - first_row, right - left
    pitch, b_pitch = pieces(columns, LANES) * LANES, walks.b_depth[2]
    b_left = column_offset(left, b_panel_stride) * b_column_stride

    out_rows, a_rows = as_words(workspace + regions.out_rows), as_words(workspace + regions.a_rows)
    a_depth, b_depth = as_words(workspace + regions.a_depth), as_words(workspace + regions.b_depth)
    initial, packed = workspace + regions.bias, workspace + regions.packed
    slots, slot_floats = workspace + regions.slots, strip_rows * pitch
    list_offsets(out_rows, walks.out_rows, first_row, rows)
    list_offsets(a_rows, walks.a_rows, first_row, rows)
    for row in range(rows, pieces(rows, TILE_ROWS) * TILE_ROWS):
        a_rows[row] = a_rows[rows - 1]  # computed again, and thrown away
    zero_span(initial, pitch)

    for plane in range(first, end):
        batch, corner = plane - part * sizes.batch, offset_of(walks.out_batch, plane) + left
        a_corner = offset_of(walks.a_batch, batch)
        b_corner = offset_of(walks.b_batch, batch) + b_left
        if bias and part == 0:
            copy_span(initial, bias + corner % bias_size, columns)
        k, is_last = first_k, False
        while not is_last:
            depth = min(blocks.depth, end_k - k)
            is_first, is_last = k == first_k, k + depth == end_k
            is_packed = k + depth > unpacked_depth
            start = packed if is_packed else unpacked_b + (b_corner + k * b_pitch)
            panels = Panels(is_packed, start, b_pitch, b_panel_stride)
            is_streamed = is_streaming and not is_packed
            if plane == first:
                list_offsets(a_depth, walks.a_depth, k, depth)
                if is_packed:
                    list_offsets(b_depth, walks.b_depth, k, depth)
            if is_packed:
                pack(packed, b + b_corner, b_depth, b_column_stride, depth, columns, thin_run > 0)
            for top in range(0, rows, strip_rows):
                # Sums that take one pass share one strip, which stays in the nearest cache.
                strip = workspace + (regions.sums + (0 if is_first and is_last else top * pitch))
                sums, height = Matrix(strip, pitch), min(strip_rows, rows - top)
                before = Matrix(initial, 0) if is_first else sums
                terms = Gathered(a + a_corner, a_rows + top, a_depth)
                done_rows = height if is_last else 0
                tile = listed_tile(plane, out_rows + top, done_rows, left, columns, pitch)
                is_stored = is_last and bool(plain_out) and fits_register_tiles(tile)
                if is_stored:
                    sums = Matrix(plain_out + (corner + tile.rows[0]), tile.spacing)
                prefetch_outputs(state, distant_out, corner, tile.rows, done_rows, columns)
                if thin_run:
                    runs = thin_run, k % thin_run
                    multiply_thin(sums, before, terms, packed, height, columns, depth, runs)
                elif is_streamed and rows == 1 and depth % SWEPT_LINES == 0:
                    multiply_row(strip, before.start, terms, Matrix(start, b_pitch), pitch, depth)
                else:
                    ahead = is_streamed and top == 0
                    multiply_strip(sums, before, terms, panels, height, pitch, depth, ahead)
                if is_last and not is_stored:
                    finish(strip, tile, routine, operands, slots, slot_floats, top == 0, state)
            k += depth
