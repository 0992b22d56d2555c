"""Samples in a file, described well enough to be read one at a time."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import IO, Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from nntcli.errors import RunError

CHUNK_BYTES = 2**18

FLOAT32, UINT8, INT64 = np.dtype("<f4"), np.dtype("u1"), np.dtype("<i8")


@dataclass(frozen=True)
class StoredArray:
    """Sample i is the `shape` values at byte `start + i * record_bytes` of `file`."""

    name: str  # for messages
    file: IO[bytes]
    start: int
    record_bytes: int
    count: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    digest: str = ""  # of the values, if it is known without reading them
    source_rows: range = range(2**62)  # where the samples are in the user's file
    lines: "StoredArray | None" = None  # the line of each of those rows, in a table
    columns: tuple[str, ...] = ()  # the column that each value came from, in a table

    @property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def checksum(self) -> str:
        if self.digest:
            return self.digest
        checksum = 0
        for _, chunk in self.chunks():
            checksum = crc32(np.ascontiguousarray(chunk).data, checksum)
        return f"{checksum:08x}"

    def place(self, sample: int, value: int | None = None) -> str:
        """Where the user finds a sample, or one of its values."""
        row = self.source_rows[sample]
        if not self.lines:
            return f"{self.name}, row {row + 1}"
        line = next(self.lines.take(range(row, row + 1)).values())
        return table_place(self.name, line, "" if value is None else self.columns[value])

    def chunks(self, rows: int = 0) -> Iterator[tuple[int, NDArray[Any]]]:
        """The samples as matrices of a few rows, each with the number of its first."""
        rows = rows or max(
            CHUNK_BYTES // max(self.record_bytes, self.size * self.dtype.itemsize), 1
        )
        for first in range(0, self.count, rows):
            count = min(rows, self.count - first)
            size = (count - 1) * self.record_bytes + self.size * self.dtype.itemsize
            content = os.pread(self.file.fileno(), size, self.start + first * self.record_bytes)
            if len(content) < size:
                raise RunError(self.name, "the file became shorter while it was read")
            strides = self.record_bytes, self.dtype.itemsize
            yield first, np.ndarray((count, self.size), self.dtype, content, strides=strides)

    def chunks_at(self, rows: "Rows") -> Iterator[NDArray[Any]]:
        if isinstance(rows, range):
            yield from (chunk for _, chunk in self.take(rows).chunks())
            return
        for _, numbers in rows.chunks():
            wanted = numbers[:, 0] - numbers[0, 0]
            for first, chunk in self.take(range(numbers[0, 0], numbers[-1, 0] + 1)).chunks():
                start, end = wanted.searchsorted([first, first + len(chunk)])
                if start < end:
                    yield chunk[wanted[start:end] - first]

    def values(self) -> Iterator[Any]:
        for _, chunk in self.chunks(2**12):
            yield from chunk.ravel().tolist()

    def take(self, rows: range) -> "StoredArray":
        return replace(
            self,
            start=self.start + rows.start * self.record_bytes,
            record_bytes=rows.step * self.record_bytes,
            count=len(rows),
            digest=self.digest and f"{self.digest} {rows}",
            source_rows=self.source_rows[rows.start : rows.stop : rows.step],
        )

    def windows(self, length: int) -> "StoredArray":
        """Each sample with those after it, which must follow without a gap. Nothing is copied."""
        return replace(
            self,
            count=self.count - length + 1,
            shape=(length, *self.shape),
            digest=self.digest and f"{self.digest} by {length}",
        )

    def as_one_sample(self) -> "StoredArray":
        shape = (self.count, *self.shape)
        return replace(self, count=1, shape=shape, record_bytes=self.count * self.record_bytes)

    def readable_by_kernels(self, files: ExitStack) -> "StoredArray":
        """Itself if it holds bytes or float32, and otherwise a float32 copy."""
        if self.dtype in (FLOAT32, UINT8):
            return self
        with np.errstate(over="ignore"):  # what overflows is refused later, with its row
            file = spool((chunk.astype(FLOAT32).data for _, chunk in self.chunks()), files)
        return replace(self, file=file, start=0, record_bytes=4 * self.size, dtype=FLOAT32)


Rows = range | StoredArray
"""Some of an array's samples. Scattered ones are a file of their numbers, in rising order."""


def table_place(path: object, line: int, column: str = "") -> str:
    return f"{path}, line {line}" + f", column '{column}'" * bool(column)


def spool(pieces: Iterable[bytes | memoryview], files: ExitStack) -> IO[bytes]:
    """A nameless temporary file with that content. Unlike an array, it takes no resident memory."""
    import tempfile

    file = files.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    for piece in pieces:
        try:
            with open(file.fileno(), "wb", closefd=False) as writer:
                writer.write(piece)
        except OSError as error:
            cause = f"cannot unpack the data here: {error.strerror}"
            raise RunError(
                tempfile.gettempdir(), cause, "Set TMPDIR to a folder with room."
            ) from None
    file.seek(0)
    return file
