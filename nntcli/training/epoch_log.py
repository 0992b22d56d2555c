"""What an epoch reports, and the JSON Lines file that those reports go to."""

import json
import os
import re
from math import isfinite
from pathlib import Path
from typing import NamedTuple

from nntcli.config.source import Notice
from nntcli.errors import RunError
from nntcli.training.scoring import Score
from nntcli.weights.backups import back_up

LINE_START = b'{"epoch": '
MAX_LINE_BYTES = 2**12


class Epoch(NamedTuple):
    number: int
    train_loss: float
    seconds: float  # of the training pass, including the loading of its data
    samples: int  # trained in that time; fewer than all, if the epoch was resumed
    valid: Score | None

    def fields(self) -> dict[str, float]:
        valid = self.valid.fields() if self.valid else {}
        own = {"epoch": self.number, "train_loss": self.train_loss, "seconds": self.seconds}
        return own | {f"valid_{key}": value for key, value in valid.items()}


class EpochLog:
    """An epoch is logged before it is saved, so resuming drops the line of an unsaved epoch."""

    def __init__(self, path: Path, finished_epochs: int, notice: Notice) -> None:
        self._path = path
        if path.exists() and path.stat().st_size:
            if finished_epochs and (end := self._end_of(finished_epochs)) is not None:
                os.truncate(path, end)
            else:
                back_up(path, notice)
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
        """Where that epoch's line ends. None if this is no log, or the log of a longer run."""
        end = 0
        with self._path.open("rb") as file:
            while (line := file.readline(MAX_LINE_BYTES)).endswith(b"\n"):
                match = re.match(re.escape(LINE_START) + rb"(\d+),", line)
                if not match or int(match[1]) > epoch + 1:
                    return None
                if int(match[1]) <= epoch:
                    end = file.tell()
        # A kill may have cut the last line short.
        return end if LINE_START.startswith(line[: len(LINE_START)]) else None
