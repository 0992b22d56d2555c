"""A transposition is a stack of matrices, each of which is cut into blocks of rows."""

from typing import NamedTuple

from nntcli.kernels.schedule import TASK_FLOATS, WIDEST_VECTOR, Schedule
from nntcli.ops.axes import Walk, extent, walk
from nntcli.ops.dividing import ceil_div, even_share
from nntcli.ops.movement import Transpose

OUT, SOURCE = range(2)  # the order of an axis's strides


class Plane(NamedTuple):
    """One matrix. The output holds it row by row, and the source column by column."""

    rows: int
    columns: int
    out_row_stride: int
    source_column_stride: int


class TransposeSchedule(Schedule[Transpose], of=Transpose):
    @property
    def plane(self) -> Plane:
        columns, rows = self.op.axes[:2]
        return Plane(rows.size, columns.size, rows.strides[OUT], columns.strides[SOURCE])

    @property
    def out_planes(self) -> Walk:
        return walk(self.op.axes[2:], OUT)

    @property
    def source_planes(self) -> Walk:
        return walk(self.op.axes[2:], SOURCE)

    @property
    def block_rows(self) -> int:
        most = max(TASK_FLOATS // self.plane.columns, WIDEST_VECTOR)
        return even_share(self.plane.rows, most, WIDEST_VECTOR)

    @property
    def blocks(self) -> int:
        return extent(self.op.axes[2:]) * ceil_div(self.plane.rows, self.block_rows)

    @property
    def task_blocks(self) -> int:
        return ceil_div(self.blocks, ceil_div(self.op.out.size, TASK_FLOATS))

    @property
    def tasks(self) -> int:
        return ceil_div(self.blocks, self.task_blocks)
