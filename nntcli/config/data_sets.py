"""The keys of the data sections: train_set, valid_set and test_set."""

import os
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from nntcli.config.keys import Keys
from nntcli.config.source import DATA_SECTIONS, Entry, Notice, Section
from nntcli.config.values import (
    Count,
    File,
    Flag,
    Index,
    Kind,
    Number,
    Numbers,
    Positive,
    Positives,
    flag,
    integer,
    items,
    require,
)

OLD_DATA_KEYS = {"traindata": "train_set", "validdata": "valid_set", "testdata": "test_set"}

STANDARDIZING_KEYS = ("standardize", "standardize_labels")
RESIZING_KEYS = ("resize_mode", "resize", "resize_filter")
SHARED_KEYS = (
    *("label", "columns", "ignore", "identifiers", "categories", "case_sensitive", "na"),
    *("dates", "indices", "group_inputs"),
    *("window", "horizon", "steps", "reconstruct", "subject", "recording", "time"),
    *(*STANDARDIZING_KEYS, *RESIZING_KEYS),
)
"""These define the model's inputs and labels, so every set must agree with the training set."""


def _names(text: str) -> tuple[str, ...]:
    """Parses a list of column names. Inner brackets are part of a name, as in `mass [g]`."""
    listed = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    names = tuple(name.strip() for name in listed.split(","))
    return require(names, all(names))


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except LookupError:
        raise ValueError from None
    return text


def _picture_size(text: str) -> tuple[int, ...]:
    sizes = tuple(integer(item) for item in items(text.lower(), ",x"))
    return require(sizes, len(sizes) <= 2)


def _standardizing(text: str) -> "Standardizing":
    return "robust" if text.lower() == "robust" else flag(text)


Standardizing = Annotated[bool | Literal["robust"], Kind("true, false or robust", _standardizing)]
PictureSize = Annotated[
    tuple[int, ...], Kind("the shorter side, or the height and the width", _picture_size)
]
ResizeMode = Literal["stretch", "crop", "pad"]
ResizeFilter = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
Delimiter = Literal["comma", "semicolon", "tab", "space", "pipe"]
Names = Annotated[tuple[str, ...], Kind("names of columns, or their numbers from 1", _names)]
Name = Annotated[
    str, Kind("a column's name, or its number from 1", lambda text: require(text, text))
]
FileNames = Annotated[tuple[str, ...], Kind("names of files, or patterns", _names)]
Encoding = Annotated[str, Kind("an encoding such as utf-16 or cp1252", _encoding)]


class Scaling(Keys):
    """x becomes (x * scale - mean) / std."""

    scale: Number = 1.0
    """What input values are multiplied by first, such as 0.00392157 to divide by 255."""
    mean: Numbers = (0.0,)
    """What is subtracted after `scale`: one value, or one for each channel."""
    std: Positives = (1.0,)
    """What the result is then divided by: one value, or one for each channel."""


class TableKeys(Keys):
    label: Names = ()
    """The columns to predict; by default, the last."""
    columns: Names = ()
    """The input columns, in this order; by default, all that have no other role."""
    ignore: Names = ()
    """Columns to leave out."""
    identifiers: Names = ()
    """Columns to leave out of the inputs, and to repeat beside the predictions."""
    categories: Names = ()
    """Columns whose numbers are names, such as postcodes or classes from 1."""
    indices: Names = ()
    """Columns of many categories. Each becomes one index for an `embedding`, after all other
    inputs. Rare and unknown categories share the last index."""
    dates: Names = ()
    """Columns of dates or times. Each becomes those of its parts that vary: the days since 1970,
    the month, the day of the month, the hour and the weekday."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """The order of the day, the month and the year in a date such as 01/02/03. By default it is
    the only one that fits the column, and a column that several fit is refused."""
    group_inputs: Flag = False
    """Whether all numbers come first in the input, before the markers and one-hot categories."""
    case_sensitive: Flag = False
    """Whether spellings that differ only in letter case are different categories."""
    na: Literal["name", "inputs", "missing"] | None = None
    """What `NA` is in a column of text: a name, a name only in the inputs, or missing."""
    bad_numbers: Literal["refuse", "missing"] = "refuse"
    """Whether a word in a column of numbers or dates is refused, or taken as a missing value."""
    missing: Literal["refuse", "median", "mark", "previous", "drop"] | None = None
    """What to do about missing values: refuse them, fill in the median or the commonest category,
    also mark them for the model, repeat the previous row's value, or drop the row. By default they
    are refused only in the training set."""
    window: Count | None = None
    """The number of consecutive rows that make one sample; by default 1."""
    hop: Count | None = None
    """The number of rows from the start of one window to that of the next; by default 1."""
    horizon: Index = 0
    """Take the label from this many rows later, to forecast it."""
    steps: Count | None = None
    """The number of rows to forecast, from the one at `horizon` on. With this key, `standardize`
    scales a label as it scales the same column in the input."""
    reconstruct: Flag = False
    """Whether a sample's label is its own input, as for an autoencoder. `infer` then gives each
    sample's error."""
    subject: Name | None = None
    """The column that names the person or machine that a row is from. No window joins two
    subjects, and `validation_split` holds out whole ones."""
    recording: Names = ()
    """The columns that tell one recording or series from another. No window joins two."""
    time: Name | None = None
    """The column of dates, times or numbers that says when each row was recorded. No window
    crosses a gap in it, and forecasts are labelled with the time that they are for."""
    max_gap: Positive | None = None
    """The longest time between two rows of a window, in usual steps; by default 1.5."""
    header: Flag | None = None
    """Whether the first row names the columns. By default this is detected."""
    delimiter: Delimiter | None = None
    """What separates the cells; `space` is any run of blanks. By default it is detected."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark. By default it is detected."""
    quotes: Flag | None = None
    """Whether a quote always encloses a cell (true) or is always plain text (false)."""
    encoding: Encoding | None = None
    """The file's encoding; by default UTF-8, or UTF-16 if it starts with that mark."""


class DataKeys(TableKeys):
    path: File
    """The file or folder that holds the samples, or a list of tables."""
    files: FileNames = ()
    """The tables to read from the folder `path`, as names or as patterns such as `day*.csv`; by
    default, all in it and below it."""
    label_path: File | None = None
    """The file that holds the labels, for samples in an `.npy` or IDX file."""
    type: Literal["file", "table", "text"] | None = None
    """The kind of data, if the file's name does not tell: raw records (`file`), a table, or plain
    text."""
    standardize: Standardizing = False
    """Whether to scale the data to a mean of 0 and a standard deviation of 1, as measured on the
    training samples. `robust` takes the median and the interquartile range instead, for the inputs
    of tables and of flat arrays."""
    standardize_labels: Flag = True
    """Whether `standardize` also applies to the numbers to predict."""
    resize_mode: ResizeMode | None = None
    """How a picture of other proportions is fitted to the input: stretched (the default), cropped
    to its centre, or padded with black."""
    resize: PictureSize = ()
    """Instead of `resize_mode`: resize pictures to this, and crop the input from their centre."""
    resize_filter: ResizeFilter | None = None
    """How pixels are interpolated when a picture is resized; by default `bilinear`."""
    buffer_size: Count = 1
    """It has no effect, and is accepted because NNTrainer's files have it."""


@dataclass(frozen=True)
class DataSpec:
    """One data set. Its scaling comes from `scaling_section`: its own, or the training set's."""

    keys: DataKeys
    section: Section
    scaling: Scaling
    scaling_section: Section
    own_dtype: str | None = None  # set for record files that the Python API wrote from arrays
    own_sizes: tuple[int, ...] = ()  # of the fields of those records

    @property
    def states_scaling(self) -> bool:
        """Whether the set's own section has scaling keys, rather than inheriting them."""
        return bool(self.section.entries.keys() & Scaling.declared())


def read_data_sets(special: dict[str, Section], notice: Notice) -> dict[str, DataSpec]:
    sections = _old_data_sets(special["dataset"], notice) if "dataset" in special else {}
    sections |= {
        name: _with_listed_tables(special[name]) for name in DATA_SECTIONS if name in special
    }
    sets = {}
    for name in DATA_SECTIONS:
        if name not in sections:
            continue
        section = sections[name]
        training = sections.get("train_set", section)
        keys, source = _inherited_keys(training, section), _scaling_section(section, training)
        sets[name] = DataSpec(keys, section, Scaling.parse(source, DataKeys.declared()), source)
    return sets


def _with_listed_tables(section: Section) -> Section:
    """Rewrites a `path` that lists several tables as their folder and their `files`."""
    entry = section.entries.get("path")
    if not entry or "," not in entry.text or "files" in section.entries:
        return section
    texts = (entry.text, *entry.text.strip("[]").split(","))
    whole, *paths = (entry.origin.folder / os.path.expanduser(each.strip()) for each in texts)  # noqa: PTH111
    if os.path.exists(whole):  # noqa: PTH110 (Path.exists may raise)
        return section
    folder = os.path.commonpath([path.resolve().parent for path in paths])
    names = ",".join(os.path.relpath(path.resolve(), folder) for path in paths)
    stated = {"path": folder, "files": names, "type": "table"}
    entries = {key: Entry(text, entry.origin) for key, text in stated.items()}
    return replace(section, entries=section.entries | entries)


def _inherited_keys(training: Section, section: Section) -> DataKeys:
    """Parses a set's keys. Those that it does not give default to the training set's."""
    inherited = training.entries.keys() & {
        *TableKeys.declared(),
        *STANDARDIZING_KEYS,
        *RESIZING_KEYS,
    }
    entries = {key: training.entries[key] for key in inherited} | section.entries
    keys = DataKeys.parse(replace(section, entries=entries), others=Scaling.declared())
    trained = DataKeys.parse(training, others=Scaling.declared())
    for key in SHARED_KEYS:
        if getattr(keys, key) != getattr(trained, key):
            hint = "Set it only in train_set. The other sets inherit it."
            raise section.error(key, f"'{key}' differs from the training set's", hint)
    if trained.resize and trained.resize_mode:
        cause = "'resize_mode' and 'resize' both say how a picture is fitted to the input"
        raise training.error("resize_mode", cause, "Remove one of them.")
    check_sample_keys(keys, section)
    if trained.standardize and (stated := training.entries.keys() & Scaling.declared()):
        cause = f"'standardize' measures the scaling from the data, but '{min(stated)}' is also set"
        raise training.error("standardize", cause, "Remove one of them.")
    return keys


def check_sample_keys(keys: TableKeys, section: Section) -> None:
    """Refuses keys that contradict each other, or that would have no effect."""
    if keys.steps and not keys.horizon:
        cause = "'steps' is for forecasts, and 'horizon' is not set"
        raise section.error("steps", cause, "Add `horizon = 1` to start with the next row.")
    for key in ("label", "horizon"):
        if keys.reconstruct and getattr(keys, key):
            cause = f"with 'reconstruct' the label is the input, so '{key}' does not apply"
            raise section.error(key, cause, "Remove one of them.")
    if keys.max_gap and not keys.time:
        raise section.error("max_gap", "'max_gap' needs a column of times", "Name it in 'time'.")


def _scaling_section(section: Section, training: Section) -> Section:
    """Returns the section whose scaling applies to a set: its own, or the training set's.

    Overriding only some of the keys is refused, because it is nearly always an accident.
    """
    own, trained = (each.entries.keys() & Scaling.declared() for each in (section, training))
    if own and (missing := sorted(trained - own)):
        cause = f"sets '{min(own)}' but not '{missing[0]}', which the training set has"
        raise section.error(min(own), cause, "Set all of them, or none to inherit the scaling.")
    return section if own else training


def _old_data_sets(dataset: Section, notice: Notice) -> dict[str, Section]:
    """Converts the [DataSet] section of NNTrainer's older files to one section for each set."""
    sections = {}
    for key, entry in dataset.entries.items():
        if name := OLD_DATA_KEYS.get(key):
            sections[name] = Section(name, entry.origin, dataset.dialect, {"path": entry})
        elif key not in ("buffersize", "buffer_size"):
            notice(f"{entry.origin}: [DataSet] ignores '{key}'.")
    return sections
