"""Time a training step on a terminal and in a pipe, in alternating runs."""

import json
import os
import pty
import subprocess
import termios
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
from compare import NNTCLI, write_model
from models import MAIN, model

TINY = model("1:1:8", [{"type": "fully_connected", "unit": 2}], 4, 1, "mse")[1]
EPOCHS = 4

CASES = {"tiny": (TINY, 25_000), "lenet": (MAIN["lenet"][1], 400)}
"""Each model, and the steps in its epoch, which are enough for several redraws."""


def step_seconds(path, steps, is_terminal):
    """The mean over all epochs but the first, so that it includes the redraws."""
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    if is_terminal:
        termios.tcsetwinsize(writer, (24, 80))
    log = path.with_name("log.jsonl")
    log.unlink(missing_ok=True)
    command = [*NNTCLI, "train", path, "--no-save", f"--epochs={EPOCHS}", "--log", log]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    with subprocess.Popen(command, stdout=writer, stderr=writer, env=environment) as process:
        os.close(writer)
        with suppress(OSError):  # a terminal reports its end as an error
            while os.read(reader, 2**16):
                pass
    os.close(reader)
    if process.returncode:
        raise click.ClickException(f"training {path} failed")
    _, *epochs = map(json.loads, log.read_text().splitlines())
    return sum(epoch["seconds"] for epoch in epochs) / len(epochs) / steps


@click.command(help=__doc__)
@click.option("--pairs", default=9, help="Runs of each kind.")
def main(pairs):
    print("| Model | Pipe, ms | Terminal, ms | Terminal over pipe | Range |\n|---|--:|--:|--:|--:|")
    for name, (description, steps) in CASES.items():
        times = {False: [], True: []}
        with TemporaryDirectory() as folder:
            path = write_model(Path(folder), description, steps)
            for pair in range(pairs):
                for is_terminal in (False, True) if pair % 2 else (True, False):
                    times[is_terminal].append(step_seconds(path, steps, is_terminal))
        ratios = [shown / piped for piped, shown in zip(*times.values(), strict=True)]
        piped, shown = (1e3 * median(each) for each in times.values())
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        cells = name, f"{piped:.4g}", f"{shown:.4g}", f"{median(ratios):.3f}", spread
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
