"""Pooling and its derivatives. Padding takes no part in a window.

x, dx          [batch, down.pixels, across.pixels, channels]
y, dy, argmax  [batch, down.windows, across.windows, channels]
"""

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
from nntcli.kernels.language import Floats, Vector, helper, kernel
from nntcli.kernels.movement.kernel import copy_span, zero_span
from nntcli.kernels.reduction.kernel import ROW_BLOCK, accumulate
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_offsets, pieces, share
from nntcli.kernels.vector import equal, is_nan, maximum, splat, where
from nntcli.ops.axes import Walk
from nntcli.ops.window import Slide


@helper
def pixels_in(slide: Slide, window: int) -> tuple[int, int]:
    """Start and end of the image's pixels in a window, along one axis."""
    origin = window * slide.stride - slide.padding
    return max(origin, 0), min(origin + slide.taps, slide.pixels)


@helper
def windows_over(slide: Slide, pixel: int) -> tuple[int, int]:
    """Start and end of the windows that hold a pixel, along one axis."""
    position = pixel + slide.padding
    first = pieces(max(position - slide.taps + 1, 0), slide.stride)
    return first, min(position // slide.stride + 1, slide.windows)


@helper
def tap_number(slide: Slide, window: int, pixel: int) -> int:
    """Which tap of the window lies on the pixel, along one axis."""
    return pixel + slide.padding - window * slide.stride


class Window(NamedTuple):
    """The part of a window that lies inside the image."""

    corner: Floats
    rows: int
    row_stride: int
    columns: int
    column_stride: int


@helper
def load_pixel(window: Window, row: int, column: int, channel: int, lanes: int) -> Vector:
    pixel = window.corner + (row * window.row_stride + column * window.column_stride + channel)
    prefetch(pixel + PREFETCH_FLOATS)
    return load(pixel, lanes)


@helper
def window_sum(window: Window, channel: int, lanes: int) -> Vector:
    total = splat(0)
    for row in range(window.rows):
        for column in range(window.columns):
            total += load_pixel(window, row, column, channel, lanes)
    return total


@helper
def window_maximum(
    window: Window, channel: int, lanes: int, row_taps: int
) -> tuple[Vector, Vector]:
    """The maximum, and the tap where it first occurs, counted from the tap at `window.corner`."""
    best, best_tap, tap, nan = splat(-inf), splat(0), splat(0), splat(0)
    for row in range(window.rows):
        for column in range(window.columns):
            value = load_pixel(window, row, column, channel, lanes)
            # NaN is tracked separately, which keeps it out of the maximum's dependency chain.
            best_tap, nan = where(value > best, tap, best_tap), where(is_nan(value), value, nan)
            best, tap = maximum(value, best), tap + 1
        tap += row_taps - window.columns
    return where(is_nan(nan), nan, best), best_tap


@kernel
def pool(
    task: int,
    y: Floats,
    argmax: Floats,
    x: Floats,
    down: Slide,
    across: Slide,
    average: bool,
    gain: float,
    channels: int,
    rows: int,
    task_rows: int,
) -> None:
    """y = the average or the maximum of each window; argmax = the tap of its first maximum."""
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        sample, i = divmod(row, down.windows)
        image = x + sample * down.pixels * across.pixels * channels
        top, bottom = pixels_in(down, i)
        for j in range(across.windows):
            left, right = pixels_in(across, j)
            corner = image + (top * across.pixels + left) * channels
            window = Window(corner, bottom - top, across.pixels * channels, right - left, channels)
            scale = gain / splat(window.rows * window.columns)
            first_tap = tap_number(down, i, top) * across.taps + tap_number(across, j, left)
            for c in range(0, channels, LANES):
                lanes, at = channels - c, (row * across.windows + j) * channels + c
                if average:
                    store(y + at, window_sum(window, c, lanes) * scale, lanes)
                    continue
                best, best_tap = window_maximum(window, c, lanes, across.taps)
                store(y + at, best, lanes)
                if argmax:
                    store(argmax + at, best_tap + first_tap, lanes)


@helper
def gather_row(
    out: Floats, row: int, dy: Floats, argmax: Floats, down: Slide, across: Slide, channels: int
) -> None:
    """out[across.pixels, channels] = that row of dx, counted through all the samples."""
    overlaps = down.stride < down.taps or across.stride < across.taps
    sample, image_row = divmod(row, down.pixels)
    top, bottom = windows_over(down, image_row)
    # Where the windows tile the row exactly, each pixel is stored once and needs no zeroing.
    is_tiled = top < bottom and not overlaps and across.stride == across.taps
    written = pixels_in(across, across.windows - 1)[1] * channels if is_tiled else 0
    zero_span(out + written, across.pixels * channels - written)
    for i in range(top, bottom):
        first_row, end_row = pixels_in(down, i)
        first_tap = tap_number(down, i, image_row) * across.taps
        for j in range(across.windows):
            at = ((sample * down.windows + i) * across.windows + j) * channels
            left, right = pixels_in(across, j)
            for c in range(0, channels, LANES):
                lanes = channels - c
                incoming, best_tap = load(dy + (at + c), lanes), splat(0)
                if argmax:
                    best_tap = load(argmax + (at + c), lanes)
                else:
                    incoming /= (end_row - first_row) * (right - left)
                for column in range(left, right):
                    is_maximum = equal(best_tap, first_tap + tap_number(across, j, column))
                    part = where(is_maximum, incoming, 0) if argmax else incoming
                    accumulate(out + (column * channels + c), part, lanes, not overlaps)


@kernel
def pool_derivative(
    task: int,
    workspace: Floats,
    dx: Floats,
    dy: Floats,
    argmax: Floats,
    down: Slide,
    across: Slide,
    channels: int,
    rows: int,
    task_rows: int,
    sums_in_workspace: bool,
) -> None:
    """Each row of dx gathers from the windows that hold it, so no two tasks write one pixel."""
    start, end = share(task, task_rows, rows)
    pitch = across.pixels * channels
    for row in range(start, end):
        if sums_in_workspace:
            gather_row(workspace, row, dy, argmax, down, across, channels)
            copy_span(dx + row * pitch, workspace, pitch)
        else:
            gather_row(dx + row * pitch, row, dy, argmax, down, across, channels)


@kernel
def pool_scatter(
    task: int,
    workspace: Floats,
    dx: Floats,
    dy: Floats,
    argmax: Floats,
    down: Slide,
    across: Slide,
    channels: int,
    tap_walk: Walk,
    window_walk: Walk,
) -> None:
    """One sample's dx, by adding each value of dy at its window's `argmax`.

    That always lies inside the image: no window is all padding, and `argmax` is stored exactly.
    """
    pitch, width = across.pixels * channels, across.windows * channels
    taps, corners = as_words(workspace), as_words(workspace) + down.taps * across.taps
    list_offsets(taps, tap_walk, 0, down.taps * across.taps)
    list_offsets(corners, window_walk, 0, width)
    image = dx + task * down.pixels * pitch
    zero_span(image, down.pixels * pitch)
    for i in range(down.windows):
        origin = image + ((i * down.stride - down.padding) * pitch - across.padding * channels)
        first = (task * down.windows + i) * width
        for k in range(width):
            target = origin + (corners[k] + taps[int(value_at(argmax + (first + k)))])
            store_one(target, value_at(target) + value_at(dy + (first + k)))


@kernel
def global_max(
    task: int, y: Floats, argmax: Floats, ties: Floats, x: Floats, pixels: int, channels: int
) -> None:
    """y[batch, channels] = the maximum of x[batch, pixels, channels], for one sample.

    `argmax` and `ties` have y's shape: the first pixel with the maximum, and how many have it.
    """
    for top in range(0, pixels, ROW_BLOCK):
        for c in range(0, channels, LANES):
            lanes, at = channels - c, task * channels + c
            best, best_pixel, count = splat(-inf), splat(0), splat(0)
            if top:
                best = load(y + at, lanes)
                best_pixel = load(argmax + at, lanes)
                count = load(ties + at, lanes)
            for pixel in range(top, min(top + ROW_BLOCK, pixels)):
                value = load(x + ((task * pixels + pixel) * channels + c), lanes)
                count = where(value > best, 1, where(equal(value, best), count + 1, count))
                best_pixel = where(value > best, pixel, best_pixel)
                best = where(is_nan(value), value, maximum(value, best))
            store(y + at, best, lanes)
            store(argmax + at, best_pixel, lanes)
            store(ties + at, count, lanes)


@kernel
def global_max_derivative(
    task: int,
    dx: Floats,
    dy: Floats,
    x: Floats,
    y: Floats,
    argmax: Floats,
    ties: Floats,
    pixels: int,
    channels: int,
) -> None:
    """dx[batch, pixels, channels] = dy[batch, channels], split among the pixels where x is y."""
    image = task * pixels * channels
    zero_span(dx + image, pixels * channels)
    for c in range(channels):
        at = task * channels + c
        part, best = load_one(dy + at) / ties[at], value_at(y + at)
        pixel, remaining = int(argmax[at]), int(ties[at])
        while remaining and pixel < pixels:
            if value_at(x + (image + pixel * channels + c)) == best:
                store_one(dx + (image + pixel * channels + c), part)
                remaining -= 1
            pixel += 1
