"""Normalization layers."""

from collections.abc import Sequence

from nntcli.config.values import AxisNumber, AxisNumbers, Fraction, NonNegative, Positive, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext, along, rows_of
from nntcli.layers.layer import Layer, Ops
from nntcli.layers.weight import Initializer
from nntcli.ops.dtypes import FLOAT32, DType
from nntcli.ops.formula import Formula, value
from nntcli.ops.map import assign, assign_all
from nntcli.ops.normalization import ColumnCorrelations, ColumnMoments, Normalize, inverse_std
from nntcli.ops.row_norm import NormalizeRows
from nntcli.ops.tensor import PLAIN, Layout, View


class Normalization(Layer):
    epsilon: Positive = 0.001
    """A small number that is added to the variance, so that it is never 0."""
    gamma_initializer: Initializer = "ones"
    """How the factor gamma is filled before training."""
    beta_initializer: Initializer = "zeros"
    """How the offset beta is filled before training."""
    weight_decay: NonNegative | None = None
    """The decay of gamma, which works as among the weight keys."""
    bias_decay: NonNegative | None = None
    """The decay of beta, which works as among the weight keys."""

    def request_affine(
        self, init: InitLayerContext, shape: Sequence[int], dtype: DType | None = None
    ) -> None:
        for name, initializer, decay in (
            ("gamma", self.gamma_initializer, self.weight_decay),
            ("beta", self.beta_initializer, self.bias_decay),
        ):
            init.request_weight(
                name,
                shape,
                initializer,
                dtype=dtype,
                bin_dtype=init.weight_dtype,
                decay=decay,
                default_decay=self.weight_decay,
            )


def _with_last(axes: Sequence[int]) -> Layout:
    """The layout in which those axes are the fastest."""
    return (*(axis for axis in PLAIN if axis not in axes), *axes)


class LayerNormalization(Normalization, names="layer_normalization"):
    """Brings each sample to a mean of 0 and a variance of 1, then scales and shifts it.

    y = gamma * (x - mean) / sqrt(variance + epsilon) + beta, over the listed axes. gamma and beta
    are learned, and have the sizes of those axes.
    """

    axis: AxisNumbers
    """The axes over which the mean and the variance are taken; for a sequence, usually 3."""

    def finalize(self, init: InitLayerContext) -> Shape:
        axes = self.mixed_axes(init)
        init.layout = _with_last(axes)
        self.request_affine(init, [init.input[axis - 1] for axis in axes])
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        y, x = _matrix(run, run.output), _matrix(run, run.input)
        gamma, beta = (run.weights[name].reshape(-1) for name in ("gamma", "beta"))
        yield NormalizeRows(y, x, gamma, beta, self.epsilon, centres=True)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return sorted(set(self.axis))


class RmsNormalization(Layer, names="rms_normalization"):
    """Scales each row to a root mean square of 1, and then by the learned gamma.

    y = gamma * x / sqrt(the mean of x^2 + epsilon), along W.
    """

    epsilon: Positive = 1e-6
    """A small number that is added to the mean square, so that it is never 0."""
    gamma_initializer: Initializer = "ones"
    """How the factor gamma is filled before training."""
    weight_decay: NonNegative | None = None
    """The decay of gamma, which works as among the weight keys."""

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        shape = (init.input.width,)
        init.request_weight("gamma", shape, self.gamma_initializer, decay=self.weight_decay)
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        y, x = rows_of(run.output), rows_of(run.input)
        yield NormalizeRows(y, x, run.weights["gamma"], None, self.epsilon)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (3,)


class BatchNormalization(Normalization, names="batch_normalization"):
    """Brings each channel to a mean of 0 and a variance of 1 over the batch, to ease training.

    y = gamma * (x - mean) / sqrt(variance + epsilon) + beta, where gamma and beta are learned.
    Training uses the batch's mean and biased variance, and sets moving = momentum * moving + (1 -
    momentum) * the batch's. Inference, a frozen layer and a batch with one value for each position
    use the moving ones.
    """

    axis: AxisNumber | None = None
    """The axis that has a mean and a variance for each of its positions; by default C if there are
    several channels, and otherwise W."""
    momentum: Fraction = 0.9
    """How much of the moving mean and variance is kept at each step."""
    moving_mean_initializer: Initializer = "zeros"
    """How the moving mean is filled before training."""
    moving_variance_initializer: Initializer = "ones"
    """How the moving variance is filled before training."""

    def finalize(self, init: InitLayerContext) -> Shape:
        axis = init.settled["axis"] = self._axis(init.input.channels)
        init.layout, shape = _with_last([axis]), (init.input[axis - 1],)
        for name, initializer in (
            ("moving_mean", self.moving_mean_initializer),
            ("moving_variance", self.moving_variance_initializer),
        ):
            init.request_weight(
                name,
                shape,
                initializer,
                dtype=FLOAT32,
                bin_dtype=init.weight_dtype,
                has_gradient=False,
            )
        self.request_affine(init, shape, FLOAT32)
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        mean, variance = _statistics(run)
        if _uses_batch(run):
            yield ColumnMoments(mean, variance, _matrix(run, run.input))
            moving = {run.weights["moving_mean"]: mean, run.weights["moving_variance"]: variance}
            yield assign_all(
                {old: (value(new) - old) * (1 - self.momentum) + old for old, new in moving.items()}
            )
        vectors = _vector(run, "scale"), mean, variance, run.weights["gamma"], run.weights["beta"]
        scale, mean, variance, gamma, beta = (self._along_axis(run, each) for each in vectors)
        yield Normalize(run.output, scale, run.input, mean, variance, gamma, beta, self.epsilon)

    def calc_gradient(self, run: RunLayerContext) -> Ops:
        dy, x = _matrix(run, run.output_grad), _matrix(run, run.input)
        mean, correlation = _statistics(run)[0], _vector(run, "correlation")
        yield ColumnCorrelations(correlation, run.gradients["beta"], dy, x, mean)
        yield assign(run.gradients["gamma"], self._inverse_std(run) * correlation)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        """dx = scale * dy + slope * (x - mean) + intercept, where scale = gamma / std.

        The last two terms come through the batch's own variance and mean. With n values for each
        channel, slope = -scale * dgamma / (n * std), and intercept = -scale * dbeta / n.
        """
        scale, slope, intercept = (_vector(run, name) for name in ("scale", "slope", "intercept"))
        direct = value(self._along_axis(run, scale)) * run.output_grad
        if not _uses_batch(run):
            yield assign(run.input_grad, direct)
            return
        factor = value(scale) * (-scale.size / run.input.size)
        yield assign_all(
            {
                slope: factor * self._inverse_std(run) * run.gradients["gamma"],
                intercept: factor * run.gradients["beta"],
            }
        )
        centred = value(run.input) - self._along_axis(run, _statistics(run)[0])
        indirect = centred * self._along_axis(run, slope) + self._along_axis(run, intercept)
        yield assign(run.input_grad, direct + indirect)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (self._axis(init.input.channels),)

    def mixes_samples(self, trainable: bool) -> bool:
        return trainable

    def _axis(self, channels: int) -> int:
        return self.axis or (1 if channels > 1 else 3)

    def _inverse_std(self, run: RunLayerContext) -> Formula:
        return inverse_std(_statistics(run)[1], self.epsilon)

    def _along_axis(self, run: RunLayerContext, vector: View) -> View:
        """The vector, ready to be broadcast over the input."""
        return along(self._axis(run.input.shape[1]), vector)


def _matrix(run: RunLayerContext, view: View) -> View:
    """The view with one column for each value of gamma."""
    return view.reshape(-1, run.weights["gamma"].size)


def _vector(run: RunLayerContext, name: str) -> View:
    """A tensor of the layer's own, with gamma's shape."""
    return run.tensor(name, run.weights["gamma"].shape)


def _uses_batch(run: RunLayerContext) -> bool:
    """Whether batch norm uses the batch's statistics, and not the moving ones."""
    return run.training and run.trainable and run.input.size > run.weights["gamma"].size


def _statistics(run: RunLayerContext) -> tuple[View, View]:
    """The mean and the variance that batch norm uses."""
    if _uses_batch(run):
        return _vector(run, "mean"), _vector(run, "variance")
    return run.weights["moving_mean"], run.weights["moving_variance"]
