"""Ops that treat each row of a matrix alone."""

from nntcli.ops.op import Input, MaybeOutput, Output, RowOp


class Softmax(RowOp, kernel="softmax"):
    y: Output
    x: Input
    log_sums: MaybeOutput = None  # [rows]; ln(y) = x - log_sums, even where y underflows

    may_overwrite = ("x",)


class SoftmaxDerivative(RowOp, kernel="softmax_derivative"):
    dx: Output
    dy: Input
    y: Input

    may_overwrite = ("dy", "y")


class RescaleRows(RowOp, kernel="rescale_rows"):
    """Map each row's range onto 0 .. 1."""

    y: Output
    x: Input

    may_overwrite = ("x",)


class Standardize(RowOp, kernel="standardize"):
    """y = (x - mean) * inverse, where inverse[rows] = 1 / sqrt(variance + epsilon)"""

    y: Output
    inverse: Output
    x: Input
    epsilon: float

    may_overwrite = ("x",)


class StandardizeDerivative(RowOp, kernel="standardize_derivative"):
    dx: Output
    dy: Input
    y: Input
    inverse: Input
    gains: Input  # [columns]; what dy is multiplied by first

    may_overwrite = ("dy", "y")


class SquaredDistances(RowOp, kernel="squared_distances"):
    """From each row to each point. Expanding the square into a product would lose small ones."""

    out: Output
    x: Input
    points: Input

    @property
    def point_count(self) -> int:
        return self.points.shape[0]
