"""What `init` finds out about some data: the model's input, its target, and the data's keys."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from nntcli.config.values import Shape

TaskKind = Literal["classification", "regression", "forecast", "anomaly"]


class Target(NamedTuple):
    size: int  # the number of classes, or of values to predict
    has_classes: bool = True


class Task(NamedTuple):
    samples: int
    shape: Shape
    target: Target
    sets: dict[str, dict[str, Any]]  # the keys of each data set
    roles: dict[str, str]  # how each column, folder or array is used
    is_sequence: bool = False  # a sample is a window of a table's rows
    mean_length: float = 0  # of a text, in tokens; 0 for other data
    predicts_tokens: bool = False  # the labels are the texts' own next tokens
    has_picture_files: bool = False  # arrays of the same shape may be something else
    sample_rate: int = 0  # if a sample is a clip of sound
    class_counts: Mapping[str, int] = {}  # the training samples of each class that has any
    numbers: int | None = None
    """If a sample is one row of a table, how many of its values are numbers. They come first; the
    rest are markers and one-hot categories."""
    index_sizes: tuple[int, ...] = ()
    """For each of a table's `indices`, which `shape` leaves out, the rows of its embedding."""
    split: dict[str, Any] | None = None
    """For windows, the model's keys that hold some out. It is empty if they are too few."""
    season: int = 1  # the rows after which a series to forecast repeats
    label_start: int | None = None  # where its columns are in a row of inputs, if side by side
    remarks: Sequence[str] = ()  # what `init` says of these findings
