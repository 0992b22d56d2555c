"""Ops that only move values."""

from functools import cached_property

from nntcli.ops.axes import Axis, axes_of, merge
from nntcli.ops.dtypes import Kind
from nntcli.ops.op import Input, Op, Output, RowOp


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
        """Whether both views are floats, and are consecutive along two different axes."""
        if len(self.axes) < 2 or any(v.tensor.dtype.kind is not Kind.FLOAT for v in self.views):
            return False
        columns, rows = self.axes[:2]
        return columns.strides[0] == 1 and rows.strides[1] == 1 and columns.strides[1] > 1


class Pad(RowOp, kernel="pad"):
    """Copies each plane of source[planes, height, width] into a larger plane of zeros."""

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
