"""Parses a table's columns to float64. This is the slow stage, so its result is cached."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import compress, cycle
from math import nan
from operator import getitem
from typing import IO, Any, NamedTuple, get_args
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from nntcli.data.cache import decoded
from nntcli.data.listener import Listener
from nntcli.data.preparation import DateOrder, DatePart
from nntcli.data.statistics import value_range
from nntcli.data.stored import FLOAT64, INT64, StoredArray
from nntcli.data.tables.cells import (
    ENCODING_HINT,
    MAYBE_MISSING,
    as_name,
    is_amount,
    is_decoded,
    is_missing,
    may_be_grouped,
    why_no_number,
)
from nntcli.data.tables.dates import date_part, find_order, is_date, read_times, why_no_date
from nntcli.data.tables.source import Block, Source
from nntcli.errors import InputError, KeyHint

MAX_CATEGORIES = 10_000
"""The limit for all of a table's columns together."""
MAX_NAME_LENGTH = 200


class Field(NamedTuple):
    """A column to parse, as text, as numbers or as dates."""

    name: str
    position: int
    is_text: bool
    date_order: DateOrder | None = None  # only dates have one; "any" has it detected


class Dates(NamedTuple):
    """What a column of dates turned out to hold."""

    order: DateOrder
    varying_parts: list[DatePart]


class BadNumbers(NamedTuple):
    """The invalid cells of a numeric column, which were taken as missing."""

    total: int
    amounts: int  # those that are numbers in another notation, such as $5
    line: int  # where the first one is
    cell: str  # the first one's text


class Parsed(NamedTuple):
    values: StoredArray
    """One value for each row and field. NaN is missing, text is its index in `spellings`, and a
    date is the seconds from 1970 to the time that its clock showed."""
    slots: dict[str, int]  # where each field is in a row of values
    spellings: dict[str, dict[str, int]]  # for each text column, how often each text occurs
    empty: dict[str, int]  # the number of missing values, for each column that has any
    bad_numbers: dict[str, BadNumbers]
    dates: dict[str, Dates]

    def stored_in(self, file: IO[bytes], rows: int, checksum: int) -> "Parsed":
        """Returns the same columns with their rows taken from another file."""
        name, columns = self.values.name, self.values.columns
        values = _values(name, columns, file, rows, checksum)
        return self._replace(values=replace(values, tables=self.values.tables))


def record_type(fields: int) -> np.dtype[Any]:
    return np.dtype([("values", FLOAT64, (fields,)), ("line", INT64)])


def parse(
    source: Source,
    fields: Sequence[Field],
    listener: Listener,
    files: ExitStack,
    survey: Mapping[str, int] | None = None,
) -> Parsed:
    """Parses the fields of every row, through the cache.

    A `survey` maps each column to how many spellings to keep. It refuses only unclear dates.
    """

    def write(file: IO[bytes]) -> list[object]:
        settled = [_with_date_order(source, field, listener) for field in fields]
        parser, rows, checksum = _Parser(source, settled, survey), 0, 0
        for block in source.blocks(listener):
            records = parser.read(block)
            file.write(records.tobytes())
            rows, checksum = rows + len(records), crc32(records["values"].tobytes(), checksum)
        spellings = parser.spellings()
        checksum = crc32(ascii(list(spellings.values())).encode(), checksum)
        return [rows, checksum, spellings, parser.empty(), parser.bad_numbers, parser.dates()]

    key = "cells", source.key, source.keys.bad_numbers, source.keys.date_order, fields, survey
    file, (rows, checksum, spellings, empty, bad, dates) = decoded(key, write, files)
    names = tuple(field.name for field in fields)
    return Parsed(
        replace(_values(str(source.path), names, file, rows, checksum), tables=source.tables),
        {name: slot for slot, name in enumerate(names)},
        spellings,
        empty,
        {name: BadNumbers(*facts) for name, facts in bad.items()},
        {name: Dates(*facts) for name, facts in dates.items()},
    )


def date_order_of(source: Source, position: int, known: DateOrder, listener: Listener) -> DateOrder:
    """Returns the order that the key states, or else the `known` one, or else the column's own."""
    if (order := source.keys.date_order or known) != "any":
        return order
    return find_order(cell for block in source.blocks(listener) for cell in block.column(position))


def _with_date_order(source: Source, field: Field, listener: Listener) -> Field:
    if not field.date_order:
        return field
    order = date_order_of(source, field.position, field.date_order, listener)
    return field._replace(date_order=order)


def _values(
    name: str, columns: tuple[str, ...], file: IO[bytes], rows: int, checksum: int
) -> StoredArray:
    size, digest = record_type(len(columns)).itemsize, f"{rows}x{len(columns)} {checksum:08x}"
    lines = StoredArray(name, file, size - INT64.itemsize, size, rows, (), INT64)
    values = replace(lines, start=0, shape=(len(columns),), dtype=FLOAT64, columns=columns)
    return replace(values, lines=lines, digest=digest, exact_digest=digest)


class _Numbering(dict[str, float]):
    """Maps a text column's cells to numbers, which it assigns in order of first appearance.

    NA gets a number too, because only the whole column shows whether it means a missing value.
    """

    def __init__(self, column: str, limit: int, new: list[tuple["_Numbering", str]]) -> None:
        self.column, self._limit, self._new = column, limit, new
        self.numbers: dict[str, int] = {}

    def __missing__(self, cell: str) -> float:
        name = as_name(cell)[: MAX_NAME_LENGTH + 1]
        if is_missing(name) and name.lower() not in MAYBE_MISSING:
            self[cell] = nan
        elif name in self.numbers:
            self[cell] = self.numbers[name]
        elif len(self.numbers) < self._limit:
            self[cell] = self.numbers[name] = len(self.numbers)
            self._new.append((self, name))
        else:
            return self._limit
        return self[cell]


class _DateColumn:
    """Finds which parts of a column's dates vary."""

    PARTS: tuple[DatePart, ...] = get_args(DatePart)

    def __init__(self, order: DateOrder) -> None:
        self.order = order
        self._range = np.full((2, len(self.PARTS)), nan)

    def add(self, seconds: NDArray[np.float64]) -> None:
        parts = np.stack([date_part(seconds, part) for part in self.PARTS], axis=1)
        self._range = value_range([self._range, parts])

    def facts(self) -> Dates:
        lowest, highest = self._range
        return Dates(self.order, list(compress(self.PARTS, lowest < highest)))


class _Parser:
    """Parses blocks of rows.

    It converts all numeric or all text columns in one call, as a wide table's blocks have few rows.
    """

    def __init__(
        self, source: Source, fields: Sequence[Field], survey: Mapping[str, int] | None
    ) -> None:
        self._source, self._fields, self._is_survey = source, fields, survey is not None
        self._positions = np.array([field.position for field in fields], np.intp)
        is_text = np.array([field.is_text for field in fields])
        is_number = ~is_text & [not field.date_order for field in fields]
        self._text_slots, self._number_slots = np.flatnonzero(is_text), np.flatnonzero(is_number)
        self._date_columns = {
            slot: _DateColumn(field.date_order)
            for slot, field in enumerate(fields)
            if field.date_order
        }
        self._new: list[tuple[_Numbering, str]] = []
        self._numberings = [
            _Numbering(name, survey[name] if survey else MAX_CATEGORIES + 1, self._new)
            for name in (field.name for field in fields if field.is_text)
        ]
        self._spelling_count = 0
        self._counts = Counter[int]()  # keyed by spelling number * text columns + text column
        self._empty = np.zeros(len(fields), np.int64)
        self.bad_numbers: dict[str, BadNumbers] = {}

    def read(self, block: Block) -> NDArray[np.void]:
        records = np.empty(len(block.lines), record_type(len(self._fields)))
        records["line"], values = block.lines, records["values"]
        if len(self._number_slots):
            values[:, self._number_slots] = self._numbers(block)
        if len(self._text_slots):
            values[:, self._text_slots] = self._codes(block)
        for slot in self._date_columns:
            values[:, slot] = self._times(block, slot)
        self._empty += np.isnan(values).sum(axis=0)
        return records

    def spellings(self) -> dict[str, dict[str, int]]:
        columns = len(self._numberings)
        return {
            each.column: {name: self._counts[n * columns + k] for name, n in each.numbers.items()}
            for k, each in enumerate(self._numberings)
        }

    def empty(self) -> dict[str, int]:
        counts = zip(self._fields, self._empty.tolist(), strict=True)
        return {field.name: count for field, count in counts if count}

    def dates(self) -> dict[str, Dates]:
        return {self._fields[slot].name: each.facts() for slot, each in self._date_columns.items()}

    def _times(self, block: Block, slot: int) -> NDArray[np.float64]:
        field, column, source = self._fields[slot], self._date_columns[slot], self._source
        cells = block.column(field.position)
        seconds = read_times(cells, column.order, is_local=True)
        is_allowed = self._is_survey or source.keys.bad_numbers == "missing"
        for row in np.flatnonzero(np.isinf(seconds)).tolist():
            # 01/02/2024 is a date in either order, so it is never taken as missing.
            if not is_allowed or is_date(cells[row]):
                where = source.place(block.lines[row], field.name)
                raise InputError(where, *why_no_date(cells[row], column.order))
            self._count_bad_number(field.name, block.lines[row], cells[row])
            seconds[row] = nan
        column.add(seconds)
        return seconds

    def _numbers(self, block: Block) -> NDArray[np.float64]:
        cells = block.columns(self._positions[self._number_slots])
        values = self._source.numbers(cells)
        for place in np.flatnonzero(np.isinf(values)).tolist():
            row, number = divmod(place, len(self._number_slots))
            name = self._fields[self._number_slots[number]].name
            self._note_bad_number(name, block.lines[row], cells[place])
            values[place] = nan
        return values.reshape(len(block.lines), -1)

    def _note_bad_number(self, column: str, line: int, cell: str) -> None:
        source = self._source
        # 1,234 is a number with either separator, so it is never taken as missing.
        is_allowed = source.keys.bad_numbers == "missing" and not may_be_grouped(cell)
        if not (self._is_survey or is_allowed):
            where = source.place(line, column)
            raise InputError(where, *why_no_number(cell, source.layout.decimal))
        self._count_bad_number(column, line, cell)

    def _count_bad_number(self, column: str, line: int, cell: str) -> None:
        known = self.bad_numbers.get(column) or BadNumbers(0, 0, line, cell[:MAX_NAME_LENGTH])
        amounts = known.amounts + int(is_amount(cell) or may_be_grouped(cell))
        self.bad_numbers[column] = known._replace(total=known.total + 1, amounts=amounts)

    def _codes(self, block: Block) -> NDArray[np.float64]:
        cells, columns = block.columns(self._positions[self._text_slots]), len(self._numberings)
        flat = np.fromiter(map(getitem, cycle(self._numberings), cells), np.float64, len(cells))
        codes = flat.reshape(-1, columns)
        if not self._is_survey:
            self._check_new_spellings(block, codes)
        self._new.clear()
        keys = (codes * columns + np.arange(columns))[~np.isnan(codes)]
        self._counts.update(keys.astype(np.int64).tolist())
        return codes

    def _check_new_spellings(self, block: Block, codes: NDArray[np.float64]) -> None:
        for numbering, name in self._new:
            if problem := self._problem_with(name):
                column = [each.column for each in self._numberings].index(numbering.column)
                row = int((codes[:, column] == numbering.numbers[name]).argmax())
                where = self._source.place(block.lines[row], numbering.column)
                raise InputError(where, *problem)

    def _problem_with(self, new_spelling: str) -> tuple[str, KeyHint] | None:
        self._spelling_count += 1
        if not is_decoded(new_spelling):
            return "the cell is not UTF-8 text", ENCODING_HINT
        if len(new_spelling) > MAX_NAME_LENGTH:
            cause = f"a category may have at most {MAX_NAME_LENGTH} characters"
            return cause, KeyHint("List a column of free text in {}.", "ignore")
        if self._spelling_count > MAX_CATEGORIES:
            largest = max(self._numberings, key=lambda each: len(each.numbers)).column
            cause = f"a table may have at most {MAX_CATEGORIES:,} categories"
            return f"{cause}, and '{largest}' has the most", KeyHint("List it in {}.", "ignore")
        return None
