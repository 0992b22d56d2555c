"""The starter that labels a window of rows: convolutions along time, and then their average."""

from nntcli.config.values import Shape
from nntcli.data.task import Task
from nntcli.exchange.description import Values
from nntcli.exchange.starters.design import (
    Design,
    Overrides,
    annealed_sections,
    input_layer,
    output_layers,
)

FILTERS = (32, 64, 64)
MIN_STRIDED = 16  # a shorter signal is not halved again


def window_design(task: Task, overrides: Overrides) -> Design:
    optimizer = {"type": "adamw", "learning_rate": 0.003, "weight_decay": 0.05}
    layers: list[Values | str] = ["A sample is 1:rows:columns.", input_layer(task)]
    layers.append("Each filter slides along time. A stride of 2 halves the length.")
    length = task.shape.height
    for filters in FILTERS:
        window: Values = {"kernel_size": 7, "padding": "same"}
        if length >= MIN_STRIDED:
            window["stride"], length = 2, length // 2
        layers += [
            {"type": "conv1d", "filters": filters, **window},
            {"type": "batch_normalization", "activation": "relu"},
        ]
    if task.sets["train_set"].get("horizon") or not task.target.has_classes:
        layers.append({"type": "flatten"})
    else:
        layers += [
            "The average over time does not depend on where in a movement the window starts.",
            {"type": "pooling2d", "pooling": "global_average", "flatten": True},
        ]
    layers.append({"type": "dropout", "dropout_rate": 0.2})
    return Design(annealed_sections(task, overrides, optimizer), layers + _output_layers(task))


def _output_layers(task: Task) -> list[Values | str]:
    if (steps := task.sets["train_set"].get("steps", 1)) == 1:
        return output_layers(task)
    last = {"name": "output", "type": "reshape", "target_shape": Shape(1, steps, task.target.size)}
    return [
        "A row for each step of the forecast.",
        {"type": "fully_connected", "unit": steps * task.target.size},
        last | {"activation": "softmax"} if task.target.has_classes else last,
    ]
