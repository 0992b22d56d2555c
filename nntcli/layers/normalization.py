"""Normalization layers."""

from collections.abc import Sequence

from nntcli.config.values import Axis, Fraction, NonNegative, Positive, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Layer, Ops
from nntcli.layers.weight import Initializer
from nntcli.ops.normalization import (
    BatchStatistics,
    Normalize,
    NormalizeDerivative,
    NormalizeGradient,
    PartialMoments,
)
from nntcli.ops.reduction import new_partials, sum_rows
from nntcli.ops.tensor import PLAIN, View


class BatchNormalization(Layer, names="batch_normalization"):
    """y = gamma * (x - mean) / sqrt(variance + epsilon) + beta, for each position along `axis`.

    Training uses the batch's mean and biased variance, and moves the moving ones towards them.
    Inference, a frozen layer and a batch with one value for each position use the moving ones.
    """

    axis: Axis | None = None
    epsilon: Positive = 0.001
    momentum: Fraction = 0.9
    moving_mean_initializer: Initializer = "zeros"
    moving_variance_initializer: Initializer = "ones"
    gamma_initializer: Initializer = "ones"
    beta_initializer: Initializer = "zeros"
    weight_decay: NonNegative = 0.0
    bias_decay: NonNegative = 0.0

    def finalize(self, init: InitLayerContext) -> Shape:
        axis = init.settled["axis"] = self.axis or (1 if init.input.channels > 1 else 3)
        init.layout = (*(other for other in PLAIN if other != axis), axis)
        shape: Sequence[int] = (init.input[axis - 1],)
        request = init.request_weight
        request("moving_mean", shape, self.moving_mean_initializer, has_gradient=False)
        request("moving_variance", shape, self.moving_variance_initializer, has_gradient=False)
        request("gamma", shape, self.gamma_initializer, decay=self.weight_decay)
        request("beta", shape, self.beta_initializer, decay=self.bias_decay)
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        x, statistics, weights = _matrix(run, run.input), _statistics(run), run.weights
        if _uses_batch(run):
            means, squares = (
                new_partials(f"{run.name}:{name}", x) for name in ("means", "squares")
            )
            moving = weights["moving_mean"], weights["moving_variance"]
            rows, columns = x.shape
            yield PartialMoments(means, squares, x)
            yield BatchStatistics(
                *statistics, *moving, means, squares, rows, columns, 1 - self.momentum
            )
        y = _matrix(run, run.output)
        yield Normalize(y, x, *statistics, weights["gamma"], weights["beta"], self.epsilon)

    def calc_gradient(self, run: RunLayerContext) -> Ops:
        dy, x = _matrix(run, run.output_grad), _matrix(run, run.input)
        gamma, beta = (new_partials(f"{run.name}:{name}:partials", x) for name in ("gamma", "beta"))
        yield NormalizeGradient(gamma, beta, dy, x, *_statistics(run), self.epsilon)
        yield from sum_rows(run.gradients["gamma"], gamma)
        yield from sum_rows(run.gradients["beta"], beta)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        dx, dy, x = (_matrix(run, view) for view in (run.input_grad, run.output_grad, run.input))
        (mean, variance), gamma = _statistics(run), run.weights["gamma"]
        if _uses_batch(run):
            gradients = run.gradients["gamma"], run.gradients["beta"]
            yield NormalizeDerivative(dx, dy, variance, gamma, self.epsilon, x, mean, *gradients)
        else:
            yield NormalizeDerivative(dx, dy, variance, gamma, self.epsilon)


def _matrix(run: RunLayerContext, view: View) -> View:
    return view.reshape(-1, run.weights["gamma"].size)


def _uses_batch(run: RunLayerContext) -> bool:
    return run.training and run.trainable and run.input.size > run.weights["gamma"].size


def _statistics(run: RunLayerContext) -> tuple[View, View]:
    if _uses_batch(run):
        shape = run.weights["gamma"].shape
        return run.tensor("mean", shape), run.tensor("variance", shape)
    return run.weights["moving_mean"], run.weights["moving_variance"]
