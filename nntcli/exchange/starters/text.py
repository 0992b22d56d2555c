"""Writes the commented YAML text of a starter model, for `nntcli init`."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from nntcli.exchange.description import Values
from nntcli.exchange.model_files import yaml_layers, yaml_mapping
from nntcli.exchange.starters.design import Design, Overrides

KEY_NOTES = {
    "path": "relative to this file's folder",
    "label": "the column to predict",
    "identifiers": "not inputs, but copied to the predictions",
    "ignore": "columns that would not help, or would give the label away",
    "categories": "columns whose numbers are categories, not amounts",
    "indices": "columns of many categories, each of which goes to an embedding",
    "dates": "each becomes its parts, such as the month and the weekday",
    "group_inputs": "the numbers come first, and then the values that are 0 or 1",
    "na": "in the inputs, NA is a category and not a missing value",
    "missing": "median or previous fills in empty inputs, mark also flags them, drop omits rows",
    "bad_numbers": "a word in a column of numbers counts as an empty cell",
    "window": "the number of consecutive rows in a sample",
    "hop": "the number of rows from one window's start to the next",
    "horizon": "predict the label this many rows ahead",
    "steps": "the number of rows to forecast; run init again to change it",
    "reconstruct": "a sample is its own label, and infer gives its error",
    "subject": "no window joins two, and whole ones are held out",
    "recording": "no window joins two",
    "time": "no window crosses a gap in it",
    "max_gap": "the longest time between two rows of a window, in usual steps",
    "standardize": "true scales by the mean and deviation, and robust by the median and quartiles",
    "label_smoothing": "against overfitting; it keeps probabilities a little off 0 and 1",
    "validation_split": "the fraction of the samples that is held out for validation",
    "split": "random holds out whole subjects or recordings; tail and future, the last rows",
    "patience": "stop after this many epochs without improvement, and keep the best",
    "monitor": "the validation metric that says which epoch is best",
    "average_decay": "save a moving average of the weights, over about the last 100 steps",
    "origin": "where the pretrained model came from",
    "pretrained": "its weights; keep this file, since a run saves only what it changes",
    "fresh": "the layers that are not loaded from it",
    "lora_rank": "train an adapter of this rank beside each projection, and freeze the rest",
    "lora_alpha": "an adapter's output is multiplied by lora_alpha / lora_rank",
    "freeze_before": "name an earlier layer to train more, at a much lower learning rate",
    "cache_features": "the frozen layers run only once",
    "model_tensor_type": "of weights and activations; chosen for this CPU, but runs on any",
    "warmup_ratio": "the rate rises for this share of the run, and then falls to 0",
    "augment": "random changes to training pictures; add flip if mirroring keeps the class",
    "resize_mode": "stretch, crop or pad pictures of other proportions",
    "resize": "pictures are resized to this, and then cropped from the centre",
    "scale": "pixels become (x * scale - mean) / std",
}


def starter_text(design: Design, overrides: Overrides, folder: Path) -> str:
    """Returns the model's text. `overrides` replace its keys, and an empty one removes a key."""
    lines = ["# A first model. `nntcli train` trains it, and `nntcli infer --input FILE` predicts."]
    lines += _commented(_overridden(design.sections, overrides), folder)
    layers = (
        f"  # {each}" if isinstance(each, str) else f"  - {yaml_mapping(each, folder)}"
        for each in design.layers
    )
    return "\n".join([*lines, "", "layers:", *layers, ""])


def fine_tuning_text(
    sections: Mapping[str, Values],
    layers: dict[str, Values],
    overrides: Overrides,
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


def _overridden(sections: Mapping[str, Values], overrides: Overrides) -> dict[str, Values]:
    result = dict(sections)
    for name, keys in overrides.items():
        merged = result.get(name, {}) | keys
        result[name] = {key: value for key, value in merged.items() if value != ""}
    return result
