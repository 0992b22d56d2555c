"""Ops that treat each row of a matrix alone."""

from nntcli.ops.op import Input, MaybeOutput, Output, RowOp


class Softmax(RowOp, kernel="softmax"):
    """y = exp(x) / the row's sum of exp(x)"""

    y: Output
    x: Input
    log_sums: MaybeOutput = None  # [rows]; ln(y) = x - log_sums, even where y underflows

    may_overwrite = ("x",)


class SoftmaxDerivative(RowOp, kernel="softmax_derivative"):
    """dx = y * (dy - the row's sum of y * dy)"""

    dx: Output
    dy: Input
    y: Input

    may_overwrite = ("dy", "y")


class RescaleRows(RowOp, kernel="rescale_rows"):
    """y = (x - min) / (max - min), for each row"""

    y: Output
    x: Input

    may_overwrite = ("x",)


class SquaredDistances(RowOp, kernel="squared_distances"):
    """out[rows, points] = the squared distance from each row of x to each point.

    It subtracts first, because expanding the square into a matrix product loses small distances.
    """

    out: Output
    x: Input
    points: Input

    @property
    def point_count(self) -> int:
        return self.points.shape[0]
