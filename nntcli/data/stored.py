"""Samples in a file, described well enough to be read one at a time."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from math import prod
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nntcli.errors import RunError

CHUNK_BYTES = 2**18

FLOAT32, UINT8 = np.dtype("<f4"), np.dtype("u1")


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

    @property
    def size(self) -> int:
        return prod(self.shape)

    def chunks(self, rows: int = 0) -> Iterator[tuple[int, NDArray[Any]]]:
        """The samples as matrices of a few rows, each with the number of its first."""
        rows = rows or max(CHUNK_BYTES // self.record_bytes, 1)
        for first in range(0, self.count, rows):
            count = min(rows, self.count - first)
            size = (count - 1) * self.record_bytes + self.size * self.dtype.itemsize
            content = os.pread(self.file.fileno(), size, self.start + first * self.record_bytes)
            if len(content) < size:
                raise RunError(self.name, "the file became shorter while it was read")
            strides = self.record_bytes, self.dtype.itemsize
            yield first, np.ndarray((count, self.size), self.dtype, content, strides=strides)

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
