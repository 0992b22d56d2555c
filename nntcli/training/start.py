"""How a run starts or resumes.

1. `Start` locks the run's files and opens its weights: those of the saved run that it resumes, or
   else those of --weights or `pretrained`, or none.
2. `Start.open_data` opens the data sets, prepared as those weights expect.
3. The caller makes a session with `Start.weights`, which loads them.
4. `Start.begin` initializes what no file gave, and returns the run's `Checkpointer`.

Each step refuses as much as it can of what would fail later.
"""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nntcli.config.source import Notice, is_within
from nntcli.config.spec import ModelSpec
from nntcli.data.listener import Listener
from nntcli.data.preparation import Preparation
from nntcli.data.sets import Sets, open_sets
from nntcli.errors import InputError
from nntcli.ops.controls import CLOCK
from nntcli.training.checkpointer import Checkpointer, SavedRun, find_saved_run, targets_of
from nntcli.training.instance import Instance
from nntcli.training.model import Model
from nntcli.training.settings import DATA_KEYS, check_same, data_settings, model_settings
from nntcli.weights.atomic import FileLock, check_writable
from nntcli.weights.backups import restore_base_mark
from nntcli.weights.checkpoint import Progress
from nntcli.weights.loading import ADAPTER_SUFFIXES, WeightSource, find_weights
from nntcli.weights.saving import check_target
from nntcli.weights.store import WeightStore, open_weights
from nntcli.wording import listed, nearest

MAX_LISTED, MAX_LOADED = 8, 3


class TrainOptions(NamedTuple):
    """What a training run is told besides its model."""

    seed: int = 0
    shuffle: bool = True
    weights: Path | WeightStore | None = None
    save_path: Path | None = None
    resume_from: Path | None = None
    save_best_path: Path | None = None
    log_path: Path | None = None


class Start:
    def __init__(
        self, model: Model, options: TrainOptions, notice: Notice, files: ExitStack
    ) -> None:
        """Until `files` closes, no other run can write this run's files."""
        self._model, self.options, self._notice = model, options, notice
        self._targets = targets_of(model.spec, options.save_path, options.save_best_path)
        self._settings = model_settings(model.spec, options.seed, options.shuffle)
        fresh_layers = []
        if not isinstance(options.weights, WeightStore):  # a `Network` has already applied `fresh`
            fresh_layers = fresh_layers_of(model, has_weights=options.weights is not None)

        self.resumed: SavedRun | None = None
        if path := self._lock_files(files):
            self.resumed = find_saved_run(model.spec, path, self._targets.best)
        self.weights: WeightSource | None
        if self.resumed:
            self.weights = self._weights_to_resume(self.resumed)
            self.progress = self._progress_to_resume(self.resumed, self.weights)
            self._saved_preparation = self.resumed.last.preparation
        else:
            self.weights = first_weights(model, options.weights, fresh_layers)
            self.progress = Progress()
            self._saved_preparation = inherited_preparation(model, self.weights, fresh_layers)
        self.preparation = Preparation()
        """Of the run's data, once that is open."""
        self._base = self._find_base()

    def open_data(self, listener: Listener, files: ExitStack) -> Sets:
        model, spec = self._model, self._model.spec
        names, saved = ["train_set", *spec.scored_sets], self._saved_preparation
        sets = open_sets(spec, model.ports, names, saved, self.options.seed, listener, files)
        self.preparation = sets.preparation
        samples = sets.by_name["train_set"].count
        _check_batch_norm(model, samples)
        if self.resumed or any(self._targets):  # otherwise the data's checksums are not needed
            self._settings |= data_settings(sets.by_name)
        if self.resumed:
            check_same(self.resumed.last, self._settings)
            if not 0 <= self.progress.samples <= samples:
                cause = f"it is damaged: it stopped at sample {self.progress.samples} of {samples}"
                raise InputError(self.resumed.last.path, cause)
        return sets

    def begin(self, instance: Instance) -> Checkpointer:
        """The instance must have been made with `self.weights`."""
        checkpointer = Checkpointer(
            instance, self._targets, self._settings, self.preparation, self._base, self._notice
        )
        if self.resumed and self.weights:
            checkpointer.continue_run(self.resumed, self.weights)
        else:
            initialize_fresh(instance, self.weights, self.options.seed, self._notice)
        if not (self.resumed and self.weights and self.weights.has_state):
            instance.initialize_masters()
        return checkpointer

    def _lock_files(self, files: ExitStack) -> Path | None:
        """Returns the path of the run to resume, if there may be one."""
        options, inputs = self.options, self._model.spec.read_paths
        locks: dict[Path, FileLock] = {}
        for path in filter(None, (self._targets.best, self._targets.last)):
            check_target(path, [*inputs, *locks])
            locks[path] = FileLock(path, files)
            restore_base_mark(path)
        if options.log_path:
            weights = [p for p in (options.weights, options.resume_from) if isinstance(p, Path)]
            check_writable(options.log_path, [*inputs, *locks, *weights])
            FileLock(options.log_path, files)

        if old := options.resume_from:
            if not (old in locks and locks[old].is_outdated):
                return old
            self._notice(
                f"A new run was killed before it had replaced {old}; that run starts again."
            )
        for lock in locks.values():
            lock.mark_outdated()
        return None

    def _weights_to_resume(self, run: SavedRun) -> WeightSource:
        # First, since the errors of the weights or the data would hide that this is another model.
        check_same(run.last, self._settings, ignored=DATA_KEYS)
        outline = self._model.outline(with_state=True)
        source = find_weights(run.newest, outline)
        if outline.moments and source.progress.iteration and not source.has_state:
            path = run.last.path
            cause = f"it holds no state for this {outline.optimizer} optimizer, so it cannot resume"
            raise InputError(path, cause, f"Start a new run from it with --weights {path}.")
        if self.options.weights:
            self._notice(f"{self.options.weights} is not read: there is a run to resume.")
        return source

    def _progress_to_resume(self, run: SavedRun, source: WeightSource) -> Progress:
        if run.best or not source.progress.best_epoch:
            return source.progress
        if self._model.spec.keeps_best or self._targets.best:
            self._notice("The best epoch's file is gone, so only later epochs can be best.")
        return source.progress.without_best()

    def _find_base(self) -> WeightStore | None:
        """The file that saves can leave frozen weights to. The run may not write over it."""
        if not self.weights:
            return None
        store, base = self.weights.store, self.weights.base
        pretrained = self._model.spec.model.pretrained
        if not base and not self.resumed and pretrained and store.is_at(pretrained):
            base = store
        needed = [*store.shard_paths, *(base.paths if base else ())]
        for path in filter(None, self._targets):
            check_target(path, needed)
        if self.options.log_path:
            check_writable(self.options.log_path, needed)
        return base


def fresh_layers_of(model: Model, has_weights: bool) -> list[str]:
    """The layers that are not loaded. `has_weights` says whether --weights is given.

    A model's `fresh` applies only when it starts from its `pretrained`. It is ignored when
    --weights continues a fine-tuned model, unless it is given on the command line by itself.
    """
    keys, section = model.spec.model, model.spec.model_section
    names = [name for name, _ in keys.fresh]
    layers = {weight.name.partition(":")[0] for weight in model.graph.weights}
    for name in names:
        if not any(is_within(layer, name) for layer in layers):
            raise section.error("fresh", f"no layer '{name}' has weights", nearest(name, layers))
    if names and not (has_weights or keys.pretrained):
        hint = "Name them with --weights, or as `pretrained`."
        raise section.error("fresh", "there are no weights for the other layers", hint)
    if has_weights and keys.pretrained:
        typed = {key for key in ("fresh", "pretrained") if section.origin_of(key).is_command_line}
        return names if typed == {"fresh"} else []
    return names


def first_weights(
    model: Model, weights: Path | WeightStore | None, fresh_layers: list[str]
) -> WeightSource | None:
    """Those that a new run loads."""
    pretrained = model.spec.model.pretrained
    if isinstance(weights, WeightStore):
        store = weights
    elif weights:
        store = open_weights(weights, pretrained)
    elif pretrained:
        store = open_weights(pretrained)
    else:
        return None
    return find_weights(store, model.outline(), fresh_layers)


def inherited_preparation(
    model: Model, source: WeightSource | None, fresh_layers: list[str]
) -> Preparation | None:
    """Weights expect their inputs to be prepared as they were in training.

    With fresh layers the task is a new one, so only the inputs' scaling and resizing are inherited.
    """
    if not (source and (saved := source.store.preparation)):
        return None
    if not fresh_layers and (saved.classes or saved.table or saved.statistics):
        return replace(saved, split=None, held_out="")
    training = model.spec.data.get("train_set")
    if saved.table or (training and (training.states_scaling or training.keys.standardize)):
        return Preparation(resizing=saved.resizing) if saved.resizing else None
    return saved.of_inputs()


def initialize_fresh(
    instance: Instance, source: WeightSource | None, seed: int, notice: Notice
) -> None:
    """Initializes the weights of a new run that `source` does not supply, and says which."""
    instance.array(CLOCK)[:] = seed, 0
    instance.initialize_weights(source.fresh if source else None)
    if source and (source.fresh or source.unused):
        loaded = [w.name for w in instance.model.graph.weights if w.name in source.tensors]
        fresh = [name for name in source.fresh if not name.endswith(ADAPTER_SUFFIXES)]
        if adapters := (len(source.fresh) - len(fresh)) // len(ADAPTER_SUFFIXES):
            fresh.insert(0, f"{adapters:,} adapter(s)")
        notice(f"Loaded from {source.store.path}: {listed(loaded, MAX_LOADED) or 'nothing'}.")
        if fresh:
            notice(f"Started fresh: {listed(fresh, MAX_LISTED)}.")
        if source.unused:
            notice(f"Not loaded: {listed(source.unused, MAX_LISTED)}.")


def check_sets(spec: ModelSpec, notice: Notice) -> None:
    """Refuses a model that lacks a data set which training needs."""
    if "train_set" not in spec.data:
        hint = "Add a train_set section with a 'path', or use --set train_set.path=FILE."
        raise InputError(spec.path, "there is no training data", hint)
    if "valid_set" in spec.scored_sets:
        return
    for key in ("patience", "monitor"):
        if getattr(spec.model, key):
            hint = "Add a valid_set section, or `validation_split = 0.1`."
            raise spec.model_section.error(key, f"'{key}' needs a validation set", hint)
    if spec.model.save_best_path:
        notice(f"{spec.model.save_best_path} is not written: there is no validation set.")


def _check_batch_norm(model: Model, samples: int) -> None:
    """With one value in a channel, it would never learn its statistics. NNTrainer allows that."""
    batch = min(samples, model.spec.model.batch_size)
    if batch > 1 or not model.spec.model_section.dialect.is_strict:
        return
    for node in model.batch_norms:
        if node.input_shapes[0].size == node.weights["gamma"].view.size:
            cause = "cannot normalize a batch of one sample"
            hint = "Use a `batch_size` of 2 or more, `layer_normalization`, or `trainable = false`."
            raise node.section.error("type", cause, hint)
