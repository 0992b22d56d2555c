"""The JSON object of `--json`, whose long lists are never in memory whole."""

import json
from collections.abc import Iterable, Iterator
from math import isfinite
from typing import Any

PIECE_LETTERS = 2**16


class Rows:
    """A JSON list, of values or of other `Rows`, that waits in a file if it is long."""

    def __init__(self, *members: "Rows") -> None:
        from tempfile import SpooledTemporaryFile

        self._members = members
        self._file = SpooledTemporaryFile(PIECE_LETTERS, "w+")  # noqa: SIM115

    def append(self, row: object) -> None:
        self._file.write(", " * bool(self._file.tell()) + json.dumps(_finite(row)))

    def append_in_pieces(self, pieces: Iterable[list[Any]]) -> None:
        self._file.write(", [" if self._file.tell() else "[")
        for number, piece in enumerate(pieces):
            self._file.write(", " * bool(number) + json.dumps(_finite(piece))[1:-1])
        self._file.write("]")

    def pieces(self) -> Iterator[str]:
        yield "["
        for number, member in enumerate(self._members):
            yield ", " * bool(number)
            yield from member.pieces()
        with self._file:
            self._file.seek(0)
            yield from iter(lambda: self._file.read(PIECE_LETTERS), "")
        yield "]"


def json_pieces(report: dict[str, Any]) -> Iterator[str]:
    for number, (key, value) in enumerate(report.items()):
        yield f"{', ' if number else '{'}{json.dumps(key)}: "
        yield from value.pieces() if isinstance(value, Rows) else [json.dumps(_finite(value))]
    yield "}"


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_finite(member) for member in value]
    return None if isinstance(value, float) and not isfinite(value) else value
