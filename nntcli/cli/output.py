"""Results go to standard output, as text or as one JSON object; all else to standard error."""

import json
import operator
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import isfinite
from typing import Any, TextIO

# Text from users' files must not be able to steer the terminal.
CONTROL_CHARACTERS = {
    code: "?" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}


class Output:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.report: dict[str, Any] = {}
        """Filled as the command goes, so that a failure still shows what was done."""

    def line(self, text: str) -> None:
        """A result for people; under --json it is only progress."""
        _print(text, sys.stderr if self.as_json else sys.stdout)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """A header that starts with > aligns its column right. (Rich takes seconds for these.)"""
        cells = [[header.lstrip(">") for header in headers], *([*map(str, row)] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        aligners = [str.rjust if header.startswith(">") else str.ljust for header in headers]
        lines = ("  ".join(map(operator.call, aligners, row, widths)).rstrip() for row in cells)
        self.line("\n".join([*lines, ""]))

    def notice(self, text: str) -> None:
        _print(text, sys.stderr)

    def finish(self, status: str = "ok", /, **fields: Any) -> None:
        if self.as_json:
            self.as_json = False  # there is only ever one object
            _print(json.dumps(_finite({"status": status} | self.report | fields)), sys.stdout)

    def fail(self, status: str, message: str, exit_status: int) -> int:
        with suppress(OSError):
            self.notice(f"Error: {message}")
            self.finish(status, error=message)
        return exit_status


def _print(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    safe = text.translate(CONTROL_CHARACTERS).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(safe, file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # A reader that has seen enough, such as head, is no reason to lose a run.
        if not isinstance(error, BrokenPipeError):
            raise


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_finite(member) for member in value]
    return None if isinstance(value, float) and not isfinite(value) else value


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.{unit != 'B':d}f} {unit}"
        size /= 1024
    return f"{size:,.2f} GiB"
