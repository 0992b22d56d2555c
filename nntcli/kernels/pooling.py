"""Pooling. x and dx are [batch, down.cells, across.cells, channels]; y, dy and winners are
[batch, down.windows, across.windows, channels]. Padding takes no part in a window."""

from math import inf

from nntcli.kernels.access import load, store
from nntcli.kernels.language import Floats, helper, kernel
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import equal, is_nan, splat, where
from nntcli.ops.window import Slide


@helper
def covered(slide: Slide, window: int) -> tuple[int, int]:
    """Start and end of the real cells in a window."""
    origin = window * slide.stride - slide.before
    return max(origin, 0), min(origin + slide.taps, slide.cells)


@helper
def covering(slide: Slide, cell: int, first: int, end: int) -> tuple[int, int]:
    """First and end of the windows that hold a cell, found from those of an earlier cell."""
    while first * slide.stride + slide.taps <= cell + slide.before:
        first += 1
    while end < slide.windows and end * slide.stride <= cell + slide.before:
        end += 1
    return first, end


@helper
def tap_number(slide: Slide, window: int, cell: int) -> int:
    return cell + slide.before - window * slide.stride


@kernel
def pool(
    task: int,
    y: Floats,
    winners: Floats,
    x: Floats,
    down: Slide,
    across: Slide,
    average: bool,
    channels: int,
    rows: int,
    task_rows: int,
) -> None:
    """y = the average or the maximum of each window; winners = the tap of its first maximum."""
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        sample, i = divmod(row, down.windows)
        image = x + sample * down.cells * across.cells * channels
        top, bottom = covered(down, i)
        for j in range(across.windows):
            left, right = covered(across, j)
            for c in range(0, channels, LANES):
                lanes, at = channels - c, (row * across.windows + j) * channels + c
                result, winner = splat(0 if average else -inf), splat(0)
                for v in range(top, bottom):
                    for u in range(left, right):
                        value = load(image + ((v * across.cells + u) * channels + c), lanes)
                        if average:
                            result += value
                        else:
                            tap = tap_number(down, i, v) * across.taps + tap_number(across, j, u)
                            winner = where(value > result, tap, winner)
                            result = where(
                                is_nan(value), value, where(value > result, value, result)
                            )
                if average:
                    result /= (bottom - top) * (right - left)
                store(y + at, result, lanes)
                if winners:
                    store(winners + at, winner, lanes)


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
    """Each cell gathers its share from the windows that hold it, so tasks never meet."""
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        sample, v = divmod(row, down.cells)
        top, bottom = covering(down, v, 0, 0)
        left, right = 0, 0
        for u in range(across.cells):
            left, right = covering(across, u, left, right)
            for c in range(0, channels, LANES):
                lanes, total = channels - c, splat(0)
                for i in range(top, bottom):
                    for j in range(left, right):
                        at = ((sample * down.windows + i) * across.windows + j) * channels + c
                        incoming = load(dy + at, lanes)
                        if winners:
                            tap = tap_number(down, i, v) * across.taps + tap_number(across, j, u)
                            total += where(equal(load(winners + at, lanes), tap), incoming, 0)
                        else:
                            (v0, v1), (u0, u1) = covered(down, i), covered(across, j)
                            total += incoming / ((v1 - v0) * (u1 - u0))
                store(dx + ((row * across.cells + u) * channels + c), total, lanes)


@kernel
def global_max_derivative(
    task: int, dx: Floats, dy: Floats, x: Floats, y: Floats, pixels: int, channels: int
) -> None:
    """dx[batch, pixels, channels] = dy[batch, channels], split among the pixels where x is y."""
    for c in range(0, channels, LANES):
        lanes, first = channels - c, task * pixels * channels + c
        best, ties = load(y + (task * channels + c), lanes), splat(0)
        for pixel in range(pixels):
            ties += where(equal(load(x + (first + pixel * channels), lanes), best), 1, 0)
        each = load(dy + (task * channels + c), lanes) / ties
        for pixel in range(pixels):
            at = first + pixel * channels
            store(dx + at, where(equal(load(x + at, lanes), best), each, 0), lanes)
