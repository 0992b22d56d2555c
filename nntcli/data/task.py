"""What some data asks of a model: its input, its target, and the keys that read it."""

from typing import Any, Literal, NamedTuple

from nntcli.config.values import Shape

TaskKind = Literal["classification", "regression", "forecast"]


class Target(NamedTuple):
    size: int  # the classes, or the numbers to predict
    has_classes: bool = True


class Task(NamedTuple):
    samples: int
    shape: Shape
    target: Target
    sets: dict[str, dict[str, Any]]  # the keys of each
    roles: dict[str, str]  # of a table's columns, or of the folders or arrays
    is_sequence: bool = False  # a sample is a window of a table's rows
