"""The record of all that decides a run's bits, by which resuming with anything else is refused."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from nntcli.config.keys import Keys
from nntcli.config.spec import ModelSpec
from nntcli.data.dataset import Dataset
from nntcli.errors import InputError
from nntcli.graph.decay import DECAY_KEYS, layer_decay_in_force
from nntcli.graph.network import NetworkGraph
from nntcli.graph.node import create_node
from nntcli.layers.recurrent import LstmLayer
from nntcli.weights.saving import read_header
from nntcli.wording import listed, value_text

Settings = dict[str, str]

LEARNED_FROM = ("train_set", "valid_set")
SAMPLES = tuple(f"{name}'s samples" for name in LEARNED_FROM)
FREE_KEYS = (
    *("epochs", "patience", "continue_train", "save_every", "buffer_size"),
    *("memory_optimization", "memory_budget", "fsu", "fsu_lookahead"),
)
"""These, and paths, say only how long a run goes on, where, and in how much memory."""
MOST_SHOWN, MOST_LETTERS = 5, 40


def model_settings(spec: ModelSpec, seed: int, shuffle: bool) -> Settings:
    settings = {"seed": str(seed), "shuffle": value_text(shuffle)} | _changed("model", spec.model)
    for name, keys in (("optimizer", spec.optimizer), ("schedule", spec.schedule)):
        settings |= {f"{name}.type": type(keys).__name__.lower()} | _changed(name, keys)
    for name in (name for name in LEARNED_FROM if name in spec.data):
        settings |= _changed(name, spec.data[name].keys) | _changed(name, spec.data[name].scaling)
    for node in map(create_node, spec.layers):
        settings[f"{node.name}.type"] = node.layer.type
        settings |= _changed(node.name, node.layer) | _changed(node.name, node.keys)
    settings["layers"] = ",".join(section.name for section in spec.layers)
    return _with_effective_decays(settings, spec)


def _with_effective_decays(settings: Settings, spec: ModelSpec) -> Settings:
    """A decay of 0 differs from none only where it replaces AdamW's."""
    if layer_decay_in_force(spec) == "replace":
        return settings | {"optimizer.layer_decay": "replace"}
    return {
        key: value
        for key, value in settings.items()
        if key != "optimizer.layer_decay" and not (key.endswith(DECAY_KEYS) and float(value) == 0)
    }


def data_settings(sets: Mapping[str, Dataset]) -> Settings:
    pairs = zip(SAMPLES, LEARNED_FROM, strict=True)
    return {key: sets[name].fingerprint for key, name in pairs if name in sets}


def check_same(path: Path, settings: Settings, but: Collection[str] = ()) -> None:
    """A file without a record, such as NNTrainer's, goes with any settings."""
    if not (saved := _recorded(path)):
        return
    differences = [
        f"{key} was {_shown(saved.get(key))} and is now {_shown(settings.get(key))}"
        for key in settings | saved
        if key not in but and saved.get(key) != settings.get(key)
    ]
    if differences:
        hint = f"Undo that, or start a new run: without resuming, or with --weights {path}."
        raise InputError(
            path, f"this is another run: {listed(differences, MOST_SHOWN, '; ')}", hint
        )


def check_same_summaries(path: Path, graph: NetworkGraph) -> None:
    """Weights fit either `reverse_summary`, but predict rightly only with the one they learnt."""
    for name, node in graph.nodes.items():
        if not (isinstance(node.layer, LstmLayer) and node.layer.has_reverse_summary):
            continue
        saved = _recorded(path)
        if f"{name}.bidirectional" not in saved or f"{name}.return_sequences" in saved:
            continue
        trained = saved.get(f"{name}.reverse_summary", "last_step")
        if trained != node.layer.reverse_summary:
            setting = node.section.dialect.setting("reverse_summary", trained)
            cause = f"would predict wrongly with {path}, which learnt another 'reverse_summary'"
            raise node.section.error("reverse_summary", cause, f"Give it {setting}.")


def _recorded(path: Path) -> Settings:
    try:
        return dict(json.loads(read_header(path).metadata.get("settings") or "{}"))
    except (ValueError, TypeError, RecursionError):
        raise InputError(path, "its record of the run's settings is damaged") from None


def _changed(section: str, keys: Keys) -> Settings:
    """Defaults are left out, so that a key which a later nntcli adds refuses no older run."""
    return {
        f"{section}.{name}": value_text(value)
        for name, value in keys.unusual().items()
        if name not in FREE_KEYS and not isinstance(value, Path)
    }


def _shown(value: object) -> str:
    text = "the default" if value is None else str(value)
    return text if len(text) <= MOST_LETTERS else f"{text[:MOST_LETTERS]}..."
