"""Rotates queries and keys. A row's sines serve all its heads, so they need no table."""

from nntcli.kernels.access import load, store
from nntcli.kernels.functions import sine
from nntcli.kernels.language import Floats, Int32s, kernel
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.ops.axes import Float64Table


@kernel
def rotate(
    task: int,
    workspace: Floats,
    y: Floats,
    x: Floats,
    positions: Int32s,
    frequencies: Float64Table,
    direction: int,
    rows: int,
    columns: int,
    task_rows: int,
    length: int,
    width: int,
) -> None:
    """x and y are [rows, columns]. Each row has heads of `width`, and each sample `length` rows."""
    pairs = width // 2
    for j in range(pairs):
        workspace[j] = direction * frequencies[j]
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        position = positions[row % length] if positions else row % length
        for j in range(0, pairs, LANES):
            lanes = pairs - j
            angle = load(workspace + j, lanes) * position
            sin, cos = sine(angle, 0), sine(angle, 0.5)
            for i in range(row * columns + j, (row + 1) * columns, width):
                first, second = load(x + i, lanes), load(x + (i + pairs), lanes)
                store(y + i, first * cos - second * sin, lanes)
                store(y + (i + pairs), second * cos + first * sin, lanes)
