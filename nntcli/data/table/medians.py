"""What `missing = median` fills in: the training rows' median, or their commonest category."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nntcli.data.cache import decoded
from nntcli.data.preparation import Feature
from nntcli.data.statistics import rows_key
from nntcli.data.stored import FLOAT32, Rows
from nntcli.data.table.parsing import Parsed

VALUES_AT_ONCE = 2**22


def with_fills(
    parsed: Parsed, features: Sequence[Feature], rows: Rows, files: ExitStack
) -> list[Feature]:
    def measure(file: object) -> list[float | None]:
        columns = _columns(parsed, [parsed.slots[feature.name] for feature in features], rows)
        return [_fill(parsed, *pair) for pair in zip(features, columns, strict=True)]

    key = "medians", parsed.values.digest, parsed.values.columns, features, rows_key(rows)
    fills = decoded(key, measure, files).notes
    return [replace(feature, fill=fill) for feature, fill in zip(features, fills, strict=True)]


def _columns(parsed: Parsed, slots: list[int], rows: Rows) -> Iterator[NDArray[np.float32]]:
    """A median needs a whole column, so a long table is read once for every few of them."""
    count = len(rows) if isinstance(rows, range) else rows.count
    group = np.empty((min(max(VALUES_AT_ONCE // count, 1), len(slots)), count), FLOAT32)
    for start in range(0, len(slots), len(group)):
        wanted, filled = slots[start : start + len(group)], 0
        for chunk in parsed.values.chunks_at(rows):
            group[: len(wanted), filled : filled + len(chunk)] = chunk[:, wanted].T
            filled += len(chunk)
        yield from group[: len(wanted)]


def _fill(parsed: Parsed, feature: Feature, column: NDArray[np.float32]) -> float | None:
    column.sort()  # NaN goes last
    count = int(column.searchsorted(np.float32("nan")))
    if not count or (feature.is_index and not feature.categories):
        return None
    if not feature.categories:
        return (float(column[(count - 1) // 2]) + float(column[count // 2])) / 2
    found = parsed.categories[feature.name]
    ends = column.searchsorted(np.arange(len(found) + 1, dtype=FLOAT32))
    return float(feature.categories.index(found[np.diff(ends).argmax()]))
