"""3x3 and 5x5 convolution at stride 1 by Winograd's method: its ops, its cost and its tasks.

A tile of outputs depends on n x n input pixels. Once those and the filter are each transformed to
n x n *points*, the tile takes one multiplication at each point: for 4x4 outputs of a 3x3 filter,
36 instead of 144. Summed over the channels, each point is a matrix product. The gradient uses the
same transforms, transposed.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from nntcli.kernels.matmul.blocking import TILE_ROWS, WANTED_TASKS, WIDEST_PANEL
from nntcli.kernels.matmul.product import AnyProduct, ProductSchedule
from nntcli.kernels.schedule import WIDEST_VECTOR, Schedule, regions
from nntcli.ops.dividing import ceil_div, cut, even_share, round_up
from nntcli.ops.dtypes import DType
from nntcli.ops.formula import PRODUCT
from nntcli.ops.map import assign
from nntcli.ops.op import Input, MaybeInput, Op, Output
from nntcli.ops.product import Product
from nntcli.ops.tensor import Role, View, new_tensor
from nntcli.ops.window import Slide

METHODS = ((2, 3), (4, 3), (2, 5))
"""The side of a tile of outputs, and the side of the filter."""

BLOCK = WIDEST_PANEL
"""How many channels, or filters, are transformed together."""
TASK_TILES = 24
TRANSFORMING_TASK_TILES = 32  # for a task that transforms its own filters
MAX_TASK_FILTERS = 128
GRADIENT_TILES = 32  # that the gradient transforms at a time
FEW_TILES = 64
"""Up to so many tiles, sharing transformed filters costs more memory traffic than it saves work."""
TRANSFORMED_FLOATS = 1_200_000
"""Filters are transformed this many values at a time: all of a wide layer's would be 38 MB."""

# The time to transform one point of a vector, in vector multiply-adds.
IMAGE_POINT_COST = 10
FILTER_POINT_COST = 8
MAX_COST_RATIO = 0.9
"""The estimates are rough, so the method must clearly beat a direct matrix product."""


class Geometry(NamedTuple):
    """The input is [batch, height, width, channels], and the output likewise."""

    method: int  # the index in METHODS of the next two
    tile_size: int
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
    task_groups: int  # that a task takes together, side by side in one BLOCK

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def group_blocks(self) -> int:
        return ceil_div(self.groups, self.task_groups)

    @property
    def tiles(self) -> int:
        size = self.tile_size
        return self.batch * ceil_div(self.out_height, size) * ceil_div(self.out_width, size)

    @property
    def points(self) -> int:
        return (self.tile_size + self.taps - 1) ** 2

    @property
    def flops(self) -> int:
        """Of the direct method."""
        outputs = self.batch * self.out_height * self.out_width * self.filters
        return 2 * outputs * self.group_channels * self.taps**2

    @property
    def cost(self) -> int:
        """The time for one group, in vector multiply-adds."""
        channels, filters, tiles = self.group_channels, self.group_filters, self.tiles
        in_vectors = ceil_div(channels, WIDEST_VECTOR)
        out_vectors = ceil_div(filters, WIDEST_VECTOR)
        filter_transforms = 1 if self.groups == 1 else ceil_div(tiles, TRANSFORMING_TASK_TILES)
        products = round_up(tiles, 2) * channels * out_vectors
        of_filters = FILTER_POINT_COST * filter_transforms * channels * out_vectors
        of_images = IMAGE_POINT_COST * tiles * (in_vectors * ceil_div(filters, BLOCK) + out_vectors)
        return self.points * (products + of_filters + of_images)


def choose_geometry(
    x: View, y: View, groups: int, down: Slide, across: Slide, direct_tap_cost: float
) -> Geometry | None:
    """The fastest tile size, or None if the method does not apply or would not be faster.

    A direct matrix product takes `direct_tap_cost` vector multiply-adds for each tap and window.
    """
    taps, channels, filters = down.taps, x.shape[1] // groups, y.shape[1] // groups
    if any((slide.taps, slide.stride, slide.dilation) != (taps, 1, 1) for slide in (down, across)):
        return None
    if x.strides[1] != 1 or channels == 1:
        return None
    task_groups = 1
    # Products write whole vectors, which must not reach into the next group's filters.
    if filters % WIDEST_VECTOR == 0:
        task_groups = min(max(BLOCK // max(channels, filters), 1), groups)
    candidates = [
        Geometry(
            method=method,
            tile_size=tile_size,
            taps=taps,
            batch=x.shape[0],
            height=x.shape[2],
            width=x.shape[3],
            channels=x.shape[1],
            out_height=y.shape[2],
            out_width=y.shape[3],
            filters=y.shape[1],
            top=down.padding,
            left=across.padding,
            groups=groups,
            task_groups=task_groups,
        )
        for method, (tile_size, method_taps) in enumerate(METHODS)
        if method_taps == taps
    ]
    best = min(candidates, key=lambda geometry: geometry.cost, default=None)
    direct_cost = taps**2 * round_up(y.size // y.shape[1], 2) * direct_tap_cost
    return best if best and best.cost < MAX_COST_RATIO * direct_cost else None


class TransformFilters(Op, kernel="transform_filters"):
    """out[blocks of filters, points, channels, BLOCK] from filters[1, filters, channels, H, W]."""

    out: Output
    filters: Input
    geometry: Geometry


class WinogradConvolve(Product, kernel="winograd_convolve"):
    """It has either `filters`, which each task transforms for itself, or `transformed` ones.

    With `transformed`, the output may be a slice of the geometry's filters.
    """

    x: Input
    filters: MaybeInput
    transformed: MaybeInput
    bias: MaybeInput
    scale: MaybeInput
    geometry: Geometry

    @property
    def flops(self) -> int:
        return self.geometry.flops * self.out.shape[1] // self.geometry.filters


class WinogradGradient(Product, kernel="winograd_gradient"):
    x: Input
    dy: Input
    geometry: Geometry

    @property
    def flops(self) -> int:
        return self.geometry.flops


def winograd_convolve(
    y: View,
    x: View,
    filters: View,
    geometry: Geometry,
    bias: View | None = None,
    scale: View | None = None,
) -> Iterator[Op]:
    """The ops of a whole convolution. `filters` are [groups, filters, channels, H, W]."""
    groups, count, channels = filters.shape[:3]
    if geometry.tiles <= FEW_TILES or groups > 1:
        yield WinogradConvolve(assign(y, PRODUCT), x, filters, None, bias, scale, geometry)
        return
    max_filters = max(TRANSFORMED_FLOATS // (geometry.points * channels), BLOCK)
    for part in cut(count, even_share(count, max_filters, BLOCK)):
        shape = (ceil_div(len(part), BLOCK), geometry.points, channels, BLOCK)
        transformed = new_tensor(f"{y.tensor.name}:filters{part.start}", shape, Role.WORKSPACE)
        yield TransformFilters(transformed, filters.slice(1, part), geometry)
        epilogue = assign(y.slice(1, part), PRODUCT)
        part_bias, part_scale = (each.slice(0, part) if each else None for each in (bias, scale))
        yield WinogradConvolve(epilogue, x, None, transformed, part_bias, part_scale, geometry)


class FilterStrides(NamedTuple):
    """Either `filter` or `channel` is 1."""

    group: int
    filter: int
    channel: int
    down: int
    across: int


class Buffers(NamedTuple):
    """Where each piece of a thread's workspace starts, in floats. The first three hold offsets."""

    rows: int  # of the results' rows in the output
    a_rows: int  # of the left factor's rows, in the product at each point
    a_depth: int
    zeros: int  # these stand in for the padding
    halfway: int  # a tile that has been transformed along one axis
    inputs: int  # the left factor: transformed tiles of x
    right_factor: int  # transformed filters, if the task makes them, or transformed tiles of dy
    sums: int
    results: int  # transformed back. Before that, filters are transposed here
    slots: int  # for the epilogue
    end: int


class TransformFiltersSchedule(Schedule[TransformFilters], of=TransformFilters):
    """A task takes one BLOCK of filters and one vector of channels."""

    @property
    def strides(self) -> FilterStrides:
        return FilterStrides(*self.op.filters.strides)

    @property
    def columns(self) -> int:
        return self.op.filters.shape[1]

    @property
    def tasks(self) -> int:
        return self.op.out.shape[0] * ceil_div(self.op.geometry.channels, WIDEST_VECTOR)

    @property
    def workspace_bytes(self) -> int:
        geometry = self.op.geometry
        return 4 * (geometry.points * BLOCK + _transposed_filter_floats(geometry))


class WinogradSchedule(ProductSchedule[AnyProduct]):
    flops_per_second = 1000e9

    @property
    def executed_flops(self) -> dict[DType, int]:
        """Those of the products. The transforms, and tiles that overhang, are overhead."""
        geometry: Geometry = self.argument("geometry")
        direct_products = (geometry.tile_size * geometry.taps) ** 2
        return {self.arithmetic: self.op.flops * geometry.points // direct_products}

    @property
    def buffers(self) -> Buffers:
        raise NotImplementedError

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.buffers.end


class WinogradConvolveSchedule(WinogradSchedule[WinogradConvolve], of=WinogradConvolve):
    """A task transforms some tiles, multiplies and transforms back, all within its core's cache."""

    @property
    def strides(self) -> FilterStrides:
        filters = self.op.filters
        return FilterStrides(*filters.strides) if filters else FilterStrides(0, 0, 0, 0, 0)

    @property
    def block_channels(self) -> int:
        """The channels that are transformed and multiplied at a time."""
        return BLOCK // 2 if self.op.filters else BLOCK

    @property
    def columns(self) -> int:
        """The filters of each group that this op computes."""
        return self.op.out.shape[1] // self.op.geometry.groups

    @property
    def task_columns(self) -> int:
        return min(BLOCK if self.op.filters else MAX_TASK_FILTERS, round_up(self.columns, BLOCK))

    @property
    def column_blocks(self) -> int:
        return self.op.geometry.group_blocks * ceil_div(self.columns, self.task_columns)

    @property
    def task_tiles(self) -> int:
        tiles = self.op.geometry.tiles
        cached_tiles = TRANSFORMING_TASK_TILES if self.op.filters else TASK_TILES
        for_two_tasks = ceil_div(tiles * self.column_blocks, 2)
        return even_share(tiles, min(cached_tiles, for_two_tasks), 2)

    @property
    def tasks(self) -> int:
        return ceil_div(self.op.geometry.tiles, self.task_tiles) * self.column_blocks

    @cached_property
    def buffers(self) -> Buffers:
        geometry, tiles, transforms_filters = self.op.geometry, self.task_tiles, self.op.filters
        pixels = geometry.tile_size**2
        sizes = Buffers(
            rows=2 * pixels,  # an offset takes two floats
            a_rows=2 * tiles,
            a_depth=2 * BLOCK,
            zeros=BLOCK,
            halfway=geometry.points * BLOCK,
            inputs=_matrix_floats(geometry, tiles),
            right_factor=_matrix_floats(geometry, self.block_channels if transforms_filters else 0),
            sums=_matrix_floats(geometry, tiles * self.task_columns // BLOCK),
            results=_transposed_filter_floats(geometry) if transforms_filters else pixels * BLOCK,
            slots=self.epilogue_floats(pixels * BLOCK),
            end=0,
        )
        return _laid_out(sizes)


class WinogradGradientSchedule(WinogradSchedule[WinogradGradient], of=WinogradGradient):
    """A task sums one BLOCK of channels and one of filters over one part of the tiles."""

    @property
    def blocks(self) -> int:
        geometry = self.op.geometry
        channel_blocks = ceil_div(geometry.group_channels, BLOCK)
        return geometry.group_blocks * channel_blocks * ceil_div(geometry.group_filters, BLOCK)

    @property
    def wanted_parts(self) -> int:
        tiles = self.op.geometry.tiles
        parts = min(ceil_div(WANTED_TASKS, self.blocks), ceil_div(tiles, 2 * GRADIENT_TILES))
        return ceil_div(tiles, ceil_div(tiles, parts))  # so that none is empty

    @property
    def task_tiles(self) -> int:
        return ceil_div(self.op.geometry.tiles, self.wanted_parts if self.op.is_split else 1)

    @property
    def tasks(self) -> int:
        return self.blocks * ceil_div(self.op.geometry.tiles, self.task_tiles)

    @cached_property
    def buffers(self) -> Buffers:
        geometry, strip = self.op.geometry, TILE_ROWS * BLOCK
        sizes = Buffers(
            rows=2 * TILE_ROWS,  # an offset takes two floats
            a_rows=2 * BLOCK,
            a_depth=2 * GRADIENT_TILES,
            zeros=BLOCK,
            halfway=geometry.points * strip,
            inputs=_matrix_floats(geometry, GRADIENT_TILES),
            right_factor=_matrix_floats(geometry, GRADIENT_TILES),
            sums=_matrix_floats(geometry, round_up(BLOCK, TILE_ROWS)),
            results=geometry.points * strip,
            slots=self.epilogue_floats(strip),
            end=0,
        )
        return _laid_out(sizes)


def _laid_out(sizes: Buffers) -> Buffers:
    """From the size of each piece to its start."""
    return Buffers(*regions(*sizes[:-1]))


def _matrix_floats(geometry: Geometry, rows: int) -> int:
    """A matrix [rows, BLOCK] for each point. A vector's gap keeps them in different cache sets."""
    return geometry.points * (rows * BLOCK + WIDEST_VECTOR)


def _transposed_filter_floats(geometry: Geometry) -> int:
    return geometry.taps**2 * WIDEST_VECTOR * BLOCK
