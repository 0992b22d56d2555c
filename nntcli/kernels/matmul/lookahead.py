"""Prefetches the parts of large factors that a task needs next, a little before each strip.

Without it, packing would wait for memory, and memory would be idle while the tiles run.
"""

from nntcli.kernels.access import LINE_FLOATS, address_of, floats_at, prefetch
from nntcli.kernels.language import helper
from nntcli.kernels.matmul.blocking import GROUP_ROWS
from nntcli.kernels.matmul.parameters import Distant
from nntcli.kernels.matmul.task import DepthBlock
from nntcli.kernels.tasks import pieces, share

LINE_BYTES = 4 * LINE_FLOATS

Span = tuple[int, int]
"""The first index, and how many there are."""


@helper
def prefetch_next_block(b: Distant, block: DepthBlock, top: int, strip_rows: int) -> None:
    """The share of b's next block that falls to the strip at `top`."""
    task, k = block.task, block.first_k + block.depth
    depth, columns = (k, min(block.depth, task.end_k - k)), (task.left, task.columns)
    prefetch_share(b, depth, columns, top // strip_rows, pieces(task.rows, strip_rows))


@helper
def prefetch_next_rows(a: Distant, block: DepthBlock, top: int, strip_rows: int) -> None:
    """The next strip's rows of a. If they share cache lines, a share of the next group's."""
    task, k = block.task, block.first_k
    group_rows = GROUP_ROWS if a.across < a.along else strip_rows
    group, within = divmod(top, group_rows)
    first = (group + 1) * group_rows
    if first >= task.rows:
        first, k = 0, k + block.depth
    depth = k, min(block.depth, task.end_k - k)
    rows = task.top + first, min(group_rows, task.rows - first)
    strips = pieces(min(group_rows, task.rows - group * group_rows), strip_rows)
    prefetch_share(a, depth, rows, within // strip_rows, strips)


@helper
def prefetch_share(factor: Distant, depth: Span, across: Span, number: int, shares: int) -> None:
    """Prefetches one of several shares of a block, in runs of consecutive bytes."""
    corner = address_of(factor.start) + depth[0] * factor.along + across[0] * factor.across
    if factor.across < factor.along:
        runs, pitch, length = depth[1], factor.along, across[1] * factor.across
    else:
        runs, pitch, length = across[1], factor.across, depth[1] * factor.along
    first, end = share(number, pieces(runs, shares), runs)
    for run in range(first, end):
        start = corner + run * pitch
        for line in range(start & -LINE_BYTES, start + length, LINE_BYTES):
            prefetch(floats_at(line))
