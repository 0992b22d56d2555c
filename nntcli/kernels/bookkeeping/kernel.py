"""The start and the end of a training step, in scalar float64 arithmetic.

Kernels cannot call the C library, so powers and the sine are computed here.
"""

from math import inf, pi

from llvmlite import ir
from numpy import float64

from nntcli.kernels.language import Builder, Floats, Ints, call_llvm, helper, instruction, kernel
from nntcli.ops.axes import Float64Table
from nntcli.ops.bookkeeping import (
    LARGEST_LOSS_SCALE,
    STEPS_TO_DOUBLE,
    Curve,
    Hyperparameters,
    RateSchedule,
    StepOutcome,
)
from nntcli.ops.controls import ITERATION
from nntcli.ops.update import Coefficients

STEPWISE, EXPONENTIAL, LINEAR, COSINE = map(int, Curve)
APPLIED, RETRY, DIVERGED = map(int, StepOutcome)
COEFFICIENT_COUNT = len(Coefficients._fields)
SINE_DEGREE = 23  # the first term left out is below 1e-20


@instruction
def square_root(build: Builder, x: float64) -> float64:
    return call_llvm(build, "llvm.sqrt.f64", ir.DoubleType(), x)


@helper
def power(base: float64, exponent: int) -> float64:
    """By repeated squaring. The exponent is 0 or more."""
    result = float64(1)
    while exponent:
        if exponent % 2:
            result *= base
        base *= base
        exponent //= 2
    return result


@helper
def sine(x: float) -> float:
    """The Taylor series in Horner's form, for x from 0 to pi / 2."""
    series = 1.0
    for n in range(SINE_DEGREE, 1, -2):
        series = 1 - series * (x * x / (n * (n - 1)))
    return x * series


@helper
def learning_rate_at(schedule: RateSchedule, iteration: int, run_steps: int) -> float:
    warmup_steps = schedule.warmup_steps + int(schedule.warmup_ratio * run_steps + 0.5)
    rate = curve_at(schedule, iteration, warmup_steps, run_steps)
    if iteration < warmup_steps:
        return rate * (iteration + 1) / warmup_steps
    return rate


@helper
def curve_at(schedule: RateSchedule, iteration: int, warmup_steps: int, run_steps: int) -> float:
    rates = schedule.rates
    if schedule.curve == STEPWISE:
        passed = 0
        while passed < schedule.boundary_count and schedule.boundaries[passed] < iteration:
            passed += 1
        return rates[passed]
    decay_steps = schedule.decay_steps or max(run_steps - warmup_steps, 1)
    periods, steps = divmod(max(iteration - warmup_steps, 0), decay_steps)
    if schedule.curve == EXPONENTIAL:
        # Whole periods are taken apart, so that rounding errors do not grow with the run.
        decay = power(schedule.decay_rate, periods) * power(schedule.decay_per_step, steps)
        return rates[0] * decay
    restarts = schedule.curve == COSINE and schedule.decay_steps > 0
    if periods and not restarts:
        return rates[1]
    remaining = 1 - steps / decay_steps
    if schedule.curve == COSINE:
        root = sine(pi / 2 * remaining)  # (1 + cos(pi * t)) / 2 = sin(pi / 2 * (1 - t)) ^ 2
        remaining = root * root
    return remaining * rates[0] + (1 - remaining) * rates[1]


@helper
def average_gain_at(decay: float64, iteration: int) -> float:
    """The share that this step's weights get in their average.

    Early weights are far from the final ones, so the average reaches back over only about a tenth
    of the steps so far, until `decay` is the tighter limit. This is TensorFlow's warm-up.
    """
    return 1 - min(decay, (1 + iteration) / (10 + iteration))


@helper
def coefficients_at(
    keys: Hyperparameters, iteration: int, rate: float, weight_decay: float
) -> Coefficients:
    beta1, beta2 = keys.beta1, keys.beta2
    average_gain = average_gain_at(keys.average_decay, iteration)
    if not keys.is_adam:
        return Coefficients(rate, 0.0, beta1, 1.0, 0.0, 0.0, 0.0, average_gain)
    first_bias = 1 - power(beta1, iteration + 1)
    second_bias = square_root(1 - power(beta2, iteration + 1))
    return Coefficients(
        rate=rate * second_bias / first_bias,
        shrink=rate * weight_decay,
        first_keep=beta1,
        first_gain=1 - beta1,
        second_keep=beta2,
        second_gain=1 - beta2,
        epsilon=keys.epsilon * second_bias if keys.adds_epsilon_last else keys.epsilon,
        average_gain=average_gain,
    )


@kernel
def start_step(
    clock: Ints,
    loss: Floats,
    learning_rate: Floats,
    coefficients: Floats,
    rate_schedule: RateSchedule,
    hyperparameters: Hyperparameters,
    weight_decays: Float64Table,
    rate_factors: Float64Table,
    run_steps: Ints,
    groups: int,
) -> None:
    """coefficients: [groups, COEFFICIENT_COUNT]; weight_decays, rate_factors: [groups]"""
    iteration = clock[ITERATION]
    rate = learning_rate_at(rate_schedule, iteration, run_steps[0] if run_steps else 0)
    loss[0] = 0
    learning_rate[0] = rate
    for group in range(groups):
        own_rate = rate * rate_factors[group]
        row = coefficients_at(hyperparameters, iteration, own_rate, weight_decays[group])
        for column in range(COEFFICIENT_COUNT):
            coefficients[group * COEFFICIENT_COUNT + column] = row[column]


@helper
def adjust_loss_scale(gradient_norm: float, loss_scale: Floats, steps_at_scale: Ints) -> int:
    """Returns the step's outcome."""
    if gradient_norm < inf:  # false for NaN too
        steps_at_scale[0] += 1
        if steps_at_scale[0] == STEPS_TO_DOUBLE:
            loss_scale[0] = min(2 * loss_scale[0], LARGEST_LOSS_SCALE)
            steps_at_scale[0] = 0
        return APPLIED
    if loss_scale[0] <= 1:
        return DIVERGED
    loss_scale[0] /= 2
    steps_at_scale[0] = 0
    return RETRY


@kernel
def finish_step(
    clock: Ints, outcome: Ints, gradient_norm: Floats, loss_scale: Floats, steps_at_scale: Ints
) -> None:
    """All but the clock hold one value."""
    outcome[0] = APPLIED
    if loss_scale:
        outcome[0] = adjust_loss_scale(gradient_norm[0], loss_scale, steps_at_scale)
    if outcome[0] == APPLIED:
        clock[ITERATION] += 1
