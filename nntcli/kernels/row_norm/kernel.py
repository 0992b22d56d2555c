"""Layer norm and RMS norm. A row is read from memory once, and stays cached for the other loops.

x, y and their derivatives are [rows, columns]; gamma and beta are [columns].
"""

from typing import NamedTuple

from nntcli.kernels.access import load, load_one, store
from nntcli.kernels.language import Floats, Vector, helper, kernel
from nntcli.kernels.reduction.kernel import accumulate
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import keep_first, splat, sqrt, sum_lanes


class Centred(NamedTuple):
    """A row, and what is subtracted from it: zeros, or its mean in two parts."""

    values: Floats
    columns: int
    origin: Vector
    rest: Vector


@helper
def row_mean(sums: Vector, columns: int) -> Vector:
    return splat(sum_lanes(sums)) / columns


@helper
def centred_row(x: Floats, columns: int, centres: bool) -> Centred:
    if not centres:
        return Centred(x, columns, splat(0), splat(0))
    # Subtracting the first value beforehand makes the result of a constant row exactly zero.
    origin, total = load_one(x), splat(0)
    for j in range(0, columns, LANES):
        total += keep_first(load(x + j, columns - j) - origin, columns - j, 0)
    return Centred(x, columns, origin, row_mean(total, columns))


@helper
def distances(row: Centred, j: int) -> Vector:
    """One vector of the centred row. Its spare lanes are not zero."""
    return load(row.values + j, row.columns - j) - row.origin - row.rest


@kernel
def normalize_rows(
    task: int,
    y: Floats,
    x: Floats,
    gamma: Floats,
    beta: Floats,
    epsilon: float,
    centres: bool,
    rows: int,
    columns: int,
    task_rows: int,
) -> None:
    """y = gamma * distances / sqrt(their mean square + epsilon) + beta"""
    start, end = share(task, task_rows, rows)
    for first in range(start * columns, end * columns, columns):
        row, squares = centred_row(x + first, columns, centres), splat(0)
        for j in range(0, columns, LANES):
            distance = keep_first(distances(row, j), columns - j, 0)
            squares += distance * distance
        scale = 1 / sqrt(row_mean(squares, columns) + epsilon)
        for j in range(0, columns, LANES):
            result, lanes = distances(row, j) * scale, columns - j
            if gamma:
                result *= load(gamma + j, lanes)
            if beta:
                result += load(beta + j, lanes)
            store(y + (first + j), result, lanes)


@kernel
def normalize_rows_derivative(
    task: int,
    dx: Floats,
    dgamma: Floats,
    dbeta: Floats,
    dy: Floats,
    x: Floats,
    gamma: Floats,
    epsilon: float,
    centres: bool,
    rows: int,
    columns: int,
    task_rows: int,
) -> None:
    """dx = scale * (d - the row's mean of d - unit * its mean of unit * d)

    Here d = dy * gamma, and unit = distances * scale. Without `centres`, the mean of d is left out.
    dgamma and dbeta are [tasks, columns], and get the task's sums of dy * unit and of dy.
    """
    start, end = share(task, task_rows, rows)
    for first in range(start * columns, end * columns, columns):
        row = centred_row(x + first, columns, centres)
        squares = total = products = splat(0)
        for j in range(0, columns, LANES):
            distance, lanes = keep_first(distances(row, j), columns - j, 0), columns - j
            d = load(dy + (first + j), lanes) * load(gamma + j, lanes)
            squares += distance * distance
            products += distance * d
            total += d
        scale = 1 / sqrt(row_mean(squares, columns) + epsilon)
        mean_d = row_mean(total, columns) if centres else splat(0)
        slope, is_first = row_mean(products, columns) * scale, first == start * columns
        for j in range(0, columns, LANES):
            unit, lanes = distances(row, j) * scale, columns - j
            incoming = load(dy + (first + j), lanes)
            d = incoming * load(gamma + j, lanes)
            store(dx + (first + j), (d - mean_d - unit * slope) * scale, lanes)
            if dgamma:
                accumulate(dgamma + (task * columns + j), incoming * unit, lanes, is_first)
            if dbeta:
                accumulate(dbeta + (task * columns + j), incoming, lanes, is_first)
