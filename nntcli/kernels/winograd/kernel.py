"""Winograd convolution and the gradient of its filters. `schedule.py` explains the method.

A tile has n x n points, and transformed tiles are stored as [points, tiles, BLOCK]. A gap of one
vector follows each point's matrix, or they would all compete for the same sets of the cache.
"""

from nntcli.kernels.access import as_words, load, store
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.map.kernel import evaluate, listed_tile
from nntcli.kernels.map.routine import Routine
from nntcli.kernels.matmul.blocking import TILE_ROWS
from nntcli.kernels.matmul.finishing import finish
from nntcli.kernels.matmul.matrices import multiply
from nntcli.kernels.matmul.tile import Gathered, Matrix
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.schedule import WIDEST_VECTOR
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_multiples, pieces, share
from nntcli.kernels.update.kernel import State, prefetch_state
from nntcli.kernels.vector import splat
from nntcli.kernels.winograd.schedule import BLOCK, GRADIENT_TILES, Buffers, FilterStrides, Geometry
from nntcli.kernels.winograd.tiles import (
    count_tiles,
    locate,
    points_across,
    points_at,
    transform_inputs,
    transform_outputs,
    transform_taps,
)
from nntcli.kernels.winograd.transforms import Grid, Scratch, to_outputs, to_taps

STRIP = TILE_ROWS * BLOCK
"""The floats of the gradient that are transformed back together, at each point."""


@helper
def new_scratch(workspace: Floats, buffers: Buffers, geometry: Geometry) -> Scratch:
    """For transforms of up to BLOCK channels."""
    zeros, halfway = workspace + buffers.zeros, workspace + buffers.halfway
    zero_span(zeros, BLOCK)
    return Scratch(geometry.method, points_at(halfway, BLOCK, geometry), zeros)


@helper
def decode_groups(task: int, geometry: Geometry) -> tuple[int, int, int]:
    """The remaining part of the task's number, its first group, and how many groups it has."""
    rest, block = divmod(task, pieces(geometry.groups, geometry.task_groups))
    first, end = share(block, geometry.task_groups, geometry.groups)
    return rest, first, end - first


@helper
def scale_and_shift(
    results: Matrix, scale: Floats, bias: Floats, first: int, rows: int, columns: int
) -> None:
    """results[rows, columns] = results * scale[first:] + bias[first:]. Either may be absent."""
    for j in range(0, columns, LANES):
        factors = load(scale + (first + j), columns - j) if scale else splat(1)
        terms = load(bias + (first + j), columns - j) if bias else splat(0)
        for row in range(rows):
            at = results.start + (row * results.pitch + j)
            store(at, load(at, LANES) * factors + terms, LANES)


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
    scale: Floats,
    geometry: Geometry,
    columns: int,
    task_columns: int,
    task_tiles: int,
    buffers: Buffers,
    routine: Routine,
    operands: Ints,
) -> None:
    """`columns` channels of each group's output, for the task's tiles, through the epilogue.

    x is [batch, height, width, channels]. The weights are either `filters`, which the task
    transforms itself, or `transformed`, as `transform_filters` leaves them.
    """
    size, n = geometry.tile_size, points_across(geometry)
    channels = geometry.channels // geometry.groups
    task, column_block = divmod(task, pieces(columns, task_columns))
    tile_block, first_group, groups = decode_groups(task, geometry)
    start, end = share(tile_block, task_tiles, count_tiles(geometry))
    left, right = share(column_block, task_columns, columns)
    rows = as_words(workspace + buffers.rows)
    inputs, own_filters = workspace + buffers.inputs, workspace + buffers.right_factor
    sums, results = workspace + buffers.sums, workspace + buffers.results
    scratch, slots = new_scratch(workspace, buffers, geometry), workspace + buffers.slots
    input_stride = task_tiles * BLOCK + WIDEST_VECTOR
    sum_stride = task_tiles * task_columns + WIDEST_VECTOR
    a_rows = list_multiples(workspace + buffers.a_rows, task_tiles, BLOCK)
    a_depth = list_multiples(workspace + buffers.a_depth, BLOCK, 1)

    # Transform a block of channels, and add its product at each point to the sums.
    for block in range(pieces(channels, block_channels)):
        channel, last = share(block, block_channels, channels)
        depth, image = last - channel, x + (first_group * channels + channel)
        for tile in range(start, end):
            points = points_at(inputs + (tile - start) * BLOCK, input_stride, geometry)
            transform_inputs(points, image, tile, groups * depth, geometry, scratch)
        for panel in range(pieces(right - left, BLOCK) * groups):
            column, group = left + panel // groups * BLOCK, panel % groups
            width = min(BLOCK, right - column)
            if transformed:
                b_stride = channels * BLOCK
                b = transformed + (column * n * n * channels + channel * BLOCK)
            else:
                b, b_stride = own_filters, block_channels * BLOCK + WIDEST_VECTOR
                source = filters + ((first_group + group) * strides.group + column * strides.filter)
                source = source + channel * strides.channel
                points = points_at(b, b_stride, geometry)
                transform_taps(points, source, strides, depth, width, geometry, scratch, results)
            corner = sums + ((column - left) * task_tiles + group * width)
            for point in range(n * n):
                total = Matrix(corner + point * sum_stride, BLOCK)
                initial = total if block else Matrix(scratch.zeros, 0)
                a = Gathered(inputs + (point * input_stride + group * depth), a_rows, a_depth)
                taps = Matrix(b + point * b_stride, BLOCK)
                multiply(total, initial, a, taps, end - start, width, depth)

    # Transform the sums back to pixels. A tile at the image's edge is cut short.
    for column in range(left, right, BLOCK):
        first, width = first_group * columns + column, groups * min(BLOCK, right - column)
        pitch = pieces(width, LANES) * LANES
        for tile in range(start, end):
            sample, y0, x0 = locate(geometry, tile)
            down, across = min(size, geometry.out_height - y0), min(size, geometry.out_width - x0)
            corner = sums + ((column - left) * task_tiles + (tile - start) * BLOCK)
            pixels = Grid(results, across * pitch, pitch)
            points = points_at(corner, sum_stride, geometry)
            to_outputs(pixels, across, points, (0, n), (0, n), pitch, scratch)
            if scale or bias:
                scale_and_shift(Matrix(results, pitch), scale, bias, first, down * across, width)
            for i in range(down):
                for j in range(across):
                    pixel = (sample * geometry.out_height + y0 + i) * geometry.out_width + x0 + j
                    rows[i * across + j] = pixel * geometry.filters
            outputs = listed_tile(0, rows, down * across, first, width, pitch)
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
    """One block of gradient[parts, taps, taps, channels / groups, filters], from one part's tiles.

    x is [batch, height, width, channels], and dy is [batch, out_height, out_width, filters].
    """
    n, taps = points_across(geometry), geometry.taps
    channels, filters = geometry.channels // geometry.groups, geometry.filters // geometry.groups
    task, filter_block = divmod(task, pieces(filters, BLOCK))
    task, channel_block = divmod(task, pieces(channels, BLOCK))
    part, first_group, groups = decode_groups(task, geometry)
    start, end = share(part, task_tiles, count_tiles(geometry))
    top, bottom = share(channel_block, BLOCK, channels)
    left, right = share(filter_block, BLOCK, filters)
    height, width = bottom - top, right - left
    x, left = x + (first_group * channels + top), first_group * filters + left
    rows = as_words(workspace + buffers.rows)
    inputs, derivatives = workspace + buffers.inputs, workspace + buffers.right_factor
    sums, results = workspace + buffers.sums, workspace + buffers.results
    scratch, slots = new_scratch(workspace, buffers, geometry), workspace + buffers.slots
    stride = GRADIENT_TILES * BLOCK + WIDEST_VECTOR
    sum_stride = pieces(BLOCK, TILE_ROWS) * STRIP + WIDEST_VECTOR
    a_rows = list_multiples(workspace + buffers.a_rows, BLOCK, 1)
    a_depth = list_multiples(workspace + buffers.a_depth, GRADIENT_TILES, BLOCK)

    # At each point, sums[channels, filters] += inputs[tiles, channels].T @ derivatives.
    for first in range(start, end, GRADIENT_TILES):
        depth = min(GRADIENT_TILES, end - first)
        for tile in range(depth):
            points = points_at(inputs + tile * BLOCK, stride, geometry)
            transform_inputs(points, x, first + tile, groups * height, geometry, scratch)
            points = points_at(derivatives + tile * BLOCK, stride, geometry)
            transform_outputs(points, dy + left, first + tile, groups * width, geometry, scratch)
        for point in range(n * n):
            for group in range(groups):
                total = Matrix(sums + (point * sum_stride + group * width), BLOCK)
                initial = total if first > start else Matrix(scratch.zeros, 0)
                a = Gathered(inputs + (point * stride + group * height), a_rows, a_depth)
                b = Matrix(derivatives + (point * stride + group * width), BLOCK)
                multiply(total, initial, a, b, height, width, depth)

    # Transform the sums back to taps, TILE_ROWS channels at a time.
    halfway, width = points_at(scratch.halfway.corner, STRIP, geometry), groups * width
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
