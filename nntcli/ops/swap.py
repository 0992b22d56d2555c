"""Moving a tensor between the arena and a file."""

from nntcli.ops.axes import Table
from nntcli.ops.controls import BAD_TRANSFER
from nntcli.ops.dividing import ceil_div
from nntcli.ops.op import Input, Op, Output, Updated
from nntcli.ops.tensor import View

FILE_SPAN = 2**46
"""The address of a byte of a file is its position plus this times the file's descriptor."""

TASK_BYTES = 2**19


def bytes_of(view: View) -> int:
    return view.tensor.dtype.bytes_of(view.size)


class Transfer(Op):
    """Its views are runs of consecutive values, which it takes as bytes."""

    @property
    def size(self) -> int:
        return bytes_of(self.writes[0])

    @property
    def variant(self) -> str:
        return self.kernel


class SwapIn(Transfer, kernel="swap_in"):
    """As it starts, it asks for the `upcoming` place to be brought from the disk."""

    out: Output
    place: Input
    upcoming: View | None = None
    failed: Updated = BAD_TRANSFER

    @property
    def request(self) -> Table | None:
        return self.upcoming and Table((self.upcoming, bytes_of(self.upcoming)))

    @property
    def tasks(self) -> int:
        return ceil_div(self.size, TASK_BYTES)


class SwapOut(Transfer, kernel="swap_out"):
    """One task, since file systems let only one thread at a time write to a file."""

    place: Output
    source: Input
    failed: Updated = BAD_TRANSFER
