"""Layout for a terminal, by Rich: in colour, and within the window's width.

Rich only turns text into styled text here. Its Live display is not used, because that draws from
a thread, hides the cursor, and cannot be shared with a forked child.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from rich.color import ColorSystem
from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from nntcli.cli.display.plain import PlainLayout, Rows
from nntcli.cli.display.streams import one_line, sanitized, width_of
from nntcli.cli.display.styles import ACCENT, Fields, Line, Styled, style_of, text_of
from nntcli.cli.display.tables import cell_width, table_lines


class TerminalLayout(PlainLayout):
    def __init__(self) -> None:
        self._console = Console(file=sys.stdout, markup=False, emoji=False, highlight=False)
        self._has_colour = bool(self._console.color_system) and not os.environ.get("NO_COLOR")
        # Load Rich's table of character widths now, so that a memory budget counts it.
        cell_width("\N{IDEOGRAPHIC SPACE}")

    @property
    def width(self) -> int:
        return width_of(sys.stdout)

    def paragraph(self, parts: Line, stream: TextIO, hanging_indent: int = 0) -> str:
        """Wraps between words. Lines after the first are indented by `hanging_indent`."""
        spans = self._spans(parts, stream)
        whole, width = text_of(spans), self.width
        if "\t" not in whole and max(map(cell_width, whole.split("\n"))) <= width:
            return self._paint(spans) + "\n"
        lines = Text.assemble(*spans).wrap(self._console, width - hanging_indent)
        painted = []
        for line in lines:
            line.rstrip()
            painted.append(self._paint_segments(line.render(self._console)))
        return ("\n" + " " * hanging_indent).join(painted) + "\n"

    def fields(self, fields: Fields, stream: TextIO) -> str:
        """Wraps between fields, so that a value stays with its name."""
        width, first = self.width, self._spans(fields[0], stream)
        lines, used = [first], cell_width(text_of(first))
        for field in fields[1:]:
            spans = self._spans(["  ", *field], stream)
            cells = cell_width(text_of(spans))
            if used + cells > width:
                lines.append([])
                used = 0
            lines[-1] += spans
            used += cells
        if len(lines) == 1 and used <= width:
            return self._paint(first) + "\n"
        return "".join(self.paragraph(line, stream) for line in lines)

    def table(self, headers: Sequence[str], rows: Rows, stream: TextIO) -> Iterator[str]:
        def cell_text(cell: object) -> str:
            return sanitized(one_line(str(cell)), stream)

        rule = "-" if self._console.options.ascii_only else "─"
        for line in table_lines(headers, rows, cell_text, self.width, rule):
            yield self._paint(line) + "\n"

    def bar(self, share: float, width: int) -> str:
        if not self._has_colour:  # only colour tells the two parts of Rich's bar apart
            return super().bar(share, width)
        bar = ProgressBar(1, share, width, style="bright_black", complete_style=ACCENT)
        return self._paint_segments(self._console.render(bar))

    def _spans(self, parts: Line, stream: TextIO) -> list[Styled]:
        return [Styled(sanitized(str(part), stream), style_of(part)) for part in parts]

    def _paint(self, spans: Iterable[Styled]) -> str:
        return "".join(self._styled(text, Style.parse(style)) for text, style in spans)

    def _paint_segments(self, segments: Iterable[Segment]) -> str:
        return "".join(self._styled(segment.text, segment.style) for segment in segments)

    def _styled(self, text: str, style: Style | None) -> str:
        if style and self._has_colour:
            return style.render(text, color_system=ColorSystem.STANDARD)
        return text
