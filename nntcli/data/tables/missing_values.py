"""Missing values: drops the rows that have them, or finds the values to fill them with."""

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
from nntcli.data.stored import INT64, Cursor, Rows, StoredArray, line_name
from nntcli.data.tables.categories import EMPTY, OTHER, Translator, sampled_columns
from nntcli.data.tables.cells import folded, is_missing
from nntcli.data.tables.parsing import Parsed, record_type
from nntcli.errors import InputError, KeyHint


def count_missing(parsed: Parsed, feature: Feature) -> int:
    """Counts the feature's missing values in the whole file."""
    if EMPTY in feature.categories:
        return 0
    spellings = parsed.spellings.get(feature.name, {})
    maybe_missing = [spelling for spelling in spellings if is_missing(spelling)]
    known = set(map(folded, feature.categories)) if maybe_missing else set()
    unknown = sum(
        spellings[spelling] for spelling in maybe_missing if folded(spelling) not in known
    )
    return parsed.empty.get(feature.name, 0) + unknown


def drop_incomplete_rows(
    parsed: Parsed, features: Sequence[Feature], what: str, notice: Notice, files: ExitStack
) -> Parsed:
    """Drops the rows that lack any of the features. `what` is their noun in messages."""
    values = parsed.values
    if not any(count_missing(parsed, feature) for feature in features):
        return parsed

    line_numbers = values.lines
    assert line_numbers

    def write(file: IO[bytes]) -> list[int]:
        lines = Cursor(chunk for _, chunk in line_numbers.chunks())
        kept = checksum = first_line = 0
        for chunk, is_incomplete in _marked_chunks(parsed, features):
            records = np.empty(len(chunk), record_type(values.size))
            records["values"], records["line"] = chunk, lines.take(len(chunk))[:, 0]
            if is_incomplete.any() and not first_line:
                first_line = int(records["line"][is_incomplete.argmax()])
            file.write(content := records[~is_incomplete].tobytes())
            kept, checksum = kept + int((~is_incomplete).sum()), crc32(content, checksum)
        return [kept, crc32(values.digest.encode(), checksum), first_line]

    key = "whole rows", values.digest, line_numbers.checksum, values.columns, features
    file, (kept, checksum, first_line) = decoded(key, write, files)
    if not kept:
        hint = KeyHint("List a column that is empty in {}, or name another {}.", "ignore", "label")
        raise InputError(values.name, f"every row lacks {what}, so none is left", hint)
    notice(
        f"{values.name}: dropped {values.count - kept:,} row(s) that lack {what}, "
        f"the first on {line_name(first_line, values.tables)}."
    )
    return parsed.stored_in(file, kept, checksum)


def labelled_windows(
    parsed: Parsed, labels: Sequence[Feature], starts: Rows, offsets: range, files: ExitStack
) -> StoredArray:
    """Returns the `starts` of the windows that have labels in all rows at `offsets`."""

    def write(file: IO[bytes]) -> int:
        is_incomplete = np.concatenate([marks for _, marks in _marked_chunks(parsed, labels)])
        for start in starts if isinstance(starts, range) else starts.values():
            if not is_incomplete[start + offsets.start : start + offsets.stop].any():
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
    """Yields each chunk of rows, with a mask of the rows that lack one of the features."""
    translate = Translator(parsed, features)
    for _, chunk in parsed.values.chunks():
        yield chunk, np.isnan(translate(chunk)).sum(axis=1) > 0


def with_fills(
    parsed: Parsed, features: Sequence[Feature], rows: Rows, files: ExitStack
) -> list[Feature]:
    """Sets each feature's `fill` to its median or most frequent category in those rows."""

    def measure(file: object) -> list[float | None]:
        return list(map(_fill, features, sampled_columns(parsed, features, rows)))

    key = "fills", parsed.values.digest, parsed.values.columns, features, rows_key(rows)
    fills = decoded(key, measure, files).notes
    return [replace(feature, fill=fill) for feature, fill in zip(features, fills, strict=True)]


def _fill(feature: Feature, column: NDArray[np.float64]) -> float | None:
    if feature.categories[-1:] == [OTHER]:
        return len(feature.categories) - 1.0
    if feature.part == "missing":
        return None
    values = np.sort(column[~np.isnan(column)])
    if not len(values) or (feature.is_index and not feature.categories):
        return None
    if feature.categories:
        return float(np.bincount(values.astype(np.intp)).argmax())
    return float(values[(len(values) - 1) // 2] + values[len(values) // 2]) / 2
