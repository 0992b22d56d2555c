"""Convolution in which each channel has one filter of its own, so a vector holds several channels.

There is too little arithmetic to hide a padded copy behind, so the images are read where they lie.
A filter of any shape is cut into combs, and a pass along a row of windows applies three of those.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import gcd
from typing import NamedTuple

from nntcli.ops.axes import Axis, Table, Walk, walk
from nntcli.ops.dividing import TASK_FLOATS, WIDEST_VECTOR, ceil_div, even_share, regions, round_up
from nntcli.ops.map import slot_bytes
from nntcli.ops.op import Input, MaybeInput, Op
from nntcli.ops.product import Product
from nntcli.ops.tensor import View
from nntcli.ops.window import Slide

TEETH = PASS_COMBS = 3
STRIP_FLOATS = 2048  # of results, which stay in the nearest cache from pass to pass
LEAST_STRIP_WINDOWS = 32  # so that loading the taps is a small part of a pass
MOST_TASKS = 32
MOST_FETCHED_FLOATS = 32768  # a longer row would leave the cache before it is used


class Comb(NamedTuple):
    """Up to three taps in a row of a filter, which meet one cell in a strip's next windows."""

    row: int  # of the first of them
    column: int
    step: int
    teeth: int


def combs_of(down: Slide, across: Slide) -> list[Comb]:
    """In whole passes, which combs without teeth fill up."""
    step = across.stride // gcd(across.stride, across.dilation)
    combs = [
        Comb(row, column, step, min(ceil_div(across.taps - column, step), TEETH))
        for row in range(down.taps)
        for column in range(across.taps)
        if column // step % TEETH == 0
    ]
    filler = combs[-1]._replace(teeth=0) if combs else Comb(0, 0, 0, 0)
    return combs + [filler] * (round_up(len(combs) or 1, PASS_COMBS) - len(combs))


class Strides(NamedTuple):
    """Of images or filters whose channels are consecutive."""

    sample: int
    row: int
    column: int


class Division(NamedTuple):
    """A strip is up to `windows` of one row, `spacing` apart so that dilated taps share cells.

    A task takes some strips, and some of the channels.
    """

    windows: int
    spacing: int
    row_strips: int
    strips: int
    task_strips: int
    channels: int
    task_channels: int
    fetches_next_row: bool  # or else the next strip


class Buffers(NamedTuple):
    """Where each piece of a thread's workspace starts, in floats."""

    offsets: int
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
    down: Slide
    across: Slide

    @cached_property
    def combs(self) -> Table:
        return Table(combs_of(self.down, self.across))

    @property
    def passes(self) -> int:
        return len(self.combs) // PASS_COMBS

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    @property
    def rows(self) -> int:
        return self.x.shape[0] * self.down.windows

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.across.windows * self.x.shape[1] * self.taps

    @property
    def x_strides(self) -> Strides:
        return _strides(self.x)

    @property
    def shares_strips(self) -> bool:
        return True

    @cached_property
    def division(self) -> Division:
        channels, length = self.x.shape[1], self.across.windows
        pitch = round_up(channels, WIDEST_VECTOR)
        spacing = self.across.dilation // gcd(self.across.stride, self.across.dilation)
        most_windows = max(STRIP_FLOATS // pitch, LEAST_STRIP_WINDOWS)
        windows = even_share(ceil_div(length, spacing), most_windows)
        whole, rest = divmod(length, windows * spacing)
        row_strips = whole * spacing + min(rest, spacing)
        most_channels = max(STRIP_FLOATS // max(windows, self.taps), WIDEST_VECTOR)
        task_channels = even_share(channels, most_channels, WIDEST_VECTOR)
        work = self.rows * length * pitch * self.passes
        tasks = min(ceil_div(work, TASK_FLOATS // 2), MOST_TASKS)
        parts = ceil_div(tasks, ceil_div(channels, task_channels)) if self.shares_strips else 1
        strips = self.rows * row_strips
        return Division(
            windows=windows,
            spacing=spacing,
            row_strips=row_strips,
            strips=strips,
            task_strips=ceil_div(strips, parts),
            channels=channels,
            task_channels=task_channels,
            fetches_next_row=length * task_channels <= MOST_FETCHED_FLOATS,
        )

    @property
    def parts(self) -> int:
        return ceil_div(self.division.strips, self.division.task_strips)

    @property
    def tasks(self) -> int:
        return self.parts * ceil_div(self.division.channels, self.division.task_channels)

    @property
    def planes(self) -> Walk:
        return walk([Axis(self.parts, (self.out.size,))], 0)

    @property
    def result_rows(self) -> int:
        """The pixels or taps that go through the epilogue together."""
        raise NotImplementedError

    @cached_property
    def buffers(self) -> Buffers:
        width = self.division.task_channels
        results = self.result_rows * width
        slots = slot_bytes(self.routine, results) // 4
        return Buffers(*regions(2 * self.result_rows, width, results, slots))

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.buffers.end


class DepthwiseConvolve(Depthwise, kernel="depthwise_convolve"):
    filters: Input
    bias: MaybeInput

    @property
    def filter_strides(self) -> Strides:
        return _strides(self.filters.transpose(1, 0, 2, 3))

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

    def in_parts(self) -> Iterator[Op]:
        parts = replace(self, is_split=True).parts
        return self.split(parts) if parts > 1 else iter([self])
