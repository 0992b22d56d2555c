"""A table's file as rows of cells."""

import csv
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from nntcli.data.stored import table_place
from nntcli.errors import InputError

DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|", "space": " "}
MOST_LINE_CHARACTERS = 2**20
ENCODING_HINT = "Save it as UTF-8, or name its encoding, as in `encoding = cp1252` or `utf-16`."

Record = tuple[int, list[str]]
"""The line where a row starts, and its cells."""


class Lines:
    """Bytes that do not decode are kept as surrogates, to be refused where they are used."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._path, self._encoding = path, encoding
        self.characters_read = 0

    def __iter__(self) -> Iterator[str]:
        try:
            with self._path.open(
                encoding=self._encoding, errors="surrogateescape", newline=""
            ) as file:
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
            raise InputError(self._path, f"it is not {self._encoding}", ENCODING_HINT) from None


def records(lines: Iterable[str], delimiter: str, path: Path, strict: bool) -> Iterator[Record]:
    """Empty rows are left out."""
    if delimiter == "space":
        lines = (" ".join(line.split()) + "\n" for line in lines)
    reader = csv.reader(
        lines, delimiter=DELIMITERS[delimiter], skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        hint = 'Is a quote (") left open? Inside quotes, write it twice.'
        raise InputError(table_place(path, line), f"cannot read the row: {error}", hint) from None


def has_width(cells: list[str], width: int) -> bool:
    """Spreadsheets add empty cells at the end."""
    return len(cells) >= width and not any(map(str.strip, cells[width:]))
