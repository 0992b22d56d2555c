"""Writing to standard output and standard error, whatever the text and wherever they lead."""

import os
from contextlib import suppress
from typing import TextIO

USUAL_WIDTH, LEAST_WIDTH = 80, 20

# Text from users' files must not be able to steer the terminal.
CONTROL_CHARACTERS = {
    code: "?"
    for code in (*range(32), *range(127, 160), *range(0x202A, 0x202F), *range(0x2066, 0x206A))
    if chr(code) not in "\n\t"
}


def harmless(text: str, stream: TextIO) -> str:
    """Replaces control characters, and escapes what the stream cannot encode."""
    if text.isascii() and text.isprintable():
        return text
    encoding = stream.encoding or "utf-8"
    return text.translate(CONTROL_CHARACTERS).encode(encoding, "backslashreplace").decode(encoding)


def one_line(text: str) -> str:
    return text.replace("\n", " ").replace("\t", " ")


def width_of(terminal: TextIO) -> int:
    """Asked anew each time, since a window can be resized."""
    columns = 0
    with suppress(OSError, ValueError):  # the terminal is gone, or COLUMNS is no number
        columns = os.get_terminal_size(terminal.fileno()).columns
        columns = int(os.environ.get("COLUMNS", columns))
    return max(columns or USUAL_WIDTH, LEAST_WIDTH)


def write(text: str, stream: TextIO) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # A reader that has seen enough, such as head, is no reason to lose a run.
        if not isinstance(error, BrokenPipeError):
            raise
