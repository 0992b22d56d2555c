"""Dropout."""

from nntcli.config.values import Fraction
from nntcli.layers.arithmetic import ElementWise
from nntcli.layers.context import RunLayerContext
from nntcli.ops.formula import Formula, Term, if_greater
from nntcli.ops.tensor import View


def dropout_mask(
    run: RunLayerContext, rate: float, like: View, name: str = "mask", batch_axis: int = 0
) -> Term:
    """What to multiply by. It is drawn again, alike, for the derivative."""
    if not (run.training and rate):
        return 1
    return if_greater(rate, run.noise(name, like, batch_axis), 0, 1 / (1 - rate))


class Dropout(ElementWise, names="dropout"):
    """In training, zeroes each value with probability `dropout_rate` and scales up the rest."""

    dropout_rate: Fraction

    def formula(self, run: RunLayerContext, *inputs: Formula) -> Formula:
        return inputs[0] * dropout_mask(run, self.dropout_rate, run.output)
