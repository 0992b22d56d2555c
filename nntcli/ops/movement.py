"""Ops that only move values."""

from functools import cached_property

from nntcli.ops.axes import Axis, axes_of, merge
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
        return (
            len(self.axes) > 1
            and self.axes[0].strides[0] == self.axes[1].strides[1] == 1 < self.axes[0].strides[1]
        )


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
