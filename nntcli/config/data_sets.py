"""The sections that describe data."""

from dataclasses import dataclass
from typing import Literal

from nntcli.config.keys import Keys
from nntcli.config.source import DATA_SECTIONS, Notice, Section
from nntcli.config.values import Count, File, Number, Numbers, Positives

OLD_DATA_KEYS = {"traindata": "train_set", "validdata": "valid_set", "testdata": "test_set"}


class Scaling(Keys):
    """x becomes (x * scale - mean) / std."""

    scale: Number = 1.0
    mean: Numbers = (0.0,)
    std: Positives = (1.0,)


class DataKeys(Keys):
    path: File
    label_path: File | None = None
    type: Literal["file"] | None = None
    buffer_size: Count = 1  # NNTrainer's prefetching, which has no effect on results


@dataclass(frozen=True)
class DataSpec:
    keys: DataKeys
    section: Section
    scaling: Scaling
    scaling_section: Section


def read_data_sets(special: dict[str, Section], notice: Notice) -> dict[str, DataSpec]:
    sections = _old_data_sets(special["dataset"], notice) if "dataset" in special else {}
    sections |= {name: special[name] for name in DATA_SECTIONS if name in special}
    sets = {}
    for name, section in sorted(sections.items(), key=lambda named: DATA_SECTIONS.index(named[0])):
        keys = DataKeys.parse(section, others=Scaling.declared())
        source = _scaling_source(section, sections.get("train_set", section))
        sets[name] = DataSpec(keys, section, Scaling.parse(source, DataKeys.declared()), source)
    return sets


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
