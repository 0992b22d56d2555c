"""How a table is written, as its first rows tell: delimiter, header, and columns of numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from nntcli.config.data_sets import TableKeys
from nntcli.data.statistics import MOST_COLUMNS
from nntcli.data.stored import table_place
from nntcli.data.table.cells import (
    ENCODING_HINT,
    as_name,
    is_decoded,
    is_missing,
    is_mostly_numerals,
    is_numeral,
)
from nntcli.data.table.text import DELIMITERS, Lines, Record, Syntax, has_width, records
from nntcli.errors import InputError

HEAD_ROWS, LEAST_HEAD_ROWS, HEAD_CHARACTERS = 1000, 5, 2**18

_FRACTION = re.compile(r"[-+\u2212]?\d*([.,])\d+([eE][-+]?\d+)?")
_YEAR = re.compile(r"(1[89]|2[01])\d\d")
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")


class Layout(NamedTuple):
    delimiter: str
    decimal: str
    header_line: int  # 0 if there is none
    title_rows: int
    names: list[str]  # a column without a name goes by its number
    is_numeric: list[bool]
    margins: list[int]  # columns with neither a name nor a value
    has_na_for_numbers: bool  # as R writes what is missing


def numbered(width: int) -> list[str]:
    return [str(number + 1) for number in range(width)]


def detect_layout(path: Path, keys: TableKeys) -> Layout:
    head = _head(path, keys.encoding)
    candidates = [keys.delimiter] if keys.delimiter else list(DELIMITERS)
    delimiter: str = max(
        candidates, key=lambda name: _fitness(head, Syntax(name, keys.quotes), path)
    )
    rows = list(records(head, Syntax(delimiter, keys.quotes), path, strict=False))
    if not rows:
        raise InputError(path, "the file is empty")
    if (width := _width(rows)) > MOST_COLUMNS:
        raise InputError(path, f"a table may have at most {MOST_COLUMNS:,} columns", "Use .npz.")
    start = next((n for n, (_, cells) in enumerate(rows) if not _is_title(cells, width)), 0)
    if keys.header is not False and _is_below_short_header(rows, start, width, path):
        start -= 1
        rows[start] = rows[start][0], ["", *rows[start][1]]
    has_header = _is_header(rows[start:], width, path) if keys.header is None else keys.header
    line, header = rows[start] if has_header else (0, [""] * width)
    if not is_decoded("".join(header)):
        raise InputError(table_place(path, line), "the header is not UTF-8 text", ENCODING_HINT)
    names = [as_name(cell) for cell in (header + [""] * width)[:width]]
    columns = _columns(rows[start + 1 :] if has_header else rows, width)
    is_numeric = list(map(is_mostly_numerals, columns))
    if has_header and len(rows) > start + 1:
        _refuse_units(rows[start + 1], is_numeric, path)
    numbers = [cell for n, cells in enumerate(columns) if is_numeric[n] for cell in cells]
    return Layout(
        delimiter,
        keys.decimal or _decimal(numbers, delimiter),
        line,
        start * has_header,
        [name or number for name, number in zip(names, numbered(width), strict=True)],
        is_numeric,
        [n for n in range(width) if has_header and not names[n] and not any(columns[n])],
        "NA" in numbers,
    )


def _head(path: Path, encoding: str | None) -> list[str]:
    lines, head, filled = Lines(path, encoding), [], 0
    for line in lines:
        if "\0" in line:
            raise InputError(path, "this is not UTF-8 text", ENCODING_HINT)
        head.append(line)
        filled += not line.isspace()
        is_long = lines.characters_read > HEAD_CHARACTERS and filled >= LEAST_HEAD_ROWS
        if filled >= HEAD_ROWS or is_long:
            break
    return head


def _fitness(head: list[str], syntax: Syntax, path: Path) -> float:
    """The right delimiter cuts the rows alike, and leaves numbers whole."""
    rows = [cells for _, cells in islice(records(head, syntax, path, strict=False), 50)]
    width = _usual_length(rows)
    alike = [cells for cells in rows if len(cells) == width > 1]
    if 3 * len(alike) < max(len(rows), 1):
        return 0
    numerals = sum(is_numeral(cell) for cells in alike for cell in cells)
    return (len(alike) + numerals / width) / len(rows) / (2 if syntax.delimiter == "space" else 1)


def _usual_length(rows: Sequence[list[str]]) -> int:
    lengths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(lengths, key=lengths.__getitem__, default=1)


def _width(rows: Sequence[Record]) -> int:
    """Without the columns at the end that are empty throughout."""
    length = _usual_length([cells for _, cells in rows])
    usual = [cells for _, cells in rows if len(cells) >= length]
    return max((n + 1 for cells in usual for n in range(length) if cells[n].strip()), default=1)


def _columns(rows: Sequence[Record], width: int) -> list[list[str]]:
    whole = [cells for _, cells in rows if has_width(cells, width)]
    return [[cells[number].strip() for cells in whole] for number in range(width)]


def _is_title(cells: list[str], width: int) -> bool:
    """It is skipped only if a header follows. Otherwise it is a row, and refused as one."""
    filled = sum(bool(cell.strip()) for cell in cells)
    return not has_width(cells, width) or (2 * filled <= width and not cells[width - 1].strip())


def _is_below_short_header(rows: Sequence[Record], start: int, width: int, path: Path) -> bool:
    """R gives no heading to its row names, which all differ, so its header is one cell short."""
    if not start or len(cells := rows[start - 1][1]) != width - 1:
        return False
    row_names = [cells[0] for _, cells in rows[start:]]
    if len(set(row_names)) < len(row_names) or any(map(is_missing, cells)):
        return False
    # A title may have as many cells, but then a header follows it, or it has only one.
    evidence = _evidence(rows[start:], width)
    if evidence.names or (width == 2 and " " in cells[0]):
        return False
    return not _evidence([(0, ["", *cells]), *rows[start:]], width).values


class _Evidence(NamedTuple):
    """The cells of a first row, by what they suggest that it is."""

    names: list[str]  # words above numbers
    values: list[str]  # numbers above numbers, and words that come again in their column
    years: list[str]  # above numbers that are none
    others: list[str]  # words that do not come again


def _evidence(rows: Sequence[Record], width: int) -> _Evidence:
    found = _Evidence([], [], [], [])
    for cell, below in zip(map(str.strip, rows[0][1]), _columns(rows[1:], width), strict=False):
        if is_missing(cell):
            continue
        if not is_mostly_numerals(below):
            (found.values if cell in below else found.others).append(cell)
        elif _YEAR.fullmatch(cell) and 2 * sum(map(bool, map(_YEAR.fullmatch, below))) < len(below):
            found.years.append(cell)
        elif is_numeral(cell):
            found.values.append(cell)
        elif not all(map(is_missing, below)):
            found.names.append(cell)
    return found


def _is_header(rows: Sequence[Record], width: int, path: Path) -> bool:
    """Names stand above numbers. Years are names too, and so are numbers in even steps."""
    (line, first), (names, values, years, others) = rows[0], _evidence(rows, width)
    is_series = _is_series(first) and not any(_is_series(cells) for _, cells in rows[1:])
    if is_series and (names or others or not values) and all(map(is_numeral, values)):
        return True
    if names and values:
        cause = f"this may be the header, for {names[0][:40]!r}, or a row, for {values[0][:40]!r}"
    elif width > 4 and (is_series or first[: width - 1] == ["0", *numbered(width - 2)]):
        cause = "this may be a header that numbers the columns, or a row"
    elif years and not (names or values):
        if len(years) > 1 and others:
            return True
        cause = f"this may be the header, or a row: {years[0]} may be a year"
    else:
        return not values
    hint = "Fix the cell, or set `header = true` or `header = false`."
    raise InputError(table_place(path, line), cause, hint)


def _refuse_units(row: Record, is_numeric: Sequence[bool], path: Path) -> None:
    """A second row of the header would pass for a sample whose numbers are missing."""
    line, cells = row
    filled = [cell for cell in compress(cells, is_numeric) if not is_missing(cell)]
    if len(filled) > 1 and not any(re.match(r"\W*\d", cell) for cell in filled):
        cause = f"the row below the header looks like one of units, for {filled[0][:40]!r}"
        raise InputError(table_place(path, line), cause, "Remove it, or move it down.")


def _is_series(cells: Sequence[str]) -> bool:
    """Whether its numbers are whole, at least three, and rise in even steps, as wavelengths do."""
    numerals = [cell.strip() for cell in cells if is_numeral(cell)]
    if len(numerals) < 3 or not all(re.fullmatch("[0-9]{1,9}", cell) for cell in numerals):
        return False
    steps = {int(after) - int(before) for before, after in pairwise(numerals)}
    return len(steps) == 1 and min(steps) > 0


def _decimal(numbers: Sequence[str], delimiter: str) -> str:
    """1,234 proves nothing. A cell with the other mark is refused later, with its line."""
    fractions = filter(None, map(_FRACTION.fullmatch, numbers))
    marks = Counter(match[1] for match in fractions if not _THOUSANDS.fullmatch(match[0]))
    if marks:
        return "comma" if marks[","] > marks["."] else "point"
    # Where semicolons are used, 1.234 is often a whole number.
    has_points = any("." in cell for cell in numbers)
    return "comma" if delimiter == "semicolon" and has_points else "point"
