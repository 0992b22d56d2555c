"""What a weight file holds, and the streaming of arrays that all its formats share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nntcli.errors import InputError, RunError
from nntcli.ops.dtypes import DType
from nntcli.weights.values import CHUNK_VALUES as CHUNK_VALUES
from nntcli.weights.values import Values, blocks_of

Array = NDArray[np.floating]
Arrays = dict[str, Array]
Tensors = dict[str, Values]
Write = Callable[[Any], object]

BFLOAT16 = np.dtype("<u2")
"""NumPy has no such type, so it is read as integers: the upper halves of float32 values."""


class Progress(NamedTuple):
    """How far a run has come. A .bin has room for the first two."""

    epoch: int = 0  # finished so far
    iteration: int = 0
    loss_scale: float = 0.0
    steps_at_scale: int = 0
    best_accuracy: float = 0.0
    best_loss: float = inf
    best_epoch: int = 0
    best_score: float = -inf  # the monitored metric, negated if less is better
    train_loss: float = inf  # of the last finished epoch
    samples: int = 0  # trained of the unfinished epoch
    loss_sum: float = 0.0  # over those samples

    @property
    def position(self) -> str:
        if self.samples:
            return f"after {self.samples:,} samples of epoch {self.epoch + 1}"
        return f"after epoch {self.epoch}"

    def without_best(self) -> "Progress":
        return Progress(**{k: v for k, v in self._asdict().items() if not k.startswith("best_")})


@dataclass(frozen=True)
class Checkpoint:
    """The tensors that saving reads and loading writes."""

    weights: Tensors  # in execution order
    optimizer: str = ""
    moments: Tensors = field(default_factory=dict)  # in the order of their weights
    masters: Tensors = field(default_factory=dict)  # the float32 values behind float16 weights
    bin_dtypes: dict[str, DType] = field(default_factory=dict)  # where not float32
    preparation: str = ""  # of the data, as JSON
    notes: dict[str, str] = field(default_factory=dict)  # more metadata, about the run

    @property
    def state(self) -> Tensors:
        return self.moments | self.masters

    def arrays(self) -> Arrays:
        """The weights, all in memory at once."""
        return {name: values.read_all() for name, values in self.weights.items()}

    def write(self, write: Write, arrays: Tensors, dtype_of: Callable[[str], Any]) -> None:
        for name, array in arrays.items():
            _write_array(write, name, array, dtype_of(name))


class Place(NamedTuple):
    """Of an array in a file."""

    start: int
    dtype: np.dtype[Any]


class Contents(NamedTuple):
    """What an open file has for a checkpoint. It has either all the optimizer's state, or none."""

    file: IO[bytes]
    progress: Progress
    places: dict[str, Place]
    has_state: bool

    def read_into(self, checkpoint: Checkpoint) -> None:
        arrays = checkpoint.weights | checkpoint.state
        for name, (start, dtype) in self.places.items():
            self.file.seek(start)
            _read_array(self.file, name, arrays[name], dtype)


def _write_array(write: Write, name: str, array: Values, dtype: DTypeLike) -> None:
    for block in blocks_of(array.shape):
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(array.read(block), dtype)
        if not np.isfinite(values).all():
            cause = f"'{name}' holds NaN or infinity as {values.dtype}, so nothing was saved"
            raise RunError("", cause, "Training has diverged: try a lower learning rate.")
        write(values.data)


def _read_array(file: IO[bytes], name: str, array: Values, dtype: np.dtype[Any]) -> None:
    for block in blocks_of(array.shape):
        sizes = [part.stop - part.start for part in block]
        piece = np.empty((*sizes, *array.shape[len(block) :]), array.dtype.numpy)
        content = file.read(dtype.itemsize * piece.size)
        if is_whole := len(content) == dtype.itemsize * piece.size:
            with np.errstate(over="ignore"):
                piece[...] = _decoded(content, dtype).reshape(piece.shape)
        if not (is_whole and np.isfinite(piece).all()):
            raise InputError(
                file.name, f"'{name}' is cut short, or holds NaN or infinity as {piece.dtype}"
            )
        array.write(block, piece)


def _decoded(content: bytes, dtype: np.dtype[Any]) -> Array:
    values = np.frombuffer(content, dtype)
    if dtype == BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values


def pieces_of(array: NDArray[Any], most: int = CHUNK_VALUES) -> Iterator[NDArray[Any]]:
    """Parts of an array of at most that many values, in row-major order."""
    row_size = array.size // len(array)
    if row_size > most:
        for row in array:
            yield from pieces_of(row, most)
        return
    for first in range(0, len(array), most // row_size):
        yield array[first : first + most // row_size]
