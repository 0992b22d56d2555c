"""The matrix product.

A task packs its part of b into panels, and reads a where it lies, through tables of offsets. So
windows of an image serve as rows of a without being copied.
"""

from nntcli.kernels.access import LINE_FLOATS, as_words, load, load_one, prefetch, store
from nntcli.kernels.finishing import finish
from nntcli.kernels.formulas import listed_tile
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_offsets, offset_of, pieces, share
from nntcli.kernels.tile import PANEL, multiply_tile, transpose_tile
from nntcli.kernels.update import State, prefetch_state
from nntcli.kernels.vector import splat
from nntcli.ops.blocking import TILE_ROWS, Blocks, Sizes
from nntcli.ops.bytecode import Routine
from nntcli.ops.matmul import Regions, Walks

SWEPT_LINES = 4


@helper
def pack_rows(
    packed: Floats, b: Floats, b_depth: Ints, depth: int, columns: int, pitch: int
) -> None:
    """Panels [depth, PANEL or less] from a b whose columns are consecutive."""
    for k in range(depth):
        source = b + b_depth[k]
        for first in range(0, pitch, PANEL):
            width = min(PANEL, pitch - first)
            target = packed + (first * depth + k * width)
            for j in range(0, width, LANES):
                store(target + j, load(source + (first + j), columns - first - j), LANES)


@helper
def pack_columns(
    packed: Floats, b: Floats, b_depth: Ints, stride: int, depth: int, columns: int, pitch: int
) -> None:
    """The same from columns `stride` apart, by transposing runs of consecutive depth."""
    for column in range(0, columns, LANES):
        first = column // PANEL * PANEL
        width = min(PANEL, pitch - first)
        target = packed + (first * depth + column - first)
        if columns - column < LANES:
            for k in range(depth):
                store(target + k * width, 0, LANES)
        k = 0
        while k < depth:
            run = 1
            while run < min(LANES, depth - k) and b_depth[k + run] == b_depth[k] + run:
                run += 1
            source = b + (b_depth[k] + column * stride)
            transpose_tile(target + k * width, width, source, stride, run, columns - column)
            k += run


@helper
def multiply_row(
    sums: Floats,
    initial: Floats,
    a: Floats,
    a_depth: Ints,
    b: Floats,
    b_pitch: int,
    width: int,
    depth: int,
) -> None:
    """sums[width] = initial[width] + A[depth] @ b[depth, width], for a depth of whole sweeps.

    A sweep follows four lines of b from end to end, which the CPU sees coming.
    """
    for k in range(0, depth, SWEPT_LINES):
        a0, a1 = load_one(a + a_depth[k]), load_one(a + a_depth[k + 1])
        a2, a3 = load_one(a + a_depth[k + 2]), load_one(a + a_depth[k + 3])
        for j in range(0, width, LANES):
            top = b + (k * b_pitch + j)
            upper = a0 * load(top, LANES) + a1 * load(top + b_pitch, LANES)
            lower = a2 * load(top + 2 * b_pitch, LANES) + a3 * load(top + 3 * b_pitch, LANES)
            store(sums + j, load(initial + j, LANES) + (upper + lower), LANES)
        initial = sums


@helper
def multiply_lanes(
    sums: Floats,
    pitch: int,
    initial: Floats,
    initial_pitch: int,
    a: Floats,
    a_rows: Ints,
    a_depth: Ints,
    panel: Floats,
    panel_pitch: int,
    height: int,
    columns: int,
    depth: int,
) -> None:
    """As `multiply_tile`, but each column has an A of its own, one element further on."""
    r0, r1, r2, r3, r4, r5 = a_rows[0], a_rows[1], a_rows[2], a_rows[3], a_rows[4], a_rows[5]
    for j in range(0, columns, LANES):
        s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
        lanes = columns - j
        for k in range(depth):
            left, right = a + (a_depth[k] + j), load(panel + (k * panel_pitch + j), LANES)
            s0 += load(left + r0, lanes) * right
            s1 += load(left + r1, lanes) * right
            s2 += load(left + r2, lanes) * right
            if height > 3:  # a 3x3 filter's gradient has a tile and a half of rows
                s3 += load(left + r3, lanes) * right
                s4 += load(left + r4, lanes) * right
                s5 += load(left + r5, lanes) * right
        for row, total in enumerate((s0, s1, s2, s3, s4, s5)):
            before = load(initial + (row * initial_pitch + j), LANES)
            store(sums + (row * pitch + j), before + total, LANES)


@kernel
def matmul(
    task: int,
    workspace: Floats,
    a: Floats,
    b: Floats,
    unpacked_b: Floats,
    unpacked_depth: int,
    is_streaming: bool,
    distant_out: Floats,
    b_column_stride: int,
    bias: Floats,
    bias_size: int,
    is_lanewise: bool,
    sizes: Sizes,
    blocks: Blocks,
    walks: Walks,
    regions: Regions,
    routine: Routine,
    operands: Ints,
    state: State,
) -> None:
    """a[batch, rows, depth] @ b[batch, depth, columns] + bias, for the routine or an update.

    `walks` lead through each group of axes.
    """
    task, column_block = divmod(task, pieces(sizes.columns, blocks.columns))
    plane, row_block = divmod(task, pieces(sizes.rows, blocks.rows))
    part, batch = divmod(plane, sizes.batch)
    left, right = share(column_block, blocks.columns, sizes.columns)
    first_row, end_row = share(row_block, blocks.rows, sizes.rows)
    k, end_depth = share(part, pieces(sizes.depth, blocks.parts), sizes.depth)
    rows, columns = end_row - first_row, right - left
    pitch, b_pitch = pieces(columns, LANES) * LANES, walks.b_depth[2]

    a = a + (offset_of(walks.a_batch, batch) + left * is_lanewise)
    b_corner = offset_of(walks.b_batch, batch) + left * b_column_stride
    corner = offset_of(walks.out_batch, plane) + left

    out_rows, a_rows = as_words(workspace + regions.out_rows), as_words(workspace + regions.a_rows)
    a_depth, b_depth = as_words(workspace + regions.a_depth), as_words(workspace + regions.b_depth)
    initial, packed = workspace + regions.bias, workspace + regions.packed
    list_offsets(out_rows, walks.out_rows, first_row, rows)
    list_offsets(a_rows, walks.a_rows, first_row, rows)
    for row in range(rows, pieces(rows, TILE_ROWS) * TILE_ROWS):
        a_rows[row] = a_rows[rows - 1]  # computed again, and thrown away
    for j in range(0, pitch, LANES):
        biased = columns - j if bias and part == 0 else 0
        store(initial + j, load(bias + (corner % bias_size + j), biased), LANES)

    is_first, is_last = True, False
    while not is_last:
        depth = min(blocks.depth, end_depth - k)
        is_last = k + depth == end_depth
        list_offsets(a_depth, walks.a_depth, k, depth)
        is_packed = k + depth > unpacked_depth
        is_swept = is_streaming and rows == 1 and not is_packed and depth % SWEPT_LINES == 0
        lines = unpacked_b + (b_corner + k * b_pitch)
        if is_packed:
            list_offsets(b_depth, walks.b_depth, k, depth)
            if b_column_stride == 1:
                pack_rows(packed, b + b_corner, b_depth, depth, columns, pitch)
            else:
                pack_columns(packed, b + b_corner, b_depth, b_column_stride, depth, columns, pitch)

        for top in range(0, rows, TILE_ROWS):
            # Sums that are finished in one pass share one strip, which stays in the nearest cache.
            strip = workspace + (regions.sums + (0 if is_first and is_last else top * pitch))
            before, before_pitch = (initial, 0) if is_first else (strip, pitch)
            height = min(TILE_ROWS, rows - top)
            for row in range(top, top + height if is_last and state.weight else top):
                prefetch_state(state, corner + out_rows[row], columns)
            for row in range(top, top + height if is_last and distant_out else top):
                for j in range(0, columns, LINE_FLOATS):
                    prefetch(distant_out + (corner + out_rows[row] + j))
            if is_swept:
                multiply_row(strip, before, a + a_rows[0], a_depth, lines, b_pitch, pitch, depth)
            for j in range(0, 0 if is_swept else pitch, PANEL):
                width = min(PANEL, pitch - j)
                panel, panel_pitch = packed + j * depth, width
                if not is_packed:
                    panel, panel_pitch = lines + j, b_pitch
                    for line in range(depth, 2 * depth if is_streaming and top == 0 else 0):
                        for ahead in range(0, width, LINE_FLOATS):
                            prefetch(panel + (line * panel_pitch + ahead))
                sums = strip + j, pitch, before + j, before_pitch
                terms = (*sums, a + j * is_lanewise, a_rows + top, a_depth, panel, panel_pitch)
                if is_lanewise:
                    multiply_lanes(*terms, height, min(width, columns - j), depth)
                else:
                    multiply_tile(*terms, height, width, depth)

            if is_last:
                tile = listed_tile(plane, out_rows + top, height, left, columns, pitch)
                slots = workspace + regions.slots
                finish(strip, tile, routine, operands, slots, TILE_ROWS * pitch, top == 0, state)
        k, is_first = k + depth, False
