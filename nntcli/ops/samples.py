"""Reading samples from a file straight into their planned place."""

from enum import IntEnum, auto

from nntcli.ops.op import Input, MaybeInput, Op, Output, RowOp, Updated
from nntcli.ops.tensor import View


class Encoding(IntEnum):
    """How a file stores its values, by NumPy's names. All are little-endian."""

    UINT8 = auto()
    FLOAT32 = auto()
    FLOAT64 = auto()
    INT32 = auto()
    INT64 = auto()


class Shuffle(Op, kernel="shuffle"):
    """picks[i] = permutation[picks[i]], for a permutation of 0 .. count - 1.

    The permutation is a function of the two `seeds`, so it takes no memory however long it is.
    """

    picks: Updated
    seeds: Input
    count: int

    @property
    def size(self) -> int:
        return self.picks.size


class ReadSamples(RowOp, kernel="read_samples"):
    """out[row] = the `stored` values that start `picks[row] * record_bytes` bytes into `records`.

    An int32 `out` takes any encoding. Fractions are dropped, and nothing is scaled.

    A float32 `out` takes bytes and floats. They are scaled in float64, so that a large mean is
    subtracted before float32 rounds them. If fewer values are stored than a row holds, they are
    class numbers, and become one-hot.
    """

    out: Output
    failed: Updated  # set to 1 + the number of a sample that could not be read
    picks: Input
    affine: MaybeInput  # [2, channels]: the bits of each channel's float64 factor, then offset
    records: View  # in a file; only its address counts
    record_bytes: int
    stored: int
    encoding: Encoding

    @property
    def matrix(self) -> tuple[int, ...]:
        return self.out.shape
