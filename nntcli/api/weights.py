"""A model's trained weights: which file has them, and what was saved with them."""

from contextlib import ExitStack
from pathlib import Path

from nntcli.config.source import Notice
from nntcli.data.listener import Listener
from nntcli.data.preparation import Preparation
from nntcli.data.sets import usual_preparation
from nntcli.errors import InputError
from nntcli.memory.pool import allocate_each
from nntcli.training.model import Model
from nntcli.training.run_files import result_of
from nntcli.training.settings import check_same_summaries
from nntcli.weights.checkpoint import Checkpoint
from nntcli.weights.nntrainer_bin import is_bin
from nntcli.weights.saving import companion_of, read_preparation
from nntcli.weights.transfer import find_weights
from nntcli.weights.values import ArrayValues


def saved_weights(model: Model, given: Path | None, notice: Notice) -> Path | None:
    """The trained weights; none only if the model has no weights."""
    path, spec = given, model.spec
    if not given and model.graph.weights:
        if not spec.save_path.exists():
            hint = "Run `nntcli train` first, or name a file with --weights."
            raise InputError(spec.save_path, "there are no trained weights", hint)
        path = result_of(spec.save_path, spec.model.save_best_path, notice)
    if path:
        check_meaning(model, path)
    return path


def check_meaning(model: Model, weights: Path) -> None:
    """Refuses weights that would load, but not predict as they did in training."""
    _check_label_units(model, weights)
    check_same_summaries(weights, model.graph)


def _check_label_units(model: Model, weights: Path) -> None:
    """A .bin by itself does not tell whether it has learnt standardized labels."""
    training = model.spec.data.get("train_set")
    is_asked = training and training.keys.standardize and training.keys.standardize_labels
    has_head = any(port.head and port.head.may_standardize for port in model.output_ports)
    if is_asked and has_head and is_bin(weights) and not read_preparation(weights):
        hint = (
            f"Put {companion_of(weights).name} beside it. If it has learnt the labels as they are, "
            "set `standardize_labels = false`."
        )
        raise InputError(weights, "the units of its predictions are not recorded", hint)


def preparation_of(model: Model, weights: Path | None, notice: Notice) -> Preparation:
    saved = read_preparation(weights) if weights else None
    return saved or usual_preparation(model.spec, model.ports, Listener(notice))


def read_weights(model: Model, path: Path | None) -> Checkpoint:
    """Into memory of their own."""
    memory = allocate_each(weight.view.tensor for weight in model.graph.weights)
    checkpoint = model.checkpoint(lambda view: ArrayValues(memory.array(view)), with_state=False)
    if path:
        with ExitStack() as files:
            find_weights(path, model.spec.model.pretrained, checkpoint, files).read_into(checkpoint)
    return checkpoint
