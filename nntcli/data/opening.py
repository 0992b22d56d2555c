"""What the opener of each kind of data is told, and what it returns."""

from collections.abc import Iterator, Sequence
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
    is_training: bool = False  # whether the preparation learns what it lacks from this set
    split: Split | None = None

    @property
    def is_to_predict(self) -> bool:
        return not (self.labelled or self.is_training)


class Identifiers(NamedTuple):
    """A table's columns that say whose row it is."""

    columns: list[str]
    cells: Iterator[Sequence[str]]  # of each sample


class Opened(NamedTuple):
    """The samples are not yet scaled."""

    kept: Dataset
    held_out: Dataset | None
    preparation: Preparation
    names: Iterator[str] | None = None  # of the samples, if there is no split
    identifiers: Identifiers | None = None  # of samples to predict

    @classmethod
    def of(
        cls,
        whole: Dataset,
        kept: Rows,
        held_out: Rows | None,
        preparation: Preparation,
        names: Iterator[str] | None,
    ) -> "Opened":
        return cls(
            whole.select(kept), whole.select(held_out) if held_out else None, preparation, names
        )
