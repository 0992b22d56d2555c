"""Ops that only move values."""

from functools import cached_property
from typing import NamedTuple

from nntcli.ops.axes import Axis, Walk, extent, merge, walk
from nntcli.ops.op import TASK_FLOATS, Input, Op, Output, RowOp, ceil_div, even_share


class Plane(NamedTuple):
    """The two axes that a copy handles with vectors. Strides are in elements."""

    rows: int
    out_row_stride: int
    source_row_stride: int
    columns: int
    out_column_stride: int
    source_column_stride: int


class Copy(Op, kernel="copy"):
    """Between any two views of one shape. A copy that changes no layout becomes a view."""

    out: Output
    source: Input

    @cached_property
    def axes(self) -> list[Axis]:
        """Fastest first in `out`, but with the source's fastest axis second, to be transposed."""
        strides = zip(self.out.strides, self.source.strides, strict=True)
        axes = merge(map(Axis, self.out.shape, strides), leader=0)
        axes[1:] = sorted(axes[1:], key=lambda axis: axis.strides[1] != 1)
        return axes + [Axis(1, (1, 1))] * (2 - len(axes))

    @property
    def plane(self) -> Plane:
        columns, rows = self.axes[:2]
        return Plane._make((rows.size, *rows.strides, columns.size, *columns.strides))

    @property
    def out_planes(self) -> Walk:
        return walk(self.axes[2:], 0)

    @property
    def source_planes(self) -> Walk:
        return walk(self.axes[2:], 1)

    @property
    def block_rows(self) -> int:
        return even_share(self.plane.rows, max(TASK_FLOATS // self.plane.columns, 16), 16)

    @property
    def blocks(self) -> int:
        return extent(self.axes[2:]) * ceil_div(self.plane.rows, self.block_rows)

    @property
    def task_blocks(self) -> int:
        return ceil_div(self.blocks, ceil_div(self.out.size, TASK_FLOATS))

    @property
    def tasks(self) -> int:
        return ceil_div(self.blocks, self.task_blocks)


class Pad(RowOp, kernel="pad"):
    """Set each plane of source[planes, height, width] into a larger plane of zeros."""

    out: Output
    source: Input
    top: int
    left: int

    @property
    def matrix(self) -> tuple[int, int]:
        planes, height, width = self.out.shape
        return planes * height, width

    @property
    def out_height(self) -> int:
        return self.out.shape[1]

    @property
    def height(self) -> int:
        return self.source.shape[1]

    @property
    def width(self) -> int:
        return self.source.shape[2]
