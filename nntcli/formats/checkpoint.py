"""What a weight file holds, and the streaming of arrays that all its formats share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nntcli.errors import InputError, RunError

Array = NDArray[np.floating]
Arrays = dict[str, Array]

CHUNK_VALUES = 2**17


class Progress(NamedTuple):
    """How far a run has come. A .bin has room for the first two."""

    epoch: int = 0  # finished so far
    iteration: int = 0
    loss_scale: float = 0.0
    steps_at_scale: int = 0
    best_accuracy: float = 0.0
    best_loss: float = inf


@dataclass(frozen=True)
class Checkpoint:
    """Windows on a model's own memory: saving reads them, and loading writes them."""

    weights: Arrays  # in execution order
    optimizer: str = ""
    moments: Arrays = field(default_factory=dict)  # in the order of their weights
    masters: Arrays = field(default_factory=dict)  # the float32 values behind float16 weights
    bin_dtypes: dict[str, str] = field(default_factory=dict)  # where not float32

    @property
    def state(self) -> Arrays:
        return self.moments | self.masters


class Loaded(NamedTuple):
    progress: Progress
    has_state: bool


def write_array(
    write: Callable[[memoryview], object], name: str, array: Array, dtype: DTypeLike
) -> None:
    for piece in _pieces(array):
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(piece, dtype)
        if not np.isfinite(values).all():
            cause = f"'{name}' holds NaN or infinity as {values.dtype}, so nothing was saved"
            raise RunError("", cause, "Training has diverged: try a lower learning rate.")
        write(values.data)


def read_array(file: IO[bytes], name: str, array: Array, dtype: DTypeLike) -> None:
    for piece in _pieces(array):
        values = np.frombuffer(file.read(np.dtype(dtype).itemsize * piece.size), dtype)
        if is_whole := values.size == piece.size:
            with np.errstate(over="ignore"):
                piece[...] = values.reshape(piece.shape)
        if not (is_whole and np.isfinite(piece).all()):
            raise InputError(
                file.name, f"'{name}' is cut short, or holds NaN or infinity as {piece.dtype}"
            )


def _pieces(array: Array) -> Iterator[Array]:
    """Small parts of an array, in row-major order."""
    row_size = array.size // len(array)
    if row_size > CHUNK_VALUES:
        for row in array:
            yield from _pieces(row)
        return
    rows = CHUNK_VALUES // row_size
    for first in range(0, len(array), rows):
        yield array[first : first + rows]
