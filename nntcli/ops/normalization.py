"""Batch normalization's sums, over matrices with one column for each channel.

Each task sums its own rows into one row of partial results.
"""

from nntcli.ops.dividing import ceil_div
from nntcli.ops.op import Input, MaybeInput, Op, Output, RowOp
from nntcli.ops.reduction import part_size
from nntcli.ops.tensor import Role, View, new_tensor


def new_partials(name: str, x: View) -> View:
    rows, columns = x.shape
    return new_tensor(name, (ceil_div(rows, part_size(rows, columns)), columns), Role.WORKSPACE)


class ColumnReduction(RowOp):
    @property
    def task_rows(self) -> int:
        return part_size(self.rows, self.columns)


class PartialMoments(ColumnReduction, kernel="partial_moments"):
    means: Output
    squares: Output  # summed squared distances from each part's mean
    x: Input


class JoinMoments(Op, kernel="join_moments"):
    """The mean and biased variance of `rows` rows, from their partial moments."""

    mean: Output
    variance: Output
    means: Input
    squares: Input
    rows: int
    columns: int

    @property
    def task_rows(self) -> int:
        return part_size(self.rows, self.columns)


class PartialCorrelations(ColumnReduction, kernel="partial_correlations"):
    """Sums of dy * (x - mean), and of dy."""

    products: Output
    totals: Output
    dy: Input
    x: Input
    mean: MaybeInput = None
