"""Picking values by indices that are stored as floats, and adding derivatives back by them.

The table is [planes, entries, width] and the picked values [planes, picks, width]. The index is
[planes, picks, width], or [planes, picks, 1] to pick whole rows. All are dense.
"""

from typing import NamedTuple

from nntcli.ops.controls import BAD_INDEX
from nntcli.ops.dividing import TASK_FLOATS, ceil_div, even_share
from nntcli.ops.dtypes import FLOAT16
from nntcli.ops.op import Input, Op, Output, Updated
from nntcli.ops.tensor import View

EXACT_INDICES = 2**24
"""Indices must be below this. From here on, float32 rounds some whole numbers to a neighbour."""

EXACT_HALF_INDICES = 2**11
"""The same bound for indices that have been through float16."""

MOST_SCANS = 8


class Lookup(NamedTuple):
    planes: int
    entries: int
    picks: int
    width: int
    index_width: int
    index_limit: int  # an index must be below it, to be both exact and in the table


def _lookup(table: View, index: View) -> Lookup:
    planes, entries, width = table.shape
    exact = EXACT_HALF_INDICES if index.tensor.dtype is FLOAT16 else EXACT_INDICES
    return Lookup(planes, entries, index.shape[1], width, index.shape[2], min(entries, exact))


class Gather(Op, kernel="gather"):
    out: Output
    table: Input
    index: Input
    samples: range  # of the batch, to say whose index is out of range
    bad_index: Updated = BAD_INDEX

    @property
    def first_sample(self) -> int:
        return self.samples.start

    @property
    def sample_count(self) -> int:
        return len(self.samples)

    @property
    def lookup(self) -> Lookup:
        return _lookup(self.table, self.index)

    @property
    def task_rows(self) -> int:
        return max(TASK_FLOATS // 4 // self.lookup.width, 1)

    @property
    def tasks(self) -> int:
        return ceil_div(self.lookup.planes * self.lookup.picks, self.task_rows)


class Scatter(Op, kernel="scatter"):
    """table = the sum of the values that picked each entry. The table is float32.

    A task owns a range of entries; where each value has an index of its own, whole planes.
    """

    table: Output
    values: Input
    index: Input

    @property
    def lookup(self) -> Lookup:
        return _lookup(self.table, self.index)

    @property
    def task_rows(self) -> int:
        planes, entries, _, width, index_width, _ = self.lookup
        if index_width == width:
            return entries * even_share(planes, ceil_div(TASK_FLOATS, entries * width))
        # Each task that owns part of a plane scans all of that plane's indices.
        return even_share(
            planes * entries, max(TASK_FLOATS // width, ceil_div(entries, MOST_SCANS))
        )

    @property
    def tasks(self) -> int:
        return ceil_div(self.lookup.planes * self.lookup.entries, self.task_rows)
