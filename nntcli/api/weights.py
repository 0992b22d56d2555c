"""Opens a model's trained weights, to evaluate, predict or export."""

import os
from pathlib import Path

from nntcli.config.source import Notice
from nntcli.data.listener import Listener
from nntcli.data.preparation import Preparation
from nntcli.data.sets import usual_preparation
from nntcli.errors import InputError
from nntcli.layers.recurrent import LstmLayer
from nntcli.training.checkpointer import open_result
from nntcli.training.model import Model
from nntcli.weights.loading import WeightSource, find_weights
from nntcli.weights.nntrainer_bin import companion_of
from nntcli.weights.store import WeightStore, open_weights


def saved_weights(
    model: Model, given: Path | WeightStore | None, notice: Notice
) -> WeightSource | None:
    """The given weights, or else those that training saved. None if the model has no weights."""
    spec, given = model.spec, with_adapter_opened(given, model, notice)
    if isinstance(given, WeightStore):
        store = given
    elif given:
        store = open_weights(given, spec.model.pretrained)
    elif not model.graph.weights:
        return None
    elif spec.save_path.exists():
        store = open_result(spec, notice)
    else:
        hint = "Run `nntcli train` first, or name a file with --weights."
        raise InputError(spec.save_path, "there are no trained weights", hint)
    check_meaning(model, store)
    return find_weights(store, model.outline())


def with_adapter_opened(
    given: Path | WeightStore | None, model: Model, notice: Notice, is_new_run: bool = False
) -> Path | WeightStore | None:
    """Converts the folder of a PEFT adapter. Any other weights are returned as they are."""
    if not (isinstance(given, Path) and os.path.isfile(given / "adapter_config.json")):  # noqa: PTH113
        return given
    from nntcli.exchange.hub.peft.loading import open_adapter

    return open_adapter(given, model, is_new_run, notice)


def check_meaning(model: Model, store: WeightStore) -> None:
    """Refuses weights that would load, but not predict as they did in training."""
    _check_label_units(model, store)
    _check_reverse_summaries(model, store)


def _check_label_units(model: Model, store: WeightStore) -> None:
    """A .bin by itself does not tell whether it was trained on standardized labels."""
    training = model.spec.data.get("train_set")
    is_asked = training and training.keys.standardize and training.keys.standardize_labels
    has_head = any(port.head and port.head.may_standardize for port in model.output_ports)
    if is_asked and has_head and store.is_bin and not store.has_preparation:
        hint = (
            f"Put {companion_of(store.path).name} beside it. If it has learnt the labels as they "
            "are, set `standardize_labels = false`."
        )
        raise InputError(store.path, "the units of its predictions are not recorded", hint)


def _check_reverse_summaries(model: Model, store: WeightStore) -> None:
    """An LSTM's weights fit either `reverse_summary`, but are right only for their own."""
    for name, node in model.graph.nodes.items():
        if not (isinstance(node.layer, LstmLayer) and node.layer.has_reverse_summary):
            continue
        saved = store.settings
        if f"{name}.bidirectional" not in saved or f"{name}.return_sequences" in saved:
            continue
        trained = saved.get(f"{name}.reverse_summary", "last_step")
        if trained != node.layer.reverse_summary:
            setting = node.section.dialect.setting("reverse_summary", trained)
            cause = (
                f"would predict wrongly with {store.path}, which learnt another 'reverse_summary'"
            )
            raise node.section.error("reverse_summary", cause, f"Give it {setting}.")


def saved_preparation(weights: WeightSource | None) -> Preparation | None:
    return weights.store.preparation if weights else None


def preparation_of(model: Model, weights: WeightSource | None, notice: Notice) -> Preparation:
    """If the weights have none saved, it is worked out from the training set."""
    return saved_preparation(weights) or usual_preparation(
        model.spec, model.ports, Listener(notice)
    )
