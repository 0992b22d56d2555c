"""The epoch loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import isfinite
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from nntcli.config.source import Notice
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError, RunError
from nntcli.formats.checkpoint import Progress
from nntcli.formats.weight_files import load_weights, save_weights
from nntcli.graph.updates import scales_loss
from nntcli.ops.controls import CLOCK, GRADIENT_NORM, LOSS, LOSS_SCALE
from nntcli.training.instance import BoundStep
from nntcli.training.loss_scale import LossScale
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
    save_best_path: Path | None = None
    preparation: Preparation = field(default_factory=Preparation)


class Epoch(NamedTuple):
    number: int
    train_loss: float
    seconds: float  # of the training pass with its data loading
    valid: Score | None


class Trainer:
    def __init__(self, session: Session, options: TrainOptions, notice: Notice) -> None:
        self._session, self._options, self._notice = session, options, notice
        self._keys = session.model.spec.model
        self.progress = Progress()
        self._own_files: set[Path] = set()  # that hold this run, and so may be replaced
        has_masters = False
        if options.resume_from and options.resume_from.exists():
            has_masters = self._resume(options.resume_from)
        elif options.weights:
            load_weights(options.weights, session.checkpoint(with_state=False))
        else:
            session.array(CLOCK)[:] = options.seed, 0
            session.run_once(session.model.initializers)
        if not has_masters:
            session.run_once(session.model.optimizer.master_initializers)
        self._loss_scale = None
        if scales_loss(session.model.graph):
            value = self.progress.loss_scale or self._keys.loss_scale
            self._loss_scale = LossScale(value, self.progress.steps_at_scale)

    def epochs(self, advance: Advance = lambda *progress: None) -> Iterator[Epoch]:
        """Trains, validates and saves each epoch that is left."""
        session = self._session
        while self.progress.epoch < self._keys.epochs:
            start = perf_counter()
            loss = self._train_epoch(advance)
            seconds = perf_counter() - start
            valid = score(session, "valid_set") if "valid_set" in session.passes else None
            if valid and not isfinite(valid.loss):
                raise self._diverged(f"the validation loss is {valid.loss}")
            if valid and self._options.save_best_path:
                self._save_if_best(self._options.save_best_path, valid)
            if self._options.save_path:
                self._save(self._options.save_path)
            yield Epoch(self.progress.epoch, loss, seconds, valid)

    def _train_epoch(self, advance: Advance) -> float:
        optimizer, seed, data = (
            self._session.model.optimizer,
            self._options.seed,
            self._session.passes["train_set"],
        )
        clock, loss, coefficients = map(self._session.array, (CLOCK, LOSS, optimizer.coefficients))
        epoch, iteration = self.progress.epoch + 1, self.progress.iteration
        total, samples, clock[0] = 0.0, 0, seed
        for batch in data.batches((seed, epoch) if self._options.shuffle else None):
            clock[1], loss[0], coefficients[:] = iteration, 0, optimizer.coefficients_at(iteration)
            if self._loss_scale:
                self._run_scaled(batch, self._loss_scale)
            else:
                batch.run()
            iteration, samples = iteration + 1, samples + batch.size
            total += float(loss[0]) * batch.size
            if not isfinite(total):
                raise self._diverged(f"the loss is {total} at step {iteration}, in epoch {epoch}")
            advance(epoch, samples, total / samples)
        self.progress = self.progress._replace(epoch=epoch, iteration=iteration)
        if scale := self._loss_scale:
            self.progress = self.progress._replace(
                loss_scale=scale.value, steps_at_scale=scale.good_steps
            )
        return total / samples

    def _run_scaled(self, batch: BoundStep, scale: LossScale) -> None:
        """A step that overflows has changed nothing, and is redone with half the scale."""
        loss, value, norm = map(self._session.array, (LOSS, LOSS_SCALE, GRADIENT_NORM))
        while True:
            loss[0], value[0] = 0, scale.value
            batch.run()
            if isfinite(norm[0]):
                return scale.accept()
            if not scale.lower():
                raise self._diverged("float16 overflows even without a loss scale")
            self._session.passes["train_set"].loader.load(batch.size)

    def _resume(self, path: Path) -> bool:
        """Returns whether the file had the optimizer's state."""
        checkpoint = self._session.checkpoint(with_state=True)
        self.progress, has_state = load_weights(path, checkpoint)
        if checkpoint.moments and not has_state and self.progress.iteration:
            cause = (
                f"it holds no state for this {checkpoint.optimizer} optimizer, so it cannot resume"
            )
            raise InputError(path, cause, f"Start a new run from it with --weights {path}.")
        if self.progress.epoch:
            self._own_files = {each for each in (path, self._options.save_best_path) if each}
        if self._options.weights:
            self._notice(f"{self._options.weights} is not read: there is a run to resume.")
        if self.progress.epoch >= self._keys.epochs:
            self._notice(
                f"{path} has finished its {self._keys.epochs} epochs; raise --epochs to go on."
            )
        else:
            self._notice(f"Resuming {path} after epoch {self.progress.epoch}.")
        return has_state

    def _save_if_best(self, path: Path, valid: Score) -> None:
        accuracy = valid.accuracy or 0.0
        if (accuracy, -valid.loss) > (self.progress.best_accuracy, -self.progress.best_loss):
            self.progress = self.progress._replace(best_accuracy=accuracy, best_loss=valid.loss)
            self._save(path)

    def _save(self, path: Path) -> None:
        preparation = self._options.preparation.to_json()
        checkpoint = replace(self._session.checkpoint(with_state=True), preparation=preparation)
        kept = save_weights(
            path, checkpoint, self.progress, keep_earlier=path not in self._own_files
        )
        self._own_files.add(path)
        if kept:
            self._notice(f"The earlier {path} is kept as {kept}.")

    def _diverged(self, cause: str) -> RunError:
        path = self._options.save_path
        kept = f" {path} has the last good epoch." if path in self._own_files else ""
        hint = f"Try a lower learning rate, or scale the inputs with `scale` or `std`.{kept}"
        return RunError("", f"training diverged: {cause}", hint)
