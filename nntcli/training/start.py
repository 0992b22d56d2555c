"""The weights that a new run starts from."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nntcli.config.source import Notice, is_within
from nntcli.data.preparation import Preparation
from nntcli.ops.controls import CLOCK
from nntcli.training.instance import Instance
from nntcli.training.model import Model
from nntcli.weights.saving import read_preparation
from nntcli.weights.transfer import find_weights
from nntcli.wording import listed, nearest

MOST_LISTED = 8


class Start(NamedTuple):
    path: Path | None
    fresh: list[str]  # layers


def start_of(model: Model, weights: Path | None) -> Start:
    """`fresh` beside `pretrained` is about that, and resets nothing that `weights` has learnt."""
    keys, section = model.spec.model, model.spec.model_section
    layers = {weight.name.partition(":")[0] for weight in model.graph.weights}
    for name, _ in keys.fresh:
        if not any(is_within(layer, name) for layer in layers):
            raise section.error("fresh", f"no layer '{name}' has weights", nearest(name, layers))
        if not (weights or keys.pretrained):
            hint = "Name them with --weights, or as `pretrained`."
            raise section.error("fresh", "there are no weights for the other layers", hint)
    typed = {key for key in ("fresh", "pretrained") if section.origin_of(key).is_command_line}
    applies = not (weights and keys.pretrained) or typed == {"fresh"}
    return Start(weights or keys.pretrained, [name for name, _ in keys.fresh if applies])


def inherited_preparation(model: Model, start: Start) -> Preparation | None:
    """Weights expect inputs as they were trained on. With fresh layers, the task is a new one."""
    if not (start.path and (saved := read_preparation(start.path))):
        return None
    if not start.fresh and (saved.classes or saved.table or saved.statistics):
        return replace(saved, split=None, held_out="")
    training = model.spec.data.get("train_set")
    if saved.table or (training and (training.states_scaling or training.keys.standardize)):
        return None
    return Preparation(scale=saved.scale, statistics=saved.statistics)


def set_first_weights(instance: Instance, start: Start, seed: int, notice: Notice) -> None:
    model, checkpoint = instance.model, instance.checkpoint(with_state=False)
    instance.array(CLOCK)[:] = seed, 0
    if not start.path:
        instance.initialize_weights()
        return
    with ExitStack() as files:
        base = model.spec.model.pretrained
        found = find_weights(start.path, base, checkpoint, files, start.fresh)
        instance.initialize_weights(found.fresh)
        found.read_into(checkpoint)
    if found.fresh or found.unused:
        loaded = [name for name in checkpoint.weights if name not in found.fresh]
        notice(f"Loaded from {start.path}: {_listed(loaded)}.")
        notice(f"Started fresh: {_listed(found.fresh)}. Not loaded: {_listed(found.unused)}.")


def _listed(weights: Iterable[str]) -> str:
    return listed(weights, MOST_LISTED) or "nothing"
