"""Moving values between the arena and a file."""

from nntcli.ops.controls import BAD_TRANSFER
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


class SwapOut(Transfer, kernel="swap_out"):
    place: Output
    source: Input
    failed: Updated = BAD_TRANSFER
