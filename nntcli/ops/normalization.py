"""Batch normalization's ops, on matrices with one column for each channel."""

from nntcli.ops.elementwise import Activation
from nntcli.ops.op import Input, MaybeInput, Op, Output, RowOp, Updated
from nntcli.ops.reduction import part_rows


class ColumnReduction(RowOp):
    """Each task writes one row of its outputs: see `reduction.new_partials`."""

    @property
    def task_rows(self) -> int:
        return part_rows(self.rows, self.columns)


class PartialMoments(ColumnReduction, kernel="partial_moments"):
    means: Output
    squares: Output  # summed squared distances from each part's mean
    x: Input


class BatchStatistics(Op, kernel="batch_statistics"):
    """Join the partial moments of `rows` rows, and move the moving statistics towards them."""

    mean: Output
    variance: Output
    moving_mean: Updated
    moving_variance: Updated
    means: Input
    squares: Input
    rows: int
    columns: int
    pull: float  # 1 - momentum

    @property
    def task_rows(self) -> int:
        return part_rows(self.rows, self.columns)


class Normalize(RowOp, kernel="normalize"):
    y: Output
    x: Input
    mean: Input
    variance: Input
    gamma: Input
    beta: Input
    epsilon: float
    activation: Activation = Activation.NONE

    may_overwrite = ("x",)


class NormalizeGradient(ColumnReduction, kernel="normalize_gradient"):
    gamma_partials: Output
    beta_partials: Output
    dy: Input
    x: Input
    mean: Input
    variance: Input
    epsilon: float


class NormalizeDerivative(RowOp, kernel="normalize_derivative"):
    """Without the last four views, the statistics are taken as constants."""

    dx: Output
    dy: Input
    variance: Input
    gamma: Input
    epsilon: float
    x: MaybeInput = None
    mean: MaybeInput = None
    gamma_gradient: MaybeInput = None
    beta_gradient: MaybeInput = None

    may_overwrite = ("dy", "x")
