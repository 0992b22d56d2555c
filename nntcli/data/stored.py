"""Arrays that stay in their files, and are read a few samples at a time."""

import os
from collections.abc import Iterable, Iterator, Sequence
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
FILE_SHIFT = 32
"""In a set of several tables, a row's line has the number of its file above this many bits."""

FLOAT32, FLOAT64 = np.dtype("<f4"), np.dtype("<f8")
UINT8, INT32, INT64 = np.dtype("u1"), np.dtype("<i4"), np.dtype("<i8")


class Watch:
    """Notices if a user's file, which is read in place, is rewritten after it was checked."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._descriptor = name, file.fileno()
        self._stamp, self._checksum = self._current_stamp(), ""

    def start(self) -> None:
        """Takes a checksum, so that merely touching, renaming or replacing the file is fine."""
        self._checksum = self._checksum or self._current_checksum()
        if self._current_stamp() != self._stamp:
            raise self._rewritten()

    def check(self) -> None:
        if (stamp := self._current_stamp()) != self._stamp:
            if self._current_checksum() != self._checksum:
                raise self._rewritten()
            self._stamp = stamp

    def _current_stamp(self) -> tuple[int, int]:
        """The size and the ctime, which unlike the mtime cannot be set back."""
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_ctime_ns

    def _current_checksum(self) -> str:
        checksum = size = 0
        while content := os.pread(self._descriptor, CHUNK_BYTES, size):
            checksum, size = crc32(content, checksum), size + len(content)
        return f"{size}:{checksum}"

    def _rewritten(self) -> RunError:
        hint = "Run it again. To replace data during a run, write a new file and rename it."
        return RunError(self._name, "the file was rewritten while it was in use", hint)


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
    digest: str = ""  # the checksum, if it is known without reading the values
    source_rows: range = range(2**62)  # where the samples are in the user's file
    lines: "StoredArray | None" = None  # the line of each of those rows, in a table
    columns: tuple[str, ...] = ()  # the column that each value came from, in a table
    exact_digest: str = ""  # the checksum at full float64 precision, if that is known too
    watch: Watch | None = None  # None if the file is nntcli's own
    tables: tuple[str, ...] = ()  # the files that the `lines` are in, if there are several

    @property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def checksum(self) -> str:
        """A checksum of the values as float32. Saved runs record it, so it must never change."""
        return self.digest or self._checksum_as(UINT8 if self.dtype == UINT8 else FLOAT32)

    @cached_property
    def exact_checksum(self) -> str:
        """A checksum at full precision, which is the cache key for statistics of the values."""
        if self.dtype in (UINT8, FLOAT32):
            return self.checksum
        return f"{self.digest} {self.exact_digest or self._checksum_as(FLOAT64)}"

    def _checksum_as(self, dtype: np.dtype[Any]) -> str:
        checksum = 0
        for _, chunk in self.chunks():
            checksum = crc32(np.ascontiguousarray(chunk, dtype).data, checksum)
        return f"{checksum:08x}"

    def place(self, sample: int, value: int | None = None) -> str:
        """Where a sample, or one of its values, is in the user's file."""
        row = self.source_rows[sample]
        if not self.lines:
            return f"{self.name}, row {row + 1}"
        line = next(self.lines.take(range(row, row + 1)).values())
        column = "" if value is None else self.columns[value]
        return table_place(self.name, line, column, self.tables)

    def chunks(self, rows: int = 0) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yields the samples as matrices of a few rows, each with the number of its first row."""
        rows = rows or max(
            CHUNK_BYTES // max(self.record_bytes, self.size * self.dtype.itemsize), 1
        )
        for first in range(0, self.count, rows):
            yield first, self.read(first, min(rows, self.count - first))

    def read(self, first: int, count: int = 1) -> NDArray[Any]:
        """A few samples, as a matrix."""
        size = (count - 1) * self.record_bytes + self.size * self.dtype.itemsize
        content = os.pread(self.file.fileno(), size, self.start + first * self.record_bytes)
        if len(content) < size:
            raise RunError(self.name, "the file became shorter while it was read")
        strides = self.record_bytes, self.dtype.itemsize
        return np.ndarray((count, self.size), self.dtype, content, strides=strides)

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
            digest=f"{self.digest} {rows}" if self.digest else "",
            source_rows=self.source_rows[rows.start : rows.stop : rows.step],
        )

    def windows(self, length: int) -> "StoredArray":
        """Overlapping windows of `length` samples, without a copy. The samples must be adjacent."""
        return replace(
            self,
            count=self.count - length + 1,
            shape=(length, *self.shape),
            digest=f"{self.digest} by {length}" if self.digest else "",
        )

    def as_one_sample(self) -> "StoredArray":
        shape = (self.count, *self.shape)
        return replace(self, count=1, shape=shape, record_bytes=self.count * self.record_bytes)

    def with_channels_first(self, files: ExitStack) -> "StoredArray":
        """A copy in which samples of H:W:C are C:H:W."""
        height, width, channels = self.shape
        pixels = (chunk.reshape(len(chunk), -1, channels) for _, chunk in self.chunks())
        copy = self._copy((each.transpose(0, 2, 1) for each in pixels), self.dtype, files)
        return replace(copy, shape=(channels, height, width))

    def readable_by_kernels(self, files: ExitStack, as_integers: bool = False) -> "StoredArray":
        """The array itself if a kernel can decode its type, or else a copy with the same values.

        With `as_integers`, the model takes int32, and integers are not converted to floats.
        """
        dtype = float_type_for(self.dtype)
        if as_integers and self.dtype.kind in "iu":
            dtype = INT32 if np.can_cast(self.dtype, INT32) else INT64
        if self.dtype in (UINT8, dtype):
            return self
        chunks = (chunk for _, chunk in self.chunks())
        with np.errstate(over="ignore"):  # what overflows is refused later, with its row
            return self._copy(chunks, dtype, files)

    def _copy(
        self, chunks: Iterator[NDArray[Any]], dtype: np.dtype[Any], files: ExitStack
    ) -> "StoredArray":
        file = spool((np.ascontiguousarray(chunk, dtype).data for chunk in chunks), files)
        if self.watch:
            self.watch.check()
        copy = replace(self, file=file, start=0, dtype=dtype, watch=None)
        return replace(copy, record_bytes=dtype.itemsize * self.size)


Rows = range | StoredArray
"""A selection of an array's samples: a range, or a file of their numbers in ascending order."""


def count_rows(rows: Rows) -> int:
    return len(rows) if isinstance(rows, range) else rows.count


class Cursor:
    """Reads the samples of a sequence of chunks in order, any number at a time."""

    def __init__(self, chunks: Iterator[NDArray[Any]]) -> None:
        self._chunks, self._waiting = chunks, next(chunks)

    def take(self, count: int) -> NDArray[Any]:
        while len(self._waiting) < count:
            self._waiting = np.concatenate([self._waiting, next(self._chunks)])
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return taken


def in_chunks(samples: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yields views of a few whole samples, so that a float64 copy of each is small."""
    rows = max(CHUNK_BYTES // (8 * samples[0].size), 1)
    return (samples[first : first + rows] for first in range(0, len(samples), rows))


def float_type_for(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """float32 if that holds their values exactly, and otherwise float64."""
    return FLOAT32 if all(np.can_cast(dtype, FLOAT32) for dtype in dtypes) else FLOAT64


def file_and_line(line: int, tables: Sequence[str]) -> tuple[str, int]:
    number, own_line = divmod(line, 1 << FILE_SHIFT)
    return tables[number], own_line


def line_name(line: int, tables: Sequence[str]) -> str:
    """For a sentence that has named the set: "line 5", or "line 5 of a.csv"."""
    return "line {1} of {0}".format(*file_and_line(line, tables)) if tables else f"line {line}"


def table_place(path: object, line: int, column: str = "", tables: Sequence[str] = ()) -> str:
    if tables:
        path, line = file_and_line(line, tables)
    place = f"{path}, line {line}"
    return f"{place}, column '{column}'" if column else place


def spool(pieces: Iterable[bytes | memoryview], files: ExitStack) -> IO[bytes]:
    """Writes a nameless temporary file, which unlike an array takes no resident memory."""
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
