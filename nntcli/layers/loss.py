"""Loss layers. Each takes a label of its input's shape, and outputs the prediction."""

from collections.abc import Sequence
from typing import ClassVar

from nntcli.config.spec import LossReduction
from nntcli.config.values import Fraction, Shape
from nntcli.layers.activation import prepare_softmax
from nntcli.layers.context import InitLayerContext, RunLayerContext, TokenMean, rows_of
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.controls import LOSS
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.formula import Formula, Term, log, maximum, sigmoid, softplus, value
from nntcli.ops.loss import CountScored, SoftmaxCrossEntropy
from nntcli.ops.map import assign
from nntcli.ops.reduction import Sum, add_to_loss
from nntcli.ops.rowwise import Softmax
from nntcli.ops.tensor import PLAIN, Role, View

FLOOR = 1e-20  # added to a probability that is divided by, or whose logarithm is taken


class Labelled(Layer):
    """A layer that takes a label."""

    labels_are_probabilities: ClassVar[bool] = True

    @property
    def takes_class_numbers(self) -> bool:
        """Whether it can work on int32 class numbers. Otherwise it gets them as one-hot floats."""
        return False

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout, init.dtype = PLAIN, FLOAT32  # as labels are stored
        init.function = init.input_function
        return init.input


class Loss(Labelled):
    """The loss is the sum of `cost` over all values, divided by `divisor`."""

    def predict(self, run: RunLayerContext) -> Ops:
        yield assign(run.output, run.input)

    def cost(self, run: RunLayerContext, label: Formula) -> Formula:
        """Each value's term of the loss."""
        raise NotImplementedError

    def slope(self, run: RunLayerContext, label: Formula) -> Formula:
        """The derivative of a sample's cost with respect to the input."""
        return value(run.output) - label

    def divisor(self, run: RunLayerContext) -> float:
        return run.input.size

    def label(self, run: RunLayerContext) -> Formula:
        assert run.label
        return value(run.label)

    def forward(self, run: RunLayerContext) -> Ops:
        yield from self.predict(run)
        if run.label:
            costs = run.tensor("costs", run.input.shape)
            if run.class_weights and not run.class_weights.absent:
                shares = run.tensor("class_shares", run.input.shape)
                yield assign(shares, value(run.label) * run.class_weights.present)
                yield Sum(run.tensor("row_weights", (*shares.shape[:3], 1)), shares)
            yield assign(costs, self.cost(run, self.label(run)) * _weight(run))
            yield from add_to_loss(costs, run.loss_weight * run.share / self.divisor(run))

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        slope = self.slope(run, self.label(run)) * (run.loss_weight * run.share / self.divisor(run))
        yield assign(run.input_grad, slope * _weight(run) * run.loss_scale)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (3,)


def _weight(run: RunLayerContext) -> Term:
    if run.slot_weights:
        return value(run.slot_weights) * _class_weight(run)
    return _class_weight(run)


def _class_weight(run: RunLayerContext) -> Term:
    if not (run.class_weights and run.label):
        return 1
    present, absent = run.class_weights
    if absent:
        return (value(present) - absent) * run.label + absent
    return run.kept("row_weights")


class MeanSquaredError(Loss, names="mse"):
    """The loss for predicting numbers: the mean of (x - label)^2 over all values."""

    labels_are_probabilities = False

    def cost(self, run: RunLayerContext, label: Formula) -> Formula:
        return (value(run.input) - label) ** 2

    def slope(self, run: RunLayerContext, label: Formula) -> Formula:
        return (value(run.input) - label) * 2


class ConstantDerivative(Loss, names="constant_derivative"):
    """A loss for tests. It is 1, and so is the derivative of every value."""

    labels_are_probabilities = False

    def forward(self, run: RunLayerContext) -> Ops:
        yield from self.predict(run)
        if run.label:
            yield assign(LOSS, value(LOSS) + run.share)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        yield assign(run.input_grad, run.loss_scale)


class CrossEntropy(Loss):
    label_smoothing: Fraction = 0.0
    """How far labels are moved towards equal probabilities for all classes."""

    function: ClassVar[str]

    def finalize(self, init: InitLayerContext) -> Shape:
        if init.input_function == self.function:
            cause = f"{self.type} applies {self.function} itself, so it would be applied twice"
            raise init.error("type", cause, f"Remove the {self.function} before it.")
        super().finalize(init)
        init.function = self.function
        return init.input

    def label(self, run: RunLayerContext) -> Formula:
        classes = run.input.shape[3] if self.function == "softmax" else 2
        return super().label(run) * (1 - self.label_smoothing) + self.label_smoothing / classes


class CrossSigmoid(CrossEntropy, names="cross_sigmoid"):
    """The loss for answers of yes or no, with one output for each question.

    It outputs sigmoid(x). The loss is the mean binary cross entropy over all values.
    """

    function = "sigmoid"

    def predict(self, run: RunLayerContext) -> Ops:
        yield assign(run.output, sigmoid(run.input))

    def cost(self, run: RunLayerContext, label: Formula) -> Formula:
        return softplus(run.input) - label * run.input


class CrossSoftmax(CrossEntropy, names="cross_softmax"):
    """The loss for choosing one of several classes.

    It outputs p = softmax(x) along W. A sample's loss is the sum of -label * ln(p). A row whose
    class number is -100 is not scored.
    """

    loss_reduction: LossReduction = "sample_mean"
    """Whether a batch's summed loss is divided by its samples or by its scored rows."""

    function = "softmax"

    @property
    def takes_class_numbers(self) -> bool:
        return type(self) is CrossSoftmax  # a subclass may have another `cost`

    def finalize(self, init: InitLayerContext) -> Shape:
        prepare_softmax(init)
        return super().finalize(init)

    def predict(self, run: RunLayerContext) -> Ops:
        log_sums = run.tensor("log_sums", (*run.input.shape[:3], 1)) if run.label else None
        yield Softmax(rows_of(run.output), rows_of(run.input), log_sums)

    def cost(self, run: RunLayerContext, label: Formula) -> Formula:
        return label * (value(run.kept("log_sums")) - run.input)

    def divisor(self, run: RunLayerContext) -> float:
        if self.loss_reduction == "token_mean":
            return rows_of(run.input).shape[0] * run.loss_weight
        return run.batch

    def forward(self, run: RunLayerContext) -> Ops:
        if not run.class_numbers:
            yield from super().forward(run)
            return
        every_label, mean = run.class_numbers
        losses = run.tensor("losses", (rows_of(run.input).shape[0],))
        if mean:
            if run.samples.start == 0:
                yield CountScored(mean.tokens, every_label)
            scale = run.tensor("scale", (1,))
            yield assign(scale, value(run.loss_scale) / maximum(1, mean.tokens))
            yield self._from_class_numbers(run, losses, 1.0, scale)
            yield from _add_to_token_mean(run, losses, mean)
        else:
            factor, scale = run.loss_weight * run.share / self.divisor(run), None
            late_factor = run.loss_scale
            if run.slot_weights:  # an empty slot is UNSCORED, and the others weigh as the first
                slot_weight = value(run.slot_weights.reshape(-1).slice(0, range(1)))
                late_factor = slot_weight * late_factor
            if isinstance(late_factor, Formula):
                scale = run.tensor("scale", (1,))
                yield assign(scale, late_factor)
            yield self._from_class_numbers(run, losses, factor, scale)
            if run.slot_weights:
                unweighted, losses = losses, run.tensor("weighted_losses", losses.shape)
                yield assign(losses, slot_weight * unweighted)
            yield from add_to_loss(losses, factor)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        if run.class_numbers:
            yield assign(run.input_grad, run.kept("derivative"))
        else:
            yield from super().calc_derivative(run)

    def _from_class_numbers(
        self, run: RunLayerContext, losses: View, factor: float, scale: View | None
    ) -> SoftmaxCrossEntropy:
        """The forward pass also computes the derivative, which can then overwrite the logits."""
        assert run.label
        derivative = None
        if run.wants_derivatives[0]:
            derivative = rows_of(run.keep("derivative", run.input, Role.DERIVATIVE))
        return SoftmaxCrossEntropy(
            derivative=derivative,
            losses=losses,
            predictions=None if run.training else run.output.reshape(-1),
            logits=rows_of(run.input),
            labels=run.label.reshape(-1),
            class_weights=run.class_weights.present if run.class_weights else None,
            scale=scale if derivative else None,
            factor=factor,
            smoothing=self.label_smoothing,
        )


def _add_to_token_mean(run: RunLayerContext, losses: View, mean: TokenMean) -> Ops:
    """Adds these samples' part to the batch's mean. After the last part, adds that to the loss."""
    total = run.tensor("total", (1,))
    yield Sum(total, losses)
    share = value(total) / maximum(1, mean.tokens)
    yield assign(mean.loss, share if run.samples.start == 0 else share + mean.loss)
    if run.samples.stop == run.whole_batch:
        yield assign(LOSS, value(LOSS) + mean.loss)


class Divergence(Loss, names="kld"):
    """The Kullback-Leibler divergence, a loss for labels that are probabilities.

    The input p must be probabilities too. A sample's loss is the sum of label * ln(label / p).
    """

    def cost(self, run: RunLayerContext, label: Formula) -> Formula:
        return label * (log(label + FLOOR) - log(value(run.output) + FLOOR))

    def slope(self, run: RunLayerContext, label: Formula) -> Formula:
        return -label / (value(run.output) + FLOOR)

    def divisor(self, run: RunLayerContext) -> float:
        return run.batch


class SoftmaxDivergence(CrossSoftmax, names="kld_softmax"):
    """The loss `kld` for an input of logits. It outputs softmax(x).

    With `loss = kld`, it replaces a last softmax.
    """

    def cost(self, run: RunLayerContext, label: Formula) -> Formula:
        return super().cost(run, label) + label * log(label + FLOOR)
