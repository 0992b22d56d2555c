"""How a run is saved: which files hold its last and its best epoch, and when each is written.

The best epoch is saved before the last, whose file names it. A best file is trusted only if it
agrees with the last one, since a kill or another run may have come between them.
"""

import json
from contextlib import suppress
from dataclasses import replace
from math import isfinite, nan
from pathlib import Path
from typing import NamedTuple

from nntcli.config.source import Notice
from nntcli.config.spec import ModelSpec
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from nntcli.training.instance import Instance
from nntcli.training.settings import Settings
from nntcli.weights.checkpoint import Checkpoint, Progress
from nntcli.weights.loading import WeightSource, find_own_weights
from nntcli.weights.safetensors import BASE_FILE_KEY
from nntcli.weights.saving import Base, relative_name, save_temporary, save_weights
from nntcli.weights.store import WeightStore, open_weights

BEST_FILE_KEY = "best_file"
MIN_BASE_SHARE = 0.25
"""A save leaves frozen weights to its base only if they are this share of all weights or more."""


class Targets(NamedTuple):
    """Where a run writes its last and its best epoch."""

    last: Path | None
    best: Path | None


def targets_of(spec: ModelSpec, path: Path | None, best_path: Path | None) -> Targets:
    """Without a `best_path`, the best epoch is saved as `path`, and the last one beside it."""
    if path and spec.keeps_best and not best_path:
        return Targets(last=_last_beside(path), best=path)
    return Targets(path, best_path if "valid_set" in spec.scored_sets else None)


def _last_beside(path: Path) -> Path:
    return path.with_suffix(f".last{path.suffix}")


class SavedRun(NamedTuple):
    last: WeightStore
    best: WeightStore | None

    @property
    def newest(self) -> WeightStore:
        """The best file is ahead of the last if the run was killed between writing the two."""
        if self.best and self.best.progress.epoch > self.last.progress.epoch:
            return self.best
        return self.last


def find_saved_run(spec: ModelSpec, path: Path, best_path: Path | None) -> SavedRun | None:
    """The files of the run that was saved as `path`, if there is one to resume."""
    last, best = None, None
    if _last_beside(path).exists():
        last = open_weights(_last_beside(path), spec.model.pretrained)
        best = _find_best(last, path)
    if not (last and best and best.path == path):
        if not path.exists():
            return None
        last = open_weights(path, spec.model.pretrained)
        best = _find_best(last, best_path)
    return SavedRun(last, best if spec.keeps_best or best_path else None)


def open_result(spec: ModelSpec, notice: Notice) -> WeightStore:
    """The weights that the model's saved run ended with: its best epoch, or else its last."""
    last = open_weights(spec.save_path, spec.model.pretrained)
    if not (named := _named_best(last)):
        return last
    if best := _find_best(last, spec.model.save_best_path):
        return best
    notice(f"{named} no longer has this run's best epoch, so the last is used, from {last.path}.")
    return last


def _find_best(last: WeightStore, expected: Path | None) -> WeightStore | None:
    """Looks at the `expected` path, and then at the one that the last file names."""
    for path in filter(None, (expected, _named_best(last))):
        with suppress(InputError):  # missing or damaged
            candidate = open_weights(path, last.pretrained)
            if _is_best_of(candidate, last):
                return candidate
    return None


def _named_best(last: WeightStore) -> Path | None:
    name = last.metadata.get(BEST_FILE_KEY)
    return last.path.parent / name if name else None


def _is_best_of(candidate: WeightStore, last: WeightStore) -> bool:
    if not candidate.settings or candidate.settings != last.settings:
        return False
    found, known = candidate.progress, last.progress
    if found.best_epoch == found.epoch == known.epoch + 1:  # killed between the two saves
        return True
    if known.best_epoch:
        is_at_best = found.epoch == known.best_epoch and not found.samples
    else:  # no epoch has been validated, so the latest weights stand in for the best
        is_at_best = found.epoch == known.epoch
    return is_at_best and found.best_loss == known.best_loss


class Result(NamedTuple):
    """The weights that a run ends with: its best epoch if it keeps that, or else its last."""

    path: Path | None
    epoch: int
    train_loss: float


class Checkpointer:
    def __init__(
        self,
        instance: Instance,
        targets: Targets,
        settings: Settings,
        preparation: Preparation,
        base: WeightStore | None,
        notice: Notice,
    ) -> None:
        """Frozen weights that came from `base` are left out of the saves."""
        self._instance, self._targets, self._notice = instance, targets, notice
        self._settings, self._preparation = settings, preparation
        self._base = _worthwhile_base(instance, base) if base else None
        self.keeps_best = instance.model.spec.keeps_best or bool(targets.best)
        self.last: Path | None = None
        """This run's latest save, once there is one."""
        self.best: Path | None = None
        self._temporary_best: WeightStore | None = None
        self._saved: Progress | None = None

    def continue_run(self, run: SavedRun, source: WeightSource) -> None:
        """Takes over the files of a resumed run, so that they are replaced without a backup."""
        self.best = run.best.path if run.best else None
        if not source.progress.iteration:  # weights alone, which no run has saved
            return
        self.last = run.last.path
        if source.store.path == self._targets.last and not source.store.is_half_saved:
            self._saved = source.progress

    def save(self, progress: Progress) -> None:
        if progress == self._saved:
            return
        last, best = self._targets
        is_best = progress.best_epoch == progress.epoch and not progress.samples
        # Until an epoch has been validated, the latest weights stand in for the best.
        if best and (is_best or not progress.best_epoch):
            self._write(best, self.best, progress, {})
            self.best = best
        elif self.keeps_best and is_best:
            # In a file, since a copy in memory could exceed the budget.
            weights = self._instance.checkpoint(with_state=False)
            changed = weights.without(self._instance.frozen)
            self._temporary_best = save_temporary(changed, progress)
        if last:
            notes = {BEST_FILE_KEY: relative_name(self.best, last.parent)} if self.best else {}
            self._write(last, self.last, progress, notes)
            self.last = last
        self._saved = progress
        if self.best and self._base and not self._base.store.is_still_at_path():
            self._base = None
            self._make_whole(self.best)

    def load_result(self, progress: Progress) -> Result:
        """Loads the final weights from their file, if any, so that scores agree with `infer`."""
        path, store = None, self._temporary_best
        if not store:
            path = self.best or (self.last if self._targets.last else None)
            store = open_weights(path) if path else None
        if store:
            self._instance.load_weights(find_own_weights(store, self._instance.model.outline()))
            if self._temporary_best or self.best:
                progress = store.progress
        loss = progress.train_loss if isfinite(progress.train_loss) else nan
        return Result(path, progress.epoch, loss)

    def _write(
        self, path: Path, previous: Path | None, progress: Progress, notes: dict[str, str]
    ) -> None:
        """`previous` is where this run last wrote that kind of save. Other files are backed up."""
        is_own = previous is not None and previous.resolve() == path.resolve()
        save_weights(path, self._checkpoint(notes), progress, self._notice, not is_own, self._base)

    def _make_whole(self, path: Path) -> None:
        """Adds the frozen weights to an earlier save whose base is gone. The run still has them."""
        store = open_weights(path)
        if BASE_FILE_KEY in store.metadata:
            current = self._checkpoint({})
            whole = find_own_weights(store, current).reader(current)
            save_weights(path, whole, store.progress, self._notice, with_backup=False)

    def _checkpoint(self, notes: dict[str, str]) -> Checkpoint:
        if self._settings:
            notes = notes | {"settings": json.dumps(self._settings)}
        checkpoint = self._instance.checkpoint(with_state=True)
        return replace(checkpoint, preparation=self._preparation.to_json(), notes=notes)


def _worthwhile_base(instance: Instance, store: WeightStore) -> Base | None:
    if store.is_bin:  # where a weight is in it depends on the whole model, which may change
        return None
    names = [name for name, stored in instance.frozen.items() if stored.file in store.files]
    sizes = {weight.name: weight.view.size for weight in instance.model.graph.weights}
    if sum(sizes[name] for name in names) < MIN_BASE_SHARE * sum(sizes.values()):
        return None
    return Base(store, names)
