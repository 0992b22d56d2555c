"""Rotary position embedding."""

from nntcli.ops.axes import Float64Table
from nntcli.ops.op import Input, MaybeInput, Output, RowOp


class Rotate(RowOp, kernel="rotate"):
    """Turns columns j and j + width / 2 of each head by the angle position * frequencies[j].

    x and y are dense [batch, length, heads, width].
    """

    y: Output
    x: Input
    positions: MaybeInput  # int32 [length]; by default 0, 1, 2 and so on
    frequencies: Float64Table
    direction: int = 1  # -1 turns back, which is also the derivative

    may_overwrite = ("x",)

    @property
    def matrix(self) -> tuple[int, int]:
        batch, length, heads, width = self.x.shape
        return batch * length, heads * width

    @property
    def length(self) -> int:
        return self.x.shape[1]

    @property
    def width(self) -> int:
        return self.x.shape[3]
