"""Reads JSON Lines and plain text, a little at a time."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nntcli.data.listener import Listener
from nntcli.data.stored import table_place
from nntcli.data.tables.cells import ENCODING_HINT
from nntcli.data.tables.text import open_text
from nntcli.data.text.memory import reading_need
from nntcli.errors import InputError
from nntcli.memory.allowance import check_room
from nntcli.wording import listed

BLOCK_CHARACTERS = 2**12

JSON_HINT = 'Write one object on each line, such as {"text": "..."}.'


class Record(NamedTuple):
    """A line of JSON, a table's row, or a line of plain text."""

    path: Path
    line: int
    fields: Mapping[str, Any]
    size: int  # in characters

    def error(self, cause: str, hint: str = "") -> InputError:
        return InputError(table_place(self.path, self.line), cause, hint)

    def text(self, name: str) -> str:
        if name not in self.fields:
            hint = f"It has: {listed(self.fields, 10) or 'nothing'}."
            raise self.error(f"there is no '{name}'", hint)
        if not isinstance(text := self.fields[name], str):
            shown = json.dumps(text, default=repr)[:40]
            raise self.error(f"'{name}' is {shown}, which is no text", "Fix or remove the line.")
        return text


def json_records(path: Path, encoding: str | None, listener: Listener) -> Iterator[Record]:
    for number, line in _filled_lines(path, encoding, listener):
        try:
            fields = json.loads(line)
        except json.JSONDecodeError as error:
            cause = f"this is not valid JSON, at character {error.pos + 1}: {error.msg}"
            raise InputError(table_place(path, number), cause, JSON_HINT) from None
        except (ValueError, RecursionError):
            cause = "the JSON is nested too deeply, or has too long a number"
            raise InputError(table_place(path, number), cause, JSON_HINT) from None
        if not isinstance(fields, dict):
            raise InputError(table_place(path, number), "this is no JSON object", JSON_HINT)
        yield Record(path, number, fields, len(line))


def line_records(path: Path, encoding: str | None, listener: Listener) -> Iterator[Record]:
    """Each line that is not blank, as the field `text`."""
    for number, line in _filled_lines(path, encoding, listener):
        yield Record(path, number, {"text": line.removesuffix("\n")}, len(line))


def text_blocks(path: Path, encoding: str | None, listener: Listener) -> Iterator[str]:
    """The whole file, however long its lines are. Every line break becomes a line feed."""
    line, progress = 1, _Progress(path, listener)
    with open_text(path, encoding, newline=None) as file:
        for block in iter(partial(file.read, BLOCK_CHARACTERS), ""):
            check_decoded(block, path, line)
            line += block.count("\n")
            progress.advance(len(block))
            yield block
    listener.progress("", 1)


def first_surrogate(text: str) -> int | None:
    """A surrogate is an undecodable byte or half a character, and cannot be tokenized."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            return error.start
    return None


def check_decoded(text: str, path: Path, first_line: int) -> None:
    if (place := first_surrogate(text)) is not None:
        where = table_place(path, first_line + text.count("\n", 0, place))
        raise InputError(where, "this is not UTF-8 text", ENCODING_HINT)


def _filled_lines(
    path: Path, encoding: str | None, listener: Listener
) -> Iterator[tuple[int, str]]:
    check_room(reading_need(path))
    progress = _Progress(path, listener)
    with open_text(path, encoding, newline=None) as file:
        for number, line in enumerate(file, 1):
            progress.advance(len(line))
            if not line.isspace():
                check_decoded(line, path, number)
                yield number, line.removeprefix("\ufeff")  # joined files each bring their mark
    listener.progress("", 1)


class _Progress:
    def __init__(self, path: Path, listener: Listener) -> None:
        self._what, self._listener = f"reading {path}", listener
        self._size, self._done = max(path.stat().st_size, 1), 0

    def advance(self, characters: int) -> None:
        self._done += characters
        self._listener.progress(self._what, min(self._done / self._size, 0.99))
