"""What a `Source` is given to open data with, and what it returns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from nntcli.data.dataset import Dataset
from nntcli.data.listener import Listener
from nntcli.data.ports import Ports
from nntcli.data.preparation import Preparation, Split
from nntcli.data.stored import Rows


class Opening(NamedTuple):
    ports: Ports
    preparation: Preparation
    listener: Listener
    files: ExitStack
    labelled: bool = True  # whether labels are read
    is_training: bool = False  # whether this set fills in what the preparation still lacks
    split: Split | None = None

    @property
    def is_to_predict(self) -> bool:
        return not (self.labelled or self.is_training)


class Identifiers(NamedTuple):
    """A table's columns that identify a row, such as `customer_id`."""

    columns: list[str]
    cells: Iterator[Sequence[str]]  # for each sample; a forecast's has those of each step in turn


class Opened(NamedTuple):
    """The samples to use and those held out for validation. Neither are scaled yet."""

    kept: Dataset
    held_out: Dataset | None
    preparation: Preparation
    names: Iterator[str] | None = None  # of the samples, if there is no split
    identifiers: Identifiers | None = None  # of samples to predict
    subjects: Callable[[], dict[str, str]] = dict
    """Reads the names of a table's subjects, by keys that different spellings share."""

    @classmethod
    def of(
        cls,
        whole: Dataset,
        kept: Rows,
        held_out: Rows | None,
        preparation: Preparation,
        names: Iterator[str] | None,
    ) -> "Opened":
        validation = whole.select(held_out) if held_out else None
        return cls(whole.select(kept), validation, preparation, names)
