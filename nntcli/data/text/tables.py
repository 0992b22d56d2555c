"""Opens a table of texts, or JSON Lines of texts with labels as one.

Labels, classes and identifiers are then read by the code for any other table.
"""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO

from nntcli.config.data_sets import Delimiter, TableKeys
from nntcli.data.cache import decoded, stamp
from nntcli.data.kinds import Kind
from nntcli.data.listener import Listener
from nntcli.data.tables.cells import holds_numbers, is_numeral
from nntcli.data.tables.layout import HEAD_ROWS, Layout
from nntcli.data.tables.source import BLOCK_CHARACTERS, Block, Source
from nntcli.data.tables.text import DELIMITERS, MAX_LINE_LENGTH, open_text
from nntcli.data.text.columns import label_positions
from nntcli.data.text.reading import Record, check_decoded, json_records
from nntcli.errors import InputError

MAX_PEEKED_CHARACTERS = 2**16
MAX_JSON_COLUMNS = 100
TEXT_DELIMITERS: tuple[Delimiter, ...] = "tab", "comma", "semicolon", "pipe"


class TextTable(Source):
    """A table whose cells may be whole documents."""

    def blocks(self, listener: Listener) -> Iterator[Block]:
        csv.field_size_limit(MAX_LINE_LENGTH)  # only child processes read the rows
        return super().blocks(listener)


class JsonLines(Source):
    """JSON Lines as a table, whose columns are the keys of its first lines."""

    @classmethod
    def open(cls, path: Path, keys: TableKeys, listener: Listener, files: ExitStack) -> Source:
        def detect(file: IO[bytes]) -> Layout:
            return _json_layout(path, keys.encoding)

        key = stamp([path]), "json", keys.encoding
        return cls(path, keys, Layout(*decoded(("layout", key), detect, files).notes), key)

    def blocks(self, listener: Listener) -> Iterator[Block]:
        block, size = Block([], []), 0
        labels = [] if self.keeps_empty else label_positions(self, text=None)
        for record in json_records(self.path, self.keys.encoding, listener):
            for name in (self.layout.names[position] for position in labels):
                if isinstance(record.fields.get(name), list | dict):
                    hint = "For several labels, give each a key, and list those in 'label'."
                    raise record.error(f"'{name}' is neither a class nor a number", hint)
            if size > BLOCK_CHARACTERS:
                yield block
                block, size = Block([], []), 0
            block.lines.append(record.line)
            block.cells.extend(_cell(record.fields.get(name)) for name in self.layout.names)
            size += record.size
        yield block


def open_text_table(
    path: Path, kind: Kind, keys: TableKeys, listener: Listener, files: ExitStack
) -> Source:
    if kind == "json_lines":
        return JsonLines.open(path, keys, listener, files)
    # Sentences are full of spaces and commas, so only the first line's delimiters count.
    first = "".join(first_lines(path, keys.encoding, 1))
    marks = [name for name in TEXT_DELIMITERS if DELIMITERS[name] in first]
    if not keys.delimiter and len(marks) < 2:
        keys = replace(keys, delimiter=marks[0] if marks else "tab")
    if keys.quotes is None and marks and "tab" not in marks:
        keys = replace(keys, quotes=True)  # or else a text's second line could pass for a row
    return TextTable.open(path, keys, listener, files)


def first_lines(path: Path, encoding: str | None, count: int) -> list[str]:
    """The starts of the first lines that are not blank."""
    with open_text(path, encoding, newline=None) as file:
        lines = file.read(MAX_PEEKED_CHARACTERS).split("\n")
    return [line for line in lines if line.strip()][:count]


def holds_token_numbers(path: Path, length: int) -> bool:
    """Whether the table has a column of numbers for each of the model's positions."""
    try:
        first, *others = (re.split(r"[\s,;|]+", line) for line in first_lines(path, None, 2))
    except (InputError, ValueError):  # opening it will say what is wrong
        return False
    return len(first) >= length and sum(map(is_numeral, others[0] if others else first)) >= length


def records_of(source: Source, listener: Listener) -> Iterator[Record]:
    if isinstance(source, JsonLines):
        yield from json_records(source.path, source.keys.encoding, listener)
        return
    names = source.layout.names
    for block in source.blocks(listener):
        for row, line in enumerate(block.lines):
            cells = block.cells[row * len(names) : (row + 1) * len(names)]
            content = "".join(cells)
            check_decoded(content, source.path, line)
            yield Record(source.path, line, dict(zip(names, cells, strict=True)), len(content))


def _json_layout(path: Path, encoding: str | None) -> Layout:
    """Lists and objects count as empty columns, so that they get no role by default."""
    columns: dict[str, list[str]] = {}
    nested = set[str]()
    for record in islice(json_records(path, encoding, Listener()), HEAD_ROWS):
        for name, value in record.fields.items():
            if name in columns or len(columns) < MAX_JSON_COLUMNS:
                columns.setdefault(name, []).append(_cell(value)[:40])
                if isinstance(value, list | dict) and name not in ("text", "label", "labels"):
                    nested.add(name)
    if not columns:
        hint = 'Write one object on each line, such as {"text": "...", "label": "..."}.'
        raise InputError(path, "the file holds no text with a label", hint)
    return Layout(
        delimiter="comma",
        decimal="point",
        header_line=1,
        title_rows=0,
        names=list(columns),
        is_numeric=list(map(holds_numbers, columns.values())),
        empty_columns=[position for position, name in enumerate(columns) if name in nested],
        has_na_for_numbers=False,
        starts_unnamed=False,
    )


def _cell(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)
