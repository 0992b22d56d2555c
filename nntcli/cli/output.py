"""Output: everything that a command prints.

Results go to standard output, as text or as one JSON object. Notices, errors and progress go to
standard error.
"""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from time import perf_counter
from typing import Any, TextIO

from nntcli.cli.display.json_report import json_pieces
from nntcli.cli.display.plain import PlainLayout
from nntcli.cli.display.status_line import StatusLine
from nntcli.cli.display.streams import sanitized, write
from nntcli.cli.display.styles import ERROR, NOTICE, STRONG, Fields, Line, Styled

REFRESH_SECONDS = 0.2
LINES_PER_WRITE = 64
ERROR_LABEL = "Error: "


class Output:
    def __init__(self, as_json: bool, is_quiet: bool = False) -> None:
        self.as_json, self.is_quiet = as_json, is_quiet
        self.report: dict[str, Any] = {}
        """The JSON object. A command fills it as it goes, so a failure still shows its progress."""
        self._status_line, self._last_draw_time = StatusLine(), perf_counter()

    def begin(self, as_json: bool, is_quiet: bool = False) -> None:
        """Applies the parsed options, and imports Rich if the output is a terminal.

        Call it before loading a model, because a memory budget counts what is resident by then.
        """
        self.as_json, self.is_quiet = as_json, is_quiet
        self._layout = self._choose_layout()

    @cached_property
    def _layout(self) -> PlainLayout:
        return self._choose_layout()

    def _choose_layout(self) -> PlainLayout:
        if self.as_json or self.is_quiet or not (sys.stdout.isatty() and sys.stderr.isatty()):
            return PlainLayout()
        from nntcli.cli.display.terminal import TerminalLayout

        return TerminalLayout()

    @property
    def is_plain(self) -> bool:
        """Whether a script may be reading the output, so that it must not depend on the window."""
        return type(self._layout) is PlainLayout

    @property
    def width(self) -> int:
        return self._layout.width

    @property
    def shows_status(self) -> bool:
        return not self.is_quiet and sys.stderr.isatty()

    def line(self, text: str, end: str = "\n") -> None:
        """Prints a result for people. With --json, it goes to standard error instead.

        Text with another `end` is not wrapped.
        """
        if end == "\n":
            self.lines([[text]])
        else:
            self._write_results([sanitized(text + end, self._result_stream)])

    def lines(self, lines: Iterable[Line]) -> None:
        """Like `line`, for text that has styles."""
        self._write_results(self._layout.paragraph(line, self._result_stream) for line in lines)

    def fields(self, *lines: Fields) -> None:
        """Like `lines`, but a terminal wraps only between fields."""
        self._write_results(self._layout.fields(line, self._result_stream) for line in lines)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Prints a table. A header that starts with > aligns its column right."""
        self._write_results(self._layout.table(headers, list(rows), self._result_stream))
        self.line("")

    def notice(self, text: str) -> None:
        if not self.is_quiet:
            self._write(self._layout.paragraph([Styled(text, NOTICE)], sys.stderr), sys.stderr)

    def status(self, fields: Sequence[str], share: float) -> None:
        """Draws the status line now, with a bar that is filled to the fraction `share`."""
        if self.shows_status:
            self._status_line.draw(fields, partial(self._layout.bar, share))

    def clear_status(self) -> None:
        self._status_line.erase()

    def progress(self, what: str, share: float) -> None:
        """Updates the status line if a redraw is due. A `share` of 1 erases it.

        It is cheap enough to call for every batch, and safe to call from a forked child.
        """
        if share >= 1:
            self.clear_status()
        elif (now := perf_counter()) - self._last_draw_time >= REFRESH_SECONDS:
            self._last_draw_time = now
            self.status([f"{int(100 * share):2}% {what}"], share)

    def finish(self, status: str = "ok", /, **fields: Any) -> None:
        """Ends the command. With --json, prints the report, with `fields` added."""
        self.clear_status()
        if self.as_json:
            self.as_json = False  # so that a later failure does not print a second object
            for piece in json_pieces({"status": status} | self.report | fields):
                write(piece, sys.stdout)
            write("\n", sys.stdout)

    def fail(self, status: str, message: str, exit_status: int) -> int:
        """Prints an error, ends the command, and returns `exit_status`."""
        with suppress(OSError):
            self._write(self._failure_text(status, message), sys.stderr)
            self.finish(status, error=message)
        return exit_status

    def _failure_text(self, status: str, message: str) -> str:
        paragraph = self._layout.paragraph
        if status != "error":
            return paragraph([Styled(message, ERROR if status == "unmet" else STRONG)], sys.stderr)
        # Each line of the message is a separate mistake, and gets its own label.
        label = Styled(ERROR_LABEL, ERROR)
        return "".join(
            paragraph([label, mistake], sys.stderr, hanging_indent=2)
            for mistake in message.split("\n")
        )

    @property
    def _result_stream(self) -> TextIO:
        return sys.stderr if self.as_json else sys.stdout

    def _write_results(self, lines: Iterable[str]) -> None:
        if self.as_json and self.is_quiet:
            return
        remaining = iter(lines)
        while text := "".join(islice(remaining, LINES_PER_WRITE)):
            self._write(text, self._result_stream)

    def _write(self, text: str, stream: TextIO) -> None:
        self.clear_status()
        write(text, stream)
