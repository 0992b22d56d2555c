"""Encodes parsed columns as one array for a model: missing values filled, categories one-hot."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import IO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.data.cache import decoded
from nntcli.data.preparation import Feature
from nntcli.data.stored import CHUNK_BYTES, FLOAT32, FLOAT64, StoredArray
from nntcli.data.tables.categories import Translator
from nntcli.data.tables.parsing import Parsed
from nntcli.errors import InputError, KeyHint
from nntcli.wording import nearest

Check = Callable[[StoredArray], object]

Filling = Literal["nothing", "empty", "empty or unknown"]
"""Which cells get their feature's `fill` value. Any other empty or unknown cell is refused."""


class Filled(NamedTuple):
    """Counts the cells that got their feature's `fill` value."""

    empty: int = 0
    unknown: int = 0
    columns: Sequence[str] = ()
    first: str = ""  # the first such cell's place and content


class Encoded(NamedTuple):
    array: StoredArray
    filled: Filled


def encode(
    parsed: Parsed,
    features: Sequence[Feature],
    filling: Filling,
    check: Check,
    key: object,
    files: ExitStack,
) -> Encoded:
    """Encodes the features of every row, through the cache.

    `check` runs only before the result is first cached, so `key` must hold all that it depends on.
    """
    values, columns = parsed.values, tuple(f.name for f in features for _ in range(f.width))
    dtype = FLOAT32 if all(feature.categories for feature in features) else FLOAT64
    record_bytes = dtype.itemsize * len(columns)

    def stored(file: IO[bytes], digest: str = "", exact_digest: str = "") -> StoredArray:
        array = replace(values, file=file, record_bytes=record_bytes, shape=(len(columns),))
        return replace(
            array, dtype=dtype, columns=columns, digest=digest, exact_digest=exact_digest
        )

    def write(file: IO[bytes]) -> list[object]:
        encoder = _Encoder(parsed, features, filling)
        rows = max(CHUNK_BYTES // max(values.record_bytes, record_bytes), 1)
        file.writelines(encoder.encode(*each).astype(dtype).data for each in values.chunks(rows))
        file.flush()
        check(array := stored(file))
        return [array.checksum, array.exact_checksum, encoder.filled(), encoder.first_filled]

    key = "encoded", values.digest, values.columns, features, filling, key
    file, (digest, exact_digest, counts, first) = decoded(key, write, files)
    filled = Filled(*counts)
    if first:  # the place is not cached, since another file with equal cells shares the entry
        row, slot, held = first
        filled = filled._replace(first=f"{values.place(row, slot)} ({held})")
    return Encoded(stored(file, digest, exact_digest), filled)


class _Encoder:
    def __init__(self, parsed: Parsed, features: Sequence[Feature], filling: Filling) -> None:
        self._parsed, self._features, self._filling = parsed, features, filling
        self._translate = Translator(parsed, features)
        self._fills = np.array([feature.fill for feature in features], FLOAT64)  # None gives NaN
        self._starts = np.cumsum([0, *(feature.width for feature in features)])
        self._is_one_hot = np.array([bool(f.categories) and not f.is_index for f in features])
        # The model was trained on a marked column's gaps, so they are not worth a notice.
        marked = {feature.name for feature in features if feature.part == "missing"}
        self._is_unmarked = np.array([feature.name not in marked for feature in features])
        self._empty, self._unknown = np.zeros((2, len(features)), np.int64)
        self.first_filled: tuple[int, int, str] | None = None  # its row, its slot and its content

    def encode(self, first: int, chunk: NDArray[np.float64]) -> NDArray[np.float64]:
        values = self._translate(chunk)
        is_empty, is_unknown = np.isnan(values), self._translate.unknown(values)
        if (needs_fill := is_empty | is_unknown).any():
            self._check_missing(first, chunk, is_empty, is_unknown)
            self._empty += is_empty.sum(axis=0) * self._is_unmarked
            self._unknown += is_unknown.sum(axis=0)
            values = np.where(needs_fill, self._fills, values)
        encoded = np.zeros((len(values), self._starts[-1]))
        is_one_hot, starts = self._is_one_hot, self._starts[:-1]
        encoded[:, starts[~is_one_hot]] = values[:, ~is_one_hot]
        ones = starts[is_one_hot] + values[:, is_one_hot].astype(np.intp)
        np.put_along_axis(encoded, ones, 1, axis=1)
        return encoded

    def filled(self) -> Filled:
        # The parts of a date come from one cell, which counts once.
        pairs = zip(self._features, self._empty.tolist(), self._unknown.tolist(), strict=True)
        empty = {feature.name: empty for feature, empty, unknown in pairs if empty or unknown}
        return Filled(sum(empty.values()), int(self._unknown.sum()), list(empty))

    def _check_missing(
        self,
        first: int,
        chunk: NDArray[np.float64],
        is_empty: NDArray[np.bool_],
        is_unknown: NDArray[np.bool_],
    ) -> None:
        def place(row: int, number: int) -> str:
            return self._parsed.values.place(first + row, self._translate.slots[number])

        def spelling(row: int, number: int) -> str:
            code = int(chunk[row, self._translate.slots[number]])
            return list(self._parsed.spellings[self._features[number].name])[code]

        if self._filling != "empty or unknown" and is_unknown.any():
            row, number = np.argwhere(is_unknown)[0]
            name, known = spelling(row, number), self._features[number].categories
            cause = f"'{name}' is unknown to the model, since the training set does not have it"
            raise InputError(place(row, number), cause, nearest(name, known))
        has_no_fill = np.isnan(self._fills) | (self._filling == "nothing")
        if (is_refused := is_empty & has_no_fill).any():
            row, number = np.argwhere(is_refused)[0]
            hint = KeyHint(
                "Fill it in, or use {} to leave such rows out. {} fills in inputs other than "
                "embedding indices, and leaves out rows without a label. {} also tells the model "
                "which were empty.",
                ("missing", "drop"),
                ("missing", "median"),
                ("missing", "mark"),
            )
            raise InputError(place(row, number), "the value is missing", hint)
        if (
            not self.first_filled
            and (is_noted := (is_empty & self._is_unmarked) | is_unknown).any()
        ):
            row, number = np.argwhere(is_noted)[0]
            held = f"'{spelling(row, number)}'" if is_unknown[row, number] else "empty"
            self.first_filled = first + int(row), int(self._translate.slots[number]), held
