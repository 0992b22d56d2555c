"""Whether a table's first row is a header, judged by the rows below it."""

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
from nntcli.errors import InputError

LEAST_ROWS = 5  # that tell what is usual in a column
MOST_YEARS_APART = 25

_YEAR = re.compile(r"(1[89]|2[01])\d\d")


class _Evidence(NamedTuple):
    """The cells of a first row, by what they suggest that it is."""

    names: list[str]  # words above numbers
    new_words: list[str]  # that do not come again in their column
    old_words: list[str]  # that do
    odd_numbers: list[str]  # unlike those below them
    usual_numbers: list[str]

    @property
    def values(self) -> list[str]:
        return self.old_words + self.usual_numbers + self.odd_numbers


def is_header(rows: Sequence[Record], width: int, path: Path) -> bool:
    """Names stand above numbers. Numbers are names too if they are in order and unlike the rest."""
    (line, first), found = rows[0], _evidence(rows, width)
    if not found.values:
        return True
    numbers = [cell.strip() for cell in first if is_numeral(cell)]
    are_years = _are_years(numbers)
    # pandas numbers the columns that have no names, and leaves its index without a heading.
    are_counted = len(numbers) > 1 and numbers == [str(n) for n in range(len(numbers))]
    has_word = bool(found.new_words) or not first[0].strip()
    are_headings = not found.old_words and (
        (are_counted and bool(found.names or found.odd_numbers or (has_word and len(numbers) > 2)))
        or (not found.usual_numbers and (are_years or _are_rising(numbers)))
    )
    if are_headings and (found.names or (len(numbers) > 1 and (has_word or are_years))):
        return True
    if found.names:
        name, value = found.names[0][:40], found.values[0][:40]
        cause = f"this may be the header, for {name!r}, or a row, for {value!r}"
    elif len(numbers) > 1 and (are_headings or (are_counted and len(numbers) >= max(width - 1, 4))):
        cause = "this may be a header that numbers the columns, or a row"
    else:
        return False
    hint = "Fix the cell, or set `header = true` or `header = false`."
    raise InputError(table_place(path, line), cause, hint)


def is_short_header(rows: Sequence[Record], width: int, is_quoted: bool) -> bool:
    """R gives no heading to its row names. `is_quoted` says whether the first of those is."""
    (_, cells), *below = rows
    row_names = [row[0] for _, row in below]
    if len(cells) != width - 1 or any(map(is_missing, cells)):
        return False
    are_counted = width > 2 and row_names == [str(n + 1) for n in range(len(below))]
    are_names = is_quoted or are_counted or not any(map(is_numeral, row_names))
    if not are_names or len(set(row_names)) < len(row_names):
        return False
    # A title may have as many cells, but then a header follows it, or it has only one.
    if _evidence(below, width).names or (width == 2 and " " in cells[0]):
        return False
    found = _evidence([(0, ["", *cells]), *below], width)
    return not (found.old_words or found.usual_numbers)


def refuse_units(row: Record, is_numeric: Sequence[bool], path: Path) -> None:
    """A second row of the header would pass for a sample whose numbers are missing."""
    line, cells = row
    filled = [cell for cell in compress(cells, is_numeric) if not is_missing(cell)]
    if len(filled) > 1 and not any(re.match(r"\W*\d", cell) for cell in filled):
        cause = f"the row below the header looks like one of units, for {filled[0][:40]!r}"
        raise InputError(table_place(path, line), cause, "Remove it, or move it down.")


def _evidence(rows: Sequence[Record], width: int) -> _Evidence:
    found = _Evidence([], [], [], [], [])
    for cell, below in zip(map(str.strip, rows[0][1]), columns_of(rows[1:], width), strict=False):
        if is_missing(cell):
            continue
        if not holds_numbers(below):
            (found.old_words if cell in below else found.new_words).append(cell)
        elif is_numeral(cell):
            (found.odd_numbers if _is_odd(cell, below) else found.usual_numbers).append(cell)
        elif not all(map(is_missing, below)):
            found.names.append(cell)
    return found


def _is_odd(cell: str, below: list[str]) -> bool:
    """Whether it is a year or is whole while they are not, or is far outside their range."""
    values = _as_numbers([cell, *below])
    number, others = values[0], values[1:][np.isfinite(values[1:])]
    if _YEAR.fullmatch(cell) and len(others):
        return bool(4 * np.count_nonzero(abs(others - number) < 200) < len(others))
    if len(others) < LEAST_ROWS:
        return False
    is_far = not np.isnan(number) and not others.min() - np.ptp(
        others
    ) <= number <= others.max() + np.ptp(others)
    are_fractions = 10 * np.count_nonzero(others % 1 == 0) < len(others)
    return bool(is_far or (cell.isdecimal() and are_fractions))


def _are_years(numerals: list[str]) -> bool:
    if not (numerals and all(map(_YEAR.fullmatch, numerals))):
        return False
    return all(0 < abs(int(a) - int(b)) <= MOST_YEARS_APART for a, b in pairwise(numerals))


def _are_rising(numerals: list[str]) -> bool:
    """Two numbers that only look like years would do so by chance."""
    is_chance = len(numerals) == 2 and all(map(_YEAR.fullmatch, numerals))
    return not is_chance and all(a < b for a, b in pairwise(_as_numbers(numerals)))


def _as_numbers(cells: list[str]) -> NDArray[np.float64]:
    """With either decimal mark, since that is not known yet."""
    values = read_numbers([cell.replace(",", ".") for cell in cells], "point", is_grouped=False)
    return np.where(np.isinf(values), np.nan, values)
