"""How long a training run still has to go."""

from dataclasses import dataclass

from nntcli.training.epoch_log import Epoch

FORWARD_SHARE = 1 / 3
"""Scoring a sample takes about this share of the time that training on it does."""


@dataclass
class TimeLeft:
    """Estimates from this process's own pace, so what a resumed run did before does not count.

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
        """Whatever was not the training pass was a pause, for validation and saving."""
        self._finished_epochs += 1
        self._pause_seconds += elapsed - self._epoch_start - epoch.seconds
        self._epoch_start = elapsed

    def samples_per_second(self, position: int, elapsed: float) -> float:
        return (position - self.first_position) / (elapsed - self._pause_seconds)

    def seconds(self, epoch: int, position: int, elapsed: float) -> float:
        """After a step of that epoch, counted from 1."""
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
