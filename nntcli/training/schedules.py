"""Learning-rate schedules."""

from nntcli.config.spec import Exponential, ScheduleKeys


def learning_rate(schedule: ScheduleKeys, iteration: int) -> float:
    """`iteration` counts trained batches from 0, across epochs."""
    if isinstance(schedule, Exponential):
        return float(
            schedule.learning_rate * schedule.decay_rate ** (iteration / schedule.decay_steps)
        )
    return schedule.learning_rate
