"""What `train` shows while it runs: a line for each epoch, and on a terminal a progress bar."""

from dataclasses import dataclass
from math import inf
from time import perf_counter
from typing import Self

from nntcli.cli.display.styles import Fields
from nntcli.cli.output import REFRESH_SECONDS, Output
from nntcli.cli.reports.epoch_lines import EpochLines, speed_text
from nntcli.cli.reports.scores import loss_text
from nntcli.ops.controls import LEARNING_RATE
from nntcli.training.epoch_log import Epoch
from nntcli.training.session import Session
from nntcli.weights.checkpoint import Progress

FORWARD_SHARE = 1 / 3
"""Scoring a sample takes about this share of the time that training on it does."""


@dataclass
class TimeLeft:
    """Estimates the remaining time from this process's own speed, also in a resumed run.

    A `position` is the number of samples trained since the first epoch began, and `elapsed` is the
    number of seconds since this process began to train.
    """

    epochs: int
    samples: int  # in one epoch
    valid_samples: int  # scored after each epoch
    test_samples: int  # scored at the end
    first_position: int

    def __post_init__(self) -> None:
        self._finished_epochs, self._pause_seconds = 0, 0.0
        self._epoch_start = 0.0

    def finish_epoch(self, epoch: Epoch, elapsed: float) -> None:
        """Counts the time outside the training pass, for validation and saving, as a pause."""
        self._finished_epochs += 1
        self._pause_seconds += elapsed - self._epoch_start - epoch.seconds
        self._epoch_start = elapsed

    def samples_per_second(self, position: int, elapsed: float) -> float:
        return (position - self.first_position) / (elapsed - self._pause_seconds)

    def seconds(self, epoch: int, position: int, elapsed: float) -> float:
        """Returns the time left after a step of `epoch`, which is counted from 1."""
        per_sample = 1 / self.samples_per_second(position, elapsed)
        if self._finished_epochs:
            pause = self._pause_seconds / self._finished_epochs
        else:
            pause = FORWARD_SHARE * per_sample * self.valid_samples
        training = per_sample * (self.epochs * self.samples - position)
        testing = FORWARD_SHARE * per_sample * self.test_samples
        return training + pause * (self.epochs - epoch + 1) + testing


def clock_text(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


class RunProgress:
    """Shows the progress of a run. Between redraws, a step costs only one clock read."""

    def __init__(self, output: Output, session: Session, before: Progress) -> None:
        self._output, self._spec = output, session.model.spec
        self._learning_rate = session.array(LEARNING_RATE)
        self._epochs, self._samples = self._spec.model.epochs, session.passes["train_set"].samples
        sizes = {name: session.passes[name].samples for name in self._spec.scored_sets}
        self._time_left = TimeLeft(
            self._epochs,
            self._samples,
            valid_samples=sizes.get("valid_set", 0),
            test_samples=sizes.get("test_set", sizes.get("valid_set", 0)),
            first_position=before.epoch * self._samples + min(before.samples, self._samples),
        )
        self._epoch_lines = EpochLines(output, self._epochs)
        self._epoch = before.epoch + 1
        self._validation_start: float | None = None
        self._pending_lines: list[Fields] = []
        self._start = self._epoch_start = perf_counter()
        self._redraw_time = self._start + REFRESH_SECONDS if output.shows_status else inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._print_pending_lines()
        self._output.clear_status()

    def advance(self, epoch: int, seen: int, loss: float) -> None:
        if (now := perf_counter()) >= self._redraw_time:
            self._draw_training(epoch, seen, loss, now - self._start)

    def validating(self, share: float) -> None:
        now = perf_counter()
        if self._validation_start is None:
            self._validation_start = now
        if now >= self._redraw_time:
            self._draw_validation(share, self._validation_start, now)

    def finish_epoch(self, epoch: Epoch, is_best: bool) -> None:
        self._epoch, self._validation_start = epoch.number + 1, None
        if self._output.is_quiet:
            return
        now = perf_counter()
        is_short, self._epoch_start = now - self._epoch_start < REFRESH_SECONDS, now
        self._time_left.finish_epoch(epoch, now - self._start)
        self._pending_lines += self._epoch_lines.of(epoch, is_best)
        # The lines of short epochs wait for the next redraw, or the bar would flicker.
        if self._output.is_plain or not is_short:
            self._print_pending_lines()
        if self._output.shows_status and not is_short:
            self._redraw_time = now

    def _print_pending_lines(self) -> None:
        lines, self._pending_lines = self._pending_lines, []
        self._output.fields(*lines)

    def _draw_training(self, epoch: int, seen: int, loss: float, elapsed: float) -> None:
        position = (epoch - 1) * self._samples + seen
        fields = [
            self._left_text(self._time_left.seconds(epoch, position, elapsed)),
            f"lr {self._learning_rate[0]:.3g}",
            f"loss {loss_text(loss)}",
            f"{speed_text(self._time_left.samples_per_second(position, elapsed))} samples/s",
        ]
        self._draw(fields, position)

    def _draw_validation(self, share: float, start: float, now: float) -> None:
        position, fields = self._epoch * self._samples, [f"validating {share:.0%}"]
        # A run that resumes with its validation has not measured its speed yet.
        if position > self._time_left.first_position:
            at_start = self._time_left.seconds(self._epoch, position, start - self._start)
            fields.insert(0, self._left_text(max(at_start - (now - start), 0)))
        self._draw(fields, position)

    def _left_text(self, seconds: float) -> str:
        left = f"{clock_text(seconds)} left"
        return f"up to {left}" if self._spec.model.patience else left

    def _draw(self, fields: list[str], position: int) -> None:
        self._redraw_time = perf_counter() + REFRESH_SECONDS
        self._print_pending_lines()
        share = position / (self._epochs * self._samples)
        self._output.status([f"epoch {self._epoch}/{self._epochs}", *fields], share)
