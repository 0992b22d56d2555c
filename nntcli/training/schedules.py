"""Learning-rate schedules."""

from bisect import bisect_left
from math import cos, pi

from nntcli.config.optimizers import Cosine, Exponential, Linear, ScheduleKeys, Stepwise


def learning_rate(schedule: ScheduleKeys, iteration: int) -> float:
    """`iteration` counts trained batches from 0, across epochs."""
    match schedule:
        case Exponential():
            return float(
                schedule.learning_rate * schedule.decay_rate ** (iteration / schedule.decay_steps)
            )
        case Stepwise():
            return schedule.learning_rate[bisect_left(schedule.iteration, iteration)]
        case Cosine():
            left = (1 + cos(pi * (iteration / schedule.decay_steps % 1))) / 2
        case Linear():
            left = max(1 - iteration / schedule.decay_steps, 0)
        case _:
            return schedule.learning_rate
    return left * schedule.max_learning_rate + (1 - left) * schedule.min_learning_rate
