"""Address arithmetic: where a segment of output pixels finds its input pixels and its taps.

`schedule.py` explains segments, tiles and runs of taps.
"""

from typing import NamedTuple

from nntcli.kernels.access import as_words
from nntcli.kernels.depthwise.schedule import (
    MASK_BITS,
    Group,
    Located,
    Strides,
    TapRun,
    TapRuns,
    Tiling,
)
from nntcli.kernels.depthwise.tile import Shuffle, Vectors, prefetch_tile
from nntcli.kernels.language import Floats, Ints, helper
from nntcli.kernels.random import ramp
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces
from nntcli.kernels.vector import floor, splat
from nntcli.ops.window import Slide

RUN_WORDS, LOCATED_WORDS = len(TapRun._fields), len(Located)
X_OFFSET, LANE, X_MASK, TAP_OFFSET, TAP_MASK = map(int, Located)


class Segment(NamedTuple):
    """`pixels` outputs of one row, `spacing` apart, from `column` on."""

    sample: int
    row: int
    column: int
    pixels: int
    spacing: int
    rows_ahead: int  # from it to the segment whose inputs are prefetched meanwhile
    columns_ahead: int


class FilterVector(NamedTuple):
    """The consecutive filters that one vector computes."""

    first: int  # counted from the task's first filter
    lanes: int  # their number
    channel: int  # the first input channel of the first filter's group
    shuffle: Shuffle  # gives each filter the first channel of its group


class LocatedRuns(NamedTuple):
    """What one segment reads: an entry for each run of taps and each channel of a group."""

    entries: Ints  # each has the words that `Located` names
    length: int
    pixel_stride: int  # in x, from one output's input to the next output's
    tap_stride: int  # in the filters, from one tap of a run to the next
    x_strides: Strides
    prefetch_offset: int  # in x, of the pixels that a later segment is the first to read
    prefetch_rows: int  # of those pixels, for each output
    prefetch_columns: int


@helper
def offset_in(strides: Strides, outer: int, row: int, column: int) -> int:
    return outer * strides.outer + row * strides.row + column * strides.column


@helper
def mask_of_first(count: int) -> int:
    """The mask of `Vectors` in which the first `count` exist."""
    return (1 << min(max(count, 0), MASK_BITS)) - 1


@helper
def segment_at(number: int, tiling: Tiling, down: Slide, across: Slide) -> Segment:
    rows, in_row = divmod(number, tiling.row_segments)
    block, phase = divmod(in_row, tiling.spacing)
    column = block * tiling.segment_pixels * tiling.spacing + phase
    pixels = min(pieces(across.windows - column, tiling.spacing), tiling.segment_pixels)
    sample, row = divmod(rows, down.windows)
    ahead = (1, 0) if tiling.prefetches_next_row else (0, pixels * tiling.spacing)
    return Segment(sample, row, column, pixels, tiling.spacing, ahead[0], ahead[1])


@helper
def pixels_of(segment: Segment, images: Floats, strides: Strides) -> Vectors:
    """The segment's pixels in images of the output's shape."""
    start = images + offset_in(strides, segment.sample, segment.row, segment.column)
    return Vectors(start, segment.spacing * strides.column, mask_of_first(segment.pixels))


@helper
def tile_at(pixels: Vectors, first: int, filters: FilterVector) -> Vectors:
    """A segment's pixels from number `first` on, for one vector of filters."""
    start = pixels.start + (first * pixels.stride + filters.first)
    return Vectors(start, pixels.stride, pixels.mask >> first)


@helper
def filter_vector(first: int, left: int, width: int, group: Group) -> FilterVector:
    """The next vector of a task that has `width` filters from number `left` on, and did `first`.

    It takes as many filters as fit in a vector, and whose input channels fit in one too.
    """
    lanes = min(width - first, LANES)
    if group.channels == group.filters == 1:
        return FilterVector(first, lanes, left + first, Shuffle(lanes < LANES, lanes, ramp(0, 1)))
    first_group, skipped = divmod(left + first, group.filters)
    groups = min(max(LANES // group.channels, 1), pieces(skipped + lanes, group.filters))
    sources = floor(ramp(skipped, 1) / group.filters) * group.channels
    shuffle = Shuffle(True, (groups - 1) * group.channels + 1, sources)
    lanes = min(lanes, groups * group.filters - skipped)
    return FilterVector(first, lanes, first_group * group.channels, shuffle)


@helper
def unshuffled(filters: FilterVector) -> FilterVector:
    """A whole vector that needs no shuffle, in constants, so that LLVM gives it a simpler loop."""
    return FilterVector(filters.first, LANES, filters.channel, Shuffle(False, LANES, splat(0)))


@helper
def locate_runs(
    space: Floats,
    runs: TapRuns,
    group: Group,
    segment: Segment,
    x_strides: Strides,
    filter_strides: Strides,
    down: Slide,
    across: Slide,
) -> LocatedRuns:
    """Writes the entries into `space`. Runs whose row lies in the padding get none."""
    top = segment.row * down.stride - down.padding
    left, step = segment.column * across.stride - across.padding, segment.spacing * across.stride
    entries, count = as_words(space), 0
    for number in range(runs.length):
        fields = runs.table + number * RUN_WORDS
        run = TapRun(fields[0], fields[1], fields[2])
        row, column = top + run.row * down.dilation, left + run.column * across.dilation
        if not 0 <= row < down.pixels:
            continue
        first, end = pieces(-column, step), pieces(across.pixels - column, step)
        for channel in range(group.channels):
            # Each load starts where its groups do, and so seldom straddles two cache lines.
            entry, lane = entries + count * LOCATED_WORDS, channel % LANES
            entry[X_OFFSET] = offset_in(x_strides, segment.sample, row, column) + channel - lane
            entry[LANE] = lane
            entry[X_MASK] = mask_of_first(end) & ~mask_of_first(first)
            entry[TAP_OFFSET] = offset_in(filter_strides, channel, run.row, run.column)
            entry[TAP_MASK] = mask_of_first(run.taps)
            count += 1
    bottom = top + (down.taps - 1) * down.dilation + segment.rows_ahead * down.stride
    return LocatedRuns(
        entries=entries,
        length=count,
        pixel_stride=step * x_strides.column,
        tap_stride=runs.tap_step * filter_strides.column,
        x_strides=x_strides,
        prefetch_offset=offset_in(
            x_strides, segment.sample, bottom, left + segment.columns_ahead * across.stride
        ),
        prefetch_rows=min(down.stride, down.taps),
        prefetch_columns=min(across.stride, across.taps),
    )


@helper
def run_operands(
    runs: LocatedRuns, number: int, pixel: int, x: Floats, weights: Floats, filters: FilterVector
) -> tuple[Vectors, Shuffle, Vectors]:
    """For one entry, and the tile that starts at `pixel`: the inputs, their shuffle, the taps."""
    entry, shuffle = runs.entries + number * LOCATED_WORDS, filters.shuffle
    start = x + (entry[X_OFFSET] + pixel * runs.pixel_stride + filters.channel)
    return (
        Vectors(start, runs.pixel_stride, entry[X_MASK] >> pixel),
        Shuffle(shuffle.is_needed, shuffle.channels + entry[LANE], shuffle.sources + entry[LANE]),
        Vectors(weights + (entry[TAP_OFFSET] + filters.first), runs.tap_stride, entry[TAP_MASK]),
    )


@helper
def prefetch_inputs(runs: LocatedRuns, pixel: int, x: Floats, filters: FilterVector) -> None:
    """A tile reads only some channels of each pixel, a pattern that the CPU does not predict."""
    corner = x + (runs.prefetch_offset + pixel * runs.pixel_stride + filters.channel)
    for row in range(runs.prefetch_rows):
        for column in range(runs.prefetch_columns):
            prefetch_tile(corner + offset_in(runs.x_strides, 0, -row, column), runs.pixel_stride)
