"""Splits a table's file into rows of cells."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from io import TextIOWrapper
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from nntcli.data.kinds import UTF_16_MARKS
from nntcli.data.stored import table_place
from nntcli.data.tables.cells import ENCODING_HINT, is_missing, is_numeral
from nntcli.errors import Hint, InputError, KeyHint

DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|", "space": " "}
MAX_LINE_LENGTH = 2**20

Record = tuple[int, list[str]]
"""The line where a row starts, and its cells."""


@contextmanager
def open_text(path: Path, encoding: str | None, newline: str | None) -> Iterator[TextIOWrapper]:
    """Undecodable bytes become surrogates, which are refused only if they are used."""
    try:
        with path.open("rb") as stream:
            if not encoding:
                encoding = "utf-16" if stream.peek().startswith(UTF_16_MARKS) else "utf-8-sig"
            yield TextIOWrapper(stream, encoding, "surrogateescape", newline)
    except OSError as error:
        raise InputError(path, f"cannot read the file: {error.strerror}") from None
    except UnicodeError:
        raise InputError(path, f"it is not {encoding}", ENCODING_HINT) from None


class Lines:
    """A file's lines, with their line breaks as they are."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._encoding = path, encoding
        self.characters_read = 0

    def __iter__(self) -> Iterator[str]:
        with open_text(self._path, self._encoding, newline="") as file:
            lines = iter(partial(file.readline, MAX_LINE_LENGTH + 1), "")
            for number, line in enumerate(lines, 1):
                if len(line) > MAX_LINE_LENGTH:
                    cause = f"a line may have at most {MAX_LINE_LENGTH:,} characters"
                    raise InputError(table_place(self._path, number), cause)
                self.characters_read += len(line)
                yield line


class Syntax(NamedTuple):
    delimiter: str
    quotes: bool | None = None  # whether quotes enclose cells; None guesses for each row
    keeps_empty: bool = False  # whether rows of empty cells are kept, except at the end


def records(lines: Iterable[str], syntax: Syntax, path: Path, strict: bool) -> Iterator[Record]:
    """Yields the rows, without blank lines. Unless `strict`, it guesses instead of raising.

    A quoted cell may span lines, so a stray quote, as in `3" pipe`, could swallow the following
    rows. A line with such a quote is split by itself, and the lines after it are read again.
    """
    if syntax.delimiter == "space":
        lines = (" ".join(line.split()) + "\n" for line in lines)
    source, line, width = _RewindableLines(lines), 1, 0
    reader, empty_lines = _reader(source, syntax), deque[int]()
    while True:
        try:
            if (cells := next(reader, None)) is None:
                return
            if len(source.taken) > 1 and syntax.quotes is None:
                _check_is_one_row(cells, source.taken, width, syntax, strict)
        except csv.Error as error:
            cells = _split_alone(source.taken[0], syntax)
            is_whole = len(cells) == (width or len(cells)) and source.taken[0].endswith(
                ("\n", "\r")
            )
            if strict and (syntax.quotes or not is_whole or isinstance(error, _AmbiguousError)):
                raise _unreadable(table_place(path, line), error) from None
            source.rewind_to_second_line()
            reader = _reader(source, syntax)
        if any(map(str.strip, cells)):
            width = len(cells)
            while empty_lines:
                yield empty_lines.popleft(), [""] * width
            yield line, cells
        elif syntax.keeps_empty and not source.taken[0].isspace():
            empty_lines.append(line)
        line += len(source.taken)
        source.taken.clear()


class _RewindableLines:
    """Remembers the lines of the row that is being read, so that they can be read again."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines, self._returned = iter(lines), deque[str]()
        self.taken: list[str] = []

    def __iter__(self) -> Iterator[str]:
        while line := self._returned.popleft() if self._returned else next(self._lines, ""):
            self.taken.append(line)
            yield line

    def rewind_to_second_line(self) -> None:
        self._returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


class _AmbiguousError(csv.Error):
    """Some lines may be one row or several."""


def _reader(lines: Iterable[str], syntax: Syntax) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=DELIMITERS[syntax.delimiter],
        quoting=csv.QUOTE_NONE if syntax.quotes is False else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )


def _split_alone(line: str, syntax: Syntax) -> list[str]:
    """Splits one line. A quote encloses a cell only if it is closed on the same line."""
    mark = re.escape(DELIMITERS[syntax.delimiter])
    cell = rf' *(?:"((?:[^"]|"")*+)" *|([^{mark}]*)){mark}'
    found = re.findall(cell, line.rstrip("\r\n") + DELIMITERS[syntax.delimiter])
    return [plain or quoted.replace('""', '"') for quoted, plain in found]


def _check_is_one_row(
    cells: list[str], lines: list[str], width: int, syntax: Syntax, strict: bool
) -> None:
    """Raises csv.Error if the lines that quotes joined into `cells` look like separate rows.

    `width` is the number of cells in the previous row.
    """
    first, *later = (_split_alone(line, syntax) for line in lines if not line.isspace())
    widths = {width, len(cells)} - {0, 1}
    rows = [row for row in later if len(row) in widths]
    if not rows or 2 * len(rows) < len(later) or len(first) < len(rows[0]):
        return
    # A real row has numbers in the numeric columns. More matching numbers are stronger evidence.
    is_number = list(map(is_numeral, cells if len(cells) == len(rows[0]) else first))
    numbers = [[cell for cell in compress(row, is_number) if not is_missing(cell)] for row in rows]
    if not (agreeing := [each for each in numbers if all(map(is_numeral, each))]):
        return
    if syntax.delimiter == "tab" or sum(map(len, agreeing)) > 1:
        raise csv.Error("a quote is left open")
    if strict:
        raise _AmbiguousError(f"{len(lines)} lines may be a row each, or one row with a long cell")


def _unreadable(where: str, error: csv.Error) -> InputError:
    hint: Hint = 'Is a quote (") left open? Inside quotes, write it twice.'
    if isinstance(error, _AmbiguousError):
        template = "Use {} if quotes enclose cells, or {} if they are text."
        hint = KeyHint(template, ("quotes", "true"), ("quotes", "false"))
    return InputError(where, f"cannot read the row: {error}", hint)


def columns_of(rows: Sequence[Record], width: int) -> list[list[str]]:
    """Returns the stripped cells of each column, from the rows that have that width."""
    whole = [cells for _, cells in rows if has_width(cells, width)]
    return [[cells[number].strip() for cells in whole] for number in range(width)]


def has_width(cells: list[str], width: int) -> bool:
    """Whether the row has `width` cells, ignoring extra empty ones that spreadsheets add."""
    return len(cells) >= width and not any(map(str.strip, cells[width:]))
