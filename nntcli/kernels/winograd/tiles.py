"""Finds the tiles of images, and transforms them and the filters to Winograd's n x n points."""

from nntcli.kernels.language import Floats, helper, kernel
from nntcli.kernels.matmul.matrices import transpose_matrix
from nntcli.kernels.matmul.tile import Matrix
from nntcli.kernels.schedule import WIDEST_VECTOR
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces, share
from nntcli.kernels.winograd.schedule import BLOCK, FilterStrides, Geometry
from nntcli.kernels.winograd.transforms import Grid, Scratch, from_inputs, from_outputs, from_taps


@helper
def points_across(geometry: Geometry) -> int:
    """n, which is also the side of the input that one tile reads."""
    return geometry.tile_size + geometry.taps - 1


@helper
def count_tiles(geometry: Geometry) -> int:
    down = pieces(geometry.out_height, geometry.tile_size)
    across = pieces(geometry.out_width, geometry.tile_size)
    return geometry.batch * down * across


@helper
def locate(geometry: Geometry, tile: int) -> tuple[int, int, int]:
    """The sample, row and column of a tile's first output."""
    tile_row, column = divmod(tile, pieces(geometry.out_width, geometry.tile_size))
    sample, row = divmod(tile_row, pieces(geometry.out_height, geometry.tile_size))
    return sample, row * geometry.tile_size, column * geometry.tile_size


@helper
def points_at(corner: Floats, stride: int, geometry: Geometry) -> Grid:
    """n x n points that are stored row by row, `stride` apart."""
    return Grid(corner, points_across(geometry) * stride, stride)


@helper
def transform_inputs(
    out: Grid, x: Floats, tile: int, width: int, geometry: Geometry, scratch: Scratch
) -> None:
    """Transforms `width` channels of the input pixels that a tile reads."""
    n, channels = points_across(geometry), geometry.channels
    sample, row, column = locate(geometry, tile)
    row, column = row - geometry.top, column - geometry.left
    corner = x + ((sample * geometry.height + row) * geometry.width + column) * channels
    rows = max(-row, 0), min(geometry.height - row, n)
    columns = -column, geometry.width - column
    inputs = Grid(corner, geometry.width * channels, channels)
    from_inputs(out, n, inputs, rows, columns, width, scratch)


@helper
def transform_outputs(
    out: Grid, dy: Floats, tile: int, width: int, geometry: Geometry, scratch: Scratch
) -> None:
    """Transforms `width` channels of one tile of dy."""
    sample, row, column = locate(geometry, tile)
    pixel = (sample * geometry.out_height + row) * geometry.out_width + column
    filters = geometry.filters
    outputs = Grid(dy + pixel * filters, geometry.out_width * filters, filters)
    rows = 0, min(geometry.out_height - row, geometry.tile_size)
    columns = 0, geometry.out_width - column
    from_outputs(out, points_across(geometry), outputs, rows, columns, width, scratch)


@helper
def transform_taps(
    out: Grid,
    filters: Floats,
    strides: FilterStrides,
    channels: int,
    width: int,
    geometry: Geometry,
    scratch: Scratch,
    transposed: Floats,
) -> None:
    """Transforms `width` filters into a matrix [channels, BLOCK] at each point.

    `transposed` is scratch space for filters that are not consecutive in memory.
    """
    taps, n, transposed_tap = geometry.taps, points_across(geometry), LANES * BLOCK
    for first in range(0, channels, LANES):
        count, corner = min(LANES, channels - first), filters + first * strides.channel
        if strides.filter != 1:  # as in the derivative, where the channels are consecutive
            for tap in range(taps * taps):
                source = corner + (tap // taps * strides.down + tap % taps * strides.across)
                target = Matrix(transposed + tap * transposed_tap, BLOCK)
                transpose_matrix(target, Matrix(source, strides.filter), count, width)
        for channel in range(count):
            points = Grid(out.corner + (first + channel) * BLOCK, out.down, out.across)
            if strides.filter == 1:
                stored = Grid(corner + channel * strides.channel, strides.down, strides.across)
                from_taps(points, n, stored, (0, taps), (0, taps), width, scratch)
            else:
                copied = Grid(transposed + channel * BLOCK, taps * transposed_tap, transposed_tap)
                from_taps(points, n, copied, (0, taps), (0, taps), width, scratch)


@kernel
def transform_filters(
    task: int,
    workspace: Floats,
    out: Floats,
    filters: Floats,
    geometry: Geometry,
    strides: FilterStrides,
    columns: int,
) -> None:
    """out[blocks, points, channels, BLOCK] from filters[columns, channels, taps, taps]"""
    channel_block, block = divmod(task, pieces(columns, BLOCK))
    left, right = share(block, BLOCK, columns)
    start, end = share(channel_block, WIDEST_VECTOR, geometry.channels)
    points, stride = points_across(geometry) ** 2, geometry.channels * BLOCK
    target = points_at(out + (block * points * stride + start * BLOCK), stride, geometry)
    source = filters + (left * strides.filter + start * strides.channel)
    scratch = Scratch(geometry.method, points_at(workspace, BLOCK, geometry), workspace)
    transposed = workspace + points * BLOCK
    transform_taps(
        target, source, strides, end - start, right - left, geometry, scratch, transposed
    )
