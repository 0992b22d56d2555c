"""How a table is written, as its first rows tell: delimiter, header, and columns of numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nntcli.config.data_sets import TableKeys
from nntcli.data.statistics import MOST_COLUMNS
from nntcli.data.stored import table_place
from nntcli.data.table.cells import as_name, is_decoded, is_missing, is_mostly_numerals, is_numeral
from nntcli.data.table.text import DELIMITERS, ENCODING_HINT, Lines, Record, has_width, records
from nntcli.errors import InputError

HEAD_ROWS, LEAST_HEAD_ROWS, HEAD_CHARACTERS = 1000, 5, 2**18

_FRACTION = re.compile(r"[-+\u2212]?\d*([.,])\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")


class Layout(NamedTuple):
    delimiter: str
    decimal: str
    header_line: int  # 0 if there is none
    title_rows: int
    names: list[str]  # a column without a name goes by its number
    is_numeric: list[bool]
    margins: list[int]  # columns with neither a name nor a value


def numbered(width: int) -> list[str]:
    return [str(number + 1) for number in range(width)]


def detect_layout(path: Path, keys: TableKeys) -> Layout:
    head = _head(path, keys.encoding)
    candidates = [keys.delimiter] if keys.delimiter else list(DELIMITERS)
    delimiter: str = max(candidates, key=lambda name: _fitness(head, name, path))
    rows = list(records(head, delimiter, path, strict=False))
    if not rows:
        raise InputError(path, "the file is empty")
    if (width := _width(rows)) > MOST_COLUMNS:
        raise InputError(path, f"a table may have at most {MOST_COLUMNS:,} columns", "Use .npz.")
    start = next((n for n, (_, cells) in enumerate(rows) if not _is_title(cells, width)), 0)
    has_header = _is_header(rows[start:], width, path) if keys.header is None else keys.header
    line, header = rows[start] if has_header else (0, [""] * width)
    if not is_decoded("".join(header)):
        raise InputError(table_place(path, line), "the header is not UTF-8 text", ENCODING_HINT)
    names = [as_name(cell) for cell in (header + [""] * width)[:width]]
    columns = _columns(rows[start + 1 :] if has_header else rows, width)
    is_numeric = list(map(is_mostly_numerals, columns))
    numbers = [cell for n, cells in enumerate(columns) if is_numeric[n] for cell in cells]
    return Layout(
        delimiter,
        keys.decimal or _decimal(numbers, delimiter),
        line,
        start * has_header,
        [name or number for name, number in zip(names, numbered(width), strict=True)],
        is_numeric,
        [n for n in range(width) if has_header and not names[n] and not any(columns[n])],
    )


def _head(path: Path, encoding: str) -> list[str]:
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


def _fitness(head: list[str], delimiter: str, path: Path) -> float:
    """The right delimiter cuts the rows alike, and leaves numbers whole."""
    try:
        rows = [cells for _, cells in islice(records(head, delimiter, path, strict=False), 50)]
    except InputError:
        return -1
    width = _usual_length(rows)
    alike = [cells for cells in rows if len(cells) == width > 1]
    if 3 * len(alike) < max(len(rows), 1):
        return 0
    numerals = sum(is_numeral(cell) for cells in alike for cell in cells)
    return (len(alike) + numerals / width) / len(rows) / (2 if delimiter == "space" else 1)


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


def _is_header(rows: Sequence[Record], width: int, path: Path) -> bool:
    """A name stands above numbers; a value is a number too, or comes again in its column."""
    (line, first), names, values = rows[0], [], []
    for cell, below in zip(map(str.strip, first), _columns(rows[1:], width), strict=False):
        if is_missing(cell):
            continue
        if not is_mostly_numerals(below):
            values += [cell] * (cell in below)
        elif is_numeral(cell):
            values.append(cell)
        elif not all(map(is_missing, below)):
            names.append(cell)
    if names and values:
        cause = f"this may be the header, for {names[0][:40]!r}, or a row, for {values[0][:40]!r}"
    elif width > 4 and first[: width - 1] == ["0", *numbered(width - 2)]:
        cause = "this may be a header that numbers the columns, or a row"
    else:
        return not values
    hint = "Fix the cell, or set `header = true` or `header = false`."
    raise InputError(table_place(path, line), cause, hint)


def _decimal(numbers: Sequence[str], delimiter: str) -> str:
    """1,234 proves nothing. A cell with the other mark is refused later, with its line."""
    fractions = filter(None, map(_FRACTION.fullmatch, numbers))
    marks = Counter(match[1] for match in fractions if not _THOUSANDS.fullmatch(match[0]))
    if marks:
        return "comma" if marks[","] > marks["."] else "point"
    # Where semicolons are used, 1.234 is often a whole number.
    has_points = any("." in cell for cell in numbers)
    return "comma" if delimiter == "semicolon" and has_points else "point"
