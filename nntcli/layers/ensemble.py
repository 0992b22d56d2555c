"""An ensemble inside one network: several small networks side by side, one in each channel."""

from collections.abc import Sequence

from nntcli.config.values import Count, Shape
from nntcli.layers.arithmetic import average
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Layer, Ops
from nntcli.layers.weight import Use
from nntcli.layers.weighted import WeightedLayer
from nntcli.ops.formula import value
from nntcli.ops.map import assign
from nntcli.ops.matmul import linear, matmul
from nntcli.ops.tensor import PLAIN


class EnsembleDense(WeightedLayer, names="ensemble_dense"):
    """A dense layer for each member of an ensemble. Channel m of the output is member m's.

    y[m] = x[m] @ weight[m] + bias[m], along W, so C:H:W becomes members:H:unit. If the input has
    one channel, every member reads that, and their matrices are stored side by side as one.
    `ensemble_mean` combines the members at the end.
    """

    unit: Count
    """The number of outputs in each row, for each member."""
    members: Count | None = None
    """The number of members; by default, one for each channel of the input."""

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        channels, height, width = init.input
        members = init.settled["members"] = self.members or channels
        if channels not in (1, members):
            cause = f"the input is {init.input}, but {members} members need 1 or {members} channels"
            raise init.error("members", cause, "Remove the key, or flatten the input.")
        # Members that read the same input share one wide matrix, which a budget can slice.
        shape = (width, members * self.unit) if channels == 1 else (members, width, self.unit)
        self.request_weight(init, "weight", shape, use=Use.FACTOR)
        self.request_bias(init, "bias", members * self.unit)
        return Shape(members, height, self.unit)

    def forward(self, run: RunLayerContext) -> Ops:
        x, weight, bias = run.input, run.weights["weight"], run.weights.get("bias")
        if x.shape[1:3] == (1, 1):
            yield linear(run.output, x, weight, bias)
            return
        sums = run.tensor("sums", run.output.shape) if bias else run.output
        if x.shape[1] == 1:
            by_member = weight.reshape(x.shape[3], -1, self.unit)
            yield matmul("bmhu <- bhw, wmu", sums, x.transpose(0, 2, 3), by_member)
        else:
            yield matmul("bmhu <- bmhw, mwu", sums, x, weight)
        if bias:
            yield assign(run.output, value(sums) + bias.reshape(-1, 1, self.unit))

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return 1, 3


class EnsembleMean(Layer, names="ensemble_mean"):
    """Averages the members of an ensemble, so C:H:W becomes 1:H:W.

    If only a loss reads it, perhaps after an activation, each member is trained on its own
    loss, and the training loss is the mean of those. That keeps the members different, so that
    their errors partly cancel. Validation and predictions use the average. To train the average
    itself, use `reduce_mean` instead.
    """

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        return init.input._replace(channels=1)

    def forward(self, run: RunLayerContext) -> Ops:
        if run.output.size == run.input.size:  # lowering has made each member a sample
            yield assign(run.output, run.input.reshape(*run.output.shape))
        else:
            yield from average(run)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (1,)
