"""The sections that describe data."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from nntcli.config.keys import Keys
from nntcli.config.source import DATA_SECTIONS, Notice, Section
from nntcli.config.values import Count, File, Flag, Index, Kind, Number, Numbers, Positives, require

OLD_DATA_KEYS = {"traindata": "train_set", "validdata": "valid_set", "testdata": "test_set"}

STANDARDIZING_KEYS = ("standardize", "standardize_labels")
SHARED_KEYS = (
    *("label", "columns", "ignore", "identifiers", "categories", "case_sensitive", "na"),
    *("window", "horizon", *STANDARDIZING_KEYS),
)
"""They decide what the model's numbers mean, so no set may differ from the training set."""


def _names(text: str) -> tuple[str, ...]:
    """Brackets may be part of a name, as in `mass [g]`."""
    listed = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    names = tuple(name.strip() for name in listed.split(","))
    return require(names, all(names))


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except LookupError:
        raise ValueError from None
    return text


Names = Annotated[tuple[str, ...], Kind("names of columns, or their numbers from 1", _names)]
Encoding = Annotated[str, Kind("an encoding such as utf-16 or cp1252", _encoding)]


class Scaling(Keys):
    """x becomes (x * scale - mean) / std."""

    scale: Number = 1.0
    mean: Numbers = (0.0,)
    std: Positives = (1.0,)


class TableKeys(Keys):
    label: Names = ()
    columns: Names = ()
    ignore: Names = ()
    identifiers: Names = ()
    categories: Names = ()
    case_sensitive: Flag = False
    na: Literal["name", "inputs", "missing"] | None = None
    bad_numbers: Literal["refuse", "missing"] = "refuse"
    missing: Literal["refuse", "median", "drop"] | None = None
    window: Count = 1
    hop: Count | None = None
    horizon: Index = 0
    header: Flag | None = None
    delimiter: Literal["comma", "semicolon", "tab", "space", "pipe"] | None = None
    decimal: Literal["point", "comma"] | None = None
    quotes: Flag | None = None
    encoding: Encoding | None = None


class DataKeys(TableKeys):
    path: File
    label_path: File | None = None
    type: Literal["file", "table"] | None = None
    standardize: Flag = False
    standardize_labels: Flag = True  # with `standardize`, numbers to predict too
    buffer_size: Count = 1  # NNTrainer's prefetching, which has no effect on results


@dataclass(frozen=True)
class DataSpec:
    keys: DataKeys
    section: Section
    scaling: Scaling
    scaling_section: Section
    own_dtype: str | None = None  # of records that nntcli has written for itself, from arrays

    @property
    def states_scaling(self) -> bool:
        """Itself, rather than through the training set."""
        return bool(self.section.entries.keys() & Scaling.declared())


def read_data_sets(special: dict[str, Section], notice: Notice) -> dict[str, DataSpec]:
    sections = _old_data_sets(special["dataset"], notice) if "dataset" in special else {}
    sections |= {name: special[name] for name in DATA_SECTIONS if name in special}
    sets = {}
    for name, section in sorted(sections.items(), key=lambda named: DATA_SECTIONS.index(named[0])):
        training = sections.get("train_set", section)
        keys, source = _keys_like(training, section), _scaling_source(section, training)
        sets[name] = DataSpec(keys, section, Scaling.parse(source, DataKeys.declared()), source)
    return sets


def _keys_like(training: Section, section: Section) -> DataKeys:
    """A set is read like the training set, unless it says otherwise."""
    handed_down = training.entries.keys() & {*TableKeys.declared(), *STANDARDIZING_KEYS}
    entries = {key: training.entries[key] for key in handed_down} | section.entries
    keys, trained = (
        DataKeys.parse(each, others=Scaling.declared())
        for each in (replace(section, entries=entries), training)
    )
    for key in SHARED_KEYS:
        if getattr(keys, key) != getattr(trained, key):
            hint = "Give it in train_set alone; the other sets follow."
            raise section.error(key, f"'{key}' differs from the training set's", hint)
    if trained.standardize and (stated := training.entries.keys() & Scaling.declared()):
        cause = f"'standardize' finds the scale by itself, but '{min(stated)}' states one"
        raise training.error("standardize", cause, "Remove one of them.")
    return keys


def _scaling_source(section: Section, training: Section) -> Section:
    """A model that was trained on scaled values gives nonsense for others."""
    own, trained = (each.entries.keys() & Scaling.declared() for each in (section, training))
    if own and (missing := sorted(trained - own)):
        cause = f"sets '{min(own)}' but not '{missing[0]}', which the training set has"
        raise section.error(min(own), cause, "Set them all, or none to scale it alike.")
    return section if own else training


def _old_data_sets(dataset: Section, notice: Notice) -> dict[str, Section]:
    sections = {}
    for key, entry in dataset.entries.items():
        if name := OLD_DATA_KEYS.get(key):
            sections[name] = Section(name, entry.origin, dataset.dialect, {"path": entry})
        elif key not in ("buffersize", "buffer_size"):
            notice(f"{entry.origin}: [DataSet] ignores '{key}'.")
    return sections
