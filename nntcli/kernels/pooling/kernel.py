"""Pooling. x and dx are [batch, down.pixels, across.pixels, channels]; y, dy and winners are
[batch, down.windows, across.windows, channels]. Padding takes no part in a window."""

from math import inf
from typing import NamedTuple

from nntcli.kernels.access import (
    PREFETCH_FLOATS,
    as_words,
    load,
    load_one,
    prefetch,
    store,
    store_one,
    value_at,
)
from nntcli.kernels.language import Floats, Ints, Vector, helper, kernel
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.reduction.kernel import ROW_BLOCK, accumulate
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces, share
from nntcli.kernels.vector import equal, is_nan, maximum, splat, where
from nntcli.ops.window import Slide


@helper
def covered(slide: Slide, window: int) -> tuple[int, int]:
    """Start and end of the real cells in a window."""
    origin = window * slide.stride - slide.padding
    return max(origin, 0), min(origin + slide.taps, slide.pixels)


@helper
def covering(slide: Slide, cell: int) -> tuple[int, int]:
    """First and end of the windows that hold a cell."""
    place = cell + slide.padding
    first = pieces(max(place - slide.taps + 1, 0), slide.stride)
    return first, min(place // slide.stride + 1, slide.windows)


@helper
def tap_number(slide: Slide, window: int, cell: int) -> int:
    return cell + slide.padding - window * slide.stride


class Window(NamedTuple):
    """Its real cells."""

    corner: Floats
    rows: int
    row_stride: int
    columns: int
    column_stride: int


@helper
def read_cell(window: Window, row: int, column: int, channel: int, lanes: int) -> Vector:
    cell = window.corner + (row * window.row_stride + column * window.column_stride + channel)
    prefetch(cell + PREFETCH_FLOATS)
    return load(cell, lanes)


@helper
def window_sum(window: Window, channel: int, lanes: int) -> Vector:
    total = splat(0)
    for row in range(window.rows):
        for column in range(window.columns):
            total += read_cell(window, row, column, channel, lanes)
    return total


@helper
def window_maximum(
    window: Window, channel: int, lanes: int, row_taps: int
) -> tuple[Vector, Vector]:
    """The maximum, and how many taps after the corner's it first occurs."""
    best, winner, tap, nan = splat(-inf), splat(0), splat(0), splat(0)
    for row in range(window.rows):
        for column in range(window.columns):
            value = read_cell(window, row, column, channel, lanes)
            # NaN is noted apart, so that each maximum waits for nothing but the last one.
            winner, nan = where(value > best, tap, winner), where(is_nan(value), value, nan)
            best, tap = maximum(value, best), tap + 1
        tap += row_taps - window.columns
    return where(is_nan(nan), nan, best), winner


@kernel
def pool(
    task: int,
    y: Floats,
    winners: Floats,
    x: Floats,
    down: Slide,
    across: Slide,
    average: bool,
    gain: float,
    channels: int,
    rows: int,
    task_rows: int,
) -> None:
    """y = the average or the maximum of each window; winners = the tap of its first maximum."""
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        sample, i = divmod(row, down.windows)
        image = x + sample * down.pixels * across.pixels * channels
        top, bottom = covered(down, i)
        for j in range(across.windows):
            left, right = covered(across, j)
            corner = image + (top * across.pixels + left) * channels
            window = Window(corner, bottom - top, across.pixels * channels, right - left, channels)
            each = gain / splat(window.rows * window.columns)
            first_tap = tap_number(down, i, top) * across.taps + tap_number(across, j, left)
            for c in range(0, channels, LANES):
                lanes, at = channels - c, (row * across.windows + j) * channels + c
                if average:
                    store(y + at, window_sum(window, c, lanes) * each, lanes)
                    continue
                best, winner = window_maximum(window, c, lanes, across.taps)
                store(y + at, best, lanes)
                if winners:
                    store(winners + at, winner + first_tap, lanes)


@kernel
def pool_derivative(
    task: int,
    dx: Floats,
    dy: Floats,
    winners: Floats,
    down: Slide,
    across: Slide,
    channels: int,
    rows: int,
    task_rows: int,
) -> None:
    """Each row of cells gathers its shares from the windows that hold it, so tasks never meet."""
    start, end = share(task, task_rows, rows)
    overlaps = down.stride < down.taps or across.stride < across.taps
    for row in range(start, end):
        sample, v = divmod(row, down.pixels)
        cells, (top, bottom) = dx + row * across.pixels * channels, covering(down, v)
        is_whole = top < bottom and not overlaps and across.stride == across.taps
        written = covered(across, across.windows - 1)[1] * channels if is_whole else 0
        zero_span(cells + written, across.pixels * channels - written)
        for i in range(top, bottom):
            (v0, v1), first_tap = covered(down, i), tap_number(down, i, v) * across.taps
            for j in range(across.windows):
                at = ((sample * down.windows + i) * across.windows + j) * channels
                left, right = covered(across, j)
                for c in range(0, channels, LANES):
                    lanes = channels - c
                    incoming, winner = load(dy + (at + c), lanes), splat(0)
                    if winners:
                        winner = load(winners + (at + c), lanes)
                    else:
                        incoming /= (v1 - v0) * (right - left)
                    for u in range(left, right):
                        is_winner = equal(winner, first_tap + tap_number(across, j, u))
                        own = where(is_winner, incoming, 0) if winners else incoming
                        accumulate(cells + (u * channels + c), own, lanes, not overlaps)


@helper
def list_grid(offsets: Ints, rows: int, row_stride: int, columns: int, column_stride: int) -> None:
    for i in range(rows):
        for j in range(columns):
            offsets[i * columns + j] = i * row_stride + j * column_stride


@kernel
def pool_scatter(
    task: int,
    workspace: Floats,
    dx: Floats,
    dy: Floats,
    winners: Floats,
    down: Slide,
    across: Slide,
    channels: int,
) -> None:
    """One sample's dx, by adding each value of dy to its window's winner.

    That is always a real cell: no window is all padding, and `winners` holds its taps exactly.
    """
    pitch, width = across.pixels * channels, across.windows * channels
    taps, corners = as_words(workspace), as_words(workspace) + down.taps * across.taps
    list_grid(taps, down.taps, pitch, across.taps, channels)
    list_grid(corners, across.windows, across.stride * channels, channels, 1)
    image = dx + task * down.pixels * pitch
    zero_span(image, down.pixels * pitch)
    for i in range(down.windows):
        origin = image + ((i * down.stride - down.padding) * pitch - across.padding * channels)
        first = (task * down.windows + i) * width
        for k in range(width):
            cell = origin + (corners[k] + taps[int(value_at(winners + (first + k)))])
            store_one(cell, value_at(cell) + value_at(dy + (first + k)))


@kernel
def global_max(
    task: int, y: Floats, winners: Floats, ties: Floats, x: Floats, pixels: int, channels: int
) -> None:
    """y[batch, channels] = the maximum of x[batch, pixels, channels]; likewise its first pixel
    and how many pixels have it."""
    for top in range(0, pixels, ROW_BLOCK):
        for c in range(0, channels, LANES):
            lanes, at = channels - c, task * channels + c
            best, winner, count = splat(-inf), splat(0), splat(0)
            if top:
                best = load(y + at, lanes)
                winner = load(winners + at, lanes)
                count = load(ties + at, lanes)
            for pixel in range(top, min(top + ROW_BLOCK, pixels)):
                value = load(x + ((task * pixels + pixel) * channels + c), lanes)
                count = where(value > best, 1, where(equal(value, best), count + 1, count))
                winner = where(value > best, pixel, winner)
                best = where(is_nan(value), value, maximum(value, best))
            store(y + at, best, lanes)
            store(winners + at, winner, lanes)
            store(ties + at, count, lanes)


@kernel
def global_max_derivative(
    task: int,
    dx: Floats,
    dy: Floats,
    x: Floats,
    y: Floats,
    winners: Floats,
    ties: Floats,
    pixels: int,
    channels: int,
) -> None:
    """dx[batch, pixels, channels] = dy[batch, channels], split among the pixels where x is y."""
    image = task * pixels * channels
    zero_span(dx + image, pixels * channels)
    for c in range(channels):
        at = task * channels + c
        each, best = load_one(dy + at) / ties[at], value_at(y + at)
        pixel, left = int(winners[at]), int(ties[at])
        while left and pixel < pixels:
            if value_at(x + (image + pixel * channels + c)) == best:
                store_one(dx + (image + pixel * channels + c), each)
                left -= 1
            pixel += 1
