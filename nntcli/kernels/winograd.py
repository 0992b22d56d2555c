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
from nntcli.kernels.update import State
from nntcli.kernels.winograd_lines import from_cells, from_outputs, from_taps, to_outputs, to_taps
from nntcli.ops.blocking import TILE_ROWS
from nntcli.ops.bytecode import Routine
from nntcli.ops.op import WIDEST_VECTOR
from nntcli.ops.winograd import BLOCK, GRADIENT_TILES, Buffers, FilterStrides, Geometry

STRIP = TILE_ROWS * BLOCK


@helper
def span(geometry: Geometry) -> int:
    return geometry.size + geometry.taps - 1


@helper
def count_tiles(geometry: Geometry) -> int:
    down, across = (
        pieces(geometry.out_height, geometry.size),
        pieces(geometry.out_width, geometry.size),
    )
    return geometry.batch * down * across


@helper
def locate(geometry: Geometry, tile: int) -> tuple[int, int, int]:
    """The sample, row and column of a tile's first output."""
    strip, column = divmod(tile, pieces(geometry.out_width, geometry.size))
    sample, row = divmod(strip, pieces(geometry.out_height, geometry.size))
    return sample, row * geometry.size, column * geometry.size


@helper
def transform_cells(
    out: Floats,
    stride: int,
    x: Floats,
    tile: int,
    width: int,
    geometry: Geometry,
    halfway: Floats,
    zeros: Floats,
) -> None:
    """out[points, width], `stride` apart, from the cells under a tile."""
    method, n, channels = geometry.method, span(geometry), geometry.channels
    sample, row, column = locate(geometry, tile)
    row, column = row - geometry.top, column - geometry.left
    corner = x + ((sample * geometry.height + row) * geometry.width + column) * channels
    first, end = max(-row, 0), min(geometry.height - row, n)
    for i in range(first, end):
        line = corner + i * geometry.width * channels
        from_cells(
            method,
            halfway + i * n * BLOCK,
            BLOCK,
            line,
            channels,
            -column,
            geometry.width - column,
            zeros,
            width,
        )
    for j in range(n):
        from_cells(
            method,
            out + j * stride,
            n * stride,
            halfway + j * BLOCK,
            n * BLOCK,
            first,
            end,
            zeros,
            width,
        )


@helper
def transform_outputs(
    out: Floats,
    stride: int,
    dy: Floats,
    tile: int,
    width: int,
    geometry: Geometry,
    halfway: Floats,
    zeros: Floats,
) -> None:
    """The same from a tile of the outputs' derivative."""
    method, size, n, filters = geometry.method, geometry.size, span(geometry), geometry.filters
    sample, row, column = locate(geometry, tile)
    corner = dy + ((sample * geometry.out_height + row) * geometry.out_width + column) * filters
    end = min(geometry.out_height - row, size)
    for i in range(end):
        line = corner + i * geometry.out_width * filters
        from_outputs(
            method,
            halfway + i * n * BLOCK,
            BLOCK,
            line,
            filters,
            0,
            geometry.out_width - column,
            zeros,
            width,
        )
    for j in range(n):
        from_outputs(
            method,
            out + j * stride,
            n * stride,
            halfway + j * BLOCK,
            n * BLOCK,
            0,
            end,
            zeros,
            width,
        )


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
def transform_filters(
    task: int,
    workspace: Floats,
    out: Floats,
    filters: Floats,
    geometry: Geometry,
    strides: FilterStrides,
    columns: int,
    task_channels: int,
) -> None:
    """out[blocks, points, channels, BLOCK] from filters[taps, taps, channels, columns]"""
    method, channels = geometry.method, geometry.channels
    channel_block, block = divmod(task, pieces(columns, BLOCK))
    left, right = share(block, BLOCK, columns)
    start, end = share(channel_block, task_channels, channels)
    n, stride, width = span(geometry), channels * BLOCK, right - left
    for channel in range(start, end):
        taps, target = (
            filters + (channel * strides.channel + left),
            out + (block * n * n * stride + channel * BLOCK),
        )
        for i in range(geometry.taps):
            from_taps(
                method,
                workspace + i * n * BLOCK,
                BLOCK,
                taps + i * strides.down,
                strides.across,
                0,
                geometry.taps,
                workspace,
                width,
            )
        for j in range(n):
            from_taps(
                method,
                target + j * stride,
                n * stride,
                workspace + j * BLOCK,
                n * BLOCK,
                0,
                geometry.taps,
                workspace,
                width,
            )


@kernel
def winograd_convolve(
    task: int,
    workspace: Floats,
    x: Floats,
    transformed: Floats,
    bias: Floats,
    geometry: Geometry,
    columns: int,
    task_columns: int,
    task_tiles: int,
    buffers: Buffers,
    routine: Routine,
    operands: Ints,
) -> None:
    """`columns` channels of the output, from x and transformed[blocks, points, channels, BLOCK]."""
    method, size, n = geometry.method, geometry.size, span(geometry)
    tile_block, column_block = divmod(task, pieces(columns, task_columns))
    start, end = share(tile_block, task_tiles, count_tiles(geometry))
    left, right = share(column_block, task_columns, columns)
    rows, a_rows, a_depth = (
        as_words(workspace + buffers.rows),
        as_words(workspace + buffers.a_rows),
        as_words(workspace + buffers.a_depth),
    )
    zeros, halfway = workspace + buffers.zeros, workspace + buffers.halfway
    cells, sums, results = (
        workspace + buffers.cells,
        workspace + buffers.sums,
        workspace + buffers.results,
    )
    cell_stride, sum_stride = (
        task_tiles * BLOCK + WIDEST_VECTOR,
        task_tiles * task_columns + WIDEST_VECTOR,
    )
    zero_span(zeros, BLOCK)
    for tile in range(task_tiles):
        a_rows[tile] = min(tile, end - start - 1) * BLOCK
    for channel in range(BLOCK):
        a_depth[channel] = channel

    for channel in range(0, geometry.channels, BLOCK):
        depth = min(BLOCK, geometry.channels - channel)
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
            for point in range(n * n):
                own = sums + (point * sum_stride + (column - left) * task_tiles)
                b = transformed + (
                    (column * n * n + point * BLOCK) * geometry.channels + channel * BLOCK
                )
                a, width = cells + point * cell_stride, min(BLOCK, right - column)
                multiply_block(
                    own, zeros, channel == 0, a, a_rows, a_depth, b, end - start, width, depth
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
            block = listed_tile(0, rows, height * breadth, column, width, pitch)
            is_first = column == left and tile == start
            evaluate(
                routine, operands, block, results, workspace + buffers.slots, 16 * BLOCK, is_first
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
    weight: Floats,
    first_moment: Floats,
    second_moment: Floats,
    coefficients: Floats,
    decay: float,
) -> None:
    """gradient[parts, taps, taps, channels, filters], each part from its tiles of x and dy."""
    method, n = geometry.method, span(geometry)
    task, filter_block = divmod(task, pieces(geometry.filters, BLOCK))
    part, channel_block = divmod(task, pieces(geometry.channels, BLOCK))
    start, end = share(part, task_tiles, count_tiles(geometry))
    top, bottom = share(channel_block, BLOCK, geometry.channels)
    left, right = share(filter_block, BLOCK, geometry.filters)
    rows, a_rows, a_depth = (
        as_words(workspace + buffers.rows),
        as_words(workspace + buffers.a_rows),
        as_words(workspace + buffers.a_depth),
    )
    zeros, halfway, results = (
        workspace + buffers.zeros,
        workspace + buffers.halfway,
        workspace + buffers.results,
    )
    cells, others, sums = (
        workspace + buffers.cells,
        workspace + buffers.others,
        workspace + buffers.sums,
    )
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

    state = State(weight, first_moment, second_moment, coefficients, decay)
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
