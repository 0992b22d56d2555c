"""What an epoch reports, and the JSON Lines file that those reports go to."""

import json
import os
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import NamedTuple

from nntcli.config.source import Notice
from nntcli.errors import RunError
from nntcli.training.scoring import Score
from nntcli.weights.backups import keep_aside

LINE_START = b'{"epoch": '
MOST_LINE_BYTES = 2**12


class Epoch(NamedTuple):
    number: int
    train_loss: float
    seconds: float  # of the training pass with its data loading
    samples: int  # trained in that time; fewer than all, if the epoch was resumed
    valid: Score | None

    def fields(self) -> dict[str, float]:
        valid = self.valid.fields() if self.valid else {}
        own = {"epoch": self.number, "train_loss": self.train_loss, "seconds": self.seconds}
        return own | {f"valid_{key}": value for key, value in valid.items()}


class EpochLog:
    """An epoch is logged before it is saved, and resuming drops the lines of unsaved ones."""

    def __init__(self, path: Path, finished_epochs: int, notice: Notice) -> None:
        self._path = path
        if path.exists() and path.stat().st_size:
            if finished_epochs and (end := self._end_of(finished_epochs)) is not None:
                os.truncate(path, end)
            else:
                keep_aside(path, notice)
                path.resolve().unlink()
        self._append("")

    def add(self, epoch: Epoch) -> None:
        fields = {key: value if isfinite(value) else None for key, value in epoch.fields().items()}
        self._append(f"{json.dumps(fields)}\n")

    def _append(self, text: str) -> None:
        try:
            with self._path.open("a") as file:
                file.write(text)
        except OSError as error:
            raise RunError(self._path, f"cannot write it: {error.strerror}") from None

    def _end_of(self, epoch: int) -> int | None:
        """None if this is no log, or goes further than a kill can explain."""
        with self._path.open("rb") as file, suppress(ValueError):
            end = 0
            while (line := file.readline(MOST_LINE_BYTES)).endswith(b"\n"):
                if not line.startswith(LINE_START):
                    return None
                if (number := int(line[len(LINE_START) :].partition(b",")[0])) > epoch + 1:
                    return None
                end = file.tell() if number <= epoch else end
            return end if LINE_START.startswith(line[: len(LINE_START)]) else None
        return None
