"""Writes the commented YAML text of a starter model, for `nntcli init`."""

from collections.abc import Iterator, Mapping
from math import log2
from pathlib import Path

from nntcli.config.data_sets import Scaling
from nntcli.data.task import Task
from nntcli.exchange.description import Values
from nntcli.exchange.model_files import yaml_layers, yaml_mapping

TARGET_STEP_COUNT = 8000
MIN_PICTURE_SIDE = 8

KEY_NOTES = {
    "path": "relative to this file's folder",
    "label": "the column to predict",
    "identifiers": "not inputs, but copied to the predictions",
    "ignore": "columns that would not help, or would give the label away",
    "categories": "columns whose numbers are categories, not amounts",
    "na": "in the inputs, NA is a category and not a missing value",
    "missing": "refuse, median (fills empty inputs) or drop (leaves their rows out)",
    "bad_numbers": "a word in a column of numbers counts as an empty cell",
    "window": "the number of consecutive rows in a sample",
    "horizon": "predict the label this many rows ahead",
    "standardize": "to mean 0 and deviation 1, as measured on the training samples",
    "validation_split": "the fraction of the samples that is held out for validation",
    "split": "hold out the last rows, so that no window is on both sides",
    "patience": "stop after this many epochs without improvement, and keep the best",
    "origin": "where the pretrained model came from",
    "pretrained": "its weights; keep this file, since a run saves only what it changes",
    "fresh": "the layers that are not loaded from it",
    "lora_rank": "train an adapter of this rank beside each projection, and freeze the rest",
    "lora_alpha": "an adapter's output is multiplied by lora_alpha / lora_rank",
    "freeze_before": "name an earlier layer to train more, at a much lower learning rate",
    "cache_features": "the frozen layers run only once",
    "model_tensor_type": "of weights and activations; chosen for this CPU, but runs on any",
    "warmup_ratio": "the rate rises for this share of the run, and then falls to 0",
    "resize": "pictures are resized to this, and then cropped from the centre",
    "scale": "pixels become (x * scale - mean) / std",
}


def starter_text(task: Task, overrides: Mapping[str, Values], folder: Path) -> str:
    """Returns the model's text. `overrides` replace its keys, and an empty one removes a key."""
    lines = ["# A first model. `nntcli train` trains it, and `nntcli infer --input FILE` predicts."]
    lines += _commented(_sections(task, overrides), folder)
    layers = (
        f"  # {each}" if isinstance(each, str) else f"  - {yaml_mapping(each, folder)}"
        for each in _layers(task)
    )
    return "\n".join([*lines, "", "layers:", *layers, ""])


def fine_tuning_text(
    sections: Mapping[str, Values],
    layers: dict[str, Values],
    overrides: Mapping[str, Values],
    folder: Path,
) -> str:
    """Like `starter_text`. Keys of `model` that are empty or 0 are left out."""
    own = {name: dict(values) for name, values in sections.items()}
    own["model"] = {key: value for key, value in own["model"].items() if value}
    # Some overrides rule out keys of the recipe.
    if "valid_set" in overrides:
        own["model"].pop("validation_split", None)
    if "warmup_steps" in overrides.get("learning_rate_scheduler", {}):
        del own["learning_rate_scheduler"]["warmup_ratio"]
    if overrides.get("optimizer", {}).get("type", "adamw").lower() != "adamw":
        own["optimizer"] = {"learning_rate": own["optimizer"]["learning_rate"]}
    lines = ["# A pretrained model, ready for `nntcli train` to fine-tune."]
    lines += _commented(_overridden(own, overrides), folder)
    return "\n".join([*lines, "", *yaml_layers(layers, folder), ""])


def _commented(sections: Mapping[str, Values], folder: Path) -> Iterator[str]:
    for name, values in sections.items():
        yield from ("", f"{name}:")
        for key, value in values.items():
            note = f"  # {KEY_NOTES[key]}" if key in KEY_NOTES else ""
            yield f"  {yaml_mapping({key: value}, folder)[1:-1]}{note}"


def _overridden(
    sections: Mapping[str, Values], overrides: Mapping[str, Values]
) -> dict[str, Values]:
    result = dict(sections)
    for name, keys in overrides.items():
        merged = result.get(name, {}) | keys
        result[name] = {key: value for key, value in merged.items() if value != ""}
    return result


def _sections(task: Task, overrides: Mapping[str, Values]) -> dict[str, Values]:
    if task.samples < 100:
        batch = 8
    elif task.samples < 100_000:
        batch = 32
    else:
        batch = 256
    epochs = min(max(TARGET_STEP_COUNT * batch // task.samples, 5), 300)
    loss = "cross" if task.target.has_classes else "mse"
    model: Values = {"loss": loss, "batch_size": batch, "epochs": epochs}
    has_valid_set = "valid_set" in {*task.sets, *overrides}
    # Each class keeps a sample to train on, and the held-out rows must hold a whole window.
    min_samples = max(task.target.size + 1, 3) if task.target.has_classes else 3
    if task.is_sequence:
        min_samples = max(
            min_samples, 5 * (task.shape.height + task.sets["train_set"].get("horizon", 0))
        )
    if not has_valid_set and task.samples >= min_samples:
        model["validation_split"] = 0.2 if task.samples < 20_000 else 0.1
        if task.is_sequence:
            model["split"] = "tail"
    split = overrides.get("model", {}).get("validation_split", model.get("validation_split"))
    if has_valid_set or split:
        model["patience"] = max(epochs // 5, 3)
    sections: dict[str, Values] = {
        "model": model,
        "optimizer": {"type": "adam", "learning_rate": 0.001},
        **{name: dict(keys) for name, keys in task.sets.items()},
    }
    if not Scaling.declared().keys() & overrides.get("train_set", {}):
        sections["train_set"]["standardize"] = True
    return _overridden(sections, overrides)


def _layers(task: Task) -> Iterator[Values | str]:
    """Yields each layer's keys, and strings that become comments between the layers."""
    shape, target = task.shape, task.target
    yield "Shapes are channels:height:width. A column of text takes a value for each category."
    yield {"name": "input", "type": "input", "input_shape": shape}
    is_picture = min(shape.height, shape.width) >= MIN_PICTURE_SIDE and not task.is_sequence
    if is_picture:
        yield "Each pooling layer halves the height and the width."
        for stage in range(min(int(log2(min(shape[1:]) / 3)), 4)):
            filters, window = 16 << stage, {"kernel_size": (3, 3), "padding": "same"}
            yield {"type": "conv2d", "filters": filters, **window, "activation": "relu"}
            yield {"type": "pooling2d", "pooling": "max", "pool_size": (2, 2)}
    if shape.size > shape.width:
        yield {"type": "flatten"}
    yield "More units can learn more, and need more samples."
    hidden_units = (128,) if is_picture else (64, 32)
    for unit in hidden_units:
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
