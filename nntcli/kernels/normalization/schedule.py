"""Normalization takes sums over the rows of a matrix in two steps, and applies them as a Map.

Each task sums its own rows into one row of partial results, which a second op then combines.
"""

from collections.abc import Iterator
from math import gcd

from nntcli.kernels.reduction.schedule import part_size
from nntcli.kernels.schedule import WIDEST_VECTOR, RowSchedule, Schedule
from nntcli.ops.dividing import ceil_div
from nntcli.ops.map import assign
from nntcli.ops.normalization import ColumnCorrelations, ColumnMoments, Normalize
from nntcli.ops.op import Input, MaybeInput, Op, Output, RowOp
from nntcli.ops.reduction import Sum
from nntcli.ops.tensor import Role, View, new_tensor


class PartialSums(RowOp):
    """The outputs have one row for each task."""


class PartialMoments(PartialSums, kernel="partial_moments"):
    means: Output
    squares: Output  # the summed squared distances from each part's mean
    x: Input


class PartialCorrelations(PartialSums, kernel="partial_correlations"):
    products: Output
    totals: Output
    dy: Input
    x: Input
    mean: MaybeInput


class JoinMoments(Op, kernel="join_moments"):
    """The mean and biased variance of all `rows`, from those of parts that had `task_rows` each."""

    mean: Output
    variance: Output
    means: Input
    squares: Input
    rows: int
    columns: int
    task_rows: int


class PartialSumsSchedule(RowSchedule[PartialSums], of=PartialSums):
    @property
    def task_rows(self) -> int:
        return part_size(self.op.rows, self.op.columns)


class MomentsSchedule(Schedule[ColumnMoments], of=ColumnMoments):
    def expand(self) -> Iterator[Op]:
        mean, variance, x = self.op.mean, self.op.variance, self.op.x
        rows, columns = x.shape
        means, squares = _new_partials(mean, x), _new_partials(variance, x)
        yield PartialMoments(means, squares, x)
        yield JoinMoments(mean, variance, means, squares, rows, columns, part_size(rows, columns))


class CorrelationsSchedule(Schedule[ColumnCorrelations], of=ColumnCorrelations):
    def expand(self) -> Iterator[Op]:
        op = self.op
        dy, x, mean = op.dy, op.x, op.mean
        rows, columns = x.shape
        # Batch norm of a few channels would leave most of a vector idle, so rows are joined.
        if mean and columns < WIDEST_VECTOR and (joined := gcd(rows, WIDEST_VECTOR)) > 1:
            repeated = new_tensor(f"{mean.tensor.name}:repeated", (joined, columns), Role.WORKSPACE)
            yield assign(repeated, mean)
            dy, x, mean = dy.reshape(-1, repeated.size), x.reshape(-1, repeated.size), repeated
        products, totals = _new_partials(op.products, x), _new_partials(op.totals, x)
        yield PartialCorrelations(products, totals, dy, x, mean)
        yield Sum(op.products, products.reshape(-1, columns))
        yield Sum(op.totals, totals.reshape(-1, columns))


class NormalizeSchedule(Schedule[Normalize], of=Normalize):
    def expand(self) -> Iterator[Op]:
        op = self.op
        yield assign(op.scale, op.scale_formula)
        yield assign(op.y, op.applied_to(op.x, op.scale))


def _new_partials(result: View, x: View) -> View:
    rows, columns = x.shape
    tasks = ceil_div(rows, part_size(rows, columns))
    return new_tensor(f"{result.tensor.name}:by_task", (tasks, columns), Role.WORKSPACE)
