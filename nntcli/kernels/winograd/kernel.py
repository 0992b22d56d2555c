"""Winograd convolution; `nntcli.ops.winograd` has the method. A tile has n x n points.

Transformed tiles are kept as [points, tiles, BLOCK]. Each point's matrix starts a vector later than
it could, or all of them would compete for the same sets of the cache.
"""

from nntcli.kernels.access import as_words, load, store
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.map.kernel import evaluate, listed_tile
from nntcli.kernels.matmul.finishing import finish
from nntcli.kernels.matmul.matrices import multiply
from nntcli.kernels.matmul.tile import Gathered, Matrix
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_multiples, pieces, share
from nntcli.kernels.update.kernel import State, prefetch_state
from nntcli.kernels.winograd.lines import Grid, Scratch, to_outputs, to_taps
from nntcli.kernels.winograd.transforms import (
    count_tiles,
    locate,
    points_at,
    span,
    transform_cells,
    transform_outputs,
    transform_taps,
)
from nntcli.ops.blocking import TILE_ROWS
from nntcli.ops.bytecode import Routine
from nntcli.ops.dividing import WIDEST_VECTOR
from nntcli.ops.winograd import BLOCK, GRADIENT_TILES, Buffers, FilterStrides, Geometry

STRIP = TILE_ROWS * BLOCK


@helper
def matrices(workspace: Floats, buffers: Buffers) -> tuple[Floats, Floats, Floats, Floats]:
    cells, others = workspace + buffers.cells, workspace + buffers.others
    return cells, others, workspace + buffers.sums, workspace + buffers.results


@helper
def cleared_scratch(workspace: Floats, buffers: Buffers, geometry: Geometry) -> Scratch:
    zeros, halfway = workspace + buffers.zeros, workspace + buffers.halfway
    zero_span(zeros, BLOCK)
    return Scratch(geometry.method, points_at(halfway, BLOCK, geometry), zeros)


@helper
def own_groups(task: int, geometry: Geometry) -> tuple[int, int, int]:
    """What else the task's number tells; its first group; and how many it takes."""
    rest, bundle = divmod(task, pieces(geometry.groups, geometry.members))
    first, end = share(bundle, geometry.members, geometry.groups)
    return rest, first, end - first


@helper
def add_bias(results: Matrix, bias: Floats, rows: int, columns: int) -> None:
    for j in range(0, columns, LANES):
        shift = load(bias + j, columns - j)
        for row in range(rows):
            at = results.start + (row * results.pitch + j)
            store(at, load(at, LANES) + shift, LANES)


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
    """`columns` channels of each group's output, from x and `filters` or `transformed`."""
    size, n, channels = geometry.size, span(geometry), geometry.channels // geometry.groups
    task, column_block = divmod(task, pieces(columns, task_columns))
    tile_block, group, members = own_groups(task, geometry)
    start, end = share(tile_block, task_tiles, count_tiles(geometry))
    left, right = share(column_block, task_columns, columns)
    rows = as_words(workspace + buffers.rows)
    cells, others, sums, results = matrices(workspace, buffers)
    scratch, slots = cleared_scratch(workspace, buffers, geometry), workspace + buffers.slots
    cell_stride = task_tiles * BLOCK + WIDEST_VECTOR
    sum_stride = task_tiles * task_columns + WIDEST_VECTOR
    a_rows = list_multiples(workspace + buffers.a_rows, task_tiles, BLOCK)
    a_depth = list_multiples(workspace + buffers.a_depth, BLOCK, 1)

    for block in range(pieces(channels, block_channels)):
        channel, last = share(block, block_channels, channels)
        depth, image = last - channel, x + (group * channels + channel)
        for tile in range(start, end):
            points = points_at(cells + (tile - start) * BLOCK, cell_stride, geometry)
            transform_cells(points, image, tile, members * depth, geometry, scratch)
        for panel in range(pieces(right - left, BLOCK) * members):
            column, member = left + panel // members * BLOCK, panel % members
            width = min(BLOCK, right - column)
            if transformed:
                b_stride = channels * BLOCK
                b = transformed + (column * n * n * channels + channel * BLOCK)
            else:
                b, b_stride = others, block_channels * BLOCK + WIDEST_VECTOR
                source = filters + ((group + member) * strides.group + column * strides.filter)
                source = source + channel * strides.channel
                points = points_at(b, b_stride, geometry)
                transform_taps(points, source, strides, depth, width, geometry, scratch, results)
            corner = sums + ((column - left) * task_tiles + member * width)
            for point in range(n * n):
                own = Matrix(corner + point * sum_stride, BLOCK)
                before = own if block else Matrix(scratch.zeros, 0)
                a = Gathered(cells + (point * cell_stride + member * depth), a_rows, a_depth)
                taps = Matrix(b + point * b_stride, BLOCK)
                multiply(own, before, a, taps, end - start, width, depth)

    for column in range(left, right, BLOCK):
        first, width = group * columns + column, members * min(BLOCK, right - column)
        pitch = pieces(width, LANES) * LANES
        for tile in range(start, end):
            sample, y, z = locate(geometry, tile)
            height, breadth = min(size, geometry.out_height - y), min(size, geometry.out_width - z)
            corner = sums + ((column - left) * task_tiles + (tile - start) * BLOCK)
            pixels = Grid(results, breadth * pitch, pitch)
            points = points_at(corner, sum_stride, geometry)
            to_outputs(pixels, breadth, points, (0, n), (0, n), pitch, scratch)
            if bias:
                add_bias(Matrix(results, pitch), bias + first, height * breadth, width)
            for i in range(height):
                for j in range(breadth):
                    pixel = (sample * geometry.out_height + y + i) * geometry.out_width + z + j
                    rows[i * breadth + j] = pixel * geometry.filters
            outputs = listed_tile(0, rows, height * breadth, first, width, pitch)
            is_first = column == left and tile == start
            evaluate(routine, operands, outputs, results, slots, size * size * BLOCK, is_first)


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
    """gradient[parts, taps, taps, a group's channels, filters], each part from its tiles."""
    n, taps = span(geometry), geometry.taps
    channels, filters = geometry.channels // geometry.groups, geometry.filters // geometry.groups
    task, filter_block = divmod(task, pieces(filters, BLOCK))
    task, channel_block = divmod(task, pieces(channels, BLOCK))
    part, group, members = own_groups(task, geometry)
    start, end = share(part, task_tiles, count_tiles(geometry))
    top, bottom = share(channel_block, BLOCK, channels)
    left, right = share(filter_block, BLOCK, filters)
    height, width = bottom - top, right - left
    x, left = x + (group * channels + top), group * filters + left
    rows = as_words(workspace + buffers.rows)
    cells, others, sums, results = matrices(workspace, buffers)
    scratch, slots = cleared_scratch(workspace, buffers, geometry), workspace + buffers.slots
    stride = GRADIENT_TILES * BLOCK + WIDEST_VECTOR
    sum_stride = pieces(BLOCK, TILE_ROWS) * STRIP + WIDEST_VECTOR
    a_rows = list_multiples(workspace + buffers.a_rows, BLOCK, 1)
    a_depth = list_multiples(workspace + buffers.a_depth, GRADIENT_TILES, BLOCK)

    for first in range(start, end, GRADIENT_TILES):
        depth = min(GRADIENT_TILES, end - first)
        for tile in range(depth):
            points = points_at(cells + tile * BLOCK, stride, geometry)
            transform_cells(points, x, first + tile, members * height, geometry, scratch)
            points = points_at(others + tile * BLOCK, stride, geometry)
            transform_outputs(points, dy + left, first + tile, members * width, geometry, scratch)
        for point in range(n * n):
            for member in range(members):
                own = Matrix(sums + (point * sum_stride + member * width), BLOCK)
                before = own if first > start else Matrix(scratch.zeros, 0)
                a = Gathered(cells + (point * stride + member * height), a_rows, a_depth)
                b = Matrix(others + (point * stride + member * width), BLOCK)
                multiply(own, before, a, b, height, width, depth)

    halfway, width = points_at(scratch.halfway.corner, STRIP, geometry), members * width
    scratch = Scratch(scratch.method, halfway, scratch.zeros)
    for channel in range(top, bottom, TILE_ROWS):
        height = min(TILE_ROWS, bottom - channel)
        points = points_at(sums + (channel - top) * BLOCK, sum_stride, geometry)
        to_taps(Grid(results, taps * STRIP, STRIP), taps, points, (0, n), (0, n), STRIP, scratch)
        for tap in range(taps * taps):
            for row in range(height):
                rows[row] = (tap * channels + channel + row) * geometry.filters
                if state.weight:
                    prefetch_state(state, rows[row] + TILE_ROWS * geometry.filters + left, width)
            block = listed_tile(part, rows, height, left, width, BLOCK)
            is_first = channel == top and tap == 0
            finish(results + tap * STRIP, block, routine, operands, slots, STRIP, is_first, state)
