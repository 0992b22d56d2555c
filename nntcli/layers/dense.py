"""Dense layers."""

from nntcli.config.values import Count, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext, rows_of
from nntcli.layers.layer import Ops
from nntcli.layers.weighted import WeightedLayer
from nntcli.ops.matmul import matmul
from nntcli.ops.tensor import PLAIN


class FullyConnected(WeightedLayer, names="fully_connected"):
    """y = x @ weight + bias, along W: C:H:W becomes C:H:unit."""

    unit: Count

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        self.request_weight(init, "weight", (init.input.width, self.unit))
        self.request_bias(init, self.unit)
        return init.input._replace(width=self.unit)

    def forward(self, run: RunLayerContext) -> Ops:
        y, x = rows_of(run.output), rows_of(run.input)
        yield from matmul("ru <- rw, wu", y, x, run.weights["weight"], run.weights.get("bias"))

    def calc_gradient(self, run: RunLayerContext) -> Ops:
        x, dy = rows_of(run.input), rows_of(run.output_grad)
        yield from matmul("wu <- rw, ru", run.gradients["weight"], x, dy)
        yield from self.bias_gradient(run)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        dx, dy = rows_of(run.input_grad), rows_of(run.output_grad)
        yield from matmul("rw <- ru, wu", dx, dy, run.weights["weight"])
