"""Moving values between the arena and a file."""

from dataclasses import KW_ONLY

from nntcli.ops.controls import BAD_TRANSFER
from nntcli.ops.dividing import ceil_div
from nntcli.ops.op import Input, Op, Output, Updated
from nntcli.ops.tensor import View


def bytes_of(view: View) -> int:
    return view.tensor.dtype.bytes_of(view.size)


class Transfer(Op):
    """Copies bytes. The view in the arena is dense.

    The `place` in the file is dense too, or it is some of the columns of a dense matrix.
    """

    @property
    def size(self) -> int:
        return bytes_of(self.writes[0])


class SwapIn(Transfer, kernel="swap_in"):
    """As it starts, it asks the system to read the `upcoming` place from the disk."""

    out: Output
    place: Input
    upcoming: View | None = None
    failed: Updated = BAD_TRANSFER


class SwapInRows(SwapIn, kernel="swap_in_rows"):
    """Reads only the rows of a table [rows, width] that a lookup needs, each to its own place.

    The int32 `index` has numbers of entries. Each row holds `row_entries` of them.
    """

    _: KW_ONLY
    index: Input
    first_entry: int
    row_entries: int
    entries: int  # of the whole table, of which this may be a range

    @property
    def likely_rows(self) -> int:
        """How many it reads, if all entries are equally likely."""
        return ceil_div(self.index.size * self.out.shape[0] * self.row_entries, self.entries)

    @property
    def row_bytes(self) -> int:
        return bytes_of(self.out) // self.out.shape[0]

    @property
    def size(self) -> int:
        return self.likely_rows * self.row_bytes


class SwapOut(Transfer, kernel="swap_out"):
    place: Output
    source: Input
    failed: Updated = BAD_TRANSFER
