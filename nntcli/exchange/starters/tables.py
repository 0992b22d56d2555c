"""The starter for a table's rows and for flat arrays: an ensemble of small dense networks.

The clipping, the trained scale, the label smoothing and the optimizer follow RealMLP (Holzmüller
et al., 2024), and the ensemble follows TabM (Gorishniy et al., 2025). Only the sizes depend on
the data.
"""

from math import log2
from typing import NamedTuple

from nntcli.data.task import Task
from nntcli.exchange.description import Values
from nntcli.exchange.starters.design import (
    EMBEDDING_WIDTH,
    Design,
    Overrides,
    data_sections,
    head_comment,
    index_layers,
    input_layer,
    is_balanced,
    is_validated,
    model_section,
)
from nntcli.layers.numbers import NumberEmbedding

MEMBERS, UNITS, DEPTH = 8, 128, 2
MAX_EMBEDDED_NUMBERS = 256  # among more, no single one matters enough to pay for its embedding
MIN_ROWS_PER_NUMBER = 15  # with fewer, an embedding mostly learns noise
ROWS_PER_CYCLE = 8  # the embedding's fastest wave is only as fine as the rows can show
LABEL_SMOOTHING = 0.03  # more makes fewer mistakes still, but distorts the probabilities
MAX_WEIGHTS = 2_000_000  # a wide table gets fewer members

MIN_BATCH, MAX_BATCH, STEPS_PER_EPOCH = 16, 256, 32
EPOCHS, MIN_STEPS, MAX_EPOCHS = 60, 1500, 200  # a small table gets more epochs
MAX_WORK, MIN_EPOCHS = 6e11, 2  # a large table gets fewer epochs; work is weights times samples
UPDATE_COST = 32  # updating a weight takes as long as applying it to this many samples


class Sizes(NamedTuple):
    embedded_numbers: int
    max_frequency: int
    members: int
    weights: int  # about, of all members together


def table_design(task: Task, overrides: Overrides) -> Design:
    sizes = _sizes(task)
    layers = [*_input_layers(task, sizes), *_ensemble_layers(task, sizes)]
    return Design(_sections(task, overrides, sizes), layers)


def _sizes(task: Task) -> Sizes:
    numbers = task.shape.width if task.numbers is None else task.numbers
    # More rows of the commonest class say little about where the others are.
    telling_rows = task.samples - max(task.class_counts.values(), default=0)
    can_embed = numbers <= MAX_EMBEDDED_NUMBERS and telling_rows >= MIN_ROWS_PER_NUMBER * numbers
    embedded = numbers if can_embed else 0
    frequency = min(telling_rows // ROWS_PER_CYCLE, int(NumberEmbedding.max_frequency))
    inputs = task.shape.width + embedded * NumberEmbedding.out_dim
    inputs += len(task.index_sizes) * EMBEDDING_WIDTH
    of_a_member = (inputs + (DEPTH - 1) * UNITS + task.target.size) * UNITS
    members = min(max(MAX_WEIGHTS // of_a_member, 1), MEMBERS)
    return Sizes(embedded, frequency, members, members * of_a_member)


def _sections(task: Task, overrides: Overrides, sizes: Sizes) -> dict[str, Values]:
    batch = 2 ** max(round(log2(task.samples / STEPS_PER_EPOCH)), 0)
    batch = min(max(batch, MIN_BATCH), MAX_BATCH)
    steps = -(-task.samples // batch)
    affordable = int(MAX_WORK / (sizes.weights * (batch + UPDATE_COST) * steps))
    epochs = max(min(max(EPOCHS, MIN_STEPS // steps), affordable, MAX_EPOCHS), MIN_EPOCHS)
    model = model_section(task, overrides, batch, epochs)
    if task.target.has_classes and "loss" not in overrides.get("model", {}):
        model["label_smoothing"] = LABEL_SMOOTHING
    if "validation_split" in model and task.samples >= 500:
        model["validation_split"] = 0.1 if task.samples < 10_000 else 0.05
    if is_validated(model, task, overrides):
        # Accuracy moves in steps, so on a small validation set its best epoch is mostly luck.
        # But the validation loss is not weighted, so it would undo a balancing of the classes.
        model["monitor"] = "balanced_accuracy" if is_balanced(overrides) else "loss"
        model["patience"] = max(epochs * 2 // 5, 3)
    optimizer: Values = {"type": "adamw", "learning_rate": 0.004}
    if "type" not in overrides.get("optimizer", {}):
        optimizer |= {"beta2": 0.95, "weight_decay": 0.01}
    sections = {"model": model, "optimizer": optimizer | {"average_decay": 0.99}}
    if "learning_rate_scheduler" not in overrides:
        sections["learning_rate_scheduler"] = {"type": "cosine"}
    return sections | data_sections(task, overrides)


def _input_layers(task: Task, sizes: Sizes) -> list[Values | str]:
    layers: list[Values | str] = ["Shapes are channels:height:width."]
    last = None
    if task.shape.size:
        last = "input"
        layers.append(input_layer(task))
    if task.numbers != 0:
        last = "clipped"
        layers.append("It pulls outliers in to between -3 and 3, so it needs scaled inputs.")
        layers.append({"name": last, "type": "smooth_clip"})
    if sizes.embedded_numbers:
        last = "embedded"
        layers.append("Trained functions of each number find its thresholds and peaks.")
        keys = {"numbers": sizes.embedded_numbers, "max_frequency": sizes.max_frequency}
        layers.append({"name": last, "type": "number_embedding", **keys})
    if task.index_sizes:
        layers += index_layers(task, last)
    layers.append("A trained factor for each value, which soon turns down useless ones.")
    return [*layers, {"type": "feature_scale", "learning_rate_factor": 6}]


def _ensemble_layers(task: Task, sizes: Sizes) -> list[Values | str]:
    dense = {"unit": UNITS, "activation": "relu", "weight_initializer": "pytorch_uniform"}
    dropout = {"type": "dropout", "dropout_rate": 0.1}
    mean = {"name": "output", "type": "ensemble_mean"}
    return [
        "Several networks side by side. Fewer members or units make the model smaller and faster.",
        {"type": "ensemble_dense", "members": sizes.members, **dense},
        dropout,
        *[{"type": "ensemble_dense", **dense}, dropout] * (DEPTH - 1),
        head_comment(task),
        {"name": "head", "type": "ensemble_dense", "unit": task.target.size},
        "Each member is trained on its own loss, and the prediction is their average.",
        mean | {"activation": "softmax"} if task.target.has_classes else mean,
    ]
