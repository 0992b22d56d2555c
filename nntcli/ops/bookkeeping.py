"""The first and the last op of a training step.

They keep the iteration counter, the learning rate and the loss scale, so whoever runs the steps
only has to supply batches.
"""

from enum import IntEnum
from typing import NamedTuple

from numpy import float64

from nntcli.ops.axes import Float64Table, Table
from nntcli.ops.op import Input, MaybeInput, MaybeUpdated, Op, Output, Updated

STEPS_TO_DOUBLE = 2000
LARGEST_LOSS_SCALE = 2.0**32


class Curve(IntEnum):
    """How the learning rate depends on the iteration, which counts from 0 across epochs.

    t is the iteration minus the steps of the warm-up, in which the rate rises to the curve's.
    """

    STEPWISE = 0  # rates[the number of boundaries below the iteration]
    EXPONENTIAL = 1  # rates[0] * decay_rate ^ (t / decay_steps)
    LINEAR = 2  # from rates[0] to rates[1] in decay_steps, and then rates[1]
    COSINE = 3  # from rates[0] to rates[1] along half a cosine wave, again every decay_steps


class RateSchedule(NamedTuple):
    curve: int
    rates: Float64Table
    boundaries: Table = Table()
    boundary_count: int = 0
    decay_steps: int = 1  # 0 is the rest of the run, after which the rate stays at rates[1]
    decay_rate: float64 = float64(1)
    decay_per_step: float64 = float64(1)  # decay_rate ^ (1 / decay_steps)
    warmup_steps: int = 0
    warmup_ratio: float64 = float64(0)  # of the run, instead of `warmup_steps`


class Hyperparameters(NamedTuple):
    """Of Adam, or else of SGD, whose momentum is `beta1`."""

    is_adam: bool
    beta1: float64
    beta2: float64 = float64(0)
    epsilon: float64 = float64(0)
    adds_epsilon_last: bool = False  # after correcting the second moment's bias, as PyTorch does
    average_decay: float64 = float64(0)


class StartStep(Op, kernel="start_step"):
    """Clears the loss, and computes this iteration's learning rate and `Coefficients` in float64.

    `coefficients` has a row for each group of weights, which has one of the decoupled
    `weight_decays` and one of the `rate_factors`.
    """

    clock: Input
    loss: Output
    learning_rate: Output
    coefficients: Output
    rate_schedule: RateSchedule
    hyperparameters: Hyperparameters
    weight_decays: Float64Table
    rate_factors: Float64Table
    run_steps: MaybeInput = None  # the length of the run, if the schedule depends on it

    @property
    def groups(self) -> int:
        return len(self.weight_decays)


class StepOutcome(IntEnum):
    APPLIED = 0
    RETRY = 1  # float16 overflowed, so no weight has changed; run the same batch again
    DIVERGED = 2  # it overflowed, and the loss scale cannot be lowered any further


class FinishStep(Op, kernel="finish_step"):
    """Sets the `StepOutcome`, and counts the iteration if it was applied.

    A dynamic loss scale keeps float16 derivatives between underflow and overflow. It is halved
    when the gradient's norm is not finite, and doubled after STEPS_TO_DOUBLE good steps in a row.
    """

    clock: Updated
    outcome: Output
    gradient_norm: MaybeInput = None  # these three are given together, or not at all
    loss_scale: MaybeUpdated = None
    steps_at_scale: MaybeUpdated = None
