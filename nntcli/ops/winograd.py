"""3x3 and 5x5 convolution at stride 1 by Winograd's method.

A tile of outputs is a bilinear function of its n x n cells and the taps. Transformed, it takes one
multiplication at each of n x n points: for 4x4 outputs of 3x3 taps, 36 instead of 144. Summed
over channels, each point is a matrix product. The gradient uses the same transforms, transposed.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from nntcli.ops.blocking import THIN_COST, TILE_ROWS, WANTED_TASKS, WIDEST_PANEL, is_thin
from nntcli.ops.dividing import WIDEST_VECTOR, ceil_div, cut, even_share, regions, round_up
from nntcli.ops.formula import PRODUCT
from nntcli.ops.map import assign, slot_bytes
from nntcli.ops.op import Input, MaybeInput, Op, Output
from nntcli.ops.product import Product
from nntcli.ops.tensor import Role, View, new_tensor
from nntcli.ops.window import Slide

METHODS = ((2, 3), (4, 3), (2, 5))
"""The size of a tile of outputs, and the taps."""

BLOCK = WIDEST_PANEL
"""Channels that are transformed together."""
TASK_TILES = 24
TRANSFORMING_TILES = 32  # in a task that transforms its own filters
MOST_TASK_FILTERS = 128
GRADIENT_TILES = 32
FEW_TILES = 64
"""Up to here, sharing transformed filters among tasks costs more traffic than it saves work."""
TRANSFORMED_FLOATS = 1_200_000
"""Filters are transformed this many values at a time: all of a wide layer's would be 38 MB."""

# Costs, as multiply-adds of vectors that take as long.
IMAGE_POINT_COST = 10
FILTER_POINT_COST = 8


class Geometry(NamedTuple):
    """The input is [batch, height, width, channels], and the output likewise."""

    method: int
    size: int
    taps: int
    batch: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    filters: int
    top: int  # padding
    left: int
    groups: int
    members: int  # groups that a task takes together, side by side in one BLOCK

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def bundles(self) -> int:
        return ceil_div(self.groups, self.members)

    @property
    def tiles(self) -> int:
        return (
            self.batch * ceil_div(self.out_height, self.size) * ceil_div(self.out_width, self.size)
        )

    @property
    def points(self) -> int:
        return (self.size + self.taps - 1) ** 2

    @property
    def flops(self) -> int:
        outputs = self.batch * self.out_height * self.out_width * self.filters
        return 2 * outputs * self.group_channels * self.taps**2

    @property
    def cost(self) -> int:
        """Of one group."""
        channels, filters = self.group_channels, self.group_filters
        inputs, outputs = ceil_div(channels, WIDEST_VECTOR), ceil_div(filters, WIDEST_VECTOR)
        repeats = 1 if self.groups == 1 else ceil_div(self.tiles, TRANSFORMING_TILES)
        products = (round_up(self.tiles, 2) + repeats * FILTER_POINT_COST) * channels * outputs
        transforms = inputs * ceil_div(filters, BLOCK) + outputs
        return self.points * (products + IMAGE_POINT_COST * self.tiles * transforms)


def choose_geometry(
    x: View, y: View, groups: int, down: Slide, across: Slide, is_gradient: bool = False
) -> Geometry | None:
    """The cheapest tile size, if that is clearly cheaper than the direct product."""
    if any(
        (slide.taps, slide.stride, slide.dilation) != (down.taps, 1, 1) for slide in (down, across)
    ):
        return None
    channels, filters = x.shape[1] // groups, y.shape[1] // groups
    if x.strides[1] != 1 or channels == 1:
        return None
    # Products write whole vectors, which must not reach into the next member's filters.
    members = 1 if filters % WIDEST_VECTOR else max(BLOCK // max(channels, filters), 1)
    members = min(members, groups)
    images = x.shape[0], *x.shape[2:], x.shape[1], *y.shape[2:], y.shape[1]
    sizes = *images, down.padding, across.padding, groups, members
    fitting = [
        Geometry(n, *method, *sizes) for n, method in enumerate(METHODS) if method[1] == down.taps
    ]
    best = min(fitting, key=lambda geometry: geometry.cost, default=None)
    pixels = round_up(y.size // y.shape[1], 2)
    tap = channels * ceil_div(filters, WIDEST_VECTOR)
    if is_thin(filters, channels) and not is_gradient:
        tap = THIN_COST * filters * ceil_div(channels, WIDEST_VECTOR)
    direct = down.taps**2 * pixels * tap
    return best if best and best.cost < 0.9 * direct else None


class FilterStrides(NamedTuple):
    """That of the filters or that of the channels is 1."""

    group: int
    filter: int
    channel: int
    down: int
    across: int


def _turned_floats(geometry: Geometry) -> int:
    return geometry.taps**2 * WIDEST_VECTOR * BLOCK


class TransformFilters(Op, kernel="transform_filters"):
    """out[blocks of filters, points, channels, BLOCK] from filters[1, F, C, H, W]."""

    out: Output
    filters: Input
    geometry: Geometry

    @property
    def strides(self) -> FilterStrides:
        return FilterStrides(*self.filters.strides)

    @property
    def columns(self) -> int:
        return self.filters.shape[1]

    @property
    def tasks(self) -> int:
        return self.out.shape[0] * ceil_div(self.geometry.channels, WIDEST_VECTOR)

    @property
    def workspace_bytes(self) -> int:
        return 4 * (self.geometry.points * BLOCK + _turned_floats(self.geometry))


class Buffers(NamedTuple):
    """Where each piece of a thread's workspace starts, in floats. The first three hold offsets."""

    rows: int
    a_rows: int
    a_depth: int
    zeros: int
    halfway: int  # a tile that has been transformed along one axis
    cells: int
    others: int  # the other factor, if the task transforms it
    sums: int
    results: int
    slots: int
    end: int


class WinogradConvolve(Product, kernel="winograd_convolve"):
    """A task takes some tiles through all three steps, so nothing transformed leaves its cache.

    It has either `filters`, which each task transforms for itself, or `transformed` ones. The
    epilogue's output may be some of the filters of the whole.
    """

    x: Input
    filters: MaybeInput
    transformed: MaybeInput
    bias: MaybeInput
    geometry: Geometry

    @property
    def strides(self) -> FilterStrides:
        return FilterStrides(*(self.filters.strides if self.filters else (0, 0, 0, 0, 0)))

    @property
    def block_channels(self) -> int:
        return BLOCK // 2 if self.filters else BLOCK

    @property
    def flops(self) -> int:
        return self.geometry.flops * self.columns // self.geometry.group_filters

    @property
    def columns(self) -> int:
        """Of each group."""
        return self.out.shape[1] // self.geometry.groups

    @property
    def task_columns(self) -> int:
        return min(BLOCK if self.filters else MOST_TASK_FILTERS, round_up(self.columns, BLOCK))

    @property
    def column_blocks(self) -> int:
        return self.geometry.bundles * ceil_div(self.columns, self.task_columns)

    @property
    def task_tiles(self) -> int:
        tiles, most = self.geometry.tiles, TRANSFORMING_TILES if self.filters else TASK_TILES
        return even_share(tiles, min(most, ceil_div(tiles * self.column_blocks, 2)), 2)

    @property
    def tasks(self) -> int:
        return ceil_div(self.geometry.tiles, self.task_tiles) * self.column_blocks

    @cached_property
    def buffers(self) -> Buffers:
        points, tiles, pixels = self.geometry.points, self.task_tiles, self.geometry.size**2
        tables = 2 * pixels, 2 * tiles, 2 * BLOCK
        heights = (
            tiles,
            self.block_channels if self.filters else 0,
            tiles * self.task_columns // BLOCK,
        )
        matrices = (points * (height * BLOCK + WIDEST_VECTOR) for height in heights)
        results = _turned_floats(self.geometry) if self.filters else pixels * BLOCK
        slots = slot_bytes(self.routine, pixels * BLOCK) // 4
        return Buffers(*regions(*tables, BLOCK, points * BLOCK, *matrices, results, slots))

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.buffers.end


class WinogradGradient(Product, kernel="winograd_gradient"):
    """A task sums one block of channels and filters over one part of the tiles."""

    x: Input
    dy: Input
    geometry: Geometry

    @property
    def flops(self) -> int:
        return self.geometry.flops

    @property
    def blocks(self) -> int:
        channels, filters = self.geometry.group_channels, self.geometry.group_filters
        return self.geometry.bundles * ceil_div(channels, BLOCK) * ceil_div(filters, BLOCK)

    @property
    def wanted_parts(self) -> int:
        tiles = self.geometry.tiles
        most = min(ceil_div(WANTED_TASKS, self.blocks), ceil_div(tiles, 2 * GRADIENT_TILES))
        return ceil_div(tiles, ceil_div(tiles, most))

    @property
    def task_tiles(self) -> int:
        return ceil_div(self.geometry.tiles, self.wanted_parts if self.is_split else 1)

    @property
    def tasks(self) -> int:
        return self.blocks * ceil_div(self.geometry.tiles, self.task_tiles)

    @cached_property
    def buffers(self) -> Buffers:
        points, strip = self.geometry.points, TILE_ROWS * BLOCK
        transformed = points * (GRADIENT_TILES * BLOCK + WIDEST_VECTOR)
        sums = points * (round_up(BLOCK, TILE_ROWS) * BLOCK + WIDEST_VECTOR)
        tables = 2 * TILE_ROWS, 2 * BLOCK, 2 * GRADIENT_TILES
        slots = slot_bytes(self.routine, strip) // 4
        matrices = transformed, transformed, sums
        return Buffers(*regions(*tables, BLOCK, points * strip, *matrices, points * strip, slots))

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.buffers.end


def winograd_convolve(
    y: View, x: View, filters: View, bias: View | None, geometry: Geometry
) -> Iterator[Op]:
    """`filters` are [groups, F, C, H, W]."""
    groups, count, channels = filters.shape[:3]
    if geometry.tiles <= FEW_TILES or groups > 1:
        yield WinogradConvolve(assign(y, PRODUCT), x, filters, None, bias, geometry)
        return
    most = max(TRANSFORMED_FLOATS // (geometry.points * channels), BLOCK)
    for part in cut(count, even_share(count, most, BLOCK)):
        shape = (ceil_div(len(part), BLOCK), geometry.points, channels, BLOCK)
        transformed = new_tensor(f"{y.tensor.name}:filters{part.start}", shape, Role.WORKSPACE)
        yield TransformFilters(transformed, filters.slice(1, part), geometry)
        epilogue, own_bias = assign(y.slice(1, part), PRODUCT), bias and bias.slice(0, part)
        yield WinogradConvolve(epilogue, x, None, transformed, own_bias, geometry)
