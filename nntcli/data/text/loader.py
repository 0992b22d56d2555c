"""Loads batches of whole texts, end to end, for a step that takes `Packed` sequences."""

from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.data.dataset import Dataset, Text
from nntcli.data.loader import SampleReader, ShuffledBy
from nntcli.data.stored import StoredArray
from nntcli.data.text.batches import Capacity, filled, in_order
from nntcli.engine import Engine
from nntcli.executable.format import EntryPoint
from nntcli.ops.loss import UNSCORED
from nntcli.runtime.loading import LoadedExecutable, Program

Integers = NDArray[Any]


class TextInputs(NamedTuple):
    """A step's tokens, and the arrays of its `Packed`."""

    tokens: Integers
    starts: Integers
    positions: Integers

    def fill(self, texts: Sequence[Integers]) -> None:
        starts = np.cumsum([0, *map(len, texts)])
        _put(self.tokens, np.concatenate(texts), 0)
        _put(self.starts, starts, starts[-1])
        _put(self.positions, np.concatenate([np.arange(len(text)) for text in texts]), 0)


def _put(place: Integers, values: Integers, padding: int) -> None:
    place[: len(values)] = values
    place[len(values) :] = padding


class TextLoader:
    """A `Loader` whose batches all go to one step. Only shuffled ones are reordered to fill it."""

    def __init__(self, engine: Engine, dataset: Dataset, capacity: Capacity) -> None:
        assert dataset.texts
        self._dataset, self._texts, self._capacity = dataset, dataset.texts, capacity
        self._reader = SampleReader(engine, dataset, dataset.labels, capacity.slots)
        self.batch: list[Text] = []
        self.seconds = 0.0

    def feed(self, size: int, entry: EntryPoint, loaded: LoadedExecutable) -> None:
        tokens, *others, starts, positions = (loaded.array(port).ravel() for port in entry.inputs)
        self._inputs = TextInputs(tokens, starts, positions)
        self._scored_rows = others[0] if others else None  # if only those go through the head
        self._labels = list(map(loaded.array, entry.labels))
        self._label_readers: list[Program] = []
        if self._labels and not self._texts.targets:
            slots = self._capacity.slots
            self._label_readers = self._reader.programs(slots, entry.labels, loaded.pools)

    def batches(self, shuffled_by: ShuffledBy = None, skipped: int = 0) -> Iterator[int]:
        start, done = perf_counter(), 0
        for batch in self._grouped(shuffled_by):
            done += len(batch)
            if done > skipped:
                self.batch = batch
                self.load(len(batch))
                self.seconds += perf_counter() - start
                yield len(batch)
                start = perf_counter()

    def batch_count(self, shuffled_by: ShuffledBy = None) -> int:
        return sum(1 for _ in self._grouped(shuffled_by))

    def load(self, size: int, piece: int = 0) -> None:
        self._inputs.fill(self._read(self._texts.tokens))
        if self._label_readers:
            self._load_labels()
        elif self._labels:
            self._load_targets()

    def place_of(self, sample: int) -> str:
        """A step does not say which of its texts is at fault."""
        return f"{self._dataset.inputs[0].array.place(self.batch[0].row)}, or a text in its batch"

    def _load_labels(self) -> None:
        """An empty slot gets the first text's label, which the loss then leaves out."""
        size = len(self.batch)
        self._reader.rows[:] = self.batch[0].row
        self._reader.rows[:size] = [text.row for text in self.batch]
        self._reader.read(self._label_readers[0])
        for label in self._labels:
            if label.dtype.kind == "i":
                label[size:] = UNSCORED

    def _load_targets(self) -> None:
        assert self._texts.targets
        targets = np.concatenate(self._read(self._texts.targets))
        if self._scored_rows is not None:
            rows = np.flatnonzero(targets != UNSCORED)
            _put(self._scored_rows, rows, 0)
            targets = targets[rows]
        for label in self._labels:
            _put(label.ravel(), targets, UNSCORED)

    def _read(self, array: StoredArray) -> list[Integers]:
        return [array.read(text.start, text.length).ravel() for text in self.batch]

    def _grouped(self, shuffled_by: ShuffledBy) -> Iterator[list[Text]]:
        group = filled if shuffled_by else in_order
        return group(self._ordered(shuffled_by), self._capacity)

    def _ordered(self, shuffled_by: ShuffledBy) -> Iterator[Text]:
        samples, slots = range(self._dataset.count), self._capacity.slots
        for first in samples[::slots]:
            rows = self._reader.choose(samples[first : first + slots], shuffled_by)
            yield from map(self._dataset.text_at, rows.tolist())
