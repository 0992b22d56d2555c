"""The starter for arrays whose values have no known arrangement: two dense layers."""

from nntcli.data.task import Task
from nntcli.exchange.description import Values
from nntcli.exchange.starters.design import (
    Design,
    Overrides,
    input_layer,
    output_layers,
    usual_sections,
)


def dense_design(task: Task, overrides: Overrides) -> Design:
    layers: list[Values | str] = ["Shapes are channels:height:width.", input_layer(task)]
    if task.shape.size > task.shape.width:
        layers.append({"type": "flatten"})
    layers.append("More units can learn more, and need more samples.")
    layers += [{"type": "fully_connected", "unit": unit, "activation": "relu"} for unit in (64, 32)]
    return Design(usual_sections(task, overrides), layers + output_layers(task))
