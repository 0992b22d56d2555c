"""What `init` finds out about some data: the model's input, its target, and the data's keys."""

from typing import Any, Literal, NamedTuple

from nntcli.config.values import Shape

TaskKind = Literal["classification", "regression", "forecast"]

FROM_HINT = (
    "To learn from text, name a model to start from, such as --from "
    "HuggingFaceTB/SmolLM2-135M-Instruct to write text, or --from "
    "sentence-transformers/all-MiniLM-L6-v2 to classify it."
)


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
