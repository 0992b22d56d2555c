"""The epoch loop."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf, isfinite
from pathlib import Path
from time import perf_counter

from nntcli.config.source import Notice
from nntcli.data.loader import ShuffledBy
from nntcli.errors import RunError
from nntcli.graph.updates import scales_loss
from nntcli.ops.bookkeeping import StepOutcome
from nntcli.ops.controls import CLOCK, LOSS_SCALE, STEP_OUTCOME, STEPS_AT_SCALE
from nntcli.training.checkpointer import Result
from nntcli.training.epoch_log import Epoch, EpochLog
from nntcli.training.instance import BoundStep
from nntcli.training.metrics import Metrics
from nntcli.training.scoring import Score, loss_reader, score
from nntcli.training.session import Session
from nntcli.training.start import Start

Advance = Callable[[int, int, float], None]
"""Called after each step with the epoch, its samples so far, and their mean loss."""

Validating = Callable[[float], None]
"""Called after each validation batch with the share that is done, from 0 to 1."""


class _StopError(Exception):
    """Leaves the training loops after a request to stop. The run has been saved by then."""


class Trainer:
    def __init__(
        self,
        session: Session,
        start: Start,
        notice: Notice,
        should_stop: Callable[[], object] = lambda: False,
    ) -> None:
        """`should_stop` is called after every step, in validation too, so it must be quick."""
        self._session, self._options = session, start.options
        self._keys, self._should_stop = session.model.spec.model, should_stop
        self._monitor = Metrics(session.model, start.preparation, ["valid_set"]).monitored()
        self.checkpointer = start.begin(session)
        self.progress = start.progress
        self._save_time, self._saving_seconds = inf, 0.0
        if start.resumed:
            notice(self._resuming_text(start.resumed.last.path))
        self._scales_loss = scales_loss(session.model.graph)
        if self._scales_loss:
            session.array(LOSS_SCALE)[0] = self.progress.loss_scale or self._keys.loss_scale
            session.array(STEPS_AT_SCALE)[0] = self.progress.steps_at_scale
        if run_steps := session.model.optimizer.run_steps:
            orders = map(self._order_of, range(1, self._keys.epochs + 1))
            loader = session.passes["train_set"].loader
            session.array(run_steps)[0] = sum(map(loader.batch_count, orders))
        self._log: EpochLog | None = None
        if log_path := start.options.log_path:
            self._log = EpochLog(log_path, self.progress.epoch, notice)

    @property
    def is_out_of_patience(self) -> bool:
        patience, best_epoch = self._keys.patience, self.progress.best_epoch
        if not patience or not best_epoch:
            return False
        return self.progress.epoch - best_epoch >= patience

    @property
    def is_finished(self) -> bool:
        return self.progress.epoch >= self._keys.epochs or self.is_out_of_patience

    def epochs(
        self, advance: Advance = lambda *progress: None, validating: Validating = lambda share: None
    ) -> Iterator[Epoch]:
        """Trains, validates and saves each remaining epoch. If told to stop, it saves and ends."""
        self._save_time = perf_counter() + self._keys.save_every
        if self.checkpointer.last:
            self._save()  # writes only if a kill left the resumed save incomplete
        with suppress(_StopError):
            while not (self.is_finished or self._should_stop()):
                epoch = self._run_epoch(advance, validating)
                if self._log:
                    self._log.add(epoch)
                self._save()
                yield epoch

    def load_result(self) -> Result:
        """Loads the run's final weights into the session. Training cannot go on afterwards."""
        return self.checkpointer.load_result(self.progress)

    def _run_epoch(self, advance: Advance, validating: Validating) -> Epoch:
        def after_valid_batch(share: float) -> None:
            validating(share)
            self._save_or_stop_if_due()

        samples_before = self.progress.samples  # not 0 when resuming within an epoch
        self._saving_seconds = 0.0
        start = perf_counter()
        self._train(advance)
        seconds = perf_counter() - start - self._saving_seconds
        valid = None
        if "valid_set" in self._session.passes:
            valid = score(self._session, "valid_set", after_valid_batch)
            if not isfinite(valid.loss):
                raise self._diverged(f"the validation loss is {valid.loss}")
        number, samples = self.progress.epoch + 1, self.progress.samples
        loss = self.progress.loss_sum / samples
        self.progress = self.progress._replace(
            epoch=number, train_loss=loss, samples=0, loss_sum=0.0
        )
        if valid:
            if self.checkpointer.keeps_best:
                self._record_if_best(valid)
            valid = valid._replace(classes=None)  # callers keep every epoch, and these are large
        return Epoch(number, loss, seconds, samples - samples_before, valid)

    def _train(self, advance: Advance) -> None:
        """Trains the rest of the current epoch."""
        data = self._session.passes["train_set"]
        epoch, iteration = self.progress.epoch + 1, self.progress.iteration
        samples, loss_sum = self.progress.samples, self.progress.loss_sum
        batch_loss = loss_reader(self._session, "train_set")
        self._session.array(CLOCK)[:] = self._options.seed, iteration
        for batch in data.batches(self._order_of(epoch), samples):
            batch.run()
            if self._scales_loss:
                self._retry_after_overflow(batch)
            iteration, samples = iteration + 1, samples + batch.size
            loss_sum += batch_loss(batch.size)
            if not isfinite(loss_sum):
                cause = f"the loss is {loss_sum} at step {iteration}, in epoch {epoch}"
                raise self._diverged(cause)
            advance(epoch, samples, loss_sum / samples)
            if self._should_stop() or perf_counter() >= self._save_time:
                self._record_steps(iteration, samples, loss_sum)
                self._save_or_stop_if_due()
        self._record_steps(iteration, samples, loss_sum)

    def _order_of(self, epoch: int) -> ShuffledBy:
        return (self._options.seed, epoch) if self._options.shuffle else None

    def _retry_after_overflow(self, batch: BoundStep) -> None:
        """Repeats a step that overflowed, and so halved the loss scale and changed no weight.

        The batch is loaded again, because a step reuses the memory of its inputs.
        """
        outcome = self._session.array(STEP_OUTCOME)
        while outcome.item() == StepOutcome.RETRY:
            self._session.passes["train_set"].loader.load(batch.size)
            batch.run()
        if outcome.item() == StepOutcome.DIVERGED:
            raise self._diverged("float16 overflows even without a loss scale")

    def _record_steps(self, iteration: int, samples: int, loss_sum: float) -> None:
        self.progress = self.progress._replace(
            iteration=iteration, samples=samples, loss_sum=loss_sum
        )
        if self._scales_loss:
            self.progress = self.progress._replace(
                loss_scale=self._session.array(LOSS_SCALE).item(),
                steps_at_scale=self._session.array(STEPS_AT_SCALE).item(),
            )

    def _record_if_best(self, valid: Score) -> None:
        merit, known = self._monitor.merit(self._monitor.of(valid)), self.progress
        if (merit, -valid.loss) > (known.best_score, -known.best_loss):
            self.progress = known._replace(
                best_epoch=known.epoch,
                best_score=merit,
                best_loss=valid.loss,
                best_accuracy=valid.accuracy or 0.0,
            )

    def _save_or_stop_if_due(self) -> None:
        """Call it only between steps."""
        is_stopping = self._should_stop()
        if is_stopping or perf_counter() >= self._save_time:
            self._save()
        if is_stopping:
            raise _StopError

    def _save(self) -> None:
        start = perf_counter()
        self.checkpointer.save(self.progress)
        end = perf_counter()
        self._saving_seconds += end - start
        self._save_time = end + self._keys.save_every

    def _resuming_text(self, path: Path) -> str:
        if self.is_out_of_patience:
            return f"{path} has finished: it stopped early; raise `patience` to go on."
        if self.is_finished:
            return f"{path} has finished its {self.progress.epoch} epochs; raise --epochs to go on."
        return f"Resuming {path} {self.progress.position}."

    def _diverged(self, cause: str) -> RunError:
        hint = "Try a lower learning rate, or scale the inputs with `scale` or `std`."
        if self.checkpointer.last:
            hint += f" {self.checkpointer.last} has the last good weights."
        return RunError("", f"training diverged: {cause}", hint)
