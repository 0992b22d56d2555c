"""What a model that is exported for C programs begins with.

Training on the device is a new run, so it starts as `train --weights` would.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.api.weights import check_meaning, saved_preparation, saved_weights, with_adapter_opened
from nntcli.config.source import Notice
from nntcli.data.dataset import Dataset
from nntcli.data.listener import Listener
from nntcli.data.loader import Batching
from nntcli.data.preparation import Preparation
from nntcli.data.sets import open_sets, usual_preparation
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.graph.updates import scales_loss
from nntcli.ops.controls import CLOCK, LOSS_SCALE
from nntcli.ops.tensor import View
from nntcli.training.balancing import class_weights
from nntcli.training.model import Model
from nntcli.training.palettes import palette_values
from nntcli.training.rounded import InitialValues
from nntcli.training.start import first_weights, fresh_layers_of, inherited_preparation
from nntcli.weights.checkpoint import Checkpoint
from nntcli.weights.loading import WeightSource
from nntcli.weights.store import WeightStore
from nntcli.wording import listed

MAX_LISTED = 5

Constants = dict[View, NDArray[Any]]


class DeviceStart(NamedTuple):
    weights: WeightSource | None
    preparation: Preparation
    constants: Constants  # the first values of the controls

    def first_values(self, model: Model, engine: Engine) -> Checkpoint:
        """The weights of `self.weights`, and initial values for all others."""
        found = self.weights.unrounded(model.outline()).weights if self.weights else {}
        for weight in model.graph.weights:
            if not self.weights or weight.name in self.weights.fresh:
                found[weight.name] = InitialValues(engine, weight, self.constants[CLOCK])
        return Checkpoint(found)


def device_start(
    model: Model, weights: Path | WeightStore | None, seed: int, listener: Listener
) -> DeviceStart:
    spec, trains = model.spec, model.mode is Mode.TRAIN
    is_first_run = trains and weights is None and not spec.save_path.exists()
    fresh_layers: list[str] = []
    if is_first_run or (trains and weights is not None):
        source, fresh_layers = _weights_of_new_run(model, weights, listener.notice)
    else:
        source = saved_weights(model, weights, listener.notice)
    saved = saved_preparation(source)
    if fresh_layers:
        saved = inherited_preparation(model, source, fresh_layers)

    constants: Constants = {CLOCK: np.array([seed, 0])}
    if trains and scales_loss(model.graph):
        constants[LOSS_SCALE] = np.array([spec.model.loss_scale])
    needs_samples = trains and _check_training_set(model)
    # Trained weights keep their preparation, so that they predict as they did.
    prepares_anew = bool(fresh_layers) or (is_first_run and _first_run_needs_samples(model))
    if needs_samples or (prepares_anew and "train_set" in spec.data):
        with ExitStack() as files:
            sets = open_sets(spec, model.ports, ["train_set"], saved, seed, listener, files)
            constants |= _constants_from(model, sets.by_name["train_set"])
        if prepares_anew or not saved:
            saved = sets.preparation
    preparation = saved or usual_preparation(spec, model.for_predicting().ports, listener)
    constants.update(palette_values(model, preparation))
    return DeviceStart(source, preparation, constants)


def _weights_of_new_run(
    model: Model, weights: Path | WeightStore | None, notice: Notice
) -> tuple[WeightSource | None, list[str]]:
    """Those that are loaded, and the layers that start fresh."""
    weights = with_adapter_opened(weights, model, notice, is_new_run=True)
    fresh_layers = []
    if not isinstance(weights, WeightStore):  # a `Network` has already applied `fresh`
        fresh_layers = fresh_layers_of(model, has_weights=weights is not None)
    if source := first_weights(model, weights, fresh_layers):
        check_meaning(model, source.store)
    if not source or source.fresh:
        names = listed(source.fresh, MAX_LISTED) if source else "all weights"
        notice(f"These are untrained, and start as a new run would: {names}.")
    return source, fresh_layers


def _first_run_needs_samples(model: Model) -> bool:
    """Whether it may prepare them neither as `pretrained` says nor as `usual_preparation` does."""
    keys = model.spec.model
    return bool(keys.pretrained or keys.validation_split) and not keys.tokenizer


def _check_training_set(model: Model) -> bool:
    """Whether the steps depend on the training set. If so, the model must name one."""
    if model.graph.class_weights:
        need, instead = "`class_weight` needs the counts of its classes", "remove that key"
    elif model.optimizer.run_steps:
        need = "the learning rate's schedule needs the length of the run"
        instead = "give the schedule `decay_steps` and `warmup_steps`"
    else:
        return False
    if "train_set" not in model.spec.data:
        hint = f"Add a train_set like the device's data, or {instead}."
        raise InputError(model.spec.path, f"there is no training set, but {need}", hint)
    return True


def _constants_from(model: Model, dataset: Dataset) -> Constants:
    constants: Constants = dict(class_weights(model, dataset))
    if run_steps := model.optimizer.run_steps:
        keys = model.spec.model
        batches = Batching(dataset.count, keys.batch_size, bool(model.batch_norms)).count
        constants[run_steps] = np.array([keys.epochs * batches])
    return constants
