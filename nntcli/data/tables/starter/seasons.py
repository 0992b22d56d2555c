"""Finds the season of a series: the number of rows after which it most nearly repeats."""

import numpy as np
from numpy.typing import NDArray

from nntcli.data.preparation import Clock
from nntcli.data.tables.dates import DAY, HOUR

MIN_SEASONS, MAX_SEASON = 5, 1024
MIN_CALENDAR_SEASONS, MAX_SHORT_SEASON = 3, 60  # three years of months or of weeks are enough
YEAR = 365.25 * DAY
CALENDAR_DIP, OTHER_DIP = 0.9, 0.6
"""A season's error is at most this share of the errors between seasons. A dip needs to be less
deep if the calendar explains it."""
MIN_GAIN, MIN_GAIN_OF_ALL = 0.1, 0.02
"""A longer season must cut a shorter one's error by these shares of it, and of the usual error."""


def find_season(series: list[NDArray[np.float64]], clock: Clock | None) -> int:
    """Returns 1 if there is none. `series` are stretches of consecutive values, without NaN."""
    rows = max(map(len, series))
    longest = max(rows // MIN_SEASONS, min(rows // MIN_CALENDAR_SEASONS, MAX_SHORT_SEASON))
    longest = min(longest, MAX_SEASON)
    if longest < 2:
        return 1
    long_enough = (each for each in series if len(each) > 2 * longest)
    errors = np.sum([_errors_by_lag(each, longest + 2) for each in long_enough], axis=0)

    def best(lags: list[int], dip: float) -> int:
        season = 1
        for lag in lags:
            usual = errors[lag // 2 : lag].mean()
            needed = max(MIN_GAIN * errors[season], MIN_GAIN_OF_ALL * usual)
            if errors[lag] < dip * usual and (season == 1 or errors[lag] < errors[season] - needed):
                season = lag
        return season

    by_calendar = best([lag for lag in _calendar_lags(clock) if 2 <= lag <= longest], CALENDAR_DIP)
    lags = range(2, min(longest, rows // MIN_SEASONS) + 1)
    minima = [lag for lag in lags if errors[lag] <= errors[lag - 1 : lag + 2].min()]
    other = best(minima, OTHER_DIP)
    is_better = other > 1 and errors[other] < OTHER_DIP * errors[by_calendar]
    return other if by_calendar == 1 or is_better else by_calendar


def _errors_by_lag(values: NDArray[np.float64], lags: int) -> NDArray[np.float64]:
    """The variance of x[t] - x[t - lag] for each lag, which a straight trend does not change."""
    return np.array([0.0, *(np.var(values[lag:] - values[:-lag]) for lag in range(1, lags))])


def _calendar_lags(clock: Clock | None) -> list[int]:
    """The rows in an hour, a day, a week and a year."""
    if not clock or clock.unit == "number":
        return []
    if clock.unit == "weekday":
        return [5]
    if clock.unit == "second":
        return [round(period / clock.step) for period in (HOUR, DAY, 7 * DAY, YEAR)]
    return [round(12 / clock.step)]
