"""The slow part, done once: some of a table's columns as float32, in the cache."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from math import nan
from typing import IO, NamedTuple
from zlib import crc32

import numpy as np

from nntcli.data.cache import decoded
from nntcli.data.listener import Listener
from nntcli.data.stored import FLOAT32, INT64, StoredArray, table_place
from nntcli.data.table.cells import BadCell, as_name, is_decoded, is_missing
from nntcli.data.table.source import Source
from nntcli.data.table.text import ENCODING_HINT
from nntcli.errors import InputError

MOST_CATEGORIES = 10_000
"""Of all the columns together."""
MOST_NAME_CHARACTERS = 200


class Field(NamedTuple):
    name: str
    position: int
    is_text: bool


class Parsed(NamedTuple):
    values: StoredArray
    """A value for each field: NaN if it is missing; for text, its place in `categories`."""
    categories: dict[str, list[str]]
    slots: dict[str, int]  # where each field is in a row of values


class _Notes(NamedTuple):
    rows: int
    dropped: int
    first_dropped: int
    categories: dict[str, list[str]]
    checksum: int


class _Numbering(dict[str, float]):
    """Gives each spelling of a cell its category's number, as they come."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def __missing__(self, cell: str) -> float:
        number = (
            nan if is_missing(cell) else self.numbers.setdefault(as_name(cell), len(self.numbers))
        )
        self[cell] = number
        return number


def parse(
    source: Source, fields: Sequence[Field], drops: bool, listener: Listener, files: ExitStack
) -> Parsed:
    """With `drops`, rows that lack a value are left out."""
    write = partial(_write, source, fields, drops, listener)
    file, found = decoded(("cells", source.key, fields, drops), write, files)
    notes, name, size = _Notes(*found), str(source.path), 4 * len(fields)
    if not notes.rows:
        hint = "List the column that is empty in 'ignore'."
        raise InputError(name, "every row lacks a value, so `missing = drop` leaves none", hint)
    if notes.dropped:
        listener.notice(
            f"{name}: dropped {notes.dropped:,} row(s) that lack a value, "
            f"the first on line {notes.first_dropped}."
        )
    names = tuple(field.name for field in fields)
    values = StoredArray(
        *(name, file, 0, size + 8, notes.rows, (len(fields),), FLOAT32),
        digest=f"{notes.rows}x{len(fields)} {notes.checksum:08x}",
        lines=StoredArray(name, file, size, size + 8, notes.rows, (), INT64),
        columns=names,
    )
    return Parsed(values, notes.categories, {name: slot for slot, name in enumerate(names)})


def _write(
    source: Source, fields: Sequence[Field], drops: bool, listener: Listener, file: IO[bytes]
) -> _Notes:
    numberings = {field.name: _Numbering() for field in fields if field.is_text}
    record = np.dtype([("values", FLOAT32, (len(fields),)), ("line", INT64)])
    count = dropped = first_dropped = checksum = 0
    for block in source.blocks(listener):
        rows = np.empty(len(block.lines), record)
        rows["line"], values = block.lines, rows["values"]
        for slot, (name, position, is_text) in enumerate(fields):
            cells = block.column(position)
            try:
                values[:, slot] = (
                    _codes(cells, name, numberings) if is_text else source.numbers(cells)
                )
            except BadCell as error:
                row, cause, hint = error.args
                where = table_place(source.path, block.lines[row], name)
                raise InputError(where, cause, hint) from None
        if drops and (has_gap := np.isnan(values).any(axis=1)).any():
            first_dropped = first_dropped or block.lines[has_gap.argmax()]
            dropped, rows = dropped + int(has_gap.sum()), rows[~has_gap]
        count, checksum = count + len(rows), crc32(rows["values"].tobytes(), checksum)
        file.write(rows.tobytes())
    categories = {name: list(numbering.numbers) for name, numbering in numberings.items()}
    checksum = crc32(ascii(list(categories.values())).encode(), checksum)
    return _Notes(count, dropped, first_dropped, categories, checksum)


def _codes(cells: Sequence[str], column: str, numberings: dict[str, _Numbering]) -> list[float]:
    numbering = numberings[column]
    known = len(numbering.numbers)
    codes = list(map(numbering.__getitem__, cells))
    if len(numbering.numbers) == known:
        return codes
    for name, number in list(numbering.numbers.items())[known:]:
        if not is_decoded(name):
            raise BadCell(codes.index(number), "the cell is not UTF-8 text", ENCODING_HINT)
        if len(name) > MOST_NAME_CHARACTERS:
            cause = f"a category may have at most {MOST_NAME_CHARACTERS} characters"
            raise BadCell(codes.index(number), cause, "List a column of free text in 'ignore'.")
    if sum(len(each.numbers) for each in numberings.values()) > MOST_CATEGORIES:
        largest = max(numberings, key=lambda name: len(numberings[name].numbers))
        cause = f"a table may have at most {MOST_CATEGORIES:,} categories"
        raise BadCell(codes.index(known), cause, f"'{largest}' has the most: list it in 'ignore'.")
    return codes
