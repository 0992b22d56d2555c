"""Resampling pictures along an affine map, which crops, turns and mirrors them."""

from nntcli.ops.op import Input, MaybeInput, Output, RowOp


class Warp(RowOp, kernel="warp"):
    """Each pixel of y is interpolated bilinearly from x, at places[sample] @ (column, row, 1).

    x and y are dense [batch, channels, height, width], at least 2 x 2. Beyond its edges, x repeats
    its outermost pixels. The first K channels then become colors[sample] @ (those channels, 1).
    """

    y: Output
    x: Input
    places: Input  # [batch, 2, 3], for the column and then the row
    colors: MaybeInput = None  # [batch, K, K + 1]

    @property
    def matrix(self) -> tuple[int, int]:
        batch, channels, height, width = self.x.shape
        return batch * height, channels * width

    @property
    def channels(self) -> int:
        return self.x.shape[1]

    @property
    def height(self) -> int:
        return self.x.shape[2]

    @property
    def width(self) -> int:
        return self.x.shape[3]

    @property
    def color_channels(self) -> int:
        return self.colors.shape[1] if self.colors else 0
