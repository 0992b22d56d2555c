"""Activation layers."""

from collections.abc import Callable, Sequence
from math import pi
from typing import Literal

from nntcli.config.values import Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext, rows_of
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.formula import (
    Formula,
    elu,
    if_greater,
    maximum,
    normal_cdf,
    sigmoid,
    softplus,
    tanh,
    value,
)
from nntcli.ops.map import assign
from nntcli.ops.rowwise import Softmax
from nntcli.ops.tensor import PLAIN

FunctionName = Literal[
    "none", "relu", "leaky_relu", "sigmoid", "tanh", "swish", "gelu", "tanh_gelu", "sigmoid_gelu",
    "softplus", "elu", "selu", "mish",
]  # fmt: skip
ActivationName = Literal[FunctionName, "softmax"]

FUNCTIONS: dict[str, Callable[[Formula], Formula]] = {
    "none": lambda x: x,
    "relu": lambda x: maximum(0, x),
    "leaky_relu": lambda x: if_greater(0, x, x * 0.01, x),
    "sigmoid": sigmoid,
    "tanh": tanh,
    "swish": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * normal_cdf(x),
    "tanh_gelu": lambda x: x * sigmoid((x * x * 0.044715 + 1) * x * (8 / pi) ** 0.5),
    "sigmoid_gelu": lambda x: x * sigmoid(x * 1.702),
    "softplus": softplus,
    "elu": lambda x: elu(x, 1),
    "selu": lambda x: elu(x, 1.67326324, 1.05070098),
    "mish": lambda x: x * tanh(softplus(x)),
}


class ActivationLayer(Layer, names="activation"):
    """Applies a function to each value; softmax works along W. `leaky_relu` has the slope 0.01."""

    activation: ActivationName

    def finalize(self, init: InitLayerContext) -> Shape:
        init.function = init.input_function if self.activation == "none" else self.activation
        if self.activation == "softmax":
            prepare_softmax(init)
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        if self.activation == "softmax":
            yield Softmax(rows_of(run.output), rows_of(run.input))
        else:
            yield assign(run.output, FUNCTIONS[self.activation](value(run.input)))

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (3,) if self.activation == "softmax" else ()


def prepare_softmax(init: InitLayerContext) -> None:
    init.layout = PLAIN
    if init.input.width == 1:
        hint = "Use sigmoid for one output." if init.input.size == 1 else "Flatten it first."
        cause = f"softmax works along W, and over the one value of {init.input} it is always 1"
        raise init.error("activation", cause, hint)
