"""Column sums for normalization layers.

x and dy are [rows, columns], statistics are [columns], and partial results are [tasks, columns].
"""

from nntcli.kernels.access import load, prefetch, store
from nntcli.kernels.language import Floats, Vector, helper, kernel
from nntcli.kernels.reduction.kernel import ROW_BLOCK, accumulate, column_sum
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces, share
from nntcli.kernels.vector import splat


@helper
def combine_moments(
    mean: Vector, squares: Vector, count: int, new_mean: Vector, new_squares: Vector, new_count: int
) -> tuple[Vector, Vector]:
    """The mean and the summed squared distances of two sets of rows together.

    Unlike a sum of raw squares, this stays accurate when the mean is far from zero.
    """
    distance, portion = new_mean - mean, new_count / (count + new_count)
    return mean + distance * portion, squares + new_squares + distance * portion * count * distance


@kernel
def partial_moments(
    task: int, means: Floats, squares: Floats, x: Floats, rows: int, columns: int, task_rows: int
) -> None:
    """The mean of the task's rows, and their summed squared distances from it."""
    start, end = share(task, task_rows, rows)
    for top in range(start, end, ROW_BLOCK):
        height = min(ROW_BLOCK, end - top)
        for j in range(0, columns, LANES):
            block, lanes, at = x + (top * columns + j), columns - j, task * columns + j
            mean, square = column_sum(block, height, columns, lanes) / height, splat(0)
            for row in range(height):
                distance = load(block + row * columns, lanes) - mean
                square += distance * distance
            if top > start:
                old_mean, old_square = load(means + at, lanes), load(squares + at, lanes)
                mean, square = combine_moments(
                    old_mean, old_square, top - start, mean, square, height
                )
            store(means + at, mean, lanes)
            store(squares + at, square, lanes)


@kernel
def join_moments(
    mean: Floats,
    variance: Floats,
    means: Floats,
    squares: Floats,
    rows: int,
    columns: int,
    task_rows: int,
) -> None:
    """The mean and biased variance of all rows, from the results of `partial_moments`."""
    for j in range(0, columns, LANES):
        lanes = columns - j
        centre, square = splat(0), splat(0)
        for part in range(pieces(rows, task_rows)):
            start, end = share(part, task_rows, rows)
            at = part * columns + j
            new_mean, new_square = load(means + at, lanes), load(squares + at, lanes)
            centre, square = combine_moments(
                centre, square, start, new_mean, new_square, end - start
            )
        store(mean + j, centre, lanes)
        store(variance + j, square / rows, lanes)


@kernel
def partial_correlations(
    task: int,
    products: Floats,
    totals: Floats,
    dy: Floats,
    x: Floats,
    mean: Floats,
    rows: int,
    columns: int,
    task_rows: int,
) -> None:
    """The task's sums of dy * (x - mean), and of dy."""
    start, end = share(task, task_rows, rows)
    for top in range(start, end, ROW_BLOCK):
        for j in range(0, columns, LANES):
            lanes = columns - j
            centre = load(mean + j, lanes) if mean else splat(0)
            product, total = splat(0), splat(0)
            for row in range(top, min(top + ROW_BLOCK, end)):
                prefetch(dy + ((row + ROW_BLOCK) * columns + j))
                prefetch(x + ((row + ROW_BLOCK) * columns + j))
                incoming = load(dy + (row * columns + j), lanes)
                product += incoming * (load(x + (row * columns + j), lanes) - centre)
                total += incoming
            accumulate(products + (task * columns + j), product, lanes, top == start)
            accumulate(totals + (task * columns + j), total, lanes, top == start)
