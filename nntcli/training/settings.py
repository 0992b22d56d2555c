"""The settings that decide a run's results. They are saved, and must be the same to resume."""

from collections.abc import Collection, Mapping
from pathlib import Path

from nntcli.config.keys import Keys
from nntcli.config.spec import ModelSpec
from nntcli.data.dataset import Dataset
from nntcli.errors import InputError
from nntcli.graph.decay import DECAY_KEYS, layer_decay_in_force
from nntcli.graph.node import create_node
from nntcli.weights.store import WeightStore
from nntcli.wording import listed, value_text

Settings = dict[str, str]

TRAINING_SETS = ("train_set", "valid_set")
DATA_KEYS = tuple(f"{name}'s samples" for name in TRAINING_SETS)
FREE_KEYS = (
    *("epochs", "patience", "continue_train", "save_every", "buffer_size", "origin"),
    *("memory_optimization", "memory_budget", "fsu", "fsu_lookahead"),
)
"""These may change on resuming, as may paths. They only say how long and in how much memory."""
MAX_DIFFERENCES, MAX_CHARACTERS = 5, 40


def model_settings(spec: ModelSpec, seed: int, shuffle: bool) -> Settings:
    settings = {"seed": str(seed), "shuffle": value_text(shuffle)} | _stated("model", spec.model)
    for name, keys in (("optimizer", spec.optimizer), ("schedule", spec.schedule)):
        settings |= {f"{name}.type": type(keys).__name__.lower()} | _stated(name, keys)
    for name in TRAINING_SETS:
        if data := spec.data.get(name):
            settings |= _stated(name, data.keys) | _stated(name, data.scaling)
    for node in map(create_node, spec.layers):
        settings[f"{node.name}.type"] = node.layer.type
        settings |= _stated(node.name, node.layer) | _stated(node.name, node.keys)
    settings["layers"] = ",".join(section.name for section in spec.layers)
    return _with_effective_decays(settings, spec)


def _with_effective_decays(settings: Settings, spec: ModelSpec) -> Settings:
    """Drops each decay of 0, which is the same as none unless it replaces AdamW's decay."""
    if layer_decay_in_force(spec) == "replace":
        return settings | {"optimizer.layer_decay": "replace"}
    return {
        key: value
        for key, value in settings.items()
        if key != "optimizer.layer_decay" and not (key.endswith(DECAY_KEYS) and float(value) == 0)
    }


def data_settings(sets: Mapping[str, Dataset]) -> Settings:
    pairs = zip(DATA_KEYS, TRAINING_SETS, strict=True)
    return {key: sets[name].fingerprint for key, name in pairs if name in sets}


def check_same(store: WeightStore, settings: Settings, ignored: Collection[str] = ()) -> None:
    """A file without a record, such as NNTrainer's, goes with any settings."""
    if not (saved := store.settings):
        return
    differences = [
        f"{key} was {_shown(saved.get(key))} and is now {_shown(settings.get(key))}"
        for key in settings | saved
        if key not in ignored and saved.get(key) != settings.get(key)
    ]
    if differences:
        cause = f"this is another run: {listed(differences, MAX_DIFFERENCES, '; ')}"
        hint = f"Undo that, or start a new run: without resuming, or with --weights {store.path}."
        raise InputError(store.path, cause, hint)


def _stated(section: str, keys: Keys) -> Settings:
    """Defaults are left out, so that older runs still resume when a later nntcli adds a key."""
    return {
        f"{section}.{name}": value_text(value)
        for name, value in keys.unusual().items()
        if name not in FREE_KEYS and not isinstance(value, Path)
    }


def _shown(value: object) -> str:
    text = "the default" if value is None else str(value)
    return text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]}..."
