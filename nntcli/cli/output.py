"""Results go to standard output, as text or as one JSON object; all else to standard error."""

import operator
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any, TextIO

from nntcli.cli.json_report import json_pieces

# Text from users' files must not be able to steer the terminal.
CONTROL_CHARACTERS = {
    code: "?"
    for code in (*range(32), *range(127, 160), *range(0x202A, 0x202F), *range(0x2066, 0x206A))
    if chr(code) not in "\n\t"
}
ON_ONE_LINE = str.maketrans("\n\t", "  ")
REFRESH_SECONDS = 0.1
BAR_WIDTH = 16


class Output:
    def __init__(self, as_json: bool) -> None:
        self.as_json, self.is_quiet = as_json, False
        self.report: dict[str, Any] = {}
        """Filled as the command goes, so that a failure still shows what was done."""
        self._status, self._drawn = "", perf_counter()

    def line(self, text: str, end: str = "\n") -> None:
        """A result for people; under --json it is only progress."""
        self.status("")
        if not (self.as_json and self.is_quiet):
            _print(text + end, sys.stderr if self.as_json else sys.stdout)

    def narrate(self, text: str) -> None:
        """A line on how the work goes, which --quiet leaves out."""
        if not self.is_quiet:
            self.line(text)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """A header that starts with > aligns its column right. (Rich takes seconds for these.)"""
        titles = [header.removeprefix(">") for header in headers]
        cells = [[str(cell).translate(ON_ONE_LINE) for cell in row] for row in (titles, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        aligners = [str.rjust if header.startswith(">") else str.ljust for header in headers]
        lines = ("  ".join(map(operator.call, aligners, row, widths)).rstrip() for row in cells)
        self.line("\n".join([*lines, ""]))

    def notice(self, text: str) -> None:
        self.status("")
        if not self.is_quiet:
            _print(f"{text}\n", sys.stderr)

    def status(self, text: str) -> None:
        """A line on a terminal that the next output replaces. (Rich would take 4 MiB for it.)"""
        if (text or self._status) and not self.is_quiet and sys.stderr.isatty():
            text = text[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1]
            _print(text.translate(ON_ONE_LINE).ljust(len(self._status)), sys.stderr, then="\r")
            self._status = text

    def progress(self, what: str, share: float) -> None:
        if share >= 1:
            self.status("")
        elif (now := perf_counter()) - self._drawn >= REFRESH_SECONDS:
            self._drawn = now
            self.status(f"{bar(share)} {share:4.0%} {what}")

    def finish(self, status: str = "ok", /, **fields: Any) -> None:
        if self.as_json:
            self.as_json = False  # there is only ever one object
            for piece in json_pieces({"status": status} | self.report | fields):
                _print(piece, sys.stdout)
            _print("\n", sys.stdout)

    def fail(self, status: str, message: str, exit_status: int) -> int:
        with suppress(OSError):
            self.status("")
            _print(f"{'Error: ' * (status == 'error')}{message}\n", sys.stderr)
            self.finish(status, error=message)
        return exit_status


def bar(share: float) -> str:
    return f"[{'#' * int(BAR_WIDTH * share):-<{BAR_WIDTH}}]"


def _print(text: str, stream: TextIO, then: str = "") -> None:
    encoding = stream.encoding or "utf-8"
    safe = text.translate(CONTROL_CHARACTERS).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(safe, end=then, file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # A reader that has seen enough, such as head, is no reason to lose a run.
        if not isinstance(error, BrokenPipeError):
            raise
