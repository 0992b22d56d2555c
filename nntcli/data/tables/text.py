"""A table's file as rows of cells."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from io import TextIOWrapper
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from nntcli.data.kinds import UTF_16_MARKS
from nntcli.data.stored import table_place
from nntcli.data.tables.cells import ENCODING_HINT, is_missing, is_numeral
from nntcli.errors import InputError

DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|", "space": " "}
MOST_LINE_CHARACTERS = 2**20

Record = tuple[int, list[str]]
"""The line where a row starts, and its cells."""


class Lines:
    """Bytes that do not decode are kept as surrogates, to be refused where they are used."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._encoding = path, encoding
        self.characters_read = 0

    def __iter__(self) -> Iterator[str]:
        encoding = self._encoding
        try:
            with self._path.open("rb") as stream:
                if not encoding:
                    encoding = "utf-16" if stream.peek().startswith(UTF_16_MARKS) else "utf-8-sig"
                file = TextIOWrapper(stream, encoding, "surrogateescape", newline="")
                lines = iter(partial(file.readline, MOST_LINE_CHARACTERS + 1), "")
                for number, line in enumerate(lines, 1):
                    if len(line) > MOST_LINE_CHARACTERS:
                        cause = f"a line may have at most {MOST_LINE_CHARACTERS:,} characters"
                        raise InputError(table_place(self._path, number), cause)
                    self.characters_read += len(line)
                    yield line
        except OSError as error:
            raise InputError(self._path, f"cannot read the file: {error.strerror}") from None
        except UnicodeError:
            raise InputError(self._path, f"it is not {encoding}", ENCODING_HINT) from None


class Syntax(NamedTuple):
    delimiter: str
    quotes: bool | None = None  # whether a quote that starts a cell encloses it; by default, mostly
    keeps_empty: bool = False  # whether a row of empty cells counts, unless it is among the last


def records(lines: Iterable[str], syntax: Syntax, path: Path, strict: bool) -> Iterator[Record]:
    """Blank lines are left out. Unless `strict`, what cannot be read is guessed at.

    A quoted cell may span lines, so a stray quote, as in `3" pipe`, could swallow rows. A line with
    such a quote is read by itself, and the lines after it are read again.
    """
    if syntax.delimiter == "space":
        lines = (" ".join(line.split()) + "\n" for line in lines)
    feed, line, width = _Feed(lines), 1, 0
    reader, empty_lines = _reader(feed, syntax), deque[int]()
    while True:
        try:
            if (cells := next(reader, None)) is None:
                return
            if len(feed.taken) > 1 and syntax.quotes is None:
                _check_is_one_row(cells, feed.taken, width, syntax, strict)
        except csv.Error as error:
            cells = _split_alone(feed.taken[0], syntax)
            is_whole = len(cells) == (width or len(cells)) and feed.taken[0].endswith(("\n", "\r"))
            if strict and (syntax.quotes or not is_whole or isinstance(error, _AmbiguousError)):
                raise _unreadable(table_place(path, line), error) from None
            feed.return_all_but_first()
            reader = _reader(feed, syntax)
        if any(map(str.strip, cells)):
            width = len(cells)
            while empty_lines:
                yield empty_lines.popleft(), [""] * width
            yield line, cells
        elif syntax.keeps_empty and not feed.taken[0].isspace():
            empty_lines.append(line)
        line += len(feed.taken)
        feed.taken.clear()


class _Feed:
    """Remembers the lines of the row that is being read, so that they can be read again."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines, self._returned = iter(lines), deque[str]()
        self.taken: list[str] = []

    def __iter__(self) -> Iterator[str]:
        while line := self._returned.popleft() if self._returned else next(self._lines, ""):
            self.taken.append(line)
            yield line

    def return_all_but_first(self) -> None:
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
    """A quote encloses a cell only if another ends that cell on this line."""
    mark = re.escape(DELIMITERS[syntax.delimiter])
    cell = rf' *(?:"((?:[^"]|"")*+)" *|([^{mark}]*)){mark}'
    found = re.findall(cell, line.rstrip("\r\n") + DELIMITERS[syntax.delimiter])
    return [plain or quoted.replace('""', '"') for quoted, plain in found]


def _check_is_one_row(
    cells: list[str], lines: list[str], width: int, syntax: Syntax, strict: bool
) -> None:
    """Raises a csv.Error if the lines that quotes have joined into `cells` look like rows.

    `width` is that of the row before.
    """
    first, *later = (_split_alone(line, syntax) for line in lines if not line.isspace())
    widths = {width, len(cells)} - {0, 1}
    rows = [row for row in later if len(row) in widths]
    if not rows or 2 * len(rows) < len(later) or len(first) < len(rows[0]):
        return
    # A row has numbers where the table has. The more there are, the surer it is.
    is_number = list(map(is_numeral, cells if len(cells) == len(rows[0]) else first))
    numbers = [[cell for cell in compress(row, is_number) if not is_missing(cell)] for row in rows]
    if not (agreeing := [each for each in numbers if all(map(is_numeral, each))]):
        return
    if syntax.delimiter == "tab" or sum(map(len, agreeing)) > 1:
        raise csv.Error("a quote is left open")
    if strict:
        raise _AmbiguousError(f"{len(lines)} lines may be a row each, or one row with a long cell")


def _unreadable(where: str, error: csv.Error) -> InputError:
    hint = 'Is a quote (") left open? Inside quotes, write it twice.'
    if isinstance(error, _AmbiguousError):
        hint = "Set `quotes = true` if quotes enclose cells, or `quotes = false` if they are text."
    return InputError(where, f"cannot read the row: {error}", hint)


def columns_of(rows: Sequence[Record], width: int) -> list[list[str]]:
    """Of the rows that have that width."""
    whole = [cells for _, cells in rows if has_width(cells, width)]
    return [[cells[number].strip() for cells in whole] for number in range(width)]


def has_width(cells: list[str], width: int) -> bool:
    """Spreadsheets add empty cells at the end."""
    return len(cells) >= width and not any(map(str.strip, cells[width:]))
