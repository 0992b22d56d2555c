"""Depthwise convolution and its filters' gradient, strip by strip.

x is [batch, down.cells, across.cells, channels], and the output and dy are [batch, down.windows,
across.windows, channels]. Filters are [down.taps, across.taps, channels].
"""

from typing import NamedTuple

from nntcli.kernels.combs import Channels, Line, Lines, convolve_pass, gradient_pass
from nntcli.kernels.finishing import finish
from nntcli.kernels.formulas import Tile, evaluate
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.movement import copy_span, zero_span
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_multiples, pieces, share
from nntcli.kernels.update import State
from nntcli.ops.bytecode import Routine
from nntcli.ops.depthwise import PASS_COMBS, Buffers, Comb, Division, Strides
from nntcli.ops.window import Slide

COMB_WORDS = len(Comb._fields)


class Strip(NamedTuple):
    """Where its first window is, and how many it has."""

    sample: int
    row: int
    column: int
    windows: int
    spacing: int
    rows_ahead: int  # to the strip that is fetched meanwhile
    columns_ahead: int


@helper
def own_share(task: int, division: Division) -> tuple[int, int, int, int, int]:
    """The task's part, the start and end of its strips, and its first channel and their number."""
    part, block = divmod(task, pieces(division.channels, division.task_channels))
    start, end = share(part, division.task_strips, division.strips)
    left, right = share(block, division.task_channels, division.channels)
    return part, start, end, left, right - left


@helper
def strip_at(number: int, division: Division, down: Slide, across: Slide) -> Strip:
    rows, in_row = divmod(number, division.row_strips)
    block, phase = divmod(in_row, division.spacing)
    column = block * division.windows * division.spacing + phase
    windows = min(pieces(across.windows - column, division.spacing), division.windows)
    sample, row = divmod(rows, down.windows)
    ahead = (1, 0) if division.fetches_next_row else (0, windows * division.spacing)
    return Strip(sample, row, column, windows, division.spacing, ahead[0], ahead[1])


@helper
def offset_in(strides: Strides, sample: int, row: int, column: int) -> int:
    return sample * strides.sample + row * strides.row + column * strides.column


@helper
def windows_of(strip: Strip, images: Floats, strides: Strides) -> Line:
    start = images + offset_in(strides, strip.sample, strip.row, strip.column)
    ahead = offset_in(strides, 0, strip.rows_ahead, strip.columns_ahead)
    return Line(start, strip.spacing * strides.column, 0, strip.windows, ahead)


@helper
def cells_under(
    comb: Comb, strip: Strip, x: Floats, strides: Strides, down: Slide, across: Slide
) -> Line:
    row = strip.row * down.stride + comb.row * down.dilation - down.before
    column = strip.column * across.stride + comb.column * across.dilation - across.before
    step = strip.spacing * across.stride
    first = pieces(-column, step)
    end = pieces(across.cells - column, step) if 0 <= row < down.cells else first
    start = x + offset_in(strides, strip.sample, row, column)
    ahead = offset_in(
        strides, 0, strip.rows_ahead * down.stride, strip.columns_ahead * across.stride
    )
    return Line(start, step * strides.column, first, end, ahead)


@helper
def taps_of(comb: Comb, filters: Floats, strides: Strides) -> Line:
    start = filters + offset_in(strides, 0, comb.row, comb.column)
    return Line(start, comb.step * strides.column, 0, comb.teeth, 0)


@helper
def comb_at(combs: Ints, number: int) -> Comb:
    words = combs + number * COMB_WORDS
    return Comb(words[0], words[1], words[2], words[3])


@helper
def lines_of_pass(
    number: int,
    combs: Ints,
    strip: Strip,
    x: Floats,
    x_strides: Strides,
    filters: Floats,
    strides: Strides,
    down: Slide,
    across: Slide,
) -> tuple[Lines, Lines]:
    """The cells and the taps."""
    first = number * PASS_COMBS
    a, b, c = comb_at(combs, first), comb_at(combs, first + 1), comb_at(combs, first + 2)
    cells = (
        cells_under(a, strip, x, x_strides, down, across),
        cells_under(b, strip, x, x_strides, down, across),
        cells_under(c, strip, x, x_strides, down, across),
    )
    taps = taps_of(a, filters, strides), taps_of(b, filters, strides), taps_of(c, filters, strides)
    return cells, taps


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
    down: Slide,
    across: Slide,
    combs: Ints,
    passes: int,
    division: Division,
    buffers: Buffers,
    routine: Routine,
    operands: Ints,
) -> None:
    """x under the filters, plus bias[channels]: into `plain_out`, or else for the routine."""
    _, start, end, left, width = own_share(task, division)
    results, slots = workspace + buffers.results, workspace + buffers.slots
    pitch, spacing = pieces(width, LANES) * LANES, division.spacing * out_strides.column
    offsets = list_multiples(workspace + buffers.offsets, division.windows, spacing)
    shifts = workspace + buffers.bias
    zero_span(shifts, pitch)
    if bias:
        copy_span(shifts, bias + left, width)
    x, filters = x + left, filters + left
    for number in range(start, end):
        strip = strip_at(number, division, down, across)
        initial, out = (
            Line(shifts, 0, 0, strip.windows, 0),
            Line(results, pitch, 0, strip.windows, 0),
        )
        if plain_out:
            out = windows_of(strip, plain_out + left, out_strides)
        for each in range(passes):
            cells, taps = lines_of_pass(
                each, combs, strip, x, x_strides, filters, filter_strides, down, across
            )
            for channel in range(0, width, LANES):
                if width - channel >= LANES:  # a loop of its own, without masks
                    convolve_pass(out, initial, cells, taps, Channels(channel, LANES))
                else:
                    convolve_pass(out, initial, cells, taps, Channels(channel, width - channel))
            initial = out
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
    down: Slide,
    across: Slide,
    combs: Ints,
    passes: int,
    division: Division,
    buffers: Buffers,
    routine: Routine,
    operands: Ints,
    state: State,
) -> None:
    """gradient[parts, down.taps, across.taps, channels], each part from its strips of x and dy."""
    part, start, end, left, width = own_share(task, division)
    sums = workspace + buffers.results
    pitch, count = pieces(width, LANES) * LANES, down.taps * across.taps
    strides = Strides(0, across.taps * pitch, pitch)
    zero_span(sums, count * pitch)
    for number in range(start, end):
        strip = strip_at(number, division, down, across)
        slopes = windows_of(strip, dy + left, dy_strides)
        for each in range(passes):
            cells, taps = lines_of_pass(
                each, combs, strip, x + left, x_strides, sums, strides, down, across
            )
            for channel in range(0, width, LANES):
                if width - channel >= LANES:
                    gradient_pass(taps, cells, slopes, Channels(channel, LANES))
                else:
                    gradient_pass(taps, cells, slopes, Channels(channel, width - channel))
    offsets = list_multiples(workspace + buffers.offsets, count, division.channels)
    tile = Tile(part, 0, offsets, division.channels, count, left, width, pitch)
    finish(sums, tile, routine, operands, workspace + buffers.slots, count * pitch, True, state)
