"""An open weight file, and the tensors in it."""

import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from math import prod
from pathlib import Path
from typing import IO, NamedTuple, Protocol
from zlib import crc32

import numpy as np

from nntcli.errors import InputError, RunError
from nntcli.ops.dividing import ceil_div
from nntcli.ops.dtypes import Q4_0, DType
from nntcli.weights.values import Array, Block, Values, float_type, unfit_values

CHECKSUM_CHUNK_BYTES = 2**18


class TensorFile:
    """It stays open while anything refers to it, so replacing its path does not disturb a run.

    Reads never use the file's position, which forked processes would share.
    """

    def __init__(self, path: Path, handle: IO[bytes] | None = None) -> None:
        """With a `handle`, `path` serves only to name the file in messages."""
        self.path = path
        try:
            self.handle = handle or path.open("rb", buffering=0)
        except OSError as error:
            raise InputError(path, f"cannot read the weights: {error.strerror}") from None
        weakref.finalize(self, self.handle.close)
        self._status = os.fstat(self.handle.fileno())
        self.size = self._status.st_size

    def read(self, offset: int, size: int) -> bytes:
        """Returns fewer bytes at the end of the file."""
        try:
            return os.pread(self.handle.fileno(), size, offset)
        except OSError as error:
            raise InputError(self.path, f"cannot read the weights: {error.strerror}") from None

    def is_modified(self) -> bool:
        """Whether something has written into the file since it was opened."""
        now = os.fstat(self.handle.fileno())
        return (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns)

    def is_still_at_path(self) -> bool:
        """Whether opening the path again would give the same contents."""
        try:
            return os.path.samestat(self.path.stat(), self._status) and not self.is_modified()
        except OSError:
            return False


def checksum_of(files: Iterable[TensorFile]) -> str:
    """The CRC-32 of the files' bytes, one file after another."""
    checksum = 0
    for file in files:
        for offset in range(0, file.size, CHECKSUM_CHUNK_BYTES):
            checksum = crc32(file.read(offset, CHECKSUM_CHUNK_BYTES), checksum)
    return f"{checksum:08x}"


class Unpacker(Protocol):
    """Reads a packed weight from its tensors in a file. See packed_tensors.py."""

    def read(self, block: Block) -> Array: ...

    def read_columns(self, rows: range, columns: range) -> Array: ...


class StoredTensor(NamedTuple):
    """A tensor in a file, in row-major order unless it is `packed`."""

    file: TensorFile
    offset: int
    dtype: DType
    shape: tuple[int, ...]
    scales: "StoredTensor | None" = None  # of a quantized weight
    axis: int = 0  # of a quantized weight's inputs
    packed: Unpacker | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the bytes at `offset` are all that there is to it."""
        return not (self.scales or self.packed)

    def read(self, block: Block) -> Array:
        """The block's numbers, dequantized if need be."""
        if self.packed:
            return self.packed.read(block)
        start = sum(part.start * prod(self.shape[axis + 1 :]) for axis, part in enumerate(block))
        shape = (*(part.stop - part.start for part in block), *self.shape[len(block) :])
        if self.scales is None:
            content = self._bytes(self.dtype.bytes_of(start), self.dtype.bytes_of(prod(shape)))
            return self.dtype.decode(np.frombuffer(content, self.dtype.numpy)).reshape(shape)

        from nntcli.weights import quantizing  # most runs never need it

        if self.dtype is Q4_0:
            content = self._bytes(start // 2, ceil_div(start % 2 + prod(shape), 2))
            integers = quantizing.from_nibbles(content)[start % 2 :][: prod(shape)]
        else:
            integers = np.frombuffer(self._bytes(start, prod(shape)), np.int8)
        scales = self.scales.read(quantizing.scales_block(block, self.dtype, self.axis))
        first = block[self.axis].start if self.axis < len(block) else 0
        quantized = quantizing.Quantized(integers.reshape(shape), scales)
        return quantizing.dequantize(quantized, self.dtype, self.axis, first)

    def read_columns(self, rows: range, columns: range) -> Array:
        """Part of a matrix that has no `scales`."""
        if self.packed:
            return self.packed.read_columns(rows, columns)
        start, pitch = self.dtype.bytes_of(columns.start), self.dtype.bytes_of(self.shape[1])
        starts = range(start + pitch * rows.start, start + pitch * rows.stop, pitch)
        stored = np.frombuffer(
            self._runs(starts, self.dtype.bytes_of(len(columns))), self.dtype.numpy
        )
        return self.dtype.decode(stored).reshape(len(rows), len(columns))

    def _bytes(self, start: int, size: int) -> bytes:
        return self._runs([start], size)

    def _runs(self, starts: Sequence[int], size: int) -> bytes:
        """`size` bytes from each of the starts."""
        content = b"".join(self.file.read(self.offset + start, size) for start in starts)
        if len(content) < len(starts) * size or self.file.is_modified():
            cause = "the file was changed while its weights were in use"
            raise RunError(self.file.path, cause, "Restore it, and run the command again.")
        return content


class StoredValues(Values):
    """Reads a stored tensor as a model's type, and refuses values that the type cannot hold.

    For a quantized type it gives float32, which is yet to be quantized.
    """

    def __init__(self, name: str, stored: StoredTensor, dtype: DType) -> None:
        super().__init__(stored.shape, dtype)
        self._name, self._stored = name, stored

    def read(self, block: Block) -> Array:
        return self._checked(lambda: self._stored.read(block))

    def _read_columns(self, rows: range, columns: range) -> Array:
        if self._stored.scales:
            return super()._read_columns(rows, columns)
        return self._checked(lambda: self._stored.read_columns(rows, columns))

    def _checked(self, read: Callable[[], Array]) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            values = read()
            if (dtype := float_type(self.dtype)) is not self._stored.dtype:
                values = dtype.decode(dtype.encode(values))
        if unfit := unfit_values(values, self.dtype):
            raise InputError(self._stored.file.path, f"'{self._name}' holds {unfit}")
        return values
