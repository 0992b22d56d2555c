"""Parsed columns as one array of a model: gaps filled, categories numbered or one-hot."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import IO

import numpy as np
from numpy.typing import NDArray

from nntcli.data.cache import decoded
from nntcli.data.preparation import Feature
from nntcli.data.stored import CHUNK_BYTES, FLOAT32, StoredArray
from nntcli.data.table.cells import finder
from nntcli.data.table.parsing import Parsed
from nntcli.errors import InputError
from nntcli.wording import nearest

UNKNOWN = -1

Check = Callable[[StoredArray], object]


def encode(
    parsed: Parsed, features: Sequence[Feature], check: Check, key: object, files: ExitStack
) -> StoredArray:
    """It is checked once, before it is cached, so `key` must hold all that `check` depends on."""
    values, columns = parsed.values, tuple(f.name for f in features for _ in range(f.width))

    def stored(file: IO[bytes], digest: str = "") -> StoredArray:
        width = len(columns)
        return replace(
            values,
            file=file,
            record_bytes=4 * width,
            shape=(width,),
            digest=digest,
            columns=columns,
        )

    def write(file: IO[bytes]) -> str:
        encoder = _Encoder(parsed, features)
        rows = max(CHUNK_BYTES // max(values.record_bytes, 4 * len(columns)), 1)
        file.writelines(encoder.encode(*numbered).tobytes() for numbered in values.chunks(rows))
        file.flush()
        check(stored(file))
        return stored(file).checksum

    return stored(*decoded(("encoded", values.digest, values.columns, features, key), write, files))


class _Encoder:
    def __init__(self, parsed: Parsed, features: Sequence[Feature]) -> None:
        self._parsed, self._features = parsed, features
        self._slots = [parsed.slots[feature.name] for feature in features]
        self._fills = np.array([feature.fill for feature in features], FLOAT32)  # None is NaN
        self._starts = np.cumsum([0, *(feature.width for feature in features)])
        self._renumberings = {
            number: _renumbering(parsed.categories[feature.name], feature.categories)
            for number, feature in enumerate(features)
            if feature.categories
        }

    def encode(self, first: int, chunk: NDArray[np.float32]) -> NDArray[np.float32]:
        values = chunk[:, self._slots]
        for number, renumbering in self._renumberings.items():
            values[:, number] = renumbering[np.nan_to_num(values[:, number], nan=-1).astype(int)]
            for row in np.flatnonzero(values[:, number] == UNKNOWN)[:1]:
                raise self._unknown(first + row, number, int(chunk[row, self._slots[number]]))
        values = np.where(np.isnan(values), self._fills, values)
        for row, number in np.argwhere(np.isnan(values))[:1]:
            hint = (
                "Fill it in, or set `missing = drop` to leave such rows out. Training with "
                "`missing = median` fills in inputs, but no label and no embedding's index."
            )
            raise InputError(self._place(first + row, number), "the value is missing", hint)
        encoded = np.zeros((len(values), self._starts[-1]), FLOAT32)
        encoded[:, self._starts[:-1]] = values
        for number in self._renumberings:
            if not self._features[number].is_index:
                encoded[:, self._starts[number]] = 0
                encoded[
                    np.arange(len(values)), self._starts[number] + values[:, number].astype(int)
                ] = 1
        return encoded

    def _place(self, row: int, number: int) -> str:
        return self._parsed.values.place(row, self._slots[number])

    def _unknown(self, row: int, number: int, code: int) -> InputError:
        feature = self._features[number]
        name = self._parsed.categories[feature.name][code]
        cause = f"'{name}' is unknown to the model, since the training set does not have it"
        return InputError(self._place(row, number), cause, nearest(name, feature.categories))


def _renumbering(found: Sequence[str], known: Sequence[str]) -> NDArray[np.float32]:
    """The known number of each category that was found; and last, NaN for a missing one."""
    places = map(finder(known), found)
    return np.array([*(each[0] if len(each) == 1 else UNKNOWN for each in places), np.nan], FLOAT32)
