"""Writes the JSON object of `--json` in pieces, so that a long list is never wholly in memory."""

import json
from collections.abc import Iterable, Iterator
from io import StringIO
from math import isfinite
from typing import IO, Any

BUFFER_CHARACTERS = 2**16


class Rows:
    """A JSON list that is kept in a temporary file once it gets long.

    It holds either the values that are appended to it, or the `members` that it was made with.
    """

    def __init__(self, *members: "Rows") -> None:
        self._members = members
        self._file: IO[str] = StringIO()

    def append(self, row: object) -> None:
        if self._file.tell():
            self._write(", ")
        self._write(json.dumps(_without_nan(row)))

    def append_in_pieces(self, pieces: Iterable[list[Any]]) -> None:
        """Appends one list, which is given as consecutive pieces."""
        self._write(", [" if self._file.tell() else "[")
        for number, piece in enumerate(pieces):
            if number:
                self._write(", ")
            self._write(json.dumps(_without_nan(piece))[1:-1])
        self._write("]")

    def _write(self, text: str) -> None:
        self._file.write(text)
        if isinstance(self._file, StringIO) and self._file.tell() > BUFFER_CHARACTERS:
            import tempfile  # it takes half a MiB, and most reports are short

            content, self._file = self._file.getvalue(), tempfile.TemporaryFile("w+")  # noqa: SIM115
            self._file.write(content)

    def pieces(self) -> Iterator[str]:
        """Yields the list's JSON text. It closes the file, so it can be called only once."""
        yield "["
        for number, member in enumerate(self._members):
            if number:
                yield ", "
            yield from member.pieces()
        with self._file:
            self._file.seek(0)
            yield from iter(lambda: self._file.read(BUFFER_CHARACTERS), "")
        yield "]"


def json_pieces(report: dict[str, Any]) -> Iterator[str]:
    """Yields the JSON text of a report that has at least one key."""
    separator = "{"
    for key, value in report.items():
        yield f"{separator}{json.dumps(key)}: "
        separator = ", "
        if isinstance(value, Rows):
            yield from value.pieces()
        else:
            yield json.dumps(_without_nan(value))
    yield "}"


def _without_nan(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON does not have, by None."""
    if isinstance(value, dict):
        return {key: _without_nan(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_without_nan(member) for member in value]
    return None if isinstance(value, float) and not isfinite(value) else value
