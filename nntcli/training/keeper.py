"""Saves a run as it goes, and brings it back."""

import json
from dataclasses import replace
from math import inf, isfinite, nan
from pathlib import Path
from typing import IO, NamedTuple

from nntcli.config.source import Notice
from nntcli.errors import InputError, RunError
from nntcli.training.options import TrainOptions
from nntcli.training.run_files import best_of, naming_best, targets_of
from nntcli.training.session import Session
from nntcli.weights.checkpoint import Progress
from nntcli.weights.safetensors import SafetensorsReader, write_safetensors
from nntcli.weights.saving import Loaded, load_weights, read_header, save_weights


class Result(NamedTuple):
    """The weights that stand for a run: its best epoch's if it keeps those, else its last."""

    path: Path | None
    epoch: int
    train_loss: float


class Keeper:
    def __init__(self, session: Session, options: TrainOptions, notice: Notice) -> None:
        self._session, self._options, self._notice = session, options, notice
        self._targets = targets_of(session.model.spec, options)
        self.keeps_best = session.model.spec.keeps_best or bool(self._targets.best)
        self.last: Path | None = None
        """Where the run's last save is, once there is one."""
        self.best: Path | None = None
        self._unsaved_best: IO[bytes] | None = None
        self._saved: Progress | None = None

    def resume(self, path: Path, monitored: str) -> Loaded:
        self.last = source = path
        header = read_header(path)
        if self.keeps_best and (best := best_of(path, self._targets.best)):
            self.best, best_header = best, read_header(best)
            if best_header.progress.epoch > header.progress.epoch:
                source, header = best, best_header
        checkpoint = self._session.checkpoint(with_state=True)
        progress, has_state = load_weights(source, checkpoint)
        if checkpoint.moments and not has_state and progress.iteration:
            cause = (
                f"it holds no state for this {checkpoint.optimizer} optimizer, so it cannot resume"
            )
            raise InputError(path, cause, f"Start a new run from it with --weights {path}.")
        data, batch = self._session.passes["train_set"], self._session.model.spec.model.batch_size
        if progress.samples != data.samples and progress.samples not in range(
            0, data.samples, batch
        ):
            raise InputError(path, "it stopped at a sample where no batch of this run ends")
        if isfinite(progress.best_loss):
            progress = self._with_best(progress, monitored)
        if not progress.iteration:  # bare weights, which are not this run's to replace
            self.last = None
        elif source == self._targets.last and not header.is_ahead:
            self._saved = progress
        return Loaded(progress, has_state)

    def _with_best(self, progress: Progress, monitored: str) -> Progress:
        if not self.best:
            if self.keeps_best:
                self._notice("The best epoch's file is gone, so only later epochs can be best.")
            return progress.without_best()
        if progress.best_epoch:
            return progress
        # Older files note only the best accuracy and loss.
        known = {"accuracy": progress.best_accuracy, "loss": -progress.best_loss}
        epoch = read_header(self.best).progress.epoch
        return progress._replace(best_epoch=epoch, best_score=known.get(monitored, -inf))

    def save(self, progress: Progress) -> None:
        """Until an epoch has been validated, the latest weights stand in for the best."""
        if progress == self._saved:
            return
        is_best = progress.best_epoch == progress.epoch and not progress.samples
        last, best = self._targets
        if best and (is_best or not progress.best_epoch):
            self._write(best, progress)
            self.best = best
        elif self.keeps_best and is_best:
            self._set_best_aside(progress)
        if last:
            self._write(last, progress, **naming_best(self.best, last))
            self.last = last
        self._saved = progress

    def load_result(self, progress: Progress) -> Result:
        """Just as `infer` will: from its file, if it has one."""
        checkpoint, path = self._session.checkpoint(with_state=False), None
        if self._unsaved_best:
            self._unsaved_best.seek(0)
            contents = SafetensorsReader(self._unsaved_best).contents(checkpoint)
            contents.read_into(checkpoint)
            progress = contents.progress
        elif path := self.best or (self._targets.last and self.last):
            load_weights(path, checkpoint)
            progress = read_header(path).progress if self.best else progress
        loss = progress.train_loss if isfinite(progress.train_loss) else nan
        return Result(path, progress.epoch, loss)

    def _write(self, path: Path, progress: Progress, **notes: str) -> None:
        if self._options.settings:
            notes["settings"] = json.dumps(self._options.settings)
        checkpoint = replace(
            self._session.checkpoint(with_state=True),
            preparation=self._options.preparation.to_json(),
            notes=notes,
        )
        own = self.best if path == self._targets.best else self.last
        is_own = own is not None and own.resolve() == path.resolve()
        save_weights(path, checkpoint, progress, keeping=None if is_own else self._notice)

    def _set_best_aside(self, progress: Progress) -> None:
        """In a file without a name, since a copy in memory could break the budget."""
        import tempfile
        import weakref

        try:
            if not self._unsaved_best:
                self._unsaved_best = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._unsaved_best.raw.close)
            self._unsaved_best.seek(0)
            write_safetensors(self._unsaved_best, self._session.checkpoint(False), progress)
            self._unsaved_best.flush()
        except OSError as error:
            cause = f"cannot set the best weights aside: {error.strerror}"
            raise RunError("", cause, "Set TMPDIR to a folder with room.") from None
