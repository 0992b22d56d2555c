"""The ops of the depthwise kernels, and how they are divided into tasks.

These convolutions do too little arithmetic to pay for a padded copy, so the kernels read the image
in place and skip what lies in the padding. A vector holds one value for each of several filters.

- A *segment* is part of one row of the output. A task takes some segments and some of the filters.
- A *tile* is eight pixels of a segment, whose sums stay in registers.
- A *run* is up to three taps from one row of a filter. They are chosen so that the next tap reads,
  for one output pixel, the input that this tap reads for the next. So each input is loaded once.
  A filter of any shape is cut into runs, which are applied to a tile one after another.
"""

from enum import IntEnum
from functools import cached_property
from math import gcd
from typing import Any, NamedTuple, TypeVar

from nntcli.kernels.matmul.product import ProductSchedule
from nntcli.kernels.schedule import WIDEST_VECTOR, regions
from nntcli.ops.axes import Table
from nntcli.ops.dividing import ceil_div, even_share
from nntcli.ops.op import Input, MaybeInput
from nntcli.ops.product import Product
from nntcli.ops.tensor import View
from nntcli.ops.window import Slide

TILE_PIXELS = 8
MAX_RUN_TAPS = 3
MASK_BITS = 62  # one word tells which of a segment's inputs lie inside the image
MAX_SEGMENT_PIXELS = (MASK_BITS - MAX_RUN_TAPS) // TILE_PIXELS * TILE_PIXELS

MAX_SHALLOW_CHANNELS = 3  # a matrix product over so few channels is too shallow to be fast
SEGMENT_FLOATS = 2048  # a segment's results wait for the epilogue in the level 1 cache
TASK_WEIGHT_FLOATS = 9216  # every tile reads the task's filters again, so they must stay cached
MAX_TASK_FILTERS = 256
MAX_TASKS = 32
MIN_TASK_WORK = 4608  # vector multiply-adds
MIN_PIXEL_WORK = 9  # even a smaller filter takes about as long as 3x3
MAX_PREFETCHED_FLOATS = 32768  # a longer row would leave the cache before it is used


class Group(NamedTuple):
    """The size of one group of a convolution."""

    channels: int
    filters: int

    @property
    def vector_filters(self) -> int:
        """How many filters a vector computes. Their groups' channels must fit in one vector too."""
        return min(WIDEST_VECTOR // self.channels * self.filters, WIDEST_VECTOR)


def is_narrow(group: Group) -> bool:
    """Whether these kernels are faster for such groups than a matrix product for each."""
    is_shallow = group.channels <= MAX_SHALLOW_CHANNELS and group.filters <= WIDEST_VECTOR
    return is_shallow or group.vector_filters >= 2 * group.filters


class Depthwise(Product):
    x: Input
    group: Group
    down: Slide
    across: Slide

    @property
    def filter_size(self) -> int:
        """The weights of one filter: its taps in all its group's channels."""
        return self.down.taps * self.across.taps * self.group.channels

    @property
    def filter_count(self) -> int:
        """Of all the groups together."""
        return self.x.shape[1] // self.group.channels * self.group.filters

    @property
    def output_rows(self) -> int:
        """Of all the samples together."""
        return self.x.shape[0] * self.down.windows

    @property
    def flops(self) -> int:
        return 2 * self.output_rows * self.across.windows * self.filter_count * self.filter_size


class DepthwiseConvolve(Depthwise, kernel="depthwise_convolve"):
    filters: Input  # [groups, filters, channels, H, W], with the first two consecutive in memory
    bias: MaybeInput = None
    scale: MaybeInput = None


class DepthwiseGradient(Depthwise, kernel="depthwise_gradient"):
    dy: Input


class TapRun(NamedTuple):
    """`taps` taps of a filter, `TapRuns.tap_step` apart, from the one at (row, column) on."""

    row: int
    column: int
    taps: int


class TapRuns(NamedTuple):
    """All the runs of a filter."""

    table: Any  # of TapRun
    length: int
    tap_step: int


class Located(IntEnum):
    """The words of a workspace entry that tells where one run reads, in one segment and channel."""

    X_OFFSET = 0  # of its first vector of inputs
    LANE = 1  # of the channel in that vector
    X_MASK = 2  # a bit for each input that lies inside the image
    TAP_OFFSET = 3  # of its first tap in the filters
    TAP_MASK = 4  # a bit for each of its taps


class Strides(NamedTuple):
    """Of images whose channels are consecutive, or of filters that are consecutive."""

    outer: int  # to the images' next sample, or to the filters' next channel
    row: int
    column: int


class Tiling(NamedTuple):
    """How the output is cut into segments, and those and the filters into tasks."""

    segment_pixels: int  # at most
    spacing: int  # of a segment's pixels. With dilation it is above 1, so that taps share inputs
    row_segments: int
    segments: int
    task_segments: int
    filters: int
    task_filters: int
    prefetches_next_row: bool  # otherwise the next segment of the same row


class Buffers(NamedTuple):
    """Where each piece of a thread's workspace starts, in floats."""

    offsets: int  # of the rows of `results` in the output
    located_runs: int
    bias: int
    results: int
    slots: int  # for the epilogue
    end: int


AnyDepthwise = TypeVar("AnyDepthwise", bound=Depthwise)


class DepthwiseSchedule(ProductSchedule[AnyDepthwise]):
    @property
    def tiling(self) -> Tiling:
        raise NotImplementedError

    @property
    def result_rows(self) -> int:
        """How many pixels, or rows of the gradient, go through the epilogue together."""
        raise NotImplementedError

    @property
    def x_strides(self) -> Strides:
        return _image_strides(self.op.x)

    @property
    def tap_runs(self) -> TapRuns:
        down, across = self.op.down, self.op.across
        step = across.stride // gcd(across.stride, across.dilation)
        table = Table(
            TapRun(row, column, min(ceil_div(across.taps - column, step), MAX_RUN_TAPS))
            for row in range(down.taps)
            for column in range(across.taps)
            if column // step % MAX_RUN_TAPS == 0
        )
        return TapRuns(table, len(table), step)

    @cached_property
    def parallel_tiling(self) -> Tiling:
        """The tiling in which tasks divide both the filters and the segments."""
        op, filters, width = self.op, self.op.filter_count, self.op.across.windows
        cached_filters = max(TASK_WEIGHT_FLOATS // max(op.filter_size, 1), WIDEST_VECTOR)
        task_filters = even_share(filters, min(cached_filters, MAX_TASK_FILTERS), WIDEST_VECTOR)

        spacing = op.across.dilation // gcd(op.across.stride, op.across.dilation)
        max_pixels = min(SEGMENT_FLOATS // task_filters, MAX_SEGMENT_PIXELS)
        segment_pixels = even_share(ceil_div(width, spacing), max_pixels, TILE_PIXELS)
        whole, rest = divmod(width, segment_pixels * spacing)
        row_segments = whole * spacing + min(rest, spacing)
        segments = op.output_rows * row_segments

        vectors = op.output_rows * width * ceil_div(filters, op.group.vector_filters)
        work = vectors * max(op.filter_size, MIN_PIXEL_WORK)
        tasks = min(ceil_div(work, MIN_TASK_WORK), MAX_TASKS)
        parts = ceil_div(tasks, ceil_div(filters, task_filters))
        return Tiling(
            segment_pixels=segment_pixels,
            spacing=spacing,
            row_segments=row_segments,
            segments=segments,
            task_segments=ceil_div(segments, parts),
            filters=filters,
            task_filters=task_filters,
            prefetches_next_row=width * task_filters <= MAX_PREFETCHED_FLOATS,
        )

    @property
    def tasks(self) -> int:
        tiling = self.tiling
        return _count_parts(tiling) * ceil_div(tiling.filters, tiling.task_filters)

    @cached_property
    def buffers(self) -> Buffers:
        width = self.tiling.task_filters
        located_words = len(Located) * self.tap_runs.length * self.op.group.channels
        tables = 2 * self.result_rows, 2 * located_words  # a word takes two floats
        results = self.result_rows * width
        return Buffers(*regions(*tables, width, results, self.epilogue_floats(results)))

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.buffers.end


class DepthwiseConvolveSchedule(DepthwiseSchedule[DepthwiseConvolve], of=DepthwiseConvolve):
    @property
    def tiling(self) -> Tiling:
        return self.parallel_tiling

    @property
    def result_rows(self) -> int:
        return self.tiling.segment_pixels

    @property
    def filter_strides(self) -> Strides:
        return Strides(*self.op.filters.strides[2:])

    @property
    def out_strides(self) -> Strides:
        return _image_strides(self.op.out)


class DepthwiseGradientSchedule(DepthwiseSchedule[DepthwiseGradient], of=DepthwiseGradient):
    """The gradient is a sum over all segments. Tasks divide those only if the op is split."""

    @property
    def tiling(self) -> Tiling:
        tiling = self.parallel_tiling
        return tiling if self.op.is_split else tiling._replace(task_segments=tiling.segments)

    @property
    def wanted_parts(self) -> int:
        return _count_parts(self.parallel_tiling)

    @property
    def result_rows(self) -> int:
        return self.op.filter_size

    @property
    def dy_strides(self) -> Strides:
        return _image_strides(self.op.dy)


def _count_parts(tiling: Tiling) -> int:
    return ceil_div(tiling.segments, tiling.task_segments)


def _image_strides(images: View) -> Strides:
    sample, channel, row, column = images.strides
    assert channel == 1
    return Strides(sample, row, column)
