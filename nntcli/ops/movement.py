"""Ops that only move values."""

from functools import cached_property
from typing import NamedTuple

from nntcli.ops.axes import Axis, Walk, axes_of, extent, merge, walk
from nntcli.ops.dividing import TASK_FLOATS, WIDEST_VECTOR, ceil_div, even_share
from nntcli.ops.op import Input, Op, Output, RowOp


class Plane(NamedTuple):
    """A matrix whose columns are consecutive in the output, and whose rows are in the source."""

    rows: int
    columns: int
    out_row_stride: int
    source_column_stride: int


class Transpose(Op, kernel="transpose"):
    """A copy between views whose fastest axes differ."""

    out: Output
    source: Input

    @cached_property
    def axes(self) -> list[Axis]:
        """The output's fastest axis, the source's, and then the others."""
        axes = merge(axes_of(self.out, self.source), leader=0)
        axes[1:] = sorted(axes[1:], key=lambda axis: axis.strides[1] != 1)
        return axes

    @property
    def is_possible(self) -> bool:
        return (
            len(self.axes) > 1
            and self.axes[0].strides[0] == self.axes[1].strides[1] == 1 < self.axes[0].strides[1]
        )

    @property
    def plane(self) -> Plane:
        columns, rows = self.axes[:2]
        return Plane(rows.size, columns.size, rows.strides[0], columns.strides[1])

    @property
    def out_planes(self) -> Walk:
        return walk(self.axes[2:], 0)

    @property
    def source_planes(self) -> Walk:
        return walk(self.axes[2:], 1)

    @property
    def block_rows(self) -> int:
        most = max(TASK_FLOATS // self.plane.columns, WIDEST_VECTOR)
        return even_share(self.plane.rows, most, WIDEST_VECTOR)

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
