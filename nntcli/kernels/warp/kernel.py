"""Resamples pictures a row at a time, and changes the row's colours while it is in the cache."""

from llvmlite import ir

from nntcli.kernels.access import load, load_one, store
from nntcli.kernels.lanes import repeat
from nntcli.kernels.language import (
    FLOAT,
    I32,
    I64,
    INT_VECTOR,
    VECTOR,
    Builder,
    Floats,
    Vector,
    helper,
    instruction,
    kernel,
)
from nntcli.kernels.random import ramp
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import floor, maximum, minimum


@instruction
def between_columns(
    build: Builder, plane: Floats, width: int, rows: Vector, columns: Vector, fractions: Vector
) -> Vector:
    """Interpolates from plane[row, column] towards the next column. One load gets both pixels."""
    starts = build.mul(build.fptosi(rows, INT_VECTOR), repeat(build, build.trunc(width, I32)))
    offsets = build.add(starts, build.fptosi(columns, INT_VECTOR))
    pairs = ir.VectorType(I64, LANES)(ir.Undefined)
    for lane in map(I32, range(LANES)):
        pixel = build.gep(plane, [build.zext(build.extract_element(offsets, lane), I64)])
        pair = build.load(build.bitcast(pixel, I64.as_pointer()), align=4)
        pairs = build.insert_element(pairs, pair, lane)
    both = build.bitcast(pairs, ir.VectorType(FLOAT, 2 * LANES))
    left, right = (
        build.shuffle_vector(both, both, INT_VECTOR(list(range(first, 2 * LANES, 2))))
        for first in (0, 1)
    )
    rest = build.fsub(VECTOR([1.0] * LANES), fractions)
    return build.fadd(build.fmul(left, rest), build.fmul(right, fractions))


@helper
def _pixel_and_fraction(
    place: Floats, columns: Vector, row: int, size: int
) -> tuple[Vector, Vector]:
    """Along one axis: the first of two pixels inside the picture, and the share of the second."""
    position = columns * place[0] + (load_one(place + 1) * row + place[2])
    position = minimum(maximum(position, 0), size - 1)
    pixel = minimum(floor(position), size - 2)
    return pixel, position - pixel


@helper
def _change_colors(
    y: Floats, plane: int, rows: Floats, matrix: Floats, count: int, width: int
) -> None:
    """Writes a row of each of `count` planes of y, from rows[count, width]."""
    for channel in range(count):
        weights = matrix + channel * (count + 1)
        for column in range(0, width, LANES):
            total = load_one(weights + count)
            for other in range(count):
                total += load(rows + (other * width + column), width - column) * weights[other]
            store(y + (channel * plane + column), total, width - column)


@kernel
def warp(
    task: int,
    workspace: Floats,
    y: Floats,
    x: Floats,
    places: Floats,
    colors: Floats,
    rows: int,
    task_rows: int,
    channels: int,
    height: int,
    width: int,
    color_channels: int,
) -> None:
    """`rows` counts those of all the pictures."""
    plane = height * width
    start, end = share(task, task_rows, rows)
    for number in range(start, end):
        sample, row = number // height, number % height
        picture, place = x + sample * channels * plane, places + 6 * sample
        out = y + (sample * channels * plane + row * width)
        for column in range(0, width, LANES):
            left, across = _pixel_and_fraction(place, ramp(column, 1), row, width)
            top, down = _pixel_and_fraction(place + 3, ramp(column, 1), row, height)
            for channel in range(channels):
                source = picture + channel * plane
                upper = between_columns(source, width, top, left, across)
                lower = between_columns(source + width, width, top, left, across)
                is_final = channel >= color_channels
                target = out + channel * plane if is_final else workspace + channel * width
                store(target + column, upper * (1 - down) + lower * down, width - column)
        matrix = colors + sample * color_channels * (color_channels + 1)
        _change_colors(out, plane, workspace, matrix, color_channels, width)
