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
from nntcli.data.table.categories import spellings_by_category
from nntcli.data.table.cells import is_numeral
from nntcli.data.table.columns import stated_positions
from nntcli.data.table.gaps import count_gaps
from nntcli.data.table.parsing import (
    MOST_CATEGORIES,
    MOST_NAME_CHARACTERS,
    BadNumbers,
    Field,
    Parsed,
    parse,
)
from nntcli.data.table.sampling import sampled_columns
from nntcli.data.table.source import Source

MOST_SPELLINGS = 1000  # that are kept of a column which the keys do not ask for
MOST_MIXED = 20  # different values in a column that has both numbers and words as categories
LEAST_ROWS = 10  # in fewer, cells may all differ, or follow the label, by chance

_DATE = re.compile(
    r"(\d{4}-\d\d|\d{1,4}[-/.](\d{1,2}|[A-Za-z]{3})[-/.]\d{1,4}|\d\d?:\d\d)([ T:].*)?"
)
_INDEX_NAME = re.compile(r"(?i)unnamed: ?\d+|(row[ _.]?)?(index|idx|names?|num|number|no\.?)|row|#")


class ColumnFacts(NamedTuple):
    name: str
    position: int
    categories: list[str]  # none if it holds numbers
    empty: int
    bad_numbers: BadNumbers | None
    has_na_gaps: bool  # it is text, and its NA counts as missing
    is_constant: bool
    is_relisted: bool  # as `categories`, since it mixes a few numbers and words
    is_free_text: bool  # with more spellings, or longer ones, than categories may have
    is_date: bool
    is_unique: bool  # its texts all differ, or its numbers number the rows
    is_copy: bool  # of a label


class TableFacts(NamedTuple):
    rows: int
    columns: list[ColumnFacts]
    label_numbers: Counter[float]  # how often the first label has each; none if they are too many
    is_steady: bool | None  # the `Trend` of the inputs along those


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
        return TableFacts(survey.parsed.values.count, columns, numbers, trend.is_steady)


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
        self._mixed = {positions[parsed.slots[name]] for name in _mixed_columns(parsed)}
        self.parsed = parsed = read(listed | self._mixed) if self._mixed else parsed
        found = {name: spellings_by_category(s, source) for name, s in parsed.spellings.items()}
        self.features = {n: Feature(names[n], list(found.get(names[n], ()))) for n in positions}
        self.labels = dict(zip(labels, self.sampled(labels), strict=True))
        self._source, self._most, self._constants = source, most, _constants(parsed)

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
            is_unique = _is_row_index(values, self._source, position)
        is_copy = position not in self.labels and any(
            _is_copy(values, label, bool(feature.categories or self.features[n].categories))
            for n, label in self.labels.items()
        )
        return ColumnFacts(
            name=name,
            position=position,
            categories=feature.categories,
            empty=count_gaps(parsed, feature),
            bad_numbers=bad,
            has_na_gaps=count_gaps(parsed, feature) > parsed.empty.get(name, 0),
            is_constant=is_constant,
            is_relisted=position in self._mixed,
            is_free_text=_is_free_text(spellings or {}, self._most[name]),
            is_date=is_date,
            is_unique=is_unique and not is_date,
            is_copy=is_copy,
        )


def _mixed_columns(parsed: Parsed) -> list[str]:
    """Those with few different numbers beside words, such as 2 to 10 and J, Q, K, A."""
    features = [
        Feature(name)
        for name, bad in parsed.bad_numbers.items()
        if bad.total > 1 and not is_numeral(bad.cell)
    ]
    columns = sampled_columns(parsed, features, range(parsed.values.count)) if features else ()
    return [
        feature.name
        for feature, values in zip(features, columns, strict=True)
        if _distinct(values) <= min(MOST_MIXED, len(values) // 3)
    ]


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
    matches = [_DATE.fullmatch(text.strip()) for text in texts if text != "NA"]
    return bool(matches) and all(matches)


def _are_serials(name: str, values: NDArray[np.float64]) -> bool:
    """A spreadsheet may write a date as its days since 1900."""
    return "date" in words_of(name) and not ((values < 10_000) | (values > 80_000)).any()


def _are_all_different(spellings: dict[str, int]) -> bool:
    """Of a long table, the survey has counted the first spellings."""
    return len(spellings) >= LEAST_ROWS and max(spellings.values()) == 1


def _is_free_text(spellings: dict[str, int], most: int) -> bool:
    return len(spellings) >= most or max(map(len, spellings), default=0) > MOST_NAME_CHARACTERS


def _is_row_index(values: NDArray[np.float64], source: Source, position: int) -> bool:
    """In any order and with any rows missing. It tells the label if the table was once sorted."""
    if not (values == np.floor(values)).all():
        return False
    name, distinct = source.layout.names[position], np.unique(values)
    has_no_heading = source.layout.header_line and position == 0 and name == "1"
    if has_no_heading or _INDEX_NAME.fullmatch(name):
        return 3 * len(distinct) >= len(values)  # tables that were joined repeat theirs
    if not len(distinct) == len(values) >= LEAST_ROWS or np.diff(distinct).min() != 1:
        return False
    # That n draws from so many numbers all differ has a chance of about exp(-n^2 / (2 span)).
    span = distinct[-1] - distinct[0] + 1
    return bool(len(values) ** 2 >= 10 * span)


def _is_copy(column: NDArray[np.float64], label: NDArray[np.float64], has_names: bool) -> bool:
    """Whether it is the label in other words, or in other units."""
    has_both = ~(np.isnan(column) | np.isnan(label))
    order = np.argsort(label[has_both], kind="stable")
    column, label = column[has_both][order], label[has_both][order]
    changes = np.diff(label) != 0
    steps, values = np.diff(column), 1 + np.count_nonzero(changes)
    if values < 2 or len(label) < LEAST_ROWS:
        return False
    if len(label) >= values + LEAST_ROWS and not steps[~changes].any():
        return _distinct(column) == values
    if has_names or values < LEAST_ROWS:
        return False
    # Either may have been rounded, so ties count for nothing.
    rising = np.diff(column[np.lexsort((column, label))])
    falling = np.diff(column[np.lexsort((-column, label))])
    is_monotonic = (rising >= 0).all() or (falling <= 0).all()
    return bool(is_monotonic and 0.9 * values <= _distinct(column) <= values / 0.9)
