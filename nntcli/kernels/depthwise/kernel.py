"""Depthwise convolution and its filters' gradient, strip by strip.

x is [batch, down.pixels, across.pixels, channels], and the output and dy are [batch, down.windows,
across.windows, filters]. Filters are [down.taps, across.taps, group.channels, filters].
"""

from nntcli.kernels.access import load
from nntcli.kernels.depthwise.combs import (
    Line,
    add_comb_gradient,
    apply_comb,
    fetch_block,
    load_block,
    repeat_block,
    store_block,
)
from nntcli.kernels.depthwise.strips import (
    Filters,
    Placed,
    block_of,
    comb_at,
    fetch_fresh,
    filters_from,
    first_steps,
    offset_in,
    place_combs,
    strip_at,
    unpicked,
    windows_of,
)
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.map.kernel import Tile, evaluate
from nntcli.kernels.matmul.finishing import finish
from nntcli.kernels.movement.kernel import copy_span, zero_span
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_multiples, pieces, share
from nntcli.kernels.update.kernel import State
from nntcli.ops.bytecode import Routine
from nntcli.ops.depthwise import BLOCK_WINDOWS, Buffers, Combs, Division, Group, Strides
from nntcli.ops.window import Slide


@helper
def own_share(task: int, division: Division) -> tuple[int, int, int, int, int]:
    """The task's part, the start and end of its strips, and its first filter and their number."""
    part, block = divmod(task, pieces(division.filters, division.task_filters))
    start, end = share(part, division.task_strips, division.strips)
    left, right = share(block, division.task_filters, division.filters)
    return part, start, end, left, right - left


@helper
def convolve_strip(
    out: Line, x: Floats, weights: Floats, bias: Floats, placed: Placed, filters: Filters
) -> None:
    window = 0
    while out.steps >> window:
        fetch_fresh(placed, window, x, filters)
        sums = repeat_block(load(bias + filters.first, filters.lanes))
        for number in range(placed.length):
            cells, picks, taps = comb_at(placed, number, window, x, weights, filters)
            sums = apply_comb(sums, cells, taps, picks, filters.lanes)
        store_block(block_of(out, window, filters), sums, filters.lanes)
        window += BLOCK_WINDOWS


@helper
def add_strip_gradient(
    sums: Floats, x: Floats, dy: Line, dy_ahead: int, placed: Placed, filters: Filters
) -> None:
    window = 0
    while dy.steps >> window:
        block = block_of(dy, window, filters)
        fetch_fresh(placed, window, x, filters)
        fetch_block(block.start + dy_ahead, block.stride)
        slopes = load_block(block, filters.lanes)
        for number in range(placed.length):
            cells, picks, taps = comb_at(placed, number, window, x, sums, filters)
            add_comb_gradient(taps, cells, slopes, picks, filters.lanes)
        window += BLOCK_WINDOWS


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
    group: Group,
    down: Slide,
    across: Slide,
    combs: Combs,
    division: Division,
    buffers: Buffers,
    routine: Routine,
    operands: Ints,
) -> None:
    """x under the filters, plus bias[filters]: into `plain_out`, or else for the routine."""
    _, start, end, left, width = own_share(task, division)
    results, slots = workspace + buffers.results, workspace + buffers.slots
    pitch, spacing = pieces(width, LANES) * LANES, division.spacing * out_strides.column
    offsets = list_multiples(workspace + buffers.offsets, division.windows, spacing)
    shifts, room = workspace + buffers.bias, workspace + buffers.placed
    zero_span(shifts, pitch)
    if bias:
        copy_span(shifts, bias + left, width)
    for number in range(start, end):
        strip = strip_at(number, division, down, across)
        placed = place_combs(room, combs, strip, x_strides, filter_strides, down, across)
        out, done = Line(results, pitch, first_steps(strip.windows)), 0
        if plain_out:
            out = windows_of(strip, plain_out + left, out_strides)
        while done < width:
            some = filters_from(done, left, width, group)
            if some.picks.is_needed:
                convolve_strip(out, x, filters + left, shifts, placed, some)
            else:
                convolve_strip(out, x, filters + left, shifts, placed, unpicked(some))
            done += some.lanes
        if not plain_out:
            corner = offset_in(out_strides, strip.sample, strip.row, strip.column)
            tile = Tile(0, corner, offsets, spacing, strip.windows, left, width, pitch)
            slot_floats = division.windows * pitch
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
    combs: Combs,
    division: Division,
    buffers: Buffers,
    routine: Routine,
    operands: Ints,
    state: State,
) -> None:
    """A gradient in the filters' shape for each part, from its strips of x and dy."""
    part, start, end, left, width = own_share(task, division)
    sums, room = workspace + buffers.results, workspace + buffers.placed
    pitch, count = pieces(width, LANES) * LANES, down.taps * across.taps * group.channels
    strides = Strides(pitch, across.taps * group.channels * pitch, group.channels * pitch)
    zero_span(sums, count * pitch)
    for number in range(start, end):
        strip, done = strip_at(number, division, down, across), 0
        placed = place_combs(room, combs, strip, x_strides, strides, down, across)
        slopes = windows_of(strip, dy + left, dy_strides)
        ahead = offset_in(dy_strides, 0, strip.rows_ahead, strip.columns_ahead)
        while done < width:
            some = filters_from(done, left, width, group)
            if some.picks.is_needed:
                add_strip_gradient(sums, x, slopes, ahead, placed, some)
            else:
                add_strip_gradient(sums, x, slopes, ahead, placed, unpicked(some))
            done += some.lanes
    offsets = list_multiples(workspace + buffers.offsets, count, division.filters)
    tile = Tile(part, 0, offsets, division.filters, count, left, width, pitch)
    finish(sums, tile, routine, operands, workspace + buffers.slots, count * pitch, True, state)
