"""Safe writing to standard output and standard error: any text, any encoding, closed pipes."""

import os
from contextlib import suppress
from typing import TextIO

DEFAULT_WIDTH, MIN_WIDTH = 80, 20

# Text from users' files must not send escape sequences or change the direction of writing.
CONTROL_CHARACTERS = {
    code: "?"
    for code in (*range(32), *range(127, 160), *range(0x202A, 0x202F), *range(0x2066, 0x206A))
    if chr(code) not in "\n\t"
}


def sanitized(text: str, stream: TextIO) -> str:
    """Replaces control characters, and escapes what the stream cannot encode."""
    if text.isascii() and text.isprintable():
        return text
    encoding = stream.encoding or "utf-8"
    return text.translate(CONTROL_CHARACTERS).encode(encoding, "backslashreplace").decode(encoding)


def one_line(text: str) -> str:
    return text.replace("\n", " ").replace("\t", " ")


def width_of(terminal: TextIO) -> int:
    """Returns the terminal's current width. It is not cached, since a window can be resized."""
    columns = 0
    with suppress(OSError, ValueError):  # the terminal is gone, or COLUMNS is not a number
        columns = os.get_terminal_size(terminal.fileno()).columns
        columns = int(os.environ.get("COLUMNS", columns))
    return max(columns or DEFAULT_WIDTH, MIN_WIDTH)


def write(text: str, stream: TextIO) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # The run continues if the reader of a pipe, such as `head`, has closed it.
        if not isinstance(error, BrokenPipeError):
            raise
