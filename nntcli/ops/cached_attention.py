"""Attention in incremental inference, where caches hold the keys and values of earlier positions.

All views are dense [batch, positions, heads, width]. A cache has room for the whole sequence, and
its rows after the step's own hold anything.
"""

from nntcli.ops.controls import FIRST_POSITION
from nntcli.ops.op import Input, Op, Output, RowOp, Updated


class AppendToCache(RowOp, kernel="append_to_cache"):
    """cache[:, first_position : first_position + length] = x"""

    cache: Updated
    x: Input
    first_position: Input = FIRST_POSITION

    @property
    def matrix(self) -> tuple[int, int]:
        batch, length, heads, width = self.x.shape
        return batch * length, heads * width

    @property
    def length(self) -> int:
        return self.x.shape[1]

    @property
    def capacity(self) -> int:
        return self.cache.shape[1]


class AttendToCache(Op, kernel="attend_to_cache"):
    """out = softmax(scale * query . key) @ value, over the positions up to each query's own.

    It is for a few queries; `Attend` is quicker for many. The caches may have fewer heads, each of
    which serves a group of the query's.
    """

    out: Output
    query: Input
    key: Input
    value: Input
    scale: float
    first_position: Input = FIRST_POSITION
