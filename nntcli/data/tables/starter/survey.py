"""Surveys what each column of a table holds, so that `init` can write a model that suits it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.config.data_sets import TableKeys
from nntcli.data.counts import Trend, words_of
from nntcli.data.listener import Listener
from nntcli.data.preparation import Feature
from nntcli.data.statistics import value_range
from nntcli.data.stored import table_place
from nntcli.data.tables.categories import sampled_columns, spellings_by_category
from nntcli.data.tables.cells import MAX_NUMERIC_CATEGORIES, is_missing, is_numeral
from nntcli.data.tables.columns import stated_positions, text_positions
from nntcli.data.tables.dates import is_date, why_no_date
from nntcli.data.tables.derived import count_categories, derive, frequent_categories
from nntcli.data.tables.missing_values import count_missing
from nntcli.data.tables.parsing import (
    MAX_CATEGORIES,
    MAX_NAME_LENGTH,
    BadNumbers,
    Field,
    Parsed,
    parse,
)
from nntcli.data.tables.source import Source
from nntcli.data.tables.starter.leaks import (
    MIN_ROWS,
    Sampled,
    is_copy,
    is_row_index,
    orders_the_label,
)
from nntcli.errors import InputError

MAX_SURVEYED_SPELLINGS = 1000  # for each column that no key names
MAX_ONE_HOT = 100  # a column with more categories becomes an index
RARE_SHARE = 0.05  # of a column's cells

_DATE = re.compile(
    r"(\d{4}-\d\d|\d{1,4}[-/.](\d{1,2}|[A-Za-z]{3})[-/.]\d{1,4}|\d\d?:\d\d)([ T:].*)?"
)
_VERSION = re.compile(r"(\d\.\d+|\d+\.\d)\.\d\d")  # 1.2.10 could be read as a date


class ColumnFacts(NamedTuple):
    name: str
    position: int
    categories: list[str]  # empty if it holds numbers
    spellings: int  # how many distinct texts it has
    empty: int  # how many of its values are missing
    bad_numbers: BadNumbers | None
    is_constant: bool
    needs_categories_key: bool  # it mostly holds numbers, but is to be read as text
    is_free_text: bool  # its texts are too many or too long to be categories
    is_date: bool
    is_unique: bool  # its texts all differ, or it is a row index
    is_copy: bool  # it is a copy of a label
    orders_label: bool  # it holds times, and the label comes in long runs of them
    inputs: list[Feature]  # what it gives the model, if it is used

    @property
    def is_read_as_dates(self) -> bool:
        return any(feature.date_order for feature in self.inputs)

    @property
    def is_index(self) -> bool:
        return any(feature.is_index for feature in self.inputs)


class TableFacts(NamedTuple):
    rows: int
    columns: list[ColumnFacts]
    label_numbers: Counter[float]  # the first label's value counts; empty if there are too many
    is_linear: bool | None  # whether the inputs rise or fall with the label; see `Trend`
    class_counts: dict[str, int]  # the rows of each value of the first label, if those are classes
    fields: list[Field]
    limits: dict[str, int]  # with these two, `parse` gives the survey's rows again


def describe_table(
    source: Source, positions: Sequence[int], labels: Sequence[int], listener: Listener
) -> TableFacts:
    """Surveys the columns at `positions`, which include the labels, with training's parser."""
    with ExitStack() as files:
        survey = _Survey(source, positions, labels, listener, files)
        if not labels:
            facts = map(survey.facts, positions, survey.sampled(positions))
            return TableFacts(
                survey.parsed.values.count, list(facts), Counter(), None, {}, *survey.reading
            )
        numbers = _count_numbers(survey.parsed, survey.features[labels[0]])
        trend, columns = Trend(survey.labels[labels[0]]), []
        for position, values in zip(positions, survey.sampled(positions), strict=True):
            columns.append(column := survey.facts(position, values))
            is_input = not (position in labels or column.is_unique or column.is_copy)
            if numbers and is_input and not column.categories:
                trend.add(values)
        if (label := survey.features[labels[0]]).categories:
            counts = count_categories(survey.parsed, label)
        else:
            counts = {f"{number:.15g}": rows for number, rows in numbers.items()}
        return TableFacts(
            survey.parsed.values.count, columns, numbers, trend.is_linear, counts, *survey.reading
        )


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
        listed, dates = text_positions(source), set(stated_positions(source, "dates"))
        asked = {*labels, *listed, *stated_positions(source, "columns")}
        limits = {
            names[n]: MAX_CATEGORIES if n in asked else MAX_SURVEYED_SPELLINGS for n in positions
        }

        def read(as_text: set[int]) -> Parsed:
            fields = [
                Field(names[n], n, is_text=False, date_order="any")
                if n in dates
                else Field(names[n], n, n in as_text or not is_numeric[n])
                for n in positions
            ]
            self.reading = fields, dict(limits)
            return parse(source, fields, listener, files, limits)

        # A window already has its rows in order, and its input has no place for an index.
        self._is_row = is_one_row(source.keys)
        undecided = set(positions).difference(labels, listed, dates) if self._is_row else set()
        dates |= _dates_at_start(source, undecided)
        parsed = read(listed)
        late_dates = {n for n in undecided - dates if _holds_dates(parsed, names[n])}
        dates |= late_dates
        cut_short = [n for n in sorted(undecided - dates) if _has_more_categories(parsed, names[n])]
        # More of these could not all be used, and their texts would take much memory.
        for n in cut_short[: MAX_CATEGORIES // MAX_SURVEYED_SPELLINGS]:
            limits[names[n]] = MAX_CATEGORIES
        if late_dates or cut_short:
            parsed = read(listed)
        _check_dates(source, parsed)
        constants = _constant_columns(parsed)
        self._mixed = {n for n in positions if _is_mixed(parsed, names[n], n in labels, constants)}
        self._mixed -= _with_many_numbers(parsed, {names[n]: n for n in self._mixed})
        if self._mixed:
            parsed = read(listed | self._mixed)
        self.parsed, self._indices = parsed, set(stated_positions(source, "indices"))
        found = {
            names[n]: spellings_by_category(parsed, names[n], source, is_label=n in labels)
            for n in positions
            if names[n] in parsed.spellings
        }
        self.features = {n: Feature(names[n], list(found.get(names[n], ()))) for n in positions}
        self.labels = dict(zip(labels, self.sampled(labels), strict=True))
        self._source, self._spelling_limits, self._constant_columns = source, limits, constants

    def sampled(self, positions: Sequence[int]) -> Iterator[NDArray[np.float64]]:
        features = [self.features[position] for position in positions]
        return sampled_columns(self.parsed, features, range(self.parsed.values.count))

    def facts(self, position: int, values: NDArray[np.float64]) -> ColumnFacts:
        feature, parsed = self.features[position], self.parsed
        name, bad = feature.name, parsed.bad_numbers.get(feature.name)
        if (spellings := parsed.spellings.get(name)) is not None:
            is_constant, is_date = len(feature.categories) < 2, _are_dates(spellings)
            is_unique = _are_all_different(spellings)
        elif name in parsed.dates:
            is_constant, is_date, is_unique = name in self._constant_columns, True, False
        else:
            is_constant = name in self._constant_columns
            # Dates such as 1.2.2024 look like numbers, but none of them reads as one.
            if bad and is_constant:
                is_date = _are_dates([bad.cell])
            else:
                is_date = _are_serial_dates(name, values)
            is_unique = is_row_index(values, self._source, position)
        column = Sampled(feature, values)
        labels = (Sampled(self.features[n], each) for n, each in self.labels.items())
        return ColumnFacts(
            name=name,
            position=position,
            categories=feature.categories,
            spellings=len(spellings or ()),
            empty=count_missing(parsed, feature),
            bad_numbers=bad,
            is_constant=is_constant,
            needs_categories_key=position in self._mixed,
            is_free_text=_is_free_text(spellings or {}, self._spelling_limits[name]),
            is_date=is_date,
            is_unique=is_unique and not is_date,
            is_copy=position not in self.labels and any(is_copy(column, label) for label in labels),
            orders_label=name in parsed.dates
            and any(orders_the_label(values, label) for label in self.labels.values()),
            inputs=derive(parsed, feature, marks_gaps(self._source.keys), self._is_index(position)),
        )

    def _is_index(self, position: int) -> bool:
        """Whether the column has many categories, and most of its cells have a frequent one."""
        feature = self.features[position]
        if position in self._indices:
            return True
        if not self._is_row or position in self.labels or len(feature.categories) <= MAX_ONE_HOT:
            return False
        frequent = frequent_categories(self.parsed, feature)
        cells = sum(self.parsed.spellings[feature.name].values())
        return len(frequent) > 1 and 2 * sum(frequent.values()) >= cells


def is_one_row(keys: TableKeys) -> bool:
    """Whether a sample is a single row with a label, and not a window or an autoencoder's."""
    return keys.window in (None, 1) and not (keys.horizon or keys.reconstruct)


def marks_gaps(keys: TableKeys) -> bool:
    """Whether the starter gets `missing = mark`, if an input has gaps."""
    return keys.missing == "mark" if keys.missing else is_one_row(keys)


def is_rare(cells: int, rows: int) -> bool:
    return cells <= max(RARE_SHARE * rows, 1)


def _is_mixed(parsed: Parsed, name: str, is_label: bool, constants: set[str]) -> bool:
    """Whether a numeric column looks categorical: numbers with words, or 1s and blanks."""
    if name in parsed.spellings or name in parsed.dates:
        return False
    if not (bad := parsed.bad_numbers.get(name)):
        is_ever_blank = 0 < parsed.empty.get(name, 0) < parsed.values.count
        return name in constants and is_ever_blank and not is_label
    are_typos = is_rare(bad.total, parsed.values.count) if is_label else bad.total == 1
    return not (are_typos or is_numeral(bad.cell))


def _with_many_numbers(parsed: Parsed, positions: dict[str, int]) -> set[int]:
    """Returns the positions of the columns with too many distinct numbers for categories."""
    if not positions:
        return set()
    columns = sampled_columns(parsed, list(map(Feature, positions)), range(parsed.values.count))
    return {
        position
        for position, values in zip(positions.values(), columns, strict=True)
        if _distinct(values) > min(MAX_NUMERIC_CATEGORIES, len(values) // 3)
    }


def _count_numbers(parsed: Parsed, label: Feature) -> Counter[float]:
    """Counts a numeric label's values in the whole file, since a sample could miss a class."""
    counts = Counter[float]()
    if label.categories:
        return counts
    for _, chunk in parsed.values.chunks():
        column = chunk[:, parsed.slots[label.name]]
        counts.update(column[~np.isnan(column)].tolist())
        if len(counts) > MAX_CATEGORIES:
            return Counter()
    return counts


def _constant_columns(parsed: Parsed) -> set[str]:
    """Finds them in the whole file, since a sample could miss a flag that is rarely set."""
    lowest, highest = value_range(chunk for _, chunk in parsed.values.chunks())
    return {parsed.values.columns[slot] for slot in np.flatnonzero(~(lowest < highest))}


def _distinct(values: NDArray[np.float64]) -> int:
    return len(np.unique(values[~np.isnan(values)]))


def _dates_at_start(source: Source, positions: set[int]) -> set[int]:
    """Returns the columns whose first rows show them to be dates. That saves reading them twice."""
    first = list(islice(source.blocks(Listener()), 2))  # the very first has only one row
    texts = {
        n: {cell for block in first for cell in block.column(n)}
        for n in positions
        if not source.layout.is_numeric[n]
    }
    return {
        n for n, cells in texts.items() if len(cells) >= MIN_ROWS and _can_be_read_as_dates(cells)
    }


def _holds_dates(parsed: Parsed, name: str) -> bool:
    if name in parsed.spellings:
        return _can_be_read_as_dates(parsed.spellings[name])
    # Dates such as 1.2.2024 look like numbers, but none of them reads as one.
    bad = parsed.bad_numbers.get(name)
    return bool(
        bad and parsed.empty[name] == parsed.values.count and _can_be_read_as_dates([bad.cell])
    )


def _can_be_read_as_dates(cells: Iterable[str]) -> bool:
    """Whether nearly all of them can."""
    texts, others = [cell for cell in cells if not is_missing(cell)], 0
    for text in texts:
        if _VERSION.fullmatch(text) or text.isdecimal() or not is_date(text):
            others += 1
            if not is_rare(others, len(texts)):
                return False
    return len(texts) > 2 * others


def _check_dates(source: Source, parsed: Parsed) -> None:
    """A few cells that are not dates may count as missing, but many are a mistake."""
    for name, dates in parsed.dates.items():
        bad = parsed.bad_numbers.get(name)
        if (
            bad
            and source.keys.bad_numbers == "refuse"
            and not is_rare(bad.total, parsed.values.count)
        ):
            where = table_place(source.path, bad.line, name)
            raise InputError(where, *why_no_date(bad.cell, dates.order))


def _has_more_categories(parsed: Parsed, name: str) -> bool:
    """Whether the survey kept only the first of a column's texts, and those do repeat."""
    counts = parsed.spellings.get(name, {}).values()
    return len(counts) == MAX_SURVEYED_SPELLINGS and sum(counts) >= 2 * len(counts)


def _are_dates(texts: Iterable[str]) -> bool:
    """Whether they look like dates or times, even in a form that cannot be read."""
    matches = [_DATE.fullmatch(text.strip()) for text in texts if not is_missing(text)]
    return bool(matches) and all(matches)


def _are_serial_dates(name: str, values: NDArray[np.float64]) -> bool:
    """Whether these look like a spreadsheet's dates, written as days since 1900."""
    return "date" in words_of(name) and not ((values < 10_000) | (values > 80_000)).any()


def _are_all_different(spellings: dict[str, int]) -> bool:
    """Whether no spelling repeats. In a long table, only the first ones were counted."""
    return len(spellings) >= MIN_ROWS and max(spellings.values()) == 1


def _is_free_text(spellings: dict[str, int], limit: int) -> bool:
    return len(spellings) >= limit or max(map(len, spellings), default=0) > MAX_NAME_LENGTH
