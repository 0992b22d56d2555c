"""Each kind of pooling is a mean over some of a sequence's rows: one of them, or all.

x and dx are [rows, width]; y and dy are [sequences, width].
"""

from nntcli.kernels.access import load, store
from nntcli.kernels.language import Floats, Int32s, helper, kernel
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.sequence_pooling.schedule import Pooled
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import sequence_rows
from nntcli.kernels.vector import splat


@helper
def averaged_rows(start: int, end: int, pooled: Pooled) -> tuple[int, int]:
    if pooled.takes_first:
        return start, min(start + 1, end)
    if pooled.takes_last:
        return max(start, end - 1), end
    return start, end


@kernel
def pool_sequences(task: int, y: Floats, x: Floats, starts: Int32s, pooled: Pooled) -> None:
    """y[task] = the mean of that sequence's chosen rows, or x[0] if it has none"""
    width = pooled.width
    start, end = sequence_rows(starts, task, pooled.rows // pooled.sequences)
    first, last = averaged_rows(start, end, pooled) if start < end else (0, 1)
    for j in range(0, width, LANES):
        total = splat(0)
        for row in range(first, last):
            total += load(x + (row * width + j), width - j)
        store(y + (task * width + j), total / (last - first), width - j)


@kernel
def pool_sequences_derivative(
    task: int, dx: Floats, dy: Floats, starts: Int32s, pooled: Pooled
) -> None:
    """The chosen rows share dy[task], and the others get zeros."""
    width = pooled.width
    start, end = sequence_rows(starts, task, pooled.rows // pooled.sequences)
    first, last = averaged_rows(start, end, pooled)
    if task == pooled.sequences - 1:  # it also takes the rows that belong to no sequence
        end = pooled.rows
    zero_span(dx + start * width, (first - start) * width)
    zero_span(dx + last * width, (end - last) * width)
    for row in range(first, last):
        for j in range(0, width, LANES):
            share = load(dy + (task * width + j), width - j) / (last - first)
            store(dx + (row * width + j), share, width - j)
