"""The epoch loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from nntcli.config.source import Notice
from nntcli.errors import InputError, RunError
from nntcli.formats.checkpoint import Counters
from nntcli.formats.weight_files import load_weights, save_weights, set_aside
from nntcli.training.scoring import Score, score
from nntcli.training.session import Session

Advance = Callable[[int, int, float], None]
"""Is told after each step: the epoch, its samples so far, and their mean loss."""


@dataclass(frozen=True)
class TrainOptions:
    seed: int = 0
    shuffle: bool = True
    weights: Path | None = None
    save_path: Path | None = None
    resume_from: Path | None = None


class Epoch(NamedTuple):
    number: int
    train_loss: float
    seconds: float  # of the training pass with its data loading
    valid: Score | None


class Trainer:
    def __init__(self, session: Session, options: TrainOptions, notice: Notice) -> None:
        self._session, self._options, self._notice = session, options, notice
        self.counters = Counters()
        self._has_saved = False
        if options.resume_from and options.resume_from.exists():
            self._resume(options.resume_from)
        elif options.weights:
            load_weights(options.weights, session.checkpoint(with_moments=False))
        else:
            session.initialize_weights(options.seed)

    def epochs(self, advance: Advance = lambda *progress: None) -> Iterator[Epoch]:
        """Trains, validates and saves each epoch that is left."""
        session = self._session
        while self.counters.epoch < session.model.spec.model.epochs:
            start = perf_counter()
            loss = self._train_epoch(advance)
            seconds = perf_counter() - start
            valid = score(session, "valid_set") if "valid_set" in session.passes else None
            if valid and not isfinite(valid.loss):
                raise self._diverged(f"the validation loss is {valid.loss}")
            self._save()
            yield Epoch(self.counters.epoch, loss, seconds, valid)

    def _train_epoch(self, advance: Advance) -> float:
        model, options = self._session.model, self._options
        clock, loss = map(self._session.array, model.controls)
        coefficients = self._session.array(model.optimizer.coefficients)
        epoch, iteration = self.counters.epoch + 1, self.counters.iteration
        total, samples, clock[0] = 0.0, 0, options.seed
        order = (options.seed, epoch) if options.shuffle else None
        for batch in self._session.passes["train_set"].batches(order):
            clock[1], loss[0] = iteration, 0
            coefficients[:] = model.optimizer.coefficients_at(iteration)
            batch.program.run()
            iteration, samples = iteration + 1, samples + batch.size
            total += float(loss[0]) * batch.size
            if not isfinite(total):
                raise self._diverged(f"the loss is {total} at step {iteration}, in epoch {epoch}")
            advance(epoch, samples, total / samples)
        self.counters = Counters(epoch, iteration)
        return total / samples

    def _resume(self, path: Path) -> None:
        checkpoint = self._session.checkpoint(with_moments=True)
        self.counters, has_moments = load_weights(path, checkpoint)
        self._has_saved = path == self._options.save_path
        if checkpoint.moments and not has_moments and self.counters.iteration:
            cause = (
                f"it holds no state for this {checkpoint.optimizer} optimizer, so it cannot resume"
            )
            raise InputError(path, cause, f"Start a new run from it with --weights {path}.")
        epochs = self._session.model.spec.model.epochs
        if self.counters.epoch >= epochs:
            self._notice(f"{path} has finished its {epochs} epochs; raise --epochs to go on.")
        else:
            self._notice(f"Resuming {path} after epoch {self.counters.epoch}.")

    def _save(self) -> None:
        if not (path := self._options.save_path):
            return

        def keep_earlier_run() -> None:
            if not self._has_saved and path.exists():
                self._notice(f"The earlier {path} is now {set_aside(path)}.")

        save_weights(
            path, self._session.checkpoint(with_moments=True), self.counters, keep_earlier_run
        )
        self._has_saved = True

    def _diverged(self, cause: str) -> RunError:
        kept = f" {self._options.save_path} has the last good epoch." if self._has_saved else ""
        hint = f"Try a lower learning rate, or scale the inputs with `scale` or `std`.{kept}"
        return RunError("", f"training diverged: {cause}", hint)
