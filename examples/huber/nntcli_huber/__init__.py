"""Huber's loss: a layer that describes the work, and an op that names the kernel which does it."""

from nntcli.config.values import Positive
from nntcli.layers.context import RunLayerContext
from nntcli.layers.layer import Ops
from nntcli.layers.loss import Loss
from nntcli.ops.formula import Formula, value
from nntcli.ops.op import Input, Output, RowOp


class HuberTerms(RowOp, kernel="huber_terms", module="nntcli_huber.kernels"):
    """The annotations tell the planner what is read and what is written."""

    costs: Output
    slopes: Output
    x: Input
    targets: Input
    delta: float


class Huber(Loss, names="huber"):
    """The mean of d^2 / 2 where the error d is within `delta`, and of a straight line beyond."""

    delta: Positive = 1.0

    labels_are_probabilities = False

    def forward(self, run: RunLayerContext) -> Ops:
        if run.label:
            costs, slopes = (run.tensor(name, run.input.shape) for name in ("terms", "slopes"))
            rows = (view.reshape(run.batch, -1) for view in (costs, slopes, run.input, run.label))
            yield HuberTerms(*rows, self.delta)
        yield from super().forward(run)

    def cost(self, run: RunLayerContext, label: Formula) -> Formula:
        return value(run.kept("terms"))

    def slope(self, run: RunLayerContext, label: Formula) -> Formula:
        return value(run.kept("slopes"))
