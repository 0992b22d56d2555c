"""Reads columns from a table that is stored by rows, in bounded memory and linear time."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from nntcli.data.preparation import Feature
from nntcli.data.stored import Cursor, Rows, count_rows, spool
from nntcli.data.tables.categories import Translator
from nntcli.data.tables.parsing import Parsed

MAX_ROWS = 2**16
VALUES_AT_ONCE = 2**17
GOLDEN_RATIO = (5**0.5 - 1) / 2


def sampled_columns(
    parsed: Parsed, features: Sequence[Feature], rows: Rows
) -> Iterator[NDArray[np.float64]]:
    """Yields each feature's values in those rows, or in an even sample of about MAX_ROWS.

    Blocks of rows are written transposed to a temporary file, so that a group of columns takes one
    read from each block.
    """
    heights: list[int] = []

    def transposed() -> Iterator[bytes]:
        for block in _sampled_blocks(parsed, features, rows):
            heights.append(len(block))
            yield block.T.tobytes()

    with ExitStack() as files:
        descriptor = spool(transposed(), files).fileno()
        group = max(VALUES_AT_ONCE // sum(heights), 1)
        for first in range(0, len(features), group):
            count, start, parts = min(group, len(features) - first), 0, []
            for height in heights:
                content = os.pread(descriptor, 8 * count * height, start + 8 * first * height)
                parts.append(np.frombuffer(content).reshape(count, height))
                start += 8 * len(features) * height
            yield from np.hstack(parts)


def _sampled_blocks(
    parsed: Parsed, features: Sequence[Feature], rows: Rows
) -> Iterator[NDArray[np.float64]]:
    count = count_rows(rows)
    translate, cursor = Translator(parsed, features), Cursor(parsed.values.chunks_at(rows))
    height = max(VALUES_AT_ONCE // parsed.values.size, 1)
    for first in range(0, count, height):
        numbers = np.arange(first, min(first + height, count))
        # Taking every nth row could alias with a period in the data. This sequence cannot.
        is_sampled = numbers * GOLDEN_RATIO % 1 < MAX_ROWS / count
        yield translate(cursor.take(len(numbers))[is_sampled])
