"""Opens a table, or JSON Lines of texts with labels, and finds its text and its labels.

Labels, classes and identifiers are then read by the code for any other table.
"""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO

from nntcli.config.data_sets import TableKeys
from nntcli.data.cache import decoded, stamp
from nntcli.data.kinds import Kind
from nntcli.data.listener import Listener
from nntcli.data.stored import table_place
from nntcli.data.tables.cells import ENCODING_HINT, holds_numbers, is_decoded, is_numeral
from nntcli.data.tables.columns import ignored_positions, stated_positions
from nntcli.data.tables.identifiers import is_identifier_name
from nntcli.data.tables.layout import HEAD_ROWS, Layout
from nntcli.data.tables.source import BLOCK_CHARACTERS, Block, Source
from nntcli.data.tables.text import DELIMITERS, open_text
from nntcli.data.text.reading import Record, json_records
from nntcli.errors import InputError, KeyHint
from nntcli.wording import listed

MAX_PEEKED_CHARACTERS = 2**16
MAX_JSON_COLUMNS = 100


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
    marks = [name for name in ("tab", "comma", "semicolon", "pipe") if DELIMITERS[name] in first]
    if not keys.delimiter and len(marks) < 2:
        keys = replace(keys, delimiter=marks[0] if marks else "tab")  # type: ignore[arg-type]
    if keys.quotes is None and marks and "tab" not in marks:
        keys = replace(keys, quotes=True)  # or else a text's second line could pass for a row
    return Source.open(path, keys, listener, files)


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
            if not is_decoded(content := "".join(cells)):
                where = table_place(source.path, line)
                raise InputError(where, "this is not UTF-8 text", ENCODING_HINT)
            yield Record(source.path, line, dict(zip(names, cells, strict=True)), len(content))


def stated_field(path: Path, keys: TableKeys) -> str | None:
    """The column or key of the text, if `columns` names it."""
    if len(keys.columns) > 1:
        cause = "'columns' lists several, but a model with a tokenizer reads one text"
        raise InputError(path, cause, "Name one, or join them in the file.")
    return keys.columns[0] if keys.columns else None


def text_candidates(source: Source) -> list[int]:
    """The columns that may be the text: that in `columns`, that named text, or all with words."""
    if stated_field(source.path, source.keys):
        return stated_positions(source, "columns")
    free = _free_positions(source)
    named = [position for position in source.find("text") if position in free]
    return named or [position for position in free if not source.layout.is_numeric[position]]


def text_position(source: Source, has_labels: bool) -> int:
    candidates = text_candidates(source)
    if has_labels and len(candidates) > 1 and not source.keys.label:
        labels = label_positions(source, text=None)
        candidates = [position for position in candidates if position not in labels]
    if len(candidates) != 1:
        names = listed((source.layout.names[position] for position in source.positions), 10)
        cause = f"cannot tell which of its columns ({names}) holds the text"
        raise InputError(source.path, cause, KeyHint("Name it in {}.", "columns"))
    return candidates[0]


def language_field(source: Source) -> str | None:
    """The column of a table that a language model learns, unless it has prompts."""
    if "prompt" in source.layout.names and not source.keys.columns:
        return None
    return source.layout.names[text_position(source, has_labels=False)]


def label_positions(source: Source, text: int | None) -> list[int]:
    """The columns in `label`, or else the one named label, or else the last that is free."""
    if stated := stated_positions(source, "label"):
        if text in stated:
            cause = "the same column is both the text and the label"
            raise InputError(source.path, cause, KeyHint("Change {} or {}.", "label", "columns"))
        return stated
    free = [position for position in _free_positions(source) if position != text]
    return [position for position in source.find("label") if position in free] or free[-1:]


def _free_positions(source: Source) -> list[int]:
    """The columns that no key gives a role, and that are no identifiers."""
    taken, names = (
        {*ignored_positions(source), *stated_positions(source, "label")},
        source.layout.names,
    )
    return [n for n in source.positions if n not in taken and not is_identifier_name(names[n])]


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
