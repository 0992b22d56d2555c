"""What a save holds, whatever its format."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from math import inf, isfinite, nan
from typing import Any, NamedTuple

import numpy as np

from nntcli.errors import RunError
from nntcli.ops.dtypes import DType
from nntcli.ops.tensor import View
from nntcli.weights.values import Arrays, Values, blocks_of

Write = Callable[[Any], object]
"""Takes the next bytes of a file, as any buffer."""


class Progress(NamedTuple):
    """How far a run has come. A .bin has room only for the first two fields."""

    epoch: int = 0  # the number of finished epochs
    iteration: int = 0
    loss_scale: float = 0.0
    steps_at_scale: int = 0
    best_accuracy: float = 0.0
    best_loss: float = inf
    best_epoch: int = 0
    best_score: float = -inf  # the monitored metric, negated if less is better
    train_loss: float = inf  # of the last finished epoch
    samples: int = 0  # trained so far in the unfinished epoch
    loss_sum: float = 0.0  # over those samples

    @property
    def position(self) -> str:
        if self.samples:
            return f"after {self.samples:,} samples of epoch {self.epoch + 1}"
        return f"after epoch {self.epoch}"

    @property
    def usual_loss(self) -> float:
        """The validation loss, or else the training loss. It is NaN if neither is known."""
        return next(filter(isfinite, (self.best_loss, self.train_loss)), nan)

    def without_best(self) -> "Progress":
        fields = self._asdict().items()
        return Progress(**{key: value for key, value in fields if not key.startswith("best_")})


@dataclass(frozen=True)
class FileType:
    """What a weight is rounded to as it is exported."""

    dtype: DType
    axis: int = 0  # of a quantized weight's inputs
    packed: View | None = None  # the weight, if the file holds it packed; see packed_tensors.py


@dataclass(frozen=True)
class Checkpoint:
    """The tensors that saving reads and loading writes, and the metadata that goes with them."""

    weights: dict[str, Values]  # in the order of a .bin
    optimizer: str = ""
    moments: dict[str, Values] = field(default_factory=dict)  # in the order of their weights
    masters: dict[str, Values] = field(default_factory=dict)  # the state that starts as the weights
    bin_dtypes: dict[str, DType] = field(default_factory=dict)  # in a .bin, where not float32
    file_types: dict[str, FileType] = field(default_factory=dict)  # in other files, where narrower
    preparation: str = ""  # of the data, as JSON
    notes: dict[str, str] = field(default_factory=dict)  # further metadata

    @property
    def state(self) -> dict[str, Values]:
        """The optimizer's tensors."""
        return self.moments | self.masters

    def without(self, names: Collection[str]) -> "Checkpoint":
        """A checkpoint that lacks those weights."""
        left_out = set(names)
        weights = {name: values for name, values in self.weights.items() if name not in left_out}
        return replace(self, weights=weights)

    def arrays(self) -> Arrays:
        """The weights, all in memory at once."""
        return {name: values.read_all() for name, values in self.weights.items()}


def write_tensor(write: Write, name: str, values: Values, dtype: DType) -> None:
    """Writes the values as `dtype`, in row-major order. NaN or infinity cancels the save."""
    for block in blocks_of(values.shape):
        with np.errstate(over="ignore"):
            converted = np.ascontiguousarray(dtype.encode(values.read(block)))
        if not np.isfinite(dtype.decode(converted)).all():
            cause = f"'{name}' holds NaN or infinity as {dtype}, so nothing was saved"
            raise RunError("", cause, "Training has diverged: try a lower learning rate.")
        write(converted.data)
