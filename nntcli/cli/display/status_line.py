"""The live line on standard error, which the next output replaces.

It is drawn by whoever reports progress, because a drawing thread would compete with the kernels'
threads. It never hides the cursor or sets a mode, so however a run ends there is none to restore.
"""

import mmap
import sys
from collections.abc import Callable, Sequence

from nntcli.cli.display.streams import harmless, one_line, width_of, write

LEAST_BAR_WIDTH, MOST_BAR_WIDTH = 6, 40
GAP = "  "


class StatusLine:
    def __init__(self) -> None:
        # Shared memory: a forked child may draw the line, and leave its parent to erase it.
        self._is_drawn = mmap.mmap(-1, 1)
        self._text_cells = 0

    def draw(self, fields: Sequence[str], bar: Callable[[int], str]) -> None:
        """Leaves out the last fields if there is no room. `bar` is given its width."""
        room = _room()
        text_room = room - len(GAP) - LEAST_BAR_WIDTH
        text = _fitted(fields, text_room)
        # Shorter text is padded, so that the bar stays in its place.
        self._text_cells = min(max(self._text_cells, _most_cells(text)), text_room)
        text += " " * (self._text_cells - _most_cells(text))
        bar_width = min(room - len(GAP) - self._text_cells, MOST_BAR_WIDTH)
        self._is_drawn[0] = True
        write(f"\r{' ' * room}\r{text}{GAP}{bar(bar_width)}\r", sys.stderr)

    def erase(self) -> None:
        if self._is_drawn[0] and sys.stderr.isatty():  # the terminal may be gone
            write(f"\r{' ' * _room()}\r", sys.stderr)
            self._is_drawn[0], self._text_cells = False, 0


def _room() -> int:
    """Writing to the last column would move some terminals to the next line."""
    return width_of(sys.stderr) - 1


def _fitted(fields: Sequence[str], room: int) -> str:
    kept = [harmless(one_line(field), sys.stderr) for field in fields]
    while len(kept) > 1 and _most_cells(GAP.join(kept)) > room:
        kept.pop()
    text = GAP.join(kept)
    if _most_cells(text) <= room:
        return text
    text = text[:room]
    while _most_cells(text) > room - len("..."):
        text = text[:-1]
    return f"{text}..."


def _most_cells(text: str) -> int:
    """An upper bound that needs no Unicode tables: a character beyond ASCII may take two cells."""
    return 2 * len(text) - len(text.encode("ascii", "ignore"))
