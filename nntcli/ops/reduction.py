"""Sums over many rows. Tasks write partial sums, which a second op adds in a fixed order."""

from collections.abc import Iterator
from enum import IntEnum

from nntcli.ops.op import (
    TASK_FLOATS,
    FlatOp,
    Input,
    MaybeInput,
    Op,
    Output,
    Updated,
    ceil_div,
    even_share,
    round_up,
)
from nntcli.ops.tensor import Role, View, new_tensor

MOST_PARTS = 64


def part_rows(rows: int, columns: int) -> int:
    """The rows behind each partial sum of a `rows` x `columns` matrix."""
    return even_share(rows, max(TASK_FLOATS // max(columns, 16), ceil_div(rows, MOST_PARTS), 64))


def new_partials(name: str, x: View) -> View:
    """Room for the partial sums of the columns of x."""
    rows, columns = x.shape
    parts = ceil_div(rows, part_rows(rows, columns))
    return new_tensor(name, (parts, columns), Role.WORKSPACE)


class SumRows(Op, kernel="sum_rows"):
    """out[part] = the sum of that part's `task_rows` rows of x, plus `addend` if there is one."""

    out: Output
    x: Input
    task_rows: int
    addend: MaybeInput = None

    @property
    def rows(self) -> int:
        return self.x.shape[0]

    @property
    def columns(self) -> int:
        return self.x.shape[1]

    @property
    def task_columns(self) -> int:
        return round_up(ceil_div(TASK_FLOATS, self.task_rows), 256)

    @property
    def tasks(self) -> int:
        return ceil_div(self.rows, self.task_rows) * ceil_div(self.columns, self.task_columns)


def sum_rows(out: View, x: View, addend: View | None = None) -> Iterator[Op]:
    """out[columns] = the sum of the rows of x[rows, columns], plus addend[columns]."""
    rows, columns = x.shape
    if (task_rows := part_rows(rows, columns)) < rows:
        partials = new_partials(f"{out.tensor.name}:partials", x)
        yield SumRows(partials, x, task_rows)
        x = partials
    yield SumRows(out, x, x.shape[0], addend)


class Penalty(IntEnum):
    SQUARE = 0  # (x - target)^2
    LOG = 1  # -target * ln(x)
    SIGMOID_LOG = 2  # the cross entropy of sigmoid(x) and target


class SumPenalties(FlatOp, kernel="sum_penalties"):
    """One partial sum for each task. No target means zeros."""

    partials: Output
    x: Input
    target: MaybeInput
    penalty: Penalty

    @property
    def count(self) -> int:
        return self.x.size


class AddToTotal(Op, kernel="add_to_total"):
    total: Updated  # float64
    partials: Input
    factor: float

    @property
    def count(self) -> int:
        return self.partials.size


def add_penalty(
    total: View, penalty: Penalty, x: View, target: View | None, factor: float
) -> Iterator[Op]:
    """total += factor * the sum of the penalty over all elements."""
    parts = ceil_div(x.size, TASK_FLOATS)
    partials = new_tensor(f"{x.tensor.name}:penalties", (parts,), Role.WORKSPACE)
    yield SumPenalties(partials, x, target, penalty)
    yield AddToTotal(total, partials, factor)
