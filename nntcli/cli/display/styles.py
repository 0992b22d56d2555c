"""Text with a style, which only a terminal shows. Text is never parsed as markup."""

from collections.abc import Sequence
from typing import NamedTuple

# Rich's names for the basic colours, which follow the user's own colour scheme.
STRONG, FAINT = "bold", "dim"
GOOD, BAD, NOTICE, ERROR = "green", "red", "yellow", "bold red"
ACCENT, SECOND_ACCENT = "cyan", "magenta"


class Styled(NamedTuple):
    text: str
    style: str = ""

    def __str__(self) -> str:
        return self.text


Line = Sequence[str | Styled]
"""Parts that are printed one after the other."""

Fields = Sequence[Line]
"""Short pieces, such as a name with its value, that are printed two spaces apart."""


def style_of(part: object, default: str = "") -> str:
    return part.style if isinstance(part, Styled) else default


def text_of(line: Line) -> str:
    return "".join(map(str, line))
