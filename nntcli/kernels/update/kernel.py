"""The optimizers' step; `Coefficients` has the formula."""

from typing import NamedTuple

from nntcli.kernels.access import LINE_FLOATS, load, prefetch, prefetch_for_write, store
from nntcli.kernels.language import Floats, helper, kernel
from nntcli.kernels.schedule import TASK_FLOATS
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import sqrt


class State(NamedTuple):
    weight: Floats
    first_moment: Floats
    second_moment: Floats
    coefficients: Floats
    decay: float


@helper
def prefetch_state(state: State, offset: int, count: int) -> None:
    """So that it arrives while its gradient is worked out."""
    for at in range(offset, offset + count, LINE_FLOATS):
        prefetch_for_write(state.weight + at)
        if state.second_moment:
            prefetch(state.first_moment + at)
            prefetch(state.second_moment + at)


@helper
def update_span(gradient: Floats, count: int, offset: int, state: State, factor: float) -> None:
    """Apply gradient[count] to the weight and its moments from `offset` on."""
    weight, first_moment, second_moment, coefficients, decay = state
    rate, shrink, epsilon = coefficients[0], coefficients[1], coefficients[6]
    first_keep, first_gain = coefficients[2], coefficients[3]
    second_keep, second_gain = coefficients[4], coefficients[5]
    for i in range(0, count, LANES):
        at, left = offset + i, count - i
        value = load(weight + at, left)
        step = slope = factor * load(gradient + i, left) + decay * value
        if first_moment:
            step = first_keep * load(first_moment + at, left) + first_gain * slope
            store(first_moment + at, step, left)
        if second_moment:
            second = second_keep * load(second_moment + at, left) + second_gain * slope * slope
            store(second_moment + at, second, left)
            step = step / (sqrt(second) + epsilon)
        store(weight + at, value - (shrink * value + rate * step), left)


@kernel
def apply_gradient(
    task: int,
    weight: Floats,
    gradient: Floats,
    first_moment: Floats,
    second_moment: Floats,
    coefficients: Floats,
    decay: float,
    factor: Floats,
    count: int,
) -> None:
    """weight, gradient and the moments that are given: [count]"""
    start, end = share(task, TASK_FLOATS, count)
    gain = factor[0] if factor else 1.0
    if not gain < 0:
        state = State(weight, first_moment, second_moment, coefficients, decay)
        update_span(gradient + start, end - start, start, state, gain)
