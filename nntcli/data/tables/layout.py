"""Detects a table's delimiter, header and numeric columns from its first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nntcli.config.data_sets import TableKeys
from nntcli.data.statistics import MAX_COLUMNS
from nntcli.data.stored import table_place
from nntcli.data.tables.cells import (
    ENCODING_HINT,
    as_name,
    holds_numbers,
    is_decoded,
    is_numeral,
)
from nntcli.data.tables.dates import is_date
from nntcli.data.tables.header import is_header, is_short_header, refuse_units
from nntcli.data.tables.text import (
    DELIMITERS,
    Lines,
    Record,
    Syntax,
    columns_of,
    has_width,
    records,
)
from nntcli.errors import InputError

HEAD_ROWS, MIN_HEAD_ROWS, HEAD_CHARACTERS = 1000, 5, 2**18
PATH_COLUMNS = "folder", "file"
"""Keys may name these like columns: a table's top-level folder, and its name without a suffix."""

_FRACTION = re.compile(r"[-+\u2212]?\d*([.,])\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")


class Layout(NamedTuple):
    delimiter: str
    decimal: str
    header_line: int  # 0 if there is none
    title_rows: int  # the rows above the header, which are skipped
    names: list[str]  # a column without a heading is named by its number
    is_numeric: list[bool]
    empty_columns: list[int]  # columns with neither a name nor a value
    has_na_for_numbers: bool  # whether a numeric column has NA, as R writes a missing value
    starts_unnamed: bool  # whether the first heading is blank, as it often is above a row index


def numbered(width: int) -> list[str]:
    """Returns the names of the columns of a table without a header: "1", "2" and so on."""
    return [str(number + 1) for number in range(width)]


def detect_layout(path: Path, keys: TableKeys) -> Layout:
    head = _head(path, keys.encoding)
    candidates = [keys.delimiter] if keys.delimiter else list(DELIMITERS)
    delimiter: str = max(
        candidates, key=lambda name: _delimiter_score(head, Syntax(name, keys.quotes), path)
    )
    rows = list(records(head, Syntax(delimiter, keys.quotes), path, strict=False))
    if not rows:
        raise InputError(path, "the file is empty")
    if (width := _width(rows)) > MAX_COLUMNS:
        raise InputError(
            path,
            f"a table may have at most {MAX_COLUMNS:,} columns",
            "Store the data as an .npz file.",
        )
    start = next((n for n, (_, cells) in enumerate(rows) if not _is_title(cells, width)), 0)
    is_quoted = head[rows[start][0] - 1].lstrip().startswith('"')
    if start and keys.header is not False and is_short_header(rows[start - 1 :], width, is_quoted):
        start -= 1
        rows[start] = rows[start][0], ["", *rows[start][1]]
    has_header = is_header(rows[start:], width, path) if keys.header is None else keys.header
    line, header = rows[start] if has_header else (0, [""] * width)
    if not is_decoded("".join(header)):
        raise InputError(table_place(path, line), "the header is not UTF-8 text", ENCODING_HINT)
    names = [as_name(cell) for cell in (header + [""] * width)[:width]]
    columns = columns_of(rows[start + 1 :] if has_header else rows, width)
    is_numeric = list(map(holds_numbers, columns))
    if has_header and len(rows) > start + 1:
        refuse_units(rows[start + 1], is_numeric, path)
    numbers = [cell for n, cells in enumerate(columns) if is_numeric[n] for cell in cells]
    empty_columns = [n for n in range(width) if has_header and not names[n] and not any(columns[n])]
    return Layout(
        delimiter=delimiter,
        decimal=keys.decimal or _decimal(numbers, delimiter),
        header_line=line,
        title_rows=start if has_header else 0,
        names=_with_numbers_for_blanks(names),
        is_numeric=is_numeric,
        empty_columns=empty_columns,
        has_na_for_numbers="NA" in numbers,
        starts_unnamed=has_header and not names[0],
    )


def _with_numbers_for_blanks(names: list[str]) -> list[str]:
    taken = set(names)
    return [
        name or (f"column_{number}" if number in taken else number)
        for name, number in zip(names, numbered(len(names)), strict=True)
    ]


def _head(path: Path, encoding: str | None) -> list[str]:
    """Returns the file's first lines, from which the layout is detected."""
    lines, head, filled = Lines(path, encoding), [], 0
    for line in lines:
        if "\0" in line:
            raise InputError(path, "this is not UTF-8 text", ENCODING_HINT)
        head.append(line)
        if not line.isspace():
            filled += 1
        is_long = lines.characters_read > HEAD_CHARACTERS and filled >= MIN_HEAD_ROWS
        if filled >= HEAD_ROWS or is_long:
            break
    return head


def _delimiter_score(head: list[str], syntax: Syntax, path: Path) -> float:
    """Scores a delimiter. The right one gives rows of equal length, and keeps numbers whole."""
    rows = [cells for _, cells in islice(records(head, syntax, path, strict=False), 50)]
    width = _commonest_length(rows)
    regular = [cells for cells in rows if len(cells) == width > 1]
    if 3 * len(regular) < max(len(rows), 1):
        return 0
    lines = map(" ".join, regular)
    if syntax.delimiter == "space" and all(":" in line and is_date(line) for line in lines):
        return 0  # it is one column of dates with their times
    numerals = sum(is_numeral(cell) for cells in regular for cell in cells)
    score = (len(regular) + numerals / width) / len(rows)
    return score / 2 if syntax.delimiter == "space" else score  # spaces also occur within cells


def _commonest_length(rows: Sequence[list[str]]) -> int:
    lengths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(lengths, key=lengths.__getitem__, default=1)


def _width(rows: Sequence[Record]) -> int:
    """The number of columns, not counting those at the end that are empty in every row."""
    length = _commonest_length([cells for _, cells in rows])
    usual = [cells for _, cells in rows if len(cells) >= length]
    return max((n + 1 for cells in usual for n in range(length) if cells[n].strip()), default=1)


def _is_title(cells: list[str], width: int) -> bool:
    """Whether the row could be a title above the header. Without a header, it is a bad row."""
    filled = sum(bool(cell.strip()) for cell in cells)
    return not has_width(cells, width) or (2 * filled <= width and not cells[width - 1].strip())


def _decimal(numbers: Sequence[str], delimiter: str) -> str:
    """Guesses the decimal separator by majority, ignoring ambiguous cells such as 1,234.

    A cell that uses the other separator is refused later, with its line.
    """
    fractions = filter(None, map(_FRACTION.fullmatch, numbers))
    marks = Counter(match[1] for match in fractions if not _THOUSANDS.fullmatch(match[0]))
    if marks:
        return "comma" if marks[","] > marks["."] else "point"
    # Where semicolons are used, 1.234 is often a whole number.
    has_points = any("." in cell for cell in numbers)
    return "comma" if delimiter == "semicolon" and has_points else "point"
