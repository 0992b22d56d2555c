"""Winograd convolution; `nntcli.ops.winograd` has the method. A tile has n x n points.

Transformed tiles are kept as [points, tiles, BLOCK]. Each point's matrix starts a vector later than
it could, or all of them would compete for the same sets of the cache.
"""

from nntcli.kernels.access import as_words, load, store
from nntcli.kernels.finishing import finish
from nntcli.kernels.formulas import evaluate, listed_tile
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.movement import zero_span
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces, share
from nntcli.kernels.tile import PANEL, multiply_tile
from nntcli.kernels.update import State, prefetch_state
from nntcli.kernels.winograd_lines import to_outputs, to_taps
from nntcli.kernels.winograd_transforms import (
    count_tiles,
    locate,
    span,
    transform_cells,
    transform_outputs,
    transform_taps,
)
from nntcli.ops.blocking import TILE_ROWS
from nntcli.ops.bytecode import Routine
from nntcli.ops.op import WIDEST_VECTOR
from nntcli.ops.winograd import BLOCK, GRADIENT_TILES, Buffers, FilterStrides, Geometry

STRIP = TILE_ROWS * BLOCK


@helper
def tables(workspace: Floats, buffers: Buffers) -> tuple[Ints, Ints, Ints]:
    rows, a_rows = as_words(workspace + buffers.rows), as_words(workspace + buffers.a_rows)
    return rows, a_rows, as_words(workspace + buffers.a_depth)


@helper
def matrices(workspace: Floats, buffers: Buffers) -> tuple[Floats, Floats, Floats, Floats]:
    cells, others = workspace + buffers.cells, workspace + buffers.others
    return cells, others, workspace + buffers.sums, workspace + buffers.results


@helper
def multiply_block(
    sums: Floats,
    zeros: Floats,
    is_first: bool,
    a: Floats,
    a_rows: Ints,
    a_depth: Ints,
    b: Floats,
    rows: int,
    columns: int,
    depth: int,
) -> None:
    """sums[rows, BLOCK] becomes, or gains, A[rows, depth] @ b[depth, BLOCK]."""
    pitch = pieces(columns, LANES) * LANES
    for j in range(0, pitch, PANEL):
        for top in range(0, rows, TILE_ROWS):
            strip = sums + (top * BLOCK + j)
            before, before_pitch = (zeros, 0) if is_first else (strip, BLOCK)
            width = min(PANEL, pitch - j)
            multiply_tile(
                strip,
                BLOCK,
                before,
                before_pitch,
                a,
                a_rows + top,
                a_depth,
                b + j,
                BLOCK,
                rows - top,
                width,
                depth,
            )


@kernel
def winograd_convolve(
    task: int,
    workspace: Floats,
    x: Floats,
    filters: Floats,
    strides: FilterStrides,
    transformed: Floats,
    block_channels: int,
    bias: Floats,
    geometry: Geometry,
    columns: int,
    task_columns: int,
    task_tiles: int,
    buffers: Buffers,
    routine: Routine,
    operands: Ints,
) -> None:
    """`columns` channels of the output, from x and either `filters` or `transformed`."""
    method, size, n = geometry.method, geometry.size, span(geometry)
    tile_block, column_block = divmod(task, pieces(columns, task_columns))
    start, end = share(tile_block, task_tiles, count_tiles(geometry))
    left, right = share(column_block, task_columns, columns)
    rows, a_rows, a_depth = tables(workspace, buffers)
    zeros, halfway = workspace + buffers.zeros, workspace + buffers.halfway
    cells, others, sums, results = matrices(workspace, buffers)
    cell_stride, sum_stride = (
        task_tiles * BLOCK + WIDEST_VECTOR,
        task_tiles * task_columns + WIDEST_VECTOR,
    )
    zero_span(zeros, BLOCK)
    for tile in range(pieces(task_tiles, TILE_ROWS) * TILE_ROWS):
        a_rows[tile] = min(tile, end - start - 1) * BLOCK
    for channel in range(BLOCK):
        a_depth[channel] = channel

    for block in range(pieces(geometry.channels, block_channels)):
        channel, last = share(block, block_channels, geometry.channels)
        depth = last - channel
        for tile in range(start, end):
            transform_cells(
                cells + (tile - start) * BLOCK,
                cell_stride,
                x + channel,
                tile,
                depth,
                geometry,
                halfway,
                zeros,
            )
        for column in range(left, right, BLOCK):
            width = min(BLOCK, right - column)
            if transformed:
                b_stride = geometry.channels * BLOCK
                b = transformed + (column * n * n * geometry.channels + channel * BLOCK)
            else:
                b, b_stride = others, block_channels * BLOCK + WIDEST_VECTOR
                source = filters + (column * strides.filter + channel * strides.channel)
                transform_taps(
                    b, b_stride, source, strides, depth, width, geometry, halfway, results
                )
            for point in range(n * n):
                own = sums + (point * sum_stride + (column - left) * task_tiles)
                a, taps = cells + point * cell_stride, b + point * b_stride
                multiply_block(
                    own, zeros, block == 0, a, a_rows, a_depth, taps, end - start, width, depth
                )

    for column in range(left, right, BLOCK):
        width = min(BLOCK, right - column)
        pitch = pieces(width, LANES) * LANES
        for tile in range(start, end):
            sample, y, z = locate(geometry, tile)
            height, breadth = min(size, geometry.out_height - y), min(size, geometry.out_width - z)
            own = sums + ((column - left) * task_tiles + (tile - start) * BLOCK)
            for j in range(n):
                to_outputs(
                    method,
                    halfway + j * BLOCK,
                    n * BLOCK,
                    own + j * sum_stride,
                    n * sum_stride,
                    0,
                    n,
                    zeros,
                    pitch,
                )
            for i in range(height):
                # A row's outputs past the image's edge are overwritten by the next row's.
                to_outputs(
                    method,
                    results + i * breadth * pitch,
                    pitch,
                    halfway + i * n * BLOCK,
                    BLOCK,
                    0,
                    n,
                    zeros,
                    pitch,
                )
                for j in range(breadth):
                    pixel = (sample * geometry.out_height + y + i) * geometry.out_width + z + j
                    rows[i * breadth + j] = pixel * geometry.filters
            for j in range(0, width if bias else 0, LANES):
                shift = load(bias + (column + j), width - j)
                for pixel in range(height * breadth):
                    at = results + (pixel * pitch + j)
                    store(at, load(at, LANES) + shift, LANES)
            outputs = listed_tile(0, rows, height * breadth, column, width, pitch)
            is_first = column == left and tile == start
            evaluate(
                routine,
                operands,
                outputs,
                results,
                workspace + buffers.slots,
                size * size * BLOCK,
                is_first,
            )


@kernel
def winograd_gradient(
    task: int,
    workspace: Floats,
    x: Floats,
    dy: Floats,
    geometry: Geometry,
    task_tiles: int,
    buffers: Buffers,
    routine: Routine,
    operands: Ints,
    state: State,
) -> None:
    """gradient[parts, taps, taps, channels, filters], each part from its tiles of x and dy."""
    method, n = geometry.method, span(geometry)
    task, filter_block = divmod(task, pieces(geometry.filters, BLOCK))
    part, channel_block = divmod(task, pieces(geometry.channels, BLOCK))
    start, end = share(part, task_tiles, count_tiles(geometry))
    top, bottom = share(channel_block, BLOCK, geometry.channels)
    left, right = share(filter_block, BLOCK, geometry.filters)
    rows, a_rows, a_depth = tables(workspace, buffers)
    zeros, halfway = workspace + buffers.zeros, workspace + buffers.halfway
    cells, others, sums, results = matrices(workspace, buffers)
    stride, sum_stride = (
        GRADIENT_TILES * BLOCK + WIDEST_VECTOR,
        pieces(BLOCK, TILE_ROWS) * STRIP + WIDEST_VECTOR,
    )
    zero_span(zeros, BLOCK)
    for channel in range(pieces(BLOCK, TILE_ROWS) * TILE_ROWS):
        a_rows[channel] = min(channel, bottom - top - 1)
    for tile in range(GRADIENT_TILES):
        a_depth[tile] = tile * BLOCK

    for first in range(start, end, GRADIENT_TILES):
        depth = min(GRADIENT_TILES, end - first)
        for tile in range(depth):
            transform_cells(
                cells + tile * BLOCK,
                stride,
                x + top,
                first + tile,
                bottom - top,
                geometry,
                halfway,
                zeros,
            )
            transform_outputs(
                others + tile * BLOCK,
                stride,
                dy + left,
                first + tile,
                right - left,
                geometry,
                halfway,
                zeros,
            )
        for point in range(n * n):
            a, b, own = cells + point * stride, others + point * stride, sums + point * sum_stride
            multiply_block(
                own, zeros, first == start, a, a_rows, a_depth, b, bottom - top, right - left, depth
            )

    for channel in range(top, bottom, TILE_ROWS):
        own, height = sums + (channel - top) * BLOCK, min(TILE_ROWS, bottom - channel)
        for j in range(n):
            to_taps(
                method,
                halfway + j * STRIP,
                n * STRIP,
                own + j * sum_stride,
                n * sum_stride,
                0,
                n,
                zeros,
                STRIP,
            )
        for i in range(geometry.taps):
            to_taps(
                method,
                results + i * geometry.taps * STRIP,
                STRIP,
                halfway + i * n * STRIP,
                STRIP,
                0,
                n,
                zeros,
                STRIP,
            )
        for tap in range(geometry.taps**2):
            for row in range(height):
                rows[row] = (tap * geometry.channels + channel + row) * geometry.filters
                if state.weight:
                    prefetch_state(
                        state, rows[row] + TILE_ROWS * geometry.filters + left, right - left
                    )
            block, slots = (
                listed_tile(part, rows, height, left, right - left, BLOCK),
                workspace + buffers.slots,
            )
            finish(
                results + tap * STRIP,
                block,
                routine,
                operands,
                slots,
                STRIP,
                channel == top and tap == 0,
                state,
            )
