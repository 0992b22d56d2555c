"""Loss layers. Each takes a label of its input's shape, and outputs the prediction."""

from typing import ClassVar

from nntcli.config.values import Shape
from nntcli.layers.activation import prepare_softmax
from nntcli.layers.context import InitLayerContext, RunLayerContext, rows_of
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.elementwise import Activate, Activation, Add
from nntcli.ops.movement import Copy
from nntcli.ops.reduction import Penalty, add_penalty
from nntcli.ops.rowwise import Softmax
from nntcli.ops.tensor import PLAIN


class Loss(Layer):
    activation: ClassVar[str] = "none"
    """What it applies to its input to predict."""

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN  # as labels are stored
        return init.input

    def _scaled_error(self, run: RunLayerContext, factor: float) -> Ops:
        assert run.label
        yield Add(run.input_grad, run.output, run.label, b_factor=-1.0, factor=factor)


class MeanSquaredError(Loss, names="mse"):
    """The mean of (x - label)^2 over all values."""

    def forward(self, run: RunLayerContext) -> Ops:
        yield Copy(run.output, run.input)
        if run.label:
            yield from add_penalty(
                run.loss, Penalty.SQUARE, run.input, run.label, 1 / run.label.size
            )

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        return self._scaled_error(run, 2 / run.input.size)


class CrossSigmoid(Loss, names="cross_sigmoid"):
    """Outputs sigmoid(x). The mean binary cross entropy over all values."""

    activation = "sigmoid"

    def forward(self, run: RunLayerContext) -> Ops:
        if run.label:
            factor = 1 / run.label.size
            yield from add_penalty(run.loss, Penalty.SIGMOID_LOG, run.input, run.label, factor)
        yield Activate(run.output, run.input, Activation.SIGMOID)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        return self._scaled_error(run, 1 / run.input.size)


class CrossSoftmax(Loss, names="cross_softmax"):
    """Outputs p = softmax(x) along W. -label * ln(p + 1e-20), summed for each sample."""

    activation = "softmax"

    def finalize(self, init: InitLayerContext) -> Shape:
        prepare_softmax(init)
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        yield Softmax(rows_of(run.output), rows_of(run.input))
        if run.label:
            factor = 1 / run.label.shape[0]
            yield from add_penalty(run.loss, Penalty.LOG, run.output, run.label, factor)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        return self._scaled_error(run, 1 / run.input.shape[0])
