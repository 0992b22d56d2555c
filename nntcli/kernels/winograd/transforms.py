"""Takes tiles of images, and filters, to Winograd's n x n points."""

from nntcli.kernels.language import Floats, helper, kernel
from nntcli.kernels.matmul.matrices import transpose_matrix
from nntcli.kernels.matmul.tile import Matrix
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces, share
from nntcli.kernels.winograd.lines import Grid, Scratch, from_cells, from_outputs, from_taps
from nntcli.ops.dividing import WIDEST_VECTOR
from nntcli.ops.winograd import BLOCK, FilterStrides, Geometry


@helper
def span(geometry: Geometry) -> int:
    return geometry.size + geometry.taps - 1


@helper
def count_tiles(geometry: Geometry) -> int:
    down = pieces(geometry.out_height, geometry.size)
    across = pieces(geometry.out_width, geometry.size)
    return geometry.batch * down * across


@helper
def locate(geometry: Geometry, tile: int) -> tuple[int, int, int]:
    """The sample, row and column of a tile's first output."""
    strip, column = divmod(tile, pieces(geometry.out_width, geometry.size))
    sample, row = divmod(strip, pieces(geometry.out_height, geometry.size))
    return sample, row * geometry.size, column * geometry.size


@helper
def points_at(corner: Floats, stride: int, geometry: Geometry) -> Grid:
    """Row by row, `stride` apart."""
    return Grid(corner, span(geometry) * stride, stride)


@helper
def transform_cells(
    out: Grid, x: Floats, tile: int, width: int, geometry: Geometry, scratch: Scratch
) -> None:
    """From `width` channels of the cells under a tile."""
    n, channels = span(geometry), geometry.channels
    sample, row, column = locate(geometry, tile)
    row, column = row - geometry.top, column - geometry.left
    corner = x + ((sample * geometry.height + row) * geometry.width + column) * channels
    rows = max(-row, 0), min(geometry.height - row, n)
    columns = -column, geometry.width - column
    cells = Grid(corner, geometry.width * channels, channels)
    from_cells(out, n, cells, rows, columns, width, scratch)


@helper
def transform_outputs(
    out: Grid, dy: Floats, tile: int, width: int, geometry: Geometry, scratch: Scratch
) -> None:
    """The same from a tile of the outputs' derivative."""
    sample, row, column = locate(geometry, tile)
    pixel = (sample * geometry.out_height + row) * geometry.out_width + column
    filters = geometry.filters
    outputs = Grid(dy + pixel * filters, geometry.out_width * filters, filters)
    rows = 0, min(geometry.out_height - row, geometry.size)
    columns = 0, geometry.out_width - column
    from_outputs(out, span(geometry), outputs, rows, columns, width, scratch)


@helper
def transform_taps(
    out: Grid,
    filters: Floats,
    strides: FilterStrides,
    channels: int,
    width: int,
    geometry: Geometry,
    scratch: Scratch,
    turned: Floats,
) -> None:
    """From `width` filters, a matrix [channels, BLOCK] at each point."""
    taps, n, turned_tap = geometry.taps, span(geometry), LANES * BLOCK
    for first in range(0, channels, LANES):
        count, group = min(LANES, channels - first), filters + first * strides.channel
        if strides.filter != 1:  # then channels are consecutive: the derivative swaps the two
            for tap in range(taps * taps):
                source = group + (tap // taps * strides.down + tap % taps * strides.across)
                target = Matrix(turned + tap * turned_tap, BLOCK)
                transpose_matrix(target, Matrix(source, strides.filter), count, width)
        for channel in range(count):
            points = Grid(out.corner + (first + channel) * BLOCK, out.down, out.across)
            if strides.filter == 1:
                stored = Grid(group + channel * strides.channel, strides.down, strides.across)
                from_taps(points, n, stored, (0, taps), (0, taps), width, scratch)
            else:
                copied = Grid(turned + channel * BLOCK, taps * turned_tap, turned_tap)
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
    points, stride = span(geometry) ** 2, geometry.channels * BLOCK
    target = points_at(out + (block * points * stride + start * BLOCK), stride, geometry)
    source = filters + (left * strides.filter + start * strides.channel)
    scratch = Scratch(geometry.method, points_at(workspace, BLOCK, geometry), workspace)
    turned = workspace + points * BLOCK
    transform_taps(target, source, strides, end - start, right - left, geometry, scratch, turned)
