"""Dropout."""

from nntcli.config.values import Fraction
from nntcli.layers.arithmetic import ElementWise
from nntcli.layers.context import RunLayerContext
from nntcli.ops.formula import Formula, drop
from nntcli.ops.tensor import View


def dropout(
    run: RunLayerContext,
    x: Formula,
    rate: float,
    like: View,
    name: str = "mask",
    batch_axis: int = 0,
) -> Formula:
    """No mask is stored: the backward pass generates the same random numbers again."""
    return drop(x, run.noise(name, like, batch_axis), rate) if run.training and rate else x


class Dropout(ElementWise, names="dropout"):
    """Zeroes random values in training, against overfitting, and scales up the rest to match."""

    dropout_rate: Fraction
    """The probability that a value is zeroed."""

    def formula(self, run: RunLayerContext, *inputs: Formula) -> Formula:
        return dropout(run, inputs[0], self.dropout_rate, run.output)
