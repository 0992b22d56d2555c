"""Takes tiles of images, and filters, to Winograd's n x n points: along rows, then columns."""

from nntcli.kernels.language import Floats, helper, kernel
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces, share
from nntcli.kernels.tile import transpose_tile
from nntcli.kernels.winograd_lines import from_cells, from_outputs, from_taps
from nntcli.ops.op import WIDEST_VECTOR
from nntcli.ops.winograd import BLOCK, FilterStrides, Geometry


@helper
def span(geometry: Geometry) -> int:
    return geometry.size + geometry.taps - 1


@helper
def count_tiles(geometry: Geometry) -> int:
    down, across = (
        pieces(geometry.out_height, geometry.size),
        pieces(geometry.out_width, geometry.size),
    )
    return geometry.batch * down * across


@helper
def locate(geometry: Geometry, tile: int) -> tuple[int, int, int]:
    """The sample, row and column of a tile's first output."""
    strip, column = divmod(tile, pieces(geometry.out_width, geometry.size))
    sample, row = divmod(strip, pieces(geometry.out_height, geometry.size))
    return sample, row * geometry.size, column * geometry.size


@helper
def transform_cells(
    out: Floats,
    stride: int,
    x: Floats,
    tile: int,
    width: int,
    geometry: Geometry,
    halfway: Floats,
    zeros: Floats,
) -> None:
    """out[points, width], `stride` apart, from the cells under a tile."""
    method, n, channels = geometry.method, span(geometry), geometry.channels
    sample, row, column = locate(geometry, tile)
    row, column = row - geometry.top, column - geometry.left
    corner = x + ((sample * geometry.height + row) * geometry.width + column) * channels
    first, end = max(-row, 0), min(geometry.height - row, n)
    for i in range(first, end):
        line = corner + i * geometry.width * channels
        from_cells(
            method,
            halfway + i * n * BLOCK,
            BLOCK,
            line,
            channels,
            -column,
            geometry.width - column,
            zeros,
            width,
        )
    for j in range(n):
        from_cells(
            method,
            out + j * stride,
            n * stride,
            halfway + j * BLOCK,
            n * BLOCK,
            first,
            end,
            zeros,
            width,
        )


@helper
def transform_outputs(
    out: Floats,
    stride: int,
    dy: Floats,
    tile: int,
    width: int,
    geometry: Geometry,
    halfway: Floats,
    zeros: Floats,
) -> None:
    """The same from a tile of the outputs' derivative."""
    method, size, n, filters = geometry.method, geometry.size, span(geometry), geometry.filters
    sample, row, column = locate(geometry, tile)
    corner = dy + ((sample * geometry.out_height + row) * geometry.out_width + column) * filters
    end = min(geometry.out_height - row, size)
    for i in range(end):
        line = corner + i * geometry.out_width * filters
        from_outputs(
            method,
            halfway + i * n * BLOCK,
            BLOCK,
            line,
            filters,
            0,
            geometry.out_width - column,
            zeros,
            width,
        )
    for j in range(n):
        from_outputs(
            method,
            out + j * stride,
            n * stride,
            halfway + j * BLOCK,
            n * BLOCK,
            0,
            end,
            zeros,
            width,
        )


@helper
def transform_taps(
    out: Floats,
    stride: int,
    filters: Floats,
    strides: FilterStrides,
    channels: int,
    width: int,
    geometry: Geometry,
    halfway: Floats,
    turned: Floats,
) -> None:
    """out[points, channels, BLOCK], points `stride` apart, from `width` filters."""
    method, taps, n = geometry.method, geometry.taps, span(geometry)
    for first in range(0, channels, LANES):
        count, group = min(LANES, channels - first), filters + first * strides.channel
        if strides.filter != 1:  # then channels are consecutive: the derivative swaps the two
            for tap in range(taps * taps):
                source = group + (tap // taps * strides.down + tap % taps * strides.across)
                for j in range(0, width, LANES):
                    target = turned + (tap * LANES * BLOCK + j)
                    transpose_tile(
                        target, BLOCK, source + j * strides.filter, strides.filter, count, width - j
                    )
        for channel in range(count):
            for i in range(taps):
                line = halfway + i * n * BLOCK
                if strides.filter == 1:
                    source = group + (channel * strides.channel + i * strides.down)
                    from_taps(method, line, BLOCK, source, strides.across, 0, taps, halfway, width)
                else:
                    own = turned + (i * taps * LANES + channel) * BLOCK
                    from_taps(method, line, BLOCK, own, LANES * BLOCK, 0, taps, halfway, width)
            target = out + (first + channel) * BLOCK
            for j in range(n):
                from_taps(
                    method,
                    target + j * stride,
                    n * stride,
                    halfway + j * BLOCK,
                    n * BLOCK,
                    0,
                    taps,
                    halfway,
                    width,
                )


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
    target = out + (block * points * stride + start * BLOCK)
    source = filters + (left * strides.filter + start * strides.channel)
    transform_taps(
        target,
        stride,
        source,
        strides,
        end - start,
        right - left,
        geometry,
        workspace,
        workspace + points * BLOCK,
    )
