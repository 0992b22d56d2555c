"""The live line under a training run, on a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from nntcli.cli.output import REFRESH_SECONDS, Output, bar
from nntcli.formats.checkpoint import Progress
from nntcli.training.trainer import Advance


@contextmanager
def live_progress(output: Output, epochs: int, samples: int, before: Progress) -> Iterator[Advance]:
    """Drawn from the training loop itself: a drawing thread would compete with the kernels'."""
    skipped = before.epoch * samples + before.samples
    total, start = epochs * samples - skipped, perf_counter()
    drawn = start

    def advance(epoch: int, seen: int, loss: float) -> None:
        nonlocal drawn
        if (now := perf_counter()) - drawn >= REFRESH_SECONDS:
            done, drawn = (epoch - 1) * samples + seen - skipped, now
            speed = done / (now - start)
            minutes, seconds = divmod(round((total - done) / speed), 60)
            output.status(
                f"epoch {epoch}/{epochs}  loss {loss:.4f}  {speed:,.0f} samples/s  "
                f"{minutes}:{seconds:02} left  {bar(done / total)}"
            )

    try:
        yield advance
    finally:
        output.status("")
