"""Rearranges a checkpoint's tensors as they are read, a block at a time."""

from math import isqrt, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.errors import InputError, RunError
from nntcli.weights.tensor_file import StoredTensor
from nntcli.weights.values import Array, Block, Values, blocks_of, unfit_values

BAND_BYTES, WINDOW_BYTES = 2**24, 2**22
CUBIC_COEFFICIENT = -0.75  # PyTorch's


class Columns(Values):
    """Some of the positions along a stored tensor's last axis; by default, all."""

    def __init__(self, stored: StoredTensor, columns: range | None = None) -> None:
        self._stored, self._columns = stored, columns or range(stored.shape[-1])
        super().__init__((*stored.shape[:-1], len(self._columns)), stored.dtype)

    def read(self, block: Block) -> Array:
        first = self._columns.start
        if len(block) < len(self.shape):
            return self._stored.read(block)[..., first : self._columns.stop]
        return self._stored.read(
            (*block[:-1], slice(first + block[-1].start, first + block[-1].stop))
        )


class Transposed(Values):
    """The transpose of a stored matrix. To be quick, its blocks must be read in order.

    Each of its rows is spread over the whole matrix, so a band of them is gathered at a time.
    """

    def __init__(self, stored: StoredTensor) -> None:
        super().__init__(stored.shape[::-1], stored.dtype)
        self._stored, self._rows = stored, range(0)
        self._band = np.empty(0)  # [columns, rows], in the stored type

    def read(self, block: Block) -> Array:
        rows, columns = (*block, slice(0, self.shape[1]))[:2]
        if rows.start not in self._rows or rows.stop > self._rows.stop:
            self._gather(rows)
        start = rows.start - self._rows.start
        values = self.dtype.decode(self._band[columns, start : start + rows.stop - rows.start].T)
        if (rows.stop, columns.stop) == self.shape:  # the last block frees the band
            self._band, self._rows = np.empty(0), range(0)
        return values

    def _gather(self, needed: slice) -> None:
        height, width = self.shape
        count = max(BAND_BYTES // self.dtype.bytes_of(width), needed.stop - needed.start)
        rows = self._rows = range(needed.start, min(needed.start + count, height))
        self._band = np.empty(0)  # so that two bands are never held at once
        self._band = np.empty((width, len(rows)), self.dtype.numpy)
        step = max(WINDOW_BYTES // self.dtype.bytes_of(height), 1)
        for start in range(0, width, step):
            window = rows_of(self._stored, range(start, min(start + step, width)))
            self._band[start : start + step] = _mapped(window)[:, rows.start : rows.stop]


def _mapped(stored: StoredTensor) -> NDArray[Any]:
    """Through a mapping, a strip of a matrix is read without a system call for each row."""
    if stored.file.is_modified():
        raise RunError(stored.file.path, "the file was changed while it was being read")
    dtype = np.dtype(stored.dtype.numpy)
    return np.memmap(stored.file.handle, dtype, "r", stored.offset, stored.shape)


class Finite(Values):
    """Refuses NaN and infinity, and names the checkpoint's tensor that holds them."""

    def __init__(self, values: Values, name: str, where: object) -> None:
        super().__init__(values.shape, values.dtype)
        self._values, self._name, self._where = values, name, where

    def read(self, block: Block) -> Array:
        numbers = self._values.read(block)
        if unfit := unfit_values(numbers, self.dtype):
            raise InputError(self._where, f"'{self._name}' holds {unfit}")
        return numbers


def rows_of(stored: StoredTensor, rows: range) -> StoredTensor:
    offset = stored.offset + stored.dtype.bytes_of(rows.start * prod(stored.shape[1:]))
    return stored._replace(offset=offset, shape=(len(rows), *stored.shape[1:]))


def part_of(size: int, index: int, parts: int) -> range:
    return range(size * index // parts, size * (index + 1) // parts)


def as_float32(stored: StoredTensor) -> Array:
    return Columns(stored).read_all().astype(np.float32, copy=False)


def are_equal(first: Values, second: Values) -> bool:
    if first.shape != second.shape:
        return False
    blocks = blocks_of(first.shape)
    return all(np.array_equal(first.read(block), second.read(block)) for block in blocks)


def resized_positions(table: Array, height: int, width: int) -> Array:
    """Resizes the square grid of patches in table[1 + patches, D]. Row 0 is the class token's."""
    side = isqrt(len(table) - 1)
    grid = table[1:].reshape(side, side, -1)
    down, across = _bicubic_matrix(side, height), _bicubic_matrix(side, width)
    resized = np.einsum("yi,ijd,xj->yxd", down, grid, across, optimize=True)
    return np.concatenate([table[:1], resized.reshape(height * width, -1)], dtype=np.float32)


def _bicubic_matrix(old: int, new: int) -> NDArray[np.float64]:
    """[new, old]: cubic convolution with aligned pixel centres, which repeats the edges."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    matrix, a = np.zeros((new, old)), CUBIC_COEFFICIENT
    for offset in (-1, 0, 1, 2):
        taps = np.floor(centres).astype(int) + offset
        distance = np.abs(centres - taps)
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * a
        matrix[np.arange(new), taps.clip(0, old - 1)] += np.where(distance <= 1, near, far)
    return matrix
