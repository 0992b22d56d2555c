"""Kernels that treat each row alone. All views are [rows, columns]."""

from nntcli.kernels.access import LINE_FLOATS, load, prefetch, store, store_one
from nntcli.kernels.functions import divide_or_zero, exp, log
from nntcli.kernels.language import Floats, Vector, helper, kernel
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import keep_first, largest_lane, maximum, splat, sum_lanes

LOWEST = -3.4028234e38
PARTIAL_SUM_TERMS = 64  # a long sum is added in parts of this many, to limit rounding error


@helper
def largest(x: Floats, count: int, sign: int) -> float:
    """The largest of sign * x[count]."""
    best = splat(LOWEST)
    for j in range(0, count, LANES):
        best = maximum(keep_first(sign * load(x + j, count - j), count - j, LOWEST), best)
    return largest_lane(best)


@helper
def prefetch_span(x: Floats, count: int) -> None:
    for j in range(0, count, LINE_FLOATS):
        prefetch(x + j)


@helper
def dot(a: Floats, b: Floats, count: int) -> float:
    """a[count] . b[count]"""
    products = splat(0)
    for j in range(0, count, LANES):
        products += load(a + j, count - j) * load(b + j, count - j)
    return sum_lanes(products)


@helper
def exponentiate(y: Floats, x: Floats, count: int, peak: float) -> Vector:
    """y[count] = exp(x[count] - peak). Returns their sum, in every lane."""
    total = splat(0)
    for j in range(0, count, LANES):
        weight = exp(load(x + j, count - j) - peak)
        total += keep_first(weight, count - j, 0)
        store(y + j, weight, count - j)
    return splat(sum_lanes(total))


@kernel
def softmax(
    task: int, y: Floats, x: Floats, log_sums: Floats, rows: int, columns: int, task_rows: int
) -> None:
    """y = exp(x) / the row's sum of exp(x); zeros for a row that is all -inf"""
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        source, target = x + row * columns, y + row * columns
        peak = largest(source, columns, 1)
        total = exponentiate(target, source, columns, peak)
        if log_sums:
            store(log_sums + row, log(total) + peak, 1)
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


@helper
def four_distances(
    x: Floats, points: tuple[Floats, Floats, Floats, Floats], start: int, end: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """The squared distances from x to four points, over the columns from `start` to `end`.

    Four independent sums keep the CPU from waiting for each addition.
    """
    s0 = s1 = s2 = s3 = splat(0)
    for j in range(start, end, LANES):
        values, lanes = load(x + j, end - j), end - j
        d0, d1 = values - load(points[0] + j, lanes), values - load(points[1] + j, lanes)
        d2, d3 = values - load(points[2] + j, lanes), values - load(points[3] + j, lanes)
        s0, s1, s2, s3 = s0 + d0 * d0, s1 + d1 * d1, s2 + d2 * d2, s3 + d3 * d3
    return s0, s1, s2, s3


@kernel
def squared_distances(
    task: int,
    out: Floats,
    x: Floats,
    points: Floats,
    rows: int,
    columns: int,
    task_rows: int,
    point_count: int,
) -> None:
    """out[rows, point_count] = the sum of (x[rows, columns] - points[point_count, columns])^2"""
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        for first in range(0, point_count, 4):
            # The last point is repeated to fill a group of four.
            p, last = points + first * columns, (point_count - 1 - first) * columns
            four = p, p + min(columns, last), p + min(2 * columns, last), p + min(3 * columns, last)
            t0 = t1 = t2 = t3 = splat(0)
            for j in range(0, columns, PARTIAL_SUM_TERMS * LANES):
                stop = min(j + PARTIAL_SUM_TERMS * LANES, columns)
                s0, s1, s2, s3 = four_distances(x + row * columns, four, j, stop)
                t0, t1, t2, t3 = t0 + s0, t1 + s1, t2 + s2, t3 + s3
            for n, total in enumerate((t0, t1, t2, t3)):
                if first + n < point_count:
                    store_one(out + (row * point_count + first + n), sum_lanes(total))
