"""What a weight file holds, and the streaming of arrays that all its formats share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.errors import InputError, RunError

Array = NDArray[np.float32]
Arrays = dict[str, Array]

CHUNK_VALUES = 2**17


class Counters(NamedTuple):
    epoch: int = 0  # finished so far
    iteration: int = 0


@dataclass(frozen=True)
class Checkpoint:
    """Windows on a model's own memory: saving reads them, and loading writes them."""

    weights: Arrays  # in execution order
    optimizer: str
    moments: Arrays  # in the order of their weights; empty if they are not wanted


class Loaded(NamedTuple):
    counters: Counters
    has_moments: bool


def write_arrays(file: IO[bytes], arrays: Arrays) -> None:
    for name, array in arrays.items():
        for piece in pieces(array):
            values = np.ascontiguousarray(piece, "<f4")
            if not np.isfinite(values).all():
                cause = f"'{name}' holds NaN or infinity, so nothing was saved"
                raise RunError("", cause, "Training has diverged: try a lower learning rate.")
            file.write(values.data)


def read_arrays(file: IO[bytes], arrays: Arrays) -> None:
    for name, array in arrays.items():
        for piece in pieces(array):
            values = np.frombuffer(file.read(4 * piece.size), "<f4")
            if values.size < piece.size or not np.isfinite(values).all():
                raise InputError(file.name, f"'{name}' is cut short, or holds NaN or infinity")
            piece[...] = values.reshape(piece.shape)


def pieces(array: Array) -> Iterator[Array]:
    """Small parts of an array, in row-major order."""
    row_size = array.size // len(array)
    if row_size > CHUNK_VALUES:
        for row in array:
            yield from pieces(row)
        return
    rows = CHUNK_VALUES // row_size
    for first in range(0, len(array), rows):
        yield array[first : first + rows]
