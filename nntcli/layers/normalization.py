"""Normalization layers."""

from collections.abc import Sequence
from math import gcd

from nntcli.config.values import AxisNumber, AxisNumbers, Fraction, NonNegative, Positive, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext, along
from nntcli.layers.layer import Layer, Ops
from nntcli.layers.weight import Initializer
from nntcli.ops.dividing import WIDEST_VECTOR
from nntcli.ops.dtypes import FLOAT32, DType
from nntcli.ops.formula import Formula, sqrt, value
from nntcli.ops.map import assign, assign_all
from nntcli.ops.normalization import JoinMoments, PartialCorrelations, PartialMoments, new_partials
from nntcli.ops.reduction import Sum
from nntcli.ops.rowwise import Standardize, StandardizeDerivative
from nntcli.ops.tensor import PLAIN, Layout, View


class Normalization(Layer):
    epsilon: Positive = 0.001
    gamma_initializer: Initializer = "ones"
    beta_initializer: Initializer = "zeros"
    weight_decay: NonNegative | None = None
    bias_decay: NonNegative | None = None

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
    return (*(axis for axis in PLAIN if axis not in axes), *axes)


class LayerNormalization(Normalization, names="layer_normalization"):
    """y = gamma * (x - mean) / sqrt(variance + epsilon) + beta, over each sample's listed axes.

    gamma and beta have the sizes of those axes. For decay, gamma is a weight and beta a bias.
    """

    axis: AxisNumbers

    def finalize(self, init: InitLayerContext) -> Shape:
        axes = self.mixed_axes(init)
        init.layout = _with_last(axes)
        self.request_affine(init, [init.input[axis - 1] for axis in axes])
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        x, shape = run.input, run.input.shape
        sizes = [size if axis in self.axis else 1 for axis, size in enumerate(shape)]
        gamma, beta = (run.weights[name].reshape(*sizes) for name in ("gamma", "beta"))
        unit = run.tensor("unit", shape, x.memory_order, exact=False)
        inverse = run.tensor("inverse", (x.size // gamma.size,))
        yield Standardize(
            unit.reshape(-1, gamma.size), inverse, x.reshape(-1, gamma.size), self.epsilon
        )
        yield assign(run.output, value(unit) * gamma + beta)

    def calc_gradient(self, run: RunLayerContext) -> Ops:
        dy, unit = _matrix(run, run.output_grad), _matrix(run, run.kept("unit"))
        partials = {name: new_partials(f"{run.name}:{name}", dy) for name in ("gamma", "beta")}
        yield PartialCorrelations(partials["gamma"], partials["beta"], dy, unit)
        for name, gradient in run.gradients.items():
            yield Sum(gradient.reshape(-1), partials[name])

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        views = run.input_grad, run.output_grad, run.kept("unit")
        dx, dy, unit = (_matrix(run, view) for view in views)
        yield StandardizeDerivative(dx, dy, unit, run.kept("inverse"), run.weights["gamma"])

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return sorted(set(self.axis))


class BatchNormalization(Normalization, names="batch_normalization"):
    """y = gamma * (x - mean) / sqrt(variance + epsilon) + beta, for each position along `axis`.

    `axis` is C if there are several channels, and otherwise W. Training uses the batch's mean and
    biased variance, and sets moving = momentum * moving + (1 - momentum) * the batch's. Inference,
    a frozen layer and a batch with one value for each position use the moving ones.
    """

    axis: AxisNumber | None = None
    momentum: Fraction = 0.9
    moving_mean_initializer: Initializer = "zeros"
    moving_variance_initializer: Initializer = "ones"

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
        x = _matrix(run, run.input)
        mean, variance = _statistics(run)
        scale = _vector(run, "scale")
        if _uses_batch(run):
            means, squares = (
                new_partials(f"{run.name}:{name}", x) for name in ("means", "squares")
            )
            yield PartialMoments(means, squares, x)
            yield JoinMoments(mean, variance, means, squares, *x.shape)
            moving = {run.weights["moving_mean"]: mean, run.weights["moving_variance"]: variance}
            yield assign_all(
                {old: (value(new) - old) * (1 - self.momentum) + old for old, new in moving.items()}
            )
        yield assign(scale, self._inverse(run) * run.weights["gamma"])
        centre, factor, shift = self._spread(run, mean, scale, run.weights["beta"])
        yield assign(run.output, (value(run.input) - centre) * factor + shift)

    def calc_gradient(self, run: RunLayerContext) -> Ops:
        mean = _statistics(run)[0]
        channels = mean.size
        # A few channels would leave most of a vector idle, so several pixels make one row.
        pixels = gcd(run.input.size // channels, WIDEST_VECTOR) if channels < WIDEST_VECTOR else 1
        if pixels > 1:
            repeated = run.tensor("repeated_mean", (pixels, channels))
            yield assign(repeated, mean)
            mean = repeated
        dy, x = (view.reshape(-1, mean.size) for view in (run.output_grad, run.input))
        products, totals = (
            new_partials(f"{run.name}:{name}", x) for name in ("products", "totals")
        )
        yield PartialCorrelations(products, totals, dy, x, mean)
        yield Sum(_vector(run, "correlation"), products.reshape(-1, channels))
        yield Sum(run.gradients["beta"], totals.reshape(-1, channels))
        yield assign(run.gradients["gamma"], self._inverse(run) * _vector(run, "correlation"))

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        """dx = scale * (dy - the mean of dy - what x explains of dy)"""
        scale, slope, level = (_vector(run, name) for name in ("scale", "slope", "level"))
        factor, centre, tilt, shift = self._spread(run, scale, _statistics(run)[0], slope, level)
        if not _uses_batch(run):
            yield assign(run.input_grad, factor * run.output_grad)
            return
        share = value(scale) * (-scale.size / run.input.size)
        yield assign_all(
            {
                slope: share * self._inverse(run) * run.gradients["gamma"],
                level: share * run.gradients["beta"],
            }
        )
        yield assign(
            run.input_grad, factor * run.output_grad + ((value(run.input) - centre) * tilt + shift)
        )

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (self._axis(init.input.channels),)

    def mixes_samples(self, trainable: bool) -> bool:
        return trainable

    def _axis(self, channels: int) -> int:
        return self.axis or (1 if channels > 1 else 3)

    def _inverse(self, run: RunLayerContext) -> Formula:
        return 1 / sqrt(value(_statistics(run)[1]) + self.epsilon)

    def _spread(self, run: RunLayerContext, *vectors: View) -> list[Formula]:
        return [value(along(self._axis(run.input.shape[1]), vector)) for vector in vectors]


def _matrix(run: RunLayerContext, view: View) -> View:
    return view.reshape(-1, run.weights["gamma"].size)


def _vector(run: RunLayerContext, name: str) -> View:
    return run.tensor(name, run.weights["gamma"].shape)


def _uses_batch(run: RunLayerContext) -> bool:
    return run.training and run.trainable and run.input.size > run.weights["gamma"].size


def _statistics(run: RunLayerContext) -> tuple[View, View]:
    if _uses_batch(run):
        return _vector(run, "mean"), _vector(run, "variance")
    return run.weights["moving_mean"], run.weights["moving_variance"]
