"""Draw the README's pictures from real runs: python -m docs.make_screenshots"""

import io
import re
import shlex
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from tests.cli.terminal import on_terminal

FOLDER = Path(__file__).with_name("screenshots")
WIDTH = 92
COMMANDS = {
    "train": "train configs/fashion.yaml --no-save",
    "plan": "plan configs/fashion.yaml --show-memory",
}


def screenshot(command: str) -> str:
    arguments = shlex.split(command)
    on_terminal(*arguments)  # so that the run in the picture compiles no kernels
    console = Console(record=True, width=WIDTH, file=io.StringIO(), force_terminal=True)
    console.print(f"$ nntcli {command}", style="bold", highlight=False)
    for line in on_terminal(*arguments, width=WIDTH).raw.rstrip().split("\r\n"):
        console.print(Text.from_ansi(line.rpartition("\r")[2]))  # what is left of a progress bar
    svg = console.export_svg(title="", theme=MONOKAI)
    return re.sub(r"(?s)@font-face \{.*?\}\s*", "", svg)  # Rich would fetch a font from the web


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, command in COMMANDS.items():
        (FOLDER / f"{name}.svg").write_text(screenshot(command))
