"""The progress line on standard error, which the next output overwrites.

The code that reports progress also draws it, because a drawing thread would compete with the
kernels' threads. It never hides the cursor or sets a terminal mode, so a killed run leaves nothing
to restore.
"""

import mmap
import sys
from collections.abc import Callable, Sequence

from nntcli.cli.display.streams import one_line, sanitized, width_of, write

MIN_BAR_WIDTH, MAX_BAR_WIDTH = 6, 40
GAP = "  "


class StatusLine:
    def __init__(self) -> None:
        # Shared memory: a forked child may draw the line, and leave its parent to erase it.
        self._is_drawn = mmap.mmap(-1, 1)
        self._text_cells = 0

    def draw(self, fields: Sequence[str], bar: Callable[[int], str]) -> None:
        """Draws as many of the fields as fit, then the bar. `bar` is called with its width."""
        room = _usable_width()
        text_room = room - len(GAP) - MIN_BAR_WIDTH
        text = _fitted(fields, text_room)
        # Shorter text is padded, so that the bar stays in its place.
        self._text_cells = min(max(self._text_cells, _max_cells(text)), text_room)
        text += " " * (self._text_cells - _max_cells(text))
        bar_width = min(room - len(GAP) - self._text_cells, MAX_BAR_WIDTH)
        self._is_drawn[0] = True
        write(f"\r{' ' * room}\r{text}{GAP}{bar(bar_width)}\r", sys.stderr)

    def erase(self) -> None:
        if self._is_drawn[0] and sys.stderr.isatty():  # the terminal may be gone
            write(f"\r{' ' * _usable_width()}\r", sys.stderr)
            self._is_drawn[0], self._text_cells = False, 0


def _usable_width() -> int:
    """Leaves out the last column, because writing there makes some terminals wrap."""
    return width_of(sys.stderr) - 1


def _fitted(fields: Sequence[str], room: int) -> str:
    kept = [sanitized(one_line(field), sys.stderr) for field in fields]
    while len(kept) > 1 and _max_cells(GAP.join(kept)) > room:
        kept.pop()
    text = GAP.join(kept)
    if _max_cells(text) <= room:
        return text
    text = text[:room]
    while _max_cells(text) > room - len("..."):
        text = text[:-1]
    return f"{text}..."


def _max_cells(text: str) -> int:
    """An upper bound on the text's width that needs no Unicode tables.

    Every character outside ASCII counts as two cells.
    """
    return 2 * len(text) - len(text.encode("ascii", "ignore"))
