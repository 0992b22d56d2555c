"""What each column of a table holds, for writing a model that suits it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.data.counts import Trend, words_of
from nntcli.data.listener import Listener
from nntcli.data.preparation import Feature
from nntcli.data.tables.categories import spellings_by_category
from nntcli.data.tables.cells import is_missing, is_numeral
from nntcli.data.tables.columns import stated_positions
from nntcli.data.tables.gaps import count_gaps
from nntcli.data.tables.leaks import LEAST_ROWS, Sampled, is_copy, is_row_index
from nntcli.data.tables.parsing import (
    MOST_CATEGORIES,
    MOST_NAME_CHARACTERS,
    BadNumbers,
    Field,
    Parsed,
    parse,
)
from nntcli.data.tables.sampling import sampled_columns
from nntcli.data.tables.source import Source

MOST_SPELLINGS = 1000  # that are kept of a column which the keys do not ask for
MOST_MIXED = 20  # different values in a column that has both numbers and words as categories
RARE = 0.05  # a share of a column's cells

_DATE = re.compile(
    r"(\d{4}-\d\d|\d{1,4}[-/.](\d{1,2}|[A-Za-z]{3})[-/.]\d{1,4}|\d\d?:\d\d)([ T:].*)?"
)


class ColumnFacts(NamedTuple):
    name: str
    position: int
    categories: list[str]  # none if it holds numbers
    spellings: int
    empty: int
    bad_numbers: BadNumbers | None
    is_constant: bool
    needs_categories_key: bool  # it mostly holds numbers, but is to be read as text
    is_free_text: bool  # with more spellings, or longer ones, than categories may have
    is_date: bool
    is_unique: bool  # its texts all differ, or its numbers number the rows
    is_copy: bool  # of a label


class TableFacts(NamedTuple):
    rows: int
    columns: list[ColumnFacts]
    label_numbers: Counter[float]  # how often the first label has each; none if they are too many
    is_linear: bool | None  # whether the inputs rise or fall with the label; see `Trend`


def describe_table(
    source: Source, positions: Sequence[int], labels: Sequence[int], listener: Listener
) -> TableFacts:
    """Of the columns at `positions`, which include the labels. It reads them as training does."""
    with ExitStack() as files:
        survey = _Survey(source, positions, labels, listener, files)
        numbers = _count_numbers(survey.parsed, survey.features[labels[0]])
        trend, columns = Trend(survey.labels[labels[0]]), []
        for position, values in zip(positions, survey.sampled(positions), strict=True):
            columns.append(column := survey.facts(position, values))
            is_input = not (position in labels or column.is_unique or column.is_copy)
            if numbers and is_input and not column.categories:
                trend.add(values)
        return TableFacts(survey.parsed.values.count, columns, numbers, trend.is_linear)


class _Survey:
    def __init__(
        self,
        source: Source,
        positions: Sequence[int],
        labels: Sequence[int],
        listener: Listener,
        files: ExitStack,
    ) -> None:
        names, is_numeric = source.layout.names, source.layout.is_numeric
        listed = set(stated_positions(source, "categories"))
        asked = {*labels, *listed, *stated_positions(source, "columns")}
        most = {names[n]: MOST_CATEGORIES if n in asked else MOST_SPELLINGS for n in positions}

        def read(as_text: set[int]) -> Parsed:
            fields = [Field(names[n], n, n in as_text or not is_numeric[n]) for n in positions]
            return parse(source, fields, listener, files, most)

        parsed = read(listed)
        constants = _constants(parsed)
        self._mixed = {n for n in positions if _is_mixed(parsed, names[n], n in labels, constants)}
        self._mixed -= _with_many_numbers(parsed, {names[n]: n for n in self._mixed})
        self.parsed = parsed = read(listed | self._mixed) if self._mixed else parsed
        found = {
            names[n]: spellings_by_category(parsed, names[n], source, is_label=n in labels)
            for n in positions
            if names[n] in parsed.spellings
        }
        self.features = {n: Feature(names[n], list(found.get(names[n], ()))) for n in positions}
        self.labels = dict(zip(labels, self.sampled(labels), strict=True))
        self._source, self._most, self._constants = source, most, constants

    def sampled(self, positions: Sequence[int]) -> Iterator[NDArray[np.float64]]:
        features = [self.features[position] for position in positions]
        return sampled_columns(self.parsed, features, range(self.parsed.values.count))

    def facts(self, position: int, values: NDArray[np.float64]) -> ColumnFacts:
        feature, parsed = self.features[position], self.parsed
        name, bad = feature.name, parsed.bad_numbers.get(feature.name)
        if (spellings := parsed.spellings.get(name)) is not None:
            is_constant, is_date = len(feature.categories) < 2, _are_dates(spellings)
            is_unique = _are_all_different(spellings)
        else:
            is_constant = name in self._constants
            # Dates such as 1.2.2024 look like numbers, but none of them reads as one.
            is_date = _are_dates([bad.cell]) if bad and is_constant else _are_serials(name, values)
            is_unique = is_row_index(values, self._source, position)
        column = Sampled(feature, values)
        labels = (Sampled(self.features[n], each) for n, each in self.labels.items())
        return ColumnFacts(
            name=name,
            position=position,
            categories=feature.categories,
            spellings=len(spellings or ()),
            empty=count_gaps(parsed, feature),
            bad_numbers=bad,
            is_constant=is_constant,
            needs_categories_key=position in self._mixed,
            is_free_text=_is_free_text(spellings or {}, self._most[name]),
            is_date=is_date,
            is_unique=is_unique and not is_date,
            is_copy=position not in self.labels and any(is_copy(column, label) for label in labels),
        )


def is_rare(cells: int, rows: int) -> bool:
    return cells <= max(RARE * rows, 1)


def _is_mixed(parsed: Parsed, name: str, is_label: bool, constants: set[str]) -> bool:
    """Whether a column of numbers has words too, as cards do, or is a flag of 1 and blanks."""
    if name in parsed.spellings:
        return False
    if not (bad := parsed.bad_numbers.get(name)):
        is_ever_blank = 0 < parsed.empty.get(name, 0) < parsed.values.count
        return name in constants and is_ever_blank and not is_label
    are_typos = is_rare(bad.total, parsed.values.count) if is_label else bad.total == 1
    return not (are_typos or is_numeral(bad.cell))


def _with_many_numbers(parsed: Parsed, positions: dict[str, int]) -> set[int]:
    """Those of the named columns that have too many different numbers to be categories."""
    if not positions:
        return set()
    columns = sampled_columns(parsed, list(map(Feature, positions)), range(parsed.values.count))
    return {
        position
        for position, values in zip(positions.values(), columns, strict=True)
        if _distinct(values) > min(MOST_MIXED, len(values) // 3)
    }


def _count_numbers(parsed: Parsed, label: Feature) -> Counter[float]:
    """In the whole file, since training would refuse a class that a sample of it lacks."""
    counts = Counter[float]()
    for _, chunk in () if label.categories else parsed.values.chunks():
        column = chunk[:, parsed.slots[label.name]]
        counts.update(column[~np.isnan(column)].tolist())
        if len(counts) > MOST_CATEGORIES:
            return Counter()
    return counts


def _constants(parsed: Parsed) -> set[str]:
    """In the whole file, since a flag that is rarely set may matter most."""
    least, most = np.full((2, parsed.values.size), np.nan)
    for _, chunk in parsed.values.chunks():
        least, most = np.fmin(least, np.fmin.reduce(chunk)), np.fmax(most, np.fmax.reduce(chunk))
    return {parsed.values.columns[slot] for slot in np.flatnonzero(~(least < most))}


def _distinct(values: NDArray[np.float64]) -> int:
    return len(np.unique(values[~np.isnan(values)]))


def _are_dates(texts: Iterable[str]) -> bool:
    matches = [_DATE.fullmatch(text.strip()) for text in texts if not is_missing(text)]
    return bool(matches) and all(matches)


def _are_serials(name: str, values: NDArray[np.float64]) -> bool:
    """A spreadsheet may write a date as its days since 1900."""
    return "date" in words_of(name) and not ((values < 10_000) | (values > 80_000)).any()


def _are_all_different(spellings: dict[str, int]) -> bool:
    """Of a long table, the survey has counted the first spellings."""
    return len(spellings) >= LEAST_ROWS and max(spellings.values()) == 1


def _is_free_text(spellings: dict[str, int], most: int) -> bool:
    return len(spellings) >= most or max(map(len, spellings), default=0) > MOST_NAME_CHARACTERS
