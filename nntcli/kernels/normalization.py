"""Batch normalization. x, y and their derivatives are [rows, columns], a column for each channel.

Statistics and weights are [columns], and partial results [tasks, columns].
"""

from nntcli.kernels.elementwise import activate_span
from nntcli.kernels.language import Floats, Vector, helper, kernel
from nntcli.kernels.reduction import ROW_BLOCK, accumulate, column_sum
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces, share
from nntcli.kernels.vector import load, splat, sqrt, store


@helper
def join_moments(
    mean: Vector, squares: Vector, count: int, new_mean: Vector, new_squares: Vector, new_count: int
) -> tuple[Vector, Vector]:
    """Of two groups together. Unlike a sum of raw squares, it survives a mean far from zero."""
    distance, portion = new_mean - mean, new_count / (count + new_count)
    return mean + distance * portion, squares + new_squares + distance * portion * count * distance


@helper
def inverse_deviation(variance: Floats, lanes: int, epsilon: float) -> Vector:
    return 1 / sqrt(load(variance, lanes) + epsilon)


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
                mean, square = join_moments(old_mean, old_square, top - start, mean, square, height)
            store(means + at, mean, lanes)
            store(squares + at, square, lanes)


@kernel
def batch_statistics(
    mean: Floats,
    variance: Floats,
    moving_mean: Floats,
    moving_variance: Floats,
    means: Floats,
    squares: Floats,
    rows: int,
    columns: int,
    task_rows: int,
    pull: float,
) -> None:
    """The mean and biased variance of all rows; moving += pull * (batch value - moving)."""
    for j in range(0, columns, LANES):
        lanes = columns - j
        centre, square = splat(0), splat(0)
        for part in range(pieces(rows, task_rows)):
            start, end = share(part, task_rows, rows)
            at = part * columns + j
            new_mean, new_square = load(means + at, lanes), load(squares + at, lanes)
            centre, square = join_moments(centre, square, start, new_mean, new_square, end - start)
        spread = square / rows
        store(mean + j, centre, lanes)
        store(variance + j, spread, lanes)
        old_centre, old_spread = load(moving_mean + j, lanes), load(moving_variance + j, lanes)
        store(moving_mean + j, old_centre + pull * (centre - old_centre), lanes)
        store(moving_variance + j, old_spread + pull * (spread - old_spread), lanes)


@kernel
def normalize(
    task: int,
    y: Floats,
    x: Floats,
    mean: Floats,
    variance: Floats,
    gamma: Floats,
    beta: Floats,
    epsilon: float,
    activation: int,
    rows: int,
    columns: int,
    task_rows: int,
) -> None:
    """y = activation(gamma * (x - mean) / sqrt(variance + epsilon) + beta)"""
    start, end = share(task, task_rows, rows)
    for top in range(start, end, ROW_BLOCK):
        bottom = min(top + ROW_BLOCK, end)
        for j in range(0, columns, LANES):
            lanes = columns - j
            centre, shift = load(mean + j, lanes), load(beta + j, lanes)
            scale = load(gamma + j, lanes) * inverse_deviation(variance + j, lanes, epsilon)
            for row in range(top, bottom):
                at = row * columns + j
                store(y + at, (load(x + at, lanes) - centre) * scale + shift, lanes)
        activate_span(y + top * columns, y + top * columns, (bottom - top) * columns, activation)


@kernel
def normalize_gradient(
    task: int,
    gamma_partials: Floats,
    beta_partials: Floats,
    dy: Floats,
    x: Floats,
    mean: Floats,
    variance: Floats,
    epsilon: float,
    rows: int,
    columns: int,
    task_rows: int,
) -> None:
    """The task's sums of dy * (x - mean) / sqrt(variance + epsilon), and of dy."""
    start, end = share(task, task_rows, rows)
    for top in range(start, end, ROW_BLOCK):
        for j in range(0, columns, LANES):
            lanes = columns - j
            centre, products, total = load(mean + j, lanes), splat(0), splat(0)
            for row in range(top, min(top + ROW_BLOCK, end)):
                incoming = load(dy + (row * columns + j), lanes)
                products += incoming * (load(x + (row * columns + j), lanes) - centre)
                total += incoming
            products *= inverse_deviation(variance + j, lanes, epsilon)
            accumulate(gamma_partials + (task * columns + j), products, lanes, top == start)
            accumulate(beta_partials + (task * columns + j), total, lanes, top == start)


@kernel
def normalize_derivative(
    task: int,
    dx: Floats,
    dy: Floats,
    x: Floats,
    mean: Floats,
    variance: Floats,
    gamma: Floats,
    gamma_gradient: Floats,
    beta_gradient: Floats,
    epsilon: float,
    rows: int,
    columns: int,
    task_rows: int,
) -> None:
    """dx = gamma * r * (dy - (beta_gradient + (x - mean) * r * gamma_gradient) / rows).

    r is 1 / sqrt(variance + epsilon). Without x, dx = gamma * r * dy.
    """
    start, end = share(task, task_rows, rows)
    for top in range(start, end, ROW_BLOCK):
        for j in range(0, columns, LANES):
            lanes = columns - j
            batch_lanes = lanes if x else 0
            inverse = inverse_deviation(variance + j, lanes, epsilon)
            scale, centre = load(gamma + j, lanes) * inverse, load(mean + j, batch_lanes)
            slope = load(gamma_gradient + j, batch_lanes) * inverse * (1 / rows)
            level = load(beta_gradient + j, batch_lanes) * (1 / rows)
            for row in range(top, min(top + ROW_BLOCK, end)):
                at = row * columns + j
                explained = level + slope * (load(x + at, batch_lanes) - centre)
                store(dx + at, scale * (load(dy + at, lanes) - explained), lanes)
