"""The starter for pictures: a small convolutional network."""

from math import log2

from nntcli.data.task import Task
from nntcli.exchange.description import Values
from nntcli.exchange.starters.design import (
    Design,
    Overrides,
    input_layer,
    output_layers,
    usual_sections,
)

MIN_PICTURE_SIDE = 8


def picture_design(task: Task, overrides: Overrides) -> Design:
    layers: list[Values | str] = ["Shapes are channels:height:width.", input_layer(task)]
    layers.append("Each pooling layer halves the height and the width.")
    for stage in range(min(int(log2(min(task.shape[1:]) / 3)), 4)):
        filters, window = 16 << stage, {"kernel_size": (3, 3), "padding": "same"}
        layers.append({"type": "conv2d", "filters": filters, **window, "activation": "relu"})
        layers.append({"type": "pooling2d", "pooling": "max", "pool_size": (2, 2)})
    layers += [
        {"type": "flatten"},
        "More units can learn more, and need more samples.",
        {"type": "fully_connected", "unit": 128, "activation": "relu"},
        {"type": "dropout", "dropout_rate": 0.25},
    ]
    return Design(usual_sections(task, overrides), layers + output_layers(task))
