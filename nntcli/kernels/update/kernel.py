"""The optimizers' step; `Coefficients` has the formula."""

from typing import NamedTuple

from nntcli.kernels.access import LINE_FLOATS, load, prefetch, prefetch_for_write, store
from nntcli.kernels.language import Floats, helper, kernel
from nntcli.kernels.schedule import TASK_FLOATS
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import sqrt


class State(NamedTuple):
    """A weight, its moments and its average, which have the same strides. Unused ones are null."""

    weight: Floats
    first_moment: Floats
    second_moment: Floats
    average: Floats
    coefficients: Floats
    decay: float


@helper
def prefetch_state(state: State, offset: int, count: int) -> None:
    """Prefetches `count` values from `offset` on, while their gradient is being computed."""
    for at in range(offset, offset + count, LINE_FLOATS):
        prefetch_for_write(state.weight + at)
        if state.second_moment:
            prefetch(state.first_moment + at)
            prefetch(state.second_moment + at)
        if state.average:
            prefetch(state.average + at)


@helper
def update_span(gradient: Floats, count: int, offset: int, state: State, factor: float) -> None:
    """Applies gradient[count] to the weight, its moments and its average from `offset` on."""
    weight, first_moment, second_moment, average, coefficients, decay = state
    rate, shrink, epsilon = coefficients[0], coefficients[1], coefficients[6]
    first_keep, first_gain = coefficients[2], coefficients[3]
    second_keep, second_gain = coefficients[4], coefficients[5]
    average_gain = coefficients[7]
    for i in range(0, count, LANES):
        at, lanes = offset + i, count - i
        value = load(weight + at, lanes)
        step = total = factor * load(gradient + i, lanes) + decay * value
        if first_moment:
            step = first_keep * load(first_moment + at, lanes) + first_gain * total
            store(first_moment + at, step, lanes)
        if second_moment:
            second = second_keep * load(second_moment + at, lanes) + second_gain * total * total
            store(second_moment + at, second, lanes)
            step = step / (sqrt(second) + epsilon)
        value = value - (shrink * value + rate * step)
        store(weight + at, value, lanes)
        if average:
            mean = load(average + at, lanes)
            store(average + at, mean + average_gain * (value - mean), lanes)


@kernel
def apply_gradient(
    task: int,
    weight: Floats,
    gradient: Floats,
    first_moment: Floats,
    second_moment: Floats,
    average: Floats,
    coefficients: Floats,
    decay: float,
    factor: Floats,
    count: int,
) -> None:
    """weight, gradient, and the moments and the average if they are given: [count]"""
    start, end = share(task, TASK_FLOATS, count)
    gain = factor[0] if factor else 1.0
    if not gain < 0:  # unlike `gain >= 0`, this lets NaN through
        state = State(weight, first_moment, second_moment, average, coefficients, decay)
        update_span(gradient + start, end - start, start, state, gain)
