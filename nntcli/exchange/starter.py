"""A commented first model for a task."""

from collections.abc import Iterator, Mapping
from math import log2
from pathlib import Path

from nntcli.config.data_sets import Scaling
from nntcli.data.task import Task
from nntcli.exchange.description import Values
from nntcli.exchange.model_files import yaml_mapping

WANTED_STEPS = 8000
LEAST_PICTURE_SIDE = 8

KEY_NOTES = {
    "path": "from this file's folder",
    "label": "the column to predict",
    "identifiers": "no inputs, but repeated beside the predictions",
    "ignore": "columns that would not help, or would give the label away",
    "categories": "their numbers are names",
    "na": "in the inputs, NA is a category and not a missing value",
    "missing": "refuse, median (fills empty inputs) or drop (leaves their rows out)",
    "bad_numbers": "a word in a column of numbers counts as an empty cell",
    "window": "the rows that a sample looks at",
    "horizon": "the label is that of so many rows later",
    "standardize": "to mean 0 and deviation 1, as measured on the training samples",
    "validation_split": "the share that is held out, to judge each epoch",
    "split": "hold out the last rows, so that no window is on both sides",
    "patience": "stop after so many epochs without a better one, and keep the best",
}


def starter_text(task: Task, stated: Mapping[str, Values], folder: Path) -> str:
    """The keys that are `stated` for a section replace the starter's. An empty one is removed."""
    lines = ["# A first model. `nntcli train` trains it, and `nntcli infer --input FILE` predicts."]
    for name, values in _sections(task, stated).items():
        lines += ["", f"{name}:"]
        for key, value in values.items():
            note = f"  # {KEY_NOTES[key]}" if key in KEY_NOTES else ""
            lines.append(f"  {yaml_mapping({key: value}, folder)[1:-1]}{note}")
    layers = (
        f"  # {each}" if isinstance(each, str) else f"  - {yaml_mapping(each, folder)}"
        for each in _layers(task)
    )
    return "\n".join([*lines, "", "layers:", *layers, ""])


def _sections(task: Task, stated: Mapping[str, Values]) -> dict[str, Values]:
    batch = 8 if task.samples < 100 else 32 if task.samples < 100_000 else 256
    epochs = min(max(WANTED_STEPS * batch // task.samples, 5), 300)
    loss = "cross" if task.target.has_classes else "mse"
    model: Values = {"loss": loss, "batch_size": batch, "epochs": epochs}
    has_valid_set = "valid_set" in {*task.sets, *stated}
    # Each class keeps a sample to train on, and the held-out rows must hold a whole window.
    least = max(task.target.size + 1, 3) if task.target.has_classes else 3
    if task.is_sequence:
        least = max(least, 5 * (task.shape.height + task.sets["train_set"].get("horizon", 0)))
    if not has_valid_set and task.samples >= least:
        model["validation_split"] = 0.2 if task.samples < 20_000 else 0.1
        if task.is_sequence:
            model["split"] = "tail"
    if has_valid_set or stated.get("model", {}).get(
        "validation_split", "validation_split" in model
    ):
        model["patience"] = max(epochs // 5, 3)
    sections: dict[str, Values] = {
        "model": model,
        "optimizer": {"type": "adam", "learning_rate": 0.001},
        **{name: dict(keys) for name, keys in task.sets.items()},
    }
    if not Scaling.declared().keys() & stated.get("train_set", {}):
        sections["train_set"]["standardize"] = True
    for name, keys in stated.items():
        merged = sections.get(name, {}) | keys
        sections[name] = {key: value for key, value in merged.items() if value != ""}
    return sections


def _layers(task: Task) -> Iterator[Values | str]:
    """And comments on them."""
    shape, target = task.shape, task.target
    yield "Shapes are channels:height:width. A column of text takes a value for each category."
    yield {"name": "input", "type": "input", "input_shape": shape}
    if is_picture := min(shape[1:]) >= LEAST_PICTURE_SIDE and not task.is_sequence:
        yield "Each stage halves the picture."
        for stage in range(min(int(log2(min(shape[1:]) / 3)), 4)):
            filters, window = 16 << stage, {"kernel_size": (3, 3), "padding": "same"}
            yield {"type": "conv2d", "filters": filters, **window, "activation": "relu"}
            yield {"type": "pooling2d", "pooling": "max", "pool_size": (2, 2)}
    if shape.size > shape.width:
        yield {"type": "flatten"}
    yield "More units can learn more, and need more samples."
    for unit in (128,) if is_picture else (64, 32):
        yield {"type": "fully_connected", "unit": unit, "activation": "relu"}
    if is_picture:
        yield {"type": "dropout", "dropout_rate": 0.25}
    last = {"name": "output", "type": "fully_connected", "unit": target.size}
    if target.has_classes:
        yield "One unit for each class."
        yield last | {"activation": "softmax"}
    else:
        yield "It learns the standardized label. Predictions and errors are in the label's units."
        yield last
