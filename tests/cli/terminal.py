"""Runs a command on a pseudo-terminal, and works out what that terminal would show."""

import os
import pty
import re
import subprocess
import termios
from contextlib import suppress
from tempfile import TemporaryFile
from typing import NamedTuple

from tests.project import COMMAND

STYLE = re.compile(r"\x1b\[[\d;]*m")
TERMINAL_VARIABLES = {"COLUMNS", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"}


class Shown(NamedTuple):
    raw: str  # all that was sent to the terminal
    piped: str  # what went to the stream that was not on it

    @property
    def lines(self):
        """What is left in the end, without styles. After a carriage return, text overwrites."""
        lines = []
        for line in STYLE.sub("", self.raw).split("\n"):
            shown = ""
            for text in line.split("\r"):
                shown = text + shown[len(text) :]
            lines.append(shown.rstrip())
        return lines

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def drawn(self):
        """Every line, also those that were overwritten."""
        return re.split("[\r\n]", STYLE.sub("", self.raw))


def on_terminal(*arguments, width=80, pipe=None, stop=None, status=0, command=COMMAND, **variables):
    """`pipe` names a stream to keep off it. `stop` is a text to wait for and a signal to send."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, width))
    environment = {key: text for key, text in os.environ.items() if key not in TERMINAL_VARIABLES}
    environment |= {"TERM": "xterm", "PYTHONIOENCODING": "utf-8", **variables}
    raw = b""
    with TemporaryFile("w+") as piped:
        streams = {name: piped if name == pipe else terminal for name in ("stdout", "stderr")}
        process = subprocess.Popen([*command, *map(str, arguments)], env=environment, **streams)
        os.close(terminal)
        with suppress(OSError):  # Linux reports the end as an error
            while chunk := os.read(screen, 2**16):
                raw += chunk
                if stop and stop[0].encode() in raw:
                    process.send_signal(stop[1])
                    stop = None
        os.close(screen)
        assert process.wait() == status, raw
        piped.seek(0)
        return Shown(raw.decode(), piped.read())
