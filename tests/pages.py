"""The manual, as steps that can be run."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.harness import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("datasets/*.md")]
COMMANDS = r"(?:nntcli|eval|cc) .*|python make_\w+\.py|.* \| \./app"


def steps_of(page):
    """In order: files to write, named by their first line, Python to run, and commands."""
    blocks = r"^```(\w+)\n(.*?)^```|^    (nntcli [^\n]*)|- run: (nntcli [^\n]*)"
    for kind, block, *lines in re.findall(blocks, page.read_text(), re.MULTILINE | re.DOTALL):
        if named := re.match(r"# (\S+\.(?:yaml|py))\n", block):
            yield "file", (named[1], block)
        elif kind == "python" and "import nntcli" in block:
            yield "python", block
        elif kind != "text":
            text = block.replace("\\\n", "") if kind == "sh" else "".join(lines) or block
            for command in re.findall(rf"(?m)^(?:\./run | +- run: )?({COMMANDS})", text):
                yield "command", command


def shell(command, **options):
    done = subprocess.run(["bash", "-ec", command], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def follow(page):
    """In the current folder, with this Python's nntcli."""
    python = shlex.quote(sys.executable)
    for kind, step in steps_of(page):
        if kind == "file":
            Path(step[0]).write_text(step[1])
        elif kind == "python":
            shell(f"{python} -c {shlex.quote(step)}")
        else:
            shell(f'python() {{ {python} "$@"; }}; nntcli() {{ python -m nntcli "$@"; }}; {step}')
