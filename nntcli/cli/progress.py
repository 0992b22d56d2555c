"""The live line under a training run, on a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from nntcli.cli.output import REFRESH_SECONDS, Output, bar
from nntcli.training.trainer import Advance


@contextmanager
def live_progress(output: Output, epochs: int, done_epochs: int, samples: int) -> Iterator[Advance]:
    """Drawn from the training loop itself: a drawing thread would compete with the kernels'."""
    total, start = (epochs - done_epochs) * samples, perf_counter()
    drawn = start

    def advance(epoch: int, seen: int, loss: float) -> None:
        nonlocal drawn
        if (now := perf_counter()) - drawn >= REFRESH_SECONDS:
            done, drawn = (epoch - 1 - done_epochs) * samples + seen, now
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
