"""The matrix product.

A task packs its part of b into panels, and reads a where it lies, through tables of offsets. So
windows of an image serve as rows of a without being copied.
"""

from nntcli.kernels.elementwise import activate_span
from nntcli.kernels.language import I64, Builder, Floats, Ints, helper, instruction, kernel
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_offsets, offset_of, pieces, share
from nntcli.kernels.tile import PANEL, multiply_tile, transpose_tile
from nntcli.kernels.update import update_span
from nntcli.kernels.vector import load, store
from nntcli.ops.matmul import TILE_ROWS, Blocks, Regions, Sizes, Walks


@instruction
def as_ints(build: Builder, floats: Floats) -> Ints:
    return build.bitcast(floats, I64.as_pointer())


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
def write_row(out: Floats, sums: Floats, columns: int) -> None:
    for j in range(0, columns, LANES):
        store(out + j, load(sums + j, LANES), columns - j)


@helper
def add_row(sums: Floats, addend: Floats, columns: int) -> None:
    for j in range(0, columns, LANES):
        store(sums + j, load(sums + j, LANES) + load(addend + j, columns - j), LANES)


@kernel
def matmul(
    task: int,
    workspace: Floats,
    out: Floats,
    a: Floats,
    b: Floats,
    bias: Floats,
    addend: Floats,
    activation: int,
    coefficients: Floats,
    decay: float,
    first_moment: Floats,
    second_moment: Floats,
    sizes: Sizes,
    blocks: Blocks,
    walks: Walks,
    b_column_stride: int,
    regions: Regions,
) -> None:
    """out[batch, rows, columns] from a[batch, rows, depth] @ b[batch, depth, columns].

    `walks` lead through each group of axes. `MatMul` says what becomes of the product.
    """
    task, column_block = divmod(task, pieces(sizes.columns, blocks.columns))
    task, row_block = divmod(task, pieces(sizes.rows, blocks.rows))
    part, batch = divmod(task, sizes.batch)
    first_column, end_column = share(column_block, blocks.columns, sizes.columns)
    first_row, end_row = share(row_block, blocks.rows, sizes.rows)
    k, end_depth = share(part, pieces(sizes.depth, blocks.parts), sizes.depth)
    rows, columns = end_row - first_row, end_column - first_column
    pitch = pieces(columns, LANES) * LANES

    a = a + offset_of(walks.a_batch, batch)
    b = b + (offset_of(walks.b_batch, batch) + first_column * b_column_stride)
    corner = offset_of(walks.out_batch, batch) + first_column
    corner += part * sizes.batch * sizes.rows * sizes.columns

    out_rows, a_rows = as_ints(workspace + regions.out_rows), as_ints(workspace + regions.a_rows)
    a_depth, b_depth = as_ints(workspace + regions.a_depth), as_ints(workspace + regions.b_depth)
    initial, packed = workspace + regions.bias, workspace + regions.packed
    list_offsets(out_rows, walks.out_rows, first_row, rows)
    list_offsets(a_rows, walks.a_rows, first_row, rows)
    for row in range(rows, pieces(rows, TILE_ROWS) * TILE_ROWS):
        a_rows[row] = a_rows[rows - 1]  # computed again, and thrown away
    for j in range(0, pitch, LANES):
        biased = columns - j if bias and part == 0 else 0
        store(initial + j, load(bias + (first_column + j), biased), LANES)

    is_first, is_last = True, False
    while not is_last:
        depth = min(blocks.depth, end_depth - k)
        is_last = k + depth == end_depth
        list_offsets(a_depth, walks.a_depth, k, depth)
        list_offsets(b_depth, walks.b_depth, k, depth)
        if b_column_stride == 1:
            pack_rows(packed, b, b_depth, depth, columns, pitch)
        else:
            pack_columns(packed, b, b_depth, b_column_stride, depth, columns, pitch)

        for top in range(0, rows, TILE_ROWS):
            # Sums that are finished in one pass share one strip, which stays in the nearest cache.
            strip = workspace + (regions.sums + (0 if is_first and is_last else top * pitch))
            before, before_pitch = (initial, 0) if is_first else (strip, pitch)
            for j in range(0, pitch, PANEL):
                multiply_tile(
                    strip + j, pitch, before + j, before_pitch,
                    a, a_rows + top, a_depth, packed + j * depth, min(PANEL, pitch - j), depth,
                )  # fmt: skip
            if not is_last:
                continue
            height = min(TILE_ROWS, rows - top)
            if addend:
                for row in range(height):
                    add_row(strip + row * pitch, addend + (corner + out_rows[top + row]), columns)
            activate_span(strip, strip, height * pitch, activation)
            for row in range(height):
                sums, at = strip + row * pitch, corner + out_rows[top + row]
                if coefficients:
                    update_span(
                        sums, columns, at, out, first_moment, second_moment, coefficients, decay
                    )
                else:
                    write_row(out + at, sums, columns)
        k, is_first = k + depth, False
