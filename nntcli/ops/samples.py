"""Reading samples from a file straight into their planned place."""

from enum import IntEnum

from nntcli.ops.dividing import even_share
from nntcli.ops.op import Input, MaybeInput, Op, Output, RowOp, Updated


class Encoding(IntEnum):
    FLOATS = 0
    BYTES = 1


class Shuffle(Op, kernel="shuffle"):
    """Takes places in a permutation of 0 .. count - 1 to the numbers there.

    The permutation is a function of the two `seeds`, so it takes no memory however long it is.
    """

    picks: Updated
    seeds: Input
    count: int

    @property
    def size(self) -> int:
        return self.picks.size


class ReadSamples(RowOp, kernel="read_samples"):
    """out[row] = the `stored` values at byte `start + picks[row] * record_bytes` of the file.

    With fewer values stored than a row holds, they are class numbers, and become one-hot.
    """

    out: Output
    failed: Updated  # set to 1 + the number of a sample that could not be read
    picks: Input
    affine: MaybeInput  # [2, channels]: each channel's factor, then its offset
    descriptor: int
    start: int
    record_bytes: int
    stored: int
    encoding: Encoding

    @property
    def matrix(self) -> tuple[int, ...]:
        return self.out.shape

    @property
    def channels(self) -> int:
        return self.affine.shape[1] if self.affine else 0

    @property
    def task_rows(self) -> int:
        # However short the row, it costs a system call.
        return even_share(self.rows, min(super().task_rows, 16))
