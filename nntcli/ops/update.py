"""The optimizers' step."""

from typing import NamedTuple

from nntcli.ops.op import Input, MaybeInput, MaybeUpdated, Op, Updated


class Coefficients(NamedTuple):
    """What `ApplyGradient.coefficients` holds, in order; `StartStep` computes them.

    g = factor * gradient + decay * weight
    first  = first_keep * first + first_gain * g
    second = second_keep * second + second_gain * g * g
    weight = weight - shrink * weight - rate * (g, or first, or first / (sqrt(second) + epsilon))
    average = average + average_gain * (weight - average)
    """

    rate: float
    shrink: float = 0.0
    first_keep: float = 0.0
    first_gain: float = 0.0
    second_keep: float = 0.0
    second_gain: float = 0.0
    epsilon: float = 0.0
    average_gain: float = 0.0


class ApplyGradient(Op, kernel="apply_gradient"):
    weight: Updated
    gradient: Input
    coefficients: Input
    decay: float
    first_moment: MaybeUpdated = None
    second_moment: MaybeUpdated = None
    factor: MaybeInput = None  # one value, by default 1; a negative one cancels the update
    average: MaybeUpdated = None
