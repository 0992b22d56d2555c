"""Sums along axes. The order of the additions depends only on the shapes."""

from nntcli.kernels.access import load, store, store_one
from nntcli.kernels.language import Floats, Vector, helper, kernel
from nntcli.kernels.reduction.schedule import BLOCK_COLUMNS, Summation
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import offset_of, pieces, share
from nntcli.kernels.vector import splat, sum_lanes

ROW_BLOCK = 16
"""How many rows are summed together, a vector at a time, while their cache lines are loaded."""


@helper
def column_sum(x: Floats, rows: int, stride: int, lanes: int, squared: bool = False) -> Vector:
    """The sum of each of the first `lanes` columns, over `rows` rows."""
    total = splat(0)
    for row in range(rows):
        values = load(x + row * stride, lanes)
        total += values * values if squared else values
    return total


@helper
def accumulate(totals: Floats, value: Vector, lanes: int, is_first: bool) -> None:
    store(totals, value if is_first else load(totals, lanes) + value, lanes)


@helper
def sum_along(x: Floats, summation: Summation, squared: bool) -> float:
    """One result, when each run is consecutive values."""
    total = splat(0)
    if summation.run_count == 1 and summation.run_length <= ROW_BLOCK * LANES:
        # For one short run, setting up the loops below would take most of the time.
        for i in range(0, summation.run_length, LANES):
            total += column_sum(x + i, 1, 0, summation.run_length - i, squared)
        return sum_lanes(total)
    for run in range(summation.run_count):
        start = x + offset_of(summation.runs, run)
        for i in range(0, summation.run_length, ROW_BLOCK * LANES):
            vectors, rest = divmod(min(summation.run_length - i, ROW_BLOCK * LANES), LANES)
            total += column_sum(start + i, vectors, LANES, LANES, squared)
            total += column_sum(start + (i + vectors * LANES), min(rest, 1), 0, rest, squared)
    return sum_lanes(total)


@helper
def sum_down(totals: Floats, x: Floats, columns: int, summation: Summation, squared: bool) -> None:
    """totals[columns] = the sums down the columns, when each run is a number of rows."""
    for run in range(summation.run_count):
        for top in range(0, summation.run_length, ROW_BLOCK):
            block = x + (offset_of(summation.runs, run) + top * summation.run_stride)
            height = min(ROW_BLOCK, summation.run_length - top)
            for j in range(0, columns, LANES):
                total = column_sum(block + j, height, summation.run_stride, columns - j, squared)
                accumulate(totals + j, total, LANES, run + top == 0)


@kernel
def add_up(
    task: int,
    workspace: Floats,
    out: Floats,
    x: Floats,
    squared: bool,
    summation: Summation,
    task_blocks: int,
) -> None:
    """out[kept, columns] = the sums of x[kept, runs, run_length, columns], or of its squares."""
    first, last = share(task, task_blocks, summation.blocks)
    if summation.run_stride == 1 and summation.columns == 1:
        for place in range(first, last):
            total = sum_along(x + offset_of(summation.x_kept, place), summation, squared)
            store_one(out + offset_of(summation.out_kept, place), total)
        return
    for block in range(first, last):
        place, column_block = divmod(block, pieces(summation.columns, BLOCK_COLUMNS))
        left, right = share(column_block, BLOCK_COLUMNS, summation.columns)
        target = out + (offset_of(summation.out_kept, place) + left)
        source = x + (offset_of(summation.x_kept, place) + left)
        sum_down(workspace, source, right - left, summation, squared)
        for j in range(0, right - left, LANES):
            store(target + j, load(workspace + j, LANES), right - left - j)
