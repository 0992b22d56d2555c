"""Layout for pipes and logs: no styles and no wrapping, whatever the window's size."""

from collections.abc import Iterator, Sequence
from typing import TextIO

from nntcli.cli.display.streams import DEFAULT_WIDTH, one_line, sanitized
from nntcli.cli.display.styles import Fields, Line, text_of

Rows = Sequence[Sequence[object]]


class PlainLayout:
    """Each method returns text that is ready to be written."""

    @property
    def width(self) -> int:
        """The number of columns that a chart may use."""
        return DEFAULT_WIDTH

    def paragraph(self, parts: Line, stream: TextIO, hanging_indent: int = 0) -> str:
        return sanitized(text_of(parts), stream) + "\n"

    def fields(self, fields: Fields, stream: TextIO) -> str:
        return self.paragraph(["  ".join(map(text_of, fields))], stream)

    def table(self, headers: Sequence[str], rows: Rows, stream: TextIO) -> Iterator[str]:
        titles = [header.removeprefix(">") for header in headers]
        cells = [[one_line(str(cell)) for cell in row] for row in (titles, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        for row in cells:
            padded = (
                cell.rjust(width) if header.startswith(">") else cell.ljust(width)
                for cell, header, width in zip(row, headers, widths, strict=True)
            )
            yield sanitized("  ".join(padded).rstrip(), stream) + "\n"

    def bar(self, share: float, width: int) -> str:
        done = "#" * int((width - 2) * share)
        return f"[{done.ljust(width - 2, '-')}]"
