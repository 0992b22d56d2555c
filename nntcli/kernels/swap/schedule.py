"""How transfers between the arena and a file are divided, and how long they take."""

from typing import NamedTuple

from nntcli.kernels.schedule import Schedule
from nntcli.ops.axes import Table, axes_of, merge
from nntcli.ops.dividing import ceil_div
from nntcli.ops.swap import SwapIn, SwapInRows, SwapOut, bytes_of
from nntcli.ops.tensor import View

TASK_BYTES = 2**19

# With the file in the page cache.
TRANSFER_SECONDS = 10e-6
SYSTEM_CALL_SECONDS = 0.5e-6
READ_BYTES_PER_SECOND = 25e9
WRITTEN_BYTES_PER_SECOND = 11e9


def read_seconds(size: int) -> float:
    return TRANSFER_SECONDS + size / READ_BYTES_PER_SECOND


def write_seconds(size: int) -> float:
    return TRANSFER_SECONDS + size / WRITTEN_BYTES_PER_SECOND


class Runs(NamedTuple):
    """A place in a file, as runs of consecutive bytes."""

    number: int
    size: int
    pitch: int  # from the start of one run to the start of the next


def runs_of(place: View) -> Runs:
    dtype = place.tensor.dtype
    if place.is_dense:
        return Runs(1, bytes_of(place), 0)
    columns, rows = merge(axes_of(place), leader=0)
    assert columns.strides == (1,)
    return Runs(rows.size, dtype.bytes_of(columns.size), dtype.bytes_of(rows.strides[0]))


class SwapInSchedule(Schedule[SwapIn], of=SwapIn):
    @property
    def variant(self) -> str:
        return self.op.kernel  # it moves bytes, whatever their type

    @property
    def runs(self) -> Runs:
        return runs_of(self.op.place)

    @property
    def tasks(self) -> int:
        return ceil_div(self.op.size, TASK_BYTES)

    @property
    def request(self) -> Table | None:
        if upcoming := self.op.upcoming:
            return Table((upcoming, bytes_of(upcoming)))
        return None

    @property
    def seconds(self) -> float:
        return read_seconds(self.op.size) + (self.runs.number - 1) * SYSTEM_CALL_SECONDS


class SwapInRowsSchedule(Schedule[SwapInRows], of=SwapInRows):
    """One task, since an index may pick a row twice."""

    @property
    def variant(self) -> str:
        return self.op.kernel

    @property
    def picks(self) -> int:
        return self.op.index.size

    @property
    def rows(self) -> int:
        return self.op.out.shape[0]

    @property
    def seconds(self) -> float:
        return read_seconds(self.op.size) + self.op.likely_rows * SYSTEM_CALL_SECONDS


class SwapOutSchedule(Schedule[SwapOut], of=SwapOut):
    """One task, since file systems let only one thread at a time write to a file."""

    @property
    def variant(self) -> str:
        return self.op.kernel

    @property
    def runs(self) -> Runs:
        return runs_of(self.op.place)

    @property
    def seconds(self) -> float:
        return write_seconds(self.op.size) + (self.runs.number - 1) * SYSTEM_CALL_SECONDS
