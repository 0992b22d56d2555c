"""Decides whether a table's first row is a header, by comparing it with the rows below."""

import re
from collections.abc import Sequence
from itertools import compress, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.data.stored import table_place
from nntcli.data.tables.cells import holds_numbers, is_missing, is_numeral, read_numbers
from nntcli.data.tables.text import Record, columns_of
from nntcli.errors import InputError, KeyHint

MIN_ROWS = 5  # needed to tell what is typical of a column
MAX_YEARS_APART = 25

_NO_VALUE = re.compile(r"\s*(-+|[(\[].*[)\]]|[ymdhs]+([-/.: ][ymdhs]+)+)\s*", re.IGNORECASE)
"""What a row of units has for a column of names or dates, such as -, [name] or yyyy-mm-dd."""
_YEAR = re.compile(r"(1[89]|2[01])\d\d")


class _Evidence(NamedTuple):
    """The cells of the first row, sorted by how they compare with their columns."""

    names: list[str]  # words above a column of numbers
    unique_words: list[str]  # words that do not occur again in their column
    repeated_words: list[str]  # words that do
    outliers: list[str]  # numbers that are unlike those below them
    typical_numbers: list[str]

    @property
    def values(self) -> list[str]:
        """The cells that could be data rather than headings."""
        return self.repeated_words + self.typical_numbers + self.outliers


def is_header(rows: Sequence[Record], width: int, path: Path) -> bool:
    """Whether the first row is a header. Raises if it could as well be data.

    Words above numbers are headings. So are numbers that increase and are unlike those below them,
    such as years.
    """
    line, first = rows[0]
    found = _evidence(rows, width)
    if not found.values:
        return True
    numbers = [cell.strip() for cell in first if is_numeral(cell)]
    are_years = _are_years(numbers)
    # pandas numbers the columns that have no names, and leaves its index without a heading.
    are_consecutive = len(numbers) > 1 and numbers == [str(n) for n in range(len(numbers))]
    has_word = bool(found.unique_words) or not first[0].strip()
    is_pandas_header = are_consecutive and bool(
        found.names or found.outliers or (has_word and len(numbers) > 2)
    )
    is_ordered_series = not found.typical_numbers and (are_years or _are_increasing(numbers))
    are_headings = not found.repeated_words and (is_pandas_header or is_ordered_series)
    if are_headings and (found.names or (len(numbers) > 1 and (has_word or are_years))):
        return True
    if found.names:
        name, value = found.names[0][:40], found.values[0][:40]
        cause = f"this may be the header, because of {name!r}, or a row, because of {value!r}"
    elif len(numbers) > 1 and (
        are_headings or (are_consecutive and len(numbers) >= max(width - 1, 4))
    ):
        cause = "this may be a header that numbers the columns, or a row"
    else:
        return False
    hint = KeyHint("Fix the cell, or use {} or {}.", ("header", "true"), ("header", "false"))
    raise InputError(table_place(path, line), cause, hint)


def is_short_header(rows: Sequence[Record], width: int, is_quoted: bool) -> bool:
    """Whether the first row is a header that lacks the heading of the row names, as in R.

    `is_quoted` says whether the first row name is in quotes.
    """
    (_, cells), *below = rows
    row_names = [row[0] for _, row in below]
    if len(cells) != width - 1 or any(map(is_missing, cells)):
        return False
    are_consecutive = width > 2 and row_names == [str(n + 1) for n in range(len(below))]
    are_names = is_quoted or are_consecutive or not any(map(is_numeral, row_names))
    if not are_names or len(set(row_names)) < len(row_names):
        return False
    # It is a title instead if a header follows it, or if it is a single phrase.
    if _evidence(below, width).names or (width == 2 and " " in cells[0]):
        return False
    found = _evidence([(0, ["", *cells]), *below], width)
    return not (found.repeated_words or found.typical_numbers)


def refuse_units(row: Record, is_numeric: Sequence[bool], path: Path) -> None:
    """Refuses a row of units below the header, which would pass for missing values."""
    line, cells = row
    filled = [cell for cell in compress(cells, is_numeric) if not is_missing(cell)]
    # A single word among numbers may be a slip in a real row, but that would have other cells.
    is_alone = (
        bool(filled)
        and len(cells) > 1
        and all(is_missing(cell) or cell in filled or _NO_VALUE.fullmatch(cell) for cell in cells)
    )
    if (len(filled) > 1 or is_alone) and not any(re.match(r"\W*\d", cell) for cell in filled):
        cause = f"the row below the header seems to hold units, such as {filled[0][:40]!r}"
        raise InputError(table_place(path, line), cause, "Remove it, or move it down.")


def _evidence(rows: Sequence[Record], width: int) -> _Evidence:
    found = _Evidence([], [], [], [], [])
    for cell, below in zip(map(str.strip, rows[0][1]), columns_of(rows[1:], width), strict=False):
        if is_missing(cell):
            continue
        if not holds_numbers(below):
            (found.repeated_words if cell in below else found.unique_words).append(cell)
        elif is_numeral(cell):
            (found.outliers if _is_outlier(cell, below) else found.typical_numbers).append(cell)
        elif not all(map(is_missing, below)):
            found.names.append(cell)
    return found


def _is_outlier(cell: str, below: list[str]) -> bool:
    """Whether the number is far outside the range of those below, or of another kind.

    The other kinds are a year above other numbers, and an integer above fractions.
    """
    values = _as_numbers([cell, *below])
    number, others = values[0], values[1:][np.isfinite(values[1:])]
    if _YEAR.fullmatch(cell) and len(others):
        return bool(4 * np.count_nonzero(abs(others - number) < 200) < len(others))
    if len(others) < MIN_ROWS:
        return False
    spread = np.ptp(others)
    is_far = number < others.min() - spread or number > others.max() + spread
    are_fractions = 10 * np.count_nonzero(others % 1 == 0) < len(others)
    return bool(is_far or (cell.isdecimal() and are_fractions))


def _are_years(numerals: list[str]) -> bool:
    if not (numerals and all(map(_YEAR.fullmatch, numerals))):
        return False
    return all(0 < abs(int(a) - int(b)) <= MAX_YEARS_APART for a, b in pairwise(numerals))


def _are_increasing(numerals: list[str]) -> bool:
    """Whether the numbers increase. Just two that look like years could do so by chance."""
    is_chance = len(numerals) == 2 and all(map(_YEAR.fullmatch, numerals))
    return not is_chance and all(a < b for a, b in pairwise(_as_numbers(numerals)))


def _as_numbers(cells: list[str]) -> NDArray[np.float64]:
    """Parses cells with either decimal separator, since the table's is not known yet."""
    values = read_numbers([cell.replace(",", ".") for cell in cells], "point", is_grouped=False)
    return np.where(np.isinf(values), np.nan, values)
