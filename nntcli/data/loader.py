"""Reads batches from a data set's files straight into a step's placeholders."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nntcli import system
from nntcli.data.dataset import Dataset
from nntcli.data.stored import UINT8, StoredArray
from nntcli.errors import RunError
from nntcli.memory.pool import Memory, allocate_each
from nntcli.ops.op import Op
from nntcli.ops.samples import Encoding, ReadSamples, Shuffle
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role, View, new_tensor
from nntcli.runtime.engine import Engine
from nntcli.runtime.prefetcher import request
from nntcli.runtime.program import Program

LOADER_KERNELS = (ReadSamples.kernel, Shuffle.kernel)


def batch_sizes(samples: int, batch_size: int) -> list[int]:
    """The full size and that of the last batch, as far as they occur."""
    return [size for size in (batch_size * (samples >= batch_size), samples % batch_size) if size]


class Loader:
    def __init__(self, engine: Engine, dataset: Dataset, batch_size: int) -> None:
        self._engine, self._dataset, self._batch_size = engine, dataset, batch_size
        self._columns = dataset.inputs + dataset.labels
        most = min(batch_size, dataset.count)
        sizes = {"picks": most, "seeds": 2, "failed": 1} | ({"rows": most} if dataset.index else {})
        self._views = {
            name: new_tensor(name, (n,), Role.CONTROL, dtype="int64") for name, n in sizes.items()
        }
        self._affines = {
            index: new_tensor("affine", column.affine.shape, Role.CONTROL)
            for index, column in enumerate(self._columns)
            if column.affine is not None
        }
        entries = new_tensor("entries", (most if dataset.index else 1, 2), Role.CONTROL)
        views = [*self._views.values(), *self._affines.values(), entries]
        self._memory = allocate_each(view.tensor for view in views)
        for index, view in self._affines.items():
            self._memory.array(view)[:] = self._columns[index].affine
        self._views.setdefault("rows", self._views["picks"])  # of the files, for those picks
        self._picks, self._seeds, self._failed, self._rows = map(
            self._memory.array, self._views.values()
        )
        shuffle = Shuffle(self._views["picks"], self._views["seeds"], dataset.count)
        self._shuffle = Program(engine, [shuffle], self._memory)
        # The kernel that reads samples also reads the index: an entry passes for two floats.
        lookups = [self._read(dataset.index, entries, "picks", 2)] if dataset.index else []
        self._lookup = Program(engine, lookups, self._memory)
        self._entries = self._memory.array(entries).view(np.int64)[:, 0]
        self._readers: dict[int, Program] = {}

    def feed(self, step: Step, memory: Memory) -> None:
        """Send batches of the step's size to its placeholders."""
        program = Program(self._engine, list(self._read_ops(step)), memory | self._memory)
        self._readers[step.inputs[0].shape[0]] = program

    def batches(
        self, shuffled_by: tuple[int, int] | None = None, skipped: int = 0
    ) -> Iterator[int]:
        """Loads each batch after the `skipped` samples, and yields its size.

        `shuffled_by` is the seed and the epoch.
        """
        blocks, count = system.blocks_read(), self._dataset.count
        for start in range(skipped, count, self._batch_size):
            end = min(start + self._batch_size, count)
            # The system foresees reads in order, and to ask for cached samples only costs time.
            if shuffled_by and end < count:
                earlier_blocks, blocks = blocks, system.blocks_read()
                if blocks > earlier_blocks:
                    self._read_ahead(self._choose(end, shuffled_by))
            self.load(len(self._choose(start, shuffled_by)))
            yield end - start

    def _choose(self, start: int, shuffled_by: tuple[int, int] | None) -> NDArray[np.int64]:
        """The rows of the files that make the batch from that sample on."""
        size = min(self._batch_size, self._dataset.count - start)
        self._picks[:size] = np.arange(start, start + size)
        if shuffled_by:
            self._seeds[:] = shuffled_by
            self._shuffle.run()
        if self._dataset.index:
            self._lookup.run()
            self._rows[:] = self._entries
        return self._rows[:size]

    def _read_ahead(self, rows: NDArray[np.int64]) -> None:
        """The disk then works while the step before them runs."""
        for array in (column.array for column in self._columns):
            starts = array.start + rows * array.record_bytes
            size = array.size * array.dtype.itemsize
            request(self._engine.prefetcher, array.file.fileno(), starts.tolist(), size)

    def load(self, size: int) -> None:
        """The current batch; again, if a step that overwrote it has to be redone."""
        self._readers[size].run()
        if row := self._failed[0]:
            names = " or ".join(dict.fromkeys(column.array.name for column in self._columns))
            row = self._columns[0].array.source_rows[row - 1] + 1
            raise RunError(f"{names}, row {row}", "cannot be read", "Did the file change?")

    @property
    def seconds(self) -> float:
        """Spent on loading so far, if the engine is timed."""
        programs = self._shuffle, self._lookup, *self._readers.values()
        return sum(sum(program.seconds) for program in programs)

    def place_of(self, sample: int) -> str:
        """Where a sample of the current batch came from."""
        return self._columns[0].array.place(self._rows[sample])

    def _read_ops(self, step: Step) -> Iterator[Op]:
        for index, (column, view) in enumerate(zip(self._columns, step.placeholders, strict=True)):
            out, array = view.reshape(view.shape[0], -1), column.array
            yield self._read(array, out, "rows", array.size, self._affines.get(index))

    def _read(
        self, array: StoredArray, out: View, picks: str, stored: int, affine: View | None = None
    ) -> Op:
        return ReadSamples(
            out=out,
            failed=self._views["failed"],
            picks=self._views[picks],
            affine=affine,
            descriptor=array.file.fileno(),
            start=array.start,
            record_bytes=array.record_bytes,
            stored=stored,
            encoding=Encoding.BYTES if array.dtype == UINT8 else Encoding.FLOATS,
        )
