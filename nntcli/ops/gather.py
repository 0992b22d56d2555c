"""Picking values from a table by index, and adding their derivatives back by the same indices.

The table is [planes, entries, width] and the picked values are [planes, picks, width]. The index
is [planes, picks, width], or [planes, picks, 1] to pick whole rows. It is int32, or a float whose
fraction is dropped. All are dense, except that there may be gaps between the table's planes.

Both ops can work on a range of a table's entries. `table` is then that slice, `first_entry` is
where it starts, and `entries` is the size of the whole table.
"""

from functools import cached_property

from nntcli.ops.controls import BAD_INDEX
from nntcli.ops.dtypes import FLOAT16, FLOAT32
from nntcli.ops.op import Input, Op, Output, Updated
from nntcli.ops.tensor import View

EXACT_INDICES = FLOAT32.exact_integers
"""Indices that pass through float32 must be below this."""

EXACT_HALF_INDICES = FLOAT16.exact_integers


class Gather(Op, kernel="gather"):
    """out[plane, pick] = table[plane, index[plane, pick]]

    On a range of entries, it fills only the values whose index is in the range. The range that
    starts at 0 must run first.
    """

    out: Output
    table: Input
    index: Input
    samples: range  # of the batch, to report which sample has an index that is out of range
    bad_index: Updated = BAD_INDEX
    first_entry: int = 0
    entries: int | None = None

    @cached_property
    def reads(self) -> list[View]:
        """A later range keeps what the earlier ones have filled in."""
        views = self._views("read")
        return [*views, self.out] if self.first_entry else views

    @property
    def table_rows(self) -> tuple[int, int]:
        """The number of rows in which a plane is stored, and the entries that each holds."""
        return self.table.shape[1], 1


class Scatter(Op, kernel="scatter"):
    """table[plane, entry] = the sum of values[plane, pick] where index[plane, pick] is entry

    The table is float32. On a range of entries, the other values are left out.
    """

    table: Output
    values: Input
    index: Input
    first_entry: int = 0
    entries: int | None = None

    adds = False


class ScatterAdd(Scatter, kernel="scatter"):
    """Adds those sums to the table, instead of overwriting it."""

    table: Updated

    adds = True
