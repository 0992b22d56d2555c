"""Samples the columns of an array that is stored by rows, in bounded memory and linear time."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.data.stored import Cursor, Rows, StoredArray, count_rows, spool

MAX_ROWS = 2**16
VALUES_AT_ONCE = 2**17
GOLDEN_RATIO = (5**0.5 - 1) / 2

Select = Callable[[NDArray[Any]], NDArray[np.float64]]
"""Turns a chunk of stored rows into [rows, columns]."""


def sample_columns(array: StoredArray, rows: Rows, select: Select) -> Iterator[NDArray[np.float64]]:
    """Yields each column's values in those rows, or in an even sample of about MAX_ROWS.

    Blocks of rows are written transposed to a temporary file, so that a group of columns takes one
    read from each block.
    """
    shapes: list[tuple[int, ...]] = []

    def transposed() -> Iterator[bytes]:
        for block in map(select, _sampled_blocks(array, rows)):
            shapes.append(block.shape)
            yield block.T.tobytes()

    with ExitStack() as files:
        descriptor = spool(transposed(), files).fileno()
        heights, width = [height for height, _ in shapes], shapes[0][1]
        group = max(VALUES_AT_ONCE // sum(heights), 1)
        for first in range(0, width, group):
            count, start, parts = min(group, width - first), 0, []
            for height in heights:
                content = os.pread(descriptor, 8 * count * height, start + 8 * first * height)
                parts.append(np.frombuffer(content).reshape(count, height))
                start += 8 * width * height
            yield from np.hstack(parts)


def _sampled_blocks(array: StoredArray, rows: Rows) -> Iterator[NDArray[Any]]:
    count, cursor = count_rows(rows), Cursor(array.chunks_at(rows))
    height = max(VALUES_AT_ONCE // array.size, 1)
    for first in range(0, count, height):
        numbers = np.arange(first, min(first + height, count))
        # Taking every nth row could alias with a period in the data. This sequence cannot.
        is_sampled = numbers * GOLDEN_RATIO % 1 < MAX_ROWS / count
        yield cursor.take(len(numbers))[is_sampled]
