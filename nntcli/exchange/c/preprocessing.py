"""What a header says of the work that is left to the application on its data."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from nntcli.config.spec import ModelSpec
from nntcli.data.kinds import kind_of
from nntcli.data.ports import Port
from nntcli.data.preparation import Feature, Part, Preparation, Recipe
from nntcli.data.resizing import STRETCH
from nntcli.data.tables.categories import EMPTY, OTHER

Constant = float | str | Sequence[float | str]

CHANNELS = {1: "grey", 3: "red, green and blue", 4: "red, green, blue and alpha"}
PARTS: dict[Part, str] = {
    "days": "The whole days from 1 January 1970 to the date, in its own time zone.",
    "month": "The date's month, from 1 to 12.",
    "day": "The date's day of the month, from 1.",
    "hour": "The hours since midnight in the date's own time zone, so 13:30 is 13.5.",
    "weekday": "The date's day of the week.",
    "missing": "A marker: 1 if the column's value is missing, and else 0.",
}


class Note(NamedTuple):
    """A comment, and the macros that follow it."""

    about: str
    values: dict[str, Constant]


def preprocessing_notes(spec: ModelSpec, preparation: Preparation, port: Port) -> Iterator[Note]:
    """`port` is the model's first input."""
    if spec.model.tokenizer:
        return
    if preparation.table:
        yield from _table_notes(preparation.table)
        if preparation.table.reconstruct:
            yield _error_note(preparation)
    elif port.sample_rate:
        yield _sound_note(port)
    elif preparation.resizing or preparation.picture_scale or _trains_on_pictures(spec):
        yield _picture_note(preparation, port)


def _trains_on_pictures(spec: ModelSpec) -> bool:
    data = spec.data.get("train_set")
    return data is not None and kind_of(data.keys.path, data.keys.type) == "pictures"


def _table_notes(table: Recipe) -> Iterator[Note]:
    for number, features in enumerate(table.inputs):
        rows = "a row of a table"
        if table.window > 1:
            rows = f"{table.window} consecutive rows of a table, oldest first"
        about = (
            f"A sample of inputs[{number}] is {rows}. Each column's values begin at its start in "
            "the row. A column is one number unless it has categories. Its FILL, if any, replaces "
            "a missing number, or is the number of the category that replaces a missing or new one."
        )
        if any(feature.part for feature in features):
            about += " A column is listed once for each PART that the model takes from it."
        *starts, _ = accumulate((feature.width for feature in features), initial=0)
        name, names = f"INPUT{number}_COLUMN", [feature.name for feature in features]
        yield Note(
            about, {f"{name}_COUNT": len(names), f"{name}_NAMES": names, f"{name}_STARTS": starts}
        )
        for position, feature in enumerate(features):
            if feature.categories or feature.part or feature.fill is not None:
                yield _column_note(f"{name}{position}", feature)
    if table.horizon:
        about = "A sample's label comes from this many rows after its last."
        yield Note(about, {"HORIZON": table.horizon})
    if table.steps:
        about = "A label or an output is this many consecutive rows, from the one at the horizon."
        yield Note(about, {"STEPS": table.steps})


def _error_note(preparation: Preparation) -> Note:
    about = "A sample's label is its own input. Its error is the mean of the squares of "
    if not (scale := next(iter(preparation.label_statistics.values()), None)):
        return Note(about + "output - input.", {})
    about += "(output - input) / ERROR_SCALES, which has one number for each value in a row."
    return Note(about, {"ERROR_SCALES": scale.std})


def _column_note(name: str, feature: Feature) -> Note:
    note = Note(" ".join(_column_sentences(feature)), {f"{name}_NAME": feature.name})
    if feature.part:
        note.values[f"{name}_PART"] = feature.part
    if feature.categories:
        note.values[f"{name}_CATEGORY_COUNT"] = len(feature.categories)
        note.values[f"{name}_CATEGORIES"] = feature.categories
    if feature.fill is not None:
        note.values[f"{name}_FILL"] = int(feature.fill) if feature.categories else feature.fill
    return note


def _sound_note(port: Port) -> Note:
    about = (
        f"A sample of inputs[0] is a clip of {port.shape.size} values of sound, from -1 to 1, at "
        "this rate in Hz. Several channels are averaged. A shorter sound gets zeros at its end, "
        "and training took the loudest part of a longer one."
    )
    return Note(about, {"SOUND_RATE": port.sample_rate})


def _column_sentences(feature: Feature) -> Iterator[str]:
    if feature.part:
        yield PARTS[feature.part]
    if feature.is_index:
        yield "This column is one value: the number of its category, from 0."
    elif feature.categories:
        yield "This column has a value for each category: 1 for its own, and else 0."
    elif not feature.part:
        yield "This column is one number."
    if EMPTY in feature.categories:
        yield f"A missing value has the category {EMPTY}."
    if feature.categories[-1:] == [OTHER]:
        yield f"A name that is not listed has the category {OTHER}."


def _picture_note(preparation: Preparation, port: Port) -> Note:
    resizing, (channels, height, width) = preparation.resizing or STRETCH, port.shape
    if resizing.mode != "stretch":
        aim = "cover" if resizing.mode == "crop" else "fit within"
        steps = f"it is resized in proportion to just {aim} {height} rows of {width},"
    elif len(resizing.size) == 1:
        steps = f"its shorter side is resized to {resizing.size[0]}"
    else:
        steps = "it is stretched to {} rows of {}".format(*resizing.size or (height, width))
    steps += f" with Pillow's {resizing.filter} filter"
    if resizing.mode == "pad":
        steps += ", and it is centred among zeros"
    elif resizing.size or resizing.mode == "crop":
        steps += f", and {height} rows of {width} are cut from its centre"
    planes = CHANNELS.get(channels, "one after another")
    about = (
        f"A picture is turned upright, and then {steps}. Its planes are {planes}, from 0 to 255."
    )
    if preparation.scale or not (scale := preparation.picture_scale):
        return Note(about, {})
    about += (
        " The application must scale them: (x * SCALE - MEAN) / STD, where a list has one value or "
        "one for each plane."
    )
    return Note(
        about, {"PICTURE_SCALE": scale.scale, "PICTURE_MEAN": scale.mean, "PICTURE_STD": scale.std}
    )
