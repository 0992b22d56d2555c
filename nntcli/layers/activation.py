"""Activation layers."""

from collections.abc import Callable, Sequence
from typing import Literal

from nntcli.config.values import Number, Shape
from nntcli.layers.arithmetic import ElementWise
from nntcli.layers.context import InitLayerContext, RunLayerContext, rows_of
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.formula import (
    Formula,
    clamp,
    elu,
    exp,
    gelu,
    hard_swish,
    if_greater,
    leak,
    log,
    maximum,
    minimum,
    sigmoid,
    softplus,
    swish,
    tanh,
    tanh_gelu,
    value,
)
from nntcli.ops.map import assign
from nntcli.ops.reduction import Sum
from nntcli.ops.rowwise import Softmax
from nntcli.ops.tensor import PLAIN

FunctionName = Literal[
    "none", "relu", "leaky_relu", "sigmoid", "tanh", "swish", "gelu", "tanh_gelu", "sigmoid_gelu",
    "softplus", "elu", "selu", "mish", "relu6", "hard_sigmoid", "hard_swish",
]  # fmt: skip
ActivationName = Literal[FunctionName, "softmax"]

FUNCTIONS: dict[str, Callable[[Formula], Formula]] = {
    "none": lambda x: x,
    "relu": lambda x: maximum(0, x),
    "leaky_relu": lambda x: leak(x, 0.01),
    "sigmoid": sigmoid,
    "tanh": tanh,
    "swish": swish,
    "gelu": gelu,
    "tanh_gelu": tanh_gelu,
    "sigmoid_gelu": lambda x: x * sigmoid(x * 1.702),
    "softplus": softplus,
    "elu": lambda x: elu(x, 1),
    "selu": lambda x: elu(x, 1.67326324, 1.05070098),
    "mish": lambda x: x * tanh(softplus(x)),
    "relu6": lambda x: clamp(x, 6),
    "hard_sigmoid": lambda x: clamp(x, 1, 1 / 6, 0.5),
    "hard_swish": hard_swish,
}


class ActivationLayer(Layer, names="activation"):
    """Applies an activation function. It does the same as any layer's `activation` key.

    `softmax` turns each row along W into probabilities, and the others work on each value by
    itself. `leaky_relu` has the slope 0.01.
    """

    activation: ActivationName
    """The function to apply."""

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


class LeakyRelu(ElementWise, names="leaky_relu"):
    """A ReLU that lets part of each negative value through.

    y = x where x is positive, and otherwise x * slope.
    """

    slope: Number = 0.01
    """What negative values are multiplied by."""

    def formula(self, run: RunLayerContext, *inputs: Formula) -> Formula:
        return leak(inputs[0], self.slope)


class Clip(ElementWise, names="clip"):
    """Limits each value to the range from `min` to `max`."""

    min: Number | None = None
    """The lowest output; by default there is none."""
    max: Number | None = None
    """The highest output; by default there is none."""

    def finalize(self, init: InitLayerContext) -> Shape:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise init.error("min", "'min' is above 'max'", "Exchange them.")
        return init.input

    def formula(self, run: RunLayerContext, *inputs: Formula) -> Formula:
        x = inputs[0] if self.min is None else maximum(self.min, inputs[0])
        return x if self.max is None else minimum(self.max, x)


class LogSoftmax(Layer, names="log_softmax"):
    """Turns each row along W into the logarithms of probabilities.

    y = ln(softmax(x)), which is exact also where the softmax underflows.
    """

    def finalize(self, init: InitLayerContext) -> Shape:
        prepare_softmax(init)
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        x, log_sums = run.input, run.tensor("log_sums", (*run.input.shape[:3], 1))
        softmax = run.tensor("softmax", x.shape)
        yield Softmax(rows_of(softmax), rows_of(x), log_sums)
        # x - log_sums loses digits where x is large, so it is used only where the softmax is tiny.
        yield assign(run.output, if_greater(softmax, 1e-30, log(softmax), value(x) - log_sums))

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        dy, sums = run.output_grad, run.tensor("sums", run.kept("log_sums").shape)
        yield Sum(sums, dy)
        yield assign(run.input_grad, value(dy) - exp(run.output) * sums)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (3,)


def prepare_softmax(init: InitLayerContext) -> None:
    """Asks for rows along W, and refuses rows of one value."""
    init.layout = PLAIN
    if init.input.width == 1:
        hint = "Use sigmoid for one output." if init.input.size == 1 else "Flatten it first."
        cause = f"softmax works along W, and over the one value of {init.input} it is always 1"
        raise init.error("activation", cause, hint)
