"""Kernels along each row. All views are [rows, columns]."""

from nntcli.kernels.access import load, load_one, store
from nntcli.kernels.functions import divide_or_zero, exp, log
from nntcli.kernels.language import Floats, helper, kernel
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import (
    keep_first,
    largest_lane,
    maximum,
    splat,
    sqrt,
    sum_lanes,
)

LOWEST = -3.4028234e38


@helper
def largest(x: Floats, count: int, sign: int) -> float:
    """The largest of sign * x[count]."""
    best = splat(LOWEST)
    for j in range(0, count, LANES):
        best = maximum(keep_first(sign * load(x + j, count - j), count - j, LOWEST), best)
    return largest_lane(best)


@kernel
def softmax(
    task: int, y: Floats, x: Floats, log_sums: Floats, rows: int, columns: int, task_rows: int
) -> None:
    """y = exp(x) / the row's sum of exp(x); zeros for a row that is all -inf"""
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        source, target = x + row * columns, y + row * columns
        top, total = largest(source, columns, 1), splat(0)
        for j in range(0, columns, LANES):
            weight = exp(load(source + j, columns - j) - top)
            total += keep_first(weight, columns - j, 0)
            store(target + j, weight, columns - j)
        total = splat(sum_lanes(total))
        if log_sums:
            store(log_sums + row, log(total) + top, 1)
        scale = divide_or_zero(splat(1), total)
        for j in range(0, columns, LANES):
            store(target + j, load(target + j, columns - j) * scale, columns - j)


@kernel
def softmax_derivative(
    task: int, dx: Floats, dy: Floats, y: Floats, rows: int, columns: int, task_rows: int
) -> None:
    """dx = y * (dy - the row's sum of y * dy)"""
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        first, last = row * columns, (row + 1) * columns
        products = splat(0)
        for i in range(first, last, LANES):
            products += load(y + i, last - i) * load(dy + i, last - i)
        mean = sum_lanes(products)
        for i in range(first, last, LANES):
            store(dx + i, load(y + i, last - i) * (load(dy + i, last - i) - mean), last - i)


@kernel
def rescale_rows(task: int, y: Floats, x: Floats, rows: int, columns: int, task_rows: int) -> None:
    """y = (x - min) / (max - min); zeros for a constant row"""
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        first, last = row * columns, (row + 1) * columns
        low = -splat(largest(x + first, columns, -1))
        extent = largest(x + first, columns, 1) - low
        for i in range(first, last, LANES):
            store(y + i, divide_or_zero(load(x + i, last - i) - low, extent), last - i)


@kernel
def standardize(
    task: int,
    y: Floats,
    inverse: Floats,
    x: Floats,
    rows: int,
    columns: int,
    task_rows: int,
    epsilon: float,
) -> None:
    """inverse[rows] = 1 / sqrt(the row's variance + epsilon); y = (x - its mean) * inverse"""
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        first, last = row * columns, (row + 1) * columns
        # Measured from the first value, a constant row is exactly zero.
        origin, total, squares = load_one(x + first), splat(0), splat(0)
        for i in range(first, last, LANES):
            total += keep_first(load(x + i, last - i) - origin, last - i, 0)
        mean = splat(sum_lanes(total)) / columns
        for i in range(first, last, LANES):
            distance = keep_first(load(x + i, last - i) - origin - mean, last - i, 0)
            squares += distance * distance
        scale = 1 / sqrt(splat(sum_lanes(squares)) / columns + epsilon)
        store(inverse + row, scale, 1)
        for i in range(first, last, LANES):
            store(y + i, (load(x + i, last - i) - origin - mean) * scale, last - i)


@kernel
def standardize_derivative(
    task: int,
    dx: Floats,
    dy: Floats,
    y: Floats,
    inverse: Floats,
    rows: int,
    columns: int,
    task_rows: int,
) -> None:
    """dx = inverse[rows] * (dy - the row's mean of dy - y * its mean of y * dy)"""
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        first, last = row * columns, (row + 1) * columns
        total, products = splat(0), splat(0)
        for i in range(first, last, LANES):
            total += load(dy + i, last - i)
            products += load(dy + i, last - i) * load(y + i, last - i)
        level, slope = sum_lanes(total) / columns, sum_lanes(products) / columns
        for i in range(first, last, LANES):
            residue = load(dy + i, last - i) - level - slope * load(y + i, last - i)
            store(dx + i, residue * inverse[row], last - i)
