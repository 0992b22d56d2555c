"""The Preparation says how a data file becomes a model's inputs. It is saved with the weights."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from typing import Literal

from nntcli.config.values import LARGEST_INTEGER, require
from nntcli.data.ports import Port, Ports
from nntcli.data.resizing import Resizing
from nntcli.data.scaling import Affine, Scale, scale_all
from nntcli.data.sound.clips import Clips
from nntcli.data.typed_json import typed
from nntcli.errors import InputError

DateOrder = Literal["any", "dmy", "mdy", "ymd"]
"""Of the day, the month and the year. It is "any" if no date has shown it, as ISO dates do not."""
DatePart = Literal["days", "month", "day", "hour", "weekday"]
Part = Literal[DatePart, "missing"]
"""What a feature takes from its column. "missing" is a marker: 1 for an empty cell, or else 0."""


@dataclass(frozen=True)
class Feature:
    """A column of a table, or a part of one, as the model takes it."""

    name: str
    categories: list[str] = field(default_factory=list)  # none if it holds numbers
    is_index: bool = False  # a category then becomes its number, not a one-hot row
    fill: float | None = None  # the value or category number for empty cells and new categories
    part: Part | None = None
    date_order: DateOrder | None = None  # only a column of dates has one

    def __post_init__(self) -> None:
        require(self, not self.categories or self.fill in (None, *range(len(self.categories))))
        require(self, self.date_order or self.part in (None, "missing"))
        require(self, self.part != "weekday" or len(self.categories) == 7)

    @property
    def width(self) -> int:
        return 1 if self.is_index else len(self.categories) or 1

    @property
    def is_text(self) -> bool:
        """Whether its column's cells are names."""
        return bool(self.categories) and not self.date_order

    @property
    def is_number(self) -> bool:
        """Whether it is an amount, which may be scaled."""
        return not (self.categories or self.is_index or self.part == "missing")


@dataclass(frozen=True)
class Clock:
    """The usual step in time from one row to the next: `step` of the `unit`."""

    unit: Literal["number", "second", "weekday", "month", "month_end"]
    step: float
    date_order: DateOrder | None = None  # none if the times are plain numbers

    def __post_init__(self) -> None:
        require(self, self.step > 0 and (self.unit == "number") == (self.date_order is None))


@dataclass(frozen=True)
class Grouping:
    """The columns that say which rows belong together, and in what order."""

    subject: str = ""
    recording: list[str] = field(default_factory=list)
    time: str = ""
    max_gap: float = 1.5
    clock: Clock | None = None

    @property
    def names(self) -> list[str]:
        """Those that tell the recordings apart, with the subject first."""
        return [self.subject, *self.recording] if self.subject else self.recording


@dataclass(frozen=True)
class Recipe:
    """How a table's rows become samples."""

    header: list[str]  # all the training file's columns; their numbers if it has no header
    inputs: list[list[Feature]]
    labels: list[Feature]
    missing: Literal["refuse", "median", "mark", "previous", "drop"] = "refuse"
    window: int = 1
    hop: int = 1
    horizon: int = 0
    identifiers: list[str] = field(default_factory=list)  # columns that predictions repeat
    steps: int | None = None
    reconstruct: bool = False
    grouping: Grouping | None = None

    def __post_init__(self) -> None:
        require(self, self.inputs and all(self.inputs))
        require(self, {each.name for each in self.features + self.labels} <= {*self.header})
        steps = self.window, self.hop, self.horizon + 1, self.steps or 1
        require(self, min(steps) >= 1 and max(steps) <= LARGEST_INTEGER + 1)

    @property
    def features(self) -> list[Feature]:
        return [feature for features in self.inputs for feature in features]

    @property
    def is_sequence(self) -> bool:
        return self.window > 1 or self.horizon > 0

    @property
    def value_names(self) -> list[str]:
        """The column that each value in a row of the first input comes from."""
        return [feature.name for feature in self.inputs[0] for _ in range(feature.width)]

    def label_scale(self, inputs: Scale | None) -> Scale | None:
        """The labels' part of the first input's scaling, if they are to be scaled as it is.

        A model can then copy or add to its input, with nothing to learn about the two scales.
        """
        if inputs and self.reconstruct:
            return inputs
        names = self.value_names
        if not (inputs and self.steps and all(label.name in names for label in self.labels)):
            return None
        places = [names.index(label.name) for label in self.labels]
        mean, std = ([values[place] for place in places] for values in (inputs.mean, inputs.std))
        return replace(inputs, mean=mean, std=std)


@dataclass(frozen=True)
class Split:
    """Which part of the training set is held out."""

    share: float
    kind: Literal["random", "tail", "future"]
    seed: int

    def __post_init__(self) -> None:
        require(self, 0 < self.share < 1)


@dataclass(frozen=True)
class Preparation:
    classes: list[str] = field(default_factory=list)
    """The names of the first label's classes, by their numbers; none if they have only numbers."""
    targets: list[str] = field(default_factory=list)
    """The names of the label's columns, if they are numbers to predict."""
    scale: Scale | None = None
    """As the model file states it, for every input that holds neither indices nor a mask."""
    statistics: list[Scale | None] = field(default_factory=list)
    """As `standardize` measured them, for each input."""
    label_statistics: dict[str, Scale] = field(default_factory=dict)
    """As `standardize` measured them for regression targets, by the name of their `Head`."""
    picture_scale: Scale | None = None
    """Without a `scale`, that of picture files. Arrays are then taken to be scaled already."""
    resizing: Resizing | None = None
    clips: Clips | None = None
    table: Recipe | None = None
    chat_date: str = ""
    """The day, as in 2024-07-26, that a chat template writes into the chats that are scored."""
    split: Split | None = None
    held_out: str = ""
    """The fingerprint of the samples that the split drew."""

    def __post_init__(self) -> None:
        if self.chat_date:
            date.fromisoformat(self.chat_date)  # raises ValueError for a damaged record

    def for_pictures(self) -> "Preparation":
        return replace(self, scale=self.scale or self.picture_scale, picture_scale=None)

    def of_inputs(self) -> "Preparation":
        """The part that still applies to a model that gets a new head."""
        return Preparation(
            scale=self.scale,
            statistics=self.statistics,
            picture_scale=self.picture_scale,
            resizing=self.resizing,
            clips=self.clips,
        )

    def affines(self, ports: Ports) -> list[Affine | None]:
        if not self.statistics:
            return scale_all(self.scale, ports, misfit)
        if len(self.statistics) != len(ports.inputs):
            raise misfit("", f"it is for {len(self.statistics)} input(s)")
        pairs = zip(self.statistics, ports.inputs, strict=True)
        return [scale.affine(port, misfit) if scale else None for scale, port in pairs]

    def label_affines(self, ports: Sequence[Port]) -> list[Affine | None]:
        """For each label or output, the scaling from the label's units to the model's."""
        heads = [port.head.layer if port.head else "" for port in ports]
        if unknown := self.label_statistics.keys() - heads:
            layer = min(unknown)
            raise misfit("", f"it standardizes the labels of [{layer}], which is no plain output")
        scales = map(self.label_statistics.get, heads)
        pairs = zip(scales, ports, strict=True)
        return [scale.affine(port, misfit) if scale else None for scale, port in pairs]

    def to_json(self) -> str:
        """Empty if there is nothing to save."""
        filled = {name: value for name, value in asdict(self).items() if value}
        return json.dumps(filled, separators=(",", ":")) if filled else ""

    @classmethod
    def from_json(cls, text: str, origin: object) -> "Preparation":
        try:
            preparation: Preparation = typed(json.loads(text), cls)
        except (ValueError, RecursionError):
            cause = "its record of how the data was prepared is damaged, or from a newer nntcli"
            raise InputError(origin, cause, "Copy the file again, or upgrade nntcli.") from None
        return preparation


def misfit(key: str, cause: str, hint: str = "") -> InputError:
    """A `Refusal` for a saved preparation, which has no key that the user could correct."""
    cause = f"the data's preparation, saved with the weights, does not fit the model: {cause}"
    return InputError("", cause, "Use the model file that they were trained with.")
