"""The starter for pictures: a small convolutional network, trained at a decaying rate."""

from math import log2

from nntcli.config.augmentation import USUAL_CHANGES
from nntcli.data.task import Task
from nntcli.exchange.description import Values
from nntcli.exchange.starters.design import (
    Design,
    Overrides,
    convolution_layers,
    data_sections,
    input_layer,
    is_validated,
    model_section,
    output_layers,
)

MIN_PICTURE_SIDE = 8
MAX_STAGES, MIN_LAST_SIDE = 4, 3
TARGET_STEP_COUNT, MIN_EPOCHS, MAX_EPOCHS = 5000, 8, 200


def picture_design(task: Task, overrides: Overrides) -> Design:
    batch = 8 if task.samples < 200 else 32 if task.samples < 100_000 else 128
    epochs = min(max(TARGET_STEP_COUNT * batch // task.samples, MIN_EPOCHS), MAX_EPOCHS)
    model = model_section(task, overrides, batch, epochs)
    # Once the rate has decayed, the last epoch classifies better than one that a small validation
    # set happens to favour. Noisy numbers are overfitted long before that.
    if is_validated(model, task, overrides) and not task.target.has_classes:
        model["monitor"] = "loss"
    remarks = []
    if task.has_picture_files:
        model["augment"] = USUAL_CHANGES
        channels, height, width = task.shape
        tones = "grey" if channels < 3 else "colour"
        remarks.append(f"Each picture becomes {width} x {height} pixels, in {tones}.")
    elif "augment" not in overrides.get("model", {}):
        remarks.append("If the samples are pictures, add `augment: true` to the model section.")
    sections: dict[str, Values] = {
        "model": model,
        "optimizer": {"type": "adam", "learning_rate": 0.002},
        "learning_rate_scheduler": {"type": "cosine"},
        **data_sections(task, overrides),
    }
    return Design(sections, _layers(task), remarks)


def _layers(task: Task) -> list[Values | str]:
    layers: list[Values | str] = ["Shapes are channels:height:width.", input_layer(task)]
    layers.append("Each stage halves the height and the width.")
    for stage in range(min(int(log2(min(task.shape[1:]) / MIN_LAST_SIDE)), MAX_STAGES)):
        layers += convolution_layers(16 << stage, kernel_size=(3, 3), padding="same")
        layers.append({"type": "pooling2d", "pooling": "max", "pool_size": (2, 2)})
    return [
        *layers,
        {"type": "flatten"},
        "More units can learn more, and need more samples.",
        {"type": "fully_connected", "unit": 128, "activation": "relu"},
        {"type": "dropout", "dropout_rate": 0.25},
        *output_layers(task),
    ]
