"""What a starter model consists of, and the choices that all kinds of data share."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from nntcli.config.data_sets import Scaling
from nntcli.config.values import Shape
from nntcli.data.task import Task
from nntcli.exchange.description import Values

TARGET_STEP_COUNT, ANNEALED_STEP_COUNT = 8000, 3000
EMBEDDING_WIDTH = 8
RARE_CLASS_RATIO = 10  # the commonest class has at least this many times its samples

Overrides = Mapping[str, Values]
"""The user's own keys, by section."""


class Design(NamedTuple):
    sections: dict[str, Values]
    layers: Sequence[Values | str]  # a string becomes a comment between the layers
    remarks: Sequence[str] = ()  # advice that `init` prints


def usual_sections(task: Task, overrides: Overrides) -> dict[str, Values]:
    """Adam at a constant rate, with early stopping."""
    if task.samples < 100:
        batch = 8
    elif task.samples < 100_000:
        batch = 32
    else:
        batch = 256
    epochs = min(max(TARGET_STEP_COUNT * batch // task.samples, 5), 300)
    model = model_section(task, overrides, batch, epochs)
    if is_validated(model, task, overrides):
        model["patience"] = max(epochs // 5, 3)
    optimizer = {"type": "adam", "learning_rate": 0.001}
    return {"model": model, "optimizer": optimizer, **data_sections(task, overrides)}


def annealed_sections(task: Task, overrides: Overrides, optimizer: Values) -> dict[str, Values]:
    """A rate that falls to 0 along a cosine. The epoch with the lowest validation loss is kept."""
    batch = 8 if task.samples < 200 else 32 if task.samples < 100_000 else 128
    epochs = min(max(ANNEALED_STEP_COUNT * batch // task.samples, 10), 100)
    model = model_section(task, overrides, batch, epochs)
    if is_validated(model, task, overrides):
        model["monitor"] = "loss"
    sections = {"model": model, "optimizer": optimizer}
    return (
        sections | {"learning_rate_scheduler": {"type": "cosine"}} | data_sections(task, overrides)
    )


def model_section(task: Task, overrides: Overrides, batch: int, epochs: int) -> Values:
    """It holds out a validation set, unless there is one or the samples are too few."""
    loss = "cross" if task.target.has_classes else "mse"
    model: Values = {"loss": loss, "batch_size": batch, "epochs": epochs}
    # Each class keeps a sample to train on.
    min_samples = max(task.target.size + 1, 3) if task.target.has_classes else 3
    if "valid_set" in {*task.sets, *overrides}:
        return model
    if task.split is not None:
        return model | task.split
    if task.samples >= min_samples:
        model["validation_split"] = 0.2 if task.samples < 20_000 else 0.1
    return model


def is_validated(model: Values, task: Task, overrides: Overrides) -> bool:
    split = overrides.get("model", {}).get("validation_split", model.get("validation_split"))
    with suppress(ValueError):  # an override is text, whose mistakes are reported later
        split = float(str(split))
    return bool(split) or "valid_set" in {*task.sets, *overrides}


def is_balanced(overrides: Overrides) -> bool:
    return str(overrides.get("model", {}).get("class_weight")).lower() == "balanced"


def rare_class_advice(task: Task, overrides: Overrides) -> list[str]:
    """Weighing the classes is left to the user, since it trades one kind of mistake for another."""
    counts = task.class_counts
    if not counts or is_balanced(overrides):
        return []
    rarest = min(counts, key=counts.__getitem__)
    if counts[rarest] * RARE_CLASS_RATIO > max(counts.values()):
        return []
    advice = (
        f"The class {rarest[:40]!r} is rare: {counts[rarest]:,} of {sum(counts.values()):,}. "
        "Accuracy can be high even if it is never found, so check its recall with `nntcli eval`. "
        "To find more of it, at the cost of more false alarms, set `class_weight: balanced` and "
        "`monitor: balanced_accuracy` under `model`."
    )
    return [advice]


def data_sections(task: Task, overrides: Overrides) -> dict[str, Values]:
    """The training set is standardized, unless the user states a scaling."""
    sections = {name: dict(keys) for name, keys in task.sets.items()}
    if not Scaling.declared().keys() & overrides.get("train_set", {}):
        sections["train_set"]["standardize"] = True if task.numbers is None else "robust"
    return sections


def input_layer(task: Task) -> Values:
    return {"name": "input", "type": "input", "input_shape": task.shape}


def convolution_layers(filters: int, **window: object) -> list[Values]:
    """A convolution, a batch norm that takes the place of its bias, and a relu."""
    return [
        {"type": "conv2d", "filters": filters, **window, "disable_bias": True},
        {"type": "batch_normalization", "momentum": 0.9, "activation": "relu"},
    ]


def index_layers(task: Task, others: str | None) -> list[Values | str]:
    """Embeds each of a table's `indices`, and joins them to the layer named `others`, if any."""
    layers: list[Values | str] = ["Each column of `indices` is an input of its own."]
    joined = [others] if others else []
    for number, size in enumerate(task.index_sizes, 1):
        joined.append(f"embedding{number}")
        sizes = {"input_shape": Shape(1, 1, 1), "in_dim": size, "out_dim": EMBEDDING_WIDTH}
        layers.append({"name": joined[-1], "type": "embedding", **sizes})
    return [*layers, {"type": "concat", "input_layers": joined}]


def output_layers(task: Task) -> list[Values | str]:
    last = {"name": "output", "type": "fully_connected", "unit": task.target.size}
    if task.target.has_classes:
        last["activation"] = "softmax"
    return [head_comment(task), last]


def head_comment(task: Task) -> str:
    if task.target.has_classes:
        return "One unit for each class."
    return "It learns the standardized label. Predictions and errors are in the label's units."
