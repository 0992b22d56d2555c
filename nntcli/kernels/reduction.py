"""Sums, in an order that the shapes fix."""

from nntcli.kernels.functions import exp, log
from nntcli.kernels.language import Doubles, Floats, Vector, helper, kernel
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import flat_share, pieces, share
from nntcli.kernels.vector import absolute, keep_first, load, maximum, splat, store, sum_lanes
from nntcli.ops.reduction import Penalty

SQUARE, LOG, _ = map(int, Penalty)

ROW_BLOCK = 16
"""Rows that are walked together, a vector's width at a time, so that their lines stay cached."""


@helper
def column_sum(x: Floats, rows: int, columns: int, lanes: int) -> Vector:
    """Down the first `lanes` columns of x[rows, columns]."""
    total = splat(0)
    for row in range(rows):
        total += load(x + row * columns, lanes)
    return total


@helper
def accumulate(totals: Floats, value: Vector, lanes: int, is_first: bool) -> None:
    store(totals, value if is_first else load(totals, lanes) + value, lanes)


@kernel
def sum_rows(
    task: int,
    out: Floats,
    x: Floats,
    addend: Floats,
    rows: int,
    columns: int,
    task_rows: int,
    task_columns: int,
) -> None:
    """out[parts, columns] = sums of `task_rows` rows of x[rows, columns], plus addend[columns]."""
    part, column_block = divmod(task, pieces(columns, task_columns))
    start, end = share(part, task_rows, rows)
    left, right = share(column_block, task_columns, columns)
    for top in range(start, end, ROW_BLOCK):
        for j in range(left, right, LANES):
            lanes = right - j
            total = column_sum(x + (top * columns + j), min(ROW_BLOCK, end - top), columns, lanes)
            if addend and top == start:
                total += load(addend + j, lanes)
            accumulate(out + (part * columns + j), total, lanes, top == start)


@kernel
def sum_penalties(
    task: int, partials: Floats, x: Floats, target: Floats, count: int, penalty: int
) -> None:
    """partials[task] = the sum of a `Penalty` over the task's share of x and target[count]."""
    start, end = flat_share(task, count)
    total = splat(0)
    for i in range(start, end, LANES):
        value, wanted = load(x + i, end - i), load(target + i, end - i if target else 0)
        if penalty == SQUARE:
            cost = (value - wanted) * (value - wanted)
        elif penalty == LOG:
            cost = -wanted * log(value + 1e-20)
        else:
            cost = maximum(0, value) - value * wanted + log(1 + exp(-absolute(value)))
        total += keep_first(cost, end - i, 0)
    partials[task] = sum_lanes(total)


@kernel
def add_to_total(total: Doubles, partials: Floats, count: int, factor: float) -> None:
    """total[0] += factor * the sum of partials[count], in double precision."""
    added = 0.0
    for i in range(count):
        added += partials[i]
    total[0] += factor * added
