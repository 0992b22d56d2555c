"""Where a strip of a depthwise convolution's windows finds its cells and its taps."""

from typing import NamedTuple

from nntcli.kernels.access import as_words
from nntcli.kernels.depthwise.combs import Line, Picks, fetch_block
from nntcli.kernels.language import Floats, Ints, helper
from nntcli.kernels.random import ramp
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces
from nntcli.kernels.vector import floor, splat
from nntcli.ops.depthwise import MOST_STEPS, Comb, Combs, Division, Group, Place, Strides
from nntcli.ops.window import Slide

COMB_WORDS, PLACE_WORDS = len(Comb._fields), len(Place)
CELL, LANE, STEPS, TAP, TEETH = map(int, Place)


class Strip(NamedTuple):
    """Where its first window is, and how many it has."""

    sample: int
    row: int
    column: int
    windows: int
    spacing: int
    rows_ahead: int  # to the strip that is fetched meanwhile
    columns_ahead: int


class Filters(NamedTuple):
    """A vector of them."""

    first: int  # among the task's
    lanes: int
    channel: int  # where their first group starts
    picks: Picks  # of each group's first channel


class Placed(NamedTuple):
    """The combs that meet a row of the image in one strip, once for each channel of a group."""

    words: Ints
    length: int
    cell_stride: int
    tooth_stride: int
    strides: Strides  # of the image
    fresh: int  # the offset of cells that a later strip is the first to read
    fresh_rows: int  # so many are new for each window
    fresh_columns: int


@helper
def offset_in(strides: Strides, sample: int, row: int, column: int) -> int:
    return sample * strides.sample + row * strides.row + column * strides.column


@helper
def first_steps(count: int) -> int:
    """As the bits of a `Line`."""
    return (1 << min(max(count, 0), MOST_STEPS)) - 1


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
def windows_of(strip: Strip, images: Floats, strides: Strides) -> Line:
    start = images + offset_in(strides, strip.sample, strip.row, strip.column)
    return Line(start, strip.spacing * strides.column, first_steps(strip.windows))


@helper
def block_of(windows: Line, window: int, filters: Filters) -> Line:
    start = windows.start + (window * windows.stride + filters.first)
    return Line(start, windows.stride, windows.steps >> window)


@helper
def filters_from(first: int, left: int, width: int, group: Group) -> Filters:
    """As many of a task's as one vector holds, if one vector also holds their cells."""
    lanes = min(width - first, LANES)
    if group.channels == group.filters == 1:
        return Filters(first, lanes, left + first, Picks(lanes < LANES, lanes, ramp(0, 1)))
    number, skipped = divmod(left + first, group.filters)
    groups = min(max(LANES // group.channels, 1), pieces(skipped + lanes, group.filters))
    starts = floor(ramp(skipped, 1) / group.filters) * group.channels
    picks = Picks(True, (groups - 1) * group.channels + 1, starts)
    lanes = min(lanes, groups * group.filters - skipped)
    return Filters(first, lanes, number * group.channels, picks)


@helper
def unpicked(filters: Filters) -> Filters:
    """Those that need no picks, in constants, so that the compiler makes them a loop of its own."""
    return Filters(filters.first, LANES, filters.channel, Picks(False, LANES, splat(0)))


@helper
def place_combs(
    room: Floats, combs: Combs, strip: Strip, x: Strides, taps: Strides, down: Slide, across: Slide
) -> Placed:
    top = strip.row * down.stride - down.padding
    left, step = strip.column * across.stride - across.padding, strip.spacing * across.stride
    words, length = as_words(room), 0
    for number in range(combs.length):
        fields = combs.table + number * COMB_WORDS
        comb = Comb(fields[0], fields[1], fields[2])
        row, column = top + comb.row * down.dilation, left + comb.column * across.dilation
        if not 0 <= row < down.pixels:
            continue
        first, end = pieces(-column, step), pieces(across.pixels - column, step)
        for channel in range(combs.channels):
            # Loads that start where the groups do seldom straddle two cache lines.
            place, lane = words + length * PLACE_WORDS, channel % LANES
            place[CELL] = offset_in(x, strip.sample, row, column) + channel - lane
            place[LANE] = lane
            place[STEPS] = first_steps(end) & ~first_steps(first)
            place[TAP] = offset_in(taps, channel, comb.row, comb.column)
            place[TEETH] = first_steps(comb.teeth)
            length += 1
    bottom = top + (down.taps - 1) * down.dilation + strip.rows_ahead * down.stride
    return Placed(
        words=words,
        length=length,
        cell_stride=step * x.column,
        tooth_stride=combs.step * taps.column,
        strides=x,
        fresh=offset_in(x, strip.sample, bottom, left + strip.columns_ahead * across.stride),
        fresh_rows=min(down.stride, down.taps),
        fresh_columns=min(across.stride, across.taps),
    )


@helper
def comb_at(
    placed: Placed, number: int, window: int, x: Floats, weights: Floats, filters: Filters
) -> tuple[Line, Picks, Line]:
    """Its cells from a window on, how the filters pick among them, and its taps."""
    place, picks = placed.words + number * PLACE_WORDS, filters.picks
    start = x + (place[CELL] + window * placed.cell_stride + filters.channel)
    return (
        Line(start, placed.cell_stride, place[STEPS] >> window),
        Picks(picks.is_needed, picks.span + place[LANE], picks.lanes + place[LANE]),
        Line(weights + (place[TAP] + filters.first), placed.tooth_stride, place[TEETH]),
    )


@helper
def fetch_fresh(placed: Placed, window: int, x: Floats, filters: Filters) -> None:
    """A block takes only a part of each pixel, and the CPU does not see that pattern coming."""
    corner = x + (placed.fresh + window * placed.cell_stride + filters.channel)
    for row in range(placed.fresh_rows):
        for column in range(placed.fresh_columns):
            fetch_block(corner + offset_in(placed.strides, 0, -row, column), placed.cell_stride)
