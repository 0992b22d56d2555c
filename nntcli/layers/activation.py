"""Activation layers."""

from typing import Literal

from nntcli.config.values import Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext, rows_of
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.elementwise import Activate, Activation, ActivationDerivative
from nntcli.ops.movement import Copy
from nntcli.ops.rowwise import Softmax, SoftmaxDerivative
from nntcli.ops.tensor import PLAIN

ActivationName = Literal["none", "relu", "sigmoid", "tanh", "softmax"]


class ActivationLayer(Layer, names="activation"):
    """Applies a function to each value; softmax works along W."""

    activation: ActivationName

    def finalize(self, init: InitLayerContext) -> Shape:
        if self.activation == "softmax":
            prepare_softmax(init)
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        y, x = run.output, run.input
        if self.activation == "none":
            yield Copy(y, x)
        elif self.activation == "softmax":
            yield Softmax(rows_of(y), rows_of(x))
        else:
            yield Activate(y, x, Activation[self.activation.upper()])

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        dx, dy, y = run.input_grad, run.output_grad, run.output
        if self.activation == "none":
            yield Copy(dx, dy)
        elif self.activation == "softmax":
            yield SoftmaxDerivative(rows_of(dx), rows_of(dy), rows_of(y))
        else:
            yield ActivationDerivative(dx, dy, y, Activation[self.activation.upper()])


def prepare_softmax(init: InitLayerContext) -> None:
    init.layout = PLAIN
    if init.input.width == 1:
        hint = "Use sigmoid for one output." if init.input.size == 1 else "Flatten it first."
        cause = f"softmax works along W, and over the one value of {init.input} it is always 1"
        raise init.error("activation", cause, hint)
