"""What a table holds, for writing a model that suits it."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nntcli import system
from nntcli.config.data_sets import TableKeys
from nntcli.data.classes import in_order
from nntcli.data.listener import Listener
from nntcli.data.statistics import Moments
from nntcli.data.stored import table_place
from nntcli.data.table.cells import BadCell, as_name, is_missing
from nntcli.data.table.columns import label_positions
from nntcli.data.table.parsing import MOST_NAME_CHARACTERS
from nntcli.data.table.source import Block, Source

MOST_DISTINCT = 1000
MOST_NUMBERED_CLASSES = 30
LEAST_IDENTIFIERS = 10  # fewer cells may all differ by chance

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid))|.*[a-z](Id|ID)")
_DATE = re.compile(
    r"(\d{4}-\d\d|\d{1,4}[-/.](\d{1,2}|[A-Za-z]{3})[-/.]\d{1,4}|\d\d?:\d\d)([ T:].*)?"
)


class ColumnFacts(NamedTuple):
    name: str
    is_numeric: bool
    distinct: int  # counted up to MOST_DISTINCT + 1
    empty: int
    is_identifier: bool
    is_date: bool
    categories: list[str]  # of text, unless there are more than MOST_DISTINCT
    problem: str  # why training would refuse the column, with the place; mostly empty
    mean: float  # of numbers
    std: float


class TableFacts(NamedTuple):
    columns: list[ColumnFacts]
    rows: int
    label: ColumnFacts
    classes: list[str]  # none if the label is a number to predict
    numbers_are_names: bool  # the classes are numbers, but not 0, 1, ...: list it in `categories`


def describe_table(path: Path, label: str | None, listener: Listener) -> TableFacts:
    """The label is a column's name or number, by default the last."""
    keys = TableKeys(label=(label,) if label else ())
    with ExitStack() as files:
        source = Source.open(path, keys, listener, files)
    return system.run_in_child(lambda: _describe(source, listener))


def _describe(source: Source, listener: Listener) -> TableFacts:
    tallies = {position: _Tally(source, position) for position in source.positions}
    label, rows = tallies[label_positions(source, source.layout.margins)[0]], 0
    for block in source.blocks(listener):
        rows += len(block.lines)
        for tally in tallies.values():
            tally.add(block)
    classes, facts = label.classes(), label.facts()
    return TableFacts(
        [tally.facts() for tally in tallies.values()],
        rows,
        facts,
        classes,
        facts.is_numeric and sorted(label.numbers) != list(range(len(classes))) and bool(classes),
    )


class _Tally:
    def __init__(self, source: Source, position: int) -> None:
        self._source, self._position = source, position
        self._name = source.layout.names[position]
        self._is_numeric = source.layout.is_numeric[position]
        self._texts: set[str] = set()
        self.numbers: set[float] = set()
        self._filled = self._empty = self._sampled = 0
        self._moments = Moments()
        self._next: float | None = None
        self._is_running, self._problem = self._is_numeric, ""

    def add(self, block: Block) -> None:
        cells = block.column(self._position)
        if len(self._texts) <= MOST_DISTINCT:
            filled = [cell for cell in cells if not is_missing(cell)]
            self._texts.update(as_name(cell)[: MOST_NAME_CHARACTERS + 1] for cell in set(filled))
            self._sampled += len(filled)
        empty = self._add_numbers(cells, block) if self._is_numeric and not self._problem else None
        empty = sum(map(is_missing, cells)) if empty is None else empty
        self._empty, self._filled = self._empty + empty, self._filled + len(cells) - empty

    def _add_numbers(self, cells: Sequence[str], block: Block) -> int | None:
        """Returns how many are missing, if they could be read."""
        try:
            values = self._source.numbers(cells)
        except BadCell as error:
            where = table_place(self._source.path, block.lines[error.args[0]], self._name)
            self._problem, self._is_running = f"{where}: {error.args[1]}", False
            return None
        self._moments.add(values[~np.isnan(values), None, None])
        start = values[0] if self._next is None else self._next
        self._is_running &= bool((values == start + np.arange(len(values))).all())
        self._next = start + len(values)
        if len(self.numbers) <= MOST_DISTINCT:
            self.numbers.update(values[~np.isnan(values)].tolist())
        return int(np.isnan(values).sum())

    def facts(self) -> ColumnFacts:
        is_date = bool(self._texts) and all(map(_DATE.fullmatch, self._texts))
        is_numeric = self._is_numeric and not is_date
        distinct = len(self.numbers if is_numeric and not self._problem else self._texts)
        is_unique = self._is_running if is_numeric else len(self._texts) == self._sampled
        problem = self._problem
        if not is_numeric and max(map(len, self._texts), default=0) > MOST_NAME_CHARACTERS:
            problem = f"{self._source.path}, column '{self._name}': it holds free text"
        return ColumnFacts(
            self._name,
            is_numeric,
            min(distinct, MOST_DISTINCT + 1),
            self._empty,
            bool(_ID_NAME.fullmatch(self._name))
            or (is_unique and not is_date and self._filled >= LEAST_IDENTIFIERS),
            is_date,
            [] if is_numeric or distinct > MOST_DISTINCT else in_order(self._texts),
            problem,
            float(self._moments.mean[0]),
            float(self._moments.std[0]),
        )

    def classes(self) -> list[str]:
        """Numbers are classes if they are whole, few, and each comes several times."""
        if not self._is_numeric:
            return self.facts().categories
        are_few = 2 <= len(self.numbers) <= min(MOST_NUMBERED_CLASSES, self._filled / 3)
        are_whole = all(number.is_integer() for number in self.numbers)
        is_plain = len(self._texts) == len(self.numbers) or self.numbers == {
            *range(len(self.numbers))
        }
        if not (are_few and are_whole and is_plain):
            return []
        return [f"{number:.0f}" for number in sorted(self.numbers)]
