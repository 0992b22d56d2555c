"""How lookups and their gradients are divided into tasks."""

from typing import NamedTuple, TypeVar

from nntcli.kernels.schedule import TASK_FLOATS, Schedule
from nntcli.ops.dividing import ceil_div, even_share
from nntcli.ops.dtypes import Kind
from nntcli.ops.gather import Gather, Scatter

MAX_SCANS = 8
"""The most tasks that share one plane of a Scatter, since each scans all of its indices."""

AnyLookup = TypeVar("AnyLookup", Gather, Scatter)


class Lookup(NamedTuple):
    planes: int
    entries: int  # of the op's slice of the table
    picks: int
    width: int
    index_width: int
    index_limit: int  # an index must be below it, to be both exact and inside the whole table
    first_entry: int
    plane_stride: int  # of the table


class LookupSchedule(Schedule[AnyLookup]):
    @property
    def table_shape(self) -> tuple[int, ...]:
        return self.op.table.shape

    @property
    def lookup(self) -> Lookup:
        table, index = self.op.table, self.op.index
        planes, entries, width = self.table_shape
        _, picks, index_width = index.shape
        limit = min(self.op.entries or entries, index.tensor.dtype.exact_integers)
        first_entry, plane_stride = self.op.first_entry, table.strides[0]
        return Lookup(planes, entries, picks, width, index_width, limit, first_entry, plane_stride)

    @property
    def variant(self) -> str:
        """The index may be an integer or a float, so an integer type has to be named too."""
        dtype = self.op.index.tensor.dtype
        if dtype.kind is Kind.INTEGER:
            return f"{super().variant}.index={dtype}"
        return super().variant


class GatherSchedule(LookupSchedule[Gather], of=Gather):
    """A task fills `task_rows` consecutive picks."""

    @property
    def first_sample(self) -> int:
        return self.op.samples.start

    @property
    def sample_count(self) -> int:
        return len(self.op.samples)

    @property
    def task_rows(self) -> int:
        return max(TASK_FLOATS // 4 // self.lookup.width, 1)

    @property
    def tasks(self) -> int:
        return ceil_div(self.lookup.planes * self.lookup.picks, self.task_rows)


class ScatterSchedule(LookupSchedule[Scatter], of=Scatter):
    """A task owns `task_rows` consecutive entries: whole planes, if each value has an index."""

    @property
    def task_rows(self) -> int:
        planes, entries, width = self.op.table.shape
        if self.lookup.index_width == width:
            return entries * even_share(planes, ceil_div(TASK_FLOATS, entries * width))
        most_rows = max(TASK_FLOATS // width, ceil_div(entries, MAX_SCANS))
        return even_share(planes * entries, most_rows)

    @property
    def tasks(self) -> int:
        return ceil_div(self.lookup.planes * self.lookup.entries, self.task_rows)
