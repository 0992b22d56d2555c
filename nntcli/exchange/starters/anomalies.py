"""The starter for finding anomalies: an autoencoder, which can rebuild only what is usual."""

from nntcli.data.task import Task
from nntcli.exchange.description import Values
from nntcli.exchange.starters.design import Design, Overrides, annealed_sections, input_layer

HIDDEN_UNITS, MAX_CODE = 128, 16


def anomaly_design(task: Task, overrides: Overrides) -> Design:
    size = task.shape.size
    hidden = {"type": "fully_connected", "unit": HIDDEN_UNITS, "activation": "relu"}
    code = min(round(size**0.5), size - 1, MAX_CODE) or 1
    layers: list[Values | str] = ["A sample is 1:rows:columns.", input_layer(task)]
    if task.shape.height > 1:
        layers.append({"type": "flatten"})
    layers += [
        hidden,
        "A sample must pass through these few values. With too many, anomalies pass too.",
        {"name": "code", "type": "fully_connected", "unit": code},
        hidden,
        {"name": "output", "type": "fully_connected", "unit": size},
    ]
    optimizer = {"type": "adamw", "learning_rate": 0.003, "weight_decay": 0.01}
    remark = "It learns what is usual, so train it on data with few anomalies or none."
    return Design(annealed_sections(task, overrides, optimizer), layers, [remark])
