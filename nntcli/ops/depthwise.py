"""Convolution that is depthwise, or in groups so narrow that a vector holds several.

There is too little arithmetic to hide a padded copy behind, so the images are read where they lie.
A filter of any shape is cut into combs, and each is applied to a block of windows in turn.
"""

from dataclasses import replace
from enum import IntEnum
from functools import cached_property
from math import gcd
from typing import Any, NamedTuple

from nntcli.ops.axes import Table
from nntcli.ops.dividing import WIDEST_VECTOR, ceil_div, even_share, regions
from nntcli.ops.map import slot_bytes
from nntcli.ops.op import Input, MaybeInput
from nntcli.ops.product import Product
from nntcli.ops.tensor import View
from nntcli.ops.window import Slide

TEETH = 3
BLOCK_WINDOWS = 8
MOST_STEPS = 62  # along a strip: each is a bit of a word
MOST_STRIP_WINDOWS = (MOST_STEPS - TEETH) // BLOCK_WINDOWS * BLOCK_WINDOWS
STRIP_FLOATS = 2048  # of results, which wait in the nearest cache for the epilogue
TAP_FLOATS = 9216  # of a task's filters, which each block reads again
MOST_TASK_FILTERS = 256
MOST_TASKS = 32
TASK_PRODUCTS = 4608  # of vectors
MOST_FETCHED_FLOATS = 32768  # a longer row would leave the cache before it is used


class Group(NamedTuple):
    channels: int
    filters: int

    @property
    def lanes(self) -> int:
        """The filters in a vector, whose cells must lie in one vector too; or else 0."""
        return min(WIDEST_VECTOR // self.channels * self.filters, WIDEST_VECTOR)


class Comb(NamedTuple):
    """Up to three taps in a row of a filter, which meet one cell in a strip's next windows."""

    row: int  # of the first of them
    column: int
    teeth: int


class Combs(NamedTuple):
    table: Any
    length: int
    step: int  # from one tap of a comb to the next
    channels: int  # each of which has its own taps


class Place(IntEnum):
    """The words in which the kernel notes where a comb lies in a strip, for one channel."""

    CELL = 0  # the offset of its first vector of cells
    LANE = 1  # of the channel in that
    STEPS = 2  # a bit for each cell that is inside the image
    TAP = 3  # the offset of its first tap
    TEETH = 4  # a bit for each


class Strides(NamedTuple):
    """Of images whose channels are consecutive; or of filters, with a channel for a sample."""

    sample: int
    row: int
    column: int


class Division(NamedTuple):
    """A strip is up to `windows` of one row, `spacing` apart so that dilated taps share cells.

    A task takes some strips, and some of the filters.
    """

    windows: int
    spacing: int
    row_strips: int
    strips: int
    task_strips: int
    filters: int
    task_filters: int
    fetches_next_row: bool  # or else the next strip


class Buffers(NamedTuple):
    """Where each piece of a thread's workspace starts, in floats."""

    offsets: int
    placed: int
    bias: int
    results: int
    slots: int
    end: int


def _strides(images: View) -> Strides:
    sample, channel, row, column = images.strides
    assert channel == 1
    return Strides(sample, row, column)


class Depthwise(Product):
    x: Input
    group: Group
    down: Slide
    across: Slide

    @property
    def combs(self) -> Combs:
        taps, stride = self.across.taps, self.across.stride
        step = stride // gcd(stride, self.across.dilation)
        table = Table(
            Comb(row, column, min(ceil_div(taps - column, step), TEETH))
            for row in range(self.down.taps)
            for column in range(taps)
            if column // step % TEETH == 0
        )
        return Combs(table, len(table), step, self.group.channels)

    @property
    def taps(self) -> int:
        """Of a filter, in all its channels."""
        return self.down.taps * self.across.taps * self.group.channels

    @property
    def columns(self) -> int:
        """All the groups' filters."""
        return self.x.shape[1] // self.group.channels * self.group.filters

    @property
    def rows(self) -> int:
        return self.x.shape[0] * self.down.windows

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.across.windows * self.columns * self.taps

    @property
    def x_strides(self) -> Strides:
        return _strides(self.x)

    @property
    def shares_strips(self) -> bool:
        return True

    @cached_property
    def division(self) -> Division:
        most_filters = min(max(TAP_FLOATS // max(self.taps, 1), WIDEST_VECTOR), MOST_TASK_FILTERS)
        task_filters = even_share(self.columns, most_filters, WIDEST_VECTOR)
        length = self.across.windows
        spacing = self.across.dilation // gcd(self.across.stride, self.across.dilation)
        most_windows = min(STRIP_FLOATS // task_filters, MOST_STRIP_WINDOWS)
        windows = even_share(ceil_div(length, spacing), most_windows, BLOCK_WINDOWS)
        whole, rest = divmod(length, windows * spacing)
        row_strips = whole * spacing + min(rest, spacing)
        vectors = self.rows * length * ceil_div(self.columns, self.group.lanes)
        tasks = min(ceil_div(vectors * max(self.taps, TEETH**2), TASK_PRODUCTS), MOST_TASKS)
        parts = ceil_div(tasks, ceil_div(self.columns, task_filters)) if self.shares_strips else 1
        strips = self.rows * row_strips
        return Division(
            windows=windows,
            spacing=spacing,
            row_strips=row_strips,
            strips=strips,
            task_strips=ceil_div(strips, parts),
            filters=self.columns,
            task_filters=task_filters,
            fetches_next_row=length * task_filters <= MOST_FETCHED_FLOATS,
        )

    @property
    def parts(self) -> int:
        return ceil_div(self.division.strips, self.division.task_strips)

    @property
    def tasks(self) -> int:
        return self.parts * ceil_div(self.columns, self.division.task_filters)

    @property
    def result_rows(self) -> int:
        """The pixels or taps that go through the epilogue together."""
        raise NotImplementedError

    @cached_property
    def buffers(self) -> Buffers:
        width = self.division.task_filters
        placed = len(Place) * self.combs.length * self.group.channels
        results = self.result_rows * width
        slots = slot_bytes(self.routine, results) // 4
        return Buffers(*regions(2 * self.result_rows, 2 * placed, width, results, slots))

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.buffers.end


class DepthwiseConvolve(Depthwise, kernel="depthwise_convolve"):
    filters: Input  # [groups, F, C, H, W], of which the first two run on together
    bias: MaybeInput

    @property
    def filter_strides(self) -> Strides:
        return Strides(*self.filters.strides[2:])

    @property
    def out_strides(self) -> Strides:
        return _strides(self.out)

    @property
    def result_rows(self) -> int:
        return self.division.windows


class DepthwiseGradient(Depthwise, kernel="depthwise_gradient"):
    dy: Input

    @property
    def dy_strides(self) -> Strides:
        return _strides(self.dy)

    @property
    def shares_strips(self) -> bool:
        return self.is_split

    @property
    def result_rows(self) -> int:
        return self.taps

    @property
    def wanted_parts(self) -> int:
        return replace(self, is_split=True).parts
