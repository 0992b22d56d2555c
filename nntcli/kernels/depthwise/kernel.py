"""Depthwise convolution and the gradient of its filters. `schedule.py` explains the method.

x        [batch, down.pixels, across.pixels, channels]
out, dy  [batch, down.windows, across.windows, filters]
filters  [down.taps, across.taps, group.channels, filters]
"""

from nntcli.kernels.access import load
from nntcli.kernels.depthwise.schedule import TILE_PIXELS, Buffers, Group, Strides, TapRuns, Tiling
from nntcli.kernels.depthwise.segments import (
    FilterVector,
    LocatedRuns,
    filter_vector,
    locate_runs,
    mask_of_first,
    offset_in,
    pixels_of,
    prefetch_inputs,
    run_operands,
    segment_at,
    tile_at,
    unshuffled,
)
from nntcli.kernels.depthwise.tile import (
    Vectors,
    add_tap_gradients,
    apply_taps,
    fill_tile,
    load_tile,
    prefetch_tile,
    scale_tile,
    store_tile,
)
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.map.kernel import Tile, evaluate
from nntcli.kernels.map.routine import Routine
from nntcli.kernels.matmul.finishing import finish
from nntcli.kernels.movement.kernel import copy_span, zero_span
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_multiples, pieces, share
from nntcli.kernels.update.kernel import State
from nntcli.kernels.vector import splat
from nntcli.ops.window import Slide


@helper
def decode_task(task: int, tiling: Tiling) -> tuple[int, int, int, int, int]:
    """The task's part, the start and end of its segments, its first filter, and how many it has."""
    part, block = divmod(task, pieces(tiling.filters, tiling.task_filters))
    start, end = share(part, tiling.task_segments, tiling.segments)
    left, right = share(block, tiling.task_filters, tiling.filters)
    return part, start, end, left, right - left


@helper
def convolve_segment(
    out: Vectors,
    x: Floats,
    weights: Floats,
    bias: Floats,
    scale: Floats,
    runs: LocatedRuns,
    filters: FilterVector,
) -> None:
    """Computes one segment for one vector of filters, a tile at a time. `scale` may be absent."""
    pixel, first, lanes = 0, filters.first, filters.lanes
    while out.mask >> pixel:
        prefetch_inputs(runs, pixel, x, filters)
        sums = fill_tile(splat(0) if scale else load(bias + first, lanes))
        for number in range(runs.length):
            inputs, shuffle, taps = run_operands(runs, number, pixel, x, weights, filters)
            sums = apply_taps(sums, inputs, taps, shuffle, lanes)
        if scale:
            sums = scale_tile(sums, load(scale + first, lanes), load(bias + first, lanes))
        store_tile(tile_at(out, pixel, filters), sums, lanes)
        pixel += TILE_PIXELS


@helper
def add_segment_gradient(
    sums: Floats, x: Floats, dy: Vectors, dy_ahead: int, runs: LocatedRuns, filters: FilterVector
) -> None:
    """Adds one segment's share of the gradient of one vector of filters to `sums`."""
    pixel = 0
    while dy.mask >> pixel:
        tile = tile_at(dy, pixel, filters)
        prefetch_inputs(runs, pixel, x, filters)
        prefetch_tile(tile.start + dy_ahead, tile.stride)
        derivatives = load_tile(tile, filters.lanes)
        for number in range(runs.length):
            inputs, shuffle, taps = run_operands(runs, number, pixel, x, sums, filters)
            add_tap_gradients(taps, inputs, derivatives, shuffle, filters.lanes)
        pixel += TILE_PIXELS


@kernel
def depthwise_convolve(
    task: int,
    workspace: Floats,
    plain_out: Floats,
    out_strides: Strides,
    x: Floats,
    x_strides: Strides,
    filters: Floats,
    filter_strides: Strides,
    bias: Floats,
    scale: Floats,
    group: Group,
    down: Slide,
    across: Slide,
    tap_runs: TapRuns,
    tiling: Tiling,
    buffers: Buffers,
    routine: Routine,
    operands: Ints,
) -> None:
    """x convolved with the filters, times scale[filters], plus bias[filters].

    The results go straight to `plain_out` if that is given, and otherwise through the epilogue.
    """
    _, start, end, left, width = decode_task(task, tiling)
    results, slots = workspace + buffers.results, workspace + buffers.slots
    pitch, spacing = pieces(width, LANES) * LANES, tiling.spacing * out_strides.column
    offsets = list_multiples(workspace + buffers.offsets, tiling.segment_pixels, spacing)
    task_bias, space = workspace + buffers.bias, workspace + buffers.located_runs
    zero_span(task_bias, pitch)
    if bias:
        copy_span(task_bias, bias + left, width)
    weights, task_scale = filters + left, scale + left if scale else scale
    for number in range(start, end):
        segment = segment_at(number, tiling, down, across)
        runs = locate_runs(space, tap_runs, group, segment, x_strides, filter_strides, down, across)
        out, done = Vectors(results, pitch, mask_of_first(segment.pixels)), 0
        if plain_out:
            out = pixels_of(segment, plain_out + left, out_strides)
        while done < width:
            vector = filter_vector(done, left, width, group)
            if vector.shuffle.is_needed:
                convolve_segment(out, x, weights, task_bias, task_scale, runs, vector)
            else:
                convolve_segment(out, x, weights, task_bias, task_scale, runs, unshuffled(vector))
            done += vector.lanes
        if not plain_out:
            corner = offset_in(out_strides, segment.sample, segment.row, segment.column)
            tile = Tile(0, corner, offsets, spacing, segment.pixels, left, width, pitch)
            slot_floats = tiling.segment_pixels * pitch
            evaluate(routine, operands, tile, results, slots, slot_floats, number == start)


@kernel
def depthwise_gradient(
    task: int,
    workspace: Floats,
    x: Floats,
    x_strides: Strides,
    dy: Floats,
    dy_strides: Strides,
    group: Group,
    down: Slide,
    across: Slide,
    tap_runs: TapRuns,
    tiling: Tiling,
    buffers: Buffers,
    routine: Routine,
    operands: Ints,
    state: State,
) -> None:
    """The gradient of the task's filters, summed over its part of the segments of x and dy."""
    part, start, end, left, width = decode_task(task, tiling)
    sums, space = workspace + buffers.results, workspace + buffers.located_runs
    pitch, taps = pieces(width, LANES) * LANES, down.taps * across.taps * group.channels
    sum_strides = Strides(pitch, across.taps * group.channels * pitch, group.channels * pitch)
    zero_span(sums, taps * pitch)
    for number in range(start, end):
        segment, done = segment_at(number, tiling, down, across), 0
        runs = locate_runs(space, tap_runs, group, segment, x_strides, sum_strides, down, across)
        derivatives = pixels_of(segment, dy + left, dy_strides)
        ahead = offset_in(dy_strides, 0, segment.rows_ahead, segment.columns_ahead)
        while done < width:
            vector = filter_vector(done, left, width, group)
            if vector.shuffle.is_needed:
                add_segment_gradient(sums, x, derivatives, ahead, runs, vector)
            else:
                add_segment_gradient(sums, x, derivatives, ahead, runs, unshuffled(vector))
            done += vector.lanes
    offsets = list_multiples(workspace + buffers.offsets, taps, tiling.filters)
    tile = Tile(part, 0, offsets, tiling.filters, taps, left, width, pitch)
    finish(sums, tile, routine, operands, workspace + buffers.slots, taps * pitch, True, state)
