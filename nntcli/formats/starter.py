"""A commented first model for a task."""

from collections.abc import Iterator
from math import log2
from pathlib import Path

from nntcli.data.tasks import Task
from nntcli.formats.description import Values
from nntcli.formats.model_files import yaml_mapping

WANTED_STEPS = 8000
LEAST_PICTURE_SIDE = 8

KEY_NOTES = {
    "path": "from this file's folder",
    "label": "the column to predict",
    "categories": "its numbers are names of classes",
    "ignore": "identifiers, and other columns that would not help",
    "missing": "refuse, median (fills empty cells) or drop (leaves their rows out)",
    "standardize": "to mean 0 and deviation 1, as measured on the training samples",
    "validation_split": "the share that is held out, to judge each epoch",
    "patience": "stop after so many epochs without a better one, and keep the best",
}


def starter_text(task: Task, data: Path, folder: Path) -> str:
    batch = 8 if task.samples < 100 else 32 if task.samples < 100_000 else 256
    epochs = min(max(WANTED_STEPS * batch // task.samples, 5), 300)
    sections: dict[str, Values] = {
        "model": {
            "loss": "cross" if task.target.has_classes else "mse",
            "batch_size": batch,
            "epochs": epochs,
            "validation_split": 0.2 if task.samples < 20_000 else 0.1,
            "patience": max(epochs // 5, 3),
        },
        "optimizer": {"type": "adam", "learning_rate": 0.001},
        "train_set": {"path": data, **task.keys, "standardize": True},
    }
    lines = ["# A first model. `nntcli train` trains it, and `nntcli infer --input FILE` predicts."]
    for name, values in sections.items():
        lines += ["", f"{name}:"]
        for key, value in values.items():
            note = f"  # {KEY_NOTES[key]}" if key in KEY_NOTES else ""
            lines.append(f"  {yaml_mapping({key: value}, folder)[1:-1]}{note}")
    layers = (
        f"  # {each}" if isinstance(each, str) else f"  - {yaml_mapping(each, folder)}"
        for each in _layers(task)
    )
    return "\n".join([*lines, "", "layers:", *layers, ""])


def _layers(task: Task) -> Iterator[Values | str]:
    """And comments on them."""
    shape, target = task.shape, task.target
    yield "Shapes are channels:height:width. A column of text takes a value for each category."
    yield {"name": "input", "type": "input", "input_shape": shape}
    if is_picture := min(shape[1:]) >= LEAST_PICTURE_SIDE:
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
    yield "One unit for each class." if target.has_classes else "Then scaled to the label's range."
    yield last | {"activation": "softmax"} if target.has_classes else last
    if not target.has_classes:
        yield {
            "type": "rescale",
            "scale": float(f"{target.std:.3g}"),
            "offset": float(f"{target.mean:.7g}"),
        }
