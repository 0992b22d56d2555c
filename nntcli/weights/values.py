"""Access to a tensor's values one block at a time, so that no tensor must fit in memory whole.

Shapes and blocks are always in the order that files use, whatever layout the kernels keep.
"""

from collections.abc import Iterator
from itertools import product
from math import isfinite, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.ops.dtypes import BY_NAME, FLOAT32, Q4_0, QINT8, DType

Array = NDArray[np.floating]
Arrays = dict[str, Array]

Block = tuple[slice, ...]
"""Slices of a tensor's leading axes, which select consecutive values in row-major order."""

BLOCK_VALUES = 2**16

# A quantized type holds magnitudes below these. Beyond them, a scale or a product would overflow.
QUANTIZED_LIMITS = {QINT8: 3.4e38, Q4_0: 8 * 65520.0}


def float_type(dtype: DType) -> DType:
    """The type in which a tensor's numbers are read and written."""
    return FLOAT32 if dtype.is_quantized else dtype


def unfit_values(numbers: Array, dtype: DType) -> str:
    """For an error message, what the type cannot hold of numbers that have its `float_type`."""
    if limit := QUANTIZED_LIMITS.get(dtype):
        largest = max(float(numbers.max()), -float(numbers.min()))  # both are NaN if a value is
        if largest < limit:
            return ""
        if isfinite(largest):
            return f"a value of magnitude {largest:g}, which is too large for {dtype}"
    return "" if np.isfinite(numbers).all() else f"NaN or infinity as {dtype}"


def blocks_of(shape: tuple[int, ...], most: int = BLOCK_VALUES) -> Iterator[Block]:
    """Divides a tensor into blocks of at most `most` values, in row-major order.

    A block is a range of rows, or a part of one row if a row is larger than `most`.
    """
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= most)
    step = most // prod(shape[axis + 1 :])
    for indices in product(*map(range, shape[:axis])):
        outer = [slice(index, index + 1) for index in indices]
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, min(start + step, shape[axis])))


def pieces_of(array: NDArray[Any], most: int = BLOCK_VALUES) -> Iterator[NDArray[Any]]:
    """Views of the array's blocks."""
    if array.size <= most:  # as a batch of predictions usually is, where microseconds count
        return iter([array])
    return (array[block] for block in blocks_of(array.shape, most))


class Values:
    """The shape and type of a tensor. Subclasses also read and write it."""

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.dtype.bytes_of(self.size)

    def read(self, block: Block) -> Array:
        """The result may be a view of the tensor or of a buffer, so use it before the next call."""
        raise NotImplementedError

    def read_part(self, rows: range, columns: range) -> Array:
        """Those ranges of the first two axes. Only a matrix may leave out columns."""
        if len(columns) == self.shape[1]:
            return self.read((slice(rows.start, rows.stop),))
        return self._read_columns(rows, columns)

    def _read_columns(self, rows: range, columns: range) -> Array:
        numbers = np.empty((len(rows), len(columns)), np.float32)
        for index, row in enumerate(rows):
            numbers[index] = self.read((slice(row, row + 1), slice(columns.start, columns.stop)))[0]
        return numbers

    def write(self, block: Block, values: Array) -> None:
        raise NotImplementedError

    def copy_from(self, source: "Values") -> None:
        for block in blocks_of(self.shape):
            self.write(block, source.read(block))

    def sum_of_squares(self) -> float:
        blocks = map(self.read, blocks_of(self.shape))
        return float(sum(np.square(block, dtype=np.float64).sum() for block in blocks))

    def read_all(self) -> Array:
        dtype = float_type(self.dtype)
        array = dtype.decode(np.zeros(self.shape, dtype.numpy))
        for block in blocks_of(self.shape):
            array[block] = self.read(block)
        return array


class ArrayValues(Values):
    """A tensor that is in memory."""

    def __init__(self, array: NDArray[Any]) -> None:
        super().__init__(array.shape, BY_NAME[array.dtype.name])
        self._array = array

    def read(self, block: Block) -> Array:
        return self._array[block]

    def write(self, block: Block, values: Array) -> None:
        self._array[block] = values

    def read_all(self) -> Array:
        return self._array
