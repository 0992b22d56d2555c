"""Reading samples from a file straight into their planned place."""

from enum import IntEnum

from nntcli.ops.dividing import even_share
from nntcli.ops.op import Input, MaybeInput, Op, Output, RowOp, Updated

DOUBLES_AT_ONCE = 2**12


class Encoding(IntEnum):
    """How a file stores its values. Each is the bytes of one."""

    BYTES = 1
    FLOATS = 4
    DOUBLES = 8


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
    Values are scaled in float64, so a large mean is gone before float32 rounds them.
    """

    out: Output
    failed: Updated  # set to 1 + the number of a sample that could not be read
    picks: Input
    affine: MaybeInput  # [2, channels]: the bits of each channel's float64 factor, then offset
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
    def workspace_bytes(self) -> int:
        return 8 * min(self.stored, DOUBLES_AT_ONCE) if self.encoding is Encoding.DOUBLES else 0

    @property
    def task_rows(self) -> int:
        # However short the row, it costs a system call.
        return even_share(self.rows, min(super().task_rows, 16))
