"""A data set: one checked array for each input and each label of a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from nntcli.data.ports import Port
from nntcli.data.scaling import Affine
from nntcli.data.stored import Rows, StoredArray
from nntcli.errors import InputError
from nntcli.ops.loss import UNSCORED


@dataclass(frozen=True)
class Column:
    """The samples of one input or label, and how the loader scales them."""

    array: StoredArray
    affine: Affine | None = None


@dataclass(frozen=True)
class Texts:
    """Token sequences of different lengths, end to end. Each record is one int32.

    The data set's only input then holds two int64 for each sample: its first token's place here,
    and its number of tokens.
    """

    tokens: StoredArray
    targets: StoredArray | None = None
    """For a language model, which has no other label: each token's successor, or UNSCORED."""
    cut: int = 0  # the texts in the whole file that were too long for the model
    left_out: int = 0  # those that had nothing to score


class Text(NamedTuple):
    row: int  # in the data set's arrays
    start: int  # among the tokens
    length: int
    scored: int  # the tokens that have a target; all, if there are no targets


@dataclass(frozen=True)
class Dataset:
    inputs: list[Column]
    labels: list[Column]
    index: StoredArray | None = None  # the row numbers of its samples, if it has only some rows
    texts: Texts | None = None

    def __post_init__(self) -> None:
        first, *others = (column.array for column in self.inputs + self.labels)
        for array in others:
            if array.count != first.count:
                cause = f"it has {array.count:,} samples, but {first.name} has {first.count:,}"
                raise InputError(array.name, cause)

    @property
    def count(self) -> int:
        return (self.index or self.inputs[0].array).count

    @property
    def rows(self) -> Rows:
        return self.index or range(self.count)

    @property
    def fingerprint(self) -> str:
        """A checksum of the samples, their order and their scaling, which resuming compares."""
        checksum = crc32(self.index.checksum.encode()) if self.index else 0
        for column in self.inputs + self.labels:
            checksum = crc32(column.array.checksum.encode(), checksum)
            if column.affine is not None:
                with np.errstate(over="ignore"):
                    checksum = crc32(column.affine.astype(np.float32).tobytes(), checksum)
        return f"{self.count}:{checksum:08x}"

    @property
    def label_sizes(self) -> list[int]:
        return [column.array.size for column in self.labels]

    @property
    def has_targets(self) -> bool:
        """Whether its labels are the `targets` of its texts."""
        return bool(self.texts and self.texts.targets)

    def text_at(self, row: int) -> Text:
        assert self.texts
        start, length = self.inputs[0].array.read(row)[0].tolist()
        scored = length
        if targets := self.texts.targets:
            scored = int(np.count_nonzero(targets.read(start, length) != UNSCORED))
        return Text(row, start, length, scored)

    def each_text(self) -> Iterator[Text]:
        return map(self.text_at, self.index.values() if self.index else range(self.count))

    @cached_property
    def scored_tokens(self) -> int:
        return sum(text.scored for text in self.each_text())

    def class_counts(self, port: Port, label: int = 0) -> NDArray[np.float64]:
        """How often each class occurs in one of the labels. A soft label counts by its shares."""
        counts, array = np.zeros(port.class_count), self.labels[label].array
        for chunk in array.chunks_at(self.rows):
            if array.size < port.shape.size:
                numbers = chunk[chunk != UNSCORED].astype(np.intp)
                counts += np.bincount(numbers, minlength=len(counts))
            else:
                sums = chunk.reshape(-1, port.shape.width).sum(axis=0, dtype=np.float64)
                if len(sums) == 1:  # a single sigmoid gives the share of the second of two classes
                    sums = np.array([chunk.size - sums[0], sums[0]])
                counts += sums
        return counts

    def is_unscored(self, port: Port, label: int) -> bool:
        """Whether one of the labels is UNSCORED throughout. It reads only up to a scored one."""
        if self.has_targets:
            return not any(text.scored for text in self.each_text())
        array = self.labels[label].array
        if not (port.takes_integers and port.are_class_numbers(array.size)):
            return False
        return all((chunk == UNSCORED).all() for chunk in array.chunks_at(self.rows))

    def select(self, rows: Rows) -> "Dataset":
        """The data set with only those rows of its arrays."""
        if not isinstance(rows, range):
            return replace(self, index=rows)

        def take(columns: list[Column]) -> list[Column]:
            return [replace(column, array=column.array.take(rows)) for column in columns]

        return replace(self, inputs=take(self.inputs), labels=take(self.labels))

    def scaled(self, scaling: Sequence[Affine | None]) -> "Dataset":
        return replace(self, inputs=list(map(Column, (c.array for c in self.inputs), scaling)))

    def with_labels_scaled(self, scaling: Sequence[Affine | None]) -> "Dataset":
        return replace(self, labels=list(map(Column, (c.array for c in self.labels), scaling)))
