"""Reads batches from a data set's files straight into a step's placeholders."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from math import prod
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nntcli import system
from nntcli.data.dataset import Column, Dataset
from nntcli.data.stored import FLOAT32, StoredArray
from nntcli.engine import Engine
from nntcli.errors import RunError
from nntcli.executable.format import EntryPoint, Pool, Port
from nntcli.memory.pool import Memory, allocate_each
from nntcli.ops.dividing import cut
from nntcli.ops.dtypes import BY_NAME, INT64
from nntcli.ops.op import Op
from nntcli.ops.samples import Encoding, ReadSamples, Shuffle
from nntcli.ops.tensor import Role, View, new_tensor
from nntcli.runtime.loading import LoadedExecutable, Program
from nntcli.runtime.pools import FilePool, LoadedPool
from nntcli.runtime.prefetcher import request

LOADER_KERNELS = (ReadSamples.kernel, Shuffle.kernel)

ShuffledBy = tuple[int, int] | None
"""The seed and the epoch, or None for the order of the file."""


@dataclass(frozen=True)
class Batching:
    """How a pass over a data set cuts it into batches: full ones, and then the remainder."""

    samples: int
    size: int
    avoids_lone_sample: bool = False  # batch norm cannot train on a batch of one sample

    @property
    def last_sizes(self) -> list[int]:
        """The sizes of the batches that follow the full ones."""
        left = self.samples % self.size
        if not (self.avoids_lone_sample and left == 1 and self.samples > 1):
            return [left] if left else []
        left += self.size  # so the last two batches share their samples evenly
        return [left] if left < 4 else [left - left // 2, left // 2]

    @property
    def sizes(self) -> list[int]:
        """The different batch sizes that occur."""
        full = [self.size] if self.samples > sum(self.last_sizes) else []
        return list(dict.fromkeys(full + self.last_sizes))

    @property
    def count(self) -> int:
        return (self.samples - sum(self.last_sizes)) // self.size + len(self.last_sizes)

    def __iter__(self) -> Iterator[range]:
        start = self.samples - sum(self.last_sizes)
        for first in range(0, start, self.size):
            yield range(first, first + self.size)
        for size in self.last_sizes:
            yield range(start, start + size)
            start += size


def copy_into(placeholder: NDArray[Any], values: NDArray[Any]) -> None:
    """Fills a step's input from an array that has not been checked.

    An index that int32 cannot hold becomes -1, so that the lookup reports it as out of range.
    """
    values = values.reshape(placeholder.shape)
    if placeholder.dtype.kind == "f" or np.can_cast(values.dtype, placeholder.dtype):
        placeholder[...] = values
        return
    with np.errstate(invalid="ignore", over="ignore"):
        placeholder[...] = values
        placeholder[~((values >= 0) & (values < 2**31))] = -1


def _integers(name: str, *shape: int) -> View:
    return new_tensor(name, shape, Role.CONTROL, dtype=INT64)


class Loader(Protocol):
    """Fills a step's inputs and labels with one batch after another."""

    def feed(self, size: int, entry: EntryPoint, loaded: LoadedExecutable) -> None:
        """Gives it the step that takes the batches of that size."""

    def batches(self, shuffled_by: ShuffledBy = None, skipped: int = 0) -> Iterator[int]:
        """Loads each batch after the `skipped` samples, and yields its number of samples."""

    def batch_count(self, shuffled_by: ShuffledBy = None) -> int:
        """The number of batches in a pass."""

    def load(self, size: int, piece: int = 0) -> None:
        """Reads the current batch, or one piece of it. A step that is redone needs it again."""

    def place_of(self, sample: int) -> str:
        """Where a sample of the current batch came from."""

    @property
    def seconds(self) -> float:
        """The time spent on loading so far, if the engine is timed."""


class FixedLoader:
    """The `Loader` of samples that all have one shape."""

    def __init__(self, engine: Engine, dataset: Dataset, batching: Batching) -> None:
        self._batching, self._first_input = batching, dataset.inputs[0].array
        columns = dataset.inputs + dataset.labels
        self._reader = SampleReader(engine, dataset, columns, max(batching.sizes))
        self._programs: dict[int, list[Program]] = {}  # for each batch size, one for each piece

    def feed(self, size: int, entry: EntryPoint, loaded: LoadedExecutable) -> None:
        ports = entry.inputs + entry.labels
        self._programs[size] = self._reader.programs(size, ports, loaded.pools)

    def batches(self, shuffled_by: ShuffledBy = None, skipped: int = 0) -> Iterator[int]:
        reader, blocks = self._reader, system.blocks_read() if shuffled_by else 0
        waiting = (batch for batch in self._batching if batch.stop > skipped)
        for batch, following in pairwise(chain(waiting, [range(0)])):
            # Prefetch only if the last batch came from the disk. Linux does it for ordered reads.
            if shuffled_by and following:
                earlier_blocks, blocks = blocks, system.blocks_read()
                if blocks > earlier_blocks:
                    reader.read_ahead(reader.choose(following, shuffled_by))
            self.load(len(reader.choose(batch, shuffled_by)))
            yield len(batch)

    def batch_count(self, shuffled_by: ShuffledBy = None) -> int:
        return self._batching.count

    def load(self, size: int, piece: int = 0) -> None:
        self._reader.read(self._programs[size][piece])

    def place_of(self, sample: int) -> str:
        return self._first_input.place(self._reader.rows[sample])

    @property
    def seconds(self) -> float:
        programs = chain(self._reader.choosing, *self._programs.values())
        return sum(sum(program.seconds) for program in programs)


class SampleReader:
    """Reads up to `largest` samples of some of a data set's columns, from any of their `rows`."""

    def __init__(
        self, engine: Engine, dataset: Dataset, columns: list[Column], largest: int
    ) -> None:
        self._engine, self._columns = engine, columns
        self._watches = {column.array.watch for column in self._columns if column.array.watch}
        for watch in self._watches:
            watch.start()

        # A batch's `picks` count the data set's samples, and its `rows` those of the files. They
        # differ only if the data set has an index, from which the rows are then read.
        picks, seeds = _integers("picks", largest), _integers("seeds", 2)
        self._failed_view = _integers("failed", 1)
        self._rows_view = _integers("rows", largest) if dataset.index else picks
        # ReadSamples reads each int64 of the index as the bits of two floats.
        entries = new_tensor("entries", (largest, 2), Role.CONTROL)
        self._affines = {
            number: _integers("affine", *column.affine.shape)
            for number, column in enumerate(self._columns)
            if column.affine is not None
        }
        views = [picks, seeds, self._failed_view, *self._affines.values()]
        self._memory = Memory({})  # of those views, and of the files that `_read` adds
        lookups = []
        if dataset.index:
            views += [self._rows_view, entries]
            as_floats = replace(dataset.index, shape=(2,), dtype=FLOAT32)
            lookups.append(self._read(as_floats, entries, picks))

        self._memory |= allocate_each(view.tensor for view in views)
        array = self._memory.array
        for number, view in self._affines.items():
            array(view).view(np.float64)[:] = self._columns[number].affine
        self._picks, self._seeds = array(picks), array(seeds)
        self._failed, self.rows = array(self._failed_view), array(self._rows_view)
        self._entries = array(entries).view(np.int64)[:, 0] if dataset.index else None
        self._shuffle = engine.load_ops([Shuffle(picks, seeds, dataset.count)], self._memory)
        self._lookup = engine.load_ops(lookups, self._memory)
        self.choosing = self._shuffle, self._lookup

    def programs(
        self, size: int, ports: Sequence[Port], pools: Mapping[Pool, LoadedPool]
    ) -> list[Program]:
        """Programs that read a batch of that size into the ports, of which each column has one.

        Ports with fewer samples than the batch take it in pieces, and each piece has a program.
        """
        memory, views = Memory({}), []
        for port in ports:
            shape = port.shape[0], prod(port.shape[1:])
            view = new_tensor(port.name, shape, Role.PLACEHOLDER, dtype=BY_NAME[port.dtype])
            memory |= Memory.within(pools[port.location.pool], {view.tensor: port.location.offset})
            views.append(view)
        programs = []
        for samples in cut(size, views[0].shape[0]):
            ops = list(self._read_ops(views, samples, size))
            programs.append(self._engine.load_ops(ops, memory | self._memory))
        return programs

    def choose(self, batch: range, shuffled_by: ShuffledBy) -> NDArray[np.int64]:
        """Works out which rows of the files make up that batch."""
        size = len(batch)
        self._picks[:size] = np.arange(batch.start, batch.stop)
        if shuffled_by:
            self._seeds[:] = shuffled_by
            self._shuffle.run()
        if self._entries is not None:
            self._lookup.run()
            self.rows[:] = self._entries
        return self.rows[:size]

    def read_ahead(self, rows: NDArray[np.int64]) -> None:
        """Asks for those rows, so that the disk reads them while the current step runs."""
        for array in (column.array for column in self._columns):
            starts = array.start + rows * array.record_bytes
            size = array.size * array.dtype.itemsize
            request(self._engine.prefetcher, array.file.fileno(), starts.tolist(), size)

    def read(self, program: Program) -> None:
        """Runs one of the `programs` on the current `rows`."""
        program.run()
        for watch in self._watches:
            watch.check()
        if row := self._failed[0]:
            names = " or ".join(dict.fromkeys(column.array.name for column in self._columns))
            row = self._columns[0].array.source_rows[row - 1] + 1
            raise RunError(f"{names}, row {row}", "cannot be read", "Did the file change?")

    def _read_ops(self, placeholders: list[View], samples: range, size: int) -> Iterator[Op]:
        """A placeholder that holds the whole batch is filled together with the first piece."""
        for index, (column, view) in enumerate(zip(self._columns, placeholders, strict=True)):
            if view.shape[0] < size:
                out, rows = view.slice(0, range(len(samples))), self._rows_view.slice(0, samples)
            elif samples.start == 0:
                out, rows = view, self._rows_view
            else:
                continue
            yield self._read(column.array, out, rows, self._affines.get(index))

    def _read(self, array: StoredArray, out: View, picks: View, affine: View | None = None) -> Op:
        records = new_tensor("records", (1,), Role.SWAPPED)
        file = FilePool(array.file, RunError(array.name, "cannot be read"))
        self._memory |= Memory.within(file, {records.tensor: array.start})
        return ReadSamples(
            out=out,
            failed=self._failed_view,
            picks=picks,
            affine=affine,
            records=records,
            record_bytes=array.record_bytes,
            stored=array.size,
            encoding=Encoding[array.dtype.name.upper()],
        )
