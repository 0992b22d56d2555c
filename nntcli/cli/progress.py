"""The live line under a training run, on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from nntcli.training.trainer import Advance

REFRESH_SECONDS = 0.1


@contextmanager
def live_progress(epochs: int, done_epochs: int, samples: int) -> Iterator[Advance]:
    """Drawn from the training loop itself: a drawing thread would compete with the kernels'."""
    columns = (
        TextColumn("epoch {task.fields[epoch]}"),
        BarColumn(),
        TextColumn("loss {task.fields[loss]:.4f}  {task.fields[speed]:,.0f} samples/s"),
        TimeRemainingColumn(),
        TextColumn("left"),
    )
    console = Console(stderr=True)
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as progress:
        total = (epochs - done_epochs) * samples
        task = progress.add_task("", total=total, visible=False, epoch="", loss=0, speed=0)
        start = drawn = perf_counter()

        def advance(epoch: int, seen: int, loss: float) -> None:
            nonlocal drawn
            if (now := perf_counter()) - drawn >= REFRESH_SECONDS:
                completed = (epoch - 1 - done_epochs) * samples + seen
                speed, place = completed / (now - start), f"{epoch}/{epochs}"
                progress.update(task, completed=completed, epoch=place, loss=loss, speed=speed)
                progress.update(task, visible=True, refresh=True)
                drawn = now

        yield advance
