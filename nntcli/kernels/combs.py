"""The inner loops of depthwise convolution: one vector of channels, along one strip of windows.

A pass keeps three combs' taps in registers. At each step it loads one cell for each comb, which
serves this window under the first tooth and the two windows before it under the others: nine
multiplications for three loads. So a pass has two more steps than the strip has windows.
"""

from typing import NamedTuple

from nntcli.kernels.access import claim, load, prefetch, store
from nntcli.kernels.language import Floats, Vector, helper
from nntcli.kernels.reduction import accumulate
from nntcli.kernels.target import LANES
from nntcli.kernels.vector import splat


class Line(NamedTuple):
    """Has channels at `start + step * stride` from step `first` to `end`, and zeros elsewhere."""

    start: Floats
    stride: int
    first: int
    end: int
    ahead: int  # the offset of a line that a later pass will need


class Channels(NamedTuple):
    first: int
    lanes: int


Lines = tuple[Line, Line, Line]
Three = tuple[Vector, Vector, Vector]
"""One for each comb."""
Teeth = tuple[Three, Three, Three]


@helper
def place(line: Line, step: int, channels: Channels) -> Floats:
    return line.start + (step * line.stride + channels.first)


@helper
def read(line: Line, step: int, channels: Channels, is_inside: bool) -> Vector:
    """`is_inside` promises that the line has this step."""
    if is_inside or line.first <= step < line.end:
        return load(place(line, step, channels), channels.lanes)
    return splat(0)


@helper
def read_each(lines: Lines, step: int, channels: Channels, is_inside: bool) -> Three:
    return (
        read(lines[0], step, channels, is_inside),
        read(lines[1], step, channels, is_inside),
        read(lines[2], step, channels, is_inside),
    )


@helper
def read_cells(cells: Lines, step: int, channels: Channels, is_inside: bool) -> Three:
    # A pass takes only a part of each pixel, and the CPU does not see that pattern coming.
    prefetch(place(cells[0], step, channels) + cells[0].ahead)
    prefetch(place(cells[1], step, channels) + cells[1].ahead)
    prefetch(place(cells[2], step, channels) + cells[2].ahead)
    return read_each(cells, step, channels, is_inside)


@helper
def inner_steps(cells: Lines, windows: int) -> tuple[int, int]:
    """First and end of the steps that meet neither padding nor an end of the strip."""
    a, b, c = cells
    return max(a.first, b.first, c.first, 2), min(a.end, b.end, c.end, windows)


@helper
def add_dot(total: Vector, cells: Three, taps: Three) -> Vector:
    return total + cells[0] * taps[0] + cells[1] * taps[1] + cells[2] * taps[2]


@helper
def convolve_step(
    out: Line,
    initial: Line,
    cells: Lines,
    taps: Teeth,
    sums: tuple[Vector, Vector],
    step: int,
    channels: Channels,
    is_inside: bool,
) -> tuple[Vector, Vector]:
    """`sums` are those of the last window and of the one before it, which this step finishes."""
    values = read_cells(cells, step, channels, is_inside)
    begun = add_dot(read(initial, step, channels, is_inside), values, taps[0])
    if is_inside or step >= 2:
        claim(place(out, step - 2, channels) + out.ahead)
        store(place(out, step - 2, channels), add_dot(sums[1], values, taps[2]), channels.lanes)
    return begun, add_dot(sums[0], values, taps[1])


@helper
def convolve_pass(out: Line, initial: Line, cells: Lines, taps: Lines, channels: Channels) -> None:
    """out[windows] = initial[windows] + the sums of cells times taps."""
    teeth = (
        read_each(taps, 0, channels, False),
        read_each(taps, 1, channels, False),
        read_each(taps, 2, channels, False),
    )
    (first, end), sums, step = inner_steps(cells, out.end), (splat(0), splat(0)), 0
    while step < out.end + 2:
        if step == first:
            while step < end:
                sums = convolve_step(out, initial, cells, teeth, sums, step, channels, True)
                step += 1
        sums = convolve_step(out, initial, cells, teeth, sums, step, channels, False)
        step += 1


@helper
def add_scaled(totals: Three, cells: Three, slope: Vector) -> Three:
    return totals[0] + cells[0] * slope, totals[1] + cells[1] * slope, totals[2] + cells[2] * slope


@helper
def gradient_step(
    totals: Teeth,
    cells: Lines,
    dy: Line,
    slopes: tuple[Vector, Vector],
    step: int,
    channels: Channels,
    is_inside: bool,
) -> tuple[Teeth, tuple[Vector, Vector]]:
    """`slopes` are dy of the last window and of the one before it."""
    prefetch(place(dy, step, channels) + dy.ahead)
    values, slope = (
        read_cells(cells, step, channels, is_inside),
        read(dy, step, channels, is_inside),
    )
    totals = (
        add_scaled(totals[0], values, slope),
        add_scaled(totals[1], values, slopes[0]),
        add_scaled(totals[2], values, slopes[1]),
    )
    return totals, (slope, slopes[0])


@helper
def add_to_taps(taps: Line, channels: Channels, totals: Teeth, comb: int) -> None:
    for tooth in range(taps.end):
        accumulate(place(taps, tooth, channels), totals[tooth][comb], LANES, False)


@helper
def gradient_pass(taps: Lines, cells: Lines, dy: Line, channels: Channels) -> None:
    """taps += the sums of cells times dy[windows]."""
    zeros = splat(0), splat(0), splat(0)
    totals, slopes = (zeros, zeros, zeros), (splat(0), splat(0))
    (first, end), step = inner_steps(cells, dy.end), 0
    while step < dy.end + 2:
        if step == first:
            while step < end:
                totals, slopes = gradient_step(totals, cells, dy, slopes, step, channels, True)
                step += 1
        totals, slopes = gradient_step(totals, cells, dy, slopes, step, channels, False)
        step += 1
    add_to_taps(taps[0], channels, totals, 0)
    add_to_taps(taps[1], channels, totals, 1)
    add_to_taps(taps[2], channels, totals, 2)
