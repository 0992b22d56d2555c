"""A model's trained weights: which file has them, and what was saved with them."""

from contextlib import ExitStack
from pathlib import Path

from nntcli.config.source import Notice
from nntcli.data.listener import Listener
from nntcli.data.preparation import Preparation
from nntcli.data.sets import usual_preparation
from nntcli.errors import InputError
from nntcli.formats.checkpoint import Checkpoint
from nntcli.formats.transfer import find_weights
from nntcli.formats.weight_files import read_preparation
from nntcli.memory.pool import allocate_each
from nntcli.training.model import Model
from nntcli.training.run_files import result_of


def saved_weights(model: Model, given: Path | None, notice: Notice) -> Path | None:
    """The trained weights; none only if the model has no weights."""
    if given or not model.graph.weights:
        return given
    if not model.spec.save_path.exists():
        hint = "Run `nntcli train` first, or name a file with --weights."
        raise InputError(model.spec.save_path, "there are no trained weights", hint)
    return result_of(model.spec.save_path, model.spec.model.save_best_path, notice)


def preparation_of(model: Model, weights: Path | None, notice: Notice) -> Preparation:
    saved = read_preparation(weights) if weights else None
    return saved or usual_preparation(model.spec, model.ports, Listener(notice))


def read_weights(model: Model, path: Path | None) -> Checkpoint:
    """Into memory of their own."""
    memory = allocate_each(weight.view.tensor for weight in model.graph.weights)
    checkpoint = model.checkpoint(memory.array, with_state=False)
    if path:
        with ExitStack() as files:
            find_weights(path, model.spec.model.pretrained, checkpoint, files).read_into(checkpoint)
    return checkpoint
