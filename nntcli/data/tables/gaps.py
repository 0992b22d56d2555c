"""What becomes of missing values: the rows that are left out, and the values that fill in."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import IO
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from nntcli.config.source import Notice
from nntcli.data.cache import decoded
from nntcli.data.preparation import Feature
from nntcli.data.statistics import rows_key
from nntcli.data.stored import INT64, Cursor, Rows, StoredArray
from nntcli.data.tables.categories import EMPTY, Translator
from nntcli.data.tables.cells import folded, is_missing
from nntcli.data.tables.parsing import Parsed, record_type
from nntcli.data.tables.sampling import sampled_columns
from nntcli.errors import InputError


def count_gaps(parsed: Parsed, feature: Feature) -> int:
    """In the whole file."""
    if EMPTY in feature.categories:
        return 0
    spellings = parsed.spellings.get(feature.name, {})
    doubtful = [spelling for spelling in spellings if is_missing(spelling)]
    known = set(map(folded, feature.categories)) if doubtful else set()
    unknown = sum(spellings[spelling] for spelling in doubtful if folded(spelling) not in known)
    return parsed.empty.get(feature.name, 0) + unknown


def without_gaps(
    parsed: Parsed, features: Sequence[Feature], what: str, notice: Notice, files: ExitStack
) -> Parsed:
    """The rows that have all those features. `what` names one of them, for messages."""
    values = parsed.values
    if not any(count_gaps(parsed, feature) for feature in features):
        return parsed

    line_numbers = values.lines
    assert line_numbers

    def write(file: IO[bytes]) -> list[int]:
        lines = Cursor(chunk for _, chunk in line_numbers.chunks())
        kept = checksum = first_line = 0
        for chunk, has_gap in _marked_chunks(parsed, features):
            records = np.empty(len(chunk), record_type(values.size))
            records["values"], records["line"] = chunk, lines.take(len(chunk))[:, 0]
            if has_gap.any() and not first_line:
                first_line = int(records["line"][has_gap.argmax()])
            file.write(content := records[~has_gap].tobytes())
            kept, checksum = kept + int((~has_gap).sum()), crc32(content, checksum)
        return [kept, crc32(values.digest.encode(), checksum), first_line]

    key = "whole rows", values.digest, line_numbers.checksum, values.columns, features
    file, (kept, checksum, first_line) = decoded(key, write, files)
    if not kept:
        hint = "List a column that is empty in 'ignore', or name another 'label'."
        raise InputError(values.name, f"every row lacks {what}, so none is left", hint)
    notice(
        f"{values.name}: dropped {values.count - kept:,} row(s) that lack {what}, "
        f"the first on line {first_line}."
    )
    return parsed.stored_in(file, kept, checksum)


def labelled_windows(
    parsed: Parsed, labels: Sequence[Feature], starts: Rows, offsets: range, files: ExitStack
) -> StoredArray:
    """Those of the windows that have their labels, in the rows at `offsets` from their starts."""

    def write(file: IO[bytes]) -> int:
        has_gap = np.concatenate([marks for _, marks in _marked_chunks(parsed, labels)])
        for start in starts if isinstance(starts, range) else starts.values():
            if not has_gap[start + offsets.start : start + offsets.stop].any():
                file.write(start.to_bytes(INT64.itemsize, "little"))
        return file.tell() // INT64.itemsize

    name, key = parsed.values.name, f"{parsed.values.digest} {rows_key(starts)} {offsets}"
    file, count = decoded(("labelled", key, parsed.values.columns, labels), write, files)
    if not count:
        raise InputError(name, "no window of the training or validation rows has its label")
    return StoredArray(name, file, 0, INT64.itemsize, count, (), INT64, digest=key)


def _marked_chunks(
    parsed: Parsed, features: Sequence[Feature]
) -> Iterator[tuple[NDArray[np.float64], NDArray[np.bool_]]]:
    """Each with whether its rows lack one of the features."""
    translate = Translator(parsed, features)
    for _, chunk in parsed.values.chunks():
        yield chunk, np.isnan(translate(chunk)).sum(axis=1) > 0


def with_fills(
    parsed: Parsed, features: Sequence[Feature], rows: Rows, files: ExitStack
) -> list[Feature]:
    """Each gets the median of those rows, or their commonest category."""

    def measure(file: object) -> list[float | None]:
        return list(map(_fill, features, sampled_columns(parsed, features, rows)))

    key = "fills", parsed.values.digest, parsed.values.columns, features, rows_key(rows)
    fills = decoded(key, measure, files).notes
    return [replace(feature, fill=fill) for feature, fill in zip(features, fills, strict=True)]


def _fill(feature: Feature, column: NDArray[np.float64]) -> float | None:
    values = np.sort(column[~np.isnan(column)])
    if not len(values) or (feature.is_index and not feature.categories):
        return None
    if feature.categories:
        return float(np.bincount(values.astype(np.intp)).argmax())
    return float(values[(len(values) - 1) // 2] + values[len(values) // 2]) / 2
